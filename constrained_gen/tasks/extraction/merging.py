"""One answer from those of a text's parts: lists are joined, and a single value has rivals."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean

from constrained_gen.engine.result import Alternative
from constrained_gen.tasks.extraction.answers import NULL, Tree, Value, values_of
from constrained_gen.tasks.extraction.replies import Found, Reply
from constrained_gen.tasks.extraction.schemas import Keys, Target

_FINALISTS = 5


def finalists(replies: list[Reply]) -> list[list[Found]]:
    """The best few answers of the parts, for each single value. The others become null."""
    found: dict[Keys, list[Found]] = defaultdict(list)
    for one in (Found(reply, value, []) for reply in replies for value in reply.values):
        if one.has_rivals:
            found[one.value.keys].append(one)
    for rivals in found.values():
        # Most parts lack a field, and then the model's words are not the text's, or not a value.
        stated = [one.value for one in rivals if one.is_stated]
        best: dict[str, Value] = {}
        for value in sorted(stated or [o.value for o in rivals], key=lambda o: -o.confidence):
            best.setdefault(value.written, value)
        kept = [*best.values()][: _FINALISTS if stated else 1]
        for value in (one.value for one in rivals if one.value not in kept):
            value.clear(1 - value.confidence)
    return [[one for one in rivals if not one.value.is_empty] for rivals in found.values()]


def merged(trees: list[Tree], target: Target, keys: Keys = ()) -> Tree:
    filled = [one for one in trees if not (isinstance(one, Value) and one.is_empty)]
    if not filled:
        empty = [one for one in trees if isinstance(one, Value)]
        least = min(empty, key=lambda one: (one.json != "[]", one.confidence))
        return replace(least, alternatives=_distinct(o for one in empty for o in one.alternatives))
    best = max(filled, key=_confidence) if len(filled) > 1 else filled[0]
    if isinstance(best, Value):
        return _with_rivals(best, [one for one in filled if isinstance(one, Value)])
    if isinstance(best, list):
        if target.type_at(keys).is_tuple:
            return best
        return _joined([one for one in filled if isinstance(one, list)], target, keys)
    objects = [one for one in filled if isinstance(one, dict)]
    if target.type_at(keys).is_union:  # the keys of two branches do not mix
        objects = [one for one in objects if one.keys() == best.keys()]
    names = [name for one in objects for name in one]
    if len(objects) > 1:
        names = [*target.type_at(keys).members, *names]
    found = {name: [one[name] for one in objects if name in one] for name in dict.fromkeys(names)}
    return {name: merged(some, target, (*keys, name)) for name, some in found.items() if some}


def completed(tree: Tree, target: Target, keys: Keys = ()) -> Tree:
    """What no part has stated is null if it may be, and so is an object that cannot do without."""
    kind = target.type_at(keys)
    if kind.is_union or not (isinstance(tree, dict) or getattr(tree, "json", "") == "{}"):
        return tree
    stated = tree if isinstance(tree, dict) else {}
    found = {name: completed(one, target, (*keys, name)) for name, one in stated.items()}
    for name in (name for name, is_required in kind.members.items() if is_required):
        if name in found and getattr(found[name], "json", "") != NULL:
            continue
        if target.type_at((*keys, name)).is_nullable:
            found.setdefault(name, _null((*keys, name), []))
        elif kind.is_optional or kind.is_nullable:
            return _null(keys, [one for one in values_of(tree) if not one.is_empty])
    return {name: found[name] for name in [*kind.members, *found] if name in found} or tree


def _null(keys: Keys, rivals: list[Value]) -> Value:
    confidence = 1 - max((one.confidence for one in rivals), default=0)
    return Value(keys, NULL, False, NULL, confidence, None, (*map(Value.as_alternative, rivals),))


def with_required(tree: Tree | None, other: Tree, target: Target, keys: Keys = ()) -> Tree:
    """Takes from `other` what the schema requires and no part has stated."""
    kind = target.type_at(keys)
    if getattr(tree, "json", "") in ("{}", None if kind.is_nullable else NULL):
        tree = None
    if not (isinstance(other, dict) and isinstance(tree, dict | None)):
        for value in values_of(other) if tree is None else ():
            value.forced, value.confidence = True, 0.0
        return other if tree is None else tree
    found = dict(tree or {})
    for name in other:
        if kind.members.get(name) or (name in found and isinstance(found[name], dict)):
            found[name] = with_required(found.get(name), other[name], target, (*keys, name))
    return {name: found[name] for name in dict.fromkeys([*kind.members, *found]) if name in found}


def _confidence(tree: Tree) -> float:
    return fmean([one.confidence for one in values_of(tree) if not one.is_empty] or [0])


def _with_rivals(best: Value, values: list[Value]) -> Value:
    if len(values) == 1:
        return best
    others = (one for value in values for one in (value.as_alternative(), *value.alternatives))
    own = json.loads(best.json)
    rivals = tuple(one for one in _distinct(others) if one.value != own)
    # The best of several answers is only as sure as its lead over the next.
    total = best.confidence + (rivals[0].confidence if rivals else 0)
    return replace(best, confidence=best.confidence**2 / max(total, 1e-12), alternatives=rivals)


def _distinct(alternatives: Iterable[Alternative]) -> tuple[Alternative, ...]:
    """The best for each value, best first."""
    found: dict[object, Alternative] = {}
    for one in sorted(alternatives, key=lambda one: -one.confidence):
        found.setdefault(one.value, one)
    return (*found.values(),)


def _joined(lists: list[list[Tree]], target: Target, keys: Keys) -> list[Tree]:
    """Parts overlap, so items at the same place are one. Equal items at two places are one too,
    unless they hold a number or a date: those are rows, such as two equal payments."""
    kind = target.type_at(keys)
    if len(lists) == 1 and not kind.is_set:
        return lists[0]
    by_place: dict[object, list[Tree]] = defaultdict(list)
    for items in lists:
        seen = Counter[object]()
        for item in items:
            place = _anchor(item) or _content(item)
            seen[place] += 1
            by_place[place, seen[place]].append(item)
    by_content: dict[object, list[Tree]] = defaultdict(list)
    for place, items in by_place.items():
        # Far into a long list, a model is sure of whatever it wrote last. A passage reads better.
        close = [one for one in items if any(value.is_from_passage for value in values_of(one))]
        item = merged(close or items, target, (*keys, 0))
        is_row = any(target.type_at(one.keys).conversion for one in values_of(item))
        by_content[place if is_row and not kind.is_set else _content(item)].append(item)
    joined = [max(items, key=_confidence) for items in by_content.values()]
    joined.sort(key=lambda item: _anchor(item) or (0, 0))
    kept = {*map(id, sorted(joined, key=_confidence, reverse=True)[: kind.most_items])}
    return [item for item in joined if id(item) in kept]


def _anchor(item: Tree) -> tuple[int, int] | None:
    """The place of its first string, or else of its longest value."""
    located = [one for one in values_of(item) if one.span]
    spans = [one.span for one in located if one.span and one.json == one.written][:1]
    return max(
        spans or [o.span for o in located if o.span], key=lambda s: s[1] - s[0], default=None
    )


def _content(item: Tree) -> object:
    if isinstance(item, Value):
        return item.json
    if isinstance(item, list):
        return tuple(map(_content, item))
    members = ((key, _content(one)) for key, one in item.items())
    return frozenset(member for member in members if member[1] != NULL)
