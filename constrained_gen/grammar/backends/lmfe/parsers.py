"""Parsers for lm-format-enforcer whose characters are bytes, read as Latin-1.

It knows only whole characters, and would have to ban or misread tokens that hold part of one.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property, lru_cache

from lmformatenforcer import CharacterLevelParser, LMFormatEnforcerException

from constrained_gen.automata.json.position import Position
from constrained_gen.grammar.backends.whitespace import Spot, spot_after

_BYTES = [chr(byte) for byte in range(256)]
_FEW = 40


class LanguageParser(CharacterLevelParser):
    """Follows one of our languages. Its own JSON parser admits invalid text and drops keywords."""

    def __init__(self, position: Position, whitespace: str | None, spot: Spot = Spot.TIGHT):
        self.position, self._whitespace, self._spot = position, whitespace, spot

    @property
    def in_text(self) -> bool:
        """Whether it is inside a JSON string, or the language is plain text."""
        return self._whitespace is None or self._spot in (Spot.STRING, Spot.ESCAPE)

    def add_character(self, new_character: str) -> LanguageParser:
        parser = self._after(new_character)
        if parser is None:
            raise LMFormatEnforcerException(f"{new_character!r} is not allowed here.")
        return parser

    def get_allowed_characters(self) -> str:
        state = self.position.state
        allowed: str | None = state.notes.get(self._spot)
        if allowed is None:
            steps = ((char, state.after(ord(char))) for char in _BYTES if self._spot_after(char))
            allowed = state.notes[self._spot] = "".join(
                char for char, after in steps if after and after.completion is not None
            )
        if self.position.scan is None:
            return allowed
        # Only a few characters can repeat a key or an item, unless there are only a few at all.
        for char in allowed if len(allowed) < _FEW else filter(allowed.__contains__, '",]['):
            after = self.position.feed(char.encode("latin-1"))
            if after is None or after.finish() is None:
                allowed = allowed.replace(char, "")
        return allowed

    def can_end(self) -> bool:
        return self.position.state.completion == b""

    def cache_key(self) -> Hashable:
        return self.position, self._spot

    def _after(self, char: str) -> LanguageParser | None:
        spot, position = self._spot_after(char), self.position.feed(char.encode("latin-1"))
        return LanguageParser(position, self._whitespace, spot) if spot and position else None

    def _spot_after(self, char: str) -> Spot | None:
        if self._whitespace is None:
            return self._spot
        # Nothing follows the whole document.
        return spot_after(Spot.TIGHT if self.can_end() else self._spot, char, self._whitespace)


class Utf8Origin:
    """What all states of one parser share."""

    def __init__(self) -> None:
        self.next_bytes = lru_cache(maxsize=256)(_next_bytes)


class Utf8Parser(CharacterLevelParser):
    """Anybody's parser of characters."""

    def __init__(self, inner: CharacterLevelParser, origin: Utf8Origin, pending: bytes = b""):
        self._inner, self._origin, self._pending = inner, origin, pending

    def add_character(self, new_character: str) -> Utf8Parser:
        data = self._pending + new_character.encode("latin-1")
        char = data.decode(errors="ignore")
        if not char:
            return Utf8Parser(self._inner, self._origin, data)
        try:
            return Utf8Parser(self._inner.add_character(char), self._origin)
        except Exception as error:
            raise self._failure(error) from error

    def get_allowed_characters(self) -> str:
        return self._allowed

    @cached_property
    def _allowed(self) -> str:
        try:
            allowed = "".join(self._inner.get_allowed_characters())
        except Exception as error:
            raise self._failure(error) from error
        return self._origin.next_bytes(allowed).get(self._pending, "")

    def can_end(self) -> bool:
        return not self._pending and self._inner.can_end()

    def cache_key(self) -> Hashable:
        key = self._inner.cache_key()
        return None if key is None else (self._origin, type(self._inner), key, self._pending)

    def _failure(self, error: Exception) -> LMFormatEnforcerException:
        # lm-format-enforcer logs any other exception, and ends the text there.
        return LMFormatEnforcerException(f"{type(self._inner).__name__} raised {error!r}")


def _next_bytes(allowed: str) -> dict[bytes, str]:
    """For the start of a character, the bytes that may follow."""
    found: dict[bytes, set[str]] = {}
    for char in set(allowed):
        data = char.encode(errors="ignore")
        for index, byte in enumerate(data):
            found.setdefault(data[:index], set()).add(chr(byte))
    return {start: "".join(following) for start, following in found.items()}
