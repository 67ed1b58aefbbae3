"""A pushdown automaton over the graph. It knows, at any byte, the shortest way to finish.

The backend makes the masks; this runs beside it only for checks and near the end of a budget. It
takes any whitespace between tokens, and leaves repeated keys and items to the scanner.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from constrained_gen.automata.json import graph
from constrained_gen.automata.json.graph import ArrayRule, Layout, Node, ObjectRule, Rule
from constrained_gen.automata.regular.counted import tabulated_string
from constrained_gen.automata.regular.shortest import shortest, without_maximum
from constrained_gen.automata.regular.terms import EMPTY, NOTHING, Term, words
from constrained_gen.concurrency import cached_property

# What the top of a stack waits for. A frame is a tuple of one of these and its arguments.
END = 0  # nothing
VALUE = 1  # node
LEXEME = 2  # the rest of a scalar or key: term, and FREE_KEY, RELAXED or 0
COLON = 3  # node
OPENED = 4  # a member or the closer: rule, state
MEMBER = 5  # a member, after a comma: rule, state
COMMA = 6  # a comma or the closer: rule, state

FREE_KEY = 1  # the model names the key
RELAXED = 2  # the term has lost its maximum length

Frame = tuple[Any, ...]
Thread = tuple[Frame, "State | None"]  # a top frame, and all the stacks that may lie below it

_WHITESPACE = b" \t\r\n"


class Machine:
    """`relaxed` forgets a maximum length wherever it cannot change an ending.

    Then a string has one state, not one for each length. Another matcher must enforce the maximum.
    `tabulated` builds a DFA for each string whose endings would take a search at every step.
    """

    def __init__(self, root: Node, layout: Layout, relaxed: bool = False, tabulated: bool = False):
        self.layout, self._relaxed, self._tabulated = layout, relaxed, tabulated
        self.states: dict[tuple[Thread, ...], State] = {}
        self.end = self.state([((END,), None)])
        self.start = self.state([((VALUE, root), self.end)])

    def state(self, threads: Iterable[Thread]) -> State:
        """Threads with equal frames are merged, or ambiguous recursion would double them."""
        parents: dict[Frame, State | None] = {}
        for frame, parent in threads:
            other = parents.setdefault(frame, parent)
            if other is not parent and other and parent:
                parents[frame] = self.state(other.threads + parent.threads)
        key = tuple(parents.items())
        if self._relaxed and len(key) == 1:
            ((frame, parent),) = key
            if frame[0] == LEXEME and not frame[2] and parent and not parent.sensitive:
                term = without_maximum(frame[1])
                key = key if term is frame[1] else (((LEXEME, term, RELAXED), parent),)
        return self.states.get(key) or self.states.setdefault(key, State(self, key))

    def step(self, thread: Thread, byte: int, repeated: bool) -> Iterator[Thread]:
        frame, parent = thread
        kind = frame[0]
        if parent is None:
            return
        if kind == LEXEME:
            yield from _lexeme(frame[1].after(byte), frame[2], parent)
            if frame[1].nullable:  # a number ends only with the next byte
                for above in parent.threads:
                    yield from self.step(above, byte, repeated)
        elif byte in _WHITESPACE:
            yield thread
        elif kind == VALUE:
            for option in frame[1].options:
                if isinstance(option, Term):
                    is_opening = self._tabulated and byte == ord('"')
                    term = tabulated_string(option) if is_opening else option
                    yield from _lexeme(term.after(byte), 0, parent)
                elif byte == option.opener[0]:
                    yield (OPENED, option, option.start), parent
        elif kind == COLON:
            if byte == self.layout.colon[0]:
                yield self._after(self.layout.colon, ((VALUE, frame[1]), parent))
        else:
            yield from self._in_container(frame, parent, byte, repeated)

    def _in_container(
        self, frame: Frame, parent: State, byte: int, repeated: bool
    ) -> Iterator[Thread]:
        kind, rule, state = frame
        if repeated and isinstance(rule, ArrayRule) and rule.unique:
            return
        if byte == rule.closer[0]:
            if kind != MEMBER and rule.final(state):
                yield from parent.threads
        elif kind == COMMA:
            if byte == self.layout.comma[0] and next(rule.moves(state), None):
                yield self._after(self.layout.comma, ((MEMBER, rule, state), parent))
        elif isinstance(rule, ArrayRule) or byte == ord('"'):
            for key, node, after in rule.moves(state):
                then = self.state([((COMMA, rule, after), parent)])
                if key is None:
                    yield from self.step(((VALUE, node), then), byte, False)
                else:
                    term, mark = (words([key]), 0) if isinstance(key, bytes) else (key, FREE_KEY)
                    yield from _lexeme(term.after(byte), mark, self.state([((COLON, node), then)]))

    def after_key(self, state: State, key: bytes) -> State | None:
        """Past a whole declared key, in one step. Readings of it as a free key are left out."""
        threads = [
            ((COLON, node), self.state([((COMMA, rule, after), parent)]))
            for rule, parent, (name, node, after) in state.next_keys
            if name == key
        ]
        return self.state(threads) if threads else None

    def _after(self, separator: bytes, thread: Thread) -> Thread:
        """`thread`, once the rest of a separator has come."""
        if len(separator) == 1:
            return thread
        return (LEXEME, words([separator[1:]]), 0), self.state([thread])

    def closing(self, frame: Frame) -> bytes | None:
        """The shortest text that finishes this frame, and leads to its parent."""
        kind = frame[0]
        if kind == END:
            return b""
        if kind == LEXEME:
            return shortest(frame[1])
        if kind in (VALUE, COLON):
            text: bytes = frame[1].text
            return text if kind == VALUE else self.layout.colon + text
        rule: Rule = frame[1]
        members = rule.rest(frame[2], self.layout)
        if members is None:
            return None
        if kind == MEMBER and not members:
            moves = [(key, node) for key, node, after in rule.moves(frame[2]) if rule.final(after)]
            if not moves:
                return None
            members = [min((graph.member_text(*move, self.layout) for move in moves), key=len)]
        if kind == COMMA:
            return self.layout.comma.join([b"", *members]) + rule.closer
        return self.layout.comma.join(members) + rule.closer


def _lexeme(term: Term, mark: int, parent: State) -> Iterable[Thread]:
    if term is NOTHING:
        return ()
    return parent.threads if term is EMPTY else (((LEXEME, term, mark), parent),)


class State:
    """Every way to read the text so far. Equal states are one object, which remembers its steps."""

    def __init__(self, machine: Machine, threads: tuple[Thread, ...]):
        self.machine = machine
        self.threads = threads
        self._next: dict[int, State | None] = {}
        # Whether what may follow depends on earlier keys or items, which a state does not hold.
        self.sensitive: bool = any(
            _compares(frame) or (parent is not None and parent.sensitive)
            for frame, parent in threads
        )

    def after(self, byte: int, repeated: bool = False) -> State | None:
        """`repeated`: the byte ends an item that its array already has."""
        key = byte + 256 * repeated
        try:
            return self._next[key]
        except KeyError:
            found = [new for old in self.threads for new in self.machine.step(old, byte, repeated)]
            state = self._next[key] = self.machine.state(found) if found else None
            return state

    def after_text(self, data: bytes) -> State | None:
        state: State | None = self
        for byte in data:
            state = state and state.after(byte)
        return state

    @cached_property
    def completion(self) -> bytes | None:
        """The shortest ending. It may repeat a key or an item if the state is `sensitive`."""
        endings = []
        for frame, parent in self.threads:
            own = self.machine.closing(frame)
            above = b"" if parent is None else parent.completion
            if own is not None and above is not None:
                endings.append(own + above)
        return min(endings, key=len, default=None)

    def completion_with(self, rests: tuple[bytes | None, ...]) -> bytes | None:
        """The shortest ending, if `rests` were the shortest matches of `self.terms`."""
        parents = (parent for frame, parent in self.threads if frame[0] == LEXEME)
        endings = [
            rest + parent.completion
            for rest, parent in zip(rests, parents, strict=True)
            if rest is not None and parent and parent.completion is not None
        ]
        return min(endings, key=len, default=None)

    @cached_property
    def doubtful(self) -> int:
        """How many bytes of `completion` could repeat something. The rest is always right."""
        state: State | None = self
        for count, byte in enumerate(self.completion or b""):
            if state is None or not state.sensitive:
                return count
            state = state.after(byte)
        return len(self.completion or b"")

    @cached_property
    def next_keys(self) -> list[tuple[ObjectRule, State | None, graph.Move]]:
        """Between an object's members: each move to the next, with its rule and what follows."""
        return [
            (frame[1], parent, move)
            for frame, parent in self.threads
            if frame[0] >= OPENED and isinstance(frame[1], ObjectRule)
            for move in frame[1].moves(frame[2])
        ]

    @cached_property
    def is_relaxed(self) -> bool:
        """Whether it may allow more than the language does."""
        return any(frame[0] == LEXEME and frame[2] == RELAXED for frame, _ in self.threads)

    @cached_property
    def is_exact(self) -> bool:
        """Whether it is known to take only what the language does, and to have an ending."""
        return not self.is_relaxed and all(term.simple for term in self.terms)

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The scalars and keys that are being written."""
        return tuple(frame[1] for frame, _ in self.threads if frame[0] == LEXEME)


def _compares(frame: Frame) -> bool:
    if frame[0] == LEXEME:
        return bool(frame[2] == FREE_KEY)
    if frame[0] < OPENED:
        return False
    rule = frame[1]
    if isinstance(rule, ObjectRule):
        is_short = (bool(rule.extras) and frame[2][1] < rule.low) or rule.lacks_witness(frame[2])
        return is_short or (frame[0] != COMMA and rule.takes_extra(frame[2]))
    return bool(rule.unique)
