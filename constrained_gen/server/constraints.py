"""From a request's format, tools and thinking to a constraint, without holding up the model."""

from __future__ import annotations

import asyncio
import json
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from hashlib import blake2b
from typing import Any, NamedTuple

from cachetools import LRUCache

from constrained_gen.api.llm import LLM
from constrained_gen.automata.context_free.gbnf_reader import is_gbnf
from constrained_gen.chat.building import build, calling_of
from constrained_gen.chat.templates import ChatTemplate, shape_of
from constrained_gen.chat.tool_formats import tool_format
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.schema.replies import Calling, Thinking
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import ChoiceSpec, GbnfSpec, LarkSpec, RegexSpec, Spec
from constrained_gen.schema.text import distinct_options
from constrained_gen.server.prompts import THINKING_SWITCHES
from constrained_gen.server.protocol import ApiError, ChatRequest, overloaded, refusing
from constrained_gen.server.sandbox import Target, create_sandbox
from constrained_gen.vocabulary import Vocabulary, head_width, stops

_KEPT = 64  # constraints, and refusals
_AT_ONCE = 16  # requests in the sandbox
_SLOW = 0.1  # seconds in the sandbox, from which a spec waits for the model to be idle
_PATIENCE = 5  # the longest such wait, as a multiple of those seconds
_THINKING_TOKENS = {"minimal": 64, "low": 256, "medium": 1024, "high": 4096, "xhigh": 16384}
_FIELDS = {"response_format", "structured_outputs", "tools", "tool_choice", "parallel_tool_calls"}
# Any import but one of terminals from lark's own `common` would look for a file.
_OTHER_IMPORT = re.compile(r"%import(?![ \t]+common(\.\w+[ \t]*(->|//|#|\r?$)|[ \t]*\())", re.M)

_Outcome = CompiledConstraint | ApiError


class _Source(NamedTuple):
    spec: Spec
    param: str  # where the request has it


class ConstraintCompiler:
    """Each new constraint is compiled in the sandbox first, and built here only if it passes.

    `is_busy` tells whether the model has work.
    """

    def __init__(
        self,
        llm: LLM,
        seconds: float,
        most_waiting: int,
        format: Any,
        is_busy: Callable[[], bool],
    ):
        self._model, self._tokenizer = model, tokenizer = llm.model, llm.tokenizer
        self._template, self._format = ChatTemplate(tokenizer), format
        if format is not None:
            tool_format(self._template, format)
        self._tags = shape_of(self._template).thinking
        ends = stops(tokenizer, model, None)
        self._target = Target(Vocabulary.of(tokenizer), ends, head_width(model))
        self.sandbox = create_sandbox(self._target, seconds)
        self._most_waiting, self._is_busy = most_waiting, is_busy
        self._threads = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="constrained_gen_compile")
        self._known: LRUCache[bytes, Future[_Outcome]] = LRUCache(_KEPT)
        self._waiting: set[Future[_Outcome]] = set()
        self._one_slow_spec = threading.Lock()

    async def constraint(
        self, request: ChatRequest, budget: int | None
    ) -> CompiledConstraint | None:
        thinking = self._thinking(request, budget)
        if not (request.has_format or request.tools or thinking):
            return None
        text = json.dumps([request.model_dump(include=_FIELDS), repr(thinking)])
        key = blake2b(text.encode(), digest_size=16).digest()
        future = self._known.get(key)
        if future is None or (future.done() and future.exception()):
            if len(self._waiting) >= self._most_waiting:  # their clients may have left
                raise overloaded(f"{self._most_waiting} schemas to compile")
            future = self._known[key] = self._threads.submit(self._outcome, request, thinking)
            self._waiting.add(future)
            future.add_done_callback(self._waiting.discard)
        # Others may wait for the same one, so a client that leaves does not cancel it.
        if not future.done():
            await asyncio.shield(asyncio.wrap_future(future))
        if isinstance(found := future.result(), ApiError):
            raise ApiError(*found.args)
        return found

    def _thinking(self, request: ChatRequest, budget: int | None) -> Thinking | None:
        """Whether the model then thinks is up to its prompt. The answer keeps half of a budget."""
        effort = request.reasoning_effort
        if self._tags is None and effort not in (None, "none"):
            message = "The model's chat template has no tags for thinking. Leave it out."
            raise ApiError(message, "reasoning_effort", "unsupported_parameter")
        if self._tags is None:
            return None
        switches = map(request.chat_template_kwargs.get, THINKING_SWITCHES)
        if effort == "none" or any(switch is False for switch in switches):
            return Thinking(*self._tags, 0)  # the template may have no switch
        caps = _THINKING_TOKENS.get(effort or ""), budget and budget // 2
        return Thinking(*self._tags, min((cap for cap in caps if cap is not None), default=None))

    def _outcome(self, request: ChatRequest, thinking: Thinking | None) -> _Outcome:
        try:
            return self._compile(request, thinking)
        except ApiError as error:
            return ApiError(*error.args)  # without the traceback, which holds the request

    def _compile(self, request: ChatRequest, thinking: Thinking | None) -> CompiledConstraint:
        tools, choice = _offered(request)
        answer = _answer(request) if choice in ("auto", "none") else None
        calling = None
        if tools:
            parallel = request.parallel_tool_calls and isinstance(choice, str)
            with refusing("tools"):
                format = tool_format(self._template, self._format)
                calling = calling_of(tools, format, choice, parallel)
        self._prepare(([answer] if answer else []) + _arguments(request, calling))
        with refusing("tools" if tools else answer.param if answer else "reasoning_effort"):
            spec, model = answer and answer.spec, self._model
            return build(spec, self._tokenizer, model, thinking=thinking, calling=calling)

    def _prepare(self, sources: list[_Source]) -> None:
        """Refuses what fails in the sandbox, and compiles what is slow into the library's cache.

        A tool's grammar would otherwise be compiled by the model's thread, at its first call.
        """
        if not sources:
            return
        report = self.sandbox.run([source.spec for source in sources])
        if report.error:
            code = "compile_timeout" if report.timed_out else "unsupported_schema"
            raise ApiError(report.error, sources[len(report.seconds)].param, code)
        for source, seconds in zip(sources, report.seconds, strict=True):
            if seconds > _SLOW:
                with self._one_slow_spec, refusing(source.param):
                    self._wait_until_idle(_PATIENCE * seconds)
                    self._target.compile(source.spec)

    def _wait_until_idle(self, seconds: float) -> None:
        """Compiling holds the GIL, and so all but stops the model. The limit shares out the time.

        The sandbox cannot hand its work over: a compiled grammar lives in its process's caches.
        """
        deadline = time.monotonic() + seconds
        while self._is_busy() and time.monotonic() < deadline:
            time.sleep(0.01)


