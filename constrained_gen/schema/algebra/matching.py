"""For each keyword, the values that satisfy it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

from constrained_gen.automata.regular.terms import alt
from constrained_gen.schema.algebra import scalars
from constrained_gen.schema.algebra.overlaps import BranchIndex
from constrained_gen.schema.algebra.reader import Reader
from constrained_gen.schema.algebra.shapes import (
    EVERYTHING,
    Array,
    Count,
    Keys,
    Mode,
    Number,
    Object,
    Shape,
    String,
    deferred,
    demand,
    join,
    meet,
    only,
)

Shapes = list[Shape]

_TOGETHER = 26  # groups of an `anyOf`'s branches; that is all of them for five branches


def matching(reader: Reader) -> Iterator[tuple[str, Shapes]]:
    """Each keyword's values, in the schema's order, which becomes the order of keys."""
    done = set()
    for name in reader.keywords:
        rule = _RULES.get(name)
        if rule is not None and (rule not in done or rule in _EACH):
            done.add(rule)
            yield name, rule(reader, name)


def with_unevaluated(reader: Reader, shapes: Shapes) -> Shapes:
    """Apply `unevaluated*`, which sees what every other keyword of the subschema covered."""

    def apply(shape: Shape) -> Shape:
        if isinstance(shape, Array) and "unevaluatedItems" in reader.keywords:
            if shape.evaluated == math.inf:
                return shape
            wanted = reader.demand("unevaluatedItems")
            prefix = tuple(
                shape.item(index) if index < shape.evaluated else join(shape.item(index), wanted)
                for index in range(max(int(shape.evaluated), len(shape.prefix)))
            )
            return replace(shape, prefix=prefix, rest=join(shape.rest, wanted), evaluated=math.inf)
        if isinstance(shape, Object) and "unevaluatedProperties" in reader.keywords:
            if shape.unevaluated is None:
                return shape
            rule = shape.unevaluated, reader.demand("unevaluatedProperties")
            return replace(shape, blankets=(*shape.blankets, rule), unevaluated=None)
        return shape

    return shapes if reader.mode is Mode.UPPER_BOUND else list(map(apply, shapes))


def _type(reader: Reader, _: str) -> Shapes:
    names = reader.types()
    shapes = [shape for shape in EVERYTHING if shape.kind in names]
    return [*shapes, _INTEGER] if "integer" in names and "number" not in names else shapes


_INTEGER = Number(whole=True)


def _values(reader: Reader, name: str) -> Shapes:
    values = reader.values(name)
    atoms = {_ATOMS[value] for value in values if value is None or isinstance(value, bool)}
    shapes = [shape for shape in EVERYTHING if shape.kind in atoms]
    if numbers := [value for value in values if type(value) in (int, float)]:
        shapes.append(Number(values=tuple(numbers)))
    if strings := [value for value in values if isinstance(value, str)]:
        shapes.append(String(values=tuple(strings)))
    for value in values:
        if isinstance(value, list | dict):
            # `const` and `enum` evaluate nothing, as far as `unevaluated*` goes.
            fresh: dict[str, Any] = (
                {"evaluated": 0} if isinstance(value, list) else {"unevaluated": Keys()}
            )
            exact = reader.expand(reader.exactly(value), reader.mode)
            shapes += (replace(shape, **fresh) for shape in exact)
    return shapes


_ATOMS = {None: "null", True: "true", False: "false"}


def _number(reader: Reader, _: str) -> Shapes:
    span = Number().span
    for part in reader.bounds():
        span = span.meet(part)
    step = reader.keywords.get("multipleOf")
    steps = () if step is None or reader.mode is Mode.UPPER_BOUND else (step,)
    is_float = reader.keywords.get("type") != "integer" and "x-spelling" not in reader.keywords
    in_floats = bool(steps) and is_float and reader.document.is_typed  # unlike an int or a Decimal
    return only(Number(span=span, steps=steps, spellings=reader.spellings(), in_floats=in_floats))


def _string(reader: Reader, _: str) -> Shapes:
    terms = tuple(reader.string_terms(wide=reader.mode is Mode.UPPER_BOUND))
    if "x-number" in reader.keywords:
        shapes = reader.expand(reader.child("x-number"), Mode.MATCH)
        numbers = [shape for shape in shapes if isinstance(shape, Number)]
        if any(
            shape.steps or shape.misses or shape.pending or shape.whole is False
            for shape in numbers
        ):
            raise reader.document.refuse(
                reader.subschema, "x-number", "only a range can hold in a key"
            )
        terms += (alt(*map(scalars.number, numbers)),)
    quote = reader.subschema if "x-quote" in reader.keywords else None
    return only(String(terms=terms, quote=quote, **reader.size("Length")))


def _array(reader: Reader, _: str) -> Shapes:
    prefix, rest = reader.items()
    counts = []
    if "contains" in reader.keywords:
        low = reader.size("Contains")["low"] if "minContains" in reader.keywords else 1
        low = low if reader.document.asserts(reader.subschema, "minContains") else max(low, 1)
        high = reader.keywords.get("maxContains", math.inf)
        subschema = reader.child("contains")
        miss = () if high == math.inf else demand(subschema, Mode.NEGATED)
        if low or high < math.inf:
            counts.append(Count(demand(subschema, reader.mode), miss, low, high))
    shape = Array(
        prefix=tuple(demand(subschema, reader.mode) for subschema in prefix),
        rest=() if rest is None else demand(rest, reader.mode),
        unique=reader.keywords.get("uniqueItems", False),
        counts=tuple(counts),
        evaluated=len(prefix) if rest is None else math.inf,
        **reader.size("Items"),
    )
    return only(shape)


def _object(reader: Reader, _: str) -> Shapes:
    names = reader.keywords.get("properties", {})
    rules = ((keys, demand(subschema, reader.mode)) for keys, subschema in reader.key_rules())
    unevaluated = Keys(None, frozenset(names), reader.key_patterns())
    shape = Object(
        properties={name: reader.demand("properties", name) for name in names},
        required=join(reader.keywords.get("required", ())),
        blankets=tuple((keys, wanted) for keys, wanted in rules if wanted or keys.pattern),
        names=reader.demand("propertyNames") if "propertyNames" in reader.keywords else (),
        unevaluated=None if "additionalProperties" in reader.keywords else unevaluated,
        **reader.size("Properties"),
    )
    return only(shape)


def _reference(reader: Reader, name: str) -> Shapes:
    return reader.expand(reader.document.follow(reader.subschema, name), reader.mode)


def _all_of(reader: Reader, name: str) -> Shapes:
    shapes = list(EVERYTHING)
    for subschema in reader.children(name):
        shapes = reader.meet(shapes, reader.expand(subschema, reader.mode), name)
    return shapes


def _any_of(reader: Reader, name: str) -> Shapes:
    subschemas = reader.children(name)
    branches = [reader.expand(subschema, reader.mode) for subschema in subschemas]
    if reader.mode is Mode.MATCH and reader.document.uses_unevaluated:
        # Every branch that matches evaluates its keys, so a value may need several at once.
        naming = [objects for shapes in branches if (objects := list(filter(_evaluates, shapes)))]
        sizes = sorted(range(2, len(naming) + 1), key=lambda size: size not in (2, len(naming)))
        groups = (group for size in sizes for group in itertools.combinations(naming, size))
        few = (one for one in itertools.islice(groups, _TOGETHER) if math.prod(map(len, one)) < 5)
        branches += [reduce(meet, group) for group in few]
    return list(join(*branches))


def _evaluates(shape: Shape) -> bool:
    return isinstance(shape, Object) and shape.unevaluated != Keys()


def _one_of(reader: Reader, name: str) -> Shapes:
    if reader.mode is Mode.UPPER_BOUND:
        return _any_of(reader, name)
    subschemas = reader.children(name)
    branches = BranchIndex(subschemas, reader.expand)
    shapes = []
    for index, subschema in enumerate(subschemas):
        for shape in reader.expand(subschema, Mode.MATCH):
            others = (subschemas[other] for other in branches.overlapping(shape) if other != index)
            shapes += deferred([shape], *((demand(other, Mode.NEGATED),) for other in others))
    return shapes


def _not(reader: Reader, name: str) -> Shapes:
    if reader.mode is Mode.UPPER_BOUND:
        return list(EVERYTHING)
    return deferred(EVERYTHING, (demand(reader.child(name), Mode.NEGATED),))


def _conditional(reader: Reader, _: str) -> Shapes:
    then, otherwise = (reader.demand(n) if n in reader.keywords else () for n in ("then", "else"))
    if not (then or otherwise or reader.document.uses_unevaluated):
        return list(EVERYTHING)
    test = reader.child("if")
    return reader.choose(
        join(demand(test, Mode.MATCH), then), join(demand(test, Mode.NEGATED), otherwise)
    )


def _dependencies(reader: Reader, name: str) -> Shapes:
    objects = [shape for shape in EVERYTHING if isinstance(shape, Object)]
    shapes: Shapes = list(objects)
    for absent, present, needed in reader.dependencies(name):
        either = reader.choose(absent, join(present, demand(needed, Mode.MATCH)))
        shapes = reader.meet(shapes, meet(objects, either), name)
    return [*shapes, *(shape for shape in EVERYTHING if shape not in objects)]


_GROUPS: dict[Callable[[Reader, str], Shapes], str] = {
    _type: "type",
    _values: "enum const",
    _number: "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf x-spelling",
    _string: "minLength maxLength pattern format x-number x-quote x-string",
    _array: "items prefixItems minItems maxItems uniqueItems contains",
    _object: "properties patternProperties additionalProperties required propertyNames "
    "minProperties maxProperties",
    _reference: "$ref $dynamicRef $recursiveRef",
    _all_of: "allOf",
    _any_of: "anyOf",
    _one_of: "oneOf",
    _not: "not",
    _conditional: "if",
    _dependencies: "dependencies dependentRequired dependentSchemas",
}
_RULES: dict[str, Callable[[Reader, str], Any]] = {
    name: rule for rule, names in _GROUPS.items() for name in names.split()
}
# The other rules read all their keywords in one go.
_EACH = (_values, _reference, _dependencies)
