"""Which branches of a `oneOf` can overlap. Constants and tags settle most pairs without a proof."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable

from constrained_gen.schema.algebra.document import Subschema
from constrained_gen.schema.algebra.shapes import Atom, Mode, Number, Object, Shape, String

Tags = set[Hashable] | None  # the only values that something can have; None if they are many


class BranchIndex:
    def __init__(self, branches: list[Subschema], expand: Callable[[Subschema, Mode], list[Shape]]):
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

    def _tags(self, shape: Shape, key: str | None) -> Tags:
        if isinstance(shape, Object) and key is not None:
            for subschema, mode in shape.properties.get(key, ()):
                if mode is not Mode.NEGATED:
                    found = [
                        self._tags(value, None)
                        for value in self._expand(subschema, Mode.UPPER_BOUND)
                    ]
                    if None not in found:
                        return {tag for tags in found for tag in tags or ()}
        elif isinstance(shape, Atom):
            return {shape.kind}
        elif isinstance(shape, Number | String) and shape.values is not None:
            return {(shape.kind, value) for value in shape.values}
        return None
