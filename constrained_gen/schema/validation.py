"""From a finished text to its value, checked once more by a validator that is not ours."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from pydantic import TypeAdapter, ValidationError
from referencing import Registry
from referencing.exceptions import Unresolvable

from constrained_gen.errors import ConstraintError


def python_value(text: str, python_type: Any) -> Any:
    try:
        return TypeAdapter(python_type).validate_json(text)
    except ValidationError as error:
        raise ConstraintError(f"The output fails pydantic's validation: {error}") from error
    except Exception as error:  # a validator may raise anything, and must cost only its row
        raise ConstraintError(f"A validator raised {error!r} on the output.") from error


def checked_json(text: str, schema: str, documents: str) -> Any:
    value = json.loads(text)
    try:
        error = next(_validator(schema, documents).iter_errors(value), None)
    except (re.error, RecursionError, Unresolvable, AttributeError, TypeError):
        # jsonschema cannot read all that we enforce: `\p{L}`, loops of references, mixed drafts.
        return value
    if error is not None:
        raise ConstraintError(f"The output fails the schema at {error.json_path}: {error.message}")
    return value


@lru_cache(maxsize=16)
def _validator(schema: str, documents: str) -> Any:
    # With its optional format checkers, jsonschema takes seconds to import.
    from jsonschema import Draft202012Validator, validators
    from referencing.jsonschema import DRAFT202012, specification_with

    contents = json.loads(schema)
    kind = validators.validator_for(contents, Draft202012Validator)
    specification = specification_with(kind.META_SCHEMA["$schema"], DRAFT202012)
    plain_type = kind.VALIDATORS["type"]

    def nullable_type(validator: Any, types: Any, value: Any, schema: Any) -> Iterator[Any]:
        if value is not None or schema.get("nullable") is not True:
            yield from plain_type(validator, types, value, schema) or ()

    if isinstance(contents, dict) and "$schema" not in contents:
        kind = validators.extend(kind, {"type": nullable_type})  # type: ignore[no-untyped-call]
    others = json.loads(documents).items()
    registry: Registry[Any] = Registry().with_resources(
        (uri, specification.create_resource(document)) for uri, document in others
    )
    return kind(contents, registry=registry)
