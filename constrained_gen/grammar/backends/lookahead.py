"""For each allowed token, a text that would complete the output after it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.json.scanner import Scan
from constrained_gen.automata.regular.counted import Counted
from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.substrings import Stretch
from constrained_gen.automata.regular.terms import Cat, cat
from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.backends.ending_checker import EndingChecker
from constrained_gen.grammar.backends.quote_tokens import QuoteGroups
from constrained_gen.grammar.backends.token_groups import DfaGroups, Groups, Spellings
from constrained_gen.masks.bits import to_flags, unpack
from constrained_gen.vocabulary import Vocabulary, per_vocabulary

Ids = NDArray[np.intp]
_CONTEXTS = 16  # sets of earlier keys, for which one state keeps a lookahead


class Lookahead:
    """Tokens sorted by their ending. `endings[0]` is None, for those after which none was found.

    Tokens that stay inside a string go by their label in `Spellings.groups`; the rest are listed.
    """

    def __init__(self, spellings: Spellings):
        self._spellings = spellings
        self._numbers: dict[bytes | None, int] = {None: 0}
        self.endings: list[bytes | None] = [None]
        self.longest = 0
        self._groups: Callable[[], Groups | DfaGroups] | None = None  # too large to keep here
        self._by_label = self._ids = self._by_id = np.zeros(0, np.intp)
        self._has_dead = False
        self.keys: tuple[bytes, ...] = ()  # strings in it that an open key could turn out to equal
        self.notes: dict[Hashable, NDArray[np.float64]] = {}  # results of other modules

    def set_labels(
        self, groups: Callable[[], Groups | DfaGroups], endings: list[bytes | None], by_label: Ids
    ) -> None:
        """`by_label` has an index of `endings` for each label from 1 up."""
        self._groups, self._by_label = groups, np.append(0, self._numbered(endings)[by_label])
        self._has_dead = True

    def set_ids(self, groups: list[Ids], endings: list[bytes | None]) -> None:
        if groups:
            ids = np.concatenate(groups)
            numbers = np.repeat(self._numbered(endings), [len(group) for group in groups])
            order = ids.argsort()
            self._ids, self._by_id = ids[order], numbers[order]
            self._has_dead |= None in endings

    def ending(self, token: int) -> bytes | None:
        index = self._ids.searchsorted(token)
        if index < len(self._ids) and self._ids[index] == token:
            return self.endings[int(self._by_id[index])]
        if self._groups is None:
            return None
        return self.endings[int(self._by_label[self._groups().labels[token]])]

    def endings_in(self, row: TokenBitmask) -> set[bytes | None]:
        """The endings of the tokens that `row` allows."""
        allowed = to_flags(row)
        found = set(self._by_id[allowed[self._ids]].tolist())
        if self._groups is not None:
            labels = self._groups().labels
            found.update(self._by_label[np.unique(labels[allowed[: len(labels)]])].tolist())
        return {self.endings[number] for number in found}

    def restrict(self, row: TokenBitmask, refused: NDArray[np.bool_] | None = None) -> None:
        """Clear the tokens that have no ending, or one of the `endings` that `refused` flags."""
        if refused is not None or self._has_dead:
            flags = b"\1".ljust(len(self.endings), b"\0") if refused is None else refused.tobytes()
            kept = _bitmask(self._spellings.vocabulary, self, flags)
            row[: len(kept)] &= kept

    def bitmask(self, refused: NDArray[np.bool_]) -> TokenBitmask:
        banned = np.zeros(self._spellings.width, bool)
        if self._groups is not None:
            labels = self._groups().labels
            verdicts = refused[self._by_label]
            banned = verdicts.take(labels) if verdicts[1:].any() else labels == 0
            banned &= self._spellings.real
        banned[self._ids] = refused[self._by_id]
        return ~np.packbits(banned, bitorder="little").view(np.int32)

    def _numbered(self, endings: list[bytes | None]) -> Ids:
        numbers = [self._numbers.setdefault(ending, len(self._numbers)) for ending in endings]
        self.endings = list(self._numbers)
        self.longest = max(len(ending or b"") for ending in self.endings)
        return np.array(numbers, np.intp)


@per_vocabulary(512)
def _bitmask(vocabulary: Vocabulary, lookahead: Lookahead, refused: bytes) -> TokenBitmask:
    return lookahead.bitmask(np.frombuffer(refused, np.bool_))


def look_ahead(
    language: Language, position: Position, spellings: Spellings, row: TokenBitmask
) -> Lookahead:
    """The lookahead for the tokens that `row` allows. Parser states keep those that recur."""
    state, scan = position.state, position.scan
    deep = scan is not None and near_depth_limit(language, scan.depth, spellings)
    row = row[: spellings.width // 32]
    if scan is None or scan.string >= 0:  # then only these are listed
        listed = spellings.blank_ids if scan is None else spellings.quoted_ids
        allowed = listed[row[listed >> 5] >> (listed & 31) & 1 != 0]
    else:
        allowed = row
    key = spellings, hash(allowed.tobytes())
    known: Lookahead | None = None if deep else state.notes.get(key)
    if known:
        return known
    # A lookahead that compared keys holds wherever the same keys have been written.
    context = _context(scan) if scan and not (deep or scan.items) else None
    contexts: dict[Hashable, Lookahead] = state.notes.get((key, "keys"), {})
    written = scan.text[scan.string + 1 :] if scan and context and scan.in_key else b""
    if known := contexts.get((context, written)):
        return known
    if scan and (known := contexts.get((context, None))) and _is_new(written, scan, known):
        return known

    checker = EndingChecker(position, spellings, deep)
    if scan is None or scan.string >= 0:
        lookahead = _in_counted(position, spellings, checker, allowed)
        lookahead = lookahead or _in_text(position, spellings, checker, allowed)
    else:
        lookahead = _between_strings(position, spellings, checker, unpack(row))
    if not checker.used_text:
        state.notes[key] = lookahead
    elif scan and context:
        lookahead.keys = checker.strings_written(lookahead.endings)
        contexts = state.notes[key, "keys"] = contexts if len(contexts) < _CONTEXTS else {}
        contexts[context, None if _is_new(written, scan, lookahead) else written] = lookahead
    return lookahead


def near_depth_limit(language: Language, depth: int, spellings: Spellings) -> bool:
    return depth + spellings.most_brackets + language.headroom > language.depth_limit


def _context(scan: Scan) -> Hashable:
    found, inside = [], scan.inside
    while inside:
        found.append((inside.seen, inside.wants_key))
        inside = inside.outer
    return scan.escaped, *found


def _is_new(written: bytes, scan: Scan, lookahead: Lookahead) -> bool:
    """Whether a key that starts so differs from all others, however it goes on."""
    if not written or b"\\" in written or scan.inside is None:
        return False
    others = (*scan.inside.seen, *lookahead.keys)
    return not any(isinstance(other, bytes) and other.startswith(written) for other in others)


def _in_counted(
    position: Position, spellings: Spellings, checker: EndingChecker, listed: Ids
) -> Lookahead | None:
    """Inside a `Counted` term, whose tables judge thousands of groups at once."""
    state = position.state
    if len(state.threads) != 1 or not state.terms or checker.used_text:
        return None
    term, *others = state.terms[0].parts if isinstance(state.terms[0], Cat) else state.terms
    after = state.completion_with((shortest(cat(*others)),))
    if not isinstance(term, Counted) or after is None:
        return None
    groups = partial(spellings.dfa_groups, term.endings, term.state, position.scan is not None)
    _, states, counts = groups()
    levels, tables = np.maximum(term.low - counts, 0), term.endings
    live = tables.can_end(states, levels, None if term.high is None else term.high - counts)
    kinds = np.where(live, levels * len(tables.table) + tables.kind[levels, states], -1)
    _, firsts, by_label = np.unique(kinds, return_index=True, return_inverse=True)
    examples = zip(live[firsts], states[firsts].tolist(), levels[firsts].tolist(), strict=True)
    endings = [tables.text(one, level) + after if ok else None for ok, one, level in examples]
    lookahead = Lookahead(spellings)
    lookahead.set_labels(groups, endings, by_label)
    lookahead.set_ids(*_one_by_one(listed, spellings, checker))
    return lookahead


def _in_text(
    position: Position, spellings: Spellings, checker: EndingChecker, listed: Ids
) -> Lookahead:
    lookahead, state, ids = Lookahead(spellings), position.state, listed.tolist()
    groups: Callable[[], Groups] = partial(spellings.groups, state.terms, position.scan is not None)
    if any(isinstance(term, Stretch) for term in state.terms):
        groups = QuoteGroups(state.terms, spellings)
    labels, examples = groups()
    if isinstance(groups, QuoteGroups) and len(state.threads) == 1 and not checker.used_text:
        endings = list(map(state.completion_with, groups.rests))  # with no state for each
    else:
        endings = [checker.ending(example) for example in examples]
    if position.scan is not None and position.state.sensitive:
        # A group's example must make the string new, as the rest of the group does.
        colliding = checker.colliding(endings)
        for index, example in enumerate(examples):
            if example in colliding:
                members = np.flatnonzero(labels == index + 1)[: len(colliding) + 1].tolist()
                others = (token for token in members if token not in colliding)
                endings[index] = checker.ending(next(others, example))
        ids = list({*ids, *colliding, *checker.colliding(endings)})
    lookahead.set_labels(groups, endings, np.arange(len(endings)))
    lookahead.set_ids(*_one_by_one(np.array(ids, np.intp), spellings, checker))
    return lookahead


def _between_strings(
    position: Position, spellings: Spellings, checker: EndingChecker, ids: Ids
) -> Lookahead:
    groups: list[Ids] = []
    endings: list[bytes | None] = []
    ids = ids[spellings.has_text[ids]]
    if not checker.used_text:  # a vocabulary may have thousands of numbers, most of them alike
        heads = spellings.numbers.head[ids]
        for head in np.flatnonzero(np.bincount(heads)[1:]).tolist():
            for group, ending in checker.number_endings(head):
                groups.append(group)
                endings.append(ending)
        ids = ids[heads == 0]
    more, others = _one_by_one(ids, spellings, checker, spellings.same_but_for_spaces)
    lookahead = Lookahead(spellings)
    lookahead.set_ids(groups + more, endings + others)
    return lookahead


def _one_by_one(
    ids: Ids, spellings: Spellings, checker: EndingChecker, examples: Ids | None = None
) -> tuple[list[Ids], list[bytes | None]]:
    found: dict[int, bytes | None] = {}
    groups: dict[bytes | None, list[int]] = {}
    for token, example in zip(
        ids.tolist(), (ids if examples is None else examples[ids]).tolist(), strict=True
    ):
        if example not in found:
            found[example] = checker.ending(token)
        groups.setdefault(found[example], []).append(token)
    return [np.array(group, np.intp) for group in groups.values()], list(groups)
