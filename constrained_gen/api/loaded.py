"""A model that was loaded by name, and loading it again where its pickle is opened."""

from __future__ import annotations

import copy
import hashlib
import os
import weakref
from typing import Any

import torch

from constrained_gen.hf.attachment import attached_to
from constrained_gen.models.pinning import checked, pin
from constrained_gen.models.pretrained import (
    Checkpoint,
    base_of_adapter,
    load_model,
    load_processor,
)
from constrained_gen.models.support import ModelState, weights_checksum
from constrained_gen.models.threads import check_usable_after_fork, end_openmp_team, running_on
from constrained_gen.pickles.llm import Recipe, StoredLLM
from constrained_gen.vocabulary import text_tokenizer

# A forked worker inherits these, and so shares its parent's weights.
_alive: weakref.WeakSet[LoadedModel] = weakref.WeakSet()
# A pool may send a pickle with each task, and nothing else would hold the model between tasks.
_last_restored: list[LoadedModel] = []


class LoadedModel:
    """Remembers what the model was like, since a name cannot stand for what has changed since."""

    def __init__(self, model: Any, tokenizer: Any, recipe: Recipe, is_own_tokenizer: bool):
        self.model, self.tokenizer, self._process = model, tokenizer, os.getpid()
        self._weights = _weights_digest(model)
        self._recipe = recipe._replace(weights=recipe.weights or self._weights)
        self._settings = model.generation_config.to_dict()
        self._tokenizer_settings = _settings_of(tokenizer) if is_own_tokenizer else None
        _alive.add(self)

    @staticmethod
    def load(name: str, tokenizer: Any, device: Any, dtype: Any) -> LoadedModel:
        found = load_processor(name) if tokenizer is None else tokenizer
        model, base = load_model(name, device, dtype), base_of_adapter(name)
        checkpoints = pin(Checkpoint(name), is_adapter=bool(base)), base and pin(base)
        device = "auto" if device in (None, "auto") else str(torch.device(device))
        recipe = Recipe(*checkpoints, device, str(dtype or "auto").removeprefix("torch."), "")
        return LoadedModel(model, found, recipe, tokenizer is None)

    @staticmethod
    def restore(stored: StoredLLM) -> LoadedModel:
        recipe, tokenizer = stored.recipe, stored.tokenizer
        if not (found := next((one for one in list(_alive) if one._serves(stored)), None)):
            _last_restored.clear()  # first, to make room
            (name, revision), base = (
                checked(recipe.checkpoint),
                recipe.base and checked(recipe.base),
            )
            tokenizer = load_processor(name, revision, base) if tokenizer is None else tokenizer
            model = load_model(name, recipe.device, recipe.dtype, revision, base)
            found = LoadedModel(model, tokenizer, recipe, stored.tokenizer is None)
            vars(model.generation_config).update(copy.deepcopy(stored.generation_config))
            _last_restored.append(found)
        elif tokenizer is not None:
            found = copy.copy(found)
            found.tokenizer, found._tokenizer_settings = tokenizer, None
        return found

    def stored(self, max_memory: int | str | None) -> StoredLLM:
        if attached_to(self.model):
            raise TypeError(
                "An LLM cannot be pickled while a constraint is attached to its model, as the copy "
                "would lack it. Pass the constraint to llm.generate instead."
            )
        if _weights_digest(self.model) != self._weights:
            raise TypeError(
                "This LLM cannot be pickled, as its weights have changed since it was loaded. Save "
                "llm.model and llm.tokenizer with save_pretrained(folder), and use cg.LLM(folder)."
            )
        tokenizer = None if self._has_own_tokenizer() else self.tokenizer
        return StoredLLM(self._recipe, max_memory, self._changed_settings(), tokenizer)

    def release(self) -> None:
        """From now on, only its users keep it in memory."""
        _last_restored[:] = [one for one in _last_restored if one.model is not self.model]

    def _serves(self, stored: StoredLLM) -> bool:
        if (self._recipe, self._changed_settings()) != (stored.recipe, stored.generation_config):
            return False
        if stored.tokenizer is None and not self._has_own_tokenizer():
            return False
        if self._process != os.getpid():
            check_usable_after_fork(self.model)
        return not attached_to(self.model) and _weights_digest(self.model) == self._weights

    def _has_own_tokenizer(self) -> bool:
        return bool(_settings_of(self.tokenizer) == self._tokenizer_settings)

    def _changed_settings(self) -> dict[str, Any]:
        config, before = self.model.generation_config, self._settings
        now = sorted(config.to_dict().items())
        return {name: getattr(config, name) for name, value in now if value != before.get(name)}


def _settings_of(processor: Any) -> Any:
    """What programs change on a tokenizer, and what changes our prompts."""
    tokenizer = text_tokenizer(processor)
    names = "chat_template", "special_tokens_map", "model_max_length"
    found = [getattr(one, name, None) for one in (processor, tokenizer) for name in names]
    return len(tokenizer), copy.deepcopy(found)


def _weights_digest(model: Any) -> str:
    weights = [one for one in model.parameters() if not one.is_meta]
    with running_on(weights[0].device):
        sums = weights_checksum(ModelState(model, None, (), weights)).tolist()
    end_openmp_team()
    return hashlib.sha256(repr(sums).encode()).hexdigest()
