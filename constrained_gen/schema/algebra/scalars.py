"""Number and string shapes as terms."""

from __future__ import annotations

import json
import math
from dataclasses import replace
from decimal import Decimal

from constrained_gen import limits
from constrained_gen.automata.regular import numbers, shortest, strings
from constrained_gen.automata.regular.multiples import Divisors, Multiple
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
from constrained_gen.schema.algebra.shapes import Number, String


def is_empty(shape: Number | String) -> bool:
    """True only if it is proven, for values however they are spelt."""
    if isinstance(shape, Number):
        if shape.values is not None:
            return not _numbers(shape)
        span = shape.span
        near = [math.ceil(span.low), math.ceil(span.low) + 1] if abs(span.low) != math.inf else []
        return span.empty or bool(shape.whole and near and not any(map(span.holds, near)))
    if shape.values is not None:
        return not _strings(shape)
    return shape.low > shape.high or (bool(shape.terms) and shortest.is_empty(text(shape)))


def number(shape: Number) -> Term:
    if shape.values is not None:
        return words(spelt for value in _numbers(shape) for spelt in _spellings(value, shape))
    steps = tuple(step for step in shape.steps if step != 1)
    whole = shape.whole or (shape.whole is None and 1 in shape.steps)
    misses = (*shape.misses, 1) if shape.whole is False else shape.misses
    if whole:
        term = numbers.integers(shape.span)
    elif shape.span == numbers.Range():
        term = numbers.any_number()
    else:
        term = alt(numbers.integers(shape.span), numbers.decimals(shape.span))
    term = both(term, *shape.spellings)
    if 1 in shape.steps and 1 in misses:
        return NOTHING
    if not (steps or misses) or term is NOTHING:
        return term
    divisors = Divisors(shape.span, (*steps, 1) if whole else steps, misses, shape.in_floats)
    return Multiple(term, divisors)


def text(shape: String) -> Term:
    """The string's characters, before JSON escapes them."""
    if shape.values is not None:
        return words(value.encode() for value in _strings(shape))
    terms = [term for term in shape.terms if term is not ANY_TEXT]
    if len(terms) == 1 and isinstance(run := terms[0], Repeat) and isinstance(run.parts[0], Chars):
        # A run of one class takes the lengths itself, and an intersection is far slower.
        highs = [high for high in (run.high, _high(shape)) if high is not None]
        return repeat(run.parts[0], max(run.low, shape.low), min(highs, default=None))
    if shape.low or shape.high < math.inf or all(isinstance(term, Not) for term in terms):
        terms.insert(0, repeat(ANY_CHAR, shape.low, _high(shape)))
    return both(*terms)


def string(shape: String, compared: bool) -> Term:
    if shape.values is not None:
        return strings.one_of(_strings(shape))
    if shape.terms or compared:
        return strings.quoted(text(shape))
    return strings.any_spelling(shape.low, _high(shape))


def quote(shape: String) -> QuoteRule:
    if shape.values is not None:
        return QuoteRule(values=tuple(_strings(shape)))
    high = None if shape.high == math.inf else int(shape.high)
    if not shape.terms:
        return QuoteRule(shape.low, high)
    pattern = strings.quoted(text(replace(shape, low=0, high=math.inf))).after(ord('"'))
    usual = max(limits.USUAL_QUOTE_MATCH, shape.low)
    return QuoteRule(shape.low, usual if high is None else high, pattern)


def _high(shape: String) -> int | None:
    return None if shape.high == math.inf else int(min(shape.high, limits.REPEAT))


def _strings(shape: String) -> list[str]:
    def fits(value: str) -> bool:
        data = value.encode(errors="ignore")
        # A lone surrogate has no UTF-8 form.
        if data.decode() != value or not shape.low <= len(value) <= shape.high:
            return False
        return all(term.matches(data) for term in shape.terms)

    return list(filter(fits, shape.values or ()))


def _numbers(shape: Number) -> list[float]:
    divisors = Divisors(shape.span, shape.steps, shape.misses, shape.in_floats)
    return [
        value
        for value in shape.values or ()
        if shape.span.holds(value)
        and shape.whole in (None, value == int(value))
        and divisors.holds(value)
    ]


def _spellings(value: float, shape: Number) -> list[bytes]:
    """As the schema has it, and plainly. A small fraction also as 1e-3 and 1e-03."""
    if isinstance(value, int) or (shape.whole and value.is_integer()):
        return [b"%d" % value]
    exact = Decimal(repr(value))
    texts = [json.dumps(value), f"{value:.0f}" if value.is_integer() else f"{exact:f}"]
    if 0 < abs(value) < 0.01:
        mantissa, exponent = f"{exact:e}".split("e-")
        texts += [f"{mantissa}e-{exponent}", f"{mantissa}e-{exponent:0>2}"]
    return [text.encode() for text in texts]
