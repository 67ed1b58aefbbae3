"""For each keyword, the values that satisfy it, and values that certainly fail it.

Leaving a way of failing out only narrows the output, so those that no shape can say are left out.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import reduce

from constrained_gen.automata.regular.numbers import Range
from constrained_gen.automata.regular.terms import alt, negate, words
from constrained_gen.schema.algebra.document import DEPENDENCIES, REFERENCES, Subschema
from constrained_gen.schema.algebra.reader import Reader
from constrained_gen.schema.algebra.shapes import (
    EVERYTHING,
    NEVER,
    Array,
    Atom,
    Count,
    Demand,
    Keys,
    Mode,
    Number,
    Object,
    Shape,
    Sized,
    String,
    deferred,
    demand,
    join,
    meet,
    only,
)

Shapes = list[Shape]
_Tags = set[Hashable] | None  # the only values that something can have; None if they are many

_ATOMS = {None: "null", True: "true", False: "false"}
_INTEGER = Number(whole=True)
_TOGETHER = 26  # groups of an `anyOf`'s branches; that is all of them for five branches


def matching(reader: Reader) -> Shapes:
    """The values that satisfy all keywords. An object's keys come in the keywords' order."""
    shapes, done = list(EVERYTHING), set()
    for name in reader.keywords:
        rule = _RULES.get(name)
        if rule is not None and (rule not in done or rule in _EACH):
            done.add(rule)
            shapes = reader.meet(shapes, rule(reader, name), name)
    if reader.mode is not Mode.UPPER_BOUND:
        shapes = [_with_unevaluated(reader, shape) for shape in shapes]
    if "x-quote" in reader.keywords and shapes and all(one.kind != "string" for one in shapes):
        reason = "only a string can be a quote; put it on the strings inside"
        reader.document.refuse_quote(reader.subschema, reason)
    return shapes


def failing(reader: Reader) -> Shapes:
    """Values that fail any one keyword."""
    for name in ("uniqueItems", "propertyNames"):
        if name in reader.keywords:
            reader.dropped(name, "values that fail only this keyword are not generated")
    if reader.subschema.contents.get("x-quote") is True:
        reader.dropped("x-quote", "other validators skip it, so no value counts as failing it")
    return [shape for rule in _FAILING for shape in rule(reader)]


def _type(reader: Reader, _: str) -> Shapes:
    names = reader.types()
    shapes = [shape for shape in EVERYTHING if shape.kind in names]
    return [*shapes, _INTEGER] if "integer" in names and "number" not in names else shapes


def _failing_type(reader: Reader) -> Iterator[Shape]:
    if "type" in reader.keywords:
        names = reader.types()
        for shape in EVERYTHING:
            if shape.kind not in names:
                is_fraction = shape.kind == "number" and "integer" in names
                yield Number(whole=False) if is_fraction else shape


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
            for shape in reader.expand(reader.exactly(value), reader.mode):
                if isinstance(shape, Array):
                    shapes.append(replace(shape, evaluated=0))
                elif isinstance(shape, Object):
                    shapes.append(replace(shape, unevaluated=Keys()))
    return shapes


def _failing_values(reader: Reader) -> Iterator[Shape]:
    for name in ("enum", "const"):
        if name not in reader.keywords:
            continue
        values = reader.values(name)
        for shape, atom in zip(EVERYTHING, (None, True, False), strict=False):
            if not any(value is atom for value in values):
                yield shape
        numbers = sorted({value for value in values if type(value) in (int, float)})
        for low, high in itertools.pairwise([-math.inf, *numbers, math.inf]):
            yield Number(span=Range(low, high, True, True))
        texts = (value.encode(errors="ignore") for value in values if isinstance(value, str))
        yield String(terms=(negate(words(texts)),))
        for kind, free in ((list, Array()), (dict, Object())):
            listed = (reader.exactly(value) for value in values if isinstance(value, kind))
            yield from deferred([free], *((demand(one, Mode.NEGATED),) for one in listed))


def _number(reader: Reader, _: str) -> Shapes:
    span = reduce(Range.meet, reader.bounds(), Range())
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
        if any(one.steps or one.misses or one.pending or one.whole is False for one in numbers):
            raise reader.refuse("x-number", "only a range can hold in a key")
        terms += (alt(*map(Number.term, numbers)),)
    quote = reader.subschema if "x-quote" in reader.keywords else None
    return only(String(*reader.size("Length"), terms=terms, quote=quote))


def _failing_scalar(reader: Reader) -> Iterator[Shape]:
    for span in reader.bounds():
        if span.low > -math.inf:
            yield Number(span=Range(high=span.low, high_open=not span.low_open))
        else:
            yield Number(span=Range(low=span.high, low_open=not span.high_open))
    if "multipleOf" in reader.keywords:
        yield Number(misses=(reader.keywords["multipleOf"],))
    yield from _failing_size(reader, "Length", String)
    for term in reader.string_terms(wide=True):
        yield String(terms=(negate(term),))


def _failing_size(reader: Reader, suffix: str, kind: type[Sized]) -> Iterator[Shape]:
    low, high = reader.size(suffix)
    if low:
        yield kind(high=low - 1)
    if high < math.inf:
        yield kind(low=int(high) + 1)


def _array(reader: Reader, _: str) -> Shapes:
    prefix, rest = reader.items()
    counts = []
    if "contains" in reader.keywords:
        low = reader.size("Contains")[0] if "minContains" in reader.keywords else 1
        low = low if reader.document.asserts(reader.subschema, "minContains") else max(low, 1)
        high = reader.keywords.get("maxContains", math.inf)
        subschema = reader.child("contains")
        miss = () if high == math.inf else demand(subschema, Mode.NEGATED)
        if low or high < math.inf:
            counts.append(Count(demand(subschema, reader.mode), miss, low, high))
    shape = Array(
        *reader.size("Items"),
        prefix=tuple(demand(subschema, reader.mode) for subschema in prefix),
        rest=() if rest is None else demand(rest, reader.mode),
        unique=reader.keywords.get("uniqueItems", False),
        counts=tuple(counts),
        evaluated=len(prefix) if rest is None else math.inf,
    )
    return only(shape)


def _failing_array(reader: Reader) -> Iterator[Shape]:
    yield from _failing_size(reader, "Items", Array)
    prefix, rest = reader.items()
    for index, subschema in enumerate(prefix):
        yield Array(low=index + 1, prefix=((),) * index + (demand(subschema, Mode.NEGATED),))
    if rest is not None:
        yield Array(counts=(Count(demand(rest, Mode.NEGATED), (), start=len(prefix)),))
    if "contains" in reader.keywords:
        subschema = reader.child("contains")
        miss = demand(subschema, Mode.NEGATED)
        low = int(reader.keywords.get("minContains", 1))
        if low == 1:
            yield Array(rest=miss)
        elif low:
            yield Array(counts=(Count((), miss, 0, low - 1),))
        if "maxContains" in reader.keywords:
            more = int(reader.keywords["maxContains"]) + 1
            yield Array(counts=(Count(demand(subschema, Mode.MATCH), (), more),))


def _object(reader: Reader, _: str) -> Shapes:
    names = reader.keywords.get("properties", {})
    rules = ((keys, demand(subschema, reader.mode)) for keys, subschema in reader.key_rules())
    unevaluated = Keys(None, frozenset(names), reader.key_patterns())
    shape = Object(
        *reader.size("Properties"),
        properties={name: reader.demand("properties", name) for name in names},
        required=join(reader.keywords.get("required", ())),
        blankets=tuple((keys, wanted) for keys, wanted in rules if wanted or keys.pattern),
        names=reader.demand("propertyNames") if "propertyNames" in reader.keywords else (),
        unevaluated=None if "additionalProperties" in reader.keywords else unevaluated,
    )
    return only(shape)


def _failing_object(reader: Reader) -> Iterator[Shape]:
    for name in reader.keywords.get("required", ()):
        yield Object(properties={name: NEVER})
    for name in reader.keywords.get("properties", ()):
        yield Object(properties={name: reader.demand("properties", name)}, required=(name,))
    for keys, subschema in reader.key_rules():
        if (wanted := demand(subschema, Mode.NEGATED)) != NEVER:
            yield Object(witnesses=((keys, wanted),))
    yield from _failing_size(reader, "Properties", Object)
    for name in DEPENDENCIES:
        for _, present, needed in reader.dependencies(name):
            yield from deferred([Object()], (present,), (demand(needed, Mode.NEGATED),))


def _with_unevaluated(reader: Reader, shape: Shape) -> Shape:
    """Apply `unevaluated*`, which sees what every other keyword of the subschema covered."""
    present = reader.keywords
    if isinstance(shape, Array) and "unevaluatedItems" in present and shape.evaluated < math.inf:
        wanted = reader.demand("unevaluatedItems")
        prefix = tuple(
            shape.item(index) if index < shape.evaluated else join(shape.item(index), wanted)
            for index in range(max(int(shape.evaluated), len(shape.prefix)))
        )
        return replace(shape, prefix=prefix, rest=join(shape.rest, wanted), evaluated=math.inf)
    if isinstance(shape, Object) and "unevaluatedProperties" in present and shape.unevaluated:
        rule = shape.unevaluated, reader.demand("unevaluatedProperties")
        return replace(shape, blankets=(*shape.blankets, rule), unevaluated=None)
    return shape


def _failing_unevaluated(reader: Reader) -> Iterator[Shape]:
    """A key or an item that no branch could evaluate, and that fails the keyword."""
    for name, covering in (
        ("unevaluatedProperties", ("additionalProperties",)),
        ("unevaluatedItems", ("items", "additionalItems", "contains")),
    ):
        if name not in reader.keywords or (wanted := reader.demand(name)) == NEVER:
            continue
        reader.dropped(name, "it fails only by what none of its branches evaluates")
        parts = _same_value(reader)
        rules = [part.keywords.get(key, False) for part in parts for key in covering]
        rules += [part.keywords.get(name, False) for part in parts[1:]]
        if any(rule is not False and not isinstance(rule, list) for rule in rules):
            continue
        if name == "unevaluatedItems":
            start = max(len(part.items()[0]) for part in parts)
            yield Array(counts=(Count(wanted, (), start=start),))
        else:
            named = frozenset(key for part in parts for key in part.keywords.get("properties", ()))
            keys = Keys(None, named, join(*(part.key_patterns() for part in parts)))
            yield Object(witnesses=((keys, wanted),))


def _same_value(reader: Reader) -> list[Reader]:
    """The subschema, and all that apply to the same value with it."""
    document, found, parts = reader.document, [reader.subschema], []
    for subschema in found:
        parts.append(part := Reader(document, subschema, Mode.MATCH, reader.expand))
        present = part.keywords
        inner = [one for name in ("allOf", "anyOf", "oneOf") for one in part.children(name)]
        inner += [part.child(name) for name in ("if", "then", "else") if name in present]
        inner += [document.follow(subschema, name) for name in REFERENCES if name in present]
        for name in ("dependencies", "dependentSchemas"):
            inner += [needed for _, _, needed in part.dependencies(name)]
        found += [one for one in join(inner) if one not in found and isinstance(one.contents, dict)]
    return parts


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
    branches = _BranchIndex(subschemas, reader.expand)
    shapes = []
    for index, subschema in enumerate(subschemas):
        for shape in reader.expand(subschema, Mode.MATCH):
            others = (subschemas[other] for other in branches.overlapping(shape) if other != index)
            shapes += deferred([shape], *((demand(other, Mode.NEGATED),) for other in others))
    return shapes


class _BranchIndex:
    """Which branches of a `oneOf` can overlap. Constants and tags settle most without a proof."""

    def __init__(self, branches: list[Subschema], expand: Callable[[Subschema, Mode], Shapes]):
        self._expand = expand
        self._by_kind: dict[str, list[tuple[int, Shape]]] = defaultdict(list)
        for index, subschema in enumerate(branches):
            for shape in expand(subschema, Mode.UPPER_BOUND):
                self._by_kind[shape.kind].append((index, shape))
        self._owners: dict[tuple[str, str | None], dict[Hashable, set[int]]] = {}

    def overlapping(self, shape: Shape) -> list[int]:
        """The branches that might hold a value of `shape`."""
        keys: tuple[str | None, ...] = shape.required if isinstance(shape, Object) else (None,)
        for key in keys:
            if (tags := self._tags(shape, key)) is not None:
                owners = self._index(shape.kind, key)
                return sorted(owners[None].union(*(owners[tag] for tag in tags)))
        return sorted({index for index, _ in self._by_kind[shape.kind]})

    def _index(self, kind: str, key: str | None) -> dict[Hashable, set[int]]:
        if (kind, key) not in self._owners:
            owners = self._owners[kind, key] = defaultdict(set)
            for index, shape in self._by_kind[kind]:
                tags = self._tags(shape, key)
                for tag in [None] if tags is None else tags:
                    owners[tag].add(index)
        return self._owners[kind, key]

    def _tags(self, shape: Shape, key: str | None) -> _Tags:
        if isinstance(shape, Object) and key is not None:
            for subschema, mode in shape.properties.get(key, ()):
                if mode is not Mode.NEGATED:
                    values = self._expand(subschema, Mode.UPPER_BOUND)
                    found = [self._tags(value, None) for value in values]
                    if None not in found:
                        return {tag for tags in found for tag in tags or ()}
        elif isinstance(shape, Atom):
            return {shape.kind}
        elif isinstance(shape, Number | String) and shape.values is not None:
            return {(shape.kind, value) for value in shape.values}
        return None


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


def _failing_combinator(reader: Reader) -> Iterator[Shape]:
    present = reader.keywords
    for name in REFERENCES:
        if name in present:
            yield from reader.expand(reader.document.follow(reader.subschema, name), Mode.NEGATED)
    for subschema in reader.children("allOf"):
        yield from reader.expand(subschema, Mode.NEGATED)
    for name in ("anyOf", "oneOf"):
        if name in present:
            yield from _all(*(demand(one, Mode.NEGATED) for one in reader.children(name)))
    for pair in itertools.islice(itertools.combinations(reader.children("oneOf"), 2), 45):
        yield from _all(*(demand(subschema, Mode.MATCH) for subschema in pair))
    if "not" in present:
        yield from reader.expand(reader.child("not"), Mode.MATCH)
    for name, mode in (("then", Mode.MATCH), ("else", Mode.NEGATED)):
        if "if" in present and name in present:
            yield from _all(demand(reader.child("if"), mode), reader.demand(name))


def _all(*wanted: Demand) -> Shapes:
    """The values that meet all of these, to be worked out once the rest of a shape is known."""
    return deferred(EVERYTHING, *(((entry,),) for entry in join(*wanted)))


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
_RULES = {name: rule for rule, names in _GROUPS.items() for name in names.split()}
# The other rules read all their keywords in one go.
_EACH = (_values, _reference, _dependencies)
_FAILING = (
    *(_failing_type, _failing_values, _failing_scalar, _failing_array, _failing_object),
    *(_failing_unevaluated, _failing_combinator),
)
