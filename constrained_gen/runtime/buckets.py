"""Caches of fixed sizes with their CUDA graphs, kept between calls.

A bucket's rows lie end to end in one long row, and so do the tokens of a pass. Each row can then
bring any number of tokens, and one that has ended costs nothing.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from constrained_gen.kernels import patch
from constrained_gen.kernels.attention.ranges import kernel_works
from constrained_gen.kernels.fused.launchers import Launcher
from constrained_gen.models.adapter import ModelAdapter
from constrained_gen.models.kv_cache import Layers, Store, bucket
from constrained_gen.runtime.passes import Feed, Logits
from constrained_gen.runtime.recording import Recorder

_FEWEST_TOKENS = 16  # fewer take no less time
_SHORTEST, _ROOMY = 256, 1024  # slots per row: the least, and the least for up to four rows
_SPARE = 16  # slots after the last row; the first takes the tokens that fill up a pass
_MOST_WITHOUT_KERNEL = 16384  # slots in all, since torch's attention reads them all for each token
_KEPT, _KEPT_SHARE = 8, 0.125  # buckets per model, and their share of the device's memory


def pass_size(tokens: int) -> int:
    """Sizes are few, since each takes a graph, and lie closer where tokens cost more."""
    return max(1 << (tokens - 1).bit_length(), _FEWEST_TOKENS) if tokens <= 128 else bucket(tokens)


class Bucket:
    def __init__(self, twin: ModelAdapter, rows: int, capacity: int, by_kernel: bool):
        self.rows, self.capacity = rows, capacity
        self._store = store = Store.empty(twin.model, rows * capacity + _SPARE)
        self._pass = partial(twin, store, span=store.capacity, longest=capacity * by_kernel)
        self.contents, self.bytes = store.split(rows, capacity), store.bytes
        self.device = store.pairs[0][0].device
        self._recorder = Recorder(self.device)
        self._graphs: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def load(self, contents: Layers) -> None:
        for ours, theirs in zip(self.contents, contents, strict=True):
            for home, part in zip(ours, theirs, strict=True):
                home[: len(part), :, : part.shape[2]] = part

    def run(self, feeds: list[Feed]) -> Logits:
        tokens: list[int] = []
        firsts: list[int] = []
        slots: list[int] = []
        places = []
        for row, first, slot, given in feeds:
            places.append(len(tokens))
            base = row * self.capacity
            tokens += given
            firsts += [base + first] * len(given)
            slots += range(base + slot, base + slot + len(given))
        size = pass_size(count := len(tokens))
        spare = [self.rows * self.capacity] * (size - count)
        columns = [tokens + [0] * len(spare), firsts + spare, slots + spare]
        pinned = self.device.type == "cuda"
        table = torch.tensor(columns, device="cpu", pin_memory=pinned)[:, None]
        if size not in self._graphs:
            home = table.to(self.device, copy=True)
            replay = self._recorder.record(partial(self._pass, home))
            self._graphs[size] = home, replay
            self.bytes += replay().nbytes
        home, replay = self._graphs[size]
        home.copy_(table, non_blocking=True)
        return replay()[:count], places


class Shelf:
    """One model's idle buckets, the last used last. A call takes its bucket off the shelf."""

    def __init__(self, model: Any, signature: list[int]):
        self.twin, self.signature, self.broken = ModelAdapter(model), signature, False
        keys = Store.empty(model, 1).pairs[0][0]
        Launcher.for_this_machine()  # or both threads would build Triton's driver
        with ThreadPoolExecutor(1) as pool:  # on a new machine, compiling takes seconds
            works = pool.submit(kernel_works, keys, self.twin.groups)
            patch(self.twin.model)
        self._by_kernel = works.result()
        self._idle: list[Bucket] = []
        self._lock = threading.Lock()
        # Moving the model frees its weights' memory, and that should free ours.
        weights = next(model.parameters()).untyped_storage()
        self._watch = weakref.ref(weights, partial(_clear, weakref.ref(self)))

    def take(self, rows: int, span: int) -> Bucket | None:
        """None if a pass would be faster without one."""
        rows = bucket(rows)
        # Growing takes new graphs, so a small batch starts with room to spare.
        size = rows, bucket(span, max(_SHORTEST, min(_ROOMY, 4 * _ROOMY // rows)))
        if not self._by_kernel and size[0] * size[1] > _MOST_WITHOUT_KERNEL:
            return None
        with self._lock:
            found = next((one for one in self._idle if (one.rows, one.capacity) == size), None)
            self._idle = [one for one in self._idle if one is not found]
        if found and not self._by_kernel:  # a mask would not hide a NaN from an earlier call
            for part in chain(*found.contents):
                part.zero_()
        return found or Bucket(self.twin, *size, self._by_kernel)

    def put(self, one: Bucket) -> None:
        room = _KEPT_SHARE * _memory(one.device)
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
    modules = list(model.modules())
    held = (chain(one._parameters.values(), one._buffers.values()) for one in modules)
    tensors = (tensor for each in held for tensor in each if tensor is not None)
    signature = [*map(id, modules), *(tensor.data_ptr() for tensor in tensors)]
    shelf = _shelves.get(model)
    if shelf is None or shelf.signature != signature:
        shelf = _shelves[model] = Shelf(model, signature)
    return shelf


def _clear(shelf: weakref.ref[Shelf], _: object) -> None:
    if alive := shelf():
        alive.clear()


def _memory(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)
