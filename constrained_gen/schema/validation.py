"""From a finished text to its value, checked once more by a validator that is not ours."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from functools import cache, cached_property, partial
from typing import Any

import pydantic
from referencing import Registry
from referencing.exceptions import Unresolvable

from constrained_gen.errors import ConstraintError
from constrained_gen.schema.algebra.document import draft_of
from constrained_gen.schema.regular import formats
from constrained_gen.schema.regular.patterns import PatternError, SchemaPattern


class TypeValidator:
    def __init__(self, python_type: Any):
        self._adapter = pydantic.TypeAdapter(python_type)

    def value(self, text: str) -> Any:
        try:
            return self._adapter.validate_json(text)
        except pydantic.ValidationError as error:
            raise ConstraintError(f"The output fails pydantic's validation: {error}") from error
        except Exception as error:  # a validator may raise anything, and must cost only its row
            raise ConstraintError(f"A validator raised {error!r} on the output.") from error


class SchemaValidator:
    def __init__(self, schema: str, documents: str):
        self._schema, self._documents = schema, documents

    def value(self, text: str) -> Any:
        value = json.loads(text)
        try:
            error = next(self._validator.iter_errors(value), None)
        except (re.error, PatternError, RecursionError, Unresolvable, AttributeError, TypeError):
            # jsonschema cannot read all that we enforce: `\p{L}`, reference loops, mixed drafts.
            return value
        if error is not None:
            path = error.json_path
            raise ConstraintError(f"The output fails the schema at {path}: {error.message}")
        return value

    @cached_property
    def _validator(self) -> Any:
        contents = json.loads(self._schema)
        uri = contents.pop("$schema", "") if isinstance(contents, dict) else ""
        draft, specification = draft_of(uri)
        others = json.loads(self._documents).items()
        registry: Registry[Any] = Registry().with_resources(
            (uri, specification.create_resource(_with_patterns(document)))
            for uri, document in others
        )
        return _validator_class(draft, not uri)(_with_patterns(contents), registry=registry)


def _with_patterns(node: Any) -> Any:
    """Each pattern is parsed once, and kept with the schema."""
    if isinstance(node, list):
        return list(map(_with_patterns, node))
    if isinstance(node, dict):
        return {
            key: SchemaPattern(one)
            if key == "pattern" and isinstance(one, str)
            else _with_patterns(one)
            for key, one in node.items()
        }
    return node


@cache  # making one takes far longer than a validation
def _validator_class(draft: int, nullable: bool) -> Any:
    # With its optional format checkers, jsonschema takes seconds to import.
    import jsonschema

    name = {2019: 201909, 2020: 202012}.get(draft, draft)
    kind = getattr(jsonschema, f"Draft{name}Validator")
    names = ("type", "$ref", "allOf", "anyOf", "oneOf") if nullable else ()
    checks = {name: partial(_unless_null, kind.VALIDATORS[name]) for name in names}
    extend: Any = jsonschema.validators.extend
    # Formats tell the branches of a `oneOf` apart, whichever checkers are installed.
    checker = jsonschema.FormatChecker(())
    for known in formats.KNOWN:
        checker.checks(known)(partial(_has_format, known))
    return partial(extend(kind, {**checks, "pattern": _pattern}), format_checker=checker)


def _unless_null(check: Any, validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
    """OpenAPI's `nullable`."""
    if value is not None or schema.get("nullable") is not True:
        yield from check(validator, rule, value, schema) or ()


def _pattern(validator: Any, pattern: SchemaPattern, value: Any, schema: Any) -> Iterator[Any]:
    """`re` can backtrack for hours on a branch that fails; a term takes linear time."""
    from jsonschema import ValidationError

    if isinstance(value, str) and not pattern.finds(value, wide=False):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _has_format(name: str, value: Any) -> bool:
    return not isinstance(value, str) or formats.format_term(name, False).matches(value.encode())
