"""The tensors that hold keys, values and recurrent states, and what a pass needs of them."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from constrained_gen.kernels.placement import to_device

BLOCK_SIZE = 16  # tokens
SCRATCH = 0  # the block and the state slot that padding writes to
ZERO_STATE = 1  # the state slot that stays zero

Copies = list[tuple[int, int]]  # from, to


class Window(NamedTuple):
    """How far back a token sees: all the way, `size` tokens, or to the start of its chunk."""

    size: int = 0
    chunked: bool = False

    def first(self, position: Any) -> Any:
        """The first position that is seen from `position`, a number or a tensor."""
        if not self.size:
            return position * 0
        if self.chunked:
            return position - position % self.size
        return (position - self.size + 1) * (position >= self.size)


class AttentionSpec(NamedTuple):
    """One call of attention in a forward pass."""

    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    dtype: torch.dtype
    window: Window
    source: int  # the call whose keys and values it reads: itself, unless layers share theirs


class StateSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class CacheLayout:
    """Layers with the same window form a group, in which they share block numbers."""

    attention: tuple[AttentionSpec, ...]
    states: tuple[StateSpec, ...]

    @cached_property
    def windows(self) -> list[Window]:
        """Each group's window. Recurrent models always get an unlimited one, for prefix caching."""
        found = {spec.window for spec in self.attention}
        return sorted(found | {Window()} if self.states else found)

    @cached_property
    def groups(self) -> list[int]:
        """The group of each attention call."""
        return [self.windows.index(spec.window) for spec in self.attention]

    @cached_property
    def block_bytes(self) -> list[int]:
        """The size of one block of each group."""
        sizes = [0] * len(self.windows)
        for index, spec in enumerate(self.attention):
            if spec.source == index:
                token = spec.kv_heads * (spec.key_dim + spec.value_dim) * spec.dtype.itemsize
                sizes[self.groups[index]] += BLOCK_SIZE * token
        return sizes

    @cached_property
    def state_bytes(self) -> int:
        return sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self.states)


class CacheSize(NamedTuple):
    blocks: tuple[int, ...]  # by group, `SCRATCH` included
    state_slots: int

    def bytes(self, layout: CacheLayout) -> int:
        pairs = zip(self.blocks, layout.block_bytes, strict=True)
        return sum(count * size for count, size in pairs) + self.state_slots * layout.state_bytes


class KVCache:
    """Keys and values are (slots, heads, features). A slot is read only after it was written."""

    def __init__(self, layout: CacheLayout, size: CacheSize, device: torch.device):
        self.layout, self.size, self.device = layout, size, device
        self.keys: dict[int, Tensor] = {}  # by source
        self.values: dict[int, Tensor] = {}
        for index, spec in enumerate(layout.attention):
            if spec.source == index:
                shape = size.blocks[layout.groups[index]] * BLOCK_SIZE, spec.kv_heads
                empty = partial(torch.empty, dtype=spec.dtype, device=device)
                self.keys[index] = empty((*shape, spec.key_dim))
                self.values[index] = empty((*shape, spec.value_dim))
        self.states = [
            torch.empty((size.state_slots, *state.shape), dtype=state.dtype, device=device)
            for state in layout.states
        ]
        for tensor in self.states:
            tensor[: ZERO_STATE + 1] = 0
        self._record_addresses()

    def grow(self, blocks: tuple[int, ...]) -> None:
        """Keeps the contents. One tensor at a time is held twice."""
        try:
            for part in (self.keys, self.values):
                for index in part:
                    old, slots = part[index], blocks[self.layout.groups[index]] * BLOCK_SIZE
                    if slots > len(old):
                        part[index] = old.new_empty((slots, *old.shape[1:]))
                        part[index][: len(old)] = old
            self.size = self.size._replace(blocks=blocks)
        finally:  # memory may run out on the way
            self._record_addresses()

    def _record_addresses(self) -> None:
        sources = [spec.source for spec in self.layout.attention]
        tensors = [part[index] for index in sources for part in (self.keys, self.values)]
        self.addresses = [one.data_ptr() for one in (*tensors, *self.states)]

    def copy_blocks(self, group: int, copies: Copies) -> None:
        own = (index for index in self.keys if self.layout.groups[index] == group)
        tensors = [part[index] for index in own for part in (self.keys, self.values)]
        self._copy([one.view(len(one) // BLOCK_SIZE, -1) for one in tensors], copies)

    def copy_states(self, copies: Copies) -> None:
        self._copy(self.states, copies)

    def _copy(self, tensors: list[Tensor], copies: Copies) -> None:
        sources, targets = to_device(list(zip(*copies, strict=True)), self.device)
        for tensor in tensors:
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))


@dataclass(slots=True)
class Segment:
    """One sequence's tokens in a pass. Segments lie end to end."""

    start: int  # the position of the first
    length: int
    tables: Sequence[array[int]]  # by group: the block for each `BLOCK_SIZE` positions
    state_slot: int = SCRATCH
    shift: int = 0  # position id minus position, as after an image or under LongRoPE
    spans: Sequence[tuple[int, int]] = ()  # positions, such as an image's, that all see each other


def position_ids(segments: list[Segment]) -> NDArray[np.int64]:
    return np.concatenate([np.arange(one.length) + one.start + one.shift for one in segments])


def last_seen(segments: list[Segment]) -> NDArray[np.int64]:
    """For each token, the last position that it attends to: its own, or the end of its span."""
    parts = [np.arange(one.length) + one.start for one in segments]
    for segment, part in zip(segments, parts, strict=True):
        for low, high in segment.spans:
            part[(part >= low) & (part < high)] = high - 1
    return np.concatenate(parts)


class PagedAttention(Protocol):
    """The cache as one pass sees it."""

    def attend(
        self,
        index: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        softcap: float | None,
        sinks: Tensor | None,
        slopes: Tensor | None = None,
        angles: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """Stores the keys and values of attention call `index`, and attends.

        Queries, keys and values have the shape (tokens, heads, features).
        `sinks` and ALiBi's `slopes` have one number per head.
        `angles` are RoPE's cosines and sines, if queries and keys are yet to be rotated.
        """

    def read_state(self, index: int, slots: Tensor) -> Tensor: ...

    def write_state(self, index: int, slots: Tensor, state: Tensor) -> None: ...
