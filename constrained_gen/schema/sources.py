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

import yaml

from constrained_gen import limits, text_files
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema.python.narrowing import Narrowing, narrow_text
from constrained_gen.schema.python.structure import generate
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.schema.validation import TypeValidator

_WHITESPACE = ("flexible", "single_line", "compact")
_KEY_ORDERS = ("required", "declared", "any")
_DEPENDS_ON_TIME = re.compile(r'"now": "(past|future)"')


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


class _JsonLikeLoader(yaml.SafeLoader):  # type: ignore[misc]
    """Reads only JSON's types, so `no`, a date and a postcode such as `01234` stay strings.

    A YAML 1.2 loader would make a number of the last, and stored batch jobs hold a digest of the
    schema as it is read here.
    """

    yaml_implicit_resolvers: dict[str | None, list[Any]] = {}  # noqa: RUF012

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Keys are text as written, and none may come twice."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.tag.endswith(":merge"):
                if key.value in seen:
                    problem = f"the key {key.value!r} comes twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(key.value)
                key.tag = "tag:yaml.org,2002:str"
        for key, value in node.value:
            # In `type: [string, null]`, the null is a name.
            names = value.value if isinstance(value, yaml.SequenceNode) else [value]
            for name in names if key.value == "type" else ():
                name.tag = "tag:yaml.org,2002:str" if name.value == "null" else name.tag
        return super().construct_mapping(node, deep)


for _tag, _pattern in (
    ("null", "~|null|Null|NULL|"),
    ("bool", "true|True|TRUE|false|False|FALSE"),
    ("int", "[-+]?(0|[1-9][0-9]*)"),
    ("float", r"[-+]?(\.[0-9]+|(0|[1-9][0-9]*)(\.[0-9]*)?)([eE][-+]?[0-9]+)?"),
    ("merge", "<<"),
):
    _JsonLikeLoader.add_implicit_resolver(
        f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None
    )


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
    try:
        found = [one for one in yaml.load_all(text, _JsonLikeLoader) if one is not None]
        return found[0] if len(found) == 1 else found
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        problem = getattr(error, "problem", error)
        raise UnsupportedSchema(f"{name} is not valid YAML: {where}{problem}.") from None
    except RecursionError:
        raise _too_deep(name) from None


def _too_deep(name: str) -> UnsupportedSchema:
    return UnsupportedSchema(f"{name} is nested more than {limits.SCHEMA_DEPTH} levels deep.")
