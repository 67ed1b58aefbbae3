"""`logit_bias`, `presence_penalty` and `frequency_penalty`, which mean what they do to OpenAI."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LARGEST = 1e6  # far past any logit, and far from an overflow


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
