"""The forward passes of one call, each launched from Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from constrained_gen.models.adapter import ModelAdapter, prefill
from constrained_gen.models.kv_cache import Layers, Store, bucket

# A pass over this many tokens takes twice as long as reading the weights does.
_FREE_TOKENS = {"cpu": 24, "cuda": 256}
_FREE_WHEN_EMULATED = 2  # half precision, on a CPU that has no instructions for it
_ONE_TOKEN = 0.7  # a CPU multiplies by one vector much faster than by two
_SLACK = 64
_DROP_AT = 7 / 8  # rows that have ended leave the cache once the others are this share of it

Logits = tuple[Tensor, list[int]]
"""Tokens by width, and for each row where its own begin."""


class Feed(NamedTuple):
    """One row's part in a pass. Slots count from the start of the padded prompt."""

    row: int
    first: int  # the slot at which its text begins
    slot: int  # that of the first of `tokens`
    tokens: Sequence[int]

    @property
    def end(self) -> int:
        return self.slot + len(self.tokens)


class Passes(Protocol):
    def begin(self, input_ids: Tensor, mask: Tensor, prompts: list[Feed]) -> Logits:
        """For each row's first token. `prompts` says what the two tensors do."""

    def cost(self, rows: int, width: int, tokens: int) -> float:
        """The relative time of a pass with so many tokens, of which no row has over `width`."""

    def run(self, feeds: list[Feed]) -> Logits: ...

    def close(self) -> None: ...


def free_tokens(weight: Tensor) -> int:
    native = (
        getattr(torch.cpu, "_is_avx512_bf16_supported", bool)() and weight.dtype == torch.bfloat16
    )
    if weight.is_cpu and weight.dtype.itemsize < 4 and not native:
        return _FREE_WHEN_EMULATED
    return _FREE_TOKENS[weight.device.type]


class EagerPasses:
    """Rows are filled up to the widest."""

    def __init__(self, model: Any, twin: ModelAdapter):
        self._model, self._twin = model, twin
        weight = next(model.parameters())
        self._device, self._free = weight.device, free_tokens(weight)
        self._store: Store | None = None
        self._places: dict[int, int] = {}

    def begin(self, input_ids: Tensor, mask: Tensor, prompts: list[Feed]) -> Logits:
        logits, contents = prefill(self._model, input_ids, mask)
        self.resume(contents)
        return logits, list(range(len(prompts)))

    def resume(self, contents: Layers) -> None:
        self._store = Store.moved(contents, contents[0][0].shape[2] + _SLACK)
        self._places = {row: row for row in range(self._store.rows)}

    def cost(self, rows: int, width: int, tokens: int) -> float:
        alone = tokens == 1 and self._device.type == "cpu" and self._free > _FREE_WHEN_EMULATED
        return (1 + rows * width / self._free) * (_ONE_TOKEN if alone else 1)

    @torch.inference_mode()
    def run(self, feeds: list[Feed]) -> Logits:
        store, width = self._store, max(len(feed.tokens) for feed in feeds)
        assert store is not None
        span = max(feed.slot for feed in feeds) + width
        places = [self._places[feed.row] for feed in feeds]
        if span > store.capacity:
            store = self._store = Store.moved(store.pairs, bucket(span + _SLACK))
        if len(feeds) <= _DROP_AT * store.rows:
            store = self._store = Store.moved(store.pairs, store.capacity, places)
            self._places = {feed.row: place for place, feed in enumerate(feeds)}
            places = list(range(len(feeds)))
        # Rows that have ended still take part, and write over their own first slots.
        table = np.zeros((3, store.rows, width), np.int64)
        for place, feed in zip(places, feeds, strict=True):
            table[0, place, : len(feed.tokens)] = feed.tokens
            table[1, place], table[2, place] = feed.first, feed.slot
        table[2] += np.arange(width)
        logits = self._twin(store, torch.from_numpy(table).to(self._device), span)
        return logits, [place * width for place in places]

    def close(self) -> None:
        self._store = None
