"""For each allowed token, a text that would complete the output after it."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Iterable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from constrained_gen.automata.json.language import Language
from constrained_gen.automata.json.machine import State
from constrained_gen.automata.json.position import Position
from constrained_gen.automata.json.scanner import Scan
from constrained_gen.automata.memo import memoized
from constrained_gen.automata.regular.counted import Counted
from constrained_gen.automata.regular.shortest import shortest
from constrained_gen.automata.regular.strings import canonical, remainders
from constrained_gen.automata.regular.substrings import Substring
from constrained_gen.automata.regular.terms import Cat, cat
from constrained_gen.concurrency import cached_property
from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.backends.token_groups import DfaGroups, QuoteGroups, TokenGroups
from constrained_gen.masks.bits import to_flags, unpack
from constrained_gen.vocabulary import TokenIndex, Vocabulary, per_vocabulary, token_index
from constrained_gen.vocabulary.index import Groups, Ids

EndingGroups = list[tuple[Ids, bytes | None]]  # tokens, and the ending after any of them

_CONTEXTS = 16  # sets of earlier keys, for which one state keeps a lookahead
_STRING = re.compile(rb'"((?:[^"\\]|\\.)*)"')
_NUMBER = re.compile(rb"\d+(?:\.\d+)?(?:[eE][+-]?\d+)?")
_OPEN_NUMBER = re.compile(rb"(?<![\d.eE+])(?<![eE]-)(\d+\.?\d*)?\Z")


class Lookahead:
    """Tokens sorted by their ending. `endings[0]` is None, for those after which none was found.

    Tokens that stay inside a string go by their label in `TokenGroups`; the rest are listed.
    """

    def __init__(self, index: TokenIndex):
        self._index = index
        self._numbers: dict[bytes | None, int] = {None: 0}
        self.endings: list[bytes | None] = [None]
        self.longest = 0
        self._groups: Callable[[], Groups | DfaGroups] | None = None  # too large to keep here
        self._by_label = self._ids = self._by_id = np.zeros(0, np.intp)
        self._has_dead = False
        self.holds_for_state = False  # whether it is the same whatever was written before
        self.keys: tuple[bytes, ...] = ()  # strings in it that an open key could turn out to equal
        # By counter: the tokens of each of `endings`, and the most of any that is not None.
        self.costs: dict[Hashable, tuple[NDArray[np.float64], float]] = {}

    def set_labels(
        self, groups: Callable[[], Groups | DfaGroups], endings: list[bytes | None], by_label: Ids
    ) -> None:
        """`by_label` has an index of `endings` for each label from 1 up."""
        self._groups, self._by_label = groups, np.append(0, self._numbered(endings)[by_label])
        self._has_dead = True

    def set_ids(self, groups: EndingGroups) -> None:
        if groups:
            members, endings = zip(*groups, strict=True)
            ids = np.concatenate(members)
            numbers = np.repeat(self._numbered(endings), [len(group) for group in members])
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

    def restrict(self, row: TokenBitmask, refused: bytes | None = None) -> None:
        """Clear the tokens that have no ending, or one of the `endings` that `refused` flags."""
        if refused is not None or self._has_dead:
            flags = refused or b"\1".ljust(len(self.endings), b"\0")
            kept = _bitmask(self._index.vocabulary, self, flags)
            row[: len(kept)] &= kept

    def bitmask(self, refused: NDArray[np.bool_]) -> TokenBitmask:
        banned = np.zeros(self._index.width, bool)
        if self._groups is not None:
            labels = self._groups().labels
            verdicts = refused[self._by_label]
            banned = verdicts.take(labels) if verdicts[1:].any() else labels == 0
            banned &= self._index.has_bytes
        banned[self._ids] = refused[self._by_id]
        return ~np.packbits(banned, bitorder="little").view(np.int32)

    def _numbered(self, endings: Iterable[bytes | None]) -> Ids:
        numbers = [self._numbers.setdefault(ending, len(self._numbers)) for ending in endings]
        self.endings = list(self._numbers)
        self.longest = max(len(ending or b"") for ending in self.endings)
        return np.array(numbers, np.intp)


@per_vocabulary(512)
def _bitmask(vocabulary: Vocabulary, lookahead: Lookahead, refused: bytes) -> TokenBitmask:
    return lookahead.bitmask(np.frombuffer(refused, np.bool_))


def look_ahead(
    language: Language, position: Position, tokens: TokenGroups, row: TokenBitmask
) -> Lookahead:
    """The lookahead for the tokens that `row` allows. Parser states keep those that recur."""
    state, scan = position.state, position.scan
    deep = scan is not None and scan.depth > safe_depth(language, tokens)
    row = row[: tokens.index.width // 32]
    if scan is None or scan.string >= 0:  # then only these are listed
        listed = tokens.index.blank_ids if scan is None else tokens.quoted_ids
        allowed = listed[row[listed >> 5] >> (listed & 31) & 1 != 0]
    else:
        allowed = row
    key = tokens, hash(allowed.tobytes())
    if not deep and (known := _lookaheads(state).get(key)):
        return known
    # A lookahead that compared keys holds wherever the same keys have been written.
    context = _context(scan) if scan and not (deep or scan.items) else None
    contexts = _by_keys(state).get(key, {})
    written = scan.text[scan.string + 1 :] if scan and context and scan.in_key else b""
    if known := contexts.get((context, written)):
        return known
    if scan and (known := contexts.get((context, None))) and _is_new(written, scan, known):
        return known

    checker, lookahead = EndingChecker(position, tokens, deep), Lookahead(tokens.index)
    if scan is not None and scan.string < 0:
        _between_strings(lookahead, checker, unpack(row))
    elif not _in_counted(lookahead, checker, allowed):
        _in_text(lookahead, checker, allowed)
    if not checker.used_text:
        _lookaheads(state)[key], lookahead.holds_for_state = lookahead, True
    elif scan and context:
        lookahead.keys = checker.strings_written(lookahead.endings)
        contexts = _by_keys(state)[key] = contexts if len(contexts) < _CONTEXTS else {}
        contexts[context, None if _is_new(written, scan, lookahead) else written] = lookahead
    return lookahead


@memoized
def _lookaheads(state: State) -> dict[Hashable, Lookahead]:
    """Those that hold whatever was written before, by the tokens allowed."""
    return {}


@memoized
def _by_keys(state: State) -> dict[Hashable, dict[Hashable, Lookahead]]:
    """The others, by the tokens allowed and then by the keys written."""
    return {}


def safe_depth(language: Language, tokens: TokenGroups) -> float:
    """Up to this depth, no token and no ending can pass the limit on nesting."""
    if not language.nests_freely:
        return math.inf
    return language.depth_limit - tokens.most_brackets - language.headroom


def _context(scan: Scan) -> Hashable:
    """The keys of every open object."""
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


def _in_counted(lookahead: Lookahead, checker: EndingChecker, listed: Ids) -> bool:
    """Inside a `Counted` term, whose tables judge thousands of groups at once; otherwise False."""
    state, in_json = checker.position.state, checker.position.scan is not None
    if len(state.threads) != 1 or not state.terms or checker.used_text:
        return False
    term, *others = state.terms[0].parts if isinstance(state.terms[0], Cat) else state.terms
    after = state.completion_with((shortest(cat(*others)),))
    if not isinstance(term, Counted) or after is None:
        return False
    groups = partial(checker.tokens.by_dfa, term.endings, term.state, in_json)
    _, states, counts = groups()
    levels, tables = np.maximum(term.low - counts, 0), term.endings
    live = tables.can_end(states, levels, None if term.high is None else term.high - counts)
    kinds = np.where(live, levels * len(tables.table) + tables.kind[levels, states], -1)
    _, firsts, by_label = np.unique(kinds, return_index=True, return_inverse=True)
    examples = zip(live[firsts], states[firsts].tolist(), levels[firsts].tolist(), strict=True)
    endings = [tables.text(one, level) + after if ok else None for ok, one, level in examples]
    lookahead.set_labels(groups, endings, by_label)
    lookahead.set_ids(checker.endings(listed))
    return True


def _in_text(lookahead: Lookahead, checker: EndingChecker, listed: Ids) -> None:
    state, in_json = checker.position.state, checker.position.scan is not None
    groups: Callable[[], Groups] = partial(checker.tokens.by_terms, state.terms, in_json)
    if any(isinstance(term, Substring) for term in state.terms):
        groups = QuoteGroups(state.terms, checker.tokens.index)
    labels, examples = groups()
    if isinstance(groups, QuoteGroups) and len(state.threads) == 1 and not checker.used_text:
        endings = list(map(state.completion_with, groups.rests))  # with no state for each
    else:
        endings = [checker.ending(example) for example in examples]
    if in_json and state.sensitive:
        # A group's example must make the string new, as the rest of the group does.
        colliding = checker.colliding(endings)
        for index, example in enumerate(examples):
            if example in colliding:
                members = np.flatnonzero(labels == index + 1)[: len(colliding) + 1].tolist()
                others = (token for token in members if token not in colliding)
                endings[index] = checker.ending(next(others, example))
        listed = np.array([*{*listed.tolist(), *colliding, *checker.colliding(endings)}], np.intp)
    lookahead.set_labels(groups, endings, np.arange(len(endings)))
    lookahead.set_ids(checker.endings(listed))


def _between_strings(lookahead: Lookahead, checker: EndingChecker, ids: Ids) -> None:
    tokens, numbers = checker.tokens, EndingGroups()
    ids = ids[token_index(tokens.index.vocabulary).has_bytes[ids]]
    if not checker.used_text:  # a vocabulary may have thousands of numbers, most of them alike
        heads = tokens.numbers.head[ids]
        for head in np.flatnonzero(np.bincount(heads)[1:]).tolist():
            numbers += checker.number_endings(head)
        ids = ids[heads == 0]
    lookahead.set_ids(numbers + checker.endings(ids, tokens.same_but_for_spaces))


class EndingChecker:
    """Finds the ending after a token. Most follow from the parser's state alone.

    Where keys or items could repeat, the text is checked. Then one check serves all tokens that
    differ only in a string or number that is new anyway.
    """

    def __init__(self, position: Position, tokens: TokenGroups, deep: bool):
        self.position, self.tokens, self._deep = position, tokens, deep
        self._scan = position.scan or Scan(items=False)  # only JSON has keys and items to compare
        self._checked: dict[Hashable, bytes | None] = {}
        self._compared: list[bytes] = []  # the tokens whose text was checked
        self.used_text = deep or position.state.sensitive  # if not, results hold for the state

    def ending(self, token: int) -> bytes | None:
        data = self.tokens.index.data[token]
        state, compared = self.position.state, self._deep or self.position.state.sensitive
        for byte in data:
            following = state.after(byte)
            if following is None:
                return None
            state, compared = following, compared or following.sensitive
        if not compared:
            return state.completion
        self.used_text = True
        self._compared.append(data)
        kind, leaf = self._equivalence_key(data, state)
        if (state, kind) not in self._checked:
            self._checked[state, kind] = self._check(data)
        ending = self._checked[state, kind]
        # The shared ending, or the rest of this token, may hold the same string or number again.
        is_picked = leaf and ending and leaf in data.partition(b'"')[2] + ending
        return self._check(data) if is_picked else ending

    def endings(self, ids: Ids, examples: Ids | None = None) -> EndingGroups:
        """Tokens that have the same entry in `examples` share one check."""
        found: dict[int, bytes | None] = {}
        groups: dict[bytes | None, list[int]] = {}
        shared = ids if examples is None else examples[ids]
        for token, example in zip(ids.tolist(), shared.tolist(), strict=True):
            if example not in found:
                found[example] = self.ending(token)
            groups.setdefault(found[example], []).append(token)
        return [(np.array(group, np.intp), ending) for ending, group in groups.items()]

    def number_endings(self, head: int) -> EndingGroups:
        """The tokens with this head of `NumberTokens`, in groups, and each group's ending."""
        numbers, state = self.tokens.numbers, self.position.state
        for byte in numbers.heads[head]:
            if (following := state.after(byte)) is None:
                return [(numbers.ids[head], None)]
            state = following
        if state.sensitive:
            return self.endings(numbers.ids[head])
        return [
            (group, state.completion_with(rests) if has_digits else state.completion)
            for group, has_digits, rests in numbers.groups(head, state.terms)
        ]

    def strings_written(self, endings: Iterable[bytes | None]) -> tuple[bytes, ...]:
        """Every string that a token or an ending may add after the open one."""
        texts = [ending for ending in endings if ending]
        found = {piece for text in texts for piece in text.split(b'"')[1:]}
        starts = {text.partition(b'"')[0] for text in texts}
        for data in self._compared:
            if pieces := data.split(b'"')[2:]:
                found.update(pieces, (pieces[-1] + start for start in starts))
        return tuple(found)

    def colliding(self, endings: Iterable[bytes | None]) -> set[int]:
        """Tokens after which the open string could still equal another in the document."""
        # An ending may begin inside an escape, so it is read both ways.
        texts = {head + ending for ending in endings if ending for head in (b'"', b'"\\')}
        others = self._strings.union(*(_STRING.findall(text)[1:] for text in texts))
        rests = remainders(self._open, others)
        return {token for rest in rests for token in self.tokens.index.prefixes_of(rest)}

    def _check(self, data: bytes) -> bytes | None:
        following = self.position.feed(data)
        return following.finish(careful=self._deep) if following else None

    def _equivalence_key(self, data: bytes, after: State) -> tuple[Hashable, bytes | None]:
        """A key that tokens with the same ending share, and the new string or number, if any."""
        scan = self._scan
        if scan.string >= 0:
            head, quote, tail = data.partition(b'"')
            leaf = canonical(self._open + head)
            if not quote or b"\\" in head or scan.escaped or leaf in self._strings:
                return data, None
            return ("closes", _bare(tail)), b'"%s"' % leaf
        whole = (after.completion or b"")[:1] in b",]}"
        if whole and data.isdigit() and scan.items and (number := self._number) is not None:
            value = float(number + data)
            if value not in self._numbers:
                return "digits", b"%d" % value
        return _bare(data), None

    @cached_property
    def _open(self) -> bytes:
        return self._scan.text[self._scan.string + 1 :]

    @cached_property
    def _strings(self) -> set[bytes]:
        scan = self._scan
        keys = scan.inside.seen if scan.inside and scan.in_key else ()
        found = set(map(canonical, _STRING.findall(scan.text[: scan.string])))
        return found | {key for key in keys if isinstance(key, bytes)}

    @cached_property
    def _number(self) -> bytes | None:
        """The digits of the number being written; None in an exponent."""
        match = _OPEN_NUMBER.search(self._scan.text[-250:])
        return match[0] if match else None

    @cached_property
    def _numbers(self) -> set[float]:
        return set(map(float, _NUMBER.findall(self._scan.text)))


def _bare(data: bytes) -> bytes:
    """Between tokens of JSON, whitespace changes nothing."""
    before, quote, after = data.partition(b'"')
    return b"".join(before.split()) + quote + after
