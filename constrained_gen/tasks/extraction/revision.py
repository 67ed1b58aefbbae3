"""One extracted answer, looked at again: values that the mask forced, and fields that the text does
or does not support. Each change is checked against the whole schema before it is kept."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from typing import NamedTuple

from constrained_gen.engine.encoding import EncodedRequest
from constrained_gen.engine.fields import Spans
from constrained_gen.engine.result import Field, Result
from constrained_gen.errors import ConstraintError
from constrained_gen.schema.pointers import Leaf, edited, keys_of, leaves, pointer_to
from constrained_gen.schema.view import Form, SchemaView
from constrained_gen.tasks.extraction import conversions
from constrained_gen.tasks.extraction.grounding import Evidence, Path, is_placeholder, path_of

VALUE_ENDS = ['",', '"}', '"]', '"\n', ', "', "}", "]"]
VALUE_TOKENS = 48

_MOST_PROBES = 32  # of either kind, for one answer
_ADDED = 0.7  # the confidence that a value needs to join the answer
_SURE = 0.7  # with this much, two fields may share words
_ALIKE = 0.6  # of a value under the mask, to the one written freely
_FIRST_GROUP = re.compile(r"(?<![\d,])\d{1,3}(?=,\d)")
_FREE_VALUE = re.compile(
    r'\s*("(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"|[^"\[\]{}\n]+?(?=,\s|,"|[\]}\n]|$))'
)


Target = Leaf | str
"""A value of the answer, or a key that the outermost object lacks."""


class Rules(NamedTuple):
    """What is known of a schema's fields."""

    view: SchemaView
    copied: dict[Path, bool]  # as the examples show
    is_instructed: bool
    has_any_order: bool


class Value(NamedTuple):
    json: str | None  # None: it is left out
    field: Field

    @property
    def text(self) -> str:
        return str(json.loads(self.json) if self.json and self.json[0] == '"' else self.json)


class Comparison(NamedTuple):
    """Whole values to be ranked, after the answer up to there."""

    leaf: Leaf
    opening: str
    values: list[str]
    continuations: tuple[str, ...]


