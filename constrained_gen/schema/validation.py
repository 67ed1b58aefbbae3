"""From a finished text to its value, checked once more by a validator that is not ours."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator
from enum import Enum
from fractions import Fraction
from functools import cache, partial
from typing import Any

import pydantic
import regex
from pydantic_core import SchemaValidator, core_schema
from referencing import Registry
from referencing.exceptions import Unresolvable

from constrained_gen.automata.regular import formats
from constrained_gen.automata.regular.dialects import Dialect
from constrained_gen.automata.regular.patterns import PatternError, SchemaPattern
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import ConstraintError
from constrained_gen.schema.algebra.document import BY_NAME, dialect_of, draft_of
from constrained_gen.schema.python.keys import is_pure_member, refusal

# From references that loop, and from what is malformed in a part that the grammar had no need of.
_UNREADABLE = (
    *(RecursionError, Unresolvable, AttributeError, TypeError, ArithmeticError),
    *(re.error, regex.error, TimeoutError),
)
# The keys of a core schema that hold values, not schemas.
_DATA = ("metadata", "default", "serialization", "config", "expected", "members")
# Otherwise a class is validated by its own validator, whatever the schema says.
_CAN_REBUILD = "_use_prebuilt" in (SchemaValidator.__text_signature__ or "")


class TypeValidator:
    """pydantic's validator. Raises `UnsupportedSchema` for a type that it cannot read from JSON."""

    def __init__(self, python_type: Any):
        self._adapter = _reading_members(pydantic.TypeAdapter(python_type))

    def value(self, text: str) -> Any:
        try:
            return self._adapter.validate_json(text)
        except pydantic.ValidationError as error:
            raise ConstraintError(f"The output fails pydantic's validation: {error}") from error
        except Exception as error:  # a validator may raise anything, and must cost only its row
            raise ConstraintError(f"A validator raised {error!r} on the output.") from error


def _reading_members(adapter: pydantic.TypeAdapter[Any]) -> Any:
    """The adapter, or a validator that also reads a `Literal` of a pure Enum's member from JSON.

    pydantic's schema lists the member's value, but its validator takes only the member itself.
    """
    found: list[Enum] = []
    classes: list[Any] = []

    def rewritten(node: Any, is_key: bool = False) -> Any:
        if isinstance(node, list | tuple):
            return type(node)(rewritten(one, is_key) for one in node)
        if not isinstance(node, dict):
            return node
        if not isinstance(kind := node.get("type"), str):  # fields, or a union's choices
            return {name: rewritten(one, is_key) for name, one in node.items()}
        before = len(found)
        copy = {
            name: one if name in _DATA else rewritten(one, is_key or name == "keys_schema")
            for name, one in node.items()
        }
        if kind == "tagged-union":
            tags = [tag for tag in copy["choices"] if is_pure_member(tag)]
            copy["choices"] = {tag.value: copy["choices"][tag] for tag in tags} | copy["choices"]
        elif kind == "literal" and any(map(is_pure_member, node["expected"])):
            found.extend(filter(is_pure_member, node["expected"]))
            read, ref = partial(_member, node["expected"], is_key), copy.pop("ref", None)
            return core_schema.no_info_before_validator_function(read, copy, ref=ref)
        elif kind in ("model", "dataclass") and len(found) > before:
            classes.append(node)
        return copy

    schema = rewritten(adapter.core_schema)
    if not found:
        return adapter
    remedy = f"make {type(found[0]).__name__} a subclass of str or int as well"
    for node in classes:
        if node.get("custom_init"):
            owner = node["cls"].__name__
            reason = f"{owner} has its own __init__, which takes no {found[0]} from JSON"
            raise refusal("Literal", f"{reason}; {remedy}")
        if not _CAN_REBUILD and "__pydantic_validator__" in vars(node["cls"]):
            reason = f"this pydantic does not read {found[0]} from JSON inside a model"
            raise refusal("Literal", f"{reason}; upgrade it to 2.13, or {remedy}")
    options: dict[str, Any] = {"_use_prebuilt": False} if _CAN_REBUILD else {}
    return SchemaValidator(schema, **options)


def _member(expected: list[Any], is_key: bool, given: Any) -> Any:
    """A value that the `Literal` lists itself stays as it is."""
    for one in sorted(expected, key=is_pure_member):
        value = one.value if is_pure_member(one) else one
        is_same = value == given and isinstance(value, bool) == isinstance(given, bool)
        if is_same or (is_key and is_pure_member(one) and json.dumps(value) == given):
            return one
    return given


