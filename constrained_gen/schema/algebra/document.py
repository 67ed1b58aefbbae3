"""A schema document: its draft, its references, and the keywords of each subschema."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import NoSuchResource, Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT201909, DRAFT202012

from constrained_gen.automata.regular.dialects import Dialect
from constrained_gen.automata.regular.patterns import SchemaPattern
from constrained_gen.concurrency import cached_property
from constrained_gen.errors import UnsupportedSchema
from constrained_gen.schema.pointers import pointer_to

_DRAFTS: dict[str, tuple[int, Specification[Any]]] = {
    "draft-04": (4, DRAFT4),
    "draft-06": (6, DRAFT6),
    "draft-07": (7, DRAFT7),
    "2019-09": (2019, DRAFT201909),
    "2020-12": (2020, DRAFT202012),
}
_METADATA = frozenset(
    {"$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary"}
    | {"$comment", "$defs", "definitions", "title", "description", "default", "examples"}
    | {"example", "deprecated", "readOnly", "writeOnly", "discriminator"}
    | {"x-dialect"}  # it only says how `pattern` is read
)
# The first and last draft of each keyword that is not in all of them.
_LIFETIMES = {
    keyword: drafts
    for drafts, keywords in {
        (6, 2020): "const contains propertyNames exclusiveMinimum exclusiveMaximum",
        (7, 2020): "if then else",
        (2019, 2020): "dependentRequired dependentSchemas minContains maxContains "
        "unevaluatedItems unevaluatedProperties",
        (2020, 2020): "prefixItems $dynamicRef",
        (2019, 2019): "$recursiveRef",
        (4, 7): "dependencies",
        (4, 2019): "additionalItems",
        (0, 0): "x-number x-spelling x-quote x-string",
    }.items()
    for keyword in keywords.split()
}
REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# Their value is an object whose keys are the user's names, not keywords.
BY_NAME = ("properties", "patternProperties", "$defs", "definitions", *DEPENDENCIES)
# Keywords of subschemas that can be narrowed without widening the schema that holds them.
NARROWABLE = (
    *("$defs", "definitions", "anyOf", "items", "prefixItems"),
    *("properties", "additionalProperties"),
)
_TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _are_types(value: Any) -> bool:
    return all(name in _TYPES for name in (value if isinstance(value, list) else [value]))


def _are_dependencies(value: Any) -> bool:
    return isinstance(value, dict) and all(
        isinstance(entry, dict | bool) or _are_names(entry) for entry in value.values()
    )


# Keywords, what their value must be, and the test of that.
_FORMS: tuple[tuple[str, str, Callable[[Any], bool]], ...] = (
    ("type", f"one or more of {', '.join(_TYPES)}", _are_types),
    ("const", "", lambda value: True),
    ("enum allOf anyOf oneOf prefixItems", "a list", lambda value: isinstance(value, list)),
    ("minimum maximum", "a number", _is_number),
    ("exclusiveMinimum exclusiveMaximum", "a number", lambda value: isinstance(value, int | float)),
    ("multipleOf", "a number above 0", lambda value: _is_number(value) and value > 0),
    (
        "minLength maxLength minItems maxItems minContains maxContains minProperties maxProperties",
        "a whole number from 0 up",
        lambda value: _is_number(value) and value >= 0 and value == int(value),
    ),
    (
        "x-spelling pattern format $ref $dynamicRef $recursiveRef",
        "a string",
        lambda v: isinstance(v, str),
    ),
    ("uniqueItems", "true or false", lambda value: isinstance(value, bool)),
    ("required", "a list of property names, on the object that has them", _are_names),
    ("properties patternProperties x-string", "an object", lambda value: isinstance(value, dict)),
    (
        "dependencies dependentRequired dependentSchemas",
        "an object of schemas or lists of names",
        _are_dependencies,
    ),
    ("items", "a schema", lambda value: isinstance(value, dict | bool | list)),
    (
        "not if then else contains additionalItems unevaluatedItems additionalProperties "
        "unevaluatedProperties propertyNames x-number",
        "a schema",
        lambda value: isinstance(value, dict | bool),
    ),
)
_KEYWORDS = {name: (form, fits) for names, form, fits in _FORMS for name in names.split()}

# Draft 3 and common extensions meant these as constraints, so skipping them would mislead.
_REFUSED = {
    "divisibleBy": "use multipleOf",
    "disallow": "use not",
    "formatMinimum": "use pattern",
    "formatMaximum": "use pattern",
    "formatExclusiveMinimum": "use pattern",
    "formatExclusiveMaximum": "use pattern",
}


@dataclass(frozen=True)
class Note:
    """A keyword that is not enforced to the letter."""

    kind: str  # "narrowed", "annotation", "refused", "quote" or "note"
    pointer: str
    text: str


@dataclass(eq=False)
class Subschema:
    """One subschema. Subschemas are compared by identity."""

    contents: Any
    resolver: Any = None  # None if we made it up ourselves
    origin: Subschema | None = None  # then, the subschema that it was made for


TRUE, FALSE = Subschema(True), Subschema(False)


def draft_of(uri: str) -> tuple[int, Specification[Any]]:
    return next((draft for name, draft in _DRAFTS.items() if name in uri), _DRAFTS["2020-12"])


def dialect_of(named: str | None, ascii_classes: bool) -> Dialect:
    """The dialect of a schema's pattern. `named` is the "x-dialect" beside it, if any."""
    if ascii_classes:
        return Dialect.SHARED
    return Dialect(named) if named in ("python", "rust") else Dialect.ECMASCRIPT


