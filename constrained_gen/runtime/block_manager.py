"""Which blocks of the cache each sequence holds, and the prefix cache.

A block's key is a hash of all tokens up to its end. Blocks that nobody holds keep their contents
until they are needed again, the least recently used first.

Whole blocks are shared in place. A prefix that ends inside a block, and any prefix of a model with
recurrent layers, needs a snapshot: the partial block and the recurrent state at that position,
cached under the key of the tokens before it. A sequence that resumes from a snapshot copies it.
"""

from __future__ import annotations

import struct
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from hashlib import blake2b

from constrained_gen.kernels.attention.cache import (
    BLOCK_SIZE,
    SCRATCH,
    ZERO_STATE,
    CacheLayout,
    CacheSize,
    Copies,
)
from constrained_gen.runtime.config import blocks_for
from constrained_gen.runtime.sequence import Sequence

_SPARE_BLOCKS = 2  # per running row, which admission leaves for them to grow into
_RUN, _KEPT_RUNS = 16, 4096  # blocks whose keys are remembered together, in 2 KB; and such runs


class BlockPool:
    """Reference-counted blocks or state slots, numbered from `first`. `cached` has them by key."""

    def __init__(self, first: int, count: int):
        self._first = first
        self._holders = [0] * max(count, first)
        self._keys: dict[int, tuple[bytes, ...]] = {}  # tuples, which the garbage collector skips
        self._empty = list(range(count - 1, first - 1, -1))
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self.cached: dict[bytes, int] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    @property
    def held(self) -> int:
        return len(self._holders) - self._first - self.free

    def grow(self, count: int) -> None:
        self._empty[:0] = range(count - 1, len(self._holders) - 1, -1)
        self._holders += [0] * (count - len(self._holders))

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            for key in self._keys.pop(block):
                del self.cached[key]
        self._holders[block] = 1
        return block

    def hold(self, blocks: Iterable[int]) -> None:
        holders = self._holders
        for block in blocks:
            if not holders[block]:
                del self._evictable[block]
            holders[block] += 1

    def release(self, blocks: Iterable[int]) -> None:
        holders = self._holders
        for block in blocks:
            holders[block] -= 1
            if not holders[block]:
                if block in self._keys:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def touch(self, block: int) -> None:
        if block in self._evictable:
            self._evictable.move_to_end(block)

    def publish(self, block: int, key: bytes) -> None:
        if key not in self.cached:
            self.cached[key] = block
            self._keys[block] = (*self._keys.get(block, ()), key)


@dataclass
class CacheCopies:
    """What has to be copied around one pass."""

    blocks: dict[int, Copies] = field(default_factory=dict)  # before it, by group
    states: Copies = field(default_factory=list)  # before it
    snapshots: Copies = field(default_factory=list)  # after it


