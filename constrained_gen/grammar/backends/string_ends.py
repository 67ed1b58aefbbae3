"""Finding the few tokens that could end a string which a container already has."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

from constrained_gen.automata.json.scanner import Scan
from constrained_gen.automata.regular.strings import plain, remainders, spell
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

_TWO_KEYS = re.compile(rb'".*:.*,.*".*"', re.S)
_TWO_ITEMS = re.compile(rb'".*,.*".*"', re.S)


class QuotingTokens:
    def __init__(self, vocabulary: Vocabulary):
        self._ending: dict[bytes, list[int]] = {}  # by their text up to a quote
        self._holding: dict[bytes, list[int]] = {}  # by their text between two quotes
        self._two_keys: list[int] = []
        self._two_items: list[int] = []
        for token, data in enumerate(vocabulary.table):
            if b'"' not in data:
                continue
            quotes = [index for index, byte in enumerate(data) if byte == ord('"')]
            for count, end in enumerate(quotes):
                self._ending.setdefault(data[:end], []).append(token)
                for start in quotes[:count]:
                    self._holding.setdefault(plain(data[start + 1 : end]), []).append(token)
            if _TWO_KEYS.search(data):
                self._two_keys.append(token)
            if _TWO_ITEMS.search(data):
                self._two_items.append(token)

    def for_keys(self, scan: Scan) -> Iterator[int]:
        yield from self._two_keys
        inside = scan.inside
        if inside and scan.in_key:
            yield from self._closing(scan, (key for key in inside.seen if isinstance(key, bytes)))
        while inside:
            for key in self._holding.keys() & inside.seen:
                yield from self._holding[key]
            inside = inside.outer

    def for_items(self, scan: Scan, in_set: bool) -> Iterator[int]:
        yield from self._two_items
        if not (in_set and scan.inside):
            return
        items = [spell(item)[1:-1] for item in scan.inside.seen if isinstance(item, str)]
        for item in items:
            yield from self._holding.get(item, ())
        if scan.string >= 0:
            yield from self._closing(scan, items)
        elif last := scan.text[scan.inside.start :].strip():  # seen only from the comma after it
            yield from self._holding.get(plain(last[1:-1]), ())

    def _closing(self, scan: Scan, others: Iterable[bytes]) -> Iterator[int]:
        for rest in remainders(scan.text[scan.string + 1 :], others):
            yield from self._ending.get(rest, ())


quoting_tokens = per_vocabulary(4)(QuotingTokens)
