"""A JSON constraint as the `response_format` of an OpenAI-style chat completion."""

from __future__ import annotations

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from constrained_gen.automata.regular import formats
from constrained_gen.automata.regular.dialects import with_all_letters
from constrained_gen.errors import ConstraintError
from constrained_gen.schema.algebra.document import DEPENDENCIES, REFERENCES, Document, Subschema
from constrained_gen.schema.python import patterns, structure
from constrained_gen.schema.python.keys import Schema
from constrained_gen.schema.python.structure import BOUNDS, bounded_number, string_of, with_pattern
from constrained_gen.schema.specs import JsonSpec

NOTES = ("title", "description")
_TIME = r"\d\d:\d\d:\d\d(\.\d+)?"
WITHOUT_OFFSET = {"time": _TIME, "date-time": rf"\d{{4}}-\d\d-\d\dT{_TIME}"}
_BY_KEY = ("properties", "patternProperties", *DEPENDENCIES)
_NESTED = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames", "contains"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties"),
}
_INTEGER = "-?(0|[1-9][0-9]*)"
_LOST = "x-lost"  # on a schema that lacks one of its type's limits
_NARROWER = ("multi-host-uri", "name-email", "base64", "base64url")
_FORMAT_NAMES = {"datetime": "date-time", "timedelta": "duration"}

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
# From "Supported schemas" in OpenAI's guide to Structured Outputs.
_STRICT_KEYWORDS = {
    *("type", "enum", "const", "anyOf", "$ref", "$defs", *NOTES),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_STRICT_FORMATS = {
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
}
# Lookarounds, flags, and escapes that only some dialects have.
_UNPORTABLE = re.compile(r"(?<!\\)(\\\\)*(\(\?[^:]|\\[AZzapPUN]|\\u\{|\{,\d*\}|\[\^?\])")
# The API rejects quotes and line breaks in a schema's strings. Other escapes are treated alike.
_ESCAPED = re.compile(r'["\\\x00-\x1f]')


def response_format(spec: object, name: str | None = None) -> dict[str, Any]:
    """Warns of each way in which a server may promise less than the constraint does."""
    if not isinstance(spec, JsonSpec):
        raise ConstraintError(
            "A response_format holds only a JSON schema, and this constraint is of another kind. "
            "Build one with json_schema(): a regex becomes a field's pattern and a choice its "
            "enum. Tools go in the request's own `tools`."
        )
    bundle = Bundle(spec, for_server=True)
    if name is None:
        name = "_".join(_NAME.findall(bundle.schema.get("title", "")))[:64] or "response"
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"name must be 1 to 64 ASCII letters, digits, _ or -; got {name!r:.80}.")
    if bundle.loose:
        warnings.warn(
            "JSON Schema has no keyword for some of the limits, such as a date's bounds or a "
            "number's digits, so the response_format admits more than the constraint. Validate "
            "the server's replies.",
            stacklevel=3,
        )
    if bundle.has_quotes:
        warnings.warn(
            "A server cannot hold a quote to its source, so the response_format has plain strings "
            "for them. Check the server's replies with parse().",
            stacklevel=3,
        )
    if violation := next(_violations(bundle.schema), None):
        warnings.warn(
            f"The response_format is not strict, so OpenAI will not enforce it: {violation}.",
            stacklevel=3,
        )
    described = {"name": name, "schema": bundle.schema, "strict": not violation}
    return {"type": "json_schema", "json_schema": described}


