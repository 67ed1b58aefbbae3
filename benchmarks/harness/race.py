"""Running contenders in turn over the same documents."""

import gc
import sys
from typing import NamedTuple

import torch

from benchmarks.harness.clocks import Stopwatch, timed
from benchmarks.harness.contenders import BASELINE, CONTENDERS, PEERS
from benchmarks.harness.script import Script


class Lap(NamedTuple):
    """One call of `generate`."""

    seconds: float
    own_seconds: float  # in the contender's logits processors
    steps: int
    rows: int
    followed: int
    valid: int
    cut: bool  # stopped by the time limit


class Entrant:
    """A contender, its compiled schemas, and what it cost to get them."""

    def __init__(self, name, model, tokenizer):
        self.name = name
        self._device = model.device
        self._contender, self.setup_seconds = timed(
            self._device, lambda: CONTENDERS[name](model, tokenizer)
        )
        self.compile_seconds = []
        self._compiled = {}

    def compile(self, schema):
        if schema not in self._compiled:
            self._compiled[schema], seconds = timed(
                self._device, lambda: self._contender.compile(schema)
            )
            self.compile_seconds.append(seconds)
        return self._compiled[schema]

    def processors(self, compiled):
        return self._contender.processors(compiled)

    def run(self, script, **options):
        compiled = [self.compile(document.schema) for document in script.documents]
        stopwatch = Stopwatch(self._device)
        gc.collect()  # Nobody pays for the garbage of the one before.
        generated, seconds = timed(
            self._device, lambda: self._contender.generate(script, compiled, stopwatch, **options)
        )
        generated = generated.cpu()
        rows, steps = generated.shape
        cut = steps < script.steps and seconds >= (options.get("max_time") or float("inf"))
        checks = script.followed(generated), script.valid(generated)
        return Lap(seconds, stopwatch.seconds(), steps, rows, *checks, cut)

    def admits(self, script, width):
        """Whether it compiles the one document's schema and lets its tokens through."""
        try:
            compiled = self.compile(script.documents[0].schema)
            if self.name not in PEERS:  # A rehearsal would warm our caches.
                return True
            processors = self._contender.processors([compiled])
            input_ids = script.prompts
            for token in script.tokens[0]:
                scores = torch.zeros(1, width, device=input_ids.device)
                for processor in processors:
                    scores = processor(input_ids, scores)
                if scores[0, token].isneginf():
                    return False
                input_ids = torch.cat([input_ids, token.view(1, 1).to(input_ids.device)], dim=1)
        except Exception as error:  # Each library refuses a schema in its own way.
            print(f"{self.name} refused a schema: {str(error)[:100]!r}", file=sys.stderr)
            return False
        return True


def screened(documents, entrants, tokenizer, device, max_new_tokens):
    """The documents that fit the budget and that every contender can write."""
    for document in documents:
        script = Script([document], tokenizer, device)
        if script.steps <= max_new_tokens and all(
            entrant.admits(script, len(tokenizer))
            for entrant in entrants
            if entrant.name != BASELINE
        ):
            yield document


def race(entrants, warm_up, scripts, **options):
    """Each entrant's first call, and its laps. Taking turns spreads a machine's drift over all.

    An entrant gets no more laps after one that hit the time limit.
    """
    first = {}
    for entrant in entrants:
        # The baseline goes first and unlimited: it is the one that compiles the model.
        limit = {"max_time": None} if entrant.name == BASELINE else {}
        first[entrant.name] = entrant.run(warm_up, **{**options, **limit})
    laps = {entrant.name: [] for entrant in entrants}
    for turn, script in enumerate(scripts):
        start = turn % len(entrants)
        for entrant in entrants[start:] + entrants[:start]:
            if not any(lap.cut for lap in laps[entrant.name]):
                laps[entrant.name].append(entrant.run(script, **options))
    return first, laps
