"""From whatever users pass as a schema to a `JsonSpec`: a type, a dict, JSON text or a file."""

from __future__ import annotations

import datetime as dt
import inspect
import json
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import ScalarNode, SequenceNode
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.tag import Tag

from constrained_gen import limits, text_files
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema.python.narrowing import Narrowing, narrow_text
from constrained_gen.schema.python.structure import generate
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.schema.validation import TypeValidator

_WHITESPACE = ("flexible", "single_line", "compact")
_KEY_ORDERS = ("required", "declared", "any")
_DEPENDS_ON_TIME = re.compile(r'"now": "(past|future)"')
_DECIMAL = re.compile(r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_TAG = "tag:yaml.org,2002:"


def json_spec(
    source: Any,
    whitespace: str = "flexible",
    key_order: str = "required",
    documents: Mapping[str, Any] | None = None,
) -> JsonSpec:
    for name, value, choices in (
        ("whitespace", whitespace, _WHITESPACE),
        ("key_order", key_order, _KEY_ORDERS),
    ):
        if value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r}.")
    schema, python_type = _load(source)
    others = {uri: _load(document)[0] for uri, document in (documents or {}).items()}
    text, other_texts = _dump(schema), _dump(others)
    # Beside the schema, which thus stays the same from one run of a batch job to the next.
    now = dt.datetime.now().astimezone().replace(second=0, microsecond=0).isoformat()
    now = now if _DEPENDS_ON_TIME.search(text + other_texts) else ""
    typed = python_type is not None
    return JsonSpec(text, whitespace, key_order, other_texts, python_type, False, typed, now)


def _load(source: Any) -> tuple[Any, Any]:
    """The schema, and the Python type that it came from, if any."""
    if isinstance(source, str) and source.lstrip("\ufeff \t\r\n").startswith(("{", "[")):
        source = _parse_json(source.lstrip("\ufeff"), "The schema")
    elif isinstance(source, str | os.PathLike):
        source = read_file(Path(source))
    elif source is None or isinstance(source, list | tuple | set | bytes | int | float):
        pass
    elif inspect.isroutine(source) or isinstance(source, partial):
        # pydantic would validate an output by calling the function with it.
        raise TypeError(
            "A function is no schema. To have the model call it, use tool_call([function], "
            "tokenizer)."
        )
    elif not isinstance(source, Mapping):
        schema = generate(source, Narrowing, narrow_text)
        TypeValidator(source)  # to refuse now what it cannot read
        return schema, source
    if not isinstance(source, Mapping | bool):
        raise TypeError(
            f"A schema is a dict, JSON text, a path or a type, not {type(source).__name__}. "
            "For one of several strings, use choice()."
        )
    return _unwrap(source), None


def _unwrap(schema: Any) -> Any:
    """The schema inside an OpenAI `response_format`, whose keys would be mere annotations."""
    if not isinstance(schema, Mapping):
        return schema
    for key in ("response_format", "json_schema"):
        if isinstance(schema.get(key), Mapping) and "properties" not in schema:
            return _unwrap(schema[key])
    if schema.get("type") == "json_object":
        return {"type": "object"}
    wrapper = schema.keys() <= {"type", "name", "description", "strict", "schema"}
    if wrapper and schema.get("type", "json_schema") == "json_schema":
        return schema.get("schema", schema)
    return schema


def _dump(schema: Any) -> str:
    level, count = [schema], 0
    for _ in range(limits.SCHEMA_DEPTH + 1):
        level = [value for value in level if isinstance(value, Mapping | list | tuple)]
        count += sum(map(len, level))
        if not level or count > limits.SCHEMA_BYTES // 10:
            break
        level = [v for one in level for v in (one.values() if isinstance(one, Mapping) else one)]
    else:
        raise UnsupportedSchema(
            f"The schema is nested more than {limits.SCHEMA_DEPTH} levels deep, or holds itself. "
            "Move parts of it to $defs and refer to them with $ref."
        )
    try:
        text = "" if level else json.dumps(schema, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError) as error:
        raise UnsupportedSchema(f"The schema holds a value that JSON lacks: {error}.") from None
    if level or len(text) > limits.SCHEMA_BYTES:
        raise UnsupportedSchema(
            f"The schema is over the limit of {limits.SCHEMA_BYTES:,} bytes or "
            f"{limits.SCHEMA_BYTES // 10:,} values. Split it up."
        )
    return text


