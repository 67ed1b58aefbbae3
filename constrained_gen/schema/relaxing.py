"""As much of a tool's schema as can be enforced, and a list of the rest."""

from __future__ import annotations

import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from constrained_gen.errors import ConstraintError
from constrained_gen.schema.algebra.document import REFERENCES, reason_of
from constrained_gen.schema.lowering import schema_language
from constrained_gen.schema.pointers import pointer_to
from constrained_gen.schema.repair import IN_PLACE, INSIDE, ONLY_ONE, Node, Repair, Rule
from constrained_gen.schema.sources import json_spec
from constrained_gen.schema.tools import without_other_keys

Check = Callable[[Mapping[str, Any]], object]

# Of rules that conflict, the one that comes last here is dropped. None stands for all others.
_RANKS: tuple[tuple[str | None, ...], ...] = (
    ("properties", "items", "prefixItems", *REFERENCES),
    ("type",),
    ("required",),
    ("allOf", "anyOf", "oneOf"),
    ("enum", "const"),
    (None,),
    ("not", "if", "dependencies", "dependentRequired", "dependentSchemas", ONLY_ONE),
)
_RANK = {name: rank for rank, names in enumerate(_RANKS) for name in names}
# If a subschema of these accepts more, the whole may accept less, unless this rule goes too.
_INVERTING = {
    "not": ("not", None),
    "if": ("if", None),
    "oneOf": ("oneOf", ONLY_ONE),
    "contains": ("maxContains", None),
}
# Without the first, the second would hold for more keys or items.
_REST = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}
_EVALUATING = {None, *IN_PLACE, *INSIDE} - {"not", "propertyNames", "dependentRequired"}
_NESTING = 30  # subschemas; deeper ones move to `$defs`
_DEPENDENT = "it depends on a part that is not enforced"


class Unenforced(NamedTuple):
    pointer: str  # into the schema as it was given
    keyword: str | None  # None if what is there is no schema at all
    reason: str


