"""The public names for labels, and the calls on results that need no model."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from constrained_gen.api.constraint import compiled_all
from constrained_gen.engine.result import Result
from constrained_gen.review_page import page
from constrained_gen.tasks.learning import evaluate
from constrained_gen.tasks.learning.comparison import Comparisons
from constrained_gen.tasks.learning.labels import LabelFile
from constrained_gen.tasks.learning.profile import Profile
from constrained_gen.tasks.learning.report import Report

__all__ = ["Comparisons", "LabelFile", "Labelled", "Profile", "Report", "review", "score"]

Labelled = Iterable[tuple[Any, Any]] | LabelFile | str | os.PathLike[str]


def score(
    results: Iterable[Result],
    labelled: Labelled,
    schema: Any,
    *,
    compare: Comparisons | None = None,
) -> Report:
    """As `LLM.evaluate`, for results that are there already, one for each label."""
    return evaluate.score(results, labelled, compiled_all(schema), compare)


def review(
    results: Result | Iterable[Result],
    path: str | os.PathLike[str],
    *,
    names: Iterable[Any] | None = None,
) -> None:
    """Write one HTML page, on which a person checks what `extract` returned, and downloads labels.

    `names`, such as the texts' files, go on the page and into its downloads. It holds the texts.
    """
    page.review(results, path, names)
