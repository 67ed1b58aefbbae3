"""The forward passes of one call, each launched from Python."""

from __future__ import annotations

from typing import Protocol

import torch
from torch import Tensor

from constrained_gen.decoding.drafts import LONGEST
from constrained_gen.decoding.store import Layers, Store, bucket
from constrained_gen.decoding.twin import Twin

# A pass over this many tokens takes twice as long as reading the weights does.
_FREE_TOKENS = {"cpu": 24, "cuda": 256}
_FREE_WHEN_EMULATED = 2  # half precision, on a CPU that has no instructions for it
_ONE_TOKEN = 0.7  # a CPU multiplies by one vector much faster than by two
_SLACK = 64
_DROP_AT = 7 / 8  # rows that have ended leave the cache once the others are this share of it


class Passes(Protocol):
    def costs(self, rows: int) -> dict[int, float]:
        """By the tokens per row that a pass may have, its relative time."""

    def run(self, rows: list[int], inputs: list[list[int]]) -> tuple[Tensor, list[int]]:
        """Logits for these rows' inputs, as `Twin` takes them; and where each row is in them."""

    def close(self) -> None: ...


def free_tokens(prompt: Layers) -> int:
    keys = prompt[0][0]
    native = (
        getattr(torch.cpu, "_is_avx512_bf16_supported", bool)() and keys.dtype == torch.bfloat16
    )
    if keys.is_cpu and keys.dtype.itemsize < 4 and not native:
        return _FREE_WHEN_EMULATED
    return _FREE_TOKENS[keys.device.type]


def padded(inputs: list[list[int]], places: list[int], size: int) -> list[list[int]]:
    """Rows that have ended still take part, and write over their own first slots."""
    rows = [[0] * len(inputs[0])] * size
    for place, row in zip(places, inputs, strict=True):
        rows[place] = row
    return rows


def span_of(inputs: list[list[int]]) -> int:
    return max(row[1] for row in inputs) + len(inputs[0]) - 2


class EagerPasses:
    def __init__(self, twin: Twin, prompt: Layers):
        self._twin, self._device = twin, prompt[0][0].device
        self._free = free_tokens(prompt)
        self._store = Store.moved(prompt, prompt[0][0].shape[2] + _SLACK)
        self._places = {row: row for row in range(self._store.rows)}

    def costs(self, rows: int) -> dict[int, float]:
        costs = {width: 1 + rows * width / self._free for width in range(1, LONGEST + 2)}
        if rows == 1 and self._device.type == "cpu" and self._free > _FREE_WHEN_EMULATED:
            costs[1] *= _ONE_TOKEN
        return costs

    @torch.inference_mode()
    def run(self, rows: list[int], inputs: list[list[int]]) -> tuple[Tensor, list[int]]:
        store, span = self._store, span_of(inputs)
        places = [self._places[row] for row in rows]
        if span > store.capacity:
            store = self._store = Store.moved(store.pairs, bucket(span + _SLACK))
        if len(rows) <= _DROP_AT * store.rows:
            store = self._store = Store.moved(store.pairs, store.capacity, places)
            self._places = {row: place for place, row in enumerate(rows)}
            places = list(range(len(rows)))
        table = torch.tensor(padded(inputs, places, store.rows), device=self._device)
        return self._twin(store, table, span), places

    def close(self) -> None:
        self._store.pairs.clear()
