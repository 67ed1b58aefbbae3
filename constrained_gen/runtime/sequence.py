"""One row of a request, from its prompt to its last token."""

from __future__ import annotations

from array import array
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from constrained_gen.errors import Failure
from constrained_gen.grammar import (
    CHECK_INTERVAL,
    CompiledConstraint,
    GrammarState,
    TokenLogprobs,
    repeats,
)
from constrained_gen.kernels.attention.cache import SCRATCH
from constrained_gen.masks.biases import Penalties
from constrained_gen.models.vision import EmbeddedPrompt
from constrained_gen.vocabulary.stop_strings import StopStrings

NO_SALT = bytes(16)  # all salts have this length, so salt plus tokens is unambiguous


@dataclass(frozen=True)
class SamplingParams:
    """The settings mean what they do to transformers. A temperature of 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    warpers: tuple[Any, ...] = ()  # transformers' own, for typical, epsilon and eta sampling
    penalties: Penalties | None = None

    @property
    def has_filters(self) -> bool:
        """Whether a token's chance to be picked may fall when others are banned."""
        return bool(self.top_k or self.top_p < 1 or self.min_p or self.warpers)


class Branch(NamedTuple):
    """Tokens that follow a prompt, and which of their log-probabilities to record."""

    tokens: list[int]
    lookups: NDArray[np.int64]  # three rows: an index of `tokens`, an id, an index of `values`


class Scoring(NamedTuple):
    """Asks for log-probabilities in place of new tokens."""

    ending: Branch  # the last tokens of the sequence
    # Continuations that share the sequence's cache. One that does not fit a pass is left out.
    branches: deque[Branch]
    values: NDArray[np.float64]  # the log-probabilities
    is_known: NDArray[np.bool_]


class Images(NamedTuple):
    """A prompt's images. Pixel tensors are large, so `load` makes them only when it is to run."""

    digest: bytes
    first: int  # the position from which the cache depends on them
    kind: frozenset[str]  # the names of the model's inputs
    load: Callable[[], Any]  # the processor's output


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, and then the output
    max_new_tokens: int = 0
    eos: frozenset[int] = frozenset()
    constraint: CompiledConstraint | None = None
    params: SamplingParams = field(default_factory=SamplingParams)
    seed: int | None = None  # None draws from torch's global generator
    stop_strings: StopStrings | None = None
    scoring: Scoring | None = None
    images: Images | None = None
    shared_length: int = 0  # of the prefix that other sequences of its prompt have too
    number: int = 0  # for messages
    top_logprobs: int = 0  # the best tokens to list at each step; 0 records no log-probabilities
    ends_repetition: bool = False  # whether it ends once it only repeats itself
    cache_salt: bytes = NO_SALT  # it shares prefixes only with sequences that have the same
    on_progress: Callable[[Sequence], None] | None = None  # called when it finishes
    is_streamed: bool = False  # whether `on_progress` is called after new tokens too

    # How far it has come.
    prompt_length: int = field(init=False)
    has_ended: bool = False  # whether it has its last token
    is_finished: bool = False  # whether the runtime is done with it
    is_cancelled: bool = False
    failure: Failure | None = None
    exception: BaseException | None = None  # a failure of the runtime, not of the row
    cached_tokens: int | None = None  # of the prompt, once it has been admitted
    was_shaped: bool = False  # whether the budget changed its output
    token_logprobs: list[TokenLogprobs] = field(default_factory=list)  # may be one pass late

    # For `FairShare`.
    job: int = 0  # the same for the sequences of one call
    reused: int = 0  # the length of the prefix that was cached when its job came

    # While it runs.
    grammar_state: GrammarState | None = None
    embedded: EmbeddedPrompt | None = None  # its images
    was_masked: bool = False  # whether its last token needed a bitmask
    history: str = ""  # its tokens as characters, for finding repeats
    is_repeating: bool = False  # whether its last draft was a repeat, and right
    distinct: dict[int, None] | None = None  # its tokens once each, for the repetition penalty
    counts: Counter[int] | None = None  # of its output's tokens, for the other penalties
    noise: dict[int, Tensor] | None = None  # by position, what it drew from torch's generator

    # Its place in the cache.
    block_keys: list[bytes] = field(default_factory=list)
    shift: int = 0  # added to its position ids, to select LongRoPE's long frequencies
    computed: int = 0  # tokens whose keys and values are in the cache, or on their way
    tables: list[array[int]] = field(init=False)
    released: list[int] = field(init=False)  # by group: its leading blocks that a window has freed
    state_slot: int = SCRATCH
    published: int = 0  # its leading blocks that are in the prefix cache
    snapshots: dict[int, bytes] = field(init=False)  # the keys of those still to take, by position
    in_flight: bool = False  # whether it waits for the logits of a pass under way
    unscored: int = 0  # with `scoring`: its rows in passes that are under way

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.leave_cache()

    def leave_cache(self) -> None:
        self.computed = self.published = self.unscored = 0
        self.tables, self.released, self.snapshots = [], [], {}
        self.state_slot, self.in_flight = SCRATCH, False

    @property
    def output(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def tokens_left(self) -> int:
        return self.prompt_length + self.max_new_tokens - len(self.tokens)

    @property
    def is_decoding(self) -> bool:
        return self.computed == len(self.tokens) - 1 >= self.prompt_length

    @property
    def most_cached(self) -> int:
        """How many tokens may come from the prefix cache, since their logits are not needed."""
        return len(self.tokens) - (len(self.scoring.ending.tokens) if self.scoring else 1)

    @property
    def is_branching(self) -> bool:
        """Whether branches are still to be scheduled."""
        return bool(self.scoring and self.scoring.branches)

    def start(self) -> None:
        """Makes what it needs for decoding. That is put off to keep waiting sequences small."""
        if self.constraint and self.grammar_state is None:
            (self.grammar_state,) = self.constraint.new_states(
                [self.tokens], self.max_new_tokens, ends_repetition=self.ends_repetition
            )
        if self.params.repetition_penalty != 1:
            self.distinct = dict.fromkeys(self.tokens)
        if self.params.penalties and self.params.penalties.counts_tokens:
            self.counts = Counter(self.output)

    def append(self, token: int) -> bool:
        """Add a token that the grammar has taken. Return whether it ends the output."""
        self.tokens.append(token)
        if self.distinct:
            self.distinct[token] = None
        if self.counts is not None:
            self.counts[token] += 1
        count = len(self.tokens) - self.prompt_length
        self.has_ended = (
            token in self.eos
            or count == self.max_new_tokens
            or (not count % CHECK_INTERVAL and self._repeats(count))
            or (self.stop_strings is not None and self.stop_strings.end_in_last(self.tokens))
        )
        return self.has_ended

    def _repeats(self, count: int) -> bool:
        # A grammar state watches for repetition itself, and closes the output validly.
        return self.ends_repetition and self.constraint is None and repeats(self.output, count)

    def fail(self, exception: BaseException) -> None:
        self.exception = exception
        self.finish()

    def finish(self, failure: Failure | None = None) -> None:
        if self.grammar_state:
            self.was_shaped = self.grammar_state.was_shaped(self.output)
        self.grammar_state = self.embedded = self.distinct = self.counts = self.noise = None
        self.history, self.failure, self.is_finished = "", failure, True
        if self.on_progress:
            self.on_progress(self)
        self.on_progress = None
