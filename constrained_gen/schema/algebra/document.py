"""A schema document: its draft, its references, and where each subschema stands."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from referencing import Registry, Specification
from referencing.exceptions import NoSuchResource, Unresolvable
from referencing.jsonschema import DRAFT4, DRAFT6, DRAFT7, DRAFT201909, DRAFT202012

from constrained_gen.automata.regular.dialects import Dialect
from constrained_gen.automata.regular.patterns import SchemaPattern
from constrained_gen.errors import UnsupportedSchema

_DRAFTS: dict[str, tuple[int, Specification[Any]]] = {
    "draft-04": (4, DRAFT4),
    "draft-06": (6, DRAFT6),
    "draft-07": (7, DRAFT7),
    "2019-09": (2019, DRAFT201909),
    "2020-12": (2020, DRAFT202012),
}
METADATA = frozenset(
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
    """For a pattern with this "x-dialect" beside it, or none."""
    if ascii_classes:
        return Dialect.SHARED
    return Dialect(named) if named in ("python", "rust") else Dialect.ECMASCRIPT


class Document:
    def __init__(
        self,
        root: Any,
        documents: Mapping[str, Any],
        ascii_classes: bool = False,
        is_typed: bool = False,
        now: str = "",
    ):
        """The last three are as in `JsonSpec`."""
        self.ascii_classes, self.is_typed, self.now = ascii_classes, is_typed, now
        self._roots = {"": root, **documents}
        self._subschemas: dict[int, Subschema] = {}
        self._patterns: dict[tuple[str, str | None], SchemaPattern] = {}
        self.misspellings: dict[str, str | None] = {}  # unknown keywords, and the closest known
        # The first keyword to lose values wholesale.
        self.dropped: tuple[Subschema, str, str] | None = None
        # Kept for the builder to raise, since a stored constraint may have it and must still load.
        self.quote_refusal: tuple[Subschema, str] | None = None
        self._warnings: dict[tuple[Subschema, str], str] = {}
        self._typed: dict[str, Subschema] = {}
        self._notes: dict[tuple[Any, ...], None] = {}
        uri = root.get("$schema", "") if isinstance(root, dict) else ""
        self.declares_draft = bool(uri)
        if not isinstance(uri, str) or "draft-03" in uri:
            raise UnsupportedSchema(
                f"Cannot enforce '$schema' at /$schema: {uri!r} is not a draft from 4 to 2020-12.",
                "$schema",
                "/$schema",
            )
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
            self.root.resolver = registry.with_resource(base, resource).resolver(base)

    def asserts(self, subschema: Subschema, keyword: str) -> bool:
        """Whether validators of this draft check the keyword. We enforce it even if not."""
        first, last = _LIFETIMES.get(keyword, (4, 2020))
        return subschema.resolver is None or first <= self.draft <= last

    def child(self, subschema: Subschema, keyword: str, key: str | int | None = None) -> Subschema:
        contents = subschema.contents[keyword] if key is None else subschema.contents[keyword][key]
        if subschema.resolver is None:
            return self.invent(contents, subschema)
        if key is not None and not isinstance(contents, dict | bool):
            raise self.refuse(
                subschema, keyword, f"its entry {key!r} is {contents!r:.60}, not a schema"
            )
        resolver = subschema.resolver
        if (
            isinstance(contents, dict)
            and id(contents) not in self._subschemas
            and self._id(contents)
        ):
            resolver = resolver.in_subresource(self._specification.create_resource(contents))
        return self._shared(self._subschema(contents, resolver, subschema, keyword))

    def _shared(self, subschema: Subschema) -> Subschema:
        """One subschema for all that only name a type or the same target, so each compiles once."""
        for _ in range(8):
            names = subschema.contents.keys() - METADATA if subschema.resolver else set()
            value = subschema.contents[next(iter(names))] if len(names) == 1 else None
            if not isinstance(value, str) or not names <= {"type", "$ref"}:
                break
            if "type" in names:
                return self._typed.setdefault(value, subschema)
            subschema = self.follow(subschema, "$ref")
        return subschema

    def invent(self, contents: Any, origin: Subschema) -> Subschema:
        if isinstance(contents, bool):
            return TRUE if contents else FALSE
        return Subschema(contents, None, origin.origin or origin)

    def follow(self, subschema: Subschema, keyword: str) -> Subschema:
        reference = subschema.contents[keyword]
        if keyword != "$ref" and self._anchors(reference.partition("#")[2]) > 1:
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
        pattern = SchemaPattern(text, dialect_of(named, self.ascii_classes))
        return self._patterns.setdefault((text, named), pattern)

    def refuse(self, subschema: Subschema, keyword: str, reason: str) -> UnsupportedSchema:
        pointer = self.pointer(subschema, keyword)
        return UnsupportedSchema(
            f"Cannot enforce {keyword!r} at {pointer}: {reason}.", keyword, pointer
        )

    def refuse_quote(self, subschema: Subschema, reason: str) -> None:
        self.quote_refusal = self.quote_refusal or (subschema, reason)

    def note(self, kind: str, subschema: Subschema, keyword: str, text: str) -> None:
        self._notes[kind, subschema.origin or subschema, keyword, text] = None

    def warn(self, subschema: Subschema, keyword: str, text: str) -> None:
        self._warnings.setdefault((subschema, keyword), text)

    @property
    def warnings(self) -> list[str]:
        found = self._warnings.items()
        return [
            f"{key!r} at {self.pointer(subschema, key)} {text}" for (subschema, key), text in found
        ]

    @property
    def notes(self) -> list[Note]:
        return [
            Note(kind, self.pointer(subschema, key), text)
            for kind, subschema, key, text in self._notes
        ]

    def pointer(self, subschema: Subschema, keyword: str | None = None) -> str:
        base = self._pointers.get(id((subschema.origin or subschema).contents), "")
        return base if keyword is None else f"{base}/{_escape(keyword)}"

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

    def _anchors(self, name: str) -> int:
        wanted = ("$dynamicAnchor", name) if name else ("$recursiveAnchor", True)
        return sum(node.get(wanted[0]) == wanted[1] for _, node in self._objects())

    @cached_property
    def _pointers(self) -> dict[int, str]:
        return {id(node): pointer for pointer, node in self._objects()}

    def _objects(self) -> Iterator[tuple[str, dict[str, Any]]]:
        pending = [(f"{uri}#" if uri else "", root) for uri, root in self._roots.items()]
        while pending:
            pointer, node = pending.pop()
            if isinstance(node, dict):
                yield pointer, node
                pending += ((f"{pointer}/{_escape(key)}", value) for key, value in node.items())
            elif isinstance(node, list):
                pending += ((f"{pointer}/{index}", value) for index, value in enumerate(node))


def _escape(key: str) -> str:
    return key.replace("~", "~0").replace("/", "~1")
