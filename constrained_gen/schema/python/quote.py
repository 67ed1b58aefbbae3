"""`Quote`, the type of a string that is copied from the source."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

# In the schema that we enforce, this `$comment` tells a `Quote` from a handwritten "x-quote". That
# keyword was a mere annotation in 0.2, so it alone may go without a source.
QUOTE_TYPE = "constrained_gen.Quote"


@dataclass(frozen=True)
class FromSource:
    """Pickles of types that hold a `Quote` name this class, so it stays here."""

    def __get_pydantic_core_schema__(self, kind: Any, handler: Any) -> Any:
        schema = handler(kind)
        return {**schema, "metadata": {**schema.get("metadata", {}), QUOTE_TYPE: True}}

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return {**handler(schema), "x-quote": True}


Quote = Annotated[str, FromSource()]
"""A `str` that is a stretch of the source, character for character."""