class JsonSchemaValidator:
    """jsonschema, taught to read a schema as we do. Where it still cannot, a warning says so."""

    def __init__(self, schema: str, documents: str, ascii_classes: bool):
        self._schema, self._documents, self._ascii_classes = schema, documents, ascii_classes

    def value(self, text: str) -> Any:
        value = json.loads(text)
        try:
            error = next(self._validator.iter_errors(value), None)
        except _UNREADABLE as cause:
            # The value has passed the grammar, so it is not thrown away.
            warnings.warn(
                "The output follows the constraint, but jsonschema could not check it once more: "
                f"{type(cause).__name__}: {cause!s:.200}",
                stacklevel=2,
            )
            return value
        if error is not None:
            path = error.json_path
            raise ConstraintError(f"The output fails the schema at {path}: {error.message}")
        return value

    @cached_property
    def _validator(self) -> Any:
        root = json.loads(self._schema)
        declared = root.get("$schema", "") if isinstance(root, dict) else ""
        draft, specification = draft_of(declared)
        registry: Registry[Any] = Registry().with_resources(
            (uri, specification.create_resource(self._prepared(document)))
            for name, document in json.loads(self._documents).items()
            for uri in (name, f"./{name}")
        )
        return _validator_class(draft, not declared)(self._prepared(root), registry=registry)

    def _prepared(self, node: Any) -> Any:
        """A copy with `SchemaPattern`s, and no `$schema`, which would pick a stock validator."""
        if isinstance(node, list):
            return list(map(self._prepared, node))
        if not isinstance(node, dict):
            return node
        found: dict[str, Any] = {}
        for key, value in node.items():
            if key in BY_NAME and isinstance(value, dict):
                kind = self._key_pattern if key == "patternProperties" else str
                found[key] = {kind(name): self._prepared(one) for name, one in value.items()}
            elif key == "pattern" and isinstance(value, str):
                dialect = dialect_of(node.get("x-dialect"), self._ascii_classes)
                found[key] = SchemaPattern(value, dialect)
            elif key != "$schema":
                found[key] = value if key in ("const", "enum") else self._prepared(value)
        return found

    def _key_pattern(self, text: str) -> SchemaPattern:
        pattern = SchemaPattern(text, dialect_of(None, self._ascii_classes))
        # For `unevaluatedProperties`, jsonschema hands the pattern to `re`, whose `\w` is Unicode.
        is_misread = '"unevaluatedProperties"' in self._schema and re.search(r"\\[dDwW]", text)
        if is_misread and pattern.dialect is Dialect.ECMASCRIPT:
            return SchemaPattern(f"(?a){text}", pattern.dialect)
        return pattern


@cache  # making one takes far longer than a validation, and there are five drafts
def _validator_class(draft: int, nullable: bool) -> Any:
    # With its optional format checkers, jsonschema takes seconds to import.
    import jsonschema

    name = {2019: 201909, 2020: 202012}.get(draft, draft)
    kind = getattr(jsonschema, f"Draft{name}Validator")
    old, new = jsonschema.Draft7Validator.VALIDATORS, jsonschema.Draft202012Validator.VALIDATORS
    checks = {
        "multipleOf": _multiple_of,
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": partial(_additional_properties, new["additionalProperties"]),
        "items": partial(_items, old["items"], new["items"]),
        "additionalItems": partial(_additional_items, old["additionalItems"]),
    }
    for key in kind.VALIDATORS.keys() & {"exclusiveMinimum", "exclusiveMaximum"}:
        checks[key] = partial(_unless_flag, kind.VALIDATORS[key])
    for key in ("type", "$ref", "allOf", "anyOf", "oneOf") if nullable else ():
        checks[key] = partial(_unless_null, kind.VALIDATORS[key])
    # Formats tell the branches of a `oneOf` apart, whichever checkers are installed.
    checker = jsonschema.FormatChecker(())
    for known in formats.KNOWN:
        checker.checks(known)(partial(_has_format, known))
    extend: Any = jsonschema.validators.extend
    return partial(extend(kind, checks), format_checker=checker)


def _unless_null(check: Any, validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
    """OpenAPI's `nullable`."""
    if value is not None or schema.get("nullable") is not True:
        yield from check(validator, rule, value, schema) or ()


def _unless_flag(check: Any, validator: Any, rule: Any, value: Any, schema: Any) -> Any:
    """Draft 4's `"exclusiveMinimum": true` is not the bound 1."""
    return () if isinstance(rule, bool) else check(validator, rule, value, schema)


def _items(as_tuple: Any, for_all: Any, validator: Any, rule: Any, value: Any, schema: Any) -> Any:
    """A list describes a tuple, in whichever draft."""
    return (as_tuple if isinstance(rule, list) else for_all)(validator, rule, value, schema)


def _additional_items(check: Any, validator: Any, rule: Any, value: Any, schema: Any) -> Any:
    return check(validator, rule, value, schema) if isinstance(schema.get("items"), list) else ()


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Iterator[Any]:
    """In decimal, as the standard says. jsonschema divides floats, and so refuses 19.99."""
    from jsonschema import ValidationError

    if validator.is_type(value, "number") and Fraction(repr(value)) % Fraction(repr(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _pattern(validator: Any, pattern: SchemaPattern, value: Any, schema: Any) -> Iterator[Any]:
    from jsonschema import ValidationError

    if isinstance(value, str) and not _finds(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, rule: Any, value: Any, schema: Any) -> Iterator[Any]:
    for pattern, subschema in rule.items() if isinstance(value, dict) else ():
        for key in filter(partial(_finds, pattern), value):
            yield from validator.descend(value[key], subschema, path=key, schema_path=pattern)


def _additional_properties(check: Any, validator: Any, rule: Any, value: Any, schema: Any) -> Any:
    if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
        value = {k: v for k, v in value.items() if not any(_finds(one, k) for one in patterns)}
        schema = {"properties": schema.get("properties", {})}
    return check(validator, rule, value, schema)


def _finds(pattern: SchemaPattern, text: str) -> bool:
    """`re` has another dialect, and can backtrack for hours; a term takes linear time."""
    try:
        return pattern.finds(text, wide=False)
    except PatternError:  # in a branch that the grammar had no need of
        return regex.search(pattern, text, timeout=1) is not None


def _has_format(name: str, value: Any) -> bool:
    return not isinstance(value, str) or formats.format_term(name, False).matches(value.encode())
