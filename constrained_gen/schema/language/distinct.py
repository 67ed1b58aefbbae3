"""Finishing an array of unique scalars without a search: take the shortest values not yet used."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator

from constrained_gen.schema.language.graph import ArrayRule
from constrained_gen.schema.language.machine import COMMA, LEXEME, MEMBER, OPENED, State
from constrained_gen.schema.language.scanner import Scan, value_of
from constrained_gen.schema.regular.shortest import matches_by_length
from constrained_gen.schema.regular.terms import EMPTY, Term


def finish_array(state: State, scan: Scan) -> tuple[bytes | None, State] | None:
    """The text that closes the innermost array (None if too few values are left), and what follows.

    None unless the state has one reading, inside unique items that all have the same scalar type.
    """
    found = _array_at(state)
    if found is None or scan.inside is None:
        return None
    rule, parent, gap, rests = found
    seen, written = scan.inside.seen, scan.text[scan.inside.start :].lstrip()
    if not (written or seen or rule.low):
        return rule.closer, parent
    options = [one for one in rule.items[0][0].node.options if isinstance(one, Term)]
    count = max(rule.low, len(seen) + 1)
    unused = (entry for entry in _values(options, count) if entry[1] not in seen)
    if written:
        ends = (text for term in rests for text in _texts(term, 2 * len(seen) + 2))
        values = ((text, value_of(written + text)) for text in ends)
        first = next((entry for entry in values if entry[1] not in seen), None)
    else:
        first = next(unused, None)
    if first is None:
        return None, parent
    needed, taken = count - len(seen) - 1, first[1]
    others = list(itertools.islice((text for text, value in unused if value != taken), needed))
    text = gap + state.machine.layout.comma.join([first[0], *others]) + rule.closer
    return text if len(others) == needed else None, parent


def _array_at(state: State) -> tuple[ArrayRule, State, bytes, list[Term]] | None:
    """Its rule and parent, the rest of a comma, and the rest of the item at hand."""
    if len(state.threads) != 1:
        return None
    ((place, parent),), rest = state.threads, EMPTY
    if place[0] == LEXEME and parent is not None and len(parent.threads) == 1:
        rest, ((place, parent),) = place[1], parent.threads
    if place[0] not in (OPENED, MEMBER, COMMA) or parent is None:
        return None
    rule = place[1]
    if not isinstance(rule, ArrayRule) or not rule.unique or rule.counters or len(rule.items) > 1:
        return None
    if len(rule.items[0]) != 1 or not all(
        isinstance(o, Term) for o in rule.items[0][0].node.options
    ):
        return None
    if place[0] == COMMA:
        return rule, parent, b"", [rest]
    return rule, parent, b"" if rest is EMPTY else state.machine.layout.comma[1:], []


def _texts(term: Term, most: int) -> Iterator[bytes]:
    """Mostly the first will do, so the list grows only on demand."""
    done, count = 0, 1
    while done < most and len(texts := matches_by_length(term, count)) > done:
        yield from texts[done:]
        done, count = len(texts), 4 * len(texts)


def _values(options: list[Term], count: int) -> list[tuple[bytes, Hashable]]:
    """At least `count` texts with distinct values, if that many are found."""
    if len(options) == 1:
        return _values_of(options[0], count)
    found: dict[Hashable, bytes] = {}
    entries = (entry for term in options for entry in _values_of(term, count))
    for text, value in sorted(entries, key=lambda entry: len(entry[0])):
        found.setdefault(value, text)
    return [(text, value) for value, text in found.items()]


def _values_of(term: Term, count: int) -> list[tuple[bytes, Hashable]]:
    entries: list[tuple[bytes, Hashable]]
    wanted, entries = term.notes.get("values", (0, []))
    if wanted < count:
        found: dict[Hashable, bytes] = {}
        for text in _texts(term, 1000 + 16 * count):  # a number has many spellings
            found.setdefault(value_of(text), text)
            if len(found) >= 2 * count:
                break
        entries = [(text, value) for value, text in found.items()]
        term.notes["values"] = 2 * count, entries
    return entries
