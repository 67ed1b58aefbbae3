"""One row's state in a constraint, and the bitmasks of the tokens that may come next."""

from __future__ import annotations

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.json.guessing import Guess
from constrained_gen.errors import DeadEnd
from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.backends.llguidance.backend import precompute_masks
from constrained_gen.grammar.tokens import GuessNode, TokenClasses, TokenGrammar
from constrained_gen.masks.bits import has, unpack

Ranking = Callable[[TokenBitmask, int], list[int]]
"""The best-scoring ids of a bitmask, at most so many. The first is the row's pick, if known."""
RowRanking = Callable[[int, TokenBitmask, int], list[int]]
"""A row's index, then as `Ranking`."""


class GrammarState:
    """A matcher, and what backends leave out: EOS, the first token's spelling and the budget.

    A failure inside the backend raises `ConstraintError`. A state belongs to one thread at a time.
    """

    def __init__(self, grammar: TokenGrammar, budget: Budget | None = None):
        self.grammar, self.ids = grammar, grammar.ids
        self.matcher = grammar.backend.matcher()
        self.tokens: list[int] = []
        self._budget, self._idle_until = budget, budget.idle_until if budget else math.inf
        self._length = 0  # how many of the tokens are text
        self._first_steps = 1  # how many matcher steps the first token took
        self._guess_node: GuessNode | None = None
        self._guessed = 0  # how many of the tokens lead to it
        self._histories = [0]  # caught up when asked for

    @property
    def is_finished(self) -> bool:
        """Whether the text has ended. From then on only EOS is allowed."""
        return self._length < len(self.tokens)

    @property
    def origin(self) -> Hashable:
        """States with the same origin and the same tokens are interchangeable."""
        return self._budget or self.grammar

    @property
    def bitmask_words(self) -> int:
        return self.ids.words

    @property
    def is_near_budget(self) -> bool:
        """Whether the budget may ban tokens here."""
        return (budget := self._active_budget()) is not None and budget.is_near(self)

    @property
    def histories(self) -> list[int]:
        """A hash of each prefix of the tokens, from the empty one up."""
        found = self._histories
        for token in self.tokens[len(found) - 1 :]:
            found.append(hash((found[-1], token)))
        return found

    def accept_token(self, token: int) -> bool:
        """Take the token if grammar and budget allow it, or return False and stay unchanged.

        Near the end of the budget, a bitmask may allow a token that this could not vouch for.
        """
        tokens, is_text = self.tokens, self.ids.is_text
        is_usual = 0 < self._length == len(tokens) <= self._idle_until
        if is_usual and 0 <= token < len(is_text) and is_text[token]:
            if accepted := self.matcher.accept_token(token):
                tokens.append(token)
                self._length += 1
            return accepted
        budget = self._active_budget()
        return self._accept_within(token, budget if budget and budget.is_near(self) else None)

    def _accept_within(self, token: int, budget: Budget | None) -> bool:
        if self._accept_text(token):
            self.tokens.append(token)
            return budget is None or self._keep_last(budget)
        if is_end := token in self.ids.eos and self.matcher.accepting:
            self.tokens.append(token)
        return is_end

    def accept_steps(self, steps: list[int]) -> bool:
        """Take all of these ids of `Vocabulary.table`, whatever the budget, or none."""
        accepted = self.matcher.accept_tokens(steps)
        if accepted:
            self.tokens += steps
            self._length += len(steps)
        return accepted

    def note_step(self, step: int) -> None:
        """Follow an id that `matcher` has taken."""
        self.tokens.append(step)
        self._length += 1

    def append(self, token: int) -> None:
        """Follow any token. EOS ends the text, and so does a token that the grammar forbids.

        Dead beams and rejected drafts hold those.
        """
        self._accept_text(token)
        self.tokens.append(token)

    def rollback(self, count: int) -> None:
        """Undo the last `count` tokens."""
        kept = len(self.tokens) - count
        del self.tokens[kept:], self._histories[kept + 1 :]
        if kept < self._length:
            self.matcher.rollback(
                self._length - kept if kept else self._length - 1 + self._first_steps
            )
            self._length = kept
        if kept < self._guessed:
            self._guessed = 0

    def fork(self) -> GrammarState:
        other = copy.copy(self)
        other.matcher, other.tokens = self.matcher.fork(), self.tokens.copy()
        other._histories = self._histories.copy()
        return other

    def fill_bitmask(self, bitmask: TokenBitmask, number: int = 0) -> None:
        """The tokens that the grammar allows, whatever the budget. `number` is for messages."""
        fill_bitmasks([self], bitmask[None], numbers=[number])

    def restrict(self, bitmask: TokenBitmask, ranking: Ranking) -> bool:
        """Clear the tokens that the budget bans. Return whether there were any."""
        if self._budget is None or not self.is_near_budget:
            return False
        return self._budget.restrict(self, bitmask, ranking)

    def was_shaped(self, tokens: Sequence[int]) -> bool:
        """Whether the budget banned the model's pick along `tokens`, here or in a fork."""
        return self._budget is not None and self._budget.shaped(tokens)

    def likely_text(self) -> Guess | None:
        """Text to draft: what the grammar forces next, or else suggests."""
        if (table := self.grammar.guesses) is None:
            return None
        self._guess_node = table.after(
            self._guess_node if self._guessed else None, self.tokens[self._guessed :]
        )
        self._guessed = len(self.tokens)
        return self._guess_node.guess

    def token_bytes(self, token: int) -> bytes | None:
        """What the token would add to the text; None for EOS, a special tag or an unknown id."""
        is_text, vocabulary = self.ids.is_text, self.ids.vocabulary
        if token >= len(is_text) or not is_text[token] or not vocabulary.tokens[token]:
            return None
        return vocabulary.spelling(token, first=not self.tokens)

    def is_forced(self, token: int, bitmask: TokenBitmask) -> bool:
        """Whether `bitmask` allows no other text. There are mostly several ways to split it."""
        allowed, data = unpack(bitmask).tolist(), self.token_bytes(token)
        if data is None or len(allowed) == 1:
            return len(allowed) == 1
        others = map(self.token_bytes, allowed)
        if not all(
            one is not None and (data.startswith(one) or one.startswith(data)) for one in others
        ):
            return False
        # A shorter token may still lead elsewhere, so each byte must be the only way on.
        matcher, every_byte = self.matcher.fork(), self.ids.vocabulary.byte_ids(bytes(range(256)))
        for byte in self.ids.vocabulary.byte_ids(data):
            alternatives = (other for other in every_byte if other != byte)
            if matcher.accepting or any(map(matcher.accept_token, alternatives)):
                return False
            if not matcher.accept_token(byte):
                return False
        return True

    def _active_budget(self) -> Budget | None:
        if self._budget is None or len(self.tokens) <= self._idle_until:
            return None
        return self._budget.current(self)

    def _keep_last(self, budget: Budget) -> bool:
        if not (fits := budget.admits(self)):
            self.rollback(1)
        return fits

    def _accept_text(self, token: int) -> bool:
        is_text, length = self.ids.is_text, self._length
        if length < len(self.tokens) or not (0 <= token < len(is_text) and is_text[token]):
            return False
        if length:
            accepted = self.matcher.accept_token(token)
        else:
            data = self.ids.as_first.get(token)
            steps = [token] if data is None else self.ids.vocabulary.byte_ids(data)
            self._first_steps = len(steps)
            accepted = self.matcher.accept_tokens(steps)
        self._length = length + accepted
        return accepted


