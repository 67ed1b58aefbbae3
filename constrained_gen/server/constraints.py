"""From a request's format, tools and thinking to a constraint, without holding up the model."""

from __future__ import annotations

import asyncio
import json
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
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
from constrained_gen.schema.specs import ChoiceSpec, GbnfSpec, JsonSpec, LarkSpec, RegexSpec, Spec
from constrained_gen.schema.text import distinct_options
from constrained_gen.schema.view import SchemaView
from constrained_gen.server.prompts import THINKING_SWITCHES
from constrained_gen.server.protocol import ApiError, ChatRequest, refusing
from constrained_gen.server.sandbox import Passed, Source, Target, ToolSchema, create_sandbox
from constrained_gen.server.throttle import Throttle
from constrained_gen.server.tools import callable_tools, not_enforced, offered, with_parameters
from constrained_gen.vocabulary import Vocabulary, head_width, stops

_KEPT = 64  # constraints, and refusals
_SLOW = 0.1  # seconds in the sandbox, from which compiling is throttled
_VERY_SLOW = 0.5  # from which jobs go one at a time, or many would crowd out the quicker ones
_THINKING_TOKENS = {"minimal": 64, "low": 256, "medium": 1024, "high": 4096, "xhigh": 16384}
_FIELDS = {"response_format", "structured_outputs", "tools", "tool_choice", "parallel_tool_calls"}
# Any import but one of terminals from lark's own `common` would look for a file.
_OTHER_IMPORT = re.compile(r"%import(?![ \t]+common(\.\w+[ \t]*(->|//|#|\r?$)|[ \t]*\())", re.M)


class Compiled(NamedTuple):
    constraint: CompiledConstraint | None = None
    schema: str = ""  # that of the `response_format`, as a prompt shows it
    warnings: tuple[ApiError, ...] = ()


@dataclass
class _Job:
    """Requests with the same format and tools share one. It is given up when all have left."""

    outcome: Future[Compiled | ApiError] = field(init=False)
    waiting: int = 0
    is_wanted: bool = True


