"""From a request and its constraint to a call of the engine for each choice."""

from __future__ import annotations

from constrained_gen.chat import tokenization
from constrained_gen.chat.prompts import render
from constrained_gen.chat.templates import ChatTemplate
from constrained_gen.engine.encoding import chat_of
from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import Generation
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.errors import BudgetTooSmall
from constrained_gen.server import prompts
from constrained_gen.server.constraints import Compiled
from constrained_gen.server.protocol import ApiError, ChatRequest, refusing
from constrained_gen.tasks.generation import generate

_TOO_LONG = "context_length_exceeded"
_CHUNK = 32_768  # characters that are tokenized at a time, to see whether a long prompt can fit
_ROOM = 1 / 8  # of the context, which a schema in the prompt must leave for the answer


class EncodedChat:
    """The first choice is encoded at once, so a request that cannot run is refused only once."""

    def __init__(
        self,
        engine: Engine,
        template: ChatTemplate,
        context: int,
        request: ChatRequest,
        compiled: Compiled,
        limit: int | None,
        is_streamed: bool,
    ):
        self._engine, self._template, self._context = engine, template, context
        self.request, self.is_streamed = request, is_streamed
        self.warnings, self._constraint = list(compiled.warnings), compiled.constraint
        is_free = not (request.has_format or request.tools)
        if is_free and limit and self._constraint and limit < self._constraint.min_tokens():
            self._constraint = None  # free text may be cut even where thinking cannot be closed
        self._keywords = request.generate_kwargs() | {
            "cache_salt": request.cache_salt,
            "max_new_tokens": limit,
            "max_length": None,  # unsets the model's
            "chat_template_kwargs": prompts.template_kwargs(request, template),
        }
        messages = prompts.messages_of(request)
        shown = prompts.format_instructions(request, compiled.schema)
        self._messages = prompts.with_system_text(messages, shown)
        first = self._first_if_it_leaves(min(limit or context, _ROOM * context)) if shown else None
        if shown and not first:
            self._messages = messages
            message = "The model was not shown it, as the context has no room for that."
            self.warnings.append(ApiError(message, "response_format", "not_shown"))
        self.first = first or self.start(0)

    def start(self, index: int) -> Generation:
        engine, request = self._engine, self.request
        seed = request.seed + (index << 65)  # no choice has another request's seed
        with refusing("messages"):
            keywords = self._keywords | {"seed": seed}
            options = GenerationOptions.parse(engine.model, keywords, self.is_streamed)
            if not index:
                self._check_length(options)
            try:
                generation = generate(engine, [self._messages], [self._constraint], options)
            except BudgetTooSmall as error:
                name = "max_tokens" if request.max_tokens else "max_completion_tokens"
                raise ApiError(str(error).replace("max_new_tokens", name), name) from None
        if failure := generation.requests[0].failure:
            code = _TOO_LONG if failure.code == "context_length" else None
            raise ApiError(failure.message, "messages", code)
        return generation

    def _first_if_it_leaves(self, room: float) -> Generation | None:
        try:
            first = self.start(0)
        except ApiError as error:
            if error.code == _TOO_LONG:
                return None
            raise
        return first if len(first.requests[0].ids) + room <= self._context else None

    def _check_length(self, options: GenerationOptions) -> None:
        """Tokenizing megabytes takes seconds. Twice the context allows for the cuts."""
        text = render(chat_of(self._messages, options, self._constraint), self._template)
        count = 0
        for at in range(0, len(text) - _CHUNK, _CHUNK):
            count += len(tokenization.encode(self._template, [text[at : at + _CHUNK]])[0])
            if count > 2 * self._context:
                raise ApiError(
                    f"The prompt has {len(text):,} characters, which cannot fit the model's "
                    f"context of {self._context:,} tokens. Shorten it.",
                    "messages",
                    _TOO_LONG,
                )
