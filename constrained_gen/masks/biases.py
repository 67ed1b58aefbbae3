"""Logit biases and OpenAI's penalties: reading them, looking them up, and adding them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

_LARGEST = 1e6  # far past any logit, and far from an overflow


class BiasTable:
    """Each sequence biases its last token where the row ends with the others.

    The prefixes are kept reversed in a trie, so a look-up never meets one that does not match.
    The trie is flat, since pickling nested nodes recurses once per token.
    """

    def __init__(self, entries: Iterable[tuple[Sequence[int], float]]):
        self.always: dict[int, float] = {}  # the sequences of one token
        self.targets: set[int] = set()  # every last token
        self.depth = 0  # the longest prefix
        self._edges: dict[tuple[int, int], int] = {}
        self._biases = {0: self.always}
        for (*prefix, last), bias in entries:
            node = 0
            for token in reversed(prefix):
                node = self._edges.setdefault((node, token), len(self._edges) + 1)
            biases = self._biases.setdefault(node, {})
            biases[last] = biases.get(last, 0.0) + bias
            self.targets.add(last)
            self.depth = max(self.depth, len(prefix))

    def after(self, tail: Sequence[int]) -> dict[int, float]:
        """The whole bias, `always` included, of each token that completes a longer sequence."""
        found: dict[int, float] = {}
        node = 0
        for token in reversed(tail):
            node = self._edges.get((node, token), 0)
            if not node:
                break
            for last, bias in self._biases.get(node, {}).items():
                found[last] = found.get(last, self.always.get(last, 0.0)) + bias
        return found


class Biases(NamedTuple):
    """Sparse biases on a device. The rows of the scores form `groups` runs of equal length."""

    groups: int
    group: torch.Tensor
    token: torch.Tensor
    value: torch.Tensor
    bans: bool


def stage_biases(groups: Sequence[Mapping[int, float]], scores: torch.Tensor) -> Biases | None:
    """The biases that fall within the scores' width, on their device. None if there are none."""
    width = scores.shape[1]
    entries = [
        (group, token, bias)
        for group, biases in enumerate(groups)
        for token, bias in biases.items()
        if 0 <= token < width
    ]
    if not entries:
        return None
    group, token, value = (np.array(column) for column in zip(*entries, strict=True))
    dtype = torch.promote_types(scores.dtype, torch.float32)
    largest = torch.finfo(dtype).max
    banned = np.isneginf(value)
    value = np.where(banned, value, value.clip(-largest, largest))
    # These may be kept, and a tensor made in inference mode cannot later take part in autograd.
    with torch.inference_mode(False):
        indices = torch.from_numpy(np.stack([group, token]).astype(np.int64)).to(scores.device)
        values = torch.from_numpy(value[:, None]).to(dtype).to(scores.device)
        return Biases(len(groups), indices[0], indices[1], values, bool(banned.any()))


def add_biases(scores: torch.Tensor, layers: Sequence[Biases]) -> torch.Tensor:
    """A copy of `scores` with the biases added. If two layers bias a token, the last one counts.

    A row that the bans would leave with no token stays unchanged, since a row of `-inf` would turn
    into NaN. So a constraint wins over a ban, whether it runs before or after.
    """
    biased = scores.clone(memory_format=torch.contiguous_format)
    limit = torch.finfo(scores.dtype).max
    changes = [(layer, _grouped(biased, layer)[layer.group, :, layer.token]) for layer in layers]
    for layer, old in changes:
        wide = old.to(layer.value.dtype)
        # Finite stays finite: 1e5 would overflow float16, and +inf is NaN after a softmax.
        new = torch.where(wide.isinf(), wide, (wide + layer.value).clamp(-limit, limit))
        new = new.masked_fill(layer.value == -math.inf, -math.inf)
        _grouped(biased, layer)[layer.group, :, layer.token] = new.to(scores.dtype)
    if any(layer.bans for layer in layers):
        emptied = biased.detach().amax(dim=1) == -math.inf
        for layer, old in changes:
            rows = _grouped(biased, layer)
            undo = emptied.view(layer.groups, -1)[layer.group]
            rows[layer.group, :, layer.token] = torch.where(
                undo, old, rows[layer.group, :, layer.token]
            )
    return biased


def _grouped(scores: torch.Tensor, layer: Biases) -> torch.Tensor:
    return scores.view(layer.groups, len(scores) // layer.groups, scores.shape[1])


@dataclass(frozen=True, eq=False)
class Penalties:
    """`logit_bias`, `presence_penalty` and `frequency_penalty`, as OpenAI defines them.

    They are added to the logits after the repetition penalty, and before the constraint.
    """

    ids: NDArray[np.int64]
    biases: NDArray[np.float32]  # of those ids
    presence: float
    frequency: float

    @property
    def counts_tokens(self) -> bool:
        return bool(self.presence or self.frequency)

    def for_counts(self, counts: Any) -> Any:
        """The penalty of tokens that occur `counts` times in the output: an array or a tensor."""
        return counts * self.frequency + (counts > 0) * self.presence


def take_penalties(kwargs: dict[str, Any]) -> Penalties | None:
    """Pops the three keywords from `kwargs`. None if they would change nothing."""
    given = kwargs.pop("logit_bias", None)
    presence, frequency = (
        0.0 if (value := kwargs.pop(name, None)) is None else _number(name, value)
        for name in ("presence_penalty", "frequency_penalty")
    )
    biases = {} if given is None else given
    if not isinstance(biases, Mapping) or not all(map(_is_id, biases)):
        raise TypeError(
            f"logit_bias takes a dict from token ids to numbers, such as {{1234: -5.0}}; got "
            f"{given!r:.60}. For text, pass logits_processor=[LogitsBias(biases, tokenizer)]."
        )
    if not (biases or presence or frequency):
        return None
    values = [_number(f"logit_bias[{token}]", value) for token, value in biases.items()]
    ids = np.array(list(biases), np.int64)
    return Penalties(ids, np.array(values, np.float32), presence, frequency)


def _is_id(key: Any) -> bool:
    return isinstance(key, Integral) and not isinstance(key, bool) and 0 <= int(key) < 2**63


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r:.60}.")
    if not -_LARGEST <= value <= _LARGEST:
        raise ValueError(f"{name} must be from -1e6 to 1e6, got {value!r:.60}.")
    return float(value)
