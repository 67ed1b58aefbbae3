"""A point in a text, and how to finish from there without repeating a key or a unique item."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from constrained_gen.automata.json.graph import ArrayRule, Rule, reachable
from constrained_gen.automata.json.machine import OPENED, Machine, State
from constrained_gen.automata.json.scanner import Scan, value_of
from constrained_gen.automata.memo import memoized, memoized_by_key
from constrained_gen.automata.regular.shortest import byte_classes

_SEARCH_STEPS = 1000
_STRUCTURE = b'"0123456789-.tfn,:[]{}'


class Position(NamedTuple):
    state: State
    scan: Scan | None  # None outside JSON
    depth_limit: float

    def feed(self, data: bytes) -> Position | None:
        """The position after `data`, or None if it is not allowed."""
        state, scan = self.state, self.scan
        repeats: tuple[int, ...] = ()
        if scan is not None:
            scan, repeats = scan.feed(data)
            if scan is None or scan.depth > self.depth_limit:
                return None
        for index, byte in enumerate(data):
            following = state.after(byte, index in repeats)
            if following is None:
                return None
            state = following
        return Position(state, scan, self.depth_limit)

    def finish(self, careful: bool = False) -> bytes | None:
        """A short text that completes the document; None if none is found.

        `careful` checks it even where no key or item can repeat: the depth limit is near.
        """
        if not (careful or self.state.sensitive):
            return self.state.completion
        done, here = b"", self
        while (ending := here.state.completion) is not None:
            if not careful and here.scan and (array := _finish_array(here.state, here.scan)):
                text, parent = array
                if text is None or not parent.sensitive:
                    rest = parent.completion
                    return None if text is None or rest is None else done + text + rest
                if past := here.feed(text):
                    done, here = done + text, past
                    continue
            if not careful and (past := here.feed(ending[: here.state.doubtful])):
                rest = past.state.completion
                if rest is not None and not past.state.sensitive:
                    return done + ending[: here.state.doubtful] + rest
            trail = [here]
            for index in range(len(ending)):
                if (following := trail[-1].feed(ending[index : index + 1])) is None:
                    break
                trail.append(following)
            else:
                if trail[-1].state.completion == b"":
                    return done + ending
            # Go back to where the repeated key or item began, and write another.
            back = _member_start(trail)
            found = trail[back]._other_member(trail[-1])
            if found is None:
                return None
            done, here = done + ending[:back] + found[0], found[1]
        return None

    def _other_member(self, failed: Position) -> tuple[bytes, Position] | None:
        """A* for text that adds a key or item to the container in which `failed` could not."""
        assert failed.scan is not None
        if failed.scan.inside is None:
            return None
        depth, size = failed.scan.depth, len(failed.scan.inside.seen)
        order = itertools.count()
        queue = [(0, 0, next(order), b"", self)]
        for _ in range(_SEARCH_STEPS + 16 * size):
            if not queue:
                break
            # Scanning is costly, so an entry's last byte is fed only once it leaves the queue.
            *_, text, before = heapq.heappop(queue)
            here = before.feed(text[-1:])
            if here is None or here.scan is None:
                continue
            inside = here.scan.inside
            if inside is None or (inside.depth, -len(inside.seen)) < (depth, -size):
                return text, here
            for byte, _, left in _steps(here.state, size + 1):
                cost = len(text) + left
                heapq.heappush(queue, (cost, -len(text), next(order), text + byte, here))
        return None


def _member_start(trail: list[Position]) -> int:
    """The first index from which the last position's innermost member is being written."""
    scans = [position.scan for position in trail if position.scan]
    last = scans[-1]
    for index in range(len(scans) - 1, 0, -1):
        before = scans[index - 1]
        if before.depth < last.depth:
            return index
        if before.depth == last.depth and _progress(before) != _progress(last):
            return index
    return 0


def _progress(scan: Scan) -> tuple[bool, int] | None:
    return (scan.inside.wants_key, len(scan.inside.seen)) if scan.inside else None


