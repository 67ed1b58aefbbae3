"""Whether a text supports the value of an optional field.

Small models fill every field that they are shown: with "unknown", with a guess, or with words that
belong to another field.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from decimal import Decimal
from functools import cached_property

from constrained_gen.schema.pointers import Leaf, keys_of, leaves
from constrained_gen.schema.view import Form
from constrained_gen.tasks.extraction import conversions

_LIKELY = 0.5
_DOUBTFUL = 0.4
_PHRASE = 6  # words; more are prose, which is neither copied nor probable word for word
_PLACEHOLDER = re.compile(
    r"\W*(|n/?a|none|null|nil|unknown|undefined|unspecified|unavailable|missing|empty|string"
    r"|(.{0,40} )?(not|no) (\w+ ){0,2}"
    r"(specified|provided|stated|mentioned|given|available|applicable|found|known)( .{0,20})?)\W*",
    re.IGNORECASE,
)

Path = tuple[str, ...]


def path_of(leaf: Leaf) -> Path:
    """Without the indexes of arrays, so that it names a field."""
    return tuple(key for key in keys_of(leaf.pointer) if not key.isdecimal())


def is_placeholder(text: str) -> bool:
    return len(text) < 100 and bool(_PLACEHOLDER.fullmatch(text))


def copied_fields(examples: Iterable[tuple[str, str]]) -> dict[Path, bool]:
    """For each field in the examples' JSON, whether its value always stands in the text."""
    copied: dict[Path, bool] = {}
    for text, reply in examples:
        data, evidence = reply.encode(), Evidence(text)
        for leaf in leaves(data):
            if (value := data[leaf.start : leaf.end].decode()) != "null":
                is_there = evidence.holds(value if leaf.text is None else leaf.text)
                copied[path_of(leaf)] = copied.get(path_of(leaf), True) and is_there
    return copied


class Evidence:
    """One source text."""

    def __init__(self, source: str):
        self.source = source

    def holds(self, value: str) -> bool:
        """Whether the source says so, in whatever letter case, order of words or notation."""
        words = re.findall(r"\w+", value.casefold())
        if (size := conversions.number(value)) is not None and abs(size) in self._numbers:
            return True
        if words and self._words.issuperset(words):
            return True
        return size is None and conversions.source_spelling(value, self.source) is not None

    def supports(self, value: str, form: Form, confidence: float, is_copied: bool | None) -> bool:
        """`is_copied` is None where no example tells whether values are copied or worked out."""
        is_phrase = len(value.split()) <= _PHRASE
        if form.options or (value in ("true", "false") and "boolean" in form.types):
            return True
        if self.holds(value):
            return not (form.is_text and is_phrase) or confidence >= _DOUBTFUL
        if is_placeholder(value):
            return False
        if form.format in ("date", "date-time") and value[8:10].isdecimal():
            return Decimal(value[8:10]) in self._numbers or confidence >= _LIKELY
        if is_copied is not None:
            return not is_copied
        if form.is_text and not (form.is_described and confidence >= _LIKELY):
            return not is_phrase
        return confidence >= _LIKELY and conversions.number(value) != 0

    def claim(self, value: str, form: Form) -> str | None:
        """The phrase of the source that a text stands for, or a date itself."""
        if form.format in ("date", "date-time"):
            return value
        is_phrase = form.is_text and len(value.split()) <= 2 * _PHRASE
        return conversions.source_spelling(value, self.source) if is_phrase else None

    def overlap(self, one: str, other: str) -> bool:
        """Whether two claims must be to the same part of the source."""
        short, long = sorted((one, other), key=len)
        return short in long and self.source.count(short) <= 1

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self.source.casefold()))

    @cached_property
    def _numbers(self) -> set[Decimal]:
        return conversions.numbers_in(self.source)
