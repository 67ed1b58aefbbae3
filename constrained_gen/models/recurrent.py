"""Recurrent layers over packed tokens: gated delta nets, Mamba and short convolutions.

Such a layer mixes neighbouring tokens, so it must see each sequence as a row of its own. It runs
its own code, on a transformers cache that holds the states of just those rows.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from constrained_gen.kernels.attention.cache import PagedAttention, Segment, StateSpec
from constrained_gen.kernels.placement import to_device
from constrained_gen.models.attention import Unsupported
from constrained_gen.models.support import CACHE_KEYWORDS, cache_keyword

_STATES = ("conv_states", "recurrent_states")


class RowGroup(NamedTuple):
    """Sequences that bring the same number of tokens to one call of each layer."""

    slots: Tensor
    tokens: Tensor | None  # rows by tokens: their indices in the pass; None for one each, in order


def row_groups(segments: list[Segment], device: torch.device) -> list[RowGroup]:
    """Padding would enter the states, so unequal segments go through in several pieces.

    Pieces whose lengths are powers of two take few calls, however many lengths there are.
    """
    lengths = [segment.length for segment in segments]
    longer = {length for length in lengths if length > 1}
    common = min(longer, default=0)
    by_length = len(longer) <= 1 + (max(lengths) - common).bit_length()
    pieces: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for segment, offset in zip(segments, accumulate([0, *lengths]), strict=False):
        first = segment.length if by_length or segment.length == 1 else common
        rest = segment.length - first
        later = [1 << bit for bit in reversed(range(rest.bit_length())) if rest >> bit & 1]
        for turn, size in enumerate((first, *later)):
            # The first pieces come first, and then the others, from the longest down.
            pieces[turn > 0 or size == 1, -size].append((segment.state_slot, offset))
            offset += size
    groups = []
    for (_, size), rows in sorted(pieces.items()):
        slots, offsets = to_device(list(zip(*rows, strict=True)), device)
        groups.append(RowGroup(slots, offsets[:, None] + torch.arange(-size, device=device)))
    return groups


class RecurrentLayers:
    """Takes over the recurrent layers of `decoder`. `cache` is one that the model has filled."""

    def __init__(self, decoder: nn.Module, cache: Any):
        self.specs: list[StateSpec] = []
        self.current: tuple[PagedAttention, list[RowGroup]] | None = None
        self._cache = cache
        self._resumes: dict[type, bool] = {}
        # By layer: each state's attribute, its key if that holds a dict, and its index in `specs`.
        self._held: dict[int, list[tuple[str, int | None, int]]] = {}
        for number, layer in enumerate(cache.layers):
            for name, key, state in _states_of(layer):
                self._held.setdefault(number, []).append((name, key, len(self.specs)))
                self.specs.append(StateSpec(tuple(state.shape[1:]), state.dtype))
        mixers: dict[Any, nn.Module] = {
            module.layer_idx: module for module in decoder.modules() if _is_mixer(module)
        }
        for number in self._held:
            if number not in mixers:
                raise Unsupported("a recurrent layer of an unknown build")
            self._wrap(mixers[number], number)
        self.by_rows = set(self._held)  # the layers that need `row_groups`

    def replace(self, mixer: Any, kernel: Callable[..., Tensor]) -> Callable[[Any], Tensor]:
        """For a kernel that takes packed tokens. It also gets the pass, and its first state."""
        self.by_rows.remove(mixer.layer_idx)
        index = self._held[mixer.layer_idx][0][2]
        return lambda inputs: kernel(mixer, inputs, self.current and self.current[0], index)

    def _wrap(self, mixer: Any, number: int) -> None:
        original, keyword = mixer.forward, cache_keyword(mixer, CACHE_KEYWORDS)

        def run(rows: Tensor, cache: Any) -> Tensor:
            found = original(rows, **{str(keyword): cache})
            if not isinstance(found, Tensor):
                raise Unsupported("a recurrent layer with several outputs")
            return found

        def advance(rows: Tensor, cache: Any) -> Tensor:
            states = (state for *_, state in _states_of(cache.layers[number]))
            if rows.shape[1] == 1 or self._resumes[type(mixer)] or not any(map(Tensor.any, states)):
                return run(rows, cache)
            return torch.cat([run(one, cache) for one in rows.unsqueeze(2).unbind(1)], dim=1)

        def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if self.current is None:  # the pass that finds the layout
                if type(mixer) not in self._resumes:
                    rows = hidden_states[:, :2]
                    self._resumes[type(mixer)] = self._reads_states(number, run, rows)
                return torch.zeros_like(hidden_states)
            paged, groups = self.current
            packed, output = hidden_states[0], None
            for slots, tokens in groups:
                cache = self._loaded(number, partial(paged.read_state, slots=slots))
                rows = packed[:, None] if tokens is None else packed[tokens]
                found = advance(rows, cache)
                for name, key, index in self._held[number]:
                    state = getattr(cache.layers[number], name)
                    paged.write_state(index, slots, state if key is None else state[key])
                if tokens is None:
                    return found.transpose(0, 1)
                if output is None:
                    output = found.new_zeros((len(packed), found.shape[-1]))
                output[tokens] = found
            assert output is not None
            return output[None]

        mixer.forward = forward

    def _reads_states(
        self, number: int, run: Callable[[Tensor, Any], Tensor], rows: Tensor
    ) -> bool:
        """Whether the layer uses its states when given several tokens: a NaN in each must show.

        Some ignore them then, and so can only continue a sequence one token at a time.
        """

        def read(poisoned: int, index: int) -> Tensor:
            shape, dtype = self.specs[index]
            return rows.new_full((1, *shape), torch.nan if index == poisoned else 0, dtype=dtype)

        caches = (self._loaded(number, partial(read, index)) for *_, index in self._held[number])
        return all(run(rows, cache).isnan().any() for cache in caches)

    def _loaded(self, number: int, read: Callable[[int], Tensor]) -> Any:
        """A cache with the states that `read` gives. A new row's zeros act as no state does."""
        cache = copy.copy(self._cache)
        cache.layers = list(cache.layers)
        layer = cache.layers[number] = copy.copy(cache.layers[number])
        vars(layer).update({k: dict(v) for k, v in vars(layer).items() if isinstance(v, dict)})
        for name, key, index in self._held[number]:
            if key is None:
                setattr(layer, name, read(index))
            else:
                getattr(layer, name)[key] = read(index)
        return cache


def _states_of(layer: Any) -> Iterator[tuple[str, int | None, Tensor]]:
    """Newer versions of transformers keep several of each kind, in a dict."""
    for name in _STATES:
        held = getattr(layer, name, None)
        for key, state in held.items() if isinstance(held, dict) else [(None, held)]:
            if state is not None:
                yield name, key, state


def _is_mixer(module: nn.Module) -> bool:
    """All of these layers convolve. Of nested modules that do, the innermost comes last."""
    return (
        isinstance(getattr(module, "layer_idx", None), int)
        and any(isinstance(part, nn.Conv1d) for part in module.modules())
        and cache_keyword(module, CACHE_KEYWORDS) is not None
    )
