"""From the words that the model wrote to their place in the text, and to typed values."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import partial
from itertools import filterfalse, islice
from typing import NamedTuple

from constrained_gen.tasks.extraction.answers import (
    Tree,
    Value,
    as_written,
    dumps,
    lists_of,
    values_of,
)
from constrained_gen.tasks.extraction.conversion import dates, numbers
from constrained_gen.tasks.extraction.conversion.notation import Reading
from constrained_gen.tasks.extraction.conversion.spans import Finder, Span
from constrained_gen.tasks.extraction.schemas import FieldType, Keys, Target

_EXACT_DIGITS = 15  # of a float
_SCALED = re.compile(r"(\d(?:[\d.,]*\d)?) ?[^\W\d]")
_MOST_PLACES = 64  # of a number in one text, that are looked at


class Option(NamedTuple):
    """A value that fits the schema, and that the model may have meant."""

    json: str
    words: str  # that it is a reading of
    convention: str = ""
    is_ruled_out: bool = False


class Literals:
    """The values of one reply. Spans are those of its own text, which may be a part."""

    def __init__(self, tree: Tree, target: Target, finder: Finder, is_reasoned: bool):
        self._is_reasoned = is_reasoned  # whether its numbers were worked out, and are no copies
        self._tree, self._type_at, self._finder = tree, target.type_at, finder
        self._surplus: set[Value] = set()  # those for which the text has no place left
        self._locate()

    def options(self, value: Value) -> list[Option]:
        """The likeliest first. Empty if the model must write the typed value itself."""
        kind, literal = self._type_at(value.keys), value.literal
        words = literal if value.span is None else self._finder.text[slice(*value.span)]
        option = kind.option(literal) if kind.is_choice and value.written[0] == '"' else None
        if kind.conversion and value.written[0] not in "tf" and option is None:
            return [] if self.to_choose_from(value) else self._converted(value, kind, words)
        if kind.is_quote and value.written[0] == '"':
            found = [dumps(words)] if value.span or not literal else []
        elif option is not None:
            found = [dumps(option)]
        else:
            found = [value.written]
        return [Option(one, literal) for one in found if kind.accepts(one)]

    def to_choose_from(self, value: Value) -> list[str]:
        """The text's own numbers, for one that the model has put into other words. Small models
        translate numbers, and wrongly. A number that was worked out comes in digits."""
        kind, text = self._type_at(value.keys), self._finder.text
        if kind.conversion != "number" or any(map(str.isdecimal, value.literal)):
            return []
        if value.span or not self._read(value.literal, "number"):
            return []
        credible = (one for one in numbers.scan(text) if one.is_credible(self._finder.notation))
        found = dict.fromkeys(text[one.start : one.end] for one in credible)
        return [words for words in found if self._readings(words, kind)]

    def locate_again(self, value: Value) -> None:
        value.span = next(iter(self.places(value)), None)

    def narrow(self, value: Value, words: str) -> None:
        """To the number or the date in the words that were read."""
        if value.span and (form := self._type_at(value.keys).conversion):
            if (start := self._finder.text.find(words, *value.span)) >= 0:
                value.span = start, start + len(words)
            value.span = self._finder.within(value.span, form)

    def drop_example_items(self, shown: frozenset[str]) -> None:
        """Drops the items of an example, which is JSON, unless this text has them too."""

        def is_echo(item: Tree) -> bool:
            own = (one for one in values_of(item) if not self._type_at(one.keys).is_choice)
            return as_written(item) in shown and not all(o.span or o.is_empty for o in own)

        for items in lists_of(self._tree) if shown else ():
            items[:] = filterfalse(is_echo, items)

    def drop_items_elsewhere(self) -> None:
        """Drops the items that have no words in this text."""

        def is_here(item: Tree) -> bool:
            return any(o.span for o in values_of(item) if not self._type_at(o.keys).is_choice)

        for items in lists_of(self._tree):
            items[:] = filter(is_here, items)

    def drop_repeated_items(self, cut_by: str | None) -> Keys | None:
        """Drops the copies of an item beyond those that the text has. If the reply was cut because
        a list only repeated itself, returns the keys of that list.

        In a reply that ended by itself, a copy or two may be meant, as in "to Rome and back". So
        may copies in a row, as for "five coffees", and those of numbers and options.
        """
        looping = None
        for items in lists_of(self._tree):
            seen, is_copy, last = set[str](), [], ""
            for item in items:
                own = list(values_of(item))
                key = "".join(one.written for one in own)
                surplus = [self._type_at(one.keys) for one in own if one in self._surplus]
                if not cut_by:
                    surplus = [
                        o for o in surplus if key != last and not (o.is_choice or o.conversion)
                    ]
                is_endless = cut_by == "repetition" and not any(one.span for one in own)
                is_copy.append(key in seen and (bool(surplus) or is_endless))
                seen.add(last := key)
            if cut_by and any(is_copy[-2:]):
                looping, is_copy[-1] = own[0].keys, True  # the last item may be cut short
            if sum(is_copy) > 2 or looping:
                items[:] = [item for item, copy in zip(items, is_copy, strict=True) if not copy]
        return looping

    def _converted(self, value: Value, kind: FieldType, words: str) -> list[Option]:
        literal, is_string = value.literal, value.written[0] == '"'
        if is_string:
            own = self._readings(literal, kind)
        else:  # a JSON number has one meaning, unless it is a copy
            own = [Option(one, literal) for one in _typed(literal, kind)]
        if value.span is None or (is_string and words == literal) or (self._is_reasoned and own):
            return own
        in_text = self._readings(words, kind)
        if kind.conversion != "number" and in_text:  # as "14:32" of "14:32 UTC-4"
            return in_text
        if words == literal or {_size(one.json) for one in own} & {_size(o.json) for o in in_text}:
            return in_text or own
        return in_text + own  # it may have copied a piece, as "2" of "2 million"

    def _readings(self, words: str, kind: FieldType) -> list[Option]:
        each = (self._read(words, form) for form in kind.conversions)
        readings = next(filter(None, each), list[Reading]())
        if kind.conversion == "number" and kind.is_integer:  # "85,000" is not 85, but "12.00" is 12
            is_whole = [one for one in readings if "." not in one.json and not one.is_ruled_out]
            readings = [one for one in readings if "." not in one.json or not is_whole]
        return [
            Option(text, words, one.convention, one.is_ruled_out)
            for one in readings
            for text in _typed(one.json, kind)
        ]

    def _locate(self) -> None:
        """Of several places, a value takes the first that is free, after the value before it. The
        other values of an item take the places nearest to its longest."""
        groups: dict[object, list[tuple[Value, list[Span]]]] = defaultdict(list)
        for value in values_of(self._tree):
            indices = [at for at, key in enumerate(value.keys) if isinstance(key, int)]
            if places := self.places(value):
                groups[value.keys[: indices[-1] + 1] if indices else value].append((value, places))
        taken: set[Span] = set()
        position = 0
        for group in groups.values():
            group.sort(key=lambda pair: pair[1][0][0] - pair[1][0][1])
            (anchor, places), *others = group
            anchor.span = min(places, key=lambda one: (one in taken, one[0] < position))
            if anchor.span in taken:
                self._surplus.add(anchor)
            position = anchor.span[1]
            taken.add(anchor.span)
            for value, places in others:
                value.span = min(places, key=lambda one: (one in taken, abs(one[0] - position)))
                if not self._type_at(value.keys).is_choice:
                    taken.add(value.span)

    def places(self, value: Value) -> list[Span]:
        kind, finder, literal = self._type_at(value.keys), self._finder, value.literal
        if value.is_empty or value.written in ("true", "false"):
            return []
        is_string, copies = value.written[0] == '"', finder.strings(literal)
        if is_string and not kind.conversion:
            return copies or ([] if kind.is_choice else _inflected(literal, finder.text))
        form = kind.conversion or "number"
        around = [finder.around(span, form) for span in copies[:_MOST_PLACES]]
        if whole := [span for span, wider in zip(copies, around, strict=False) if span == wider]:
            return whole
        meant = [one.json for one in self._read(literal, form)] if is_string else [literal]
        find = finder.numbers if form == "number" else partial(finder.dates, format=form)
        is_piece = kind.conversion and not self._is_reasoned
        pairs = zip(copies, around, strict=False) if is_piece else ()
        wider = [span for copy, span in pairs if form != "number" or _may_go_on(finder.text, copy)]
        if found := next(filter(None, map(find, meant)), wider):
            return found
        # It may have kept the digits and translated the scale, which small models do wrongly.
        digits = _SCALED.search(literal) if is_piece and is_string and form == "number" else None
        copies = finder.strings(digits[1])[:_MOST_PLACES] if digits else []
        pairs = zip(copies, map(finder.around, copies), strict=True)
        return [span for copy, span in pairs if span != copy and _may_go_on(finder.text, copy)]

    def _read(self, words: str, form: str) -> list[Reading]:
        if form == "number":
            return numbers.read(words, self._finder.notation)
        return dates.read(words, form, self._finder.notation)


def _may_go_on(text: str, copy: Span) -> bool:
    """Whether a model that copies a number may stop here. "2" of "250" or "2.50" is no copy."""
    start, end = copy
    before, words, after = text[max(start - 2, 0) : start], text[start:end], text[end : end + 4]
    if re.search(r"\d[.,]?$", before) or after[:1].isdecimal():
        return False
    return not (words.isdecimal() and re.match(r"[.,]\d", after) and not re.match(r",\d{3}", after))


def _inflected(name: str, text: str) -> list[Span]:
    """Where a name stands with other endings, as "Janem Kowalskim" for "Jan Kowalski"."""
    if not (name.istitle() and all(word.isalpha() for word in name.split())):
        return []
    stems = [word[: max(len(word) - 2, 3)] for word in name.split()]
    if not all(stem in text for stem in stems):  # spares compiling a pattern
        return []
    pattern = r"\s+".join(rf"{stem}\w*" for stem in stems)
    found = (one.span() for one in re.finditer(pattern, text))
    return [span for span in found if not text[max(span[0] - 1, 0) : span[0]].isalnum()]


def _size(text: str) -> object:
    """Equal for equal values: 12.50 is 12.5."""
    return Decimal(text) if text[0] != '"' else text


def _typed(text: str, kind: FieldType) -> Iterator[str]:
    """The first JSON for this number or date that the schema takes, if there is one."""
    forms = [text]
    if text[0] != '"':
        size = Decimal(text)
        if kind.is_integer and size == size.to_integral_value() and size.adjusted() < 400:
            forms = [str(int(size))]
        is_long = len(size.as_tuple().digits) > _EXACT_DIGITS
        forms.insert(0 if is_long else 1, json.dumps(forms[0]))  # as a `Decimal` may be written
    yield from islice(filter(kind.accepts, forms), 1)
