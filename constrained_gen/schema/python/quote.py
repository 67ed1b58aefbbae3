"""`Quote`, the type of a string that is copied from the source."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any


@dataclass(frozen=True)
class FromSource:
    """Pickles of types that hold a `Quote` name this class, so it stays here."""

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> Any:
        return {**handler(schema), "x-quote": True}


Quote = Annotated[str, FromSource()]
"""A `str` that is a substring of the source, character for character."""
