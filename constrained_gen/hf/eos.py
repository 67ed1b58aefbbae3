"""A constraint for calls that bring their own EOS ids."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

from constrained_gen.grammar import CompiledConstraint
from constrained_gen.vocabulary import Stops, head_width
from constrained_gen.vocabulary.model import as_ids

_KEPT = 8  # sets of EOS ids, for which the constraint stays compiled


class ConstraintByEos:
    def __init__(self, constraint: CompiledConstraint, model: Any):
        self._own, self._model = constraint.stops.eos, model
        self._compiled = lru_cache(_KEPT)(partial(constraint.for_model, constraint.vocabulary))

    def get(self, eos_token_id: Any) -> CompiledConstraint:
        """For a call that stops at these ids. If it has none, the caller sets `stops.halting`."""
        halting = tuple(sorted(set(as_ids(eos_token_id) or self._own)))
        # A model's config may lack the id that ends its turns. A call's own ids replace all others.
        is_default = set(halting) == set(as_ids(self._model.generation_config.eos_token_id))
        eos = tuple(sorted({*halting, *self._own})) if is_default else halting
        return self._compiled(Stops(eos, halting), head_width(self._model))
