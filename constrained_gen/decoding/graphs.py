"""Forward passes as CUDA graphs, kept between calls by batch and length bucket."""

from __future__ import annotations

import threading
import warnings
import weakref
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from constrained_gen.decoding.passes import EagerPasses, free_tokens, padded, span_of
from constrained_gen.decoding.recording import Recorder
from constrained_gen.decoding.store import Layers, Store, bucket
from constrained_gen.decoding.twin import Twin
from constrained_gen.kernels import patch

_WIDTHS = (1, 2, 4, 8, 16)
_MOST_TOKENS = 512  # in a pass with drafts; each one's logits stay in memory
_SHORTEST = 256
_KEPT, _KEPT_SHARE = 8, 0.125  # buckets per model, and their share of the device's memory


class Bucket:
    """A cache of one size, and the graphs that work on it."""

    def __init__(self, twin: Twin, store: Store):
        self.store, self._twin = store, twin
        self.bytes = store.bytes
        self._device = store.pairs[0][0].device
        self._recorder = Recorder(self._device)
        self._graphs: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def run(self, inputs: list[list[int]]) -> Tensor:
        table = torch.tensor(inputs, device="cpu")
        if table.shape[1] not in self._graphs:
            home = table.to(self._device, copy=True)
            replay = self._recorder.record(
                partial(self._twin, self.store, home, self.store.capacity)
            )
            self._graphs[table.shape[1]] = home, replay
            self.bytes += replay().nbytes
        home, replay = self._graphs[table.shape[1]]
        home.copy_(table)
        return replay()


class Shelf:
    """One model's idle buckets, the last used last. A call takes its bucket off the shelf."""

    def __init__(self, model: Any, signature: list[int]):
        self.twin, self.signature, self.broken = Twin(model), signature, False
        patch(self.twin.model)
        self._idle: list[Bucket] = []
        self._lock = threading.Lock()
        # Moving the model frees its weights' memory, and that should free ours.
        weights = next(model.parameters()).untyped_storage()
        self._watch = weakref.ref(weights, partial(_clear, weakref.ref(self)))

    def take(self, contents: Layers, rows: int, span: int) -> Bucket:
        size = bucket(rows), bucket(span, _SHORTEST)
        with self._lock:
            found = next((b for b in self._idle if (b.store.rows, b.store.capacity) == size), None)
            self._idle = [one for one in self._idle if one is not found]
        found = found or Bucket(self.twin, Store.like(contents, *size))
        found.store.load(contents)
        return found

    def put(self, one: Bucket) -> None:
        room = _KEPT_SHARE * _memory(one.store.pairs[0][0].device)
        with self._lock:
            idle = [*self._idle, one][-_KEPT:] if one.bytes <= room else self._idle
            while sum(each.bytes for each in idle) > room:
                del idle[0]
            self._idle = idle

    def clear(self) -> None:
        self._idle = []


_shelves: weakref.WeakKeyDictionary[Any, Shelf] = weakref.WeakKeyDictionary()


def shelf_of(model: Any) -> Shelf:
    """Graphs hold addresses, so weights that moved or were replaced get a new shelf."""
    tensors = chain(model.parameters(), model.buffers())
    signature = [*map(id, model.modules()), *(tensor.data_ptr() for tensor in tensors)]
    shelf = _shelves.get(model)
    if shelf is None or shelf.signature != signature:
        shelf = _shelves[model] = Shelf(model, signature)
    return shelf


class GraphPasses:
    """Where a graph cannot be had, the call goes on without one."""

    def __init__(self, shelf: Shelf, prompt: Layers):
        self._shelf, self._prompt = shelf, prompt
        self._rows, self._free = len(prompt[0][0]), free_tokens(prompt)
        self._bucket: Bucket | None = None
        self._eager = EagerPasses(shelf.twin, prompt) if shelf.broken else None

    def costs(self, rows: int) -> dict[int, float]:
        size = bucket(self._rows)
        widths = (width for width in _WIDTHS if width == 1 or size * width <= _MOST_TOKENS)
        return {width: 1 + size * width / self._free for width in widths}

    def run(self, rows: list[int], inputs: list[list[int]]) -> tuple[Tensor, list[int]]:
        if self._eager is None:
            try:
                return self._replay(rows, inputs), rows
            except torch.cuda.OutOfMemoryError:
                pass
            except RuntimeError as error:
                self._shelf.broken = True
                warnings.warn(
                    f"This model decodes without CUDA graphs, and so more slowly: {error}",
                    stacklevel=2,
                )
            contents, self._bucket = self._contents(), None
            self._shelf.clear()
            self._eager = EagerPasses(self._shelf.twin, contents)
        return self._eager.run(rows, inputs)

    def close(self) -> None:
        if self._bucket:
            self._shelf.put(self._bucket)
        if self._eager:
            self._eager.close()
        self._bucket, self._prompt = None, []

    def _replay(self, rows: list[int], inputs: list[list[int]]) -> Tensor:
        span, old = span_of(inputs), self._bucket
        if old is None or span > old.store.capacity:
            self._bucket = self._shelf.take(self._contents(), self._rows, span)
            self._prompt.clear()
            if old:
                self._shelf.put(old)
        assert self._bucket is not None
        return self._bucket.run(padded(inputs, rows, self._bucket.store.rows))

    def _contents(self) -> Layers:
        return list(self._bucket.store.pairs) if self._bucket else self._prompt


def _clear(shelf: weakref.ref[Shelf], _: object) -> None:
    if alive := shelf():
        alive.clear()


def _memory(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)
