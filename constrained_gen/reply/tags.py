"""Tags, which may be tokens of their own, plain text, or some of each."""

from __future__ import annotations

import re
from collections.abc import Mapping

from constrained_gen.reply.stages import Stage, Tag, Text
from constrained_gen.schema.regular.terms import literal


class Tags:
    def __init__(self, ids: Mapping[str, int]):
        self._ids = ids
        names = sorted(ids, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, names)) or '(?!)'})")

    def written(self, tag: str, then: Stage) -> Stage:
        """The tag as the model learnt it: a token of its own is never spelt in pieces."""
        for piece in filter(None, reversed(self._splitter.split(tag))):
            then = Tag(self._ids[piece], then) if piece in self._ids else Text(literal(piece), then)
        return then

    def noticed(self, tag: str, then: Stage) -> list[Stage]:
        """The tag as an exit from free text, where pieces that spell it must count too."""
        if not self._splitter.search(tag):
            return [self.written(tag, then)]
        return [self.written(tag, then), Text(literal(tag), then, imitation=True)]
