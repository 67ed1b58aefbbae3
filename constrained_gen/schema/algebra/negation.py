"""For each keyword, values that certainly fail it. Failing any one fails the schema.

Leaving a way of failing out only narrows the output, so those that no shape can say are left out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from constrained_gen.automata.regular.numbers import Range
from constrained_gen.automata.regular.terms import negate, words
from constrained_gen.schema.algebra.reader import Reader
from constrained_gen.schema.algebra.shapes import (
    EVERYTHING,
    NEVER,
    Array,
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
)

_LEFT_OUT = ("uniqueItems", "propertyNames")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


def negated(reader: Reader) -> list[Shape]:
    for name in _LEFT_OUT:
        if name in reader.keywords:
            reader.dropped(name, "values that fail only this keyword are not generated")
    if reader.subschema.contents.get("x-quote") is True:
        reader.dropped("x-quote", "other validators skip it, so no value counts as failing it")
    parts = (_types, _values, _scalars, _arrays, _objects, _unevaluated, _logic)
    return [shape for part in parts for shape in part(reader)]


def _all(*wanted: Demand) -> list[Shape]:
    return deferred(EVERYTHING, *((((entry,),)) for entry in join(*wanted)))


def _types(reader: Reader) -> Iterator[Shape]:
    if "type" in reader.keywords:
        names = reader.types()
        for shape in EVERYTHING:
            if shape.kind not in names:
                yield (
                    Number(whole=False) if shape.kind == "number" and "integer" in names else shape
                )


def _values(reader: Reader) -> Iterator[Shape]:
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
            subschemas = (reader.exactly(value) for value in values if isinstance(value, kind))
            yield from deferred(
                [free], *((demand(subschema, Mode.NEGATED),) for subschema in subschemas)
            )


def _sizes(reader: Reader, suffix: str, kind: type[Sized]) -> Iterator[Shape]:
    size = reader.size(suffix)
    if size["low"]:
        yield kind(high=size["low"] - 1)
    if size["high"] < math.inf:
        yield kind(low=size["high"] + 1)


def _scalars(reader: Reader) -> Iterator[Shape]:
    for span in reader.bounds():
        if span.low > -math.inf:
            yield Number(span=Range(high=span.low, high_open=not span.low_open))
        else:
            yield Number(span=Range(low=span.high, low_open=not span.high_open))
    if "multipleOf" in reader.keywords:
        yield Number(misses=(reader.keywords["multipleOf"],))
    yield from _sizes(reader, "Length", String)
    for term in reader.string_terms(wide=True):
        yield String(terms=(negate(term),))


def _arrays(reader: Reader) -> Iterator[Shape]:
    yield from _sizes(reader, "Items", Array)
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


def _objects(reader: Reader) -> Iterator[Shape]:
    for name in reader.keywords.get("required", ()):
        yield Object(properties={name: NEVER})
    for name in reader.keywords.get("properties", ()):
        yield Object(properties={name: reader.demand("properties", name)}, required=(name,))
    for keys, subschema in reader.key_rules():
        if (wanted := demand(subschema, Mode.NEGATED)) != NEVER:
            yield Object(witnesses=((keys, wanted),))
    yield from _sizes(reader, "Properties", Object)
    for name in ("dependencies", "dependentRequired", "dependentSchemas"):
        for _, present, needed in reader.dependencies(name):
            yield from deferred([Object()], (present,), (demand(needed, Mode.NEGATED),))


def _unevaluated(reader: Reader) -> Iterator[Shape]:
    """A key or an item that no branch could evaluate, and that fails the keyword."""
    for name, covering in (
        ("unevaluatedProperties", ("additionalProperties",)),
        ("unevaluatedItems", ("items", "additionalItems", "contains")),
    ):
        if name not in reader.keywords or (wanted := reader.demand(name)) == NEVER:
            continue
        reader.dropped(name, "it fails only by what none of its branches evaluates")
        parts = _in_place(reader)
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


def _in_place(reader: Reader) -> list[Reader]:
    """The subschema, and all that apply to the same value with it."""
    document, found, parts = reader.document, [reader.subschema], []
    for subschema in found:
        parts.append(part := Reader(document, subschema, Mode.MATCH, reader.expand))
        present = part.keywords
        inner = [one for name in ("allOf", "anyOf", "oneOf") for one in part.children(name)]
        inner += [part.child(name) for name in ("if", "then", "else") if name in present]
        inner += [document.follow(subschema, name) for name in _REFERENCES if name in present]
        for name in ("dependencies", "dependentSchemas"):
            inner += [needed for _, _, needed in part.dependencies(name)]
        found += [one for one in join(inner) if one not in found and isinstance(one.contents, dict)]
    return parts


def _logic(reader: Reader) -> Iterator[Shape]:
    present = reader.keywords
    for name in _REFERENCES:
        if name in present:
            yield from reader.expand(reader.document.follow(reader.subschema, name), Mode.NEGATED)
    for subschema in reader.children("allOf"):
        yield from reader.expand(subschema, Mode.NEGATED)
    for name in ("anyOf", "oneOf"):
        if name in present:
            yield from _all(
                *(demand(subschema, Mode.NEGATED) for subschema in reader.children(name))
            )
    for pair in itertools.islice(itertools.combinations(reader.children("oneOf"), 2), 45):
        yield from _all(*(demand(subschema, Mode.MATCH) for subschema in pair))
    if "not" in present:
        yield from reader.expand(reader.child("not"), Mode.MATCH)
    for name, mode in (("then", Mode.MATCH), ("else", Mode.NEGATED)):
        if "if" in present and name in present:
            yield from _all(demand(reader.child("if"), mode), reader.demand(name))
