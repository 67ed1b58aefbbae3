"""A constraint as a transformers `prefix_allowed_tokens_fn`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from constrained_gen.integrations.call import Call, Calls, to_host
from constrained_gen.integrations.caller import assistant_tokenizer
from constrained_gen.integrations.refusals import refuse_other_tokenizer
from constrained_gen.masks.bits import unpack
from constrained_gen.tracking.rules import Rules
from constrained_gen.tracking.tracker import Tokens, Tracker
from constrained_gen.vocabulary import Stops, Vocabulary


def assumed_width(vocabulary: Vocabulary, stops: Stops) -> int:
    """A prefix function never sees the scores, and added tokens may lie past the model's head."""
    return max(vocabulary.base_size, max(stops.eos) + 1)


class PrefixFunction:
    """Returns the allowed ids as a tensor, which transformers indexes far faster than a list."""

    def __init__(self, rules_for: Callable[[Tokens], Rules]):
        self._rules_for = rules_for  # a prompt
        self.reset()

    def reset(self) -> None:
        """Take the next `input_ids` as a new prompt, whatever they hold."""
        self._calls = Calls()

    def __call__(self, batch_id: int, input_ids: torch.Tensor) -> torch.Tensor:
        ids = torch.as_tensor(input_ids)[None]
        # The beams of a prompt share a batch id, so its one cursor moves between them.
        call = self._calls.get(batch_id)
        if call is None or not call.follow(ids):
            call = self._calls.begin(self._begin(batch_id, ids), batch_id)
        mask = np.empty((1, call.words), np.int32)
        call.tracker.fill(mask)
        return torch.from_numpy(unpack(mask[0]))

    def _begin(self, batch_id: int, prompt: torch.Tensor) -> Call:
        refuse_other_tokenizer(assistant_tokenizer())
        host = to_host(prompt)
        rules = self._rules_for(host[0])
        return Call(host, Tracker([rules], first_row=batch_id), rules.ids.width, rules.ids.words)
