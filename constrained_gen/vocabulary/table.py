"""The id-to-bytes table of one tokenizer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from constrained_gen.concurrency import cached_property
from constrained_gen.vocabulary.reading import read_openings, read_tokens
from constrained_gen.vocabulary.tokenizer import added_tokens, special_ids, text_tokenizer

P = ParamSpec("P")
T = TypeVar("T")

# Both are weak: a vocabulary lives as long as its tokenizer or a constraint that uses it.
_built: WeakKeyDictionary[Any, tuple[object, Vocabulary]] = WeakKeyDictionary()
_restored: WeakSet[Vocabulary] = WeakSet()
_building = threading.Lock()


class Vocabulary:
    """What each id adds to the text. Special and unused ids add nothing.

    Backends see `table`: these tokens, then 256 private ones, a byte each. Those let any text be
    fed to a matcher, whatever the tokenizer can spell. They never reach a model.
    """

    def __init__(
        self,
        tokens: Sequence[bytes],
        openings: dict[int, bytes] | None = None,
        base_size: int | None = None,
    ):
        self.tokens = list(tokens)
        self.openings = openings or {}  # ids that decode differently as the first token
        self.base_size = len(tokens) if base_size is None else base_size  # without added tokens
        self._caches: dict[Any, Callable[..., Any]] = {}

    @staticmethod
    def of(tokenizer: Any) -> Vocabulary:
        """Built once per tokenizer, and again after tokens are added to it."""
        tokenizer = text_tokenizer(tokenizer)
        added = added_tokens(tokenizer)
        version = (frozenset(added), special_ids(tokenizer, added))
        with _building:
            if tokenizer not in _built or _built[tokenizer][0] != version:
                tokens = read_tokens(tokenizer)
                openings = read_openings(tokenizer, tokens)
                _built[tokenizer] = version, Vocabulary(tokens, openings, tokenizer.vocab_size)
            return _built[tokenizer][1]

    def __len__(self) -> int:
        return len(self.tokens)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_vocabulary, (self.tokens, self.openings, self.base_size)

    @cached_property
    def table(self) -> list[bytes]:
        return self.tokens + [bytes([byte]) for byte in range(256)]

    @cached_property
    def words(self) -> int:
        """The 32-bit words in a backend's mask: `table`, and a spare id for its own use."""
        return len(self.table) // 32 + 1

    def byte_ids(self, data: bytes) -> list[int]:
        """`data` as private one-byte tokens."""
        first = len(self.tokens)
        return [first + byte for byte in data]

    def spelling(self, token: int, first: bool) -> bytes:
        data = self.table[token]
        return self.openings.get(token, data) if first else data

    def decode(self, ids: Iterable[int]) -> bytes:
        """The bytes of a whole text."""
        ids = list(ids)
        first = self.spelling(ids[0], first=True) if ids else b""
        return first + b"".join(map(self.table.__getitem__, ids[1:]))


def per_vocabulary(
    maxsize: int,
) -> Callable[[Callable[Concatenate[Vocabulary, P], T]], Callable[Concatenate[Vocabulary, P], T]]:
    """An `lru_cache` that belongs to the function's first argument, and is freed with it."""

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        @wraps(function, updated=())
        def cached(vocabulary: Vocabulary, *args: Any, **kwargs: Any) -> T:
            caches = vocabulary._caches
            cache: Callable[..., T] = caches.get(function) or caches.setdefault(
                function, lru_cache(maxsize)(partial(function, vocabulary))
            )
            return cache(*args, **kwargs)

        return cached

    return decorate


def restore_vocabulary(
    tokens: list[bytes], openings: dict[int, bytes], base_size: int
) -> Vocabulary:
    """Unpickled constraints share one vocabulary, and so the tables that backends build for it."""
    with _building:
        for known in _restored:
            if (known.base_size, known.tokens, known.openings) == (base_size, tokens, openings):
                return known
        _restored.add(vocabulary := Vocabulary(tokens, openings, base_size))
        return vocabulary
