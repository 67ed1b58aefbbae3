"""Constraints compiled for a vocabulary, and each row's state in them.

Processors and the runtime know grammars only through the names below.
"""

from constrained_gen.automata.json.guessing import Basis, Guess
from constrained_gen.grammar.backends.base import TokenBitmask
from constrained_gen.grammar.budget.repetition import (
    CHECK_INTERVAL,
    SHORTEST_REPETITION,
    first_repetition,
    repeats,
)
from constrained_gen.grammar.compiled import CompiledConstraint
from constrained_gen.grammar.confidence import TokenLogprobs, token_logprobs, top_logprobs
from constrained_gen.grammar.outputs import IncrementalParser, Output, ToolCall
from constrained_gen.grammar.state import GrammarState, RowRanking, fill_bitmasks

__all__ = [
    "CHECK_INTERVAL",
    "SHORTEST_REPETITION",
    "Basis",
    "CompiledConstraint",
    "GrammarState",
    "Guess",
    "IncrementalParser",
    "Output",
    "RowRanking",
    "TokenBitmask",
    "TokenLogprobs",
    "ToolCall",
    "fill_bitmasks",
    "first_repetition",
    "repeats",
    "token_logprobs",
    "top_logprobs",
]