def _arguments(request: ChatRequest, calling: Calling | None) -> list[_Source]:
    """Of the tools that may be called."""
    indexes = {tool.function.name: at for at, tool in enumerate(request.tools)}
    return [
        _Source(tool.arguments, f"tools[{indexes[tool.name]}].function.parameters")
        for tool in (calling.tools if calling else ())
    ]


def _offered(request: ChatRequest) -> tuple[list[dict[str, Any]], Any]:
    """The tools and the choice among them, as `calling_of` takes those."""
    choice, tools = request.tool_choice, {tool.function.name for tool in request.tools}
    allowed = choice.allowed_tools
    named = [tool.function for tool in allowed.tools] if allowed else [choice.function]
    names = {function.name for function in named if function}
    if unknown := names - tools:
        raise ApiError(f"There is no tool named {min(unknown)!r} in tools.", "tool_choice")
    listed = [
        tool.function.model_dump(exclude={"strict"}, exclude_none=True)
        for tool in request.tools
        if not allowed or tool.function.name in names
    ]
    if choice.function:
        return listed, {"name": choice.function.name}
    return listed, allowed.mode if allowed else choice.type


def _answer(request: ChatRequest) -> _Source | None:
    if not request.has_format:
        return None
    given, named = request.structured_outputs, request.response_format.json_schema
    param = "structured_outputs" if given else "response_format"
    with refusing(param):
        if given and given.regex is not None:
            return _Source(RegexSpec(given.regex), param)
        if given and given.choice is not None:
            return _Source(ChoiceSpec(tuple(distinct_options(given.choice, "choice", ""))), param)
        if given and given.grammar is not None:
            return _Source(_grammar(given.grammar), param)
        schema = given.json_ if given else named.schema_ if named else None
        return _Source(json_spec({"type": "object"} if schema is None else schema), param)


def _grammar(text: str) -> Spec:
    if is_gbnf(text):
        return GbnfSpec(text)
    if _OTHER_IMPORT.search(text):
        raise ValueError("A grammar may %import from common only. Write other rules into it.")
    return LarkSpec(text)
