"""An answer against its label, value by value."""

from __future__ import annotations

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import regex
from pydantic import TypeAdapter

from constrained_gen.engine.result import Result
from constrained_gen.tasks.extraction.answers import dumps
from constrained_gen.tasks.learning.fields import (
    ROOT,
    Default,
    Fields,
    Location,
    covering,
    is_empty,
)
from constrained_gen.tasks.learning.labels import Label

Comparisons = Mapping[str, Callable[[Any, Any], bool]]

_TEMPORAL: dict[str, TypeAdapter[Any]] = {
    "date": TypeAdapter(date),
    "date-time": TypeAdapter(datetime),
    "time": TypeAdapter(time),
}
# Marks that change a meaning, as in "5%", "C#", "1/2", "-5", ".5", "O-" and "(500)".
_KEPT = r"[#%]|(?<=\d)\p{P}(?=\d)|(?<![\p{L}\d])[-.](?=\d)|(?<=\w)-(?!\w)|^\((?=.*\d\)$)"
_IGNORED = regex.compile(rf"({_KEPT})|[\s\p{{P}}\p{{Cf}}]")


class Outcome(NamedTuple):
    """One value of the answer, of the label or of both. The other is None."""

    at: Location  # in the answer; an item that it lacks has the index "-"
    given: Any
    wanted: Any
    is_right: bool = False


class Compared(NamedTuple):
    label: Label
    result: Result
    outcomes: list[Outcome]
    wrong: set[str]  # of the answer's fields; a missed value counts against the field that lacks it