def _as_dict(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{value!r:.60}")
    return dict(value)


def read_file(path: Path, encoding: str | None = None) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(4 * limits.SCHEMA_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise UnsupportedSchema(
            f"Cannot read the schema file {str(path)!r:.200}: {cause}. Give a path, JSON "
            "text, a dict or a type; for a pattern, use regex()."
        ) from None
    if len(data) > 4 * limits.SCHEMA_BYTES:
        raise UnsupportedSchema(f"{path} is over the limit of {limits.SCHEMA_BYTES:,} bytes.")
    try:
        text = data.decode(encoding, "replace") if encoding else text_files.decode(data, str(path))
    except ValueError as error:
        raise UnsupportedSchema(str(error)) from None
    is_yaml = path.suffix.lower() in (".yaml", ".yml")
    if not is_yaml and (path.suffix.lower() == ".json" or text.lstrip().startswith(("{", "["))):
        schema = _parse_json(text, str(path))
    else:
        schema = _parse_yaml(text, str(path))
    if not isinstance(schema, dict | bool):
        raise UnsupportedSchema(f"{path} holds no schema: its top level must be an object.")
    return schema


def _parse_json(text: str, name: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if found.setdefault(key, value) is not value and repr(found[key]) != repr(value):
                raise UnsupportedSchema(f"{name} gives the key {key!r} twice. Keep one of them.")
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise UnsupportedSchema(
            f"{name} is not valid JSON: line {error.lineno}, column {error.colno}: {error.msg}."
        ) from None
    except ValueError as error:  # an integer of thousands of digits
        raise UnsupportedSchema(f"{name} cannot be read: {error}.") from None
    except RecursionError:
        raise _too_deep(name) from None


def _parse_yaml(text: str, name: str) -> Any:
    loader = YAML(typ="safe", pure=True)  # the parser in C reads YAML 1.1
    loader.Resolver, loader.Constructor = _JsonResolver, _JsonConstructor
    try:
        found = [one for one in loader.load_all(text) if one is not None]
        return found[0] if len(found) == 1 else found
    # The built-in errors come from a value that does not fit its tag, as in `!!int x`.
    except (YAMLError, ValueError, LookupError, TypeError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        problem = getattr(error, "problem", error)
        raise UnsupportedSchema(f"{name} is not valid YAML: {where}{problem}.") from None
    except RecursionError:
        raise _too_deep(name) from None


class _JsonResolver(VersionedResolver):
    """YAML 1.2 with only JSON's types, so that a date, `0x1F` and a postcode `01234` are strings.

    Stored batch jobs hold a digest of the schema as it is read, so these rules must not change.
    """

    processing_version = (1, 2)  # even under `%YAML 1.1`, where `no` would be false

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        tag = super().resolve(kind, value, implicit)
        if kind is not ScalarNode or not implicit[0]:  # a collection, or text in quotes
            return tag
        if _DECIMAL.fullmatch(value):  # ruamel.yaml alone takes `.5e3` for a string
            return tag if tag == f"{_TAG}int" else Tag(suffix=f"{_TAG}float")
        is_kept = str(tag).removeprefix(_TAG) in ("null", "bool", "merge")
        return tag if is_kept else self.DEFAULT_SCALAR_TAG


class _JsonConstructor(SafeConstructor):
    def flatten_mapping(self, node: Any) -> None:
        """Keys are text as written, and none may come twice. It runs on merged mappings too."""
        seen = set()
        for key, value in node.value:
            if not isinstance(key, ScalarNode):
                raise MarkedYAMLError(problem="found unhashable key", problem_mark=key.start_mark)
            if key.tag == f"{_TAG}merge":
                continue
            if key.value in seen:
                problem = f"the key {key.value!r} comes twice"
                raise MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
            key.tag = f"{_TAG}str"
            if key.value == "type":  # in `type: [string, null]`, the null is a name
                for name in value.value if isinstance(value, SequenceNode) else [value]:
                    name.tag = f"{_TAG}str" if name.value == "null" else name.tag
        super().flatten_mapping(node)
        # Overridden keys go at once, or merges of merges would multiply them.
        node.value = list({key.value: (key, value) for key, value in node.value}.values())


def _too_deep(name: str) -> UnsupportedSchema:
    return UnsupportedSchema(f"{name} is nested more than {limits.SCHEMA_DEPTH} levels deep.")
