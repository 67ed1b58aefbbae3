"""A request under way, on our runtime or in stock `generate`.

Either is a generator of steps. So callers that block and callers that await share all the rest.
"""

from __future__ import annotations

import gc
from array import array
from collections.abc import Callable
from contextlib import closing
from functools import partial
from hashlib import blake2b
from typing import Any

import torch

from constrained_gen.api.call import Steps
from constrained_gen.api.output_processor import OutputProcessor, RowOutput
from constrained_gen.api.request import Request, RequestRow
from constrained_gen.hf.fallback import StockBatch, must_stay_together, plan_batches
from constrained_gen.hf.streamer import TurnTakingStreamer
from constrained_gen.kernels.placement import input_device
from constrained_gen.models.memory import default_memory, is_out_of_memory
from constrained_gen.runtime.driver import Job
from constrained_gen.runtime.runtime import Limits
from constrained_gen.runtime.sequence import SamplingParams, Sequence


def sequences_of(request: Request, params: SamplingParams) -> list[Sequence]:
    """Without a seed, a row takes one from torch's generator. A single row draws from that
    generator itself, and so gives what `model.generate` gives after `torch.manual_seed`."""
    copies, eos, sequences = request.copies, frozenset(request.eos), []
    is_single = len(request.rows) * copies == 1
    for number, row in enumerate(request.rows):
        seed = row.seed
        if seed is None and params.temperature and not is_single:
            seed = int(torch.randint(2**62, (), device="cpu"))
        for copy in () if row.error else range(copies):
            sequence = Sequence(
                row.ids.copy(),
                row.budget,
                eos,
                row.constraint,
                params,
                None if seed is None else _mixed(seed, row, copy),
                request.stop_strings,
                images=row.images,
                shared_length=len(row.ids) - 1 if copies > 1 else 0,
                number=number * copies + copy,
                top_logprobs=request.alternatives,
                cache_salt=request.cache_salt,
            )
            sequences.append(sequence)
    return sequences


def _mixed(seed: int, row: RequestRow, copy: int = 0) -> int:
    """Prompts under one seed must not all make the same choices."""
    data = b"%d %d " % (seed, copy) + array("i", row.ids).tobytes()
    return int.from_bytes(blake2b(data, digest_size=7).digest(), "little")


def on_runtime(
    sequences: list[Sequence], outputs: OutputProcessor, submit: Callable[[Job], None], stream: bool
) -> Steps:
    def output_of(one: Sequence) -> RowOutput:
        prompt, cached = one.tokens[: one.prompt_length], one.cached_tokens or 0
        if not one.top_logprobs:
            return RowOutput(one.output, prompt, one.was_shaped, one.error, cached)
        steps = one.token_logprobs.copy()  # before the tokens, which another thread adds first
        return RowOutput(one.output[: len(steps)], prompt, one.was_shaped, one.error, cached, steps)

    if outputs.refused:
        yield outputs.refused
    with closing(Job(sequences, stream)) as job:
        if sequences:
            submit(job)
        shown = {sequence: sequence.prompt_length for sequence in sequences if stream}
        while job.remaining:
            yield job
            ended = []
            for sequence in job.take_finished():
                outputs.update(sequence.number, output_of(sequence))
                ended.append(sequence.number)
                shown.pop(sequence, None)
            for sequence, length in shown.items():
                output = output_of(sequence) if len(sequence.tokens) > length else None
                # One that has just ended is about to be handed over, with all that is known of it.
                if output and not sequence.eos.intersection(output.tokens[-1:]):
                    outputs.update(sequence.number, output, final=False)
                    shown[sequence] = sequence.prompt_length + len(output.tokens)
            yield ended


def on_stock(request: Request, outputs: OutputProcessor, limits: Limits, stream: bool) -> Steps:
    """A batch that runs out of memory is halved."""
    settings, device = request.settings, input_device(request.model)
    rows = {number: row for number, row in enumerate(request.rows) if not row.error}
    is_seeded = settings.value("do_sample") and any(row.seed is not None for row in rows.values())
    together = must_stay_together(settings)
    if together and len(rows) < len(request.rows):  # leaving a row out would shift the others
        number, error = next((n, row.error) for n, row in enumerate(request.rows) if row.error)
        raise ValueError(f"Prompt {number}: {error}")
    if together:
        pending = [list(rows)]
    elif is_seeded:  # the rows of a batch share one generator
        pending = [[number] for number in rows]
    else:
        memory = limits.max_memory or default_memory(device)
        pending = plan_batches(settings, rows, memory, limits.max_rows, bool(request.alternatives))
    pending = [batch for batch in reversed(pending) if batch]
    if outputs.refused:
        yield outputs.refused
    while pending:
        numbers = pending.pop()
        indices = [n * request.copies + copy for n in numbers for copy in range(request.copies)]
        batch, first = request.stock_batch(numbers), rows[numbers[0]]
        run = partial(run_seeded, batch, request, first)
        parse = partial(collect, batch, indices, outputs)
        try:
            if stream:
                streamer = TurnTakingStreamer(len(indices), parse)
                yield from streamer.answers(run, device.type)
            else:
                yield parse(run())
            continue
        except Exception as error:
            if not is_out_of_memory(error) or together or stream:
                raise
        gc.collect()  # the traceback's frames held the batch's tensors
        if len(numbers) > 1:
            pending += [numbers[len(numbers) // 2 :], numbers[: len(numbers) // 2]]
            continue
        message = "Out of memory on this row alone. Shorten it, or lower the budget."
        for index in indices:
            outputs.update(index, RowOutput([], first.ids, error=message))
        yield indices


def run_seeded(
    batch: StockBatch, request: Request, row: RequestRow, **more: Any
) -> list[list[int]]:
    """Under the seed of `row`, if it has one. torch's own generators are left as they were."""
    if row.seed is None:
        return batch.run(**more)
    on_gpu = input_device(request.model).type == "cuda"
    gpus = list(range(torch.cuda.device_count())) if on_gpu else []
    with torch.random.fork_rng(gpus):
        for generator in (
            torch.default_generator,
            *(torch.cuda.default_generators[n] for n in gpus),
        ):
            generator.manual_seed(_mixed(row.seed, row))
        return batch.run(**more)


def collect(
    batch: StockBatch,
    indices: list[int],
    outputs: OutputProcessor,
    rows: list[list[int]],
    final: bool = True,
) -> list[int]:
    session = batch.session()
    for place, (index, tokens) in enumerate(zip(indices, rows, strict=True)):
        at = place * len(session.prompt) // len(rows)  # beams may outnumber the outputs
        state = session.tracker.states[at]
        shaped = state is not None and state.was_shaped(tokens)
        steps = batch.logprobs[place] if batch.logprobs else None
        output = RowOutput(list(tokens), session.prompt[at], shaped, logprobs=steps)
        outputs.update(index, output, final)
    return indices if final else []
