"""A request under way in stock `generate`, as a generator of steps."""

from __future__ import annotations

import gc
from collections import deque
from functools import partial
from typing import Any

import torch

from constrained_gen.api.call import Steps
from constrained_gen.api.output_processor import OutputProcessor, RowOutput
from constrained_gen.api.request import Request
from constrained_gen.api.sampling import sampling_params
from constrained_gen.api.seeds import SeededSampler, mixed, seeds_of
from constrained_gen.errors import ConstraintError
from constrained_gen.hf.batching import BatchPlan, must_stay_together, plan_batches
from constrained_gen.hf.fallback import StockBatch
from constrained_gen.hf.streamer import TurnTakingStreamer
from constrained_gen.kernels.placement import input_device
from constrained_gen.models.memory import EXPECTED_TOKENS, default_memory, is_out_of_memory
from constrained_gen.runtime.runtime import Limits

_GROWTH = 4  # of the steps, for a row that runs again
_OUT_OF_MEMORY = "Out of memory on this row alone. Shorten it, or lower the budget."


class StockRun:
    """Batches are sized for outputs of a usual length. A row that turns out longer runs again, in a
    smaller batch. A batch that runs out of memory, or in which a row fails, is halved."""

    def __init__(self, request: Request, outputs: OutputProcessor):
        self._request, self._outputs, self._settings = request, outputs, request.settings
        self._seeds = seeds_of(request)
        self._rows = {number: row for number, row in enumerate(request.rows) if not row.error}

    def steps(self, limits: Limits, stream: bool) -> Steps:
        settings, outputs = self._settings, self._outputs
        together = must_stay_together(settings)
        # A sample that was drawn afresh whenever it grew long would favour short ones.
        can_rerun = not stream and bool(self._seeds or not settings.value("do_sample"))
        plan = partial(self._plan, limits)
        expected = EXPECTED_TOKENS if can_rerun else None
        pending = deque(self._one_batch() if together else plan(list(self._rows), expected))
        if outputs.refused:
            yield outputs.refused
        while pending:
            numbers, steps = current = pending.popleft()
            batch, indices = self.batch(current), self._request.outputs_of(numbers)
            try:
                if stream:
                    streamer = TurnTakingStreamer(
                        len(indices), partial(self.collect, batch, current)
                    )
                    run = partial(self.run, batch, current)
                    yield from streamer.answers(run, input_device(settings.model).type)
                    continue
                ended = self.collect(batch, current, self.run(batch, current))
                longer = [n for n in numbers if n * self._request.copies not in ended]
                pending += plan(longer, _GROWTH * steps)
                yield ended
                continue
            except Exception as error:
                is_of_row = isinstance(error, ConstraintError) and bool(batch.processor.states)
                can_narrow = not (together or (stream and len(numbers) > 1))
                if not (can_narrow and (is_of_row or is_out_of_memory(error))):
                    raise
                message = str(error) if is_of_row else _OUT_OF_MEMORY
            if not is_of_row:
                gc.collect()  # the traceback's frames held the batch's tensors
            if len(numbers) > 1:
                halves = numbers[len(numbers) // 2 :], numbers[: len(numbers) // 2]
                pending.extendleft(BatchPlan(half, steps) for half in halves)
                continue
            states = batch.processor.states
            tokens = states[0].tokens if is_of_row and len(states) == 1 else []
            for index in indices:
                outputs.update(index, RowOutput(tokens, self._rows[numbers[0]].ids, error=message))
            yield indices

    def batch(self, plan: BatchPlan) -> StockBatch:
        indices, sampler = self._request.outputs_of(plan.numbers), None
        if self._seeds:
            seeds = [self._seeds[index] for index in indices]
            lengths = [len(self._outputs.row(index).ids) for index in indices]
            sampler = SeededSampler(sampling_params(self._settings), seeds, lengths)
        batch = self._request.stock_batch(plan.numbers, plan.steps, sampler)
        batch.processor.first_row = indices[0]
        return batch

    def run(self, batch: StockBatch, plan: BatchPlan, **more: Any) -> list[list[int]]:
        """With a seed, torch's own generators are left as they were."""
        row = self._rows[plan.numbers[0]]
        if row.seed is None and not self._seeds:
            return batch.run(**more)
        on_gpu = input_device(self._request.model).type == "cuda"
        gpus = list(range(torch.cuda.device_count())) if on_gpu else []
        with torch.random.fork_rng(gpus):
            for generator in (
                torch.default_generator,
                *(torch.cuda.default_generators[n] for n in gpus),
            ):
                generator.manual_seed(mixed(row.seed or 0, row))
            return batch.run(**more)

    def collect(
        self, batch: StockBatch, plan: BatchPlan, rows: list[list[int]], final: bool = True
    ) -> list[int]:
        """Returns the outputs that have ended. If `final`, the others need more steps."""
        session, indices = batch.session(), self._request.outputs_of(plan.numbers)
        rows, found = rows if final else batch.streamed(rows), dict[int, RowOutput]()
        for place, (index, tokens) in enumerate(zip(indices, rows, strict=True)):
            at = place * len(session.prompt) // len(rows)  # beams may outnumber the outputs
            state = session.tracker.states[at]
            shaped = state is not None and state.was_shaped(tokens)
            steps = batch.logprobs[place] if batch.logprobs else None
            found[index] = RowOutput(list(tokens), session.prompt[at], shaped, logprobs=steps)
        if final and session.generated >= plan.steps - 1:
            cut = (index for index in indices if self._is_cut(index, found[index], plan.steps))
            for index in self._request.outputs_of({at // self._request.copies for at in cut}):
                del found[index]
        for index, output in found.items():
            self._outputs.update(index, output, final)
        return list(found) if final else []

    def _is_cut(self, index: int, output: RowOutput, steps: int) -> bool:
        """Of a batch that took all its steps. The last token may be an EOS that was forced."""
        if self._outputs.row(index).budget <= steps:
            return False
        has_beams = (self._settings.value("num_beams") or 1) > 1  # a better one may be under way
        before_last = output._replace(tokens=output.tokens[: steps - 1])
        return has_beams or not self._outputs.has_ended(index, before_last)

    def _plan(self, limits: Limits, numbers: list[int], expected: int | None) -> list[BatchPlan]:
        settings, rows = self._settings, {number: self._rows[number] for number in numbers}
        has_seed = any(row.seed is not None for row in rows.values())
        if not rows or (has_seed and settings.value("do_sample") and not self._seeds):
            # The rows of a batch would share one generator.
            return [BatchPlan([number], row.budget) for number, row in rows.items()]
        memory = limits.max_memory or default_memory(input_device(settings.model))
        keeps_logits = bool(self._request.alternatives)
        return plan_batches(settings, rows, expected, memory, limits.max_rows, keeps_logits)

    def _one_batch(self) -> list[BatchPlan]:
        """For keywords that go by a row's place in the batch."""
        rows, switch = self._request.rows, self._settings.rope_switch
        for number, row in enumerate(rows):
            if row.error:  # leaving it out would shift the others
                raise ValueError(f"Prompt {number}: {row.error}")
            if switch and len(row.ids) > switch and any(len(r.ids) < len(row.ids) for r in rows):
                raise ValueError(
                    f"Prompt {number} has over {switch:,} tokens, so the model's RoPE would change "
                    "for the shorter prompts of its batch too. Give it a call of its own."
                )
        budget = min((row.budget for row in rows), default=0)
        for row in rows:
            row.budget = budget
        return [BatchPlan(list(self._rows), budget)] if rows else []
