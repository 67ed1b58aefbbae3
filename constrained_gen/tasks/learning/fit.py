"""From labelled texts to a profile."""

from __future__ import annotations

import math
import sys
import warnings
from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from hashlib import blake2b
from numbers import Real
from typing import Any

from tqdm import tqdm

from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import waited
from constrained_gen.engine.result import Result
from constrained_gen.models.pretrained import weights_fingerprint
from constrained_gen.tasks.extraction.answers import dumps
from constrained_gen.tasks.extraction.extract import extraction_options, start_extraction
from constrained_gen.tasks.extraction.parts import TURN_TOKENS, Splitter
from constrained_gen.tasks.learning import calibration, require_extra, risk
from constrained_gen.tasks.learning.comparison import Compared, Comparer, Comparisons
from constrained_gen.tasks.learning.examples import (
    COUNTS,
    MOST_TOKENS,
    NAMES,
    Example,
    Examples,
    Strategy,
    fitting,
)
from constrained_gen.tasks.learning.fields import Fields
from constrained_gen.tasks.learning.labels import Label, read_labels
from constrained_gen.tasks.learning.profile import Profile, storable
from constrained_gen.tasks.learning.report import overall

LEAST_LABELS = 20
_MOST_VALIDATED = 200  # texts; more would take long, and hardly change the choice
_LEAST_GAIN = 0.01  # in F1, for which a longer prompt is worth its time
_FOR_EACH_TEXT = ("images", "audio", "source", "examples", "profile", "num_return_sequences")


def fit(
    engine: Engine,
    labelled: Any,
    schema: Any,
    instructions: str | None,
    max_error: float | None,
    compare: Comparisons | None,
    verbose: bool,
    keywords: Mapping[str, Any],
) -> Profile:
    require_extra("fit")
    if max_error is not None and not (isinstance(max_error, Real) and 0 < max_error < 1):
        raise ValueError(f"max_error is a share between 0 and 1, such as 0.05; got {max_error!r}.")
    for name in keywords.keys() & _FOR_EACH_TEXT:
        raise TypeError(f"fit() takes no {name}. It learns from the labelled texts alone.")
    stored = storable(keywords)
    runs = _Runs(engine, schema, instructions, compare, keywords, verbose)
    fields = runs.comparer.fields
    labels = _shuffled(read_labels(labelled, fields, runs.options.locale))
    if (count := len({one.text for one in labels})) < LEAST_LABELS:
        raise ValueError(
            f"fit needs {LEAST_LABELS} different labelled texts, and has {count}. Label "
            f"{LEAST_LABELS - count} more, or pass these to extract as examples."
        )
    split = _learning_size(len(labels), max_error)
    learning, held_out = labels[:split], labels[split:]

    f1, examples, seen = runs.choice(learning)
    weights = calibration_of(seen, fields)

    rule, accepted, needed = None, 0.0, None
    if max_error and held_out:
        tested = runs.compared(held_out, examples, "held-out texts", hides_own=False)
        # A repeated text is either common, and must weigh as much, or a copy, and proves nothing.
        # So the test must pass both ways.
        known = {one.text for one in learning}
        new = {one.label.text: one for one in tested if one.label.text not in known}
        first, *tests = (sample_of(s, fields, weights) for s in (seen, tested, [*new.values()]))
        if rule := risk.certified(first, tests, max_error):
            accepted = tests[0].share(rule)
        else:
            # Nothing is promised, so the held-out labels are free to teach. The more there are, the
            # better similar examples do, so only another choice is worth making again.
            if examples.strategy == "similar":
                examples, seen = runs.examples(labels, "similar"), seen + tested
            else:
                f1, examples, seen = runs.choice(labels)
            weights = calibration_of(seen, fields)
    if max_error and not rule:
        needed = _labels_needed(sample_of(seen, fields, weights), len(labels), split, max_error)

    profile = Profile(
        model=str(getattr(engine.model, "name_or_path", "") or type(engine.model).__name__),
        weights=weights_fingerprint(engine.model),
        json_schema=fields.schema,
        instructions=instructions,
        keywords=stored,
        labels=len(labels),
        held_out=len(held_out) if rule else 0,
        f1=f1,
        strategy=examples.strategy,
        max_error=max_error,
        threshold=rule.threshold if rule else None,
        most_fields=rule.most if rule else 0,
        accepted=accepted,
        labels_needed=needed,
        calibration=weights,
        whole=sorted(fields.whole),
        example_count=COUNTS[examples.strategy],
        example_tokens=runs.room,
        examples=list(examples.pool),
    )
    if verbose:
        print(profile)
    return profile