class Comparer:
    def __init__(self, schema: Any, documents: Any, compare: Comparisons | None):
        own = {} if compare is None else compare
        if not (isinstance(own, Mapping) and all(map(callable, own.values()))):
            raise TypeError('compare takes a function for each field, as in {"/total": is_close}.')
        self.fields, self._own = Fields(schema, documents, own), own
        for path in own:
            if not (isinstance(path, str) and self.fields.has_path(path)):
                raise ValueError(
                    f"compare names {path!r}, and the schema has no such field. Write a path such "
                    'as "/total" or "/items/*/price".'
                )

    def compared(self, label: Label, result: Result) -> Compared:
        fields, answer = self.fields, self.fields.answer(result)
        given = None if result.error else fields.as_validated(answer)
        outcomes = list(self._outcomes(given, label.validated, ROOT))
        pointers = {at.pointer for at, _ in fields.of(answer)}
        wrong = {
            p for one in outcomes if not one.is_right for p in covering(one.at.pointer, pointers)
        }
        return Compared(label, result, outcomes, wrong)

    def _outcomes(self, given: Any, wanted: Any, at: Location) -> Iterator[Outcome]:
        child, is_whole = self.fields.child, at.path in self._own
        if not (is_empty(given) and is_empty(wanted)):
            given, wanted = (o.value if isinstance(o, Default) else o for o in (given, wanted))
        are_scalars = not any(isinstance(one, list | dict) for one in (given, wanted))
        if (is_whole or are_scalars) and not (is_empty(given) or is_empty(wanted)):
            yield Outcome(at, given, wanted, self._is_same(given, wanted, at))
        elif isinstance(given, dict) and isinstance(wanted, dict) and not is_whole:
            for key in given | wanted:
                yield from self._outcomes(given.get(key), wanted.get(key), child(at, key))
        elif isinstance(given, list) and isinstance(wanted, list) and not is_whole:
            is_tuple = self.fields.kind(at).is_tuple
            partners = (
                dict(enumerate(range(len(wanted))))
                if is_tuple
                else self._matched(given, wanted, at)
            )
            left = dict(enumerate(wanted))
            for index, item in enumerate(given):
                yield from self._outcomes(
                    item, left.pop(partners.get(index, -1), None), child(at, index)
                )
            for index, item in left.items():
                yield from self._outcomes(
                    None, item, child(at, index)._replace(pointer=f"{at.pointer}/-")
                )
        else:
            yield from (Outcome(where, one, None) for where, one in self._values(given, at))
            yield from (Outcome(where, None, one) for where, one in self._values(wanted, at))

    def _values(self, data: Any, at: Location) -> Iterator[tuple[Location, Any]]:
        return (pair for pair in self.fields.of(data, at) if pair[1] is not None)

    def _matched(self, given: list[Any], wanted: list[Any], at: Location) -> dict[int, int]:
        """The pairs of items with the most equal values in all. A shared option alone, such as two
        names' type, makes no pair."""
        from scipy.optimize import linear_sum_assignment

        item = self.fields.child(at, 0)
        rows, columns = (
            [list(self._values(one, item)) for one in some] for some in (given, wanted)
        )
        scores = np.zeros((len(rows), len(columns)), np.int32)
        is_pair = np.zeros(scores.shape, bool)
        is_pair[[all(self.fields.kind(where).is_choice for where, _ in one) for one in rows]] = True
        for where, some, others in self._sharing(rows, columns):
            scores[np.ix_(some, others)] += 1
            is_pair[np.ix_(some, others)] |= not self.fields.kind(where).is_choice
        scores *= is_pair
        pairs = zip(*linear_sum_assignment(scores, maximize=True), strict=True)
        return {int(row): int(column) for row, column in pairs if scores[row, column]}

    def _sharing(
        self, *sides: list[list[tuple[Location, Any]]]
    ) -> Iterator[tuple[Location, list[int], list[int]]]:
        """The items of either side that share a value. Only a user's function tries every pair."""
        by_key: dict[object, tuple[Location, list[int], list[int]]] = {}
        by_path: dict[str, tuple[list[Any], list[Any]]] = defaultdict(lambda: ([], []))
        for side, items in enumerate(sides):
            for index, values in enumerate(items):
                seen = Counter[object]()
                for at, value in values:
                    if at.path in self._own:
                        by_path[at.path][side].append((index, at, value))
                    else:
                        seen[key := (at.path, self._key(value, at))] += 1
                        by_key.setdefault((key, seen[key]), (at, [], []))[1:][side].append(index)
        yield from (one for one in by_key.values() if one[1] and one[2])
        for both in by_path.values():
            for (row, at, given), (column, _, wanted) in product(*both):
                if self._is_same(given, wanted, at):
                    yield at, [row], [column]

    def _is_same(self, given: Any, wanted: Any, at: Location) -> bool:
        if own := self._own.get(at.path):
            return bool(own(self._typed(given, at), self._typed(wanted, at)))
        return self._key(given, at) == self._key(wanted, at)

    def _typed(self, value: Any, at: Location) -> Any:
        """JSON has dates and decimals as strings."""
        for name in reversed(self.fields.kind(at).conversions) if isinstance(value, str) else ():
            with suppress(ValueError, ArithmeticError):
                return (
                    Decimal(value) if name == "number" else _TEMPORAL[name].validate_python(value)
                )
        return value

    def _key(self, value: Any, at: Location) -> object:
        """Equal for values that mean the same."""
        kind, value = self.fields.kind(at), self._typed(value, at)
        if isinstance(value, bool):
            return (dumps(value),)  # True equals 1 in Python
        if isinstance(value, float):
            return Decimal(value if value.is_integer() else f"{value:.15g}")
        return plain(value) if isinstance(value, str) and value not in kind.options else value


def plain(text: str) -> str:
    """Without case, spaces or punctuation, except where these tell two values apart."""
    # NFKC would turn "10²" into "102".
    text = regex.sub(r"\P{No}+", lambda run: unicodedata.normalize("NFKC", run[0]), text)
    text = regex.sub(r"[\p{Pd}−]", "-", text.casefold().strip())
    if " " not in text and ("@" in text or "://" in text):
        return text.rstrip("./")
    return _IGNORED.sub(r"\1", text) or text
