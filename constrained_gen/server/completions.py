"""A request for a chat completion, run on an `LLM`."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, nullcontext
from functools import partial
from typing import Any

from constrained_gen.api.llm import LLM, engine_of
from constrained_gen.api.result import Result
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.errors import BudgetTooSmall
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.server import prompts
from constrained_gen.server.choices import Choice, ReplyRules, call_start_pattern
from constrained_gen.server.constraints import ConstraintCompiler
from constrained_gen.server.protocol import BAD_INPUT, ApiError, ChatRequest
from constrained_gen.vocabulary import Vocabulary, head_width, text_tokenizer

Entry = dict[str, Any]  # of a chunk's `choices`


class Completion:
    """Each choice is a call of its own, so that it can end at a stop string by itself."""

    def __init__(
        self,
        name: str,
        choices: list[Choice],
        results: Callable[[int], AsyncGenerator[Result, None]],
    ):
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = name
        self._choices, self._results = choices, results

    async def whole(self) -> dict[str, Any]:
        async with aclosing(self._entries()) as entries:
            async for _ in entries:
                pass
        choices = [choice.whole() for choice in self._choices]
        return self._head | {"object": "chat.completion", "choices": choices, **self._usage()}

    async def chunks(self, with_usage: bool) -> AsyncGenerator[dict[str, Any], None]:
        head = self._head | {"object": "chat.completion.chunk"}
        head |= {"usage": None} if with_usage else {}
        async with aclosing(self._entries()) as entries:
            async for entry in entries:
                yield head | {"choices": [entry]}
        if with_usage:
            yield head | {"choices": [], **self._usage()}

    async def _entries(self) -> AsyncGenerator[Entry, None]:
        """Of all choices, as they come. Leaving it ends their rows."""
        news: asyncio.Queue[Entry | asyncio.Task[None]] = asyncio.Queue()
        tasks = [asyncio.create_task(self._follow(one, news.put_nowait)) for one in self._choices]
        for task in tasks:
            task.add_done_callback(news.put_nowait)
        try:
            for _ in tasks:
                while isinstance(new := await news.get(), dict):
                    yield new
                new.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _follow(self, choice: Choice, put: Callable[[Entry], None]) -> None:
        async with aclosing(self._results(choice.index)) as results:
            async for result in results:
                for entry in choice.update(result):
                    put(entry)
                if choice.finish_reason:
                    break

    def _usage(self) -> dict[str, Any]:
        usages = [choice.usage for choice in self._choices]
        prompt, written = usages[0].prompt_tokens, sum(one.completion_tokens for one in usages)
        cached = {"cached_tokens": min(one.cached_tokens for one in usages)}
        counts = {"prompt_tokens": prompt, "completion_tokens": written}
        return {
            "usage": {**counts, "total_tokens": prompt + written, "prompt_tokens_details": cached}
        }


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
        self._llm, self._name, self._max_new_tokens = llm, name, max_new_tokens
        self._template, self._vocabulary = ChatTemplate(llm.tokenizer), Vocabulary.of(llm.tokenizer)
        self._tokenizer, self._width = text_tokenizer(llm.tokenizer), head_width(llm.model)
        self._context = engine_of(llm).context
        self._longest_token = max(map(len, self._vocabulary.tokens))
        # Whether requests without and with images run in stock `generate`. Those with images
        # count as such until a result shows otherwise.
        self._is_stock = {False: not engine_of(llm).takes_fast_path(), True: True}
        self._stock_turn = asyncio.Lock()  # its calls would share torch's generator
        self._rows: set[object] = set()
        self.compiler = ConstraintCompiler(
            llm, compile_seconds, max_requests, tool_format, partial(bool, self._rows)
        )

    async def prepare(self, request: ChatRequest) -> Completion:
        self._check(request)
        options = request.generate_kwargs() | {"cache_salt": request.cache_salt}
        limit = request.token_limit or self._max_new_tokens
        options |= {"max_new_tokens": limit, "max_length": None}  # None unsets the model's
        budget = limit and min(limit, self._context)
        options["chat_template_kwargs"] = prompts.template_kwargs(request, self._template)
        if prompts.has_images(request):
            messages = await asyncio.to_thread(prompts.messages_of, request)
        else:
            messages = prompts.messages_of(request)
        constraint = await self.compiler.constraint(request, budget)
        if constraint and budget and not (request.has_format or request.tools):
            # Free text may be cut anywhere, even where no thinking block could be closed.
            constraint = constraint if budget >= constraint.min_tokens() else None

        def results(index: int) -> AsyncGenerator[Result, None]:
            seed = request.seed + (index << 65)  # no choice has another request's seed
            return self._results(request, messages, constraint, options | {"seed": seed})

        calling = constraint.calling if constraint else None
        rules = ReplyRules(
            self._vocabulary,
            self._tokenizer,
            request.stop,
            request.has_format,
            call_start_pattern(calling) if request.stream or request.stop else None,
        )
        return Completion(self._name, [Choice(at, rules) for at in range(request.n)], results)

    def _check(self, request: ChatRequest) -> None:
        if unknown := [token for token in request.logit_bias if not 0 <= token < self._width]:
            message = f"The model's token ids are 0 to {self._width - 1}; got {unknown[0]}."
            raise ApiError(message, "logit_bias", "invalid_value")
        if prompts.has_images(request) and not hasattr(self._llm.tokenizer, "image_processor"):
            raise ApiError("The model takes no images. Send text only.", "messages")
        # Tokenizing megabytes takes seconds.
        length = sum(len(part.text or "") for one in request.messages for part in one.content)
        if length > self._context * self._longest_token:
            raise ApiError(
                f"The prompt has {length:,} characters, which cannot fit the model's context of "
                f"{self._context:,} tokens. Shorten it.",
                "messages",
                "context_length_exceeded",
            )

    async def _results(
        self,
        request: ChatRequest,
        messages: list[dict[str, Any]],
        constraint: CompiledConstraint | None,
        options: dict[str, Any],
    ) -> AsyncGenerator[Result, None]:
        llm, has_images, row = self._llm, prompts.has_images(request), object()
        is_stock = self._is_stock[has_images]
        self._rows.add(row)
        try:
            async with self._stock_turn if is_stock else nullcontext():
                # Stock `generate` can be left early only if it is streamed.
                if not (request.stream or request.stop or is_stock):
                    yield await llm.agenerate(messages, constraint, **options)
                    return
                async with aclosing(llm.astream(messages, constraint, **options)) as found:
                    async for result in found:
                        self._is_stock[has_images] &= result.path == "stock"
                        yield result
        except BudgetTooSmall as error:
            name = "max_tokens" if request.max_tokens else "max_completion_tokens"
            raise ApiError(str(error).replace("max_new_tokens", name), name) from None
        except BAD_INPUT as error:
            raise ApiError(str(error), "messages") from None
        finally:
            self._rows.discard(row)
