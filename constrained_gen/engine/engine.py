"""A model and its tokenizer, and for each call the choice of our runtime or stock `generate`."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from functools import cache, partial
from hashlib import blake2b
from typing import Any

import pydantic
import torch
from torch import Tensor

from constrained_gen.engine import runtime_path
from constrained_gen.engine.encoding import EncodedCall, context_of
from constrained_gen.engine.events import Events, Generation, mapped
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.output_processor import OutputProcessor
from constrained_gen.engine.request import Request, ScoreRequest
from constrained_gen.engine.sampling import check_settings_are_covered
from constrained_gen.engine.scoring import EncodedScoring
from constrained_gen.engine.stock_path import StockRun
from constrained_gen.hf.settings import Settings, check_can_generate
from constrained_gen.kernels import guard
from constrained_gen.kernels.placement import AsyncCopy
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.support import ModelState, inspect_model, weights_version
from constrained_gen.models.threads import end_openmp_team
from constrained_gen.runtime.comparison import check_images
from constrained_gen.runtime.driver import BackgroundDriver, Submit, run_inline
from constrained_gen.runtime.loading import forget_runners, runner_for
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.runtime.runtime import Limits
from constrained_gen.runtime.sequence import Images


class Engine:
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
        check_can_generate(model)
        self.model, self.tokenizer = model, tokenizer
        self.limits = Limits(_bytes(max_memory), max_rows)
        self.driver = BackgroundDriver(tokenizer, self.limits) if persistent else None
        if persistent:
            end_openmp_team()  # that of loading, since calls may come from other threads
        self._is_closed = False
        self._checking, self._checksum = threading.Lock(), AsyncCopy(torch.empty(0, device="cpu"))

    def generate(self, requests: list[Request], options: GenerationOptions) -> Generation:
        """What is wrong with the whole call raises here. A single request fails alone."""
        self._check_open()
        if options.guard_kernels and requests:
            guard(self.model)
        encode = cache(partial(EncodedCall, requests, options, self.tokenizer))
        try:
            if not (options.fast and requests):
                raise Unsupported("fast=False")
            check_settings_are_covered(options.settings)
            loaded = self._load()  # first, so that a GPU sums the weights while the host encodes
            call = encode()
            runnable = [one for one in call.requests if not one.failure]
            longest = max((len(one.ids) + one.budget - 1 for one in runnable), default=0)
            images = (one.images for one in call.requests if one.images)
            submit = self._submitter(*loaded, longest, images)
        except Unsupported as reason:
            call = encode()
            outputs = OutputProcessor(call, str(reason))
            events = StockRun(call, outputs).events(self.limits)
        else:
            outputs = OutputProcessor(call, None)
            events = runtime_path.generate(runtime_path.sequences_of(call), outputs, submit)
        if outputs.path_reason:
            options.settings.check_keywords()
        return Generation(events, call.requests, call.copies, outputs.initial)

    def score(
        self,
        requests: list[ScoreRequest],
        options: GenerationOptions,
        ends: bool = True,
        margin: float | None = None,
    ) -> Events[Tensor]:
        """For each request, the log-probability of each reply. With `ends`, EOS must follow it.

        A reply more than `margin` below the best gets -inf, which spares reading most of them.
        """
        self._check_open()
        call = EncodedScoring(requests, options, self.tokenizer, ends)
        if options.guard_kernels:
            guard(self.model)
        try:
            if call.has_media or not options.fast:
                raise Unsupported("images, or fast=False")
            submit = self._submitter(*self._load(), call.longest)
            events = runtime_path.score(call.work, call.eos, submit, margin)
        except Unsupported:
            events = call.on_stock_model()
        return mapped(events, partial(call.by_reply, margin))

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its answer may have."""
        return context_of(Settings(self.model, {}), self.tokenizer)

    def takes_fast_path(self) -> bool:
        """Whether a short text runs on the runtime, with one beam and the model's own settings."""
        try:
            check_settings_are_covered(Settings(self.model, {"num_beams": 1}))
            self._load()
        except Unsupported:
            return False
        return True

    def cache_tokens(self, options: GenerationOptions) -> float | None:
        """About how many tokens of a call stay cached for the next. None if no count tells."""
        if not (self.driver and options.fast):
            return None
        if options.guard_kernels:
            guard(self.model)
        try:
            check_settings_are_covered(options.settings)
            runner = runner_for(inspect_model(self.model))
        except Unsupported:
            return None
        # Recurrent states are kept for only a few prompts, however short those are.
        return None if runner.layout.states else self.driver.cache_tokens(runner)

    def expect_others(self) -> None:
        """From now on, a lone call takes short steps too, since another may come at any time."""
        assert self.driver
        self.driver.expects_others = True

    def reset_cache(self) -> None:
        forget_runners(self.model)
        if self.driver and not self._is_closed:
            self.driver.release()

    def close(self) -> None:
        if self.driver and not self._is_closed:
            self.driver.close()
        self._is_closed = True

    def _check_open(self) -> None:
        if self._is_closed:
            raise RuntimeError("This LLM is closed. Make a new one.")

    def _load(self) -> tuple[ModelRunner, ModelState]:
        """For the model as it is now. Raises `Unsupported`."""
        state = inspect_model(self.model)
        runner = runner_for(state)
        with self._checking:
            # Reading every weight takes as long as a pass, and none may change while calls run.
            # A single call keeps nothing that could go stale, except packed weights.
            is_due = not self.driver.is_serving if self.driver else bool(runner.adapter.packed)
            if is_due:
                self._checksum = runner.checksum(state)
        if self.driver and runner.device.type == "cpu":
            end_openmp_team()  # an async call submits from another thread than this
        return runner, state

    def _submitter(
        self, runner: ModelRunner, state: ModelState, longest: int, images: Iterable[Images] = ()
    ) -> Submit:
        """A way to run sequences of up to that length on the runtime. Raises `Unsupported`."""
        for one in images:
            check_images(runner, state.model, one)
        if longest > (runner.adapter.rope.longest or longest):
            raise Unsupported(runner.adapter.rope.reason)
        if self.driver is None:
            return partial(run_inline, runner=runner, tokenizer=self.tokenizer, limits=self.limits)
        version = runner.identity + weights_version(state) + self._checksum.numpy().tobytes()
        salt = blake2b(version, digest_size=16).digest()
        return partial(self.driver.submit, runner=runner, salt=salt)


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
