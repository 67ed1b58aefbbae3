"""From whatever users pass as a schema to a `JsonSpec`."""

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

from constrained_gen import limits
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema import files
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
        source = files.parse_json(source.lstrip("\ufeff"), "The schema")
    elif isinstance(source, str | os.PathLike):
        source = files.read(Path(source))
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
