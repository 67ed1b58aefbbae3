"""How often the answers were right, overall and by field, and where they were not."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from constrained_gen.engine.result import Field, Result
from constrained_gen.review_page import page
from constrained_gen.tasks.extraction.answers import dumps
from constrained_gen.tasks.learning.calibration import field_at
from constrained_gen.tasks.learning.comparison import Compared, Outcome
from constrained_gen.tasks.learning.fields import Fields, covering
from constrained_gen.tasks.learning.risk import Array

_PRINTED_ERRORS = 10
_CURVE_POINTS = 100


@dataclass(frozen=True)
class Score:
    """Over values. Each figure has its 95% interval. One that counts nothing is 0, from 0 to 1."""

    precision: float
    recall: float
    f1: float
    precision_interval: tuple[float, float]
    recall_interval: tuple[float, float]
    f1_interval: tuple[float, float]
    right: int
    given: int
    wanted: int


class Error(NamedTuple):
    """A row of `Report.errors`."""

    row: int
    """The label's index."""
    name: str
    """Where it came from, such as "line 7 of labels.csv"."""
    field: str
    """Its JSON pointer in the answer. An item that was missed has the index "-"."""
    kind: Literal["wrong", "missed", "extra"]
    given: Any
    wanted: Any
    confidence: float | None
    review: bool | None


class _Rated(NamedTuple):
    """The fields of all answers that have a confidence."""

    confidence: Array
    is_value: Array
    is_wrong: Array
    review: Array  # NaN where it is not set

    def rates(self, accepted: Array) -> tuple[float, float]:
        """Their share, and their error rate. As in `risk`, a rightly empty field does not count."""
        counted = np.logical_or(self.is_value, self.is_wrong)[accepted].sum()
        return float(accepted.mean()), float(self.is_wrong[accepted].sum() / max(counted, 1))

    def curve(self) -> list[tuple[float, float, float]]:
        shares = np.linspace(1, 0, _CURVE_POINTS if self.confidence.size else 0)
        thresholds = (float(np.quantile(self.confidence, one, method="lower")) for one in shares)
        return [(one, *self.rates(self.confidence >= one)) for one in dict.fromkeys(thresholds)]

    def auroc(self) -> float | None:
        from sklearn.metrics import roc_auc_score

        is_right, confidence = (
            1 - self.is_wrong[self.is_value > 0],
            self.confidence[self.is_value > 0],
        )
        return float(roc_auc_score(is_right, confidence)) if len({*is_right}) == 2 else None


