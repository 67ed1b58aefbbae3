"""Finding stop strings in tokens, as transformers' `stop_strings` does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from constrained_gen.vocabulary.table import Vocabulary
from constrained_gen.vocabulary.tokenizer import tag_tokens


class StopStrings:
    def __init__(self, strings: Any, tokenizer: Any):
        texts = [strings] if isinstance(strings, str) else strings
        if not isinstance(texts, Sequence) or not all(isinstance(t, str) and t for t in texts):
            raise ValueError(
                f"stop_strings takes a string or a list of them, none empty; got {strings!r:.60}."
            )
        self._strings = [text.encode() for text in texts]
        self._longest = max(map(len, self._strings))
        self._pieces = Vocabulary.of(tokenizer).tokens
        self._special = {token: name.encode() for name, token in tag_tokens(tokenizer, list(texts))}

    def end_in_last(self, tokens: Sequence[int], count: int | None = None) -> bool:
        """Whether one of the strings ends inside the last of the first `count` tokens."""
        at = (len(tokens) if count is None else count) - 1
        text = last = self._piece(tokens[at])
        while at and len(text) - len(last) < self._longest - 1:
            at -= 1
            text = self._piece(tokens[at]) + text
        before = len(text) - len(last)
        return any(text.find(one, max(before - len(one) + 1, 0)) >= 0 for one in self._strings)

    def _piece(self, token: int) -> bytes:
        """An id that is no text reads as a byte that no text holds."""
        piece = self._pieces[token] if token < len(self._pieces) else b""
        return piece or self._special.get(token, b"\xff")