def _finish_array(state: State, scan: Scan) -> tuple[bytes | None, State] | None:
    """Closes the nearest array of unique items without a search, with the shortest unused values.

    Returns the text (None if values run out) and the state after it. Returns None unless all
    readings are in one array, whose items have one type and hold no such array themselves.
    """
    found, inside = _array_above(state), scan.inside
    if found is None:
        return None
    rule, parent, levels = found
    for _ in range(levels):
        inside = inside and inside.outer
    if inside is None or (start := _item_start(state.machine, rule)) is None:
        return None
    seen, written = inside.seen, scan.text[inside.start :].lstrip()
    if not (written or seen or rule.low):
        return rule.closer, parent
    count = max(rule.low, len(seen) + 1)
    values = _values(start, 1 << count.bit_length())  # a power of two, so that few lists are made
    unused = (entry for entry in values if entry[1] not in seen)
    if not written:
        first = next(unused, None)
    elif levels or state.terms:
        first = _new_value(start, written, seen)
    else:  # the item is complete
        first = None if (value := value_of(written)) in seen else (b"", value)
    if first is None:
        return None, parent
    needed, comma = count - len(seen) - 1, state.machine.layout.comma
    others = list(itertools.islice((text for text, value in unused if value != first[1]), needed))
    gap = comma[1:] if state.terms and not written else b""
    text = gap + comma.join([first[0], *others]) + rule.closer
    return text if len(others) == needed else None, parent


def _steps(state: State, most: int) -> Iterator[tuple[bytes, State, int]]:
    """The bytes worth trying, each with the next state and the length of its ending.

    Of bytes that act alike, `most` are enough to find one that makes a new key or item.
    """
    heads = frozenset().union(*(term.heads for term in state.terms))
    found = b"".join(group[:most] for group in byte_classes(heads))
    for byte in found + _STRUCTURE.translate(None, found):
        if (after := state.after(byte)) and after.completion is not None:
            yield bytes([byte]), after, len(after.completion)


@memoized
def _array_above(state: State) -> tuple[ArrayRule, State, int] | None:
    """The nearest array of unique items, what follows it, and the containers open inside it."""
    readings: set[tuple[ArrayRule, State, int] | None] = set()
    for frame, parent in state.threads:
        is_container = frame[0] >= OPENED
        if parent and is_container and isinstance(frame[1], ArrayRule) and frame[1].unique:
            readings.add((frame[1], parent, 0))
        elif parent and parent.sensitive and (above := _array_above(parent)):
            readings.add((above[0], above[1], above[2] + is_container))
        else:
            readings.add(None)
    return readings.pop() if len(readings) == 1 else None


@memoized_by_key
def _item_start(machine: Machine, rule: ArrayRule) -> State | None:
    """The start of a machine for one item, so that what is found holds at every index."""
    if rule.counters or [len(choices) for choices in rule.items] != [1]:
        return None
    node = rule.items[0][0].node
    is_nested = any(_has_distinct(inner) for one in reachable(node) for inner in one.rules)
    return None if is_nested else Machine(node, machine.layout).start


def _has_distinct(rule: Rule) -> bool:
    if isinstance(rule, ArrayRule):
        return rule.unique
    return bool(rule.extras and (rule.low > 1 or rule.few_keys or rule.witnesses))


def _new_value(
    start: State, written: bytes, seen: frozenset[Hashable]
) -> tuple[bytes, Hashable] | None:
    """The rest of an item that has begun, and its value."""
    state = start.after_text(written)
    for text in _endings(state, 4 * len(seen) + 4) if state else ():
        if not _repeats_key(written + text) and (value := value_of(written + text)) not in seen:
            return text, value
    return None


def _repeats_key(text: bytes) -> bool:
    return b"{" in text and Scan(items=False).feed(text)[0] is None


@memoized_by_key
def _values(start: State, count: int) -> list[tuple[bytes, Hashable]]:
    """`count` items with distinct values, if that many are found."""
    found: dict[Hashable, bytes] = {}
    for text in _endings(start, 1000 + 16 * count):  # a number has many spellings
        if not _repeats_key(text):
            found.setdefault(value_of(text), text)
        if len(found) >= count:
            break
    return [(text, value) for value, text in found.items()]


def _endings(state: State, most: int) -> Iterator[bytes]:
    """The state's endings, shortest first. The first mostly does, so others are found lazily."""
    if state.completion is None:
        return
    yield state.completion
    done, count = 0, 4
    while done < most:
        yield from (texts := _shortest(state, count))[done:]
        if len(texts) < count:
            return
        done, count = count, 4 * count


@memoized_by_key
def _shortest(start: State, count: int) -> list[bytes]:
    """The `count` shortest endings, by A*. Ties go to the deepest, which needs no detour."""
    order, texts = itertools.count(), list[bytes]()
    queue = [(0, 0, 0, b"", start)]
    while queue and len(texts) < count:
        *_, text, state = heapq.heappop(queue)
        if state.completion == b"":
            texts.append(text)
        for byte, after, left in _steps(state, count):
            heapq.heappush(queue, (len(text) + left, -len(text), next(order), text + byte, after))
    return texts
