"""One subschema's keywords, read the same way whichever draft spelt them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from constrained_gen import limits
from constrained_gen.automata.regular import addresses, formats, moments
from constrained_gen.automata.regular.dialects import Dialect
from constrained_gen.automata.regular.numbers import Range
from constrained_gen.automata.regular.patterns import PatternError, SchemaPattern, parse
from constrained_gen.automata.regular.terms import Term
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema.algebra import shapes
from constrained_gen.schema.algebra.document import Document, Subschema
from constrained_gen.schema.algebra.shapes import EVERYTHING, Demand, Keys, Mode, Shape


class Reader:
    def __init__(
        self,
        document: Document,
        subschema: Subschema,
        mode: Mode,
        expand: Callable[[Subschema, Mode], list[Shape]],
    ):
        self.document, self.subschema, self.mode, self.expand = document, subschema, mode, expand
        self.keywords = document.keywords(subschema)
        if mode is not Mode.MATCH:
            # A keyword from another draft is enforced, but nothing may count on its failing.
            self.keywords = {
                name: value
                for name, value in self.keywords.items()
                if document.asserts(subschema, name)
                or (name.startswith("exclusive") and value is True)
            }

    def child(self, name: str, key: str | int | None = None) -> Subschema:
        return self.document.child(self.subschema, name, key)

    def children(self, name: str) -> list[Subschema]:
        return [self.child(name, index) for index in range(len(self.keywords.get(name, ())))]

    def demand(self, name: str, key: str | None = None) -> Demand:
        return shapes.demand(self.child(name, key), self.mode)

    def refuse(self, name: str, reason: str) -> UnsupportedSchema:
        return self.document.refuse(self.subschema, name, reason)

    def invent(self, schema: Any) -> Subschema:
        return self.document.invent(schema, self.subschema)

    def narrowed(self, name: str, text: str) -> None:
        if self.mode is not Mode.UPPER_BOUND:
            self.document.note("narrowed", self.subschema, name, text)

    def dropped(self, name: str, text: str) -> None:
        """Narrowed so far that a schema with values may be left with none."""
        self.narrowed(name, text)
        self.document.dropped = self.document.dropped or (self.subschema, name, text)

    def meet(self, first: list[Shape], second: list[Shape], name: str) -> list[Shape]:
        # Far past the limit, even building the product would take too long.
        too_many = len(first) * len(second) > 20 * limits.ALTERNATIVES
        met = [] if too_many else shapes.meet(first, second)
        if too_many or len(met) > limits.ALTERNATIVES:
            reason = f"it multiplies out to more than {limits.ALTERNATIVES:,} alternatives"
            raise self.refuse(name, reason)
        return met

    def choose(self, *ways: Demand) -> list[Shape]:
        """The values that meet one of the demands."""
        if self.mode is Mode.UPPER_BOUND:
            return list(EVERYTHING)
        if not self.document.uses_unevaluated:
            return shapes.deferred(EVERYTHING, ways)
        # `unevaluated*` must see each way's keys before this subschema is finished.
        found = []
        for way in ways:
            met = list(EVERYTHING)
            for subschema, mode in way:
                later = shapes.deferred(EVERYTHING, (((subschema, mode),),))
                values = later if mode is Mode.NEGATED else self.expand(subschema, mode)
                met = shapes.meet(met, values)
            found += met
        return found

    def types(self) -> set[str]:
        """Kinds of shape, and "integer"."""
        value = self.keywords["type"]
        names = set(value) if isinstance(value, list) else {value}
        if "boolean" in names:
            names |= {"true", "false"}
        return names | {"null"} if self.keywords.get("nullable") else names

    def values(self, name: str) -> list[Any]:
        return list(self.keywords[name]) if name == "enum" else [self.keywords[name]]

    def exactly(self, value: list[Any] | dict[str, Any]) -> Subschema:
        """A subschema for just this array or object."""
        schema: dict[str, Any]
        if isinstance(value, list):
            schema = {"type": "array", "minItems": len(value), "maxItems": len(value)}
            schema["prefixItems"] = [{"const": item} for item in value]
        else:
            schema = {"type": "object", "required": list(value), "maxProperties": len(value)}
            schema["properties"] = {name: {"const": item} for name, item in value.items()}
        return self.invent(schema)

    def size(self, suffix: str) -> tuple[int, float]:
        """The bounds of a pair such as `minItems` and `maxItems`."""
        low = int(self.keywords.get(f"min{suffix}", 0))
        if low > limits.SHORTEST_OUTPUT:
            reason = f"the limit on the shortest output is {limits.SHORTEST_OUTPUT:,} bytes"
            raise self.refuse(f"min{suffix}", reason)
        high = self.keywords.get(f"max{suffix}")
        return low, math.inf if high is None else int(high)

    def bounds(self) -> Iterator[Range]:
        """One half-open range per keyword. In draft 4, `exclusive*` is a flag on the bound."""
        for name in ("Minimum", "Maximum"):
            bound, strict = self.keywords.get(name.lower()), self.keywords.get(f"exclusive{name}")
            # Later drafts read the flag as the number 1, so there nothing may count on it.
            flag = strict is True and (self.mode is Mode.MATCH or self.document.draft == 4)
            for value, is_open in ((bound, flag), (strict, True)):
                if value is None or isinstance(value, bool):
                    continue
                if name == "Minimum":
                    yield Range(low=value, low_open=is_open)
                else:
                    yield Range(high=value, high_open=is_open)

    def spellings(self) -> tuple[Term, ...]:
        pattern = self.keywords.get("x-spelling")
        return () if pattern is None else (self._pattern("x-spelling", f"^(?:{pattern})$", False),)

    def string_terms(self, wide: bool) -> Iterator[Term]:
        if "pattern" in self.keywords:
            yield self._pattern("pattern", self.keywords["pattern"], wide)
        if "x-string" in self.keywords:
            try:
                yield _python_string(self.keywords["x-string"], self.document.now)
            except (ValueError, TypeError, KeyError, OverflowError):
                reason = "it is for the schemas of Python types; use format or pattern"
                raise self.refuse("x-string", reason) from None
        name = self.keywords.get("format")
        if name in formats.KNOWN:
            if name in formats.NARROWED:
                self.narrowed("format", formats.NARROWED[name])
            yield formats.format_term(name, wide)
        elif name is not None:
            text = f"{name!r} is not a known format"
            self.document.note("annotation", self.subschema, "format", text)

    def items(self) -> tuple[list[Subschema], Subschema | None]:
        """The subschemas of the first items, and that of the others."""
        tuple_form = isinstance(self.keywords.get("items"), list)
        first, others = ("items", "additionalItems") if tuple_form else ("prefixItems", "items")
        if tuple_form and "prefixItems" in self.keywords:
            raise self.refuse("items", "beside prefixItems it is one schema")
        prefix = self.children(first)
        rest = self.child(others) if others in self.keywords else None
        if prefix and rest is not None and not self.document.asserts(self.subschema, first):
            raise self.refuse(first, "in this draft, use a list in items, and additionalItems")
        return prefix, rest

    def key_patterns(self) -> tuple[SchemaPattern, ...]:
        return tuple(map(self.document.pattern, self.keywords.get("patternProperties", ())))

    def key_rules(self) -> Iterator[tuple[Keys, Subschema]]:
        """`patternProperties` and `additionalProperties`, each with the keys that it holds for."""
        patterns = self.key_patterns()
        for pattern in patterns:
            for wide in (False, True):
                self._pattern("patternProperties", pattern, wide)
            yield Keys(pattern), self.child("patternProperties", pattern)
        if "additionalProperties" in self.keywords:
            declared = frozenset(self.keywords.get("properties", ()))
            yield Keys(None, declared, patterns), self.child("additionalProperties")

    def dependencies(self, name: str) -> Iterator[tuple[Demand, Demand, Subschema]]:
        """Per key: that it is absent, that it is present, and what its presence needs."""
        for key, value in self.keywords.get(name, {}).items():
            absent = shapes.demand(self.invent({"properties": {key: False}}), Mode.MATCH)
            present = shapes.demand(self.invent({"required": [key]}), Mode.MATCH)
            is_list = isinstance(value, list)
            needed = self.invent({"required": value}) if is_list else self.child(name, key)
            yield absent, present, needed

    def _pattern(self, name: str, pattern: str, wide: bool) -> Term:
        named = self.subschema.contents.get("x-dialect") if name == "pattern" else None
        parsed = self.document.pattern(pattern, str(named) if named else None)
        if parsed.dialect is Dialect.ECMASCRIPT and re.search(r"(?<!\\)(\\\\)*\\w", pattern):
            text = r"\w is ASCII in a schema; for the letters of all scripts, write \p{L}"
            self.document.note("note", self.subschema, name, text)
        if parsed.dispute:
            self.document.warn(self.subschema, name, f"is read as Python's. {parsed.dispute}.")
        try:
            return parsed.term(wide)
        except PatternError as error:
            raise self.refuse(name, f"in {pattern!r:.80}, {error}") from None


def _python_string(rule: dict[str, Any], now: str) -> Term:
    """The texts of a Python type for which a pattern would be huge, or change with the time."""
    if rule["kind"] == "url":
        options = {name: bool(value) for name, value in rule.items() if isinstance(value, bool)}
        return addresses.url(tuple(rule["schemes"]), **options)
    if rule["kind"] in ("date", "datetime"):
        return parse(moments.within(rule, now), search=True)
    return {"email": addresses.email, "name-email": addresses.named_email}[rule["kind"]]()
