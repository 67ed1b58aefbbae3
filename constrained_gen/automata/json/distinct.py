"""Finishing an array of unique items without a search: take the shortest values not yet used."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable, Iterator

from constrained_gen.automata.json.graph import ArrayRule, Node, ObjectRule, reachable
from constrained_gen.automata.json.machine import OPENED, Machine, State
from constrained_gen.automata.json.scanner import Scan, value_of
from constrained_gen.automata.regular.shortest import byte_classes

_STRUCTURE = b'"0123456789-.tfn,:[]{}'


def finish_array(state: State, scan: Scan) -> tuple[bytes | None, State] | None:
    """The text that closes the nearest such array (None if values run out), and the state after it.

    None unless all readings are in one array, whose items have one type with no such array inside.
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
    unused = (entry for entry in _values(start, count) if entry[1] not in seen)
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


def next_bytes(state: State, most: int) -> bytes:
    """Bytes worth trying: of those that act alike, `most` are enough to find an unused one."""
    heads = frozenset().union(*(term.heads for term in state.terms))
    found = b"".join(group[:most] for group in byte_classes(heads))
    return found + _STRUCTURE.translate(None, found)


def _array_above(state: State) -> tuple[ArrayRule, State, int] | None:
    """The nearest array of unique items, what follows it, and the containers open inside it."""
    if "array" not in state.notes:
        readings: set[tuple[ArrayRule, State, int] | None] = set()
        for place, parent in state.threads:
            is_container = place[0] >= OPENED
            if parent and is_container and isinstance(place[1], ArrayRule) and place[1].unique:
                readings.add((place[1], parent, 0))
            elif parent and parent.sensitive and (above := _array_above(parent)):
                readings.add((above[0], above[1], above[2] + is_container))
            else:
                readings.add(None)
        state.notes["array"] = readings.pop() if len(readings) == 1 else None
    found: tuple[ArrayRule, State, int] | None = state.notes["array"]
    return found


def _item_start(machine: Machine, rule: ArrayRule) -> State | None:
    """Of a machine for one item, so that what is found holds at every index."""
    if rule not in machine.items:
        is_uniform = not rule.counters and [len(choices) for choices in rule.items] == [1]
        node = rule.items[0][0].node if is_uniform else None
        is_plain = node and not any(map(_needs_distinct, reachable(node)))
        machine.items[rule] = Machine(node, machine.layout) if node and is_plain else None
    return item.start if (item := machine.items[rule]) else None


def _needs_distinct(node: Node) -> bool:
    return any(
        (isinstance(rule, ArrayRule) and rule.unique)
        or (
            isinstance(rule, ObjectRule)
            and rule.extras
            and (rule.low > 1 or rule.few_keys or rule.witnesses)
        )
        for rule in node.options
    )


def _new_value(
    start: State, written: bytes, seen: frozenset[Hashable]
) -> tuple[bytes, Hashable] | None:
    """The rest of an item that has begun, and its value."""
    state: State | None = start
    for byte in written:
        state = state and state.after(byte)
    for text in _endings(state, 4 * len(seen) + 4) if state else ():
        if (value := _value(written + text)) is not None and value[0] not in seen:
            return text, value[0]
    return None


def _value(text: bytes) -> tuple[Hashable] | None:
    """None if it repeats a key."""
    return None if b"{" in text and Scan(items=False).feed(text)[0] is None else (value_of(text),)


def _values(start: State, count: int) -> list[tuple[bytes, Hashable]]:
    """At least `count` items with distinct values, if that many are found."""
    known: tuple[int, list[tuple[bytes, Hashable]]] = start.notes.get("values", (0, []))
    if known[0] < count:
        found: dict[Hashable, bytes] = {}
        for text in _endings(start, 1000 + 16 * count):  # a number has many spellings
            if value := _value(text):
                found.setdefault(value[0], text)
            if len(found) >= 2 * count:
                break
        known = start.notes["values"] = 2 * count, [(text, one) for one, text in found.items()]
    return known[1]


def _endings(state: State, most: int) -> Iterator[bytes]:
    """The shortest first. Mostly that one will do, so the list grows only on demand."""
    if state.completion is None:
        return
    yield state.completion
    done, count = 0, 4
    while done < most:
        wanted, texts = state.notes.get("endings", (0, []))
        if wanted < count:
            wanted, texts = state.notes["endings"] = count, _shortest(state, count)
        yield from texts[done:]
        if len(texts) < wanted:
            return
        done, count = len(texts), 4 * wanted


def _shortest(start: State, count: int) -> list[bytes]:
    """A*. Every entry has an ending, so the deepest among equals reaches one without a detour."""
    order, texts = itertools.count(), list[bytes]()
    queue = [(0, 0, 0, b"", start)]
    while queue and len(texts) < count:
        *_, text, state = heapq.heappop(queue)
        if state.completion == b"":
            texts.append(text)
        for byte in next_bytes(state, count):
            if (after := state.after(byte)) and (ending := after.completion) is not None:
                cost = len(text) + len(ending), -len(text), next(order)
                heapq.heappush(queue, (*cost, text + bytes([byte]), after))
    return texts
