"""`multipleOf`, as a term that holds the digits so far. A regex for it would be enormous."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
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


def _verdicts(value: float, step: float) -> tuple[bool, bool]:
    """Validators divide in decimal or in floats, and disagree: 0.07 / 0.01 is not a whole float."""
    exact = Fraction(repr(value)) % Fraction(repr(step)) == 0
    if isinstance(step, int):
        return exact, value % step == 0
    try:
        return exact, (value / step).is_integer()
    except OverflowError:
        return exact, exact


class Multiple(Term):
    """What may follow `text` in a number that `spelling` matches and `divisors` hold for."""

    simple = False
    heads = _HEADS

    def __init__(self, spelling: Term, divisors: Divisors, text: str = ""):
        super().__init__()
        self.spelling, self.divisors, self.text = spelling, divisors, text
        self.nullable = spelling.nullable and divisors.holds(json.loads(text))

    def after(self, byte: int) -> Term:
        # Not remembered: every number would stay in memory.
        spelling = self.spelling.after(byte)
        if spelling is NOTHING:
            return NOTHING
        return Multiple(spelling, self.divisors, self.text + chr(byte))

    def find(self) -> bytes | None:
        """A short ending, by arithmetic."""
        for text in self._candidates():
            ending = text[len(self.text) :].encode()
            fits = text.startswith(self.text) and self.spelling.matches(ending)
            if fits and self.divisors.holds(json.loads(text)):
                return ending
        return None

    def _candidates(self) -> Iterator[str]:
        signs = ("-",) if self.text.startswith("-") else ("",) if self.text else ("", "-")
        places = len(self.text.partition(".")[2])
        units = [Fraction(1), Fraction(1, 10 ** (places + 1)), Fraction(1, 10 ** (places + 6))]
        for sign in signs:
            span = self.divisors.span.mirrored() if sign else self.divisors.span
            for low, high in _intervals(self.text.lstrip("-")):
                if low > span.high:
                    break
                if high <= span.low:
                    continue
                start = max(low, Fraction(repr(span.low))) if low < span.low else low
                for unit in [self.divisors.unit] if self.divisors.unit else units:
                    first = math.ceil(start / unit)
                    for value in (unit * times for times in range(first, first + _TRIES)):
                        if value >= high:
                            break
                        yield sign + _decimal(value, max(places, "." in self.text))


def _intervals(digits: str) -> Iterator[tuple[Fraction, Fraction | float]]:
    """The ranges of the numbers whose spelling starts with `digits`, shortest first."""
    if not digits:
        yield Fraction(0), math.inf
        return
    whole, point, places = digits.partition(".")
    low, width = Fraction(int(whole + places), 10 ** len(places)), Fraction(1, 10 ** len(places))
    for more in range(1 if point or whole == "0" else DIGITS - len(whole) + 1):
        yield low * 10**more, (low + width) * 10**more


def _decimal(value: Fraction, places: int) -> str:
    while (value * 10**places).denominator != 1:
        places += 1
    digits = str(int(value * 10**places)).rjust(places + 1, "0")
    return f"{digits[:-places]}.{digits[-places:]}" if places else digits
