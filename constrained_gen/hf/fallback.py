"""One batch of the rows that the runtime does not cover, through stock `generate`."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from constrained_gen.errors import NOT_FINITE, ConstraintError
from constrained_gen.grammar import (
    CHECK_INTERVAL,
    SHORTEST_REPETITION,
    CompiledConstraint,
    GrammarState,
    RowRanking,
    TokenBitmask,
    TokenLogprobs,
    repeats,
    token_logprobs,
)
from constrained_gen.hf import whisper
from constrained_gen.hf.batching import Row, UnpaddedProcessors
from constrained_gen.hf.call_stack import recorded_logits
from constrained_gen.hf.logits_bias import PenaltyProcessor
from constrained_gen.hf.processor import ConstraintProcessor, session_of
from constrained_gen.hf.session import GenerateSession, Tokens
from constrained_gen.hf.settings import Settings
from constrained_gen.kernels.placement import input_device, on_device
from constrained_gen.models.threads import paused, running_on
from constrained_gen.vocabulary import text_tokenizer

T = TypeVar("T")
Rows = list[list[int]]


class Sampler(Protocol):
    """A processor that picks each row's token, after the constraint."""

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor: ...

    def ranking(
        self, input_ids: Tensor, scores: Tensor, row: int, bitmask: TokenBitmask, count: int
    ) -> list[int]:
        """As `RowRanking`, but the first id is the one that it would sample."""


class _Processors(LogitsProcessorList):
    def __deepcopy__(self, memo: Any) -> _Processors:
        """PEFT deep-copies `generate`'s keywords, but we read results from our own processor."""
        return self


def _between_steps(input_ids: Tensor, scores: Tensor) -> Tensor:
    """A processor, since no other hook is called in every decoding method, and for drafts too."""
    with paused():
        return scores


def is_fallback(processors: Iterable[Any]) -> bool:
    """Whether a call of `generate` with these processors is a `StockBatch`."""
    return any(one is _between_steps for one in processors)


class _OverflowWatch:
    """Greedy decoding would take NaN for the best score. Noted on the device, and read last."""

    has_seen: Any = False

    def __deepcopy__(self, memo: Any) -> _OverflowWatch:
        return self

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.has_seen = self.has_seen | ~(scores.max() < torch.inf)
        return scores


class _RowsProcessor(ConstraintProcessor):
    """A `ConstraintProcessor` in which each prompt has a budget of its own."""

    def __init__(self, rows: Sequence[Row], sampler: Sampler | None):
        super().__init__([row.constraint for row in rows], None)
        self._rows, self._sampler = rows, sampler
        self.states: list[GrammarState] = []  # as made at the first step, to report a failure

    def _new_states(
        self, index: int, constraint: CompiledConstraint, prompts: Tokens, width: int
    ) -> list[GrammarState]:
        row = self._rows[index]
        states = constraint.new_states(prompts, row.budget, width, row.ends_repetition)
        self.states += states
        return states

    def _ranking(self, input_ids: Tensor, scores: Tensor) -> RowRanking:
        if self._sampler is None:
            return super()._ranking(input_ids, scores)
        return partial(self._sampler.ranking, input_ids, scores)


