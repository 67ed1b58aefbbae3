"""Where pickles of 0.2 look for these classes."""

from constrained_gen.schema.replies import Calling, ReplySpec, Thinking

__all__ = ["Calling", "ReplySpec", "Thinking"]