class Revision:
    """The model continues each of `openings` freely, and then ranks `comparisons`."""

    def __init__(self, row: EncodedRequest, result: Result, rules: Rules, is_text_only: bool):
        self._row, self._result, self._rules = row, result, rules
        self._data, self._evidence = result.text.encode(), Evidence(row.source or "")
        self._first_groups = {*_FIRST_GROUP.findall(f"{row.source} {result.reasoning}")}
        self._leaves = list(leaves(self._data))
        self._first = {
            leaf: Value(self._data[leaf.start : leaf.end].decode(), result.fields[leaf.pointer])
            for leaf in self._leaves
        }
        # For each leaf that is to change, and each key that is to be added: values, best first.
        self._changes: dict[Target, list[Value]] = {}
        self._added: set[Target] = set()
        self._forced = [leaf for leaf in self._leaves if self._was_forced(leaf)][:_MOST_PROBES]
        self._is_text_only = is_text_only
        for leaf in self._leaves if is_text_only else ():
            self._drop_unless_supported(leaf, self._first[leaf])
        self._missing = self._missing_keys() if is_text_only else []
        self.comparisons: list[Comparison] = []

    @property
    def openings(self) -> list[str]:
        alone = ("{" + json.dumps(key, ensure_ascii=False) + ":" for key in self._missing)
        return [*(self._data[: leaf.after].decode() for leaf in self._forced), *alone]

    def note_free_values(self, results: list[Result]) -> None:
        values = list(map(self._free_value, results))
        for leaf, value in zip(self._forced, values, strict=False):
            if value:
                self._repair(leaf, value)
        present = {leaf.pointer: leaf for leaf in self._leaves}
        for key, value in zip(self._missing, values[len(self._forced) :], strict=True):
            is_likely = value and value.json != "null" and value.field.confidence >= _ADDED
            if value and is_likely and not is_placeholder(value.text):
                found = conversions.source_spelling(value.text, self._evidence.source)
                if found is not None:
                    target = present.get(pointer_to(key), key)
                    self._added.add(target)
                    added = self._string(found, value.field.confidence)
                    self._changes[target] = [added, *self._changes.get(target, ())]

    def note_ranking(self, comparison: Comparison, shares: list[float]) -> None:
        ranked = sorted(zip(shares, comparison.values, strict=True), key=lambda pair: -pair[0])
        best = [Value(value, Field(share, True)) for share, value in ranked[:3]]
        self._changes[comparison.leaf] = best

    def result(self) -> Result:
        if self._is_text_only:
            self._drop_rivals()
        kept: dict[Target, Value] = {}
        self._revised = self._result
        self._keep_valid(list(self._changes), kept)
        return replace(self._revised, fields=self._fields(kept, self._revised.text.encode()))

    def _form(self, pointer: str) -> Form:
        return self._rules.view.form(keys_of(pointer))

    def _was_forced(self, leaf: Leaf) -> bool:
        """Where the budget cut a text short, there is nothing to mend."""
        first = self._first[leaf]
        # Before a last brace, the comma of 1,200 looks like a wish for one more key.
        is_cut = leaf.text is None and first.text in self._first_groups
        if not (first.field.forced or is_cut) or self._data[leaf.start] in b"[{":
            return False
        return self._result.finish == "complete" or not self._form(leaf.pointer).is_text

    def _missing_keys(self) -> list[str]:
        """The outermost object's optional texts that have no value."""
        view, data = self._rules.view, self._data
        if not (self._rules.has_any_order and data.lstrip().startswith(b"{")):
            return []
        filled = {
            keys_of(leaf.pointer)[0]
            for leaf in self._leaves
            if leaf.pointer and self._first[leaf].json != "null" and leaf not in self._changes
        }
        keys = [
            key
            for key in view.members(())
            if key not in filled
            and view.form([key]).is_text
            and self._rules.copied.get((key,), True)
        ]
        return keys if len(keys) <= _MOST_PROBES else []

    def _free_value(self, result: Result) -> Value | None:
        found = _FREE_VALUE.match(result.text)
        if not found or not result.logprobs:
            return None
        # The token that ends a string is mostly doubt about what follows it.
        count = len(result.logprobs) - found[1].endswith('"')
        return Value(found[1].strip(), Field(math.exp(sum(result.logprobs[:count]))))

    def _repair(self, leaf: Leaf, free: Value) -> None:
        form, text, first = self._form(leaf.pointer), free.text, self._first[leaf]
        confidence, source = free.field.confidence, self._evidence.source
        says_nothing = free.json == "null" or is_placeholder(text)
        is_moment = form.format in ("date", "date-time", "time")
        readings = conversions.moments(text, form.format or "", source) if is_moment else []
        self._changes.pop(leaf, None)
        truths = [True, False] * ("boolean" in form.types)
        if option := conversions.option(text, form.options or truths):
            self._changes[leaf] = [Value(option, Field(confidence))]
            return
        if says_nothing and self._drop(leaf, confidence):
            return
        if len(readings) > 1:
            self._compare(leaf, list(map(json.dumps, readings)))
        elif form.options:
            self._compare(leaf, [json.dumps(one, ensure_ascii=False) for one in form.options])
        elif values := list(self._conversions(form, free, readings)):
            self._changes[leaf] = values
            if self._is_text_only:
                self._drop_unless_supported(leaf, values[0])
        elif leaf.text is not None and _likeness(text, first.text) < _ALIKE:
            self._drop(leaf, 1 - first.field.confidence)
        elif self._is_text_only and not self._evidence.holds(text):
            self._drop_unless_supported(leaf, first)

    def _conversions(self, form: Form, free: Value, readings: list[str]) -> Iterator[Value]:
        text, confidence = free.text, free.field.confidence
        for reading in readings:
            yield Value(json.dumps(reading), Field(confidence))
            yield Value(json.dumps(f"{reading}Z"), Field(confidence, True))  # a zone is required
        if form.types & {"integer", "number"} and (size := conversions.number(text)) is not None:
            yield Value(f"{size:f}", Field(confidence))
        elif form.is_text and (found := conversions.source_spelling(text, self._evidence.source)):
            yield self._string(found, confidence)

    def _string(self, text: str, confidence: float) -> Value:
        span = Spans(self._evidence.source).find(text)
        return Value(json.dumps(text, ensure_ascii=False), Field(confidence, False, span))

    def _compare(self, leaf: Leaf, values: list[str]) -> None:
        """What follows the value is scored with it, or `1` would always beat `10`."""
        gap = self._data[leaf.after : leaf.start].decode()
        ending = self._data[leaf.end :].lstrip()[:1].decode()
        continuations = tuple(gap + value + ending for value in values)
        opening = self._data[: leaf.after].decode()
        self.comparisons.append(Comparison(leaf, opening, values, continuations))

    def _drop_unless_supported(self, leaf: Leaf, value: Value) -> None:
        if value.json == "null" or self._data[leaf.start] in b"[{" or self._is_item(leaf):
            return
        form, rules = self._form(leaf.pointer), self._rules
        form = form._replace(is_described=form.is_described or rules.is_instructed)
        is_copied, confidence = rules.copied.get(path_of(leaf)), value.field.confidence
        if not self._evidence.supports(value.text, form, confidence, is_copied):
            self._drop(leaf, confidence if is_placeholder(value.text) else 1 - confidence)

    def _drop(self, leaf: Leaf, confidence: float) -> bool:
        """Whether the schema seems to allow that."""
        keys = keys_of(leaf.pointer)
        form, ways = self._form(leaf.pointer), list[str | None]()
        if "null" in form.types or None in form.options:
            ways.append("null")
        if keys and not self._rules.view.members(keys[:-1]).get(keys[-1]):
            ways.append(None)
        if ways:
            self._changes[leaf] = [Value(way, Field(confidence)) for way in ways]
        return bool(ways)

    def _drop_rivals(self) -> None:
        """Of an object's fields that claim the same words, the most probable stays. So does one
        that the model is sure of, as a shipping city may be the billing city."""
        objects: dict[str, list[tuple[float, str, Target]]] = {}
        current = dict[Target, Value](self._first.items())
        current |= {target: values[0] for target, values in self._changes.items()}
        for target, value in current.items():
            pointer = pointer_to(target) if isinstance(target, str) else target.pointer
            if value.json in (None, "null") or (isinstance(target, Leaf) and self._is_item(target)):
                continue
            if words := self._evidence.claim(value.text, self._form(pointer)):
                claim = value.field.confidence, words, target
                objects.setdefault(pointer.rpartition("/")[0], []).append(claim)
        for claims in objects.values():
            taken: list[str] = []
            for confidence, words, target in sorted(claims, key=lambda one: -one[0])[:_MOST_PROBES]:
                is_taken = any(self._evidence.overlap(words, other) for other in taken)
                if is_taken and (isinstance(target, str) or target in self._added):
                    del self._changes[target][0]
                elif is_taken and isinstance(target, Leaf) and confidence < _SURE:
                    self._drop(target, 1 - confidence)
                else:
                    taken.append(words)
        self._changes = {target: values for target, values in self._changes.items() if values}

    def _is_item(self, leaf: Leaf) -> bool:
        return self._data[leaf.after - 1 : leaf.after] != b":"

    def _keep_valid(self, targets: list[Target], kept: dict[Target, Value]) -> None:
        """All at once if that is valid, and otherwise by halves."""
        if not targets or self._try(kept, {target: self._changes[target][0] for target in targets}):
            return
        if len(targets) == 1:
            any(self._try(kept, {targets[0]: value}) for value in self._changes[targets[0]][1:])
            return
        self._keep_valid(targets[: len(targets) // 2], kept)
        self._keep_valid(targets[len(targets) // 2 :], kept)

    def _try(self, kept: dict[Target, Value], more: dict[Target, Value]) -> bool:
        changes = {target: value.json for target, value in (kept | more).items()}
        text = edited(self._data, changes).decode()
        assert self._row.constraint
        try:
            value = self._row.constraint.outputs.parse_text(text)
        except ConstraintError:
            return False
        kept |= more
        self._revised = replace(self._result, text=text, value=value)
        return True

    def _fields(self, kept: dict[Target, Value], data: bytes) -> dict[str, Field]:
        """By order, since an item's pointer changes when one before it is left out."""
        added = {target: value for target, value in kept.items() if isinstance(target, str)}
        stay = {
            leaf: kept.get(leaf, one)
            for leaf, one in self._first.items()
            if leaf.pointer or not added
        }
        values = [*stay.values(), *added.values()]
        emptied = Field(min((one.field.confidence for one in values if not one.json), default=1))
        pending, fields = [one for one in reversed(values) if one.json], {}
        for leaf in leaves(data):
            is_same = pending and pending[-1].json == data[leaf.start : leaf.end].decode()
            fields[leaf.pointer] = pending.pop().field if is_same else emptied
        return fields


def _likeness(one: str, other: str) -> float:
    one, other = ("".join(filter(str.isalnum, text.casefold())) for text in (one, other))
    return SequenceMatcher(None, one, other[: 4 * len(one)], autojunk=False).ratio()
