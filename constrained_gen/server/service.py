"""Running a chat request on an `LLM`. Both routes share this."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from functools import partial

from constrained_gen.api.llm import LLM, engine_of
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.server.choices import Choice, Entry, ReplyRules, call_start_pattern
from constrained_gen.server.completions import Completion
from constrained_gen.server.constraints import ConstraintCompiler
from constrained_gen.server.encoding import EncodedChat
from constrained_gen.server.protocol import ApiError, ChatRequest, refusing
from constrained_gen.server.throttle import Throttle
from constrained_gen.tasks.call import GenerationCall
from constrained_gen.vocabulary import Vocabulary, head_width, text_tokenizer


class ChatService:
    def __init__(
        self,
        llm: LLM,
        name: str,
        max_new_tokens: int | None,
        compile_seconds: float,
        max_requests: int,
        tool_format: str | None,
    ):
        self._engine, self._name, self._max_new_tokens = engine_of(llm), name, max_new_tokens
        self._template, self._vocabulary = ChatTemplate(llm.tokenizer), Vocabulary.of(llm.tokenizer)
        self._tokenizer, self._width = text_tokenizer(llm.tokenizer), head_width(llm.model)
        self._context, self._is_stock = self._engine.context, not self._engine.takes_fast_path()
        self._engine.expect_others()
        self._stock_turn = asyncio.Lock()  # stock `generate` may keep state in the model
        self.throttle = Throttle(max_requests)
        self.compiler = ConstraintCompiler(llm, compile_seconds, tool_format, self.throttle)

    async def prepare(self, request: ChatRequest, is_large: bool) -> Completion:
        """`is_large`: whether encoding it may take long enough to hold up the model."""
        self._check(request)
        limit = request.token_limit or self._max_new_tokens
        budget = limit and min(limit, self._context)
        compiled = await self.compiler.compiled(request, budget, is_large)
        # Stock `generate`, which images may need, can be left early only if it is streamed.
        stream = bool(request.stream or request.stop or self._is_stock or request.has_images)
        given = self._engine, self._template, self._context, request, compiled, limit, stream
        is_large = is_large or request.has_images
        chat = await self.throttle.run_on_thread(partial(EncodedChat, *given), is_large)

        calling = compiled.constraint.calling if compiled.constraint else None
        call_start = call_start_pattern(calling) if request.stream or request.stop else None
        rules = ReplyRules(
            self._vocabulary, self._tokenizer, request.stop, request.has_format, call_start
        )
        run = partial(self._entries, chat, asyncio.Lock(), is_large)
        choices = [Choice(index, rules) for index in range(request.n)]
        return Completion(self._name, choices, run, chat.warnings)

    def _check(self, request: ChatRequest) -> None:
        if unknown := [token for token in request.logit_bias if not 0 <= token < self._width]:
            message = f"The model's token ids are 0 to {self._width - 1}; got {unknown[0]}."
            raise ApiError(message, "logit_bias", "invalid_value")
        if request.has_images and not hasattr(self._engine.tokenizer, "image_processor"):
            raise ApiError("The model takes no images. Send text only.", "messages")

    async def _entries(
        self, chat: EncodedChat, turn: asyncio.Lock, is_large: bool, choice: Choice
    ) -> AsyncGenerator[Entry, None]:
        async with AsyncExitStack() as stack:
            # With its `turn`, a request has one place in any queue that it shares with others.
            async with turn:
                generation = chat.first
                if choice.index:
                    start = partial(chat.start, choice.index)
                    generation = await self.throttle.run_on_thread(start, is_large)
                if generation.initial(0).path == "stock":
                    await stack.enter_async_context(self._stock_turn)
            call = GenerationCall(generation, single=True)
            with self.throttle.urgent(), refusing("messages"):
                if chat.is_streamed:
                    results = await stack.enter_async_context(aclosing(call.answers_async()))
                    while not choice.finish_reason:
                        for entry in choice.update(await anext(results)):
                            yield entry
                    return
                update = partial(choice.update, await call.answer_async())
            for entry in await self.throttle.run(update, chat.request.logprobs):
                yield entry