class Bundle:
    """The schema in draft 2020-12, with all that it refers to under `$defs`."""

    def __init__(self, spec: JsonSpec, for_server: bool = False, keeps_quotes: bool = False):
        self._keeps_quotes = keeps_quotes
        self._keeps_letters = for_server and not spec.ascii_classes
        root, self.loose = json.loads(spec.schema), False  # whether a limit was lost
        if spec.python_type is not None:
            portable, self.loose = _portable_schema_of(spec.python_type)
            root = json.loads(json.dumps(portable))  # so that no two subschemas are one object
        self.has_quotes = False
        self._document = Document(root, json.loads(spec.documents))
        subschema = self._document.root
        # pydantic gives a recursive model as a bare reference, and OpenAI wants the object.
        if isinstance(root, dict) and self._document.keywords(subschema).keys() == {"$ref"}:
            subschema = self._document.follow(subschema, "$ref")
        self._uris = {subschema: "#"}
        self._targets: list[tuple[str, Subschema]] = []
        self._uses: Counter[str] = Counter()
        schema, definitions = self._convert(subschema), {}
        for name, target in self._targets:  # grows as it is read
            definitions[name] = self._convert(target)
        self.schema: Schema = schema if isinstance(schema, dict) else {} if schema else {"not": {}}
        if definitions:
            self.schema["$defs"] = definitions

    def _convert(self, subschema: Subschema) -> Any:
        if isinstance(subschema.contents, bool):
            return subschema.contents
        found: Schema = {}
        references = []
        for key, value in self._document.keywords(subschema).items():
            if key in REFERENCES:
                references.append({"$ref": self._uri(subschema, key)})
            elif key in _BY_KEY:
                found[key] = {name: self._child(subschema, one) for name, one in value.items()}
            else:
                found[key] = self._child(subschema, value) if key in _NESTED else value
        self._spell_numbers(found)
        if self._keeps_letters and "pattern" in found and "x-dialect" in subschema.contents:
            pattern, found["pattern"] = found["pattern"], with_all_letters(found["pattern"])
            self.loose |= pattern != found["pattern"]
        self.has_quotes |= found.get("x-quote", False)
        if not self._keeps_quotes:
            found.pop("x-quote", None)
        # A tagged union requires its tag, which the branches mostly do themselves.
        if found.keys() == {"anyOf", "required"} and self._branches_require(subschema):
            del found["required"]
        contents = subschema.contents
        notes = {key: contents[key] for key in NOTES if isinstance(contents.get(key), str)}
        if len(references) == 1 and not found:
            # OpenAI allows nothing beside a `$ref`, not even a description.
            return notes | {"anyOf": references} if notes else references[0]
        if references:
            found["allOf"] = [*references, *found.get("allOf", ())]
        return notes | _modern(found)

    def _child(self, parent: Subschema, value: Any) -> Any:
        if isinstance(value, list):
            return [self._child(parent, one) for one in value]
        if not isinstance(value, dict):
            return value
        return self._convert(Subschema(value, self._document.resolver_for(value, parent)))

    def _uri(self, subschema: Subschema, keyword: str) -> str:
        target = self._document.follow(subschema, keyword)
        if target not in self._uris:
            last = subschema.contents[keyword].split("/")[-1]
            stem = "_".join(re.findall("[a-zA-Z0-9_]+", last)) or "part"
            self._uses[stem] += 1
            name = stem if self._uses[stem] == 1 else f"{stem}-{self._uses[stem]}"
            self._uris[target] = f"#/$defs/{name}"
            self._targets.append((name, target))
        return self._uris[target]

    def _branches_require(self, subschema: Subschema) -> bool:
        def requires(branch: Any) -> bool:
            if isinstance(branch, dict) and branch.keys() == {"$ref"}:
                reference = Subschema(branch, subschema.resolver)
                branch = self._document.follow(reference, "$ref").contents
            is_direct = isinstance(branch, dict) and "$ref" not in branch
            return is_direct and {*subschema.contents["required"]} <= {*branch.get("required", ())}

        return all(map(requires, subschema.contents["anyOf"]))

    def _spell_numbers(self, node: Schema) -> None:
        """Our own keywords mean nothing to a server."""
        self.loose |= node.pop("x-string", None) is not None
        self.loose |= node.pop("x-spelling", None) is not None
        if isinstance(number := node.pop("x-number", None), dict):
            self.loose |= bool(number.keys() - {"type", "x-spelling"})
            usual = _INTEGER + ("" if number.get("type") == "integer" else r"(\.[0-9]+)?")
            rule = {"pattern": f"^(?:{number.get('x-spelling', usual)})$"}
            node |= {"allOf": [*node.get("allOf", ()), rule]} if "pattern" in node else rule


