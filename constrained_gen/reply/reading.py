"""A reply taken apart, whole or as far as it has come."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from constrained_gen.reply.grammar import ReplyGrammar
from constrained_gen.reply.inner import Inner
from constrained_gen.reply.spec import Thinking
from constrained_gen.reply.stages import Event


class Reading(NamedTuple):
    text: str  # all that follows the thinking block
    reasoning: str | None
    calls: list[tuple[str, str]]  # a tool's name, and the JSON of its arguments
    calling: bool  # whether a call has begun, if only by its tag


class Reader:
    def __init__(self, grammar: ReplyGrammar, thinking: Thinking | None):
        self.matcher = grammar.matcher()
        self.data = b""
        self.count = 0  # of the tokens taken
        self._thinking = thinking
        self._open = grammar.start.thinking

    def take(self, tokens: Iterable[int]) -> bool:
        """Take tokens up to the first that is not allowed; return whether there was none."""
        pieces = [self.data]
        try:
            for token in tokens:
                piece = self.matcher.spelling(token)
                if not self.matcher.advance(token):
                    return False
                pieces.append(piece)
                self.count += 1
            return True
        finally:
            self.data = b"".join(pieces)

    @property
    def is_all_thinking(self) -> bool:
        return self._open and not self.matcher.here.marks

    @property
    def may_be_start_tag(self) -> bool:
        """Whether the text so far may yet turn into the tag that opens a thinking block."""
        start = self._thinking.start.encode() if self._thinking else b""
        return self.matcher.here.state is not None and start[:-1].startswith(self.data)

    def reading(self) -> Reading:
        data, here = self.data, self.matcher.here
        events = {what: at for what, at in here.marks if isinstance(what, Event)}
        reasoning, body = None, 0
        if self._thinking and (self._open or Event.THINKING in events):
            body, end = events.get(Event.THOUGHT, len(data)), self._thinking.end.encode()
            block = data[events.get(Event.THINKING, 0) : body]
            # A tag that is still being written is no reasoning.
            begun = next(size for size in range(len(end), -1, -1) if block.endswith(end[:size]))
            reasoning = _text(block[: len(block) - begun]).strip()
        parts = [(what, at) for what, at in here.marks if isinstance(what, Inner)]
        ends = [at for what, at in here.marks if what is Event.PART_END] + [len(data)]
        called = ((inner.tool, at) for inner, at in parts if inner.tool)
        calls = [(name, _text(data[at:end])) for (name, at), end in zip(called, ends, strict=False)]
        if here.run and not here.run.part.inner.tool:
            text = data[parts[-1][1] :]
        else:
            text = data[body:].lstrip(b" \n") if self._thinking else data
        return Reading(_text(text), reasoning, calls, Event.CALL in events)


def _text(data: bytes) -> str:
    """Free text may hold half a character, above all where it is cut off."""
    return data.decode(errors="ignore")
