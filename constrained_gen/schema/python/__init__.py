"""JSON schemas for Python types."""

from constrained_gen.schema.python.narrowing import schema_of
from constrained_gen.schema.python.portable import portable_schema_of

__all__ = ["portable_schema_of", "schema_of"]
