"""A point in a text, with everything that decides what may follow."""

from __future__ import annotations

import heapq
import itertools
from typing import NamedTuple

from constrained_gen.automata.json.distinct import finish_array, next_bytes
from constrained_gen.automata.json.machine import State
from constrained_gen.automata.json.scanner import Scan

_SEARCH_STEPS = 1000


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
            if not careful and here.scan and (array := finish_array(here.state, here.scan)):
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
            # Only the cheap step, that of the state, is taken for bytes that stay in the queue.
            *_, text, before = heapq.heappop(queue)
            here = before.feed(text[-1:])
            if here is None or here.scan is None:
                continue
            inside = here.scan.inside
            if inside is None or (inside.depth, -len(inside.seen)) < (depth, -size):
                return text, here
            for byte in next_bytes(here.state, size + 1):
                state = here.state.after(byte)
                if state and (ending := state.completion) is not None:
                    cost = len(text) + len(ending)
                    heapq.heappush(
                        queue, (cost, -len(text), next(order), text + bytes([byte]), here)
                    )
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