class ConstraintCompiler:
    """Each new constraint is compiled in the sandbox first, and built here only if it passes.

    The sandbox cannot hand its work over: a compiled grammar lives in its process's caches.
    """

    def __init__(self, llm: LLM, seconds: float, format: Any, throttle: Throttle):
        self._model, self._tokenizer = model, tokenizer = llm.model, llm.tokenizer
        self._template, self._format = ChatTemplate(tokenizer), format
        if format is not None:
            tool_format(self._template, format)
        self._tags = shape_of(self._template).thinking
        ends = stops(tokenizer, model, None)
        self._target = Target(Vocabulary.of(tokenizer), ends, head_width(model))
        # On a CPU the model needs every core: its threads wait for each other at each operator.
        pause_for = throttle.pause_for if model.device.type == "cpu" else None
        self.sandbox = create_sandbox(self._target, seconds, pause_for)
        self._throttle = throttle
        self._threads = ThreadPoolExecutor(
            self.sandbox.at_once, thread_name_prefix="constrained_gen_compile"
        )
        self._jobs: LRUCache[bytes, _Job] = LRUCache(_KEPT)
        self._one_slow_job = threading.Lock()

    async def compiled(self, request: ChatRequest, budget: int | None, is_large: bool) -> Compiled:
        thinking, found = self._thinking(request, budget), Compiled()
        if request.has_format or request.tools or thinking:
            found = await self._shared(request, thinking, is_large)
        if self._tags is None and request.reasoning_effort not in (None, "none"):
            message = "It has no effect, as the model's chat template has no tags for thinking."
            warning = ApiError(message, "reasoning_effort", "no_effect")
            return found._replace(warnings=(*found.warnings, warning))
        return found

    async def _shared(
        self, request: ChatRequest, thinking: Thinking | None, is_large: bool
    ) -> Compiled:
        key = await self._throttle.run(partial(_key, request, thinking), is_large)
        job = self._jobs.get(key)
        if job is None or not job.is_wanted or (job.outcome.done() and job.outcome.exception()):
            job = self._jobs[key] = _Job()
            job.outcome = self._threads.submit(self._outcome, request, thinking, is_large, job)
        if not job.outcome.done():
            job.waiting += 1
            try:
                await asyncio.shield(asyncio.wrap_future(job.outcome))
            finally:
                job.waiting -= 1
                if not (job.waiting or job.outcome.done()):
                    job.is_wanted = False
                    job.outcome.cancel()
        if isinstance(found := job.outcome.result(), ApiError):
            raise ApiError(*found.args)
        return found

    def _thinking(self, request: ChatRequest, budget: int | None) -> Thinking | None:
        """Whether the model then thinks is up to its prompt. The answer keeps half of a budget."""
        effort = request.reasoning_effort
        if self._tags is None:
            return None
        switches = map(request.chat_template_kwargs.get, THINKING_SWITCHES)
        if effort == "none" or any(switch is False for switch in switches):
            return Thinking(*self._tags, 0)  # the template may have no switch
        caps = _THINKING_TOKENS.get(effort or ""), budget and budget // 2
        return Thinking(*self._tags, min((cap for cap in caps if cap is not None), default=None))

    def _outcome(
        self, request: ChatRequest, thinking: Thinking | None, is_large: bool, job: _Job
    ) -> Compiled | ApiError:
        try:
            read = partial(self._sources, request)
            answer, calling, sources = self._throttle.in_slices(read) if is_large else read()
            passed = self._try_in_sandbox(sources, lambda: job.is_wanted)
            build = partial(self._build, request, answer, thinking, calling, passed)
            seconds = sum(one.seconds for one in passed.values())
            if seconds < _SLOW and not is_large:
                return build()
            with self._one_slow_job if seconds > _VERY_SLOW else nullcontext():
                if not job.is_wanted:
                    return ApiError("Its clients have left.")
                return self._throttle.in_slices(build)
        except ApiError as error:
            return ApiError(*error.args)  # without the traceback, which holds the request

    def _sources(
        self, request: ChatRequest
    ) -> tuple[Spec | None, Calling | None, dict[str, Source]]:
        """The answer, the tools without their parameters, and by `param` what is to be compiled."""
        functions, choice = offered(request)
        answer = _answer(request) if choice in ("auto", "none") else None
        sources: dict[str, Source] = {_answer_param(request): answer} if answer else {}
        if not functions:
            return answer, None, sources
        parallel = request.parallel_tool_calls and isinstance(choice, str)
        with refusing("tools"):
            format = tool_format(self._template, self._format)
            bare = [one.model_dump(include={"name", "description"}) for one in functions]
            calling = calling_of(bare, format, choice, parallel)
        for param, one in callable_tools(request, calling):
            sources[param] = ToolSchema(
                one.name, json.dumps(one.parameters or {}), format, one.strict
            )
        return answer, calling, sources

    def _try_in_sandbox(
        self, sources: dict[str, Source], is_wanted: Callable[[], bool]
    ) -> dict[str, Passed]:
        if not sources:
            return {}
        report = self.sandbox.run(list(sources.values()), is_wanted)
        if report.error:
            code = "compile_timeout" if report.timed_out else "unsupported_schema"
            raise ApiError(report.error, list(sources)[len(report.passed)], code)
        return dict(zip(sources, report.passed, strict=True))

    def _build(
        self,
        request: ChatRequest,
        answer: Spec | None,
        thinking: Thinking | None,
        calling: Calling | None,
        passed: dict[str, Passed],
    ) -> Compiled:
        specs = {_answer_param(request): answer} if answer else {}
        warnings: list[ApiError] = []
        with refusing("tools" if calling else _answer_param(request)):
            if calling:
                calling = with_parameters(request, calling, passed)
                arguments = {tool.name: tool.arguments for tool in calling.tools}
                for param, one in callable_tools(request, calling):
                    specs[param] = arguments[one.name]
                    warnings += (
                        not_enforced(one, param, part) for part in passed[param].unenforced
                    )
            # A tool's grammar would otherwise be compiled by the model's thread, at its first call.
            for param, spec in specs.items():
                if passed[param].seconds > _SLOW:
                    self._target.prepare(spec)
            constraint = build(
                answer, self._tokenizer, self._model, thinking=thinking, calling=calling
            )
            named = request.response_format.json_schema
            schema = SchemaView(answer).text() if named and isinstance(answer, JsonSpec) else ""
        return Compiled(constraint, schema, tuple(warnings))


def _key(request: ChatRequest, thinking: Thinking | None) -> bytes:
    text = request.model_dump_json(include=_FIELDS) + repr(thinking)
    return blake2b(text.encode(), digest_size=16).digest()


def _answer_param(request: ChatRequest) -> str:
    return "structured_outputs" if request.structured_outputs else "response_format"


def _answer(request: ChatRequest) -> Spec | None:
    if not request.has_format:
        return None
    given, named = request.structured_outputs, request.response_format.json_schema
    with refusing(_answer_param(request)):
        if given and given.regex is not None:
            return RegexSpec(given.regex)
        if given and given.choice is not None:
            return ChoiceSpec(tuple(distinct_options(given.choice, "choice", "")))
        if given and given.grammar is not None:
            return _grammar(given.grammar)
        schema = given.json_ if given else named.schema_ if named else None
        return json_spec({"type": "object"} if schema is None else schema)


def _grammar(text: str) -> Spec:
    if is_gbnf(text):
        return GbnfSpec(text)
    if _OTHER_IMPORT.search(text):
        raise ValueError("A grammar may %import from common only. Write other rules into it.")
    return LarkSpec(text)
