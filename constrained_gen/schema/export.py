"""A JSON constraint as the `response_format` of an OpenAI-style chat completion."""

from __future__ import annotations

import json
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from constrained_gen.errors import ConstraintError
from constrained_gen.schema import python_patterns
from constrained_gen.schema.algebra import syntax
from constrained_gen.schema.algebra.document import Document, Site, draft_of
from constrained_gen.schema.specs import JsonSpec

Schema = dict[str, Any]

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_NOTES = ("title", "description")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_BY_KEY = ("properties", "patternProperties", *_DEPENDENCIES)
_NESTED = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames", "contains"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties"),
}
_FLOAT_DIGITS = python_patterns.decimal(15, None, False)  # longer numbers are valid too
_INTEGER = "-?(0|[1-9][0-9]*)"

# From "Supported schemas" in OpenAI's guide to Structured Outputs.
_STRICT_KEYWORDS = {
    *("type", "enum", "const", "anyOf", "$ref", "$defs", *_NOTES),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_STRICT_FORMATS = {
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"),
}
_UNPORTABLE = re.compile(
    r"(?<!\\)(\\\\)*(\(\?[^:]|\\[AZz])"
)  # lookarounds, flags, Python's anchors


def response_format(spec: object, name: str | None = None) -> dict[str, Any]:
    """Warns of each way in which a server may promise less than the constraint does."""
    if not isinstance(spec, JsonSpec):
        raise ConstraintError(
            "A response_format holds only a JSON schema, and this constraint is of another kind. "
            "Build one with json_schema(): a regex becomes a field's pattern and a choice its "
            "enum. Tools go in the request's own `tools`."
        )
    bundle = _Bundle(spec)
    if name is None:
        name = "_".join(_NAME.findall(bundle.schema.get("title", "")))[:64] or "response"
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(f"name must be 1 to 64 ASCII letters, digits, _ or -; got {name!r:.80}.")
    if bundle.loose:
        warnings.warn(
            "JSON Schema cannot limit a number's digits, or the range of a number in a string, so "
            "the response_format admits more than the constraint. Validate the server's replies.",
            stacklevel=3,
        )
    if obstacle := next(_obstacles(bundle.schema), None):
        warnings.warn(
            f"The response_format is not strict, so OpenAI will not enforce it: {obstacle}.",
            stacklevel=3,
        )
    described = {"name": name, "schema": bundle.schema, "strict": not obstacle}
    return {"type": "json_schema", "json_schema": described}


class _Bundle:
    """The schema in draft 2020-12, with all that it refers to under `$defs`."""

    def __init__(self, spec: JsonSpec):
        root = json.loads(spec.schema)
        self._document = Document(root, json.loads(spec.documents))
        self._draft = draft_of(root.get("$schema", "") if isinstance(root, dict) else "")[1]
        self.loose = False  # whether a limit was lost
        site = self._document.root
        # pydantic gives a recursive model as a bare reference, and OpenAI wants the object.
        if isinstance(root, dict) and syntax.keywords(self._document, site).keys() == {"$ref"}:
            site = self._document.follow(site, "$ref")
        self._uris = {site: "#"}
        self._targets: list[tuple[str, Site]] = []
        self._uses: Counter[str] = Counter()
        schema, definitions = self._convert(site), {}
        for name, target in self._targets:  # grows as it is read
            definitions[name] = self._convert(target)
        self.schema: Schema = schema if isinstance(schema, dict) else {} if schema else {"not": {}}
        if definitions:
            self.schema["$defs"] = definitions

    def _convert(self, site: Site) -> Any:
        if isinstance(site.contents, bool):
            return site.contents
        found: Schema = {}
        references = []
        for key, value in syntax.keywords(self._document, site).items():
            if key in _REFERENCES:
                references.append({"$ref": self._uri(site, key)})
            elif key in _BY_KEY:
                found[key] = {name: self._child(site, one) for name, one in value.items()}
            elif key == "anyOf":
                # A Decimal's string form cannot keep its bounds, and adds no value to the number.
                kept = [
                    b for b in value if not (isinstance(b, dict) and b.get("x-number") in value)
                ]
                found[key] = self._child(site, kept)
            else:
                found[key] = self._child(site, value) if key in _NESTED else value
        self._spell_numbers(found)
        # A tagged union requires its tag, which the branches mostly do themselves.
        if found.keys() == {"anyOf", "required"} and self._branches_require(site):
            del found["required"]
        notes = {
            key: site.contents[key] for key in _NOTES if isinstance(site.contents.get(key), str)
        }
        if len(references) == 1 and not found:
            # OpenAI allows nothing beside a `$ref`, not even a description.
            return notes | {"anyOf": references} if notes else references[0]
        if references:
            found["allOf"] = [*references, *found.get("allOf", ())]
        return notes | _modern(found)

    def _child(self, parent: Site, value: Any) -> Any:
        if isinstance(value, list):
            return [self._child(parent, one) for one in value]
        if not isinstance(value, dict):
            return value
        resolver = parent.resolver
        if isinstance(value.get("id" if self._document.draft == 4 else "$id"), str):
            resolver = resolver.in_subresource(self._draft.create_resource(value))
        return self._convert(Site(value, resolver))

    def _uri(self, site: Site, keyword: str) -> str:
        target = self._document.follow(site, keyword)
        if target not in self._uris:
            stem = (
                "_".join(re.findall("[a-zA-Z0-9_]+", site.contents[keyword].split("/")[-1]))
                or "part"
            )
            self._uses[stem] += 1
            name = stem if self._uses[stem] == 1 else f"{stem}-{self._uses[stem]}"
            self._uris[target] = f"#/$defs/{name}"
            self._targets.append((name, target))
        return self._uris[target]

    def _branches_require(self, site: Site) -> bool:
        def requires(branch: Any) -> bool:
            if isinstance(branch, dict) and branch.keys() == {"$ref"}:
                branch = self._document.follow(Site(branch, site.resolver), "$ref").contents
            plain = isinstance(branch, dict) and "$ref" not in branch
            return plain and set(site.contents["required"]) <= set(branch.get("required", ()))

        return all(map(requires, site.contents["anyOf"]))

    def _spell_numbers(self, node: Schema) -> None:
        """Our own keywords mean nothing to a server."""
        self.loose |= node.pop("x-spelling", _FLOAT_DIGITS) != _FLOAT_DIGITS
        if isinstance(number := node.pop("x-number", None), dict):
            self.loose |= bool(number.keys() - {"type", "x-spelling"})
            plain = _INTEGER + ("" if number.get("type") == "integer" else r"(\.[0-9]+)?")
            rule = {"pattern": f"^(?:{number.get('x-spelling', plain)})$"}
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
    for name, need in [pair for key in _DEPENDENCIES for pair in node.pop(key, {}).items()]:
        key = "dependentRequired" if isinstance(need, list) else "dependentSchemas"
        if node.setdefault(key, {}).setdefault(name, need) != need:
            node.setdefault("allOf", []).append({key: {name: need}})
    for key in ("required", "prefixItems"):
        if node.get(key) == []:
            del node[key]
    if node.pop("nullable", False):
        if "type" not in node:
            return {"anyOf": [node, {"type": "null"}]}
        node["type"] = list(dict.fromkeys([*_types(node), "null"]))
    return node


def _types(node: Schema) -> list[str]:
    value = node.get("type", [])
    return value if isinstance(value, list) else [value]


def _obstacles(root: Schema) -> Iterator[str]:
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
    long_enums = [_length(enum) for enum in enums if len(enum) > 250]
    for count, most, what in (
        (len(keys), 5_000, "properties"),
        (len(values), 1_000, "enum values"),
        (
            _length([*keys, *definitions, *values, *constants]),
            120_000,
            "characters of names and values",
        ),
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
    if "object" in _types(node):
        if node.get("additionalProperties") is not False or "properties" not in node:
            yield "is an open object. List its properties, and set additionalProperties to false"
        if odd := sorted(node.get("properties", {}).keys() ^ set(node.get("required", ()))):
            yield f"must require all its keys, also {odd[0]!r}. Drop the default, and allow null"
    elif "required" in node:
        yield "has 'required' outside an object. Move it into each branch"
    if "array" in _types(node) and "items" not in node:
        yield "does not describe its items. Add `items`"
    if node.get("format", "date") not in _STRICT_FORMATS:
        yield f"has the format {node['format']!r}, which strict mode lacks. Use a pattern"
    if _UNPORTABLE.search(node.get("pattern", "")):
        yield "has a pattern with a lookaround, a flag or Python's own syntax. Use a plainer one"


def _walk(node: Any, pointer: str, level: int = 0) -> Iterator[tuple[str, Schema, int]]:
    """The subschemas that strict mode knows, and how many objects and arrays are open at each."""
    node = node if isinstance(node, dict) else {}
    level += bool({"object", "array"}.intersection(_types(node)))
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
