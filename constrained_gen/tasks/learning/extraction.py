"""`extract` with a profile: its examples go in, and calibrated confidences and flags come out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from constrained_gen.engine.engine import Engine
from constrained_gen.engine.events import mapped
from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.result import Field, Result
from constrained_gen.models.pretrained import weights_fingerprint
from constrained_gen.tasks.call import Call
from constrained_gen.tasks.extraction.extract import start_extraction
from constrained_gen.tasks.learning import calibration
from constrained_gen.tasks.learning.fields import Fields, covering
from constrained_gen.tasks.learning.profile import Profile, check_schema, examples_of, rule_of


def start_with_profile(
    engine: Engine,
    texts: Any,
    schema: Any,
    profile: Profile,
    options: GenerationOptions,
    hides_own: bool = False,
) -> Call:
    """`options` must come from `keywords_with`. With `hides_own`, no text sees its own label."""
    fields = Fields(schema, options.schema_keywords.get("documents"), profile.whole)
    check_schema(profile, fields.schema)
    if weights_fingerprint(engine.model) != profile.weights:
        raise ValueError(
            f"The profile was fitted with another model: {profile.model} as it was then. Load "
            "that, with the same adapter and quantization, or fit again."
        )
    examples = examples_of(profile)
    given = profile.instructions, examples.pairs, options, examples.selection(hides_own)
    call = start_extraction(engine, texts, schema, *given)
    call.events = mapped(call.events, lambda _, result: _assessed(result, fields, profile))
    return call


def _assessed(result: Result, fields: Fields, profile: Profile) -> Result:
    """It gains a field wherever a value could have been missed, so that this can be flagged."""
    flag = None if profile.max_error is None else True
    if not (observed := calibration.observed(result, fields)):
        return replace(result, fields={"": Field(0.0, review=flag)})
    chances = [calibration.probability(profile.calibration, one.features) for one in observed]
    flags = [flag] * len(observed)
    if (rule := rule_of(profile)) and result.finish == "complete":
        is_value = np.array([one.is_value for one in observed])
        flags = np.logical_not(rule.accepts(np.array(chances), is_value)).tolist()
    own = {one.pointer: (chances[at], flags[at]) for at, one in enumerate(observed)}
    found = {}
    for pointer in result.fields | own:
        pairs = [own[one] for one in covering(pointer, own)]
        found[pointer] = replace(
            result.fields.get(pointer, Field(0.0)),
            confidence=min(chance for chance, _ in pairs),
            review=flag and any(is_flagged for _, is_flagged in pairs),
        )
    return replace(result, fields=found)
