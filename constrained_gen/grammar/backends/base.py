"""What every backend offers. Backends know nothing of torch, EOS or padding."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.json.language import Language

TokenBitmask = NDArray[np.int32]


class Matcher(ABC):
    """One position in a grammar. Ids index `Vocabulary.table`; callers keep them in range.

    A failure inside the backend raises `ConstraintError`; it never shows as a refusal or a mask.
    A matcher belongs to one thread at a time.
    """

    @abstractmethod
    def accept_token(self, token: int) -> bool:
        """Take the token, or return False and stay unchanged."""

    @abstractmethod
    def rollback(self, count: int) -> None:
        """Undo the last `count` tokens taken."""

    @abstractmethod
    def fork(self) -> Matcher:
        """An independent copy, which can roll back as far as this one."""

    @abstractmethod
    def fill_bitmask(self, row: TokenBitmask) -> None:
        """Overwrite `Vocabulary.words` words with a bit per id that `accept_token` would take.

        Bits of ids without bytes are undefined.
        """

    @property
    @abstractmethod
    def accepting(self) -> bool:
        """Whether the text so far is complete."""

    @property
    def ending(self) -> bytes | None:
        """A short text that completes this one, if the backend knows of one without a search."""
        return None

    @property
    def native(self) -> Any:
        """The matcher of llguidance that `fill_bitmask` asks, if another thread may run it."""
        return None

    def accept_tokens(self, tokens: Sequence[int]) -> bool:
        """Take all the tokens, or return False and stay unchanged."""
        for taken, token in enumerate(tokens):
            if not self.accept_token(token):
                self.rollback(taken)
                return False
        return True


class Grammar(ABC):
    """A compiled constraint, shared between threads."""

    language: Language | None = None
    """The same texts, where they are known. Budgets and checks get their endings from it."""
    literals: Sequence[bytes] = ()
    """Where they are not: texts that the grammar names, which a search for an ending tries."""

    @abstractmethod
    def matcher(self) -> Matcher:
        """A matcher at the start of the text."""
