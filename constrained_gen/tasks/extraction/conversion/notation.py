"""How one document writes numbers and dates, and the choice among a literal's readings."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import regex
from babel import Locale, UnknownLocaleError

T = TypeVar("T")

# Whose words are known, the most widely written first. All of CLDR would take 150 MB.
LANGUAGES = (
    *("en", "es", "fr", "de", "pt", "it", "nl", "ru", "pl", "tr", "zh", "zh_Hant", "ja", "ko"),
    *("ar", "hi", "id", "vi", "th", "fa", "uk", "cs", "sv", "da", "no", "fi", "ro", "hu", "el"),
    *("he", "bg", "sk", "hr", "sr", "sl", "lt", "lv", "et", "ca", "ms"),
)
# Scripts with no space between a word and the next word or particle, for a character class.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
LETTER = rf"(?:(?![{UNSPACED}])[\p{{L}}\p{{M}}])"
LONGEST = 200  # characters of a literal
_NOT_ASCII = re.compile(r"[^\0-\x7f][^\0-\x7f]*")  # `re` searches for this faster than for "+"
_LETTERS_ONLY = bytes(code if code > 127 or chr(code).isalpha() else 32 for code in range(256))


class Reading(NamedTuple):
    """One value that a literal may mean."""

    json: str
    convention: str  # what this reading assumes; empty if the literal has one meaning
    is_ruled_out: bool  # the locale or the rest of the text speaks for another reading


class Candidate(NamedTuple):
    """A reading before the choice. `assumes` has one entry for each kind of convention."""

    json: str
    assumes: tuple[str, ...]


class Notation:
    """One document, the locale that the user gave, and what the text shows of its conventions."""

    def __init__(self, source: str, locale: Locale | None) -> None:
        self.source = source
        self.locale = locale
        self._evidence: dict[object, Any] = {}

    def evidence(self, gather: Callable[[str], T]) -> T:
        """`gather(source)`, computed on first use."""
        if gather not in self._evidence:
            self._evidence[gather] = gather(self.source)
        found: T = self._evidence[gather]
        return found


def parse_locale(given: object) -> Locale | None:
    """Takes `de`, `en_GB`, `en-GB` or `de_DE.UTF-8`, in any letter case."""
    if given is None or isinstance(given, Locale):
        return given
    remedy = "pass a language with an optional region, such as 'de' or 'en_GB', or None"
    if not isinstance(given, str):
        raise TypeError(f"locale cannot be of type {type(given).__name__}: {remedy}")
    name = given.strip().replace("-", "_")
    # CLDR lacks many pairs, such as de_US.
    for attempt in (name, name.partition("_")[0]):
        with suppress(ValueError, UnknownLocaleError):
            if (locale := Locale.parse(attempt)) and attempt.upper() != "C":
                return locale
        if not name.partition("_")[2].partition(".")[0].isalnum():
            break
    raise ValueError(f"locale {given!r} is unknown: {remedy}")


def settle(candidates: list[Candidate], preferences: Iterable[Collection[str]]) -> list[Reading]:
    """Each preference in turn keeps the candidates that assume one of its conventions, if any do.

    `preferences` is not consumed where there is one value, so a generator can gather evidence.
    """
    values = dict.fromkeys(one.json for one in candidates)
    if len(values) < 2:
        return [Reading(value, "", False) for value in values]
    left = candidates
    for wanted in preferences:
        left = [one for one in left if any(tag in wanted for tag in one.assumes)] or left
        if len({one.json for one in left}) == 1:
            break
    differs = [len(set(tags)) > 1 for tags in zip(*(c.assumes for c in candidates), strict=True)]
    readings: dict[str, Reading] = {}
    for one in (*left, *candidates):
        tags = (tag for tag, is_open in zip(one.assumes, differs, strict=True) if tag and is_open)
        readings.setdefault(one.json, Reading(one.json, " ".join(tags), one not in left))
    return list(readings.values())


class _Folding(dict[int, str]):
    def __missing__(self, code: int) -> str:
        char = chr(code)
        parts = unicodedata.normalize("NFKD", char)
        if char.isdecimal():
            char = str(int(char))
        elif not char.isnumeric() and all("\u0300" <= mark < "\u0370" for mark in parts[1:]):
            char = parts[0].lower()
        return self.setdefault(code, char)


_FOLDING = _Folding(
    zip(map(ord, "−–‐‑’ʼ٫٬⁄ςı\xa0\u2009\u202f"), "----''.'/σi\xa0\xa0\xa0", strict=True)
)


def tidy(literal: str) -> str:
    """With composed accents, single spaces, and no invisible marks such as those of direction."""
    if not literal.isascii():
        literal = regex.sub(r"\p{Cf}", "", unicodedata.normalize("NFC", literal))
    return " ".join(literal.split())


def fold(text: str) -> str:
    """Lower case, no accents, ASCII digits and marks. Offsets stay as they are."""
    if not text.isascii():
        text = _NOT_ASCII.sub(lambda run: run[0].translate(_FOLDING), text)
    return text.lower()


def occurrences(text: str, value: str) -> Iterator[tuple[int, int]]:
    """The spans of a value, overlapping ones too."""
    at = text.find(value) if value else -1
    while at >= 0:
        yield at, at + len(value)
        at = text.find(value, at + 1)


class Words:
    """A folded text, split at all ASCII but letters, so that each word is tested only once."""

    def __init__(self, text: str) -> None:
        self.folded = fold(text)
        spaced = self.folded.encode(errors="replace").translate(_LETTERS_ONLY).decode()
        self._spaced, self._distinct = f" {spaced} ", set(spaced.split(" "))

    def where(self, test: Callable[[str], bool]) -> Iterator[tuple[int, int]]:
        """The spans of the words that pass, in no order. A run too long to be a word passes."""
        for word in [one for one in self._distinct if len(one) > 40 or test(one)]:
            yield from ((start, end - 2) for start, end in occurrences(self._spaced, f" {word} "))
