"""A model and its tokenizer, and for each call the choice between our runtime and `generate`."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from hashlib import blake2b
from typing import Any

import pydantic

from constrained_gen.api.builders import json_schema
from constrained_gen.api.call import Call
from constrained_gen.api.constraint import Constraint, compiled_of
from constrained_gen.api.executions import on_runtime, sequences_of
from constrained_gen.api.output_processor import OutputProcessor
from constrained_gen.api.reasoning import DraftedCall
from constrained_gen.api.request import SCHEMA_KEYWORDS, Request, built_already
from constrained_gen.api.sampling import sampling_params, uncovered_setting
from constrained_gen.api.stock_run import StockRun
from constrained_gen.chat.prompts import Prompt, split
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels import guard
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.support import inspect_model, weights_checksum, weights_version
from constrained_gen.runtime.driver import BackgroundDriver, Job, run_inline
from constrained_gen.runtime.images import check_images
from constrained_gen.runtime.loading import forget_runners, runner_for
from constrained_gen.runtime.runtime import Limits
from constrained_gen.runtime.sequence import Images
from constrained_gen.schema.third_party import foreign_spec
from constrained_gen.vocabulary import stops


class Executor:
    """If `persistent`, a thread serves all callers and keeps their prefixes. Otherwise each call
    has a cache of its own, and runs on the caller's thread."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        max_memory: int | str | None = None,
        max_rows: int | None = None,
        persistent: bool = False,
    ):
        self.model, self.tokenizer = model, tokenizer
        self.limits = Limits(_bytes(max_memory), max_rows)
        self.driver = BackgroundDriver(tokenizer, self.limits) if persistent else None
        self._is_closed = False
        self._checking, self._checksum = threading.Lock(), b""

    def prepare(
        self,
        prompts: Prompt | Sequence[Prompt],
        constraint: Any,
        stream: bool,
        guard_kernels: bool = True,
        fast: bool = True,
        reason_first: int | None = None,
        **kwargs: Any,
    ) -> Call:
        with self.preparing():
            listed, single = split(prompts)
            options = {name: kwargs.pop(name) for name in SCHEMA_KEYWORDS if name in kwargs}
            settings = Settings(self.model, dict(kwargs))
            if stream:
                _check_streamable(settings)
            constraints = self.compile(constraint, len(listed), settings, options)
        start = partial(self._start, stream, guard_kernels, fast)
        if reason_first is None or reason_first == 0 or not listed:
            return start(listed, constraints, kwargs)[1]._replace(single=single)
        drafted = DraftedCall(
            start, settings, self.tokenizer, listed, constraints, kwargs, reason_first
        )
        return Call(drafted.steps(), drafted, drafted.size, single)

    def preparing(self) -> AbstractContextManager[None]:
        """The context for a call's work before its first pass."""
        if self._is_closed:
            raise RuntimeError("This LLM is closed. Make a new one.")
        return self.driver.yielding() if self.driver else nullcontext()

    def submitter(self, longest: int, images: Iterable[Images] = ()) -> Callable[[Job], None] | str:
        """A way to run sequences of up to that length on the runtime, or why there is none."""
        try:
            state = inspect_model(self.model)
            runner = runner_for(state)
            for one in images:
                check_images(runner, state.model, one)
        except Unsupported as reason:
            return str(reason)
        if longest > (runner.adapter.rope.longest or longest):
            return runner.adapter.rope.reason
        if self.driver is None:
            return partial(run_inline, runner=runner, tokenizer=self.tokenizer, limits=self.limits)
        with self._checking:
            # Reading every weight takes as long as a pass, and none may change while calls run.
            if not self.driver.is_serving:
                self._checksum = weights_checksum(state)
            version = runner.identity + weights_version(state) + self._checksum
        salt = blake2b(version, digest_size=16).digest()
        return partial(self.driver.submit, runner=runner, salt=salt)

    def reset_cache(self) -> None:
        forget_runners(self.model)
        if self.driver and not self._is_closed:
            self.driver.release()

    def close(self) -> None:
        if self.driver and not self._is_closed:
            self.driver.close()
        self._is_closed = True

    def _start(
        self,
        stream: bool,
        guard_kernels: bool,
        fast: bool,
        prompts: list[Prompt],
        constraints: list[CompiledConstraint | None],
        kwargs: dict[str, Any],
    ) -> tuple[Request, Call]:
        with self.preparing():
            settings = Settings(self.model, dict(kwargs))
            request = Request(settings, self.tokenizer, prompts, constraints, bool(self.driver))
            if guard_kernels and prompts:
                guard(self.model)
            path = self._path(request) if fast and prompts else "fast=False"
            outputs = OutputProcessor(request, path if isinstance(path, str) else None)
            if isinstance(path, str):
                settings.check_keywords()
                steps = StockRun(request, outputs).steps(self.limits, stream)
            else:
                sequences = sequences_of(request, sampling_params(settings))
                steps = on_runtime(sequences, outputs, path, stream)
            return request, Call(steps, outputs, len(prompts) * request.copies, False)

    def _path(self, request: Request) -> Callable[[Job], None] | str:
        if reason := uncovered_setting(request.settings):
            return reason
        lengths = (len(row.ids) + row.budget - 1 for row in request.rows if not row.error)
        return self.submitter(
            max(lengths, default=0), filter(None, (row.images for row in request.rows))
        )

    def compile(
        self,
        constraint: Any,
        count: int,
        settings: Settings,
        options: dict[str, Any],
        defaults: dict[str, Any] | None = None,
    ) -> list[CompiledConstraint | None]:
        """`options` are the caller's keywords for schemas, and `defaults` are ours."""
        sources = list(constraint) if isinstance(constraint, list | tuple) else [constraint] * count
        if len(sources) != count:
            raise ValueError(
                f"There are {len(sources)} constraints for {count} prompts. Give one for all, or "
                "one per prompt. For a choice between strings, use choice(options, tokenizer)."
            )
        if options and count and all(one is None or isinstance(one, Constraint) for one in sources):
            raise built_already(options)
        model, tokenizer = self.model, self.tokenizer

        def compile_one(source: Any) -> CompiledConstraint | None:
            if isinstance(source, CompiledConstraint):
                return source
            if source is not None and not isinstance(source, Constraint):
                eos = stops(tokenizer, model, settings.given("eos_token_id")).eos
                given = options if foreign_spec(source) else (defaults or {}) | options
                source = json_schema(source, tokenizer, model=model, eos_token_id=eos, **given)
            return None if source is None else compiled_of(source)

        distinct = {id(source): source for source in sources}
        compiled = {key: compile_one(source) for key, source in distinct.items()}
        return [compiled[id(source)] for source in sources]


def _check_streamable(settings: Settings) -> None:
    if (settings.value("num_beams") or 1) > 1:
        raise ValueError(
            "Beam search changes its mind about text that is already written, so it cannot be "
            "streamed. Pass num_beams=1, or use generate()."
        )
    if settings.kwargs.get("streamer") is not None:
        raise TypeError("stream() is the streamer. Leave streamer= out, or use generate().")


def _bytes(size: int | str | None) -> int | None:
    if size is None:
        return None
    try:
        count = int(pydantic.TypeAdapter(pydantic.ByteSize).validate_python(size))
    except pydantic.ValidationError:
        count = 0
    if count < 1024:
        raise ValueError(
            f'max_memory takes a number of bytes, or text such as "2GB"; got {size!r}.'
        )
    return count
