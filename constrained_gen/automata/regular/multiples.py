"""`multipleOf`, as a term that holds the digits so far. A regex for it would be enormous."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

from constrained_gen.automata.regular.numbers import Range
from constrained_gen.automata.regular.terms import NOTHING, Term, shared
from constrained_gen.limits import DIGITS

_HEADS = frozenset(1 << byte for byte in b"0123456789.-+eE")
_TRIES = 24  # per length; few multiples in a row all fail the float test
_LONGEST_PERIOD = 100
_EXPONENTS = [f"{sign}{n}" for n in range(100) for sign in ("", "-")]


@dataclass(frozen=True)
class Divisors:
    span: Range
    steps: tuple[float, ...]  # the number is a multiple of each of these
    misses: tuple[float, ...]  # and of none of these
    in_floats: bool = False  # whether pydantic checks it too, as a float

    def holds(self, value: float) -> bool:
        """In decimal, where a float stands for its shortest spelling."""
        return self._divide(Decimal(repr(value))) and (not self.in_floats or self._is_near(value))

    def holds_for(self, text: str) -> bool:
        """Both as it is written and as it is parsed, which differ past 15 digits."""
        value = int(text) if text.lstrip("-").isdigit() else float(text)
        return self.holds(value) and (len(text) <= 15 or self._divide(Decimal(text)))

    def _divide(self, number: Decimal) -> bool:
        a, b = number.as_integer_ratio()
        return all((a * d % (b * c) == 0) == wanted for c, d, wanted in self._ratios)

    def _is_near(self, value: float) -> bool:
        """pydantic's test. It fails an eighth of the multiples of 0.01 from 2**23 on."""
        ratios = ((value / step, step) for step in self.steps)
        return all(math.isfinite(n) and abs(round(n) * step - value) <= 1e-9 for n, step in ratios)

    @cached_property
    def _ratios(self) -> list[tuple[int, int, bool]]:
        wanted = [(step, True) for step in self.steps] + [(step, False) for step in self.misses]
        return [(*Decimal(repr(step)).as_integer_ratio(), flag) for step, flag in wanted]

    @cached_property
    def period(self) -> int | None:
        """For whole numbers with small whole divisors: only the remainder by this matters."""
        divisors = (*self.steps, *self.misses)
        whole = [step for step in divisors if isinstance(step, int)]
        if 1 not in self.steps or len(whole) < len(divisors):
            return None
        return period if (period := math.lcm(*whole)) <= _LONGEST_PERIOD else None

    @cached_property
    def modulus(self) -> int | None:
        """The one divisor that stands for all, if they and the number are whole."""
        whole = [step for step in self.steps if isinstance(step, int)]
        is_whole = 1 in whole and len(whole) == len(self.steps) and not self.misses
        return math.lcm(*whole) if is_whole else None

    @cached_property
    def bounds(self) -> dict[str, tuple[int, int, float]]:
        """By sign: the least magnitude as a ratio, and the greatest."""
        spans = {"": self.span, "-": self.span.mirrored()}
        return {
            sign: (*Fraction(repr(max(span.low, 0))).as_integer_ratio(), span.high)
            for sign, span in spans.items()
        }

    @cached_property
    def unit(self) -> Fraction | None:
        """The least common multiple of the steps."""
        steps = [Fraction(repr(step)) for step in self.steps]
        if not steps:
            return None
        top = math.lcm(*(step.numerator for step in steps))
        return Fraction(top, math.gcd(*(step.denominator for step in steps)))

    @cached_property
    def places(self) -> int:
        """Enough decimal places to write the unit, or else to find a number between the misses."""
        unit = self.unit or Fraction(1, 10**6)
        return next(count for count in itertools.count(1) if 10**count % unit.denominator == 0)


class Multiple(Term):
    """What may follow `text` in a number that `spelling` matches and `divisors` hold for."""

    simple = False
    heads = _HEADS

    def __init__(self, spelling: Term, divisors: Divisors, text: str = ""):
        super().__init__()
        self.spelling, self.divisors, self.text = spelling, divisors, text

    @cached_property
    def nullable(self) -> bool:  # type: ignore[override]
        return self.spelling.nullable and self.divisors.holds_for(self.text)

    def after(self, byte: int) -> Term:
        spelling, period = self.spelling.after(byte), self.divisors.period
        if spelling is NOTHING:
            return NOTHING
        text = self.text + chr(byte)
        if period is None or not text.lstrip("-").isdigit():
            return Multiple(spelling, self.divisors, text)  # not kept, or every number would be
        # Any text with the same remainder stands for the others.
        if byte not in self._next:
            key = "multiple", id(spelling), id(self.divisors), text[0] == "-", int(text) % period
            self._next[byte] = shared(key, Multiple, spelling, self.divisors, text)
        return self._next[byte]

    def find(self, more: bytes = b"") -> bytes | None:
        """A short ending after `more`, by arithmetic.

        It never opens an exponent, or a model that wrote 9.995 for a price would be led to 9.995e1.
        """
        spelling = self.spelling.after_text(more)
        start, holds = self.text + more.decode(), self.divisors.holds_for
        if spelling is NOTHING:
            return None
        if spelling.nullable and holds(start):
            return b""
        if (modulus := self.divisors.modulus) and start.lstrip("-").isdigit():
            rest, power, digits = -abs(int(start)) * 10 % modulus, 10, 1
            while rest >= power:
                rest, power, digits = rest * 10 % modulus, power * 10, digits + 1
            if spelling.matches(ending := b"%0*d" % (digits, rest)):
                return ending
        exponents = (start + exponent for exponent in _EXPONENTS)
        decimals = itertools.islice(self._candidates(start), 5 * _TRIES)
        for text in exponents if "e" in start.lower() else decimals:
            ending = text[len(start) :].encode()
            if text.startswith(start) and spelling.matches(ending) and holds(text):
                return ending
        return None

    def _candidates(self, text: str) -> Iterator[str]:
        """Multiples whose spelling may start with `text`. Arithmetic is scaled to integers."""
        signs = ("-",) if text.startswith("-") else ("",) if text else ("", "-")
        whole, point, fraction = text.lstrip("-").partition(".")
        places = len(fraction) + self.divisors.places
        scale, unit = 10**places, self.divisors.unit
        units = [unit.numerator * scale // unit.denominator] if unit else [scale, 10**5, 1]
        width = scale // 10 ** len(fraction)
        for sign in signs:
            top, bottom, most = self.divisors.bounds[sign]
            floor = -(-top * scale // bottom)
            for more in range(1 if point or whole in ("0", "") else DIGITS - len(whole) + 1):
                low = int(whole + fraction or 0) * width * 10**more
                high = low + width * 10**more if whole else math.inf
                if low // scale > most:
                    break
                for step in units:
                    first = -(-max(low, floor) // step) * step
                    for value in range(first, int(min(high, first + _TRIES * step)), step):
                        digits = f"{value % scale:0{places}}".rstrip("0")
                        digits = digits.ljust(max(len(fraction), bool(point)), "0")
                        yield f"{sign}{value // scale}{'.' * bool(digits)}{digits}"