class _RepetitionCriteria(StoppingCriteria):
    """Stops rows that only repeat themselves. `flags` says for each prompt whether to check it."""

    def __init__(self, flags: list[bool], batch: StockBatch):
        self._flags, self._batch, self._checks = flags, batch, 0

    def __deepcopy__(self, memo: Any) -> _RepetitionCriteria:
        return self

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        new = input_ids[:, self._batch.session().prompt.shape[1] :]
        count, flags = new.shape[1], self._flags
        before, self._checks = self._checks, count // CHECK_INTERVAL
        if self._checks == before or count < SHORTEST_REPETITION:
            return input_ids.new_zeros(len(new), dtype=torch.bool)
        rows = enumerate(new.tolist())
        stops = [flags[at * len(flags) // len(new)] and repeats(row, count) for at, row in rows]
        return input_ids.new_tensor(stops, dtype=torch.bool)


class StockBatch:
    """One call of `model.generate`, of at most `steps` tokens. `inputs` are padded, on any device.

    If `top_logprobs` is not 0, `run` fills `logprobs`, with that many best tokens at each step.
    """

    def __init__(
        self,
        settings: Settings,
        tokenizer: Any,
        inputs: dict[str, Any],
        rows: Sequence[Row],
        steps: int,
        eos: tuple[int, ...],
        top_logprobs: int,
        sampler: Sampler | None,
    ):
        self.logprobs: list[list[TokenLogprobs]] = []  # by output and step, also after its EOS
        self.processor = _RowsProcessor(rows, sampler)
        self._settings, self._tokenizer = settings, text_tokenizer(tokenizer)
        self._inputs, self._rows, self._steps, self._eos = inputs, rows, steps, eos
        self._top_logprobs, self._sampler = top_logprobs, sampler

    def run(self, processor: Any = None, **more: Any) -> list[list[int]]:
        """Each row's new tokens. `processor` is a wrapper to use instead of `self.processor`."""
        settings, rows, device = self._settings, self._rows, input_device(self._settings.model)
        longest = max(len(row.ids) for row in rows)
        paddings = [0 if settings.encoder_decoder else longest - len(row.ids) for row in rows]
        unpadded = UnpaddedProcessors(settings, paddings, self._eos)
        watch = _OverflowWatch() if settings.model.dtype == torch.float16 else None
        processors = [
            _between_steps,
            watch,
            unpadded if unpadded.keywords else None,
            settings.penalties and PenaltyProcessor(settings.penalties),
            *(settings.kwargs.get("logits_processor") or ()),
            processor or self.processor,  # after the caller's, so that it wins over their bans
            self._sampler,
        ]
        ours: dict[str, Any] = {
            "max_new_tokens": self._steps,
            "eos_token_id": list(self._eos),
            "pad_token_id": settings.pad_token_id(self._tokenizer, self._eos[0]),
            **unpadded.keywords,
        }
        if self._top_logprobs:  # a processor would not see the raw logits
            ours |= {"return_dict_in_generate": True, "output_logits": True}
        if any(free := [row.ends_repetition and not row.constraint for row in rows]):
            given = settings.kwargs.get("stopping_criteria") or ()
            more["stopping_criteria"] = StoppingCriteriaList(
                [*given, _RepetitionCriteria(free, self)]
            )
        if whisper.is_whisper(settings.model):
            if self._top_logprobs and settings.beams > 1:
                raise ValueError(
                    "Whisper does not keep the logits of each beam. Leave out logprobs or "
                    "num_beams."
                )
            config = settings.model.generation_config
            is_constrained = any(row.constraint for row in rows)
            ours |= whisper.call_keywords(config, settings.given, self._eos, is_constrained)
            more["force_unique_generate_call"] = True  # which returns start tokens and EOS too
        settings.reset_rope(longest)
        ordered = _Processors(one for one in processors if one is not None)
        with running_on(device):
            output = settings.model.generate(
                **on_device(self._inputs, device),
                **({"tokenizer": self._tokenizer} if settings.needs_tokenizer else {}),
                **settings.for_generate(ordered, **ours) | more,
            )
            if watch and watch.has_seen:
                raise ConstraintError(NOT_FINITE)
            sequences = output["sequences"] if self._top_logprobs else output
            new: list[list[int]] = sequences[:, self.session().prompt.shape[1] :].tolist()
            if self._top_logprobs:
                self._add_logprobs(output["logits"], new, output.get("beam_indices"))
        return new

    def streamed(self, rows: list[list[int]]) -> list[list[int]]:
        """While `generate` runs: `rows`, cut to the steps whose `logprobs` are known by now."""
        if not self._top_logprobs:
            return rows
        known = self._add_logprobs(recorded_logits(), rows)
        return [row[:known] for row in rows]

    def session(self) -> GenerateSession:
        """The processor's state. Call it on the thread that runs `generate`."""
        if (session := session_of(self.processor)) is None:
            raise ConstraintError(
                "The model's generate never called its logits processors, so nothing was "
                "constrained. Use one of transformers' own decoding methods."
            )
        return session

    def _add_logprobs(
        self, logits: Sequence[Tensor], rows: list[list[int]], beams: Tensor | None = None
    ) -> int:
        """Extends `logprobs` by the steps that it lacks. Returns how many steps it has then."""
        self.logprobs = self.logprobs or [[] for _ in rows]
        start, steps = len(self.logprobs[0]), []
        new = torch.tensor([row[start:] for row in rows], dtype=torch.long)
        for at, scores in enumerate(logits[start : len(rows[0])]):
            if beams is not None:  # -1 after the end of a beam
                scores = scores[beams[:, min(at, beams.shape[1] - 1)].long()]
            values = scores.log_softmax(-1, dtype=torch.float32)
            # The pad id may have no logit.
            tokens = new[:, at, None].to(values.device).clamp(max=values.shape[1] - 1)
            best = values.topk(min(self._top_logprobs, values.shape[1]))
            steps.append((values.gather(1, tokens)[:, 0], best.indices, best.values))
        columns = (torch.stack(some, 1).numpy(force=True) for some in zip(*steps, strict=True))
        for known, *row in zip(self.logprobs, *columns, strict=True) if steps else ():
            known += token_logprobs(*row)
        return len(self.logprobs[0])


class _Abandoned(Exception):
    """Ends `generate` when the caller has closed the generator."""


class TurnTakingStreamer(Generic[T]):
    """A transformers streamer that blocks `generate` after each step, until more is asked for.

    `parse` gets the new tokens of `count` rows, and whether they are final. It runs on the thread
    of `generate`, since the processor's state is local to that thread.
    """

    def __init__(self, count: int, parse: Callable[[Rows, bool], T]):
        self._count, self._parse = count, parse
        self._rows: Rows | None = None
        self._answers: queue.SimpleQueue[tuple[T | BaseException, bool]] = queue.SimpleQueue()
        self._go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def __deepcopy__(self, memo: Any) -> TurnTakingStreamer[T]:
        return self  # PEFT copies the keywords of `generate`

    def answers(self, generate: Callable[..., Rows], device: str) -> Generator[T, None, None]:
        """After each step of `generate(streamer=self)`, what `parse` makes of the rows."""
        # Autocast is set per thread.
        casting = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if casting else None
        thread = threading.Thread(target=self._run, args=(generate, device, dtype), daemon=True)
        thread.start()
        try:
            last = False
            while not last:
                answer, last = self._answers.get()
                if isinstance(answer, BaseException):
                    raise answer
                yield answer
                self._go_on.put(True)
        finally:
            self._go_on.put(False)
            if thread is not threading.current_thread():
                thread.join()

    def put(self, tokens: torch.Tensor) -> None:
        if self._rows is None:  # the prompts come first, not always once per row
            self._rows = [[] for _ in range(self._count)]
            return
        for row, new in zip(self._rows, tokens.reshape(self._count, -1).tolist(), strict=True):
            row += new
        with paused():  # the caller may take any time to ask for more
            self._answers.put((self._parse(self._rows, False), False))
            if not self._go_on.get():
                raise _Abandoned

    def end(self) -> None:
        pass

    def _run(self, generate: Callable[..., Rows], device: str, dtype: torch.dtype | None) -> None:
        answer: Any
        try:
            with torch.autocast(device if dtype else "cpu", dtype, enabled=dtype is not None):
                answer = self._parse(generate(streamer=self), True)
        except _Abandoned:
            return
        except BaseException as error:
            answer = error
        self._answers.put((answer, True))
