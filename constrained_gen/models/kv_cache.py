"""A static cache in which each row has its own length, so that rows advance at their own pace."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache

Layers = list[tuple[Tensor, Tensor]]  # keys and values: rows, heads, slots, features


def bucket(size: int, least: int = 1) -> int:
    """The next size of 1, 2, 3, 4, 6, 8, 12 and so on."""
    size = max(size, least)
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= size else power


class Store(Cache):
    """Slots past a row's end hold rejected drafts until they are overwritten. Masks hide them."""

    def __init__(self, pairs: Layers):
        super().__init__(layers=[])
        self.pairs = pairs
        self.rows, _, self.capacity, _ = pairs[0][0].shape
        self._slots, self._span = torch.empty(0), 0

    @staticmethod
    def empty(model: Any, capacity: int) -> Store:
        """One row. Zeros, since a mask does not hide NaN."""

        def part(attention: Any) -> Tensor:
            weight, features = attention.k_proj.weight, attention.head_dim
            zeros: Tensor = weight.new_zeros(1, len(weight) // features, capacity, features)
            return zeros

        return Store([(part(one.self_attn), part(one.self_attn)) for one in model.model.layers])

    @staticmethod
    def moved(pairs: Layers, capacity: int, rows: list[int] | None = None) -> Store:
        """A new home for these rows. `pairs` is emptied as it goes, so little is held twice."""
        found = []
        while pairs:
            old = [part if rows is None else part[rows] for part in pairs.pop(0)]
            room = (0, 0, 0, capacity - old[0].shape[2])
            keys, values = (torch.nn.functional.pad(part, room).contiguous() for part in old)
            found.append((keys, values))
        return Store(found)

    @property
    def bytes(self) -> int:
        return sum(part.nbytes for pair in self.pairs for part in pair)

    def split(self, rows: int, capacity: int) -> Layers:
        """Views of one long row as several, which lie end to end in it."""

        def view(part: Tensor) -> Tensor:
            return torch.unflatten(part[0, :, : rows * capacity], 1, (rows, -1)).transpose(0, 1)

        return [(view(keys), view(values)) for keys, values in self.pairs]

    def aim(self, slots: Tensor, span: int) -> None:
        """The next pass writes to these slots of each row, and reads the first `span`."""
        self._slots, self._span = slots[:, None, :, None], span

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.pairs[layer_idx]
        keys.scatter_(2, self._slots.expand_as(key_states), key_states)
        values.scatter_(2, self._slots.expand_as(value_states), value_states)
        return keys[:, :, : self._span], values[:, :, : self._span]

    def get_seq_length(self, *args: Any, **kwargs: Any) -> int:
        """Models ask, but take positions and masks from their inputs."""
        return 0
