"""How JSON spells the text of a string."""

from __future__ import annotations

import json
from collections.abc import Iterable
from functools import cache

from constrained_gen.schema.regular import charsets
from constrained_gen.schema.regular.patterns import parse
from constrained_gen.schema.regular.shortest import shortest
from constrained_gen.schema.regular.terms import (
    ANY_CHAR,
    Cat,
    Chars,
    Repeat,
    Term,
    Words,
    alt,
    cat,
    chars,
    literal,
    rebuild,
    repeat,
    words,
)

ESCAPED = charsets.union([(0, 0x1F), *charsets.of('"\\')])
_QUOTE = literal('"')


def spell(text: str) -> bytes:
    """With quotes. Raises UnicodeEncodeError for a lone surrogate."""
    return json.dumps(text, ensure_ascii=False).encode()


def one_of(texts: Iterable[str]) -> Term:
    return words(map(spell, texts))


def quoted(text: Term) -> Term:
    """Each text has one spelling here, so intersections and complements keep their meaning."""
    if "quoted" not in text.notes:
        body = rebuild(text, _escape)
        if not text.simple and (example := shortest(text)) is not None:
            body.notes.setdefault("shortest", spell(example.decode())[1:-1])  # saves a search
        text.notes["quoted"] = cat(_QUOTE, body, _QUOTE)
    found: Term = text.notes["quoted"]
    return found


def is_free(term: Term) -> bool:
    """Whether it is `quoted` text with no rule but a minimum length."""
    body = term.parts[1] if isinstance(term, Cat) and len(term.parts) == 3 else None
    return isinstance(body, Repeat) and body.high is None and body.parts == KEY_TEXT.parts


def any_spelling(low: int, high: int | None) -> Term:
    r"""Any string of such a length, with `\/` and `\uXXXX` too, but no half of a surrogate pair."""
    return cat(_QUOTE, repeat(_any_char(), low, high), _QUOTE)


@cache
def _any_char() -> Term:
    unit = "[0-9a-cA-Ce-fE-F]H{3}|[dD][0-7]H{2}|[dD][89abAB]H{2}\\\\u[dD][c-fC-F]H{2}"
    escape = parse(rf'\\(["\\/bfnrt]|u({unit}))'.replace("H", "[0-9a-fA-F]"))
    return alt(chars(charsets.minus(charsets.EVERY, ESCAPED)), escape)


def _escape(leaf: Term) -> Term:
    if isinstance(leaf, Words):
        return words(spell(text.decode())[1:-1] for text in leaf.texts)
    assert isinstance(leaf, Chars)
    if "escaped" not in leaf.notes:
        spans = charsets.common(leaf.ranges, ESCAPED)
        endings: dict[str, str] = {}  # escapes differ mostly in their last character
        for point in (point for low, high in spans for point in range(low, high + 1)):
            escape = spell(chr(point)).decode()[1:-1]
            endings[escape[:-1]] = endings.get(escape[:-1], "") + escape[-1]
        escapes = (cat(literal(head), chars(charsets.of(last))) for head, last in endings.items())
        leaf.notes["escaped"] = alt(chars(charsets.minus(leaf.ranges, ESCAPED)), *escapes)
    found: Term = leaf.notes["escaped"]
    return found


KEY_TEXT = repeat(_escape(ANY_CHAR))
