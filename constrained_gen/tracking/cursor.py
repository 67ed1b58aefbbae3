"""One row's position: its matcher, and what engines leave out (EOS, dead rows, first token)."""

from __future__ import annotations

import copy

from constrained_gen.tracking.rules import Rules


class Cursor:
    """Follows any tokens. The text ends at the first that the grammar does not take.

    That is EOS, or a forbidden token: dead beams and rejected drafts hold those. Past the end
    only EOS is allowed, because a row with nothing allowed turns into NaN.
    """

    def __init__(self, rules: Rules):
        self.rules = rules
        self.matcher = rules.grammar.matcher()
        self.tokens: list[int] = []
        self.length = 0  # how many of the tokens are text
        self._opening = 1  # how many matcher steps the first token took

    @property
    def ended(self) -> bool:
        return self.length < len(self.tokens)

    def push(self, token: int) -> None:
        is_text = self.rules.ids.is_text
        if not self.ended and 0 <= token < len(is_text) and is_text[token]:
            self.length += self.matcher.advance(token) if self.tokens else self._open(token)
        self.tokens.append(token)

    def _open(self, token: int) -> bool:
        data = self.rules.ids.as_first.get(token)
        steps = [token] if data is None else self.rules.ids.vocabulary.byte_ids(data)
        self._opening = len(steps)
        return self.matcher.advance_all(steps)

    def take(self, steps: list[int]) -> bool:
        """Take all of the matcher's own ids, or return False and stay unchanged."""
        taken = self.matcher.advance_all(steps)
        if taken:
            self.tokens += steps
            self.length += len(steps)
        return taken

    def truncate(self, count: int) -> None:
        """Keep the first `count` tokens."""
        del self.tokens[count:]
        if count < self.length:
            self.matcher.rollback(self.length - count if count else self.length - 1 + self._opening)
            self.length = count

    def fork(self) -> Cursor:
        other = copy.copy(self)
        other.matcher = self.matcher.fork()
        other.tokens = self.tokens.copy()
        return other
