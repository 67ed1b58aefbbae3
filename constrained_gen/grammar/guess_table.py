"""The text that is likely to come next, remembered by token, since rows pass the same places."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable

from constrained_gen.automata.json.guessing import Guess, Guesser
from constrained_gen.automata.json.language import Language

_MOST_TRANSITIONS = 50_000


class GuessNode:
    __slots__ = ("guess", "guesser", "transitions")

    def __init__(self, guesser: Guesser):
        self.guesser = guesser  # never changed, so threads may share it
        self.guess: Guess | None = None
        self.transitions: dict[int, GuessNode] = {}


class GuessTable:
    """An automaton over tokens that is built as it is used. `spelling` takes a token, and whether
    it is the first."""

    def __init__(self, language: Language, spelling: Callable[[int, bool], bytes]):
        self._language, self._spelling = language, spelling
        self._reset()

    def after(self, node: GuessNode | None, tokens: Iterable[int]) -> GuessNode:
        """None is the start of the text."""
        here = node or self._start
        for token in tokens:
            here = here.transitions.get(token) or self._add(here, token, node is None)
            node = here
        if here.guess is None:
            here.guess = copy.copy(here.guesser).guess()
        return here

    def _add(self, node: GuessNode, token: int, is_first: bool) -> GuessNode:
        guesser = copy.copy(node.guesser)
        guesser.feed(self._spelling(token, is_first))
        self._size += 1
        if self._size > _MOST_TRANSITIONS:
            self._reset()
        found = self._nodes.get(guesser.place) or self._nodes.setdefault(
            guesser.place, GuessNode(guesser)
        )
        node.transitions[token] = found
        return found

    def _reset(self) -> None:
        self._start, self._size = GuessNode(Guesser(self._language)), 0
        self._nodes: dict[Hashable, GuessNode] = {}
