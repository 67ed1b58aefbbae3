"""Shapes: sets of JSON values of one type, with no alternatives left at the top.

A schema is a list of shapes, any of which may hold. What stands inside an array or an object is
not expanded yet. It is a `Demand`, a list of subschemas, and that keeps recursive schemas finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import chain
from typing import Any, ClassVar, NamedTuple, TypeVar

from constrained_gen.automata.regular.numbers import Range
from constrained_gen.automata.regular.patterns import SchemaPattern
from constrained_gen.automata.regular.terms import Term
from constrained_gen.schema.algebra.document import FALSE, TRUE, Subschema

T = TypeVar("T")


class Mode(Enum):
    MATCH = "only values that match the subschema"
    NEGATED = "only values that fail it"
    UPPER_BOUND = "every value that some validator might let match; for proofs, never for output"


Demand = tuple[tuple[Subschema, Mode], ...]
# One of these demands must hold. They are settled last, when the rest of the shape is known.
Choice = tuple[Demand, ...]

NEVER: Demand = ((FALSE, Mode.MATCH),)


def demand(subschema: Subschema, mode: Mode) -> Demand:
    if subschema is TRUE or subschema is FALSE:
        return () if (subschema is TRUE) != (mode is Mode.NEGATED) else NEVER
    return ((subschema, mode),)


def join(*groups: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(chain(*groups)))


def _shared(first: tuple[T, ...] | None, second: tuple[T, ...] | None) -> tuple[T, ...] | None:
    if first is None or second is None:
        return second if first is None else first
    kept = set(second)
    return tuple(value for value in first if value in kept)


@dataclass(frozen=True, eq=False)
class Shape:
    pending: tuple[Choice, ...] = ()

    kind: ClassVar[str]

    def meet(self, other: Any) -> Shape | None:
        """The values in both, which are of one kind; None if there are plainly none."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Atom(Shape):
    text: str = "null"  # or "true", or "false"

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.text

    def meet(self, other: Atom) -> Shape:
        return Atom(join(self.pending, other.pending), self.text)


@dataclass(frozen=True, eq=False)
class Number(Shape):
    kind = "number"

    span: Range = field(default_factory=Range)
    whole: bool | None = None  # False: must not be an integer
    steps: tuple[float, ...] = ()
    misses: tuple[float, ...] = ()
    values: tuple[float, ...] | None = None
    spellings: tuple[Term, ...] = ()
    in_floats: bool = False  # whether pydantic checks the steps too, as floats

    def meet(self, other: Number) -> Shape | None:
        span, values = self.span.meet(other.span), _shared(self.values, other.values)
        if span.empty or values == () or {self.whole, other.whole} == {True, False}:
            return None
        return Number(
            join(self.pending, other.pending),
            span,
            other.whole if self.whole is None else self.whole,
            join(self.steps, other.steps),
            join(self.misses, other.misses),
            values,
            join(self.spellings, other.spellings),
            self.in_floats or other.in_floats,
        )


@dataclass(frozen=True, eq=False)
class Sized(Shape):
    low: int = 0
    high: float = math.inf

    def _common(self, other: Sized) -> dict[str, Any] | None:
        low, high = max(self.low, other.low), min(self.high, other.high)
        if low > high:
            return None
        return {"pending": join(self.pending, other.pending), "low": low, "high": high}


@dataclass(frozen=True, eq=False)
class String(Sized):
    kind = "string"

    terms: tuple[Term, ...] = ()
    values: tuple[str, ...] | None = None
    quote: Subschema | None = None  # the one that asks for a stretch of the source

    def meet(self, other: String) -> Shape | None:
        common, values = self._common(other), _shared(self.values, other.values)
        if common is None or values == ():
            return None
        terms, quote = join(self.terms, other.terms), self.quote or other.quote
        return String(terms=terms, values=values, quote=quote, **common)


class Count(NamedTuple):
    """Between `low` and `high` of the items from `start` on meet `hit`; others meet `miss`."""

    hit: Demand
    miss: Demand
    low: int = 1
    high: float = math.inf
    start: int = 0


