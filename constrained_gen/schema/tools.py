"""Tools, from typed functions, pydantic models and OpenAI-style dicts."""

from __future__ import annotations

import inspect
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cached_property, partial
from typing import Any

import pydantic

from constrained_gen import limits
from constrained_gen.errors import ConstraintError, UnsupportedSchema
from constrained_gen.schema.signatures import keywords_for, model_of, read_docstring
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.schema.text import is_unicode

# OpenAI's name for the arguments' schema, then Anthropic's and MCP's.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_KEYS = {"type", "name", "title", "description", "strict", *_SCHEMA_KEYS}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}


@dataclass(frozen=True)
class Tool:
    name: str
    arguments: JsonSpec
    description: str = field(compare=False)
    # Their schema as the prompt shows it; for a function, the function, which pickles.
    source: Any = field(compare=False)

    def value(self, text: str) -> Any:
        """Validated arguments. A function's are those that were given, fit for `**`."""
        if not callable(self.source):
            return self.arguments.value(text)
        found = self._typed.value(text)
        return found if isinstance(self.source, type) else keywords_for(self.source, found)

    def listing(self) -> dict[str, Any]:
        """The tool as chat templates take it."""
        description = self.description
        if callable(self.source):
            schema = pydantic.TypeAdapter(self._typed.python_type).json_schema()
            if "$ref" in schema:  # a model that holds itself; templates look for `properties`
                schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
            schema = {k: v for k, v in schema.items() if k not in ("title", "description")}
            properties = schema.get("properties", {})
            description, described = read_docstring(description, properties)
            for name, text in described.items():
                properties[name] = {"description": text} | properties[name]
        else:
            schema = json.loads(self.source)
        function = {"name": self.name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    @cached_property
    def _typed(self) -> JsonSpec:
        kind = self.source if isinstance(self.source, type) else model_of(self.source)
        return replace(self.arguments, python_type=kind)

    def __getstate__(self) -> dict[str, Any]:
        """Without the cache: a function's model does not pickle."""
        return {one.name: getattr(self, one.name) for one in fields(self)}


def read_tools(sources: Any, whitespace: str, key_order: str) -> tuple[Tool, ...]:
    if isinstance(sources, Mapping | str | type) or not isinstance(sources, Iterable):
        raise TypeError("tool_call() takes a list of tools. Put a single one in a list too.")
    sources = list(sources)
    if not 0 < len(sources) <= limits.TOOLS:
        raise ValueError(f"tool_call() takes 1 to {limits.TOOLS:,} tools, got {len(sources):,}.")
    spec = partial(json_spec, whitespace=whitespace, key_order=key_order)
    tools = tuple(_read(source, index, spec) for index, source in enumerate(sources))
    name, count = Counter(tool.name for tool in tools).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} tools are named {name!r}. Give each a name of its own.")
    return tools


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Say which tool an error is about."""
    try:
        yield
    except ConstraintError as error:
        error.args = (f"Tool {name!r}: {error}",)
        raise


def _read(source: Any, index: int, spec: Callable[[Any], JsonSpec]) -> Tool:
    if isinstance(source, Mapping):
        return _from_dict(source.get("function", source), index, spec)
    name = getattr(source, "__name__", "<")
    is_model = isinstance(source, type) and (
        issubclass(source, pydantic.BaseModel | dict) or is_dataclass(source)
    )
    if not (is_model or inspect.isroutine(source)) or name.startswith("<"):
        raise TypeError(
            f"Tool {index} is {source!r:.60}. A tool is a named function with typed parameters, "
            "a pydantic model, or a dict with a name and parameters."
        )
    with blaming(name):
        arguments = spec(source if is_model else model_of(source))
        schema = _as_object(json.loads(arguments.schema))
    arguments = replace(arguments, schema=json.dumps(schema), python_type=None)
    return Tool(name, arguments, inspect.cleandoc(source.__doc__ or ""), source)


def _from_dict(source: Any, index: int, spec: Callable[[Any], JsonSpec]) -> Tool:
    name = source.get("name") if isinstance(source, Mapping) else None
    if not (isinstance(name, str) and name.isprintable() and is_unicode(name) and name.strip()):
        raise ValueError(
            f"Tool {index} has no usable name. Give it as {{'type': 'function', 'function': "
            "{'name': ..., 'description': ..., 'parameters': {...}}}."
        )
    schema = next((source[key] for key in _SCHEMA_KEYS if source.get(key) is not None), None)
    if schema is None and (unknown := source.keys() - _KEYS - {"return"}):
        raise ValueError(
            f"Tool {name!r} has {', '.join(map(repr, unknown))} but no 'parameters'. Put the "
            "schema of its arguments there."
        )
    schema = {"type": "object", "properties": {}} if schema is None or schema == {} else schema
    if not isinstance(schema, Mapping):
        raise TypeError(f"Tool {name!r}: 'parameters' must be a JSON schema, as a dict.")
    if all(
        key != "properties" and isinstance(one, Mapping) and "type" in one
        for key, one in schema.items()
    ):
        raise ValueError(
            f"Tool {name!r}: 'parameters' lists the arguments directly. Wrap them as "
            "{'type': 'object', 'properties': {...}}."
        )
    with blaming(name):
        arguments = spec(_closed(_as_object(schema)))
    shown = json.dumps(schema, default=dict)
    return Tool(name, arguments, source.get("description") or "", shown)


def _as_object(schema: Mapping[str, Any]) -> dict[str, Any]:
    kinds = schema.get("type", "object")
    if "object" not in (kinds if isinstance(kinds, list) else [kinds]):
        raise UnsupportedSchema(
            f"Arguments are a JSON object, but the schema's type is {kinds!r}. Make it a property "
            "of an object.",
            "type",
            "/type",
        )
    found = {**schema, "type": "object"}
    if "$ref" in found and "allOf" not in found:  # before 2019, nothing counts beside a reference
        found["allOf"] = [{"$ref": found.pop("$ref")}]
    return found


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A function fails on an argument that it does not declare."""
    declared, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(declared, Mapping) or not isinstance(required, list):
        return schema
    if schema.keys() & {*_COMBINING, "unevaluatedProperties", "minProperties", "dependentRequired"}:
        return schema
    if any(not isinstance(key, str) or key not in declared for key in required):
        return schema
    return {**schema, "additionalProperties": schema.get("additionalProperties", False)}
