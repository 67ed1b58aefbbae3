"""From the dict that a caller writes to token sequences and their biases."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import numpy as np

from constrained_gen.masks.ids import read_ids

Spell = Callable[[str], list[list[int]]]

# Far past any logit, and low enough that no sum of biases reaches infinity.
_HUGE = 1e300


def read_biases(biases: Mapping[Any, float], spell: Spell) -> Iterator[tuple[list[int], float]]:
    """Each sequence that a key stands for, with its bias. `spell` does that for strings."""
    for key, value in biases.items():
        bias = _bias(key, value)
        for sequence in spell(key) if isinstance(key, str) and key else [_sequence(key)]:
            yield sequence, bias


def _sequence(key: Any) -> list[int]:
    if isinstance(key, str | tuple | range) and not key:
        raise ValueError(f"The bias key {key!r} is empty. Give at least one token.")
    flags = isinstance(key, tuple) and any(isinstance(item, bool | np.bool_) for item in key)
    try:
        sequence: list[int] = [] if flags or isinstance(key, Set) else read_ids(key).tolist()
    except TypeError:
        sequence = []
    if not sequence:
        raise TypeError(f"A bias key must be a token id, a tuple of ids or a string, not {key!r}.")
    return sequence


def _bias(key: Any, value: Any) -> float:
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"The bias for {key!r} must be a number, not {value!r}.")
    if isinstance(value, int):  # float() overflows on a long one
        value = max(-_HUGE, min(value, _HUGE))
    bias = float(value)
    if math.isnan(bias) or bias == math.inf:
        raise ValueError(
            f"The bias for {key!r} is {bias}, which would turn the probabilities into NaN. "
            "Use a finite number, -inf to ban a token, or AllowedTokens to force one."
        )
    return bias if bias == -math.inf else max(-_HUGE, min(bias, _HUGE))
