"""A bare value is asked for as `{"answer": ...}`, where the prompt is ours.

A chat model opens its reply with a word or a brace, and rarely with a digit. So under the mask of
a bare integer, even one that has just worked out 73 writes -73 or 42.
"""

from __future__ import annotations

import json
import re
from dataclasses import replace
from itertools import accumulate
from typing import Any, cast

from typing_extensions import TypedDict

from constrained_gen.engine.options import GenerationOptions
from constrained_gen.engine.request import Constraints
from constrained_gen.engine.result import Result
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import CompiledConstraint
from constrained_gen.pickles.old import from_version_2
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import ChoiceSpec, JsonSpec
from constrained_gen.schema.view import SchemaView
from constrained_gen.structural.compiled import compile_constraint

_KEY = "answer"
_URI = "https://constrained-gen.invalid/answer"
_OPENING = re.compile(rf'\s*\{{\s*"{_KEY}"\s*:\s*')


class AnswerObjects:
    """`constraints` take the place of the caller's, and `unwrap` gives the results for those."""

    def __init__(self, originals: Constraints, options: GenerationOptions, is_chat: bool):
        self.options = options  # with `max_new_tokens` raised by what the object takes
        self._originals, budget = originals, options.settings.kwargs.get("max_new_tokens")
        objects = {
            one: found for one in {*originals} if is_chat and one and (found := _object_for(one))
        }
        if objects and isinstance(budget, int):
            for one in objects:
                one.check_budget(budget)
            least = {one: found.min_tokens() for one, found in objects.items()}
            if objects.keys() == {*originals}:  # otherwise the other rows would get more, too
                added = min(count - one.min_tokens() for one, count in least.items())
                budget = max(budget + added - 1, *least.values())
                self.options = options.with_settings({"max_new_tokens": budget})
            objects = {one: found for one, found in objects.items() if least[one] <= budget}
        self.constraints = [objects.get(one, one) if one else None for one in originals]

    def unwrap(self, number: int, result: Result) -> Result:
        """`number` is that of the prompt."""
        original = self._originals[number]
        if original is None or original is self.constraints[number]:
            return result
        opening = _OPENING.match(result.text)
        start = opening.end() if opening else len(result.text)
        text, value = result.text[start:], (result.value or {}).get(_KEY)
        text = text.rstrip().removesuffix("}").rstrip()
        kept = _tokens_of(original, result.token_ids, start, start + len(text.encode()))

        def cut(steps: list[Any] | None) -> Any:
            return steps and [steps[at] for at in kept]

        return replace(
            result,
            value=value,
            text=(value or "") if isinstance(original.spec, ChoiceSpec) else text,
            token_ids=cut(result.token_ids),
            logprobs=cut(result.logprobs),
            top_logprobs=cut(result.top_logprobs),
            fields={key.removeprefix(f"/{_KEY}"): one for key, one in result.fields.items()},
        )


def _tokens_of(constraint: CompiledConstraint, ids: list[int], start: int, end: int) -> list[int]:
    """The indices of the tokens that hold a byte from `start` to `end`, and of EOS."""
    vocabulary, eos = constraint.vocabulary, constraint.stops.eos
    sizes = [len(vocabulary.spelling(t, not at)) * (t not in eos) for at, t in enumerate(ids)]
    edges = list(accumulate(sizes, initial=0))
    return [
        at for at, t in enumerate(ids) if t in eos or (edges[at + 1] > start and edges[at] < end)
    ]


def _object_for(constraint: CompiledConstraint) -> CompiledConstraint | None:
    spec, documents = constraint.spec, {}
    source: Any
    if isinstance(spec, ChoiceSpec):
        source = _object_of({"enum": list(spec.options)})
    elif not isinstance(spec, JsonSpec) or not SchemaView(spec).is_bare:
        return None
    elif spec.python_type is not None:
        source = cast(Any, TypedDict)("Answer", {_KEY: spec.python_type})
    else:  # in a document of its own, where its references keep their meaning
        schema = json.loads(spec.schema)
        documents = {**json.loads(spec.documents), _URI: schema}
        draft = {key: schema[key] for key in ("$schema",) if key in schema}
        source = draft | _object_of({"$ref": _URI})
    try:
        order = spec.key_order if isinstance(spec, JsonSpec) else "required"
        wrapped = json_spec(source, "single_line", order, documents)
        if isinstance(spec, JsonSpec):
            wrapped = replace(wrapped, source_optional=spec.source_optional)
        is_old = isinstance(spec, JsonSpec) and spec.ascii_classes
        same_version = from_version_2(wrapped) if is_old else wrapped
        found = compile_constraint(same_version, *constraint.settings)
        return found if constraint.source is None else found.with_source(constraint.source)
    except ConstraintError:  # as for a vocabulary without braces
        return None


def _object_of(schema: dict[str, Any]) -> dict[str, Any]:
    shape = {"type": "object", "required": [_KEY], "additionalProperties": False}
    return shape | {"properties": {_KEY: schema}}
