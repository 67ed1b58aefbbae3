"""From labelled texts to a report."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from constrained_gen.engine.engine import Engine
from constrained_gen.engine.result import Result
from constrained_gen.tasks.extraction.extract import extraction_options, start_extraction
from constrained_gen.tasks.extraction.prompts import read_examples
from constrained_gen.tasks.learning import require_extra
from constrained_gen.tasks.learning.comparison import Comparer, Comparisons
from constrained_gen.tasks.learning.examples import leaving_own_out
from constrained_gen.tasks.learning.extraction import start_with_profile
from constrained_gen.tasks.learning.labels import read_labels
from constrained_gen.tasks.learning.profile import as_profile, keywords_with
from constrained_gen.tasks.learning.report import Report


def evaluate(
    engine: Engine,
    labelled: Any,
    schema: Any,
    instructions: str | None,
    examples: Iterable[tuple[str, Any]],
    profile: Any,
    compare: Comparisons | None,
    keywords: Mapping[str, Any],
) -> Report:
    """No text sees its own label among the examples, which would flatter the figures."""
    require_extra("evaluate")
    if profile is not None:
        profile = as_profile(profile)
        keywords = keywords_with(profile, instructions, examples, keywords)
    options = extraction_options(engine.model, keywords)
    if options.settings.copies > 1:
        raise TypeError(
            "evaluate() scores one answer for each text. Leave num_return_sequences out."
        )
    comparer = Comparer(schema, keywords.get("documents"), compare)
    labels = read_labels(labelled, comparer.fields, options.locale, options.has_media)
    texts = [one.text for one in labels]
    if profile is not None:
        call = start_with_profile(engine, texts, schema, profile, options, hides_own=True)
    else:
        pairs = read_examples(examples)
        selection = leaving_own_out([one.text for one in pairs])
        call = start_extraction(engine, texts, schema, instructions, pairs, options, selection)
    return Report(list(map(comparer.compared, labels, call.answer())), comparer.fields)


def score(
    results: Iterable[Result], labelled: Any, schema: Any, compare: Comparisons | None
) -> Report:
    require_extra("score")
    comparer, results = Comparer(schema, None, compare), list(results)
    labels = read_labels(labelled, comparer.fields)
    if len(results) != len(labels) or not all(isinstance(one, Result) for one in results):
        raise ValueError(f"score() takes one Result for each of the {len(labels)} labels.")
    for label, result in zip(labels, results, strict=True):
        if result.source not in (None, label.text):
            raise ValueError(f"{label.name} has another text than its result. Keep one order.")
    return Report(list(map(comparer.compared, labels, results)), comparer.fields)