def _modern(node: Schema) -> Schema:
    """Keywords of older drafts and of OpenAPI, as draft 2020-12 spells them."""
    rest = node.pop("additionalItems", None)
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        node |= {} if rest is None else {"items": rest}
    for bound in ("minimum", "maximum"):
        flag = f"exclusive{bound.title()}"
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    for name, need in [pair for key in DEPENDENCIES for pair in node.pop(key, {}).items()]:
        key = "dependentRequired" if isinstance(need, list) else "dependentSchemas"
        if node.setdefault(key, {}).setdefault(name, need) != need:
            node.setdefault("allOf", []).append({key: {name: need}})
    for key in ("required", "prefixItems"):
        if node.get(key) == []:
            del node[key]
    if node.pop("nullable", False):
        if "type" not in node:
            return {"anyOf": [node, {"type": "null"}]}
        node["type"] = list(dict.fromkeys([*types(node), "null"]))
    return node


def types(node: Schema) -> list[str]:
    value = node.get("type", [])
    return value if isinstance(value, list) else [value]


def _portable_schema_of(python_type: Any) -> tuple[Schema, bool]:
    """A type's schema in standard keywords, and whether it lacks a limit that has no keyword."""
    losses = []

    def finish(node: Schema) -> None:
        losses.append(node.pop(_LOST, False))
        name = node.get("format")
        if isinstance(name, str) and name not in formats.KNOWN:
            # pydantic's own names mean nothing to a server.
            del node["format"]
            if is_uuid := re.fullmatch("uuid[1-8]", name):
                node["format"] = "uuid"
            losses.append(bool(is_uuid or patterns.for_format(name)) or name in _NARROWER)

    return structure.generate(python_type, _Portable, finish), any(losses)


class _Portable(structure.Structure):
    """Unlike `Narrowing`, it leaves out no valid value."""

    def decimal_schema(self, schema: Any) -> Schema:
        number = bounded_number(schema)
        lost = {_LOST: bool(schema.keys() & {"max_digits", "decimal_places"})}
        if len(number) > 1:  # a string could not keep the bounds
            return number | lost
        return {"anyOf": [number, string_of(r"-?\d+(\.\d+)?")]} | lost

    def fraction_schema(self, schema: Any) -> Schema:
        number = bounded_number(schema)
        text = string_of(r"-?\d+(\.\d+|/0*[1-9]\d*)?")
        return number if len(number) > 1 else {"anyOf": [number, text]}

    def complex_schema(self, schema: Any) -> Schema:
        return {"type": "string", _LOST: True}

    def date_schema(self, schema: Any) -> Schema:
        name, zone = _FORMAT_NAMES.get(schema["type"], schema["type"]), schema.get("tz_constraint")
        is_bounded = any(schema.get(key) is not None for key in (*BOUNDS, "now_op"))
        found = {"type": "string", _LOST: is_bounded or isinstance(zone, int)}
        if zone == "naive":  # the format would require an offset
            return with_pattern(found, WITHOUT_OFFSET[name])
        return found | {"format": name}

    datetime_schema = time_schema = timedelta_schema = date_schema

    def function_after_schema(self, schema: Any) -> Schema:
        found = super().function_after_schema(schema)
        return found | {_LOST: True} if patterns.for_byte_size(schema) else found


