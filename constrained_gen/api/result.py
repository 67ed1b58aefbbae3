"""What `generate` returns. Pickled Results name this module."""

from constrained_gen.engine.result import Field, Result, Usage
from constrained_gen.grammar import ToolCall

__all__ = ["Field", "Result", "ToolCall", "Usage"]
