"""How JSON spells the text of a string.

A character may also have the optional escape that some JSON writers give it. A model that learnt
from their output may begin such an escape, and refusing the rest would change its text.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator
from functools import cache

from constrained_gen.automata.memo import memoized
from constrained_gen.automata.regular import charsets, terms
from constrained_gen.automata.regular.charsets import Ranges
from constrained_gen.automata.regular.patterns import parse
from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.terms import Term, alt, cat, chars, literal, repeat, words

ESCAPED = charsets.union([(0, 0x1F), *charsets.of('"\\')])
QUOTE = literal('"')
_ESCAPABLE = re.compile(r"([/'<>&\x80-\ud7ff\ue000-\U0010ffff])")
_AS_UNIT = (*charsets.of("&'<>"), (0x80, 0xFFFF))
_AS_PAIR = ((0x1F000, 0x10FFFF),)  # emoji and Han; the rest would double the size of `\w`
_ESCAPE = rb"\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....|\\[^u]"
_ESCAPES = re.compile(_ESCAPE, re.S)
_WHOLE_CHARACTERS = re.compile(rb"(?:[^\\]+|%s)*" % _ESCAPE, re.S)


def spell(text: str) -> bytes:
    """The JSON string, with its quotes. Raises UnicodeEncodeError for a lone surrogate."""
    return json.dumps(text, ensure_ascii=False).encode()


def spellings(text: str) -> tuple[bytes, ...]:
    """The JSON strings for a listed value or a declared key: as it is, and escaped to ASCII."""
    return (spell(text),) if text.isascii() else (spell(text), json.dumps(text).encode())


def one_of(texts: Iterable[str]) -> Term:
    return words(spelt for text in texts for spelt in spellings(text))


def canonical(inside: bytes) -> bytes:
    """The inside of a string as `spell` has it, so that equal strings have equal bytes."""

    def respelt(escape: re.Match[bytes]) -> bytes:
        try:
            return spell(json.loads(b'"%s"' % escape[0]))[1:-1]
        except ValueError:  # the grammar refuses it anyway
            return escape[0]

    return _ESCAPES.sub(respelt, inside) if b"\\" in inside else inside


def remainders(written: bytes, others: Iterable[bytes]) -> Iterator[bytes]:
    """What would make the inside of an open string one of `others`, which are canonical."""
    whole = _WHOLE_CHARACTERS.match(written)
    assert whole is not None
    start, begun = canonical(whole[0]), written[whole.end() :].lower()
    for rest in (other[len(start) :] for other in others if other.startswith(start)):
        text = rest.decode(errors="surrogateescape")
        forms = [rest]
        if _ESCAPABLE.search(text):
            escaped = _ESCAPABLE.sub(_as_escape, text).encode(errors="surrogateescape")
            upper = re.sub(rb"(?<=\\u)....", lambda digits: digits[0].upper(), escaped)
            forms += escaped, upper
        yield from (form[len(begun) :] for form in forms if form[: len(begun)].lower() == begun)


def _as_escape(char: re.Match[str]) -> str:
    units = char[0].encode("utf-16-be").hex(" ", 2).split()
    return r"\/" if char[0] == "/" else "".join(rf"\u{unit}" for unit in units)


@memoized
def quoted(text: Term) -> Term:
    """Its texts as JSON strings. A character is always spelt alike, so complements hold."""
    body = terms.rebuild(text, _escape)
    if not text.simple and (example := shortest(text)) is not None and not body.was_searched:
        body.shortest_match = spell(example.decode())[1:-1]  # saves a search
        body.was_searched = True
    return cat(QUOTE, body, QUOTE)


def is_free(term: Term) -> bool:
    """Whether it is `quoted` text with no rule but a minimum length."""
    body = term.parts[1] if isinstance(term, terms.Cat) and len(term.parts) == 3 else None
    return isinstance(body, terms.Repeat) and body.high is None and body.parts == KEY_TEXT.parts


def excepted(inside: Term) -> Term | None:
    """If `inside` matches any text except some words, the term for those words."""
    if isinstance(inside, terms.Both) and len(inside.parts) == 2 and KEY_TEXT in inside.parts:
        other = inside.parts[inside.parts[0] is KEY_TEXT]
        if isinstance(other, terms.Not) and other.parts[0].spells_words:
            return other.parts[0]
    return None


def any_spelling(low: int, high: int | None) -> Term:
    r"""Any string of such a length, with `\/` and `\uXXXX` too, but no half of a surrogate pair."""
    return cat(QUOTE, repeat(_any_char(), low, high), QUOTE)


@cache
def _any_char() -> Term:
    unit = "[0-9a-cA-Ce-fE-F]H{3}|[dD][0-7]H{2}|[dD][89abAB]H{2}\\\\u[dD][c-fC-F]H{2}"
    escape = parse(rf'\\(["\\/bfnrt]|u({unit}))'.replace("H", "[0-9a-fA-F]"))
    return alt(chars(charsets.minus(charsets.EVERY, ESCAPED)), escape)


def _escape(leaf: Term) -> Term:
    if isinstance(leaf, terms.Words):
        found = alt(*(_word(text.decode()) for text in leaf.texts))
        found.spells_words = True
        return found
    assert isinstance(leaf, terms.Chars)
    return _escaped_character(leaf)


@memoized
def _escaped_character(leaf: terms.Chars) -> Term:
    found = _character(leaf.ranges)
    found.prefix_free = True
    return found


def _word(text: str) -> Term:
    pieces = enumerate(_ESCAPABLE.split(text))
    return cat(
        *(_character(charsets.of(p)) if i % 2 else words([spell(p)[1:-1]]) for i, p in pieces)
    )


def _character(ranges: Ranges) -> Term:
    spans = charsets.common(ranges, ESCAPED)
    endings: dict[str, str] = {}  # escapes differ mostly in their last character
    escapes = [spell(chr(c)).decode()[1:-1] for low, high in spans for c in range(low, high + 1)]
    for escape in escapes + [r"\/"] * len(charsets.common(ranges, charsets.of("/"))):
        endings[escape[:-1]] = endings.get(escape[:-1], "") + escape[-1]
    short = (cat(literal(head), chars(charsets.of(last))) for head, last in endings.items())
    astral = charsets.by_quotient(charsets.common(ranges, _AS_PAIR), 0x400)
    pairs = (
        cat(
            _unit(charsets.union((0xD7C0 + high, 0xD7C0 + high) for high in highs)),
            _unit(tuple((0xDC00 + first, 0xDC00 + last) for first, last in lows)),
        )
        for lows, highs in astral.items()
    )
    unit = _unit(charsets.common(ranges, _AS_UNIT))
    return alt(chars(charsets.minus(ranges, ESCAPED)), *short, unit, *pairs)


def _unit(ranges: Ranges) -> Term:
    return cat(literal(r"\u"), _hexadecimal(ranges, 3))


def _hexadecimal(ranges: Ranges, more: int) -> Term:
    ways = []
    for rest, digits in charsets.by_quotient(ranges, 16**more).items():
        head = chars(charsets.of("".join(f"{digit:x}{digit:X}" for digit in digits)))
        ways.append(cat(head, _hexadecimal(rest, more - 1) if more else terms.EMPTY))
    return alt(*ways)


KEY_TEXT = repeat(_escape(terms.ANY_CHAR))
