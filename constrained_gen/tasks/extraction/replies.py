"""A reply for one text or part, and its values while they are being settled."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from functools import cached_property
from itertools import zip_longest
from operator import itemgetter
from typing import NamedTuple, cast

from constrained_gen.chat.prompts import Prompt
from constrained_gen.engine.result import Alternative, Usage
from constrained_gen.tasks.extraction.answers import (
    NULL,
    Tree,
    Value,
    values_of,
)
from constrained_gen.tasks.extraction.conversion.spans import Span
from constrained_gen.tasks.extraction.forms import Form
from constrained_gen.tasks.extraction.literals import Literals, Option
from constrained_gen.tasks.extraction.parts import Part
from constrained_gen.tasks.extraction.schemas import FieldType, Keys, Target

# The same number or date under each convention, spelt so that it has one reading.
SAMPLES = {".": "4,821.75", ",": "4.821,75", "DMY": "25/11/2021", "MDY": "11/25/2021"}
SAMPLES["YMD"] = "2021/11/25"
AROUND = 160  # characters on either side of a value, that show what it means
_MOST_PASSAGES = 3  # of one value


@dataclass(eq=False)
class Reply:
    """The model's answer for one text, or for one part of it."""

    tree: Tree
    literals: Literals
    target: Target
    part: Part
    prompt: Prompt | None  # None if no more can be read after it
    form: Form
    is_part: bool
    has_looped: bool  # whether a list repeated itself until it was cut
    usage: Usage = field(default_factory=Usage)  # of values that were written again

    @property
    def text(self) -> str:
        return self.part.text

    @property
    def values(self) -> list[Value]:
        return [one for one in values_of(self.tree) if not one.is_empty]

    @cached_property
    def singles(self) -> list[Value]:
        return [one for one in self.values if not one.is_in_list]

    def may_lack(self, keys: Keys) -> bool:
        kind = self.target.type_at(keys)
        is_single = not any(isinstance(key, int) for key in keys)
        return kind.is_optional or kind.is_nullable or (self.is_part and is_single and bool(keys))


class Found(NamedTuple):
    """A value, and the typed values that it may stand for."""

    reply: Reply
    value: Value
    options: list[Option]

    @property
    def kind(self) -> FieldType:
        return self.reply.target.type_at(self.value.keys)

    @property
    def left(self) -> list[Option]:
        """The options that nothing has ruled out."""
        return [one for one in self.options if not one.is_ruled_out]

    @property
    def conventions(self) -> tuple[str, ...]:
        """Those of the options left, if nothing else tells them apart."""
        found = tuple(one.convention for one in self.left)
        is_open = len(found) > 1 and len({one.words for one in self.left}) == 1
        return found if is_open and SAMPLES.keys() >= {*found} else ()

    @property
    def may_go(self) -> bool:
        """Whether it may be left out, or an object around it. An item's object does not count."""
        keys = self.value.keys
        first = max((at + 1 for at, key in enumerate(keys) if isinstance(key, int)), default=0)
        return any(self.reply.may_lack(keys[:end]) for end in range(first, len(keys) + 1))

    @property
    def passage(self) -> str:
        """The text around it, which spares reading the whole again."""
        if not self.value.span or self.kind.is_quote:
            return self.reply.text
        start, end = self.value.span
        return self.reply.text[max(start - AROUND, 0) : end + AROUND]

    @property
    def evidence(self) -> list[str]:
        """The passages in which it stands."""
        text, places = self.reply.text, self.reply.literals.places(self.value)[:_MOST_PASSAGES]
        return [text[max(start - AROUND, 0) : end + AROUND] for start, end in places] or [text]

    @property
    def may_lack(self) -> bool:
        return self.reply.may_lack(self.value.keys)

    @property
    def has_rivals(self) -> bool:
        """Whether other parts of the text answer the same field."""
        return self.reply.is_part and not self.value.is_in_list

    @property
    def is_stated(self) -> bool:
        """Whether it stands in the text, or is a choice, and fits its type."""
        is_placed = self.value.span or self.kind.is_choice
        return bool(is_placed and self.reply.literals.options(self.value))

    @property
    def is_shared(self) -> bool:
        """Whether another single value has the same words of the text."""
        start, end = self.value.span or (0, 0)
        others = (one.span for one in self.reply.singles if one.span and one is not self.value)
        return not self.value.is_in_list and any(low < end and start < high for low, high in others)

    @property
    def is_blank(self) -> bool:
        """Many models write an empty string for a field that the text lacks."""
        is_member = bool(self.value.keys) and isinstance(self.value.keys[-1], str)
        return self.value.written == '""' and is_member and self.may_go

    @property
    def is_overruled(self) -> bool:
        return self.value.forced and self.kind.is_choice and self.may_lack


def take_best(one: Found, shares: list[float]) -> None:
    """`shares` are those of the options left. Of equals, the first wins."""
    value, ranked = one.value, sorted(one.options, key=lambda option: option.is_ruled_out)
    pairs = sorted(zip_longest(ranked, shares, fillvalue=0.0), key=lambda pair: -pair[1])
    (best, share), *others = cast(list[tuple[Option, float]], pairs)
    one.reply.literals.narrow(value, best.words)
    value.alternatives = tuple(
        Alternative(json.loads(option.json), value.confidence * own, value.span)
        for option, own in others
    )
    value.json, value.confidence = best.json, value.confidence * share


def weigh_by_places(reply: Reply) -> None:
    """Words of a text mostly serve one value, so values that claim the same share their confidence.
    One that has no words there rests on the model alone, and keeps half."""
    placed: list[tuple[Span, Value]] = []
    for value in reply.values:
        is_choice = reply.target.type_at(value.keys).is_choice
        if value.span and not (is_choice and value.is_in_list):  # a name may hold its own type
            placed.append((value.span, value))
        elif not is_choice:
            value.confidence /= 2
    placed.sort(key=itemgetter(0))
    claims = {value: value.confidence for _, value in placed}
    for at, ((start, end), value) in enumerate(placed):
        for (low, high), other in placed[at + 1 :]:
            if low >= end:
                break
            overlap = (min(end, high) - low) / (max(end, high) - start)
            claims[value] += overlap * other.confidence
            claims[other] += overlap * value.confidence
    for value, total in claims.items():
        value.confidence *= value.confidence / (total or 1)


def without_denied(tree: Tree, denied: dict[Value, float], reply: Reply, keys: Keys) -> Tree:
    """A denied value becomes null, as does an object of them. An item of them goes."""
    if not isinstance(tree, list) and reply.may_lack(keys) and _is_denied(tree, denied, reply):
        confidence = min(denied[one] for one in values_of(tree) if one in denied)
        was = [tree.as_alternative()] if isinstance(tree, Value) and tree.written != '""' else []
        return Value(keys, NULL, False, NULL, confidence, None, tuple(was))
    if isinstance(tree, dict):
        return {key: without_denied(one, denied, reply, (*keys, key)) for key, one in tree.items()}
    if isinstance(tree, list):
        is_tuple = reply.target.type_at(keys).is_tuple
        kept = [
            (at, o) for at, o in enumerate(tree) if is_tuple or not _is_denied(o, denied, reply)
        ]
        return [without_denied(one, denied, reply, (*keys, at)) for at, one in kept]
    return tree


def _is_denied(tree: Tree, denied: dict[Value, float], reply: Reply) -> bool:
    """A choice beside other values, such as a name's type, does not count."""
    values = [one for one in values_of(tree) if not one.is_empty]
    stated = [one for one in values if not reply.target.type_at(one.keys).is_choice] or values
    return bool(stated) and all(one in denied for one in stated)