def relaxed(
    schema: Mapping[str, Any], check: Check, seconds: float = 2.0
) -> tuple[dict[str, Any], list[Unenforced]]:
    """Parameters that pass `check` and accept all that `schema` meant, and what they leave out.

    `check` raises if parameters cannot be enforced. Its error is raised only if it refuses even an
    object with no rules. After `seconds` of CPU time, the search for the very rules that conflict
    ends, and whole kinds of rule are dropped. The result has no descriptions, so a prompt should
    show `schema`.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about schemas that are only tried
        repair = Repair(schema)
        root, dropped = repair.root, dict(repair.faults)

        def whole(omitted: Collection[Rule]) -> _Written:
            return _Written(root, omitted, repair.header).as_parameters()

        if _failure(check, whole(dropped)):
            # A value's own keywords are quick to try, so many faults cost no more than one each.
            deadline = time.process_time() + seconds / 2
            required = _required(root)
            for node in reversed(whole(dropped).nodes):
                if time.process_time() < deadline and any(_rank(one) > 1 for one in node.rules):
                    part = partial(_Written, node, header=repair.header, is_shallow=True)
                    with suppress(ConstraintError):  # the search of the whole will see to it
                        _drop(dropped, part, partial(_lower, node in required), deadline)
            _drop(dropped, whole, check, deadline + seconds / 2)
    written = whole(dropped)
    reasons = written.dependent | dropped
    if repair.is_closed_by_us:
        reasons.pop(Rule(root, "additionalProperties"), None)
    return written.schema, sorted(
        (_named(*one) for one in reasons.items()), key=lambda n: n.pointer
    )


def _drop(
    dropped: dict[Rule, str],
    write: Callable[[Collection[Rule]], _Written],
    check: Check,
    deadline: float,
) -> None:
    """Adds rules to `dropped` until `check` passes."""
    while error := _failure(check, written := write(dropped)):
        every = [rule for node in written.nodes for rule in node.rules]
        rules = sorted((rule for rule in every if rule not in dropped), key=_rank)
        if not rules:
            raise error
        blamed = written.blamed(error, rules)
        if blamed is None:
            # Bisect for the first rule that fails together with those before it.
            gone, low, high = set(every).difference(rules), 0, len(rules) - 1
            while low < high and time.process_time() < deadline:
                middle = (low + high) // 2
                if found := _failure(check, write({*gone, *rules[middle + 1 :]})):
                    high, error = middle, found
                else:
                    low = middle + 1
            blamed = rules[high]
        if time.process_time() < deadline:
            dropped[blamed] = _reason(error)
        elif written.is_shallow:
            return
        else:
            last = (rule for rule in rules if _rank(rule) == _rank(rules[-1]))
            dropped |= dict.fromkeys(last, "the schema took too long to compile with it")


def _failure(check: Check, written: _Written) -> Exception | None:
    try:
        check(written.schema)
    except Exception as error:  # an engine may raise anything
        return error
    return None


def _lower(is_required: bool, schema: Mapping[str, Any]) -> None:
    """A value that is not required may be impossible. Then it is never written."""
    value = dict(schema)
    if not is_required:
        value["items"] = {"$ref": value.pop("$ref")}
    schema_language(json_spec(value))


def _required(root: Node) -> set[Node]:
    """The subschemas that every value must meet somewhere."""

    def needs(node: Node) -> Iterable[Node]:
        declared = node.keywords.get("properties", {})
        found = [declared.get(key) for key in node.keywords.get("required", ())]
        names = {"allOf", *REFERENCES, *(["items"] if node.keywords.get("minItems") else [])}
        found += [child for name, child in node.children if name in names]
        return (one for one in found if isinstance(one, Node))

    return set(_closure([root], needs))


def _closure(start: Iterable[Node], step: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found = list(seen := dict.fromkeys(start))
    for node in found:  # grows as it is read
        new = dict.fromkeys(one for one in step(node) if one not in seen)
        seen |= new
        found += new
    return found


def _rank(rule: Rule) -> int:
    name = rule.key if rule.keyword == "oneOf" and rule.key else rule.keyword
    return _RANK.get(name, _RANK[None])


def _reason(error: Exception) -> str:
    """Without pointers, which are into the schema that was tried."""
    if getattr(error, "pointer", None) is not None and not getattr(error, "keyword", None):
        return "no value fits both it and the other keywords"
    return reason_of(error).rstrip(".")


def _named(rule: Rule, reason: str) -> Unenforced:
    node, keyword, key = rule
    pointer = node.pointer + (pointer_to(keyword) if keyword else "")
    if keyword == "patternProperties" and key is not None:
        pointer += pointer_to(key)
    elif key is not None:
        lost = "several branches may match" if keyword == "oneOf" else f"{key!r} may be missing"
        reason = f"{lost}, since {reason}"
    return Unenforced(pointer, keyword, reason)


class _Written:
    """The schema of `top` without the `omitted` rules, nor those that would then accept less.

    If `is_shallow`, it is also without the subschemas of the values inside.
    """

    def __init__(
        self, top: Node, omitted: Collection[Rule], header: dict[str, Any], is_shallow: bool = False
    ):
        self._omitted, self.is_shallow = omitted, is_shallow
        self.nodes = _closure([top], lambda node: (child for _, child in self._children(node)))
        self.dependent: dict[Rule, str] = {}
        self._find_dependent()
        self._places: dict[str, Node] = {}
        self._names: dict[Node, int] = {}
        self._targets: list[Node] = []
        self.schema: dict[str, Any] = header | (
            self._reference(top) if is_shallow else self._schema(top, "", 0)
        )
        for name, node in enumerate(self._targets):  # grows as it is read
            definitions = self.schema.setdefault("$defs", {})
            definitions[f"{name}"] = self._schema(node, f"/$defs/{name}", 0)

    def as_parameters(self) -> _Written:
        self.schema["type"] = "object"
        if without_other_keys(self.schema) != self.schema:  # what kept it open has been dropped
            self.schema["additionalProperties"] = True
        return self

    def blamed(self, error: Exception, rules: list[Rule]) -> Rule | None:
        """The rule that the error names, unless much would go with it."""
        place, keyword = getattr(error, "pointer", None) or "", getattr(error, "keyword", None)
        node = self._places.get(place.rpartition("/")[0])
        named = [rule for rule in rules if rule.node is node and rule.keyword == keyword]
        is_plain = keyword not in ("type", "properties", "required", "patternProperties")
        return named[-1] if named and is_plain else None

    def _children(self, node: Node) -> list[tuple[str, Node]]:
        return [
            (name, child)
            for name, child in node.children
            if Rule(node, name) not in self._omitted and not (self.is_shallow and name in INSIDE)
        ]

    def _is_kept(self, rule: Rule) -> bool:
        return rule not in self._omitted and rule not in self.dependent

    def _find_dependent(self) -> None:
        parents: dict[Node, list[tuple[str, Node]]] = defaultdict(list)
        for node in self.nodes:
            for name, child in self._children(node):
                parents[child].append((name, node))

        def depends(node: Node, keyword: str, key: str | None = None) -> None:
            if keyword in node.keywords and Rule(node, keyword) not in self._omitted:
                self.dependent[Rule(node, keyword, key)] = _DEPENDENT

        lost = [rule for node in self.nodes for rule in node.rules if rule in self._omitted]
        cut = [node for node in self.nodes if len(self._children(node)) < len(node.children)]
        changed = [*cut, *(rule.node for rule in lost)]
        for node in _closure(changed, lambda node: (parent for _, parent in parents[node])):
            for name, parent in parents[node]:
                if name in _INVERTING:
                    depends(parent, *_INVERTING[name])
        for node, keyword, _ in lost:
            if keyword in _REST:
                depends(node, _REST[keyword])
        # `unevaluated*` would take over the keys and items that a lost rule has covered.
        bare = [rule.node for rule in [*lost, *self.dependent] if rule.keyword in _EVALUATING]
        for node in _closure(bare, lambda n: (one for name, one in parents[n] if name in IN_PLACE)):
            depends(node, "unevaluatedProperties")
            depends(node, "unevaluatedItems")

    def _reference(self, node: Node) -> dict[str, Any]:
        if node not in self._names:
            self._names[node] = len(self._targets)
            self._targets.append(node)
        return {"$ref": f"#/$defs/{self._names[node]}"}

    def _schema(self, node: Node, place: str, depth: int) -> dict[str, Any]:
        if depth > _NESTING:
            return self._reference(node)
        self._places[place] = node

        def write(name: str, value: Any, at: str) -> Any:
            if isinstance(value, list):
                return [write(name, one, f"{at}/{index}") for index, one in enumerate(value)]
            if isinstance(value, dict):
                return {key: write(name, one, at + pointer_to(key)) for key, one in value.items()}
            if not isinstance(value, Node):
                return value
            if name in REFERENCES:
                return self._reference(value)
            return (self.is_shallow and name in INSIDE) or self._schema(value, at, depth + 1)

        found: dict[str, Any] = {}
        for name, value in node.keywords.items():
            if name == "required":
                value = [key for key in value if self._is_kept(Rule(node, name, key))]
            elif name == "patternProperties":
                value = {k: one for k, one in value.items() if self._is_kept(Rule(node, name, k))}
            if not self._is_kept(Rule(node, name)):
                if name == "additionalProperties" and (others := self._other_values(node)):
                    found[name] = {"anyOf": write(name, others, f"{place}/{name}/anyOf")}
            elif name == "allOf":
                found[name] = [*write(name, value, f"{place}/{name}"), *found.get(name, ())]
            elif name in REFERENCES:
                found.setdefault("allOf", []).append(write(name, value, ""))
            elif name == "oneOf" and not self._is_kept(Rule(node, name, ONLY_ONE)):
                branches = write(name, value, f"{place}/{name}")
                found.setdefault("allOf", []).append({"anyOf": branches})
            elif name in IN_PLACE or name in INSIDE:
                found[name] = write(name, value, f"{place}/{name}")
            else:
                found[name] = value
        if not self._is_kept(Rule(node, "minContains")):
            found["minContains"] = 0  # the default is 1
        is_reference = depth and "allOf" in found and isinstance(node.keywords.get("$ref"), Node)
        is_reference = is_reference and len(node.keywords) == 1
        return found["allOf"][0] if is_reference else found

    def _other_values(self, node: Node) -> list[Any]:
        """What an undeclared key may hold, when some patterns no longer tell keys apart."""
        whole = (Rule(node, name) for name in (*_REST, "additionalProperties"))
        if any(rule in self._omitted for rule in whole):
            return []
        patterns = node.keywords["patternProperties"].items()
        lost = (
            one for key, one in patterns if Rule(node, "patternProperties", key) in self._omitted
        )
        return [node.keywords["additionalProperties"], *lost]
