"""A constraint as a transformers `prefix_allowed_tokens_fn`."""

from __future__ import annotations

import numpy as np
import torch

from constrained_gen.grammar import CompiledConstraint
from constrained_gen.hf.call_stack import running_model
from constrained_gen.hf.refusals import refuse_running_drafts
from constrained_gen.hf.session import GenerateSession, GenerateSessions, to_host
from constrained_gen.hf.tracker import Tracker
from constrained_gen.masks.bits import unpack
from constrained_gen.vocabulary import head_width


class PrefixFunction:
    """Returns the allowed ids as a tensor, which transformers indexes far faster than a list."""

    def __init__(self, constraint: CompiledConstraint):
        self._constraint = constraint
        self.reset()

    def reset(self) -> None:
        """Take the next `input_ids` as a new prompt, whatever they hold."""
        self._sessions = GenerateSessions()

    def __call__(self, batch_id: int, input_ids: torch.Tensor) -> torch.Tensor:
        ids = torch.as_tensor(input_ids)[None]
        # The beams of a prompt share a batch id, so its one state moves between them.
        session = self._sessions.get(batch_id)
        if session is None or not session.follow(ids):
            session = self._sessions.begin(self._begin(batch_id, ids), batch_id)
        mask = np.empty((1, session.words), np.int32)
        session.tracker.fill_bitmasks(mask)
        return torch.from_numpy(unpack(mask[0]))

    def _begin(self, batch_id: int, prompt: torch.Tensor) -> GenerateSession:
        refuse_running_drafts()
        host = to_host(prompt)
        states = self._constraint.new_states(host, None, width := self._width())
        return GenerateSession(host, Tracker(states, batch_id), width, states[0].bitmask_words)

    def _width(self) -> int:
        """A prefix function never sees the scores, and added tokens may lie past the head."""
        constraint = self._constraint
        if constraint.width is not None:
            return constraint.width
        # Tags are added tokens, which only the model can vouch for.
        if constraint.is_structural and (model := running_model()):
            return head_width(model)
        return max(constraint.vocabulary.base_size, max(constraint.stops.eos) + 1)
