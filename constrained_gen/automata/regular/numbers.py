"""How JSON spells the numbers in a range, and those that meet `multipleOf`.

Parsers read an integer exactly and anything else as the nearest float. Rounding never reorders
numbers, so a decimal is safe when it lies between two floats that are in the range.

A regex for `multipleOf` would be enormous, so `Multiple` is a term that holds the digits so far.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

from constrained_gen.automata.regular import terms
from constrained_gen.automata.regular.patterns import parse
from constrained_gen.automata.regular.terms import NOTHING, Term, alt, cat, literal, repeat
from constrained_gen.concurrency import cached_property
from constrained_gen.limits import DIGITS

_PLACES = 24  # bounds are rounded inwards to this many decimal places
_LAST_PLACE = Fraction(1, 10**_PLACES)
_LARGEST = 10**DIGITS - 1
# Neither form can overflow a float.
_EXPONENT = "[eE][+-]?[0-9]{1,2}"
_EXTREME = r"[1-9](\.[0-9]{1,20})?[eE](\+?([12][0-9]{2}|30[0-7])|-[0-9]{3})"
_HEADS = frozenset(1 << byte for byte in b"0123456789.-+eE")
_TRIES = 24  # per length; few multiples in a row all fail the float test
_LONGEST_PERIOD = 100
_EXPONENTS = [f"{sign}{n}" for n in range(100) for sign in ("", "-")]


class Range(NamedTuple):
    low: float = -math.inf  # or an int, of any size
    high: float = math.inf
    low_open: bool = False
    high_open: bool = False

    def holds(self, value: float) -> bool:
        above = value > self.low if self.low_open else value >= self.low
        return above and (value < self.high if self.high_open else value <= self.high)

    def meet(self, other: Range) -> Range:
        low, low_open = max((self.low, self.low_open), (other.low, other.low_open))
        high, shut = min((self.high, not self.high_open), (other.high, not other.high_open))
        return Range(low, high, low_open, not shut)

    def mirrored(self) -> Range:
        return Range(-self.high, -self.low, self.high_open, self.low_open)

    @property
    def empty(self) -> bool:
        return self.low > self.high or (self.low == self.high and not self.holds(self.low))


def integers(span: Range) -> Term:
    negative = span.mirrored().meet(Range(1))
    return alt(_naturals(span), cat(literal("-"), _naturals(negative)))


def decimals(span: Range) -> Term:
    """The spellings with a point or an exponent."""
    return alt(_unsigned(span), cat(literal("-"), _unsigned(span.mirrored())))


def any_number() -> Term:
    """As `integers` and `decimals` with no bounds, but in one piece, which compiles faster."""
    usual = rf"(0|[1-9][0-9]{{0,{DIGITS - 1}}})(\.[0-9]{{1,{DIGITS}}})?({_EXPONENT})?"
    return parse(f"-?({usual}|{_EXTREME})")


def _naturals(span: Range) -> Term:
    span = span.meet(Range(0, _LARGEST))
    if span.empty:
        return NOTHING
    low, high = math.ceil(span.low), math.floor(span.high)
    return _whole(low + (not span.holds(low)), high - (not span.holds(high)))


def _unsigned(span: Range) -> Term:
    unbounded = span.high >= 1e308
    span = span.meet(Range(0, 1e308))
    if span.empty:
        return NOTHING
    first, last = float(span.low), float(span.high)
    first = first if span.holds(first) else math.nextafter(first, math.inf)
    last = last if span.holds(last) else math.nextafter(last, -math.inf)
    if first > last:
        return NOTHING
    # `repr` gives the short decimal that parses back to the same float.
    low, high = Fraction(repr(first)), Fraction(repr(last))
    positional = _pointed(low, min(high, _LARGEST + 1 - _LAST_PLACE))
    if unbounded and low == 0:
        mantissa = alt(positional, _whole(0, _LARGEST))
        return alt(positional, cat(mantissa, parse(_EXPONENT)), parse(_EXTREME))
    return alt(positional, _scientific(max(low, Fraction(1, 10**307)), high))


def _scientific(low: Fraction, high: Fraction) -> Term:
    """`d.ddde±n`: the powers of ten whose whole decade is in the range, and the two at its ends."""
    if low > high:
        return NOTHING
    first, last = _decade(low), _decade(high)
    mantissa = parse(r"[1-9](\.[0-9]{1,20})?")
    ways = [cat(mantissa, _exponents(first + (low != Fraction(10) ** first), last - 1))]
    for power in sorted({first, last} - {0, 1}):  # nobody writes those with an exponent
        scale = Fraction(10) ** power
        least, most = max(low / scale, Fraction(1)), min(high / scale, 10 - _LAST_PLACE)
        if power == last or least > 1:
            mantissa = alt(_whole(math.ceil(least), math.floor(most)), _pointed(least, most))
            ways.append(cat(mantissa, _exponents(power, power)))
    return alt(*ways)


def _decade(value: Fraction) -> int:
    near = math.floor(math.log10(value))
    return next(power for power in (near + 1, near, near - 1) if Fraction(10) ** power <= value)


def _exponents(first: int, last: int) -> Term:
    def padded(low: int, high: int) -> Term:
        return alt(_whole(low, high), cat(literal("0"), _whole(low, min(high, 9))))

    up = cat(terms.optional(literal("+")), padded(max(first, 0), last))
    down = cat(literal("-"), padded(max(-last, 1), -first))
    return cat(terms.words([b"e", b"E"]), alt(up, down))


def _pointed(low: Fraction, high: Fraction) -> Term:
    scale = 10**_PLACES
    first, below = divmod(math.ceil(low * scale), scale)
    last, above = divmod(math.floor(high * scale), scale)
    if (first, below) > (last, above):
        return NOTHING
    floor = f"{below:0{_PLACES}}".rstrip("0")
    ceiling = None if above == scale - 1 else f"{above:0{_PLACES}}".rstrip("0")

    def with_fraction(low: int, high: int, floor: str, ceiling: str | None) -> Term:
        return cat(_whole(low, high), literal("."), _fraction(floor, ceiling, first=True))

    if first == last:
        return with_fraction(first, first, floor, ceiling)
    return alt(
        with_fraction(first, first, floor, None) if floor else NOTHING,
        with_fraction(first + bool(floor), last - (ceiling is not None), "", None),
        NOTHING if ceiling is None else with_fraction(last, last, "", ceiling),
    )


def _fraction(floor: str, ceiling: str | None, first: bool = False) -> Term:
    """Digits d with 0.floor <= 0.d <= 0.ceiling. With `first`, there is at least one."""
    if not floor and not ceiling:
        return repeat(_digits(0, 9 if ceiling is None else 0), int(first), DIGITS - _PLACES)
    low = int(floor[:1] or 0)
    high = 10 if ceiling is None else int(ceiling[:1] or 0)
    rest = None if ceiling is None else ceiling[1:]
    stop = NOTHING if floor or first else terms.EMPTY
    if low == high:
        return alt(cat(_digits(low, low), _fraction(floor[1:], rest)), stop)
    return alt(
        cat(_digits(low, low), _fraction(floor[1:], None)),
        cat(_digits(low + 1, high - 1), _fraction("", None)),
        NOTHING if rest is None else cat(_digits(high, high), _fraction("", rest)),
        stop,
    )


def _whole(low: int, high: int) -> Term:
    """The integers from `low` to `high`, without leading zeros."""
    if low > high:
        return NOTHING
    if low == 0:
        return alt(literal("0"), _whole(1, high))
    first, last = str(low), str(high)
    if len(first) == len(last):
        return _same_length(first, last)
    # Lengths that are wholly in the range share one repeat.
    shortest = len(first) + (first.rstrip("0") != "1")
    longest = len(last) - (set(last) != {"9"})
    return alt(
        _same_length(first, "9" * len(first)) if shortest > len(first) else NOTHING,
        cat(_digits(1, 9), repeat(_digits(0, 9), shortest - 1, longest - 1)),
        _same_length("1".ljust(len(last), "0"), last) if longest < len(last) else NOTHING,
    )


def _same_length(low: str, high: str) -> Term:
    if low == high:
        return terms.words([low.encode()])
    first, last, rest = int(low[0]), int(high[0]), len(low) - 1
    if first == last:
        return cat(_digits(first, first), _same_length(low[1:], high[1:]))
    ragged_low, ragged_high = low[1:] != "0" * rest, high[1:] != "9" * rest
    return alt(
        cat(_digits(first, first), _same_length(low[1:], "9" * rest)) if ragged_low else NOTHING,
        cat(_digits(first + ragged_low, last - ragged_high), repeat(_digits(0, 9), rest, rest)),
        cat(_digits(last, last), _same_length("0" * rest, high[1:])) if ragged_high else NOTHING,
    )


def _digits(low: int, high: int) -> Term:
    return terms.chars(((0x30 + low, 0x30 + high),)) if low <= high else NOTHING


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
            self._next[byte] = terms.shared(key, Multiple, spelling, self.divisors, text)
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