class Report(Score):
    """The overall `Score`, one for each of `fields`, and the `errors`."""

    def __init__(self, compared: list[Compared], fields: Fields):
        super().__init__(**vars(overall(compared)))
        self._compared, self._schema = compared, fields.schema
        self.results: list[Result] = [one.result for one in compared]
        self.errors: list[Error] = []
        by_path: dict[str, dict[int, list[Outcome]]] = defaultdict(lambda: defaultdict(list))
        rows = []
        for row, (label, result, outcomes, wrong) in enumerate(compared):
            own = {}
            for at, value in fields.of(fields.answer(result)):
                if field := field_at(result, at.pointer, value):
                    own[at.pointer] = field
                    rows.append(
                        (field.confidence, value is not None, at.pointer in wrong, field.review)
                    )
            for outcome in outcomes:
                by_path[outcome.at.path][row].append(outcome)
                if not outcome.is_right:
                    self.errors.append(_error(row, label.name, outcome, own))
        self.fields: dict[str, Score] = {p: _score(by_path[p].values()) for p in sorted(by_path)}
        """By path, such as "/items/*/price"."""
        rated = _Rated(*np.array(rows, float).reshape(-1, 4).T)
        self.auroc: float | None = rated.auroc()
        """The chance that a right value has a higher confidence than a wrong one."""
        self.curve: list[tuple[float, float, float]] = rated.curve()
        """Thresholds, each with the share of fields that reach it, and their error rate."""
        self.accepted: float | None = None
        """With a profile that sets `review`: the share of fields that were not flagged."""
        self.error_rate: float | None = None
        """The share of those that were wrong, counted as `max_error` is."""
        if not np.isnan(rated.review).all():
            self.accepted, self.error_rate = rated.rates(rated.review == 0)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As one HTML page, with the figures, a plot, and each text that has an error."""
        notes: dict[int, list[tuple[str, Any]]] = defaultdict(list)
        for one in self.errors:
            notes[one.row].append((one.field, one.wanted))
        documents = [
            page.document(one.result, one.label.name, one.label.text, notes[row])
            for row, one in enumerate(self._compared)
            if row in notes
        ]
        point = None if self.accepted is None else (self.accepted, self.error_rate or 0.0)
        summary = page.Summary(self._table(), self._notes(), [one[1:] for one in self.curve], point)
        page.write(path, documents, self._schema, summary)

    def __repr__(self) -> str:
        lines = [*_aligned(self._table()), *self._notes()]
        if self.errors:
            rows = [["Text", "Field", "Error", "Given", "Wanted"]]
            for _, name, field, kind, *values, _, _ in self.errors[:_PRINTED_ERRORS]:
                rows.append([name, field, kind, *("" if v is None else dumps(v) for v in values)])
            lines += ["", *_aligned(rows)]
        if (more := len(self.errors) - _PRINTED_ERRORS) > 0:
            lines.append(f"... and {more} more")
        return "\n".join(lines)

    def _table(self) -> list[list[str]]:
        rows = [["Field", "Labels", "Precision", "Recall", "F1"]]
        for name, one in [("All", self), *(pair for pair in self.fields.items() if pair[0])]:
            figures = (one.precision, one.recall, one.f1)
            intervals = (one.precision_interval, one.recall_interval, one.f1_interval)
            cells = map("{:.2f} ({[0]:.2f}-{[1]:.2f})".format, figures, intervals, intervals)
            rows.append([name, str(one.wanted), *cells])
        return rows

    def _notes(self) -> list[str]:
        notes = [
            f"Texts: {len(self.results)}. Errors: {len(self.errors)}. Brackets hold 95% intervals."
        ]
        if failed := [one.error for one in self.results if one.error]:
            notes.append(f"{len(failed)} failed, and count as missed. The first: {failed[0]}")
        if self.accepted:
            notes.append(
                f"{self.accepted:.0%} of the fields need no review, and {self.error_rate:.1%} of "
                "those are wrong."
            )
        return notes + ["Every field is flagged for review."] * (self.accepted == 0)


def overall(compared: list[Compared]) -> Score:
    return _score(one.outcomes for one in compared)


def _score(texts: Iterable[list[Outcome]]) -> Score:
    counts = [
        np.reshape([(o.is_right, o.given is not None, o.wanted is not None) for o in one], (-1, 3))
        for one in texts
    ]
    right, given, wanted = np.array([one.sum(0) for one in counts], int).T
    precision, around_precision = _share(right, given)
    recall, around_recall = _share(right, wanted)
    f1, around_f1 = _share(right, (given + wanted) / 2)
    sums = (int(one.sum()) for one in (right, given, wanted))
    return Score(precision, recall, f1, around_precision, around_recall, around_f1, *sums)


def _share(parts: Array, totals: Array) -> tuple[float, tuple[float, float]]:
    """With Korn and Graubard's interval for clustered data (Survey Methodology 24, 1998): that of
    Clopper and Pearson, for as many independent values as would vary this much between texts."""
    from scipy.special import betaincinv

    if not (total := totals.sum()):
        return 0.0, (0.0, 1.0)
    share, size = float(parts.sum() / total), np.count_nonzero(totals)
    variance = np.sum((parts - share * totals) ** 2) / total**2 * size / max(size - 1, 1)
    size = min(share * (1 - share) / variance if variance > 1e-12 else size, total)
    right, wrong = share * size, (1 - share) * size
    low = betaincinv(right, wrong + 1, 0.025) if right else 0
    return share, (float(low), float(betaincinv(right + 1, wrong, 0.975) if wrong else 1))


def _error(row: int, name: str, outcome: Outcome, fields: dict[str, Field]) -> Error:
    at, given, wanted, _ = outcome
    field = next((fields[one] for one in covering(at.pointer, fields)), None)
    kind: Any = "missed" if given is None else "extra" if wanted is None else "wrong"
    rating = (field.confidence, field.review) if field else (None, None)
    return Error(row, name, at.pointer, kind, given, wanted, *rating)


def _aligned(rows: list[list[str]]) -> list[str]:
    """A terminal would obey control characters."""
    rows = [
        ["".join(c if c.isprintable() else " " for c in cell[:40]) for cell in row] for row in rows
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
