"""Tools, from typed functions, pydantic models and OpenAI-style dicts."""

from __future__ import annotations

import inspect
import json
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, get_type_hints

import pydantic
from pydantic.fields import FieldInfo

from constrained_gen import limits
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import ConstraintError, UnsupportedSchema, first_line
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.specs import JsonSpec
from constrained_gen.schema.text import is_unicode

# OpenAI's name for the arguments' schema, then Anthropic's and MCP's.
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_KEYS = {"type", "name", "title", "description", "strict", *_SCHEMA_KEYS}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas", "dependencies"}
# In a docstring: the section on the arguments, and one entry of it.
_ARGUMENTS = re.compile(
    r"^( *)(?:Args|Arguments|Parameters|Attributes): *\n((?:\1 +\S.*\n?| *\n)+)", re.MULTILINE
)
_ENTRY = re.compile(r"(\w+) *(?:\([^:]*\))? *:(.*)", re.DOTALL)
_ANNOTATIONS = {"type", "title", "description", "default", "examples", "$comment"}
_KEYWORDS = {
    "object": _ANNOTATIONS | {"properties", "required", "additionalProperties"},
    "array": _ANNOTATIONS | {"items"},
    "string": _ANNOTATIONS | {"enum"},
}
_SCALARS = {"string": "", "integer": 0, "number": 0, "boolean": True, "null": None}
_DEEPEST = 12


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
        return found if isinstance(self.source, type) else _keywords_for(self.source, found)

    def listing(self) -> dict[str, Any]:
        """The tool as chat templates take it."""
        description = self.description
        if callable(self.source):
            schema = pydantic.TypeAdapter(self._typed.python_type).json_schema()
            if "$ref" in schema:  # a model that holds itself; templates look for `properties`
                schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
            schema = {k: v for k, v in schema.items() if k not in ("title", "description")}
            properties = schema.get("properties", {})
            description, described = _read_docstring(description, properties)
            for name, text in described.items():
                properties[name] = {"description": text} | properties[name]
        else:
            schema = json.loads(self.source)
        function = {"name": self.name, "description": description, "parameters": schema}
        return {"type": "function", "function": function}

    @cached_property
    def _typed(self) -> JsonSpec:
        kind = self.source if isinstance(self.source, type) else _model_of(self.source)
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
        arguments = spec(source if is_model else _model_of(source))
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
    if lists_arguments(schema):
        raise ValueError(
            f"Tool {name!r}: 'parameters' lists the arguments directly. Wrap them as "
            "{'type': 'object', 'properties': {...}}."
        )
    with blaming(name):
        arguments = spec(without_other_keys(_as_object(schema)))
    shown = json.dumps(schema, default=dict)
    return Tool(name, arguments, source.get("description") or "", shown)


def lists_arguments(schema: Mapping[str, Any]) -> bool:
    """Whether it is what belongs under `properties`."""
    return all(
        key != "properties" and isinstance(one, Mapping) and "type" in one
        for key, one in schema.items()
    )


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


def without_other_keys(schema: dict[str, Any]) -> dict[str, Any]:
    """A function fails on an argument that it does not declare."""
    declared, required = schema.get("properties"), schema.get("required", [])
    if not isinstance(declared, Mapping) or not isinstance(required, list):
        return schema
    if schema.keys() & {*_COMBINING, "unevaluatedProperties", "minProperties", "dependentRequired"}:
        return schema
    if any(not isinstance(key, str) or key not in declared for key in required):
        return schema
    return {**schema, "additionalProperties": schema.get("additionalProperties", False)}


