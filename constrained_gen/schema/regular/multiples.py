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
from constrained_gen.schema.regular.terms import NOTHING, Term

_HEADS = frozenset(1 << byte for byte in b"0123456789.-")
_TRIES = 24  # per length; few multiples in a row all fail the float test


@dataclass(frozen=True)
class Divisors:
    span: Range
    steps: tuple[float, ...]  # the number is a multiple of each of these
    misses: tuple[float, ...]  # and of none of these

    def holds(self, value: float) -> bool:
        return all(all(_verdicts(value, step)) for step in self.steps) and not any(
            any(_verdicts(value, step)) for step in self.misses
        )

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


def _verdicts(value: float, step: float) -> tuple[bool, bool]:
    """Validators divide in decimal or in floats, and disagree: 0.07 / 0.01 is not a whole float."""
    (a, b), (c, d) = (Decimal(repr(number)).as_integer_ratio() for number in (value, step))
    exact = a * d % (b * c) == 0
    try:
        return exact, value % step == 0 if isinstance(step, int) else (value / step).is_integer()
    except OverflowError:
        return exact, exact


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
        # Not remembered: every number would stay in memory.
        spelling = self.spelling.after(byte)
        if spelling is NOTHING:
            return NOTHING
        return Multiple(spelling, self.divisors, self.text + chr(byte))

    def find(self) -> bytes | None:
        """A short ending, by arithmetic."""
        for text in itertools.islice(self._candidates(), 5 * _TRIES):
            ending = text[len(self.text) :].encode()
            fits = text.startswith(self.text) and self.spelling.matches(ending)
            if fits and self.divisors.holds(_parse(text)):
                return ending
        return None

    def _candidates(self) -> Iterator[str]:
        """Multiples whose spelling may start with the text. Arithmetic is scaled to integers."""
        signs = ("-",) if self.text.startswith("-") else ("",) if self.text else ("", "-")
        whole, point, fraction = self.text.lstrip("-").partition(".")
        places = len(fraction) + self.divisors.places
        scale, unit = 10**places, self.divisors.unit
        units = [unit.numerator * scale // unit.denominator] if unit else [scale, 10**5, 1]
        width = scale // 10 ** len(fraction)
        for sign in signs:
            span = self.divisors.span.mirrored() if sign else self.divisors.span
            floor = math.ceil(Fraction(repr(span.low)) * scale) if span.low > 0 else 0
            for more in range(1 if point or whole in ("0", "") else DIGITS - len(whole) + 1):
                low = int(whole + fraction or 0) * width * 10**more
                high = low + width * 10**more if whole else math.inf
                if low // scale > span.high:
                    break
                for step in units:
                    first = -(-max(low, floor) // step) * step
                    for value in range(first, int(min(high, first + _TRIES * step)), step):
                        digits = f"{value % scale:0{places}}".rstrip("0")
                        digits = digits.ljust(max(len(fraction), bool(point)), "0")
                        yield f"{sign}{value // scale}{'.' * bool(digits)}{digits}"


def _parse(text: str) -> float:
    return float(text) if "." in text else int(text)
