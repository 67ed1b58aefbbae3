"""Shapes: sets of JSON values of one type, with no alternatives left at the top.

A schema is a list of shapes, any of which may hold. What stands inside an array or an object is
not expanded yet. It is a `Demand`, a list of subschemas, and that keeps recursive schemas finite.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from decimal import Decimal
from enum import Enum
from itertools import chain
from typing import Any, ClassVar, NamedTuple, TypeVar

from constrained_gen import limits
from constrained_gen.automata.regular import numbers, shortest, strings
from constrained_gen.automata.regular.numbers import Divisors, Multiple
from constrained_gen.automata.regular.patterns import SchemaPattern
from constrained_gen.automata.regular.substrings import QuoteRule
from constrained_gen.automata.regular.terms import (
    ANY_CHAR,
    ANY_TEXT,
    NOTHING,
    Chars,
    Not,
    Repeat,
    Term,
    alt,
    both,
    repeat,
    words,
)
from constrained_gen.schema.algebra.document import FALSE, TRUE, Subschema
from constrained_gen.schema.text import is_unicode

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
    pending: tuple[Choice, ...] = field(default=(), kw_only=True)

    kind: ClassVar[str]

    def meet(self, other: Any) -> Shape | None:
        """The values in both, which are of one kind; None if there are clearly none."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Atom(Shape):
    text: str = "null"  # or "true", or "false"

    @property
    def kind(self) -> str:  # type: ignore[override]
        return self.text

    def meet(self, other: Atom) -> Shape:
        return Atom(self.text, pending=join(self.pending, other.pending))


@dataclass(frozen=True, eq=False)
class Number(Shape):
    kind = "number"

    span: numbers.Range = field(default_factory=numbers.Range)
    whole: bool | None = None  # False: must not be an integer
    steps: tuple[float, ...] = ()  # it is a multiple of each
    misses: tuple[float, ...] = ()  # and of none of these
    values: tuple[float, ...] | None = None
    spellings: tuple[Term, ...] = ()
    in_floats: bool = False  # whether pydantic checks the steps too, as floats

    def meet(self, other: Number) -> Shape | None:
        span, values = self.span.meet(other.span), _shared(self.values, other.values)
        if span.empty or values == () or {self.whole, other.whole} == {True, False}:
            return None
        return Number(
            span,
            other.whole if self.whole is None else self.whole,
            join(self.steps, other.steps),
            join(self.misses, other.misses),
            values,
            join(self.spellings, other.spellings),
            self.in_floats or other.in_floats,
            pending=join(self.pending, other.pending),
        )

    def is_empty(self) -> bool:
        """True only if it is proven, for values however they are spelt."""
        if self.values is not None:
            return not self._fitting_values()
        span = self.span
        near = [math.ceil(span.low), math.ceil(span.low) + 1] if abs(span.low) != math.inf else []
        return span.empty or bool(self.whole and near and not any(map(span.holds, near)))

    def term(self) -> Term:
        if self.values is not None:
            return words(text for value in self._fitting_values() for text in self._texts(value))
        steps = tuple(step for step in self.steps if step != 1)
        whole = self.whole or (self.whole is None and 1 in self.steps)
        misses = (*self.misses, 1) if self.whole is False else self.misses
        if whole:
            term = numbers.integers(self.span)
        elif self.span == numbers.Range():
            term = numbers.any_number()
        else:
            term = alt(numbers.integers(self.span), numbers.decimals(self.span))
        term = both(term, *self.spellings)
        if 1 in self.steps and 1 in misses:
            return NOTHING
        if not (steps or misses) or term is NOTHING:
            return term
        divisors = Divisors(self.span, (*steps, 1) if whole else steps, misses, self.in_floats)
        return Multiple(term, divisors)

    def _fitting_values(self) -> list[float]:
        divisors = Divisors(self.span, self.steps, self.misses, self.in_floats)
        return [
            value
            for value in self.values or ()
            if self.span.holds(value)
            and self.whole in (None, value == int(value))
            and divisors.holds(value)
        ]

    def _texts(self, value: float) -> list[bytes]:
        """As the schema has it, and with no exponent. A small fraction also as 1e-3 and 1e-03."""
        if isinstance(value, int) or (self.whole and value.is_integer()):
            return [b"%d" % value]
        exact = Decimal(repr(value))
        texts = [json.dumps(value), f"{value:.0f}" if value.is_integer() else f"{exact:f}"]
        if 0 < abs(value) < 0.01:
            mantissa, exponent = f"{exact:e}".split("e-")
            texts += [f"{mantissa}e-{exponent}", f"{mantissa}e-{exponent:0>2}"]
        return [text.encode() for text in texts]


@dataclass(frozen=True, eq=False)
class Sized(Shape):
    low: int = 0
    high: float = math.inf

    def _common_size(self, other: Sized) -> tuple[int, float] | None:
        low, high = max(self.low, other.low), min(self.high, other.high)
        return (low, high) if low <= high else None


