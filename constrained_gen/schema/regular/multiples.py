"""`multipleOf`, as a term that holds the digits so far. A regex for it would be enormous."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import cached_property

from constrained_gen.schema.limits import DIGITS
from constrained_gen.schema.regular.numbers import Range
from constrained_gen.schema.regular.terms import NOTHING, Term, shared

_HEADS = frozenset(1 << byte for byte in b"0123456789.-")
_TRIES = 24  # per length; few multiples in a row all fail the float test
_LONGEST_PERIOD = 100


@dataclass(frozen=True)
class Divisors:
    span: Range
    steps: tuple[float, ...]  # the number is a multiple of each of these
    misses: tuple[float, ...]  # and of none of these

    def holds(self, value: float) -> bool:
        """Validators divide in decimal or in floats, and disagree: 0.07 / 0.01 is not whole."""
        a, b = (value, 1) if isinstance(value, int) else Decimal(repr(value)).as_integer_ratio()
        for step, c, d, wanted in self._ratios:
            if (a * d % (b * c) == 0) != wanted:
                return False
            try:
                whole = value % step == 0 if isinstance(step, int) else (value / step).is_integer()
            except OverflowError:
                continue
            if whole != wanted:
                return False
            # pydantic multiplies back, and allows this much.
            if wanted and isinstance(step, float) and abs(value / step * step - value) > 1e-9:
                return False
        return True

    @cached_property
    def _ratios(self) -> list[tuple[float, int, int, bool]]:
        wanted = [(step, True) for step in self.steps] + [(step, False) for step in self.misses]
        return [(step, *Decimal(repr(step)).as_integer_ratio(), flag) for step, flag in wanted]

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
        """Where the number is whole, and has only to be a multiple of whole numbers."""
        whole = [step for step in self.steps if isinstance(step, int)]
        is_plain = 1 in whole and len(whole) == len(self.steps) and not self.misses
        return math.lcm(*whole) if is_plain else None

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
        """Decimal places enough to write the unit; without one, to step between the misses."""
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
        return self.spelling.nullable and self.divisors.holds(_parse(self.text))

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
        """A short ending after `more`, by arithmetic."""
        spelling, start, holds = self.spelling, self.text + more.decode(), self.divisors.holds
        for byte in more:
            spelling = spelling.after(byte)
        if spelling is NOTHING:
            return None
        if spelling.nullable and holds(_parse(start)):
            return b""
        if (modulus := self.divisors.modulus) and start.lstrip("-").isdigit():
            rest, power, digits = -abs(int(start)) * 10 % modulus, 10, 1
            while rest >= power:
                rest, power, digits = rest * 10 % modulus, power * 10, digits + 1
            if spelling.matches(ending := b"%0*d" % (digits, rest)):
                return ending
        for text in itertools.islice(self._candidates(start), 5 * _TRIES):
            ending = text[len(start) :].encode()
            if text.startswith(start) and spelling.matches(ending) and holds(_parse(text)):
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


def _parse(text: str) -> float:
    return float(text) if "." in text else int(text)