def _model_of(function: Callable[..., Any]) -> type[pydantic.BaseModel]:
    """A model with a field for each of the function's parameters."""
    name, members = function.__name__, {}
    try:
        parameters = inspect.signature(function).parameters.values()
        # The return type plays no part, and may name what only a type checker imports.
        typed = {one.name: one.annotation for one in parameters if one.annotation is not one.empty}
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        holder = SimpleNamespace(__annotations__=typed)
        hints = get_type_hints(holder, namespace, include_extras=True)
    except (NameError, TypeError, ValueError) as error:
        raise TypeError(
            f"Tool {name!r}: its types cannot be read ({error}). Define them at the top level of "
            "the function's module."
        ) from None
    for index, one in enumerate(parameters):
        if one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
            raise TypeError(f"Tool {name!r}: {one} cannot be passed by name. Use named parameters.")
        if one.name not in hints:
            raise TypeError(f"Tool {name!r}: the parameter {one.name} has no type. Annotate it.")
        default = ... if one.default is one.empty else one.default
        members[f"field_{index}"] = hints[one.name], default
    # Fields go by alias, since pydantic reserves names that a parameter may have.
    aliases = {key: one.name for key, one in zip(members, parameters, strict=True)}
    config = pydantic.ConfigDict(alias_generator=lambda key: aliases.get(key, key))
    try:
        return pydantic.create_model(name, __config__=config, **members)  # type: ignore[call-overload,no-any-return]
    except pydantic.PydanticUserError as error:
        cause = first_line(error)
        raise UnsupportedSchema(f"A parameter's type has no JSON schema: {cause}") from error


def _keywords_for(function: Callable[..., Any], found: pydantic.BaseModel) -> dict[str, Any]:
    """The arguments that were given, and the defaults that are a `Field`, which need pydantic."""
    parameters = inspect.signature(function).parameters.values()
    return {
        one.name: getattr(found, key)
        for key, one in zip(type(found).model_fields, parameters, strict=True)
        if key in found.model_fields_set or isinstance(one.default, FieldInfo)
    }


def _read_docstring(docstring: str, names: Collection[str]) -> tuple[str, dict[str, str]]:
    """A Google-style docstring without its section on `names`, and their descriptions."""
    if re.match(r"Args: *\n\S", docstring):  # `cleandoc` has taken the indentation of such a one
        docstring = docstring.replace("\n", "\n  ")
    found = _ARGUMENTS.search(docstring)
    if found is None:
        return docstring, {}
    entries = map(_ENTRY.fullmatch, re.split(r"\n(?=\S)", textwrap.dedent(found[2]).strip()))
    described = {one[1]: " ".join(one[2].split()) for one in entries if one and one[1] in names}
    rest = (docstring[: found.start()].strip(), docstring[found.end() :].strip("\n"))
    return ("\n\n".join(filter(None, rest)) if described else docstring), described


class _NotSimple(Exception):
    pass


def simple_output(spec: JsonSpec) -> bytes | None:
    """A short instance, or None if the schema says more than types, keys and lists of strings.

    Such a schema is sure to compile. Most tools have one, and this is much quicker than compiling.
    """
    separators = (", ", ": ") if spec.whitespace == "single_line" else (",", ":")
    try:
        return json.dumps(_instance(json.loads(spec.schema), 0), separators=separators).encode()
    except _NotSimple:
        return None


def _instance(schema: Any, depth: int) -> Any:
    kind = schema.get("type") if isinstance(schema, dict) else None
    _require(isinstance(kind, str) and depth < _DEEPEST)
    _require(schema.keys() <= _KEYWORDS.get(str(kind), _ANNOTATIONS))
    if kind == "array":
        if "items" in schema:
            _instance(schema["items"], depth + 1)
        return []
    if kind == "object":
        declared, required = schema.get("properties", {}), schema.get("required", [])
        _require(isinstance(declared, dict) and _are_words(required) and _are_words(list(declared)))
        _require(declared.keys() >= set(required))
        _require(isinstance(schema.get("additionalProperties", True), bool))
        members = {key: _instance(value, depth + 1) for key, value in declared.items()}
        return {key: value for key, value in members.items() if key in required}
    if "enum" in schema:
        _require(_are_words(schema["enum"]) and bool(schema["enum"]))
        return min(schema["enum"], key=len)
    _require(kind in _SCALARS)
    return _SCALARS[str(kind)]


def _are_words(values: Any) -> bool:
    """Strings that JSON has one way to write."""
    return isinstance(values, list) and all(
        isinstance(value, str) and value.isascii() and value.isprintable() for value in values
    )


def _require(condition: bool) -> None:
    if not condition:
        raise _NotSimple