class _Runs:
    """`extract` on labelled texts."""

    def __init__(
        self,
        engine: Engine,
        schema: Any,
        instructions: str | None,
        compare: Comparisons | None,
        keywords: Mapping[str, Any],
        verbose: bool,
    ):
        self._engine, self._given, self._verbose = engine, (schema, instructions), verbose
        self.options = extraction_options(engine.model, keywords)
        self.comparer = Comparer(schema, keywords.get("documents"), compare)
        self.room = min(MOST_TOKENS, engine.context // 2)

    def choice(self, labels: list[Label]) -> tuple[dict[Strategy, float], Examples, list[Compared]]:
        """The F1 of each strategy, the best one's examples, and its answers."""
        offered = {one: self.examples(labels, one) for one in COUNTS}
        tried = {
            one: self.compared(labels[:_MOST_VALIDATED], examples, NAMES[one])
            for one, examples in offered.items()
            if examples.pool or one == "none"
        }
        f1 = {one: overall(some).f1 for one, some in tried.items()}
        # Each costs more than the one before it.
        best = reduce(lambda a, b: b if f1[b] > f1[a] + _LEAST_GAIN else a, f1)
        return f1, offered[best], tried[best]

    def examples(self, labels: list[Label], strategy: Strategy) -> Examples:
        """Only those that can be shown, since a profile should hold no text without need."""
        count, splitter = COUNTS[strategy], Splitter(self._engine)
        pool = [
            Example(text, value, tokens)
            for text, value in {one.text: one.value for one in labels if count}.items()
            if (tokens := splitter.count(text + dumps(value)) + 2 * TURN_TOKENS) <= self.room
        ]
        if strategy == "fixed":
            pool = [pool[at] for at in fitting(pool, range(len(pool)), count, self.room)]
        return Examples(pool, strategy, count, self.room)

    def compared(
        self, labels: list[Label], examples: Examples, stage: str, hides_own: bool = True
    ) -> list[Compared]:
        texts, results = [one.text for one in labels], dict[int, Result]()
        given = *self._given, examples.pairs, self.options, examples.selection(hides_own)
        call = start_extraction(self._engine, texts, *given)
        interval = 0.1 if getattr(sys.stderr, "isatty", bool)() else 10  # for a log
        with tqdm(
            desc=stage,
            total=len(texts),
            unit="text",
            mininterval=interval,
            disable=not self._verbose,
        ) as bar:
            for some in waited(call.events):
                results |= some
                bar.update(len(some))
        if errors := [one.error for one in results.values() if one.error]:
            warnings.warn(f"{len(errors)} labelled texts failed. {errors[0]}", stacklevel=2)
        return [self.comparer.compared(one, results[at]) for at, one in enumerate(labels)]


def _shuffled(labels: list[Label]) -> list[Label]:
    """In a random order, which the order of a file does not change."""
    seen, keys = defaultdict[str, list[Label]](list), []
    for one in labels:
        if (copies := seen[one.text]) and copies[-1].value != one.value:
            warnings.warn(
                f"{copies[-1].name} and {one.name} label one text in two ways.", stacklevel=4
            )
        salt = len(copies).to_bytes(8, "little")
        # With a key, since users' own splits often go by a plain hash.
        keys.append(blake2b(one.text.encode(), key=b"fit", salt=salt).digest())
        copies.append(one)
    return [labels[at] for at in sorted(range(len(labels)), key=keys.__getitem__)]


def _learning_size(count: int, max_error: float | None) -> int:
    """A third, since the test of an error rate needs many. All, if that test could never pass."""
    spare = count - risk.least_texts(max_error) if max_error else 0
    return count if spare < LEAST_LABELS else min(max(count // 3, LEAST_LABELS), spare)


def _labels_needed(seen: risk.Sample, count: int, learning: int, max_error: float) -> int | None:
    least = risk.least_texts(max_error)
    held_out = risk.texts_needed(seen, max_error, math.ceil((count - learning) * 1.25))
    if held_out is None and learning < count:
        return None
    size = held_out or least
    return max(size + max(LEAST_LABELS, size // 2 * (size > least)) - count, 1)


def calibration_of(compared: list[Compared], fields: Fields) -> dict[str, float]:
    return calibration.fitted(
        (field.features, field.pointer not in one.wrong)
        for one in compared
        for field in calibration.observed(one.result, fields)
    )


def sample_of(compared: list[Compared], fields: Fields, weights: dict[str, float]) -> risk.Sample:
    """No field of an answer that was cut short is ever accepted."""
    return risk.Sample.of(
        [
            [
                (calibration.probability(weights, features), is_value, pointer in one.wrong)
                for pointer, is_value, features in calibration.observed(one.result, fields)
                if one.result.finish == "complete"
            ]
            for one in compared
        ]
    )