def _violations(root: Schema) -> Iterator[str]:
    """The rules of OpenAI's strict mode that a bundled schema breaks."""
    if root.get("type") != "object" or "anyOf" in root:
        yield "its top level is not one object. Put the value in a field of an object"
    definitions = root.get("$defs", {})
    parts = {"#": root} | {f"#/$defs/{name}": one for name, one in definitions.items()}
    nodes = [entry for pointer, part in parts.items() for entry in _walk(part, pointer)]
    for pointer, node, _ in nodes:
        yield from (f"{pointer} {fault}" for fault in _faults(node))

    keys = [key for _, node, _ in nodes for key in node.get("properties", ())]
    enums = [node["enum"] for _, node, _ in nodes if "enum" in node]
    values = [value for enum in enums for value in enum]
    constants = [node["const"] for _, node, _ in nodes if "const" in node]
    named = [*keys, *definitions, *values, *constants]
    long_enums = [_length(enum) for enum in enums if len(enum) > 250]
    for count, most, what in (
        (len(keys), 5_000, "properties"),
        (len(values), 1_000, "enum values"),
        (_length(named), 120_000, "characters of names and values"),
        (max(long_enums, default=0), 15_000, "characters in an enum of over 250 values"),
        (_depth("#", parts, {}), 10, "levels of nesting"),
    ):
        if count > most:
            yield f"it has {count:,} {what}, and the limit is {most:,}. Split the schema"


def _faults(node: Schema) -> Iterator[str]:
    for key in sorted(node.keys() - _STRICT_KEYWORDS):
        yield f"has {key!r}, which strict mode lacks. Check that on the reply instead"
    if not node.keys() & {"type", "anyOf", "$ref"}:
        yield "has no type. Give it one"
    if "object" in types(node):
        if node.get("additionalProperties") is not False or "properties" not in node:
            yield "is an open object. List its properties, and set additionalProperties to false"
        if odd := sorted(node.get("properties", {}).keys() ^ set(node.get("required", ()))):
            yield f"must require all its keys, also {odd[0]!r}. Drop the default, and allow null"
    elif odd := sorted(node.keys() & {"required", "properties", "additionalProperties"}):
        yield f"has {odd[-1]!r} outside an object. Move it into each branch"
    listed = [*node.get("enum", ()), node.get("const"), *node.get("properties", ())]
    for value in listed:
        if isinstance(value, list | dict):
            yield "lists an array or an object as a value. Describe it with a schema"
        elif isinstance(value, str) and _ESCAPED.search(value):
            yield f"has {value!r:.40}, with a quote, backslash or control character. Rename it"
    if "array" in types(node) and "items" not in node:
        yield "does not describe its items. Add `items`"
    if node.get("format", "date") not in _STRICT_FORMATS:
        yield f"has the format {node['format']!r}, which strict mode lacks. Use a pattern"
    if _UNPORTABLE.search(node.get("pattern", "")):
        yield "has a pattern with a lookaround, a flag or a rare escape. Use a plainer one"


def _walk(node: Any, pointer: str, level: int = 0) -> Iterator[tuple[str, Schema, int]]:
    """The subschemas that strict mode knows, and how many objects and arrays are open at each."""
    node = node if isinstance(node, dict) else {}
    level += bool({"object", "array"}.intersection(types(node)))
    yield pointer, node, level
    for name, child in node.get("properties", {}).items():
        yield from _walk(child, f"{pointer}/properties/{name}", level)
    for index, child in enumerate(node.get("anyOf", ())):
        yield from _walk(child, f"{pointer}/anyOf/{index}", level)
    if "items" in node:
        yield from _walk(node["items"], f"{pointer}/items", level)


def _depth(uri: str, parts: Schema, known: dict[str, int]) -> int:
    if uri not in known:
        known[uri] = 0  # recursion is allowed, and adds nothing
        known[uri] = max(
            level + (_depth(node["$ref"], parts, known) if "$ref" in node else 0)
            for _, node, level in _walk(parts[uri], uri)
        )
    return known[uri]


def _length(values: list[Any]) -> int:
    return sum(len(str(value)) for value in values)
