"""What `generate` returns. Pickled Results name this module."""

from constrained_gen.engine.result import Alternative, Field, Result, Usage
from constrained_gen.grammar import ToolCall

__all__ = ["Alternative", "Field", "Result", "ToolCall", "Usage"]