@dataclass(frozen=True, eq=False)
class String(Sized):
    kind = "string"

    terms: tuple[Term, ...] = ()
    values: tuple[str, ...] | None = None
    quote: Subschema | None = None  # the one that asks for a substring of the source

    def meet(self, other: String) -> Shape | None:
        size, values = self._common_size(other), _shared(self.values, other.values)
        if size is None or values == ():
            return None
        terms, quote = join(self.terms, other.terms), self.quote or other.quote
        return String(*size, terms, values, quote, pending=join(self.pending, other.pending))

    def is_empty(self) -> bool:
        """True only if it is proven."""
        if self.values is not None:
            return not self._fitting_values()
        return self.low > self.high or (bool(self.terms) and shortest.is_empty(self.decoded()))

    def decoded(self) -> Term:
        """The string's characters, before JSON escapes them."""
        if self.values is not None:
            return words(value.encode() for value in self._fitting_values())
        terms = [term for term in self.terms if term is not ANY_TEXT]
        run = terms[0] if len(terms) == 1 else None
        if isinstance(run, Repeat) and isinstance(run.parts[0], Chars):
            # A run of one class takes the lengths itself, and an intersection is far slower.
            highs = [high for high in (run.high, self._longest) if high is not None]
            return repeat(run.parts[0], max(run.low, self.low), min(highs, default=None))
        if self.low or self.high < math.inf or all(isinstance(term, Not) for term in terms):
            terms.insert(0, repeat(ANY_CHAR, self.low, self._longest))
        return both(*terms)

    def term(self, compared: bool) -> Term:
        """Its JSON texts. One that is `compared` with others gets fewer spellings."""
        if self.values is not None:
            return strings.one_of(self._fitting_values())
        if self.terms or compared:
            return strings.quoted(self.decoded())
        return strings.any_spelling(self.low, self._longest)

    def quote_rule(self) -> QuoteRule:
        if self.values is not None:
            return QuoteRule(values=tuple(self._fitting_values()))
        high = None if self.high == math.inf else int(self.high)
        if not self.terms:
            return QuoteRule(self.low, high)
        pattern = strings.quoted(replace(self, low=0, high=math.inf).decoded()).after(ord('"'))
        usual = max(limits.USUAL_QUOTE_MATCH, self.low)
        return QuoteRule(self.low, usual if high is None else high, pattern)

    @property
    def _longest(self) -> int | None:
        return None if self.high == math.inf else int(min(self.high, limits.REPEAT))

    def _fitting_values(self) -> list[str]:
        return [
            value
            for value in self.values or ()
            if is_unicode(value)
            and self.low <= len(value) <= self.high
            and all(term.matches(value.encode()) for term in self.terms)
        ]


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
        if (size := self._common_size(other)) is None:
            return None
        length = max(len(self.prefix), len(other.prefix))
        return Array(
            *size,
            prefix=tuple(join(self.item(index), other.item(index)) for index in range(length)),
            rest=join(self.rest, other.rest),
            unique=self.unique or other.unique,
            counts=join(self.counts, other.counts),
            evaluated=max(self.evaluated, other.evaluated),
            pending=join(self.pending, other.pending),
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

    def covers(self, matched: tuple[SchemaPattern, ...]) -> bool:
        """Whether it holds for the undeclared keys that match just these patterns."""
        is_exempt = any(pattern in matched for pattern in self.exempt_patterns)
        return not is_exempt and (self.pattern is None or self.pattern in matched)


@dataclass(frozen=True, eq=False)
class Object(Sized):
    kind = "object"

    properties: Mapping[str, Demand] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    blankets: tuple[tuple[Keys, Demand], ...] = ()  # each holds for every such key
    witnesses: tuple[tuple[Keys, Demand], ...] = ()  # each holds for at least one such key
    undeclared: tuple[tuple[Keys, Demand], ...] = ()  # all hold for one key that it does not name
    names: Demand = ()  # of `propertyNames`
    unevaluated: Keys | None = field(default_factory=Keys)  # None: every key is evaluated

    def value(self, name: str, certain: bool = False) -> Demand:
        """What a key's value must meet; with `certain`, in every regex dialect."""
        if not self.blankets:
            return self.properties.get(name, ())
        covering = (wanted for keys, wanted in self.blankets if keys.holds(name, not certain))
        return join(self.properties.get(name, ()), *covering)

    def meet(self, other: Object) -> Shape | None:
        if (size := self._common_size(other)) is None:
            return None
        properties = dict(self.properties)
        for name, wanted in other.properties.items():
            properties[name] = join(properties[name], wanted) if name in properties else wanted
        ours, theirs, unevaluated = self.unevaluated, other.unevaluated, None
        if ours is not None and theirs is not None:
            patterns = join(ours.exempt_patterns, theirs.exempt_patterns)
            unevaluated = Keys(None, ours.exempt | theirs.exempt, patterns)
        return Object(
            *size,
            properties=properties,
            required=join(self.required, other.required),
            blankets=join(self.blankets, other.blankets),
            witnesses=join(self.witnesses, other.witnesses),
            undeclared=join(self.undeclared, other.undeclared),
            names=join(self.names, other.names),
            unevaluated=unevaluated,
            pending=join(self.pending, other.pending),
        )


_ATOMS = (Atom("null"), Atom("true"), Atom("false"))
EVERYTHING: tuple[Shape, ...] = (*_ATOMS, Number(), String(), Array(), Object())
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
