"""An `LLM` as built-in types: what to load, not the weights.

Stored pickles must load in every later release: fields keep their names, and a new one needs a
default. Equal settings must give equal bytes, since `datasets` names its cache by them.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

_VERSION = 1


class Pinned(NamedTuple):
    """One state of a checkpoint."""

    name: str  # on the Hub, or a folder's absolute path
    revision: str | None  # the commit on the Hub
    files: str | None  # a digest of the folder


class Recipe(NamedTuple):
    """What `LLM` loaded."""

    checkpoint: Pinned
    base: Pinned | None  # if the checkpoint is an adapter
    device: str
    dtype: str
    # It only tells pickles apart, and is never checked: another machine may load another dtype.
    weights: str


class StoredLLM(NamedTuple):
    recipe: Recipe
    max_memory: int | str | None
    generation_config: dict[str, Any]  # the settings that were changed after loading
    tokenizer: Any  # None if it is the checkpoint's own, unchanged


def to_data(stored: StoredLLM) -> dict[str, Any]:
    # As one text, since pickle's bytes depend on which equal strings are the same object.
    recipe = json.dumps(stored.recipe._asdict())
    return {"version": _VERSION, **stored._asdict(), "recipe": recipe}


def from_data(data: dict[str, Any]) -> StoredLLM:
    if data["version"] > _VERSION:
        raise ValueError(
            "This LLM was pickled by a newer constrained_gen. Upgrade, or load it again by name."
        )
    fields = json.loads(data["recipe"])
    for name in ("checkpoint", "base"):
        fields[name] = fields[name] and Pinned(*fields[name])
    others = data["max_memory"], data["generation_config"], data["tokenizer"]
    return StoredLLM(Recipe(**fields), *others)