@dataclass(frozen=True, eq=False)
class Array(Sized):
    kind = "array"

    prefix: tuple[Demand, ...] = ()
    rest: Demand = ()
    unique: bool = False
    counts: tuple[Count, ...] = ()
    evaluated: float = 0  # items that `unevaluatedItems` skips

    def item(self, index: int) -> Demand:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def meet(self, other: Array) -> Shape | None:
        if (common := self._common(other)) is None:
            return None
        size = max(len(self.prefix), len(other.prefix))
        return Array(
            prefix=tuple(join(self.item(index), other.item(index)) for index in range(size)),
            rest=join(self.rest, other.rest),
            unique=self.unique or other.unique,
            counts=join(self.counts, other.counts),
            evaluated=max(self.evaluated, other.evaluated),
            **common,
        )


class Keys(NamedTuple):
    """The keys that match `pattern`, if there is one, other than the exempt."""

    pattern: SchemaPattern | None = None
    exempt: frozenset[str] = frozenset()
    exempt_patterns: tuple[SchemaPattern, ...] = ()

    def holds(self, name: str, wide: bool) -> bool:
        """With `wide`, whether it may hold in some regex dialect; without, in all."""
        if name in self.exempt or any(p.finds(name, not wide) for p in self.exempt_patterns):
            return False
        return self.pattern is None or self.pattern.finds(name, wide)


@dataclass(frozen=True, eq=False)
class Object(Sized):
    kind = "object"

    properties: Mapping[str, Demand] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    blankets: tuple[tuple[Keys, Demand], ...] = ()  # hold for every such key
    witnesses: tuple[tuple[Keys, Demand], ...] = ()  # hold for at least one
    undeclared: tuple[tuple[Keys, Demand], ...] = ()  # all hold for one key that it does not name
    names: Demand = ()
    unevaluated: Keys | None = field(default_factory=Keys)  # None: no key is

    def value(self, name: str, certain: bool = False) -> Demand:
        """What a key's value must meet; with `certain`, in every regex dialect."""
        if not self.blankets:
            return self.properties.get(name, ())
        covering = (wanted for keys, wanted in self.blankets if keys.holds(name, not certain))
        return join(self.properties.get(name, ()), *covering)

    def meet(self, other: Object) -> Shape | None:
        if (common := self._common(other)) is None:
            return None
        properties = dict(self.properties)
        for name, wanted in other.properties.items():
            properties[name] = join(properties[name], wanted) if name in properties else wanted
        ours, theirs, unevaluated = self.unevaluated, other.unevaluated, None
        if ours is not None and theirs is not None:
            patterns = join(ours.exempt_patterns, theirs.exempt_patterns)
            unevaluated = Keys(None, ours.exempt | theirs.exempt, patterns)
        return Object(
            properties=properties,
            required=join(self.required, other.required),
            blankets=join(self.blankets, other.blankets),
            witnesses=join(self.witnesses, other.witnesses),
            undeclared=join(self.undeclared, other.undeclared),
            names=join(self.names, other.names),
            unevaluated=unevaluated,
            **common,
        )


EVERYTHING: tuple[Shape, ...] = (
    Atom(text="null"),
    Atom(text="true"),
    Atom(text="false"),
    Number(),
    String(),
    Array(),
    Object(),
)
_FREE = frozenset(EVERYTHING)


def meet(first: Iterable[Shape], second: Iterable[Shape]) -> list[Shape]:
    by_kind: dict[str, list[Shape]] = {}
    for shape in second:
        by_kind.setdefault(shape.kind, []).append(shape)
    met = (
        a if b in _FREE else b if a in _FREE else a.meet(b)
        for a in first
        for b in by_kind.get(a.kind, ())
    )
    return [shape for shape in met if shape is not None]


def only(*shapes: Shape) -> list[Shape]:
    """Values of these shapes' kind must fit one of them; other kinds are free."""
    kind = shapes[0].kind
    return [*shapes, *(shape for shape in EVERYTHING if shape.kind != kind)]


def deferred(shapes: Iterable[Shape], *choices: Choice) -> list[Shape]:
    if not choices:
        return list(shapes)
    return [replace(shape, pending=join(shape.pending, choices)) for shape in shapes]
