"""A request under way on our runtime, as a generator of steps.

So callers that block and callers that await share all the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing

from constrained_gen.api.call import Steps
from constrained_gen.api.output_processor import OutputProcessor, RowOutput
from constrained_gen.api.request import Request
from constrained_gen.api.seeds import seeds_of
from constrained_gen.runtime.driver import Job
from constrained_gen.runtime.sequence import SamplingParams, Sequence


def sequences_of(request: Request, params: SamplingParams) -> list[Sequence]:
    copies, eos, sequences = request.copies, frozenset(request.eos), []
    seeds = seeds_of(request)
    for number, row in enumerate(request.rows):
        for index in () if row.error else request.outputs_of([number]):
            sequence = Sequence(
                row.ids.copy(),
                row.budget,
                eos,
                row.constraint,
                params,
                seeds[index] if seeds else None,
                request.stop_strings,
                images=row.images,
                shared_length=len(row.ids) - 1 if copies > 1 else 0,
                number=index,
                top_logprobs=request.alternatives,
                ends_repetition=row.ends_repetition,
                cache_salt=request.cache_salt,
            )
            sequences.append(sequence)
    return sequences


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
