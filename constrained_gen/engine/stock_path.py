"""Calls in stock `generate`: requests become batches, and their progress becomes events."""

from __future__ import annotations

import gc
from collections import deque
from functools import partial
from typing import Any

from constrained_gen.engine.encoding import EncodedCall
from constrained_gen.engine.events import Event, Events, Output
from constrained_gen.engine.output_processor import OutputProcessor, RawOutput
from constrained_gen.engine.sampling import (
    SeededSampler,
    mixed_seed,
    sampling_params,
    seeded,
    seeds_of,
)
from constrained_gen.errors import ConstraintError, Failure
from constrained_gen.hf.batching import BatchPlan, must_stay_together, plan_batches
from constrained_gen.hf.fallback import StockBatch, TurnTakingStreamer
from constrained_gen.kernels.placement import input_device
from constrained_gen.models.memory import EXPECTED_TOKENS, cache_memory, is_out_of_memory
from constrained_gen.runtime.runtime import Limits

_GROWTH = 4  # of the steps, for a row that runs again
_OUT_OF_MEMORY = Failure(
    "out_of_memory", "Out of memory on this row alone. Shorten it, or lower the budget."
)


class StockRun:
    """Batches are sized for outputs of a usual length. A row that turns out longer runs again, in a
    smaller batch. A batch that runs out of memory, or in which a row fails, is halved."""

    def __init__(self, call: EncodedCall, outputs: OutputProcessor):
        self._call, self._outputs, self._settings = call, outputs, call.settings
        self._seeds = seeds_of(call)
        self._rows = {number: row for number, row in enumerate(call.requests) if not row.failure}

    def events(self, limits: Limits) -> Events[Output]:
        settings, outputs, stream = self._settings, self._outputs, self._call.options.stream
        together = must_stay_together(settings)
        # A sample that was drawn afresh whenever it grew long would favour short ones.
        can_rerun = not stream and bool(self._seeds or not settings.value("do_sample"))
        plan = partial(self._plan, limits)
        expected = EXPECTED_TOKENS if can_rerun else None
        pending = deque(self._one_batch() if together else plan(list(self._rows), expected))
        if refused := outputs.refused():
            yield Event(refused)
        while pending:
            numbers, steps = current = pending.popleft()
            batch, indices = self.batch(current), self._call.outputs_of(numbers)
            run, collect = partial(self.run, batch, current), partial(self.collect, batch, current)
            try:
                if stream:
                    streamer = TurnTakingStreamer(len(indices), collect)
                    yield from streamer.answers(run, input_device(settings.model).type)
                else:
                    event = collect(run())
                    longer = [n for n in numbers if n * self._call.copies not in event.outputs]
                    pending += plan(longer, _GROWTH * steps)
                    yield event
                continue
            except Exception as error:
                is_of_row = isinstance(error, ConstraintError) and bool(batch.processor.states)
                can_narrow = not (together or (stream and len(numbers) > 1))
                if not (can_narrow and (is_of_row or is_out_of_memory(error))):
                    raise
                failure = Failure("decoding", str(error)) if is_of_row else _OUT_OF_MEMORY
            if not is_of_row:
                gc.collect()  # the traceback's frames held the batch's tensors
            if len(numbers) > 1:
                halves = numbers[len(numbers) // 2 :], numbers[: len(numbers) // 2]
                pending.extendleft(BatchPlan(half, steps) for half in halves)
                continue
            states = batch.processor.states
            tokens = states[0].tokens if is_of_row and len(states) == 1 else []
            raw = RawOutput(tokens, self._rows[numbers[0]].ids, failure=failure)
            yield Event(outputs.parsed(dict.fromkeys(indices, raw)))

    def batch(self, plan: BatchPlan) -> StockBatch:
        call, settings, sampler = self._call, self._settings, None
        indices, rows = call.outputs_of(plan.numbers), [self._rows[at] for at in plan.numbers]
        if self._seeds:
            seeds = [self._seeds[index] for index in indices]
            lengths = [len(call.request_of(index).ids) for index in indices]
            sampler = SeededSampler(sampling_params(settings), seeds, lengths)
        inputs, alternatives = call.model_inputs(rows), call.options.alternatives
        batch = StockBatch(
            settings, call.tokenizer, inputs, rows, plan.steps, call.eos, alternatives, sampler
        )
        batch.processor.first_row = indices[0]
        return batch

    def run(self, batch: StockBatch, plan: BatchPlan, **more: Any) -> list[list[int]]:
        """With a seed, torch's own generators are left as they were."""
        row = self._rows[plan.numbers[0]]
        if row.seed is None and not self._seeds:
            return batch.run(**more)
        device, seed = input_device(self._settings.model), mixed_seed(row.seed or 0, row)
        with seeded(device, seed, bool(self._settings.value("do_sample")) and not self._seeds):
            return batch.run(**more)

    def collect(
        self, batch: StockBatch, plan: BatchPlan, rows: list[list[int]], final: bool = True
    ) -> Event[Output]:
        """If `final`, an output that the event lacks must run again with more steps."""
        session, indices = batch.session(), self._call.outputs_of(plan.numbers)
        rows, found = rows if final else batch.streamed(rows), dict[int, RawOutput]()
        for slot, (index, tokens) in enumerate(zip(indices, rows, strict=True)):
            at = slot * len(session.prompt) // len(rows)  # beams may outnumber the outputs
            state = session.tracker.states[at]
            shaped = state is not None and state.was_shaped(tokens)
            steps = batch.logprobs[slot] if batch.logprobs else None
            found[index] = RawOutput(list(tokens), session.prompt[at], shaped, logprobs=steps)
        if final and session.generated >= plan.steps - 1:
            cut = (index for index in indices if self._is_cut(index, found[index], plan.steps))
            for index in self._call.outputs_of({at // self._call.copies for at in cut}):
                del found[index]
        return Event(self._outputs.parsed(found, final))

    def _is_cut(self, index: int, output: RawOutput, steps: int) -> bool:
        """Whether it needs more steps than its batch had. transformers may force a last EOS."""
        if self._call.request_of(index).budget <= steps:
            return False
        has_beams = self._settings.beams > 1  # a better one may be under way
        before_last = output._replace(tokens=output.tokens[: steps - 1])
        return has_beams or not self._outputs.has_ended(index, before_last)

    def _plan(self, limits: Limits, numbers: list[int], expected: int | None) -> list[BatchPlan]:
        settings, rows = self._settings, {number: self._rows[number] for number in numbers}
        has_seed = any(row.seed is not None for row in rows.values())
        if not rows or (has_seed and settings.value("do_sample") and not self._seeds):
            # The rows of a batch would share one generator.
            return [BatchPlan([number], row.budget) for number, row in rows.items()]
        memory = cache_memory(input_device(settings.model), limits.max_memory)
        keeps_logits = bool(self._call.options.alternatives)
        return plan_batches(settings, rows, expected, memory, limits.max_rows, keeps_logits)

    def _one_batch(self) -> list[BatchPlan]:
        """For keywords that go by a row's index in the batch."""
        rows, switch = self._call.requests, self._settings.rope_switch
        for number, row in enumerate(rows):
            if row.failure:  # leaving it out would shift the others
                raise ValueError(f"Prompt {number}: {row.failure.message}")
            if switch and len(row.ids) > switch and any(len(r.ids) < len(row.ids) for r in rows):
                raise ValueError(
                    f"Prompt {number} has over {switch:,} tokens, so the model's RoPE would change "
                    "for the shorter prompts of its batch too. Give it a call of its own."
                )
        budget = min((row.budget for row in rows), default=0)
        for row in rows:
            row.budget = budget
        return [BatchPlan(list(self._rows), budget)] if rows else []