class Budget(ABC):
    """Serves the rows of one call that share their grammar. Records are keyed by `histories`."""

    def __init__(self, limit: float):
        self._limit = limit
        self._shaped: set[int] = set()
        self.idle_until: float = -1  # it bans nothing in rows of up to this many tokens

    def current(self, state: GrammarState) -> Budget:
        """The budget that judges the state's next token."""
        return self

    def is_near(self, state: GrammarState) -> bool:
        """Whether `restrict` may have something to do."""
        return self._room(state) >= -1 and not state.is_finished and not self.is_far(state)

    def restrict(self, state: GrammarState, row: TokenBitmask, ranking: Ranking) -> bool:
        before = row.tobytes()
        self.narrow(state, row, ranking)
        histories = state.histories
        self._shaped.discard(histories[-1])
        if row.tobytes() == before:
            return False
        whole = np.frombuffer(before, np.int32)
        if not np.count_nonzero(row):  # tokens were forced past the budget, or no ending is known
            row[:] = whole
            return False
        # A ranking copies scores from the device, and once is enough for a row.
        if self._shaped.isdisjoint(histories) and not has(row, ranking(whole, 1)[0]):
            self._shaped.add(histories[-1])
        return True

    def shaped(self, tokens: Sequence[int]) -> bool:
        """Whether the model's pick was banned anywhere along `tokens`."""
        histories = itertools.accumulate(tokens[:-1], lambda *pair: hash(pair), initial=0)
        return bool(self._shaped and tokens) and not self._shaped.isdisjoint(histories)

    def _room(self, state: GrammarState) -> float:
        """The tokens left for an ending, once the next token and EOS are set aside."""
        return self._limit - len(state.tokens) - 2

    def admits(self, state: GrammarState) -> bool:
        """Whether the output is known to end in time, after the token just taken."""
        return False

    def is_far(self, state: GrammarState) -> bool:
        """Whether a bound alone shows that every token fits."""
        return False

    @abstractmethod
    def narrow(self, state: GrammarState, row: TokenBitmask, ranking: Ranking) -> None:
        """Clear the tokens after which the output is not known to end in time."""

    @abstractmethod
    def least(self) -> float:
        """A budget that is enough, EOS included; infinite if no output was found."""

    @abstractmethod
    def ending_tokens(self, state: GrammarState) -> float:
        """Tokens that are enough to finish from here; infinite if no ending was found."""