def reason_of(error: Exception) -> str:
    """The message without the heading that `Document.refuse` gives it."""
    keyword, pointer = getattr(error, "keyword", None), getattr(error, "pointer", None)
    return str(error).rpartition(f"Cannot enforce {keyword!r} at {pointer}: ")[2]


def subschemas(node: Any, keywords: tuple[str, ...]) -> Iterator[dict[str, Any]]:
    """The schema, and those that are nested in it under these keywords. It follows no reference."""
    if isinstance(node, list):
        for one in node:
            yield from subschemas(one, keywords)
    elif isinstance(node, dict):
        yield node
        for name in keywords:
            inner = node.get(name)
            is_by_name = name in BY_NAME and isinstance(inner, dict)
            yield from subschemas(list(node[name].values()) if is_by_name else inner, keywords)


class Document:
    def __init__(
        self,
        root: Any,
        documents: Mapping[str, Any],
        ascii_classes: bool = False,
        is_typed: bool = False,
        now: str = "",
        crawls: bool = False,
    ):
        """`ascii_classes`, `is_typed` and `now` are `JsonSpec`'s fields of those names.

        `crawls` finds all ids at once. Otherwise each reference that dangles searches for them.
        """
        self._ascii_classes, self.is_typed, self.now = ascii_classes, is_typed, now
        self._roots = {"": root, **documents}
        self._subschemas: dict[int, Subschema] = {}
        self._patterns: dict[tuple[str, str | None], SchemaPattern] = {}
        self._closest = cache(_closest_keyword)
        self._typed: dict[str, Subschema] = {}  # those that only name a type, by that type
        self._notes: list[tuple[str, Subschema, str, str]] = []  # the arguments of `note`
        self.warnings: dict[tuple[Subschema, str], str] = {}  # one for each keyword
        # The first keyword that was narrowed so far that it may leave no value, and how.
        self.dropped: tuple[Subschema, str, str] | None = None
        # Kept for the builder to raise, since a stored constraint may have it and must still load.
        self.quote_refusal: Callable[[], UnsupportedSchema] | None = None
        uri = root.get("$schema", "") if isinstance(root, dict) else ""
        self._declares_draft = bool(uri)
        if not isinstance(uri, str) or "draft-03" in uri:
            raise self.refuse(TRUE, "$schema", f"{uri!r} is not a draft from 4 to 2020-12")
        self.draft, self._specification = draft_of(uri)
        # Validators read a misspelt URI as the newest draft, in which `$ref` replaces nothing.
        self.ref_replaces = self.draft < 2019 and uri.startswith("http://json-schema.org/draft-")
        # The registry has no `retrieve`, so nothing is ever fetched.
        registry: Registry[Any] = Registry().with_resources(
            (uri, self._specification.create_resource(contents))
            for name, contents in self._roots.items()
            for uri in (name, f"./{name}")
        )
        self.root = self._subschema(root, registry.resolver(), TRUE, "$schema")
        if self.root.resolver is not None:
            # A root with an id answers to it, without a crawl of the whole document.
            resource = self._specification.create_resource(root)
            base = self._id(root).partition("#")[0]
            registry = registry.with_resource(base, resource)
            with suppress(AttributeError, TypeError, ValueError):  # from a malformed part
                registry = registry.crawl() if crawls else registry
            self.root.resolver = registry.resolver(base)

    def keywords(self, subschema: Subschema) -> dict[str, Any]:
        """The subschema's keywords that constrain values, checked for form."""
        contents, annotate = subschema.contents, partial(self.note, "annotation", subschema)
        # Before draft 2019, `$ref` replaces the whole subschema.
        replaced = "$ref" in contents and self.ref_replaces
        found: dict[str, Any] = {}
        for name, value in contents.items():
            if name in _METADATA:
                continue
            if replaced and name != "$ref":
                annotate(name, f"draft {self.draft} skips it beside $ref")
                if name == "x-quote" and value:
                    self.refuse_quote(subschema, "this draft skips it beside $ref; use allOf")
            elif name == "x-quote":
                found |= {name: value} if value is True else {}
                if not isinstance(value, bool):
                    self.refuse_quote(subschema, f"it must be true or false, not {value!r:.60}")
            elif name in _KEYWORDS:
                form, fits = _KEYWORDS[name]
                if not fits(value):
                    raise self.refuse(subschema, name, f"it must be {form}, not {value!r:.60}")
                found[name] = value
            elif name in _REFUSED:
                reason = f"it is not in drafts 4 to 2020-12; {_REFUSED[name]}"
                raise self.refuse(subschema, name, reason)
            elif name == "nullable" and not self._declares_draft:
                found[name] = value is True
            elif (meant := self._closest(name)) and _KEYWORDS[meant][1](value):
                annotate(name, f"it is no keyword; did you mean {meant!r}?")
                text = f"is no keyword, so it is not enforced. Did you mean {meant!r}?"
                self.warn(subschema, name, text)
            else:
                annotate(name, "it is not a keyword that constrains values")
        if subschema is self.root and not found and (unknown := contents.keys() - _METADATA):
            text = "is no keyword, and the schema has none: it admits any JSON"
            self.warn(subschema, min(unknown), text)
        return found

    def asserts(self, subschema: Subschema, keyword: str) -> bool:
        """Whether validators of this draft check the keyword. We enforce it even if not."""
        first, last = _LIFETIMES.get(keyword, (4, 2020))
        return subschema.resolver is None or first <= self.draft <= last

    def child(self, subschema: Subschema, keyword: str, key: str | int | None = None) -> Subschema:
        contents = subschema.contents[keyword] if key is None else subschema.contents[keyword][key]
        if subschema.resolver is None:
            return self.invent(contents, subschema)
        if key is not None and not isinstance(contents, dict | bool):
            reason = f"its entry {key!r} is {contents!r:.60}, not a schema"
            raise self.refuse(subschema, keyword, reason)
        resolver = self.resolver_for(contents, subschema)
        return self._shared(self._subschema(contents, resolver, subschema, keyword))

    def resolver_for(self, contents: Any, parent: Subschema) -> Any:
        """A nested schema that has an id resolves its references against that id."""
        if isinstance(contents, dict) and self._id(contents):
            with suppress(ValueError):  # an id that is no URI names nothing
                return parent.resolver.in_subresource(self._specification.create_resource(contents))
        return parent.resolver

    def _shared(self, subschema: Subschema) -> Subschema:
        """One subschema for all that only name a type or the same target, so each compiles once."""
        for _ in range(8):
            names = subschema.contents.keys() - _METADATA if subschema.resolver else set()
            value = subschema.contents[next(iter(names))] if len(names) == 1 else None
            if not isinstance(value, str) or not names <= {"type", "$ref"}:
                break
            if "type" in names:
                return self._typed.setdefault(value, subschema)
            subschema = self.follow(subschema, "$ref")
        return subschema

    def invent(self, contents: Any, origin: Subschema) -> Subschema:
        """A subschema that is not in the document. Its errors point to `origin`."""
        if isinstance(contents, bool):
            return TRUE if contents else FALSE
        return Subschema(contents, None, origin.origin or origin)

    def follow(self, subschema: Subschema, keyword: str) -> Subschema:
        reference = subschema.contents[keyword]
        if keyword != "$ref" and self._anchors[reference.partition("#")[2]] > 1:
            raise self.refuse(subschema, keyword, "its target depends on the path taken; use $ref")
        try:
            found = subschema.resolver.lookup(reference)
        except (Unresolvable, NoSuchResource, AttributeError, TypeError, ValueError):
            remedy = "Correct the reference"
            if not reference.startswith("#"):
                remedy = "Nothing is fetched: pass that document in documents={uri: schema}"
            reason = f"{reference!r} points to nothing in the schema. {remedy}"
            raise self.refuse(subschema, keyword, reason) from None
        return self._subschema(found.contents, found.resolver, subschema, keyword)

    def pattern(self, text: str, named: str | None = None) -> SchemaPattern:
        pattern = SchemaPattern(text, dialect_of(named, self._ascii_classes))
        return self._patterns.setdefault((text, named), pattern)

    def refuse(self, subschema: Subschema, keyword: str, reason: str) -> UnsupportedSchema:
        pointer = self.pointer(subschema, keyword)
        message = f"Cannot enforce {keyword!r} at {pointer}: {reason}."
        return UnsupportedSchema(message, keyword, pointer)

    def refuse_quote(self, subschema: Subschema, reason: str) -> None:
        if self.quote_refusal is None:
            self.quote_refusal = partial(self.refuse, subschema, "x-quote", reason)

    def note(self, kind: str, subschema: Subschema, keyword: str, text: str) -> None:
        self._notes.append((kind, subschema, keyword, text))

    def notes(self) -> list[Note]:
        """The distinct notes. Only a report needs their pointers, which take a full walk."""
        notes = (Note(kind, self.pointer(at, name), text) for kind, at, name, text in self._notes)
        return list(dict.fromkeys(notes))

    def warn(self, subschema: Subschema, keyword: str, text: str) -> None:
        message = f"{keyword!r} at {self.pointer(subschema, keyword)} {text}"
        self.warnings.setdefault((subschema, keyword), message)

    def pointer(self, subschema: Subschema, keyword: str | None = None) -> str:
        base = self._pointers.get(id((subschema.origin or subschema).contents), "")
        return base if keyword is None else base + pointer_to(keyword)

    @cached_property
    def uses_unevaluated(self) -> bool:
        return "'unevaluated" in repr(self._roots)

    def _subschema(
        self, contents: Any, resolver: Any, parent: Subschema, keyword: str
    ) -> Subschema:
        if isinstance(contents, bool):
            return TRUE if contents else FALSE
        if not isinstance(contents, dict):
            raise self.refuse(parent, keyword, f"{contents!r:.60} is not a schema; use an object")
        if id(contents) not in self._subschemas:
            self._subschemas[id(contents)] = Subschema(contents, resolver)
        return self._subschemas[id(contents)]

    def _id(self, contents: dict[str, Any]) -> str:
        if not isinstance(contents.get("id" if self.draft == 4 else "$id"), str):
            return ""
        return self._specification.id_of(contents) or ""

    @cached_property
    def _anchors(self) -> Counter[str]:
        """How often each dynamic anchor is set. A recursive one has no name."""
        nodes = [node for _, node in self._objects()]
        found = Counter(str(node["$dynamicAnchor"]) for node in nodes if "$dynamicAnchor" in node)
        found[""] = sum(node.get("$recursiveAnchor") is True for node in nodes)
        return found

    @cached_property
    def _pointers(self) -> dict[int, str]:
        return {id(node): pointer for pointer, node in self._objects()}

    def _objects(self) -> Iterator[tuple[str, dict[str, Any]]]:
        pending = [(f"{uri}#" if uri else "", root) for uri, root in self._roots.items()]
        while pending:
            pointer, node = pending.pop()
            if isinstance(node, dict):
                yield pointer, node
                pending += ((pointer + pointer_to(key), value) for key, value in node.items())
            elif isinstance(node, list):
                pending += ((f"{pointer}/{index}", value) for index, value in enumerate(node))


def _closest_keyword(name: str) -> str | None:
    """The keyword of which an unknown name looks like a misspelling."""
    known = {keyword.lower(): keyword for keyword in _KEYWORDS if keyword.isalpha()}
    close = difflib.get_close_matches(name.lower().replace("_", ""), known, n=1, cutoff=0.87)
    return known[close[0]] if close and not name.startswith(("x-", "$", "_")) else None
