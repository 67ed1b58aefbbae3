"""A schema and all that it refers to, as one document that a server can read."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any

from constrained_gen.automata.regular.ecmascript import with_all_letters
from constrained_gen.schema.algebra.document import DEPENDENCIES, REFERENCES, Document, Subschema
from constrained_gen.schema.python import portable_schema_of
from constrained_gen.schema.specs import JsonSpec

Schema = dict[str, Any]

NOTES = ("title", "description")
_BY_KEY = ("properties", "patternProperties", *DEPENDENCIES)
_NESTED = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else", "propertyNames", "contains"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems"),
    *("additionalProperties", "unevaluatedProperties"),
}
_INTEGER = "-?(0|[1-9][0-9]*)"


class Bundle:
    """The schema in draft 2020-12, with all that it refers to under `$defs`."""

    def __init__(self, spec: JsonSpec, for_server: bool = False):
        self._keeps_letters = for_server and not spec.ascii_classes
        root, self.loose = json.loads(spec.schema), False  # whether a limit was lost
        if spec.python_type is not None:
            portable, self.loose = portable_schema_of(spec.python_type)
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
        self.has_quotes |= found.pop("x-quote", False)
        # A tagged union requires its tag, which the branches mostly do themselves.
        if found.keys() == {"anyOf", "required"} and self._branches_require(subschema):
            del found["required"]
        notes = {
            key: subschema.contents[key]
            for key in NOTES
            if isinstance(subschema.contents.get(key), str)
        }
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
            stem = (
                "_".join(re.findall("[a-zA-Z0-9_]+", subschema.contents[keyword].split("/")[-1]))
                or "part"
            )
            self._uses[stem] += 1
            name = stem if self._uses[stem] == 1 else f"{stem}-{self._uses[stem]}"
            self._uris[target] = f"#/$defs/{name}"
            self._targets.append((name, target))
        return self._uris[target]

    def _branches_require(self, subschema: Subschema) -> bool:
        def requires(branch: Any) -> bool:
            if isinstance(branch, dict) and branch.keys() == {"$ref"}:
                branch = self._document.follow(
                    Subschema(branch, subschema.resolver), "$ref"
                ).contents
            plain = isinstance(branch, dict) and "$ref" not in branch
            return plain and set(subschema.contents["required"]) <= set(branch.get("required", ()))

        return all(map(requires, subschema.contents["anyOf"]))

    def _spell_numbers(self, node: Schema) -> None:
        """Our own keywords mean nothing to a server."""
        self.loose |= node.pop("x-string", None) is not None
        self.loose |= node.pop("x-spelling", None) is not None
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
