"""What `fit` has learnt, as plain JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from constrained_gen.schema.algebra.document import NARROWABLE, subschemas
from constrained_gen.schema.replies import Thinking
from constrained_gen.tasks.extraction.prompts import read_examples
from constrained_gen.tasks.learning.examples import NAMES, Example, Examples, Strategy
from constrained_gen.tasks.learning.risk import DELTA, Rule

FORMAT, VERSION = "constrained_gen profile", 1
_NOTICE = "This file holds labelled texts in full. Share it only as you would share those."
# These leave a complete answer as it is, and one that was cut short is always flagged.
_FREE_KEYWORDS = {"fast", "guard_kernels", "logprobs", "top_logprobs", "max_new_tokens", "seed"}


class Profile(BaseModel):
    """From `fit`, for `extract(..., profile=)`. It holds the texts that serve as examples."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str
    """Its name, for messages. `weights` tells whether a model is the same."""
    weights: str
    json_schema: dict[str, Any]
    instructions: str | None
    keywords: dict[str, Any]
    """Those of `extract` that `fit` was given. They apply wherever the profile does."""
    labels: int
    held_out: int
    """Of the labels, those that served only to test the error rate."""
    f1: dict[Strategy, float]
    """By cross-validation, for each way to use the labels."""
    strategy: Strategy
    max_error: float | None
    threshold: float | None
    """The least confidence of an accepted field. None: no field is accepted."""
    most_fields: int
    """Of one text, the most that are accepted."""
    accepted: float
    """The share of the held-out fields that were."""
    labels_needed: int | None
    """If none is, about how many more labels would change that. None: more would hardly help."""
    calibration: dict[str, float]
    whole: list[str]
    """The paths with a comparison of the user's own, each of which is one field."""
    example_count: int
    example_tokens: int
    examples: list[Example]

    @cached_property
    def _examples(self) -> Examples:
        return Examples(self.examples, self.strategy, self.example_count, self.example_tokens)

    def save(self, path: str | os.PathLike[str]) -> None:
        head = {"format": FORMAT, "version": VERSION} | (
            {"notice": _NOTICE} if self.examples else {}
        )
        data = head | self.model_dump() | {"examples": [one._asdict() for one in self.examples]}
        Path(path).write_bytes(json.dumps(data, ensure_ascii=False, indent=2).encode() + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Profile:
        try:
            data = json.loads(Path(path).read_bytes())
        except (ValueError, RecursionError):
            data = None
        if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
            raise ValueError(f"{path} is no profile, or is damaged. Write one with fit.")
        if (version := data.pop("version", None)) != VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this release reads version {VERSION}. "
                "Upgrade constrained_gen."
            )
        data.pop("notice", None)
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            first = error.errors()[0]
            where = "/".join(map(str, first["loc"]))
            raise ValueError(f"{path} is damaged at {where}: {first['msg']}. Fit again.") from None

    def __repr__(self) -> str:
        return f"<Profile for {self.model}, with {len(self.examples)} example texts>"

    def __str__(self) -> str:
        lines = [f"Fitted on {self.labels} labelled texts. F1 by cross-validation:"]
        for strategy, f1 in self.f1.items():
            mark = f"  chosen, {f1 - self.f1['none']:+.2f}" * (strategy == self.strategy)
            lines.append(f"  {NAMES[strategy]:<18}{f1:.2f}{mark}")
        if len(self.f1) == 1:
            lines.append(f"No text is short enough for an example: {self.example_tokens} tokens.")
        if self.examples:
            lines.append(f"The profile holds {len(self.examples)} of your texts, and their labels.")
        return "\n".join([*lines, self._promise()])

    def _promise(self) -> str:
        if self.max_error is None:
            return "Confidences are calibrated. To flag fields for review, set a maximum error."
        rate = f"{self.max_error * 100:g}%"
        if self.threshold is not None:
            return (
                f"{self.accepted:.0%} of the fields of {self.held_out} held-out texts need no "
                f"review.\nOn new texts, at most {rate} of such fields are wrong, with "
                f"{1 - DELTA:.0%} confidence."
            )
        cause = f"Every field is flagged, since these labels cannot show an error rate of {rate}."
        if self.labels_needed is None:
            return (
                f"{cause}\nEven the surest are wrong too often: allow more, or take a better model."
            )
        return f"{cause}\nThat takes about {self.labels_needed} more labels, or a higher limit."


def rule_of(profile: Profile) -> Rule | None:
    return None if profile.threshold is None else Rule(profile.threshold, profile.most_fields)


def examples_of(profile: Profile) -> Examples:
    """Kept with the profile, so that its index is built once."""
    return profile._examples


def as_profile(given: Any) -> Profile:
    if isinstance(given, str | os.PathLike):
        return Profile.load(given)
    if not isinstance(given, Profile):
        raise TypeError(f"profile takes what fit returns, or its file; got {type(given).__name__}.")
    return given


def storable(keywords: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for name, value in keywords.items():
        value = vars(value) if isinstance(value, Thinking) else value
        try:
            found[name] = json.loads(json.dumps(value, allow_nan=False))
        except (TypeError, ValueError):
            raise TypeError(
                f"A profile is plain JSON, and cannot hold {name}. Leave it out."
            ) from None
    return found


def keywords_with(
    profile: Profile, instructions: str | None, examples: Any, keywords: Mapping[str, Any]
) -> dict[str, Any]:
    """The profile's own, and the caller's. Whatever would change the answers is refused."""
    if read_examples(examples):
        raise TypeError("A profile has its own examples. Leave examples out, or add them to fit.")
    fixed = {name: one for name, one in keywords.items() if name not in _FREE_KEYWORDS}
    given = storable(fixed) | {"instructions": instructions}
    fitted = profile.keywords | {"instructions": profile.instructions}
    for name, value in given.items():
        if value is not None and value != fitted.get(name):
            raise ValueError(
                f"The profile was fitted with other {name}: {fitted.get(name)!r:.60}. Its error "
                f"rate holds only for that. Leave {name} out, or fit again with it."
            )
    own = dict(profile.keywords)
    if isinstance(own.get("thinking"), dict):
        own["thinking"] = Thinking(**own["thinking"])
    return own | {name: one for name, one in keywords.items() if name not in fixed}


def check_schema(profile: Profile, schema: dict[str, Any]) -> None:
    if schema != profile.json_schema or _key_orders(schema) != _key_orders(profile.json_schema):
        ours, theirs = (one.get("properties", {}) for one in (schema, profile.json_schema))
        changed = [repr(key) for key in ours | theirs if ours.get(key) != theirs.get(key)]
        where = f", which differs at {', '.join(changed[:5])}" * bool(changed)
        raise ValueError(
            f"The profile was fitted with another schema{where}. Use that, or fit again."
        )


def _key_orders(schema: dict[str, Any]) -> list[list[str]]:
    """The model reads the fields in their order, which equal dicts need not share."""
    nodes = subschemas(schema, (*NARROWABLE, "allOf", "oneOf"))
    return sorted([*node.get("properties", ())] for node in nodes)
