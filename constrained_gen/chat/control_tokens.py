"""The tokens that give a chat its structure, and how others' text is kept from spelling them.

Before a chat is rendered, each control token in such text is replaced by a number that stands for
it. Whatever control tokens the rendered text holds are then the template's own.
"""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")  # as in <|user|>, with either width of bar
_BRACKETED = re.compile(r"\s*[<\[\u25c1].+[>\]\u25b7]\s*")
_MEDIA = ("image", "video", "audio", "boi", "eoi", "vision_start", "vision_end")


def control_tokens(tokenizer: Any, template: str) -> dict[str, int]:
    """Special tokens, and the added ones that are tags of the template. Added words are neither."""
    special = set(tokenizer.all_special_tokens)
    return {
        text: token
        for token, entry in tokenizer.added_tokens_decoder.items()
        if (text := entry.content).strip()
        and (
            entry.special
            or text in special
            or _BARRED.fullmatch(text)
            or (_BRACKETED.fullmatch(text) and text in template)
        )
    }


def media_placeholders(*holders: Any) -> set[str]:
    """What a tokenizer or a processor takes for the place of an image, a video or a sound."""
    found = (getattr(holder, f"{kind}_token", None) for holder in holders for kind in _MEDIA)
    return {str(token) for token in found if token}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest, in one group. As a trie, it is as quick for thousands as for ten."""

    def branch(tails: list[str]) -> str:
        groups = groupby(filter(None, tails), key=lambda tail: tail[0])
        ways: list[str] = [
            re.escape(head) + branch([one[1:] for one in same]) for head, same in groups
        ]
        if len(ways) == 1 and tails[0]:
            return ways[0]
        return f"(?:{'|'.join(ways)}){'' if tails[0] else '?'}" if ways else ""

    ordered = sorted(set(texts))
    return re.compile(f"({branch(ordered) if ordered else '(?!)'})")


class Escapes:
    """Digits stand for a token, since no filter of a template changes them."""

    def __init__(self, tokens: Iterable[str]):
        self._tokens = sorted(tokens)
        self._mark = str(10**24 + secrets.randbelow(10**24))
        self._numbers = {text: f"{self._mark}{at:07}" for at, text in enumerate(self._tokens)}
        self._escaped = re.compile(rf"{self._mark}([0-9]{{7}})")

    def escape(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """A copy of text or of plain data, without those tokens."""
        if isinstance(value, str):
            return tokens.sub(lambda match: self._numbers[match[0]], value)
        if isinstance(value, Mapping):
            return {self.escape(k, tokens): self.escape(v, tokens) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item, tokens) for item in value]
        return value

    def occur_in(self, text: str) -> bool:
        return self._mark in text

    def restore(self, text: str) -> str:
        return self._escaped.sub(lambda match: self._tokens[int(match[1])], text)
