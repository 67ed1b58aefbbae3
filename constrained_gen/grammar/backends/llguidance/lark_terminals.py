"""Terms as terminals of llguidance's Lark dialect. Every literal is escaped, so text stays text."""

from __future__ import annotations

import json
import re

from constrained_gen.automata.regular.counted import Counted
from constrained_gen.automata.regular.multiples import Multiple
from constrained_gen.automata.regular.shortest import is_prefix_free
from constrained_gen.automata.regular.strings import KEY_TEXT, excepted
from constrained_gen.automata.regular.terms import (
    NOTHING,
    Alt,
    Both,
    Cat,
    Chars,
    Not,
    Repeat,
    Term,
    Words,
    alt,
    cat,
    literal,
    words,
)

_NOT_PLAIN = re.compile(r"[^a-zA-Z0-9_]")
# The regex parser limits nesting, and a shared part would be spelt out once per use.
_INLINE_LENGTH = 2000
_INLINE_GROUPS = 60
_TRIE_FROM = 200


class Terminals:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[Term, str] = {}

    def name(self, term: Term) -> str:
        if isinstance(term, Multiple | Counted):
            return self.name(term.spelling)  # `CheckedMatcher` does the rest
        if term not in self._names:
            self._names[term] = self._define(self._body(term))
        return self._names[term]

    def _define(self, body: str) -> str:
        name = f"T{len(self.lines)}"
        self.lines.append(f"{name}: {body}")
        return name

    def _body(self, term: Term) -> str:
        if isinstance(term, Words):
            return self._words(sorted(text.decode() for text in term.texts))
        if (inline := _regex(term)) is not None:
            return f"/{inline}/"
        if (other_than := _other_than(term)) is not None:
            return f"{self.name(other_than[0])} & ~{self.name(other_than[1])}"
        names = [self.name(part) for part in term.parts]
        if isinstance(term, Repeat):
            return names[0] + _times(term)
        if isinstance(term, Not):
            return "~" + names[0]
        return {Cat: " ", Alt: " | ", Both: " & "}[type(term)].join(names)

    def _words(self, texts: list[str], depth: int = 0) -> str:
        """A long list is split by first character, so that a step looks only at what still fits."""
        if len(texts) < _TRIE_FROM or depth > 40:
            return " | ".join(map(quote, texts))
        tails: dict[str, list[str]] = {}
        for text in texts:
            tails.setdefault(text[:1], []).append(text[1:])
        return " | ".join(
            f"{quote(head)} {self._define(self._words(rest, depth + 1))}"
            for head, rest in tails.items()
        )


def _other_than(term: Term) -> tuple[Term, Term] | None:
    """For any key but some: any key, and those, with their quotes.

    llguidance has a shortcut for the inside of strings, fifty times faster, which it takes only if
    the exception is outermost.
    """
    mark = literal('"')
    if not isinstance(term, Cat) or term.parts[::2] != (mark, mark) or len(term.parts) != 3:
        return None
    if (taken := excepted(term.parts[1])) is None:
        return None
    parts = taken.parts if isinstance(taken, Alt) else (taken,)
    return cat(mark, KEY_TEXT, mark), alt(
        *(
            words(b'"%s"' % text for text in one.texts)
            if isinstance(one, Words)
            else cat(mark, one, mark)
            for one in parts
        )
    )


def has_pattern(term: Term) -> bool:
    """Whether it is a JSON string with rules for its characters. Those may take endless states."""
    if isinstance(term, Words) or term.after(ord('"')) is NOTHING or _other_than(term):
        return False
    run = term.parts[1] if isinstance(term, Cat) and len(term.parts) == 3 else None
    return not (isinstance(run, Repeat) and run.simple and is_prefix_free(run.parts[0]))


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _regex(term: Term) -> str | None:
    if "regex" not in term.notes:
        text = _spell(term) if term.simple else None
        if text and not isinstance(term, Chars):
            text = text if len(text) < _INLINE_LENGTH and text.count("(") < _INLINE_GROUPS else None
        term.notes["regex"] = text
    found: str | None = term.notes["regex"]
    return found


def _spell(term: Term) -> str | None:
    if isinstance(term, Chars):
        spans = (
            _escape(chr(a)) + ("" if a == b else "-" + _escape(chr(b))) for a, b in term.ranges
        )
        return f"[{''.join(spans)}]"
    if isinstance(term, Words):
        texts = [_escape(text.decode()) for text in sorted(term.texts)]
        return texts[0] if len(texts) == 1 and texts[0] else f"({'|'.join(texts)})"
    parts = [text for text in map(_regex, term.parts) if text is not None]
    if len(parts) < len(term.parts):
        return None
    if isinstance(term, Repeat):
        (part,) = parts
        return (f"({part})" if isinstance(term.parts[0], Cat | Repeat | Words) else part) + _times(
            term
        )
    return "".join(parts) if isinstance(term, Cat) else "(" + "|".join(parts) + ")"


def _times(term: Repeat) -> str:
    return f"{{{term.low},{'' if term.high is None else term.high}}}"


def _escape(text: str) -> str:
    return _NOT_PLAIN.sub(lambda match: f"\\x{{{ord(match[0]):x}}}", text)
