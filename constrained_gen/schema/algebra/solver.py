"""From the subschemas that one value must meet to its shapes, with every choice settled."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import partial

from constrained_gen import limits
from constrained_gen.concurrency import checkpoint
from constrained_gen.schema.algebra import shapes
from constrained_gen.schema.algebra.document import DEPENDENCIES, FALSE, TRUE, Document, Subschema
from constrained_gen.schema.algebra.keywords import failing, matching
from constrained_gen.schema.algebra.reader import Reader
from constrained_gen.schema.algebra.shapes import EVERYTHING, Demand, Mode, Object, Shape

_WAYS = 64  # shapes kept for one value while choices are settled; more would slow every mask
_SPARE_WAYS = 256  # for the objects of a whole schema that need more
_CHOOSING = ("oneOf", "not", "if", *DEPENDENCIES, "$ref")
_ROUNDS = 2000
_PROOF_DEPTH = 4


class Solver:
    def __init__(self, document: Document):
        self.document = document
        self._expanded: dict[tuple[Subschema, Mode], list[Shape]] = {}
        self._solved: dict[Demand, list[Shape]] = {}
        self._empty: dict[tuple[Demand, int], bool] = {}
        self._work, self._spare = 0, _SPARE_WAYS

    def solve(self, wanted: Demand) -> list[Shape]:
        if wanted not in self._solved:
            start = [shape for shape in self._shapes(wanted) if not self._is_empty(shape, 0)]
            ways = max(8, _WAYS // max(1, sum(isinstance(shape, Object) for shape in start)))
            self._solved[wanted] = [one for s in start for one in self._settle(s, ways, wanted)]
        return self._solved[wanted]

    def expand(self, subschema: Subschema, mode: Mode) -> list[Shape]:
        if subschema is TRUE or subschema is FALSE:
            return list(EVERYTHING) if (subschema is TRUE) != (mode is Mode.NEGATED) else []
        if (subschema, mode) not in self._expanded:
            # A reference that loops without entering a value adds nothing.
            self._expanded[subschema, mode] = list(EVERYTHING) if mode is Mode.UPPER_BOUND else []
            reader = Reader(self.document, subschema, mode, self.expand)
            found = failing(reader) if mode is Mode.NEGATED else matching(reader)
            if reader.keywords.get("nullable") and "type" not in reader.keywords:
                # OpenAPI's usual way to add null to a reference.
                found = [shape for shape in found if shape.kind != "null"]
                found += [] if mode is Mode.NEGATED else [EVERYTHING[0]]
            self._expanded[subschema, mode] = found
        return self._expanded[subschema, mode]

    def _shapes(
        self, wanted: Demand, start: Shape | None = None, proof: bool = False
    ) -> list[Shape]:
        found = list(EVERYTHING) if start is None else [start]
        for subschema, mode in wanted:
            if mode is not Mode.NEGATED:
                found = self._meet(found, subschema, mode)
        for subschema, mode in wanted:
            if mode is Mode.NEGATED:
                if (subschema, Mode.MATCH) in wanted or (subschema, Mode.UPPER_BOUND) in wanted:
                    return []
                found = [part for one in found for part in self._without(one, subschema, proof)]
        return found

    def _meet(self, found: list[Shape], subschema: Subschema, mode: Mode) -> list[Shape]:
        others = self.expand(subschema, mode)
        # Merging objects takes time in step with their keys.
        self._spend(len(found) * sum(1 + _size(other) // 4 for other in others), subschema)
        self._spend(len(others) * sum(_size(shape) // 8 for shape in found), subschema)
        return shapes.meet(found, others)

    def _spend(self, steps: int, subschema: Subschema) -> None:
        self._work += steps
        checkpoint()
        if self._work > limits.SOLVER_STEPS:
            names = subschema.contents if isinstance(subschema.contents, dict) else ()
            reason = "the schema combines too many alternatives; simplify its allOf, oneOf and not"
            blamed = (name for name in (*_CHOOSING, "allOf", "anyOf", *names) if name in names)
            raise self.document.refuse(subschema, next(blamed, "allOf"), reason)

    def _without(self, shape: Shape, subschema: Subschema, proof: bool) -> list[Shape]:
        """The part of `shape` that fails `subschema`: most often all of it, with no split."""
        if proof and isinstance(shape, shapes.Array | Object):
            return [shape]  # a proof may only widen, and these splits can narrow
        if self._avoids(shape, subschema):
            return [shape]
        return self._meet([shape], subschema, Mode.NEGATED)

    def _avoids(self, shape: Shape, subschema: Subschema) -> bool:
        """Whether no value of the shape can match `subschema`."""
        kind = shape.kind
        for other in self.expand(subschema, Mode.UPPER_BOUND):
            if other.kind != kind:
                continue
            self._spend(1, subschema)
            if isinstance(shape, Object) and isinstance(other, Object):
                # Only required keys can tell, so the many optional ones are never merged.
                needed = shapes.join(shape.required, other.required)
                values = (shapes.join(shape.value(n, True), other.value(n, True)) for n in needed)
                if max(len(needed), shape.low, other.low) > min(shape.high, other.high):
                    continue
                if not any(self._has_none(wanted, _PROOF_DEPTH - 1) for wanted in values):
                    return False
            elif (both := shape.meet(other)) and not self._is_empty(both, _PROOF_DEPTH):
                return False
        return True

    def _is_met(self, shape: Shape, choice: shapes.Choice) -> bool:
        """Whether the choice only asks to fail something that the shape never matches."""
        misses = (way[0][0] for way in choice if len(way) == 1 and way[0][1] is Mode.NEGATED)
        return any(self._avoids(shape, subschema) for subschema in misses)

    def _settle(self, start: Shape, ways: int, wanted: Demand) -> list[Shape]:
        done, is_whole = self._choose(start, ways)
        if not is_whole and self._spare and isinstance(start, Object):
            # A higher limit is worth its cost only if no shape is then dropped.
            more, is_whole = self._choose(start, ways + self._spare, may_cut=False)
            self._spare = max(0, self._spare + ways - len(more)) if is_whole else 0
            done = more if is_whole else done
        if not is_whole:
            subschema = wanted[0][0]
            name = next((name for name in _CHOOSING if name in subschema.contents), "allOf")
            text = f"only {ways} combinations of its alternatives are kept"
            self.document.note("narrowed", subschema, name, text)
            self.document.warn(subschema, name, f"allows less than it says: {text}")
            self.document.dropped = self.document.dropped or (subschema, name, text)
        return done

    def _choose(self, start: Shape, ways: int, may_cut: bool = True) -> tuple[list[Shape], bool]:
        """Up to `ways` shapes with no choice pending, and whether none was dropped."""
        done: list[Shape] = []
        live, is_whole = [start], True
        for _ in range(_ROUNDS):
            settled = [shape for shape in live if not _unsettled(shape)]
            done += settled
            live = [part for shape in live if shape not in settled for part in self._split(shape)]
            if live and len(done) + len(live) > ways:
                # Keep those that are nearly settled, and that force the fewest keys.
                live.sort(key=_burden)
                live, is_whole = live[: max(0, ways - len(done)) * may_cut], False
            if not live:
                break
        return done, is_whole

    def _split(self, shape: Shape) -> list[Shape]:
        if shape.pending:
            pending = list(itertools.dropwhile(partial(self._is_met, shape), shape.pending))
            rest = replace(shape, pending=tuple(pending[1:]))
            if not pending:
                return [rest]
            parts = [part for way in pending[0] for part in self._shapes(way, rest)]
            return [part for part in parts if part is rest or not self._is_empty(part, 2)]
        # "Some key fails": one that the shape names, or else one that the model does.
        assert isinstance(shape, Object)
        (keys, wanted), rest = shape.witnesses[0], replace(shape, witnesses=shape.witnesses[1:])
        names = [*shape.required, *(n for n in shape.properties if n not in shape.required)]
        names = [name for name in names if keys.holds(name, wide=False)]
        parts = shapes.meet([rest], [Object(properties={n: wanted}, required=(n,)) for n in names])
        # A key that is there anyway and may hold anything covers every other case.
        if names and names[0] in shape.required and not wanted:
            return parts[:1]
        undeclared = (*shape.undeclared, (keys, wanted))
        others = (
            value for rule, value in shape.blankets if not (rule.pattern or rule.exempt_patterns)
        )
        if not self._has_none(shapes.join(*others, *(value for _, value in undeclared)), 1):
            parts.append(replace(rest, undeclared=undeclared))
        return [part for part in parts if not self._is_empty(part, 2)]

    def _is_empty(self, shape: Shape, depth: int) -> bool:
        """Whether the shape provably has no value, looking `depth` levels down."""
        if isinstance(shape, shapes.Number | shapes.String):
            return shape.is_empty()
        if isinstance(shape, shapes.Array | Object) and shape.low > shape.high:
            return True
        inner: list[Demand] = []
        if isinstance(shape, shapes.Array):
            inner = [shape.item(index) for index in range(min(shape.low, len(shape.prefix) + 1))]
        elif isinstance(shape, Object):
            if len(shape.required) > shape.high:
                return True
            inner = [shape.value(name, certain=True) for name in shape.required] if depth else []
        return depth > 0 and any(self._has_none(wanted, depth - 1) for wanted in inner)

    def _has_none(self, wanted: Demand, depth: int) -> bool:
        if (wanted, depth) not in self._empty:
            self._empty[wanted, depth] = False
            found = self._shapes(wanted, proof=True)
            self._empty[wanted, depth] = all(self._is_empty(shape, depth) for shape in found)
        return self._empty[wanted, depth]


def _unsettled(shape: Shape) -> bool:
    return bool(shape.pending or (isinstance(shape, Object) and shape.witnesses))


def _burden(shape: Shape) -> tuple[int, ...]:
    keys = (len(shape.undeclared), len(shape.required)) if isinstance(shape, Object) else (0, 0)
    return len(shape.pending), *keys


def _size(shape: Shape) -> int:
    return len(shape.properties) if isinstance(shape, Object) else 0
