"""Calls on our runtime: requests become sequences, and their progress becomes events."""

from __future__ import annotations

from collections import Counter
from contextlib import closing

from torch import Tensor

from constrained_gen.engine.encoding import EncodedCall
from constrained_gen.engine.events import Event, Events, Output
from constrained_gen.engine.output_processor import OutputProcessor, RawOutput
from constrained_gen.engine.sampling import sampling_params, seeds_of
from constrained_gen.errors import ConstraintError
from constrained_gen.runtime.driver import Job, Submit
from constrained_gen.runtime.scoring import Continuations, search_groups
from constrained_gen.runtime.sequence import Sequence


def sequences_of(call: EncodedCall) -> list[Sequence]:
    """One for each output that can run."""
    params, eos, seeds = sampling_params(call.settings), frozenset(call.eos), seeds_of(call)
    return [
        Sequence(
            request.ids.copy(),
            request.budget,
            eos,
            request.constraint,
            params,
            seeds[index] if seeds else None,
            call.stop_strings,
            images=request.images,
            shared_length=len(request.ids) - 1 if call.copies > 1 else 0,
            number=index,
            top_logprobs=call.options.alternatives,
            ends_repetition=request.ends_repetition,
            cache_salt=call.options.cache_salt,
            is_streamed=call.options.stream,
        )
        for number, request in enumerate(call.requests)
        if not request.failure
        for index in call.outputs_of([number])
    ]


def generate(sequences: list[Sequence], outputs: OutputProcessor, submit: Submit) -> Events[Output]:
    if refused := outputs.refused():
        yield Event(refused)
    with closing(Job(sequences)) as job:
        if sequences:
            submit(job)
        shown = {one: one.prompt_length for one in sequences if one.is_streamed}
        yield Event({}, job)
        while job.remaining:
            ended, grown = {}, {}
            for sequence in job.take_finished():
                ended[sequence.number] = _output_of(sequence)
                shown.pop(sequence, None)
            for sequence, length in shown.items():
                output = _output_of(sequence) if len(sequence.tokens) > length else None
                # One that has just ended is about to be handed over, with all that is known of it.
                if output and not sequence.eos.intersection(output.tokens[-1:]):
                    grown[sequence.number] = output
                    shown[sequence] = sequence.prompt_length + len(output.tokens)
            yield Event(outputs.parsed(ended) | outputs.parsed(grown, final=False), job)


def _output_of(one: Sequence) -> RawOutput:
    prompt, cached = one.tokens[: one.prompt_length], one.cached_tokens or 0
    if not one.top_logprobs:
        return RawOutput(one.output, prompt, one.was_shaped, one.failure, cached)
    steps = one.token_logprobs.copy()  # before the tokens, which another thread adds first
    return RawOutput(one.output[: len(steps)], prompt, one.was_shaped, one.failure, cached, steps)


def score(
    work: list[Continuations], eos: list[int], submit: Submit, margin: float | None
) -> Events[Tensor]:
    """For each prompt, the biased log-probability of each continuation and then any of `eos`.

    With a `margin`, continuations are read in rounds, which needs a cache that outlives a job.
    """
    for searches in search_groups(work, eos, margin):
        sequences = [one for search in searches.values() for one in search.next_round()]
        while sequences:
            with closing(Job(sequences)) as job:
                submit(job)
                left, sequences = Counter(one.number for one in sequences), []
                yield Event({}, job)
                while job.remaining:
                    done = {}
                    for sequence in job.take_finished():
                        number = sequence.number
                        if sequence.failure:
                            raise ConstraintError(f"Prompt {number}: {sequence.failure.message}")
                        left[number] -= 1
                        if not left[number]:
                            sequences += (more := searches[number].next_round())
                            if not more:
                                done[number] = searches[number].totals()
                    yield Event(done, job)
