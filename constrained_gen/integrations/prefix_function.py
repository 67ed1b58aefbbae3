"""A constraint as a transformers `prefix_allowed_tokens_fn`."""

from __future__ import annotations

import numpy as np
import torch

from constrained_gen.integrations.call import Call
from constrained_gen.masks.bits import unpack
from constrained_gen.tracking.rules import Rules
from constrained_gen.tracking.tracker import Tracker


class PrefixFunction:
    """Returns the allowed ids as a tensor, which transformers indexes far faster than a list."""

    def __init__(self, rules: Rules):
        self._rules = rules
        self._calls: dict[int, Call] = {}

    def reset(self) -> None:
        """Take the next `input_ids` as a new prompt, whatever they hold."""
        self._calls.clear()

    def __call__(self, batch_id: int, input_ids: torch.Tensor) -> torch.Tensor:
        ids = torch.as_tensor(input_ids)[None]
        # The beams of a prompt share a batch id, so its one cursor moves between them.
        call = self._calls.get(batch_id)
        if call is None or not call.follow(ids):
            call = self._calls[batch_id] = Call(ids, Tracker([self._rules], first_row=batch_id))
        mask = np.empty((1, self._rules.ids.words), np.int32)
        call.tracker.fill(mask)
        return torch.from_numpy(unpack(mask[0]))