class BlockManager:
    """Treats scheduled tokens as cached already, since passes run in the order of scheduling.

    Only sequences that ran under the same `salt` share prefixes. `keeps_prefixes` says that more
    requests may come, for which snapshots are worth taking.
    """

    def __init__(self, layout: CacheLayout, size: CacheSize, keeps_prefixes: bool):
        self.salt = b""
        self.copies = CacheCopies()
        self._windows, self._keeps_prefixes = layout.windows, keeps_prefixes
        self._pools = [BlockPool(SCRATCH + 1, count) for count in size.blocks]
        self._states = BlockPool(ZERO_STATE + 1, size.state_slots) if layout.states else None
        self._promised: set[bytes] = set()  # the keys of snapshots that are yet to be taken
        # Of the batch being scheduled: each snapshot's sequence, position, key and state slot.
        self._taken: list[tuple[Sequence, int, bytes, int]] = []
        self._forked: list[tuple[BlockPool, list[int]]] = []  # held for that batch only
        self._wanted: Counter[bytes] = Counter()  # waiting prompts by block key, if recurrent
        self._chained = lru_cache(_KEPT_RUNS)(_chained)

    @property
    def held(self) -> int:
        """The blocks and state slots in use."""
        return sum(pool.held for pool in (*self._pools, self._states) if pool)

    def grow(self, blocks: tuple[int, ...]) -> None:
        for pool, count in zip(self._pools, blocks, strict=True):
            pool.grow(count)

    def expect(self, sequence: Sequence, count: int = 1) -> None:
        """Count a waiting prompt, or with -1 forget it, to take snapshots where prompts diverge."""
        for key in self._prompt_keys(sequence) if self._states else ():
            self._wanted[key] += count
            if not self._wanted[key]:
                del self._wanted[key]

    def must_wait(self, sequence: Sequence) -> bool:
        """Whether another sequence is about to take a snapshot that this one can start from."""
        if not self._promised:
            return False
        if sequence.shared_length and self._key(sequence, sequence.shared_length) in self._promised:
            return True
        return self._states is not None and not self._promised.isdisjoint(
            self._prompt_keys(sequence)[: sequence.most_cached // BLOCK_SIZE]
        )

    def cached_length(self, sequence: Sequence) -> int:
        return self._longest_prefix(sequence)[0]

    def admit(self, sequence: Sequence, running: int) -> bool:
        """Give it the longest cached prefix, if there is room for the rest of its tokens too."""
        length, seen = self._longest_prefix(sequence)
        keys, whole = sequence.block_keys, length // BLOCK_SIZE
        sequence.released = [window.first(length) // BLOCK_SIZE for window in self._windows]
        sequence.tables = []
        for pool, skipped in zip(self._pools, sequence.released, strict=True):
            blocks = [pool.cached[key] for key in keys[skipped:whole]]
            pool.hold(blocks)
            sequence.tables.append(array("q", [SCRATCH] * skipped + blocks))
        sequence.computed, sequence.published = length, whole
        if not self._has_room(sequence, running * _SPARE_BLOCKS):
            self.free(sequence)
            return False

        key = self._key(sequence, length)
        for group, pool in enumerate(self._pools) if length % BLOCK_SIZE else ():
            pool.touch(source := pool.cached[key])
            sequence.tables[group].append(block := pool.allocate())
            self.copies.blocks.setdefault(group, []).append((source, block))
        if self._states:
            self._states.touch(source := self._states.cached[key] if length else ZERO_STATE)
            sequence.state_slot = self._states.allocate()
            self.copies.states.append((source, sequence.state_slot))
        self._plan_snapshots(sequence, seen)
        return True

    def reserve(self, sequence: Sequence, count: int) -> int:
        """Allocate blocks for up to `count` more tokens. Returns how many tokens have room."""
        if sequence.snapshots and self._states:  # a state can only be saved at the end of a pass
            count = min(count, min(sequence.snapshots) - sequence.computed)
        end = sequence.computed + count
        if len(sequence.tables[0]) * BLOCK_SIZE >= end:
            return count
        if self._windows[-1].size:
            self._release_passed(sequence)
        have = len(sequence.tables[0])
        more = min(blocks_for(end) - have, *(pool.free for pool in self._pools))
        for pool, table in zip(self._pools, sequence.tables, strict=True):
            table.extend([pool.allocate() for _ in range(more)])
        return min(count, (have + more) * BLOCK_SIZE - sequence.computed)

    def fork(self, sequence: Sequence, count: int) -> tuple[list[array[int]], int] | None:
        """Block tables and a state slot for a branch of `count` tokens after the sequence's own.
        They are freed with this batch. None if there is no room."""
        whole, rest = divmod(sequence.computed, BLOCK_SIZE)
        more, tables, slot = blocks_for(rest + count), [], SCRATCH
        if any(pool.free < more for pool in self._pools):
            return None
        if self._states:
            if not self._states.free:
                return None
            self.copies.states.append((sequence.state_slot, slot := self._states.allocate()))
            self._forked.append((self._states, [slot]))
        for group, pool in enumerate(self._pools):
            table, blocks = sequence.tables[group], [pool.allocate() for _ in range(more)]
            if rest:
                self.copies.blocks.setdefault(group, []).append((table[whole], blocks[0]))
            tables.append(table[:whole] + array("q", blocks))
            self._forked.append((pool, blocks))
        return tables, slot

    def note_prefill(self, sequence: Sequence) -> None:
        """Offer its newly scheduled blocks to other sequences, and schedule snapshots now due."""
        self._publish(sequence)
        for position in [at for at in sequence.snapshots if at <= sequence.computed]:
            key, slot = sequence.snapshots.pop(position), SCRATCH
            if self._states and self._states.free:
                slot = self._states.allocate()
                self.copies.snapshots.append((sequence.state_slot, slot))
            self._taken.append((sequence, position, key, slot))

    def end_batch(self) -> CacheCopies:
        """Publish the batch's snapshots only now: a sequence copies one before its own pass."""
        for sequence, position, key, slot in self._taken:
            self._promised.discard(key)
            for pool, table in zip(self._pools, sequence.tables, strict=True):
                if position % BLOCK_SIZE:
                    pool.publish(table[position // BLOCK_SIZE], key)
            if self._states and slot != SCRATCH:
                self._states.publish(slot, key)
                self._states.release([slot])
        for pool, blocks in self._forked:
            pool.release(blocks)
        copies, self.copies, self._taken, self._forked = self.copies, CacheCopies(), [], []
        return copies

    def free(self, sequence: Sequence) -> None:
        if not sequence.tables:
            return
        self._publish(sequence)
        for pool, table, skipped in zip(
            self._pools, sequence.tables, sequence.released, strict=True
        ):
            pool.release(reversed(table[skipped:]))  # so that a prefix is evicted last
        if self._states and sequence.state_slot != SCRATCH:
            self._states.release([sequence.state_slot])
        self._promised.difference_update(sequence.snapshots.values())
        sequence.leave_cache()

    def _has_room(self, sequence: Sequence, spare: int) -> bool:
        more = blocks_for(len(sequence.tokens)) - len(sequence.tables[0])
        for pool, window in zip(self._pools, self._windows, strict=True):
            needed = min(more, blocks_for(window.size) + 1) if window.size else more
            if pool.free < spare + needed:
                return False
        return self._states is None or self._states.free > 0

    def _longest_prefix(self, sequence: Sequence) -> tuple[int, int]:
        """The length that all layers can resume from, and the length that full attention could."""
        keys = self._keys(sequence, most := sequence.most_cached // BLOCK_SIZE)
        if not self._windows[0].size:
            cached = self._pools[0].cached
            most = next((index for index in range(most) if keys[index] not in cached), most)
        lengths = range(most * BLOCK_SIZE, 0, -BLOCK_SIZE)
        shared = sequence.shared_length
        exact = [shared] if shared // BLOCK_SIZE == most and shared <= sequence.most_cached else []
        usable = (at for at in (*exact, *lengths) if at and self._can_resume(sequence, at))
        return next(usable, 0), most * BLOCK_SIZE

    def _can_resume(self, sequence: Sequence, length: int) -> bool:
        key = self._key(sequence, length)
        if self._states and key not in self._states.cached:
            return False
        for pool, window in zip(self._pools, self._windows, strict=True):
            seen = range(window.first(length) // BLOCK_SIZE, length // BLOCK_SIZE)
            if length % BLOCK_SIZE and key not in pool.cached:
                return False
            if window.size and not all(sequence.block_keys[at] in pool.cached for at in seen):
                return False
        return True

    def _plan_snapshots(self, sequence: Sequence, seen: int) -> None:
        """`seen` is the length of a prefix that some earlier prompt had too."""
        positions = {sequence.shared_length}
        if self._states:
            counts = [self._wanted[key] for key in self._prompt_keys(sequence)]
            diverging = (
                at for at, count in enumerate(counts, 1) if count > sum(counts[at : at + 1])
            )
            # Sequences of one prompt need none past their `shared_length`.
            limit = sequence.shared_length // BLOCK_SIZE or len(counts) + 1
            positions.update((at * BLOCK_SIZE for at in diverging if at < limit), [seen])
            if self._keeps_prefixes and not sequence.shared_length:  # for the next turn of a chat
                positions.add((sequence.prompt_length - 1) // BLOCK_SIZE * BLOCK_SIZE)
        for position in positions:
            if position > sequence.computed and (self._states or position % BLOCK_SIZE):
                sequence.snapshots[position] = key = self._key(sequence, position)
                self._promised.add(key)

    def _release_passed(self, sequence: Sequence) -> None:
        """Free the blocks that no later token of the sequence sees."""
        self._publish(sequence)
        for group, window in enumerate(self._windows):
            table, done = sequence.tables[group], sequence.released[group]
            passed = window.first(sequence.computed) // BLOCK_SIZE
            self._pools[group].release(table[done:passed])
            sequence.released[group] = passed

    def _publish(self, sequence: Sequence) -> None:
        whole = sequence.computed // BLOCK_SIZE
        keys = self._keys(sequence, whole)
        for pool, table in zip(self._pools, sequence.tables, strict=True):
            for index in range(sequence.published, whole):
                pool.publish(table[index], keys[index])
        sequence.published = whole

    def _prompt_keys(self, sequence: Sequence) -> list[bytes]:
        count = sequence.prompt_length // BLOCK_SIZE
        return self._keys(sequence, count)[:count]

    def _keys(self, sequence: Sequence, count: int) -> list[bytes]:
        """The keys of at least its first `count` blocks."""
        keys, images = sequence.block_keys, sequence.images
        while (start := len(keys)) < count:
            key = keys[-1] if keys else self._root(sequence)
            end = min(start - start % _RUN + _RUN, count)
            if images and start == images.first // BLOCK_SIZE:
                key += images.digest
            elif images and start < images.first // BLOCK_SIZE:
                end = min(end, images.first // BLOCK_SIZE)
            data = _as_bytes(sequence.tokens[start * BLOCK_SIZE : end * BLOCK_SIZE])
            keys += (self._chained if end - start == _RUN else _chained)(key, data)
        return keys

    def _key(self, sequence: Sequence, length: int) -> bytes:
        """The key of its first `length` tokens, which may end inside a block."""
        whole = length // BLOCK_SIZE
        key = self._keys(sequence, whole)[whole - 1] if whole else self._root(sequence)
        if length % BLOCK_SIZE and sequence.images:
            key += sequence.images.digest
        return key + _as_bytes(sequence.tokens[whole * BLOCK_SIZE : length])

    def _root(self, sequence: Sequence) -> bytes:
        return self.salt + sequence.cache_salt + b"%d;" % sequence.shift


def _chained(key: bytes, data: bytes) -> tuple[bytes, ...]:
    """The key of each block of `data`, which follows the block with that key."""
    step = BLOCK_SIZE * struct.calcsize("i")
    blocks = (data[start : start + step] for start in range(0, len(data), step))
    return tuple([key := blake2b(key + block, digest_size=16).digest() for block in blocks])


def _as_bytes(tokens: list[int]) -> bytes:
    return struct.pack(f"{len(tokens)}i", *tokens)  # faster than `array`, on every prompt token