def fill_bitmasks(
    states: Sequence[GrammarState | None],
    bitmasks: NDArray[np.int32],
    ranking: RowRanking | None = None,
    numbers: Sequence[int] | None = None,
    is_wanted: Callable[[int], bool] | None = None,
) -> None:
    """Write each row's allowed ids; None allows all. Without `ranking`, budgets are left out.

    Raises `DeadEnd` for a row with no token, and names it by `numbers`. `is_wanted` is asked just
    before each row's work, and a row that it turns down is left undefined.
    """
    groups: dict[TokenClasses, dict[int, GrammarState]] = {}
    for index, state in enumerate(states):
        if state is None:
            bitmasks[index] = -1
        else:
            groups.setdefault(state.ids, {})[index] = state
    for ids, group in groups.items():
        _fill_group(group, bitmasks, ids, is_wanted)
    allowed = np.bitwise_or.reduce(bitmasks, axis=1).tolist()
    if 0 in allowed:
        index = allowed.index(0)
        raise _dead_end(states[index], index if numbers is None else numbers[index])
    for index, state in enumerate(states):
        if ranking and state:
            state.restrict(bitmasks[index], partial(ranking, index))


def _fill_group(
    states: dict[int, GrammarState],
    bitmasks: NDArray[np.int32],
    ids: TokenClasses,
    is_wanted: Callable[[int], bool] | None,
) -> None:
    # NumPy's overhead per call is as large as the backend's work, so rows share the calls.
    backend_rows = bitmasks[:, : ids.vocabulary.words]
    accepting, finished = [], []
    running = (one.matcher for one in states.values() if one.tokens and not one.is_finished)
    precompute_masks(running, len(states), ids.vocabulary)
    for index, state in states.items():
        if state.is_finished or (is_wanted and not is_wanted(index)):
            finished.append(index)
            continue
        if state.tokens:
            state.matcher.fill_bitmask(backend_rows[index])
        else:
            bitmasks[index] = state.grammar.first_mask
        if state.matcher.accepting:
            accepting.append(index)
    own = slice(None) if len(states) == len(bitmasks) else list(states)
    bitmasks[own, ids.text_words :] &= ids.text_bits[ids.text_words :]
    for index in accepting:
        bitmasks[index] |= ids.eos_bits
    if finished:  # a row with nothing allowed would turn into NaN
        bitmasks[finished] = ids.halting_bits


def _dead_end(state: GrammarState | None, number: int) -> DeadEnd:
    assert state is not None
    text = state.ids.vocabulary.decode(state.tokens).decode(errors="replace")
    return DeadEnd(
        f"Row {number}: none of the model's {state.ids.width} tokens can continue "
        f"{text[-80:]!r}. The tokenizer cannot spell what the constraint needs next, or "
        "nothing can follow."
    )
