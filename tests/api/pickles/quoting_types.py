"""Types that hold a `Quote`, and their schemas as release 0.3 wrote them.

A batch job of version 2 stores a digest of that text. This module wrote `quoting_types.json` in a
checkout of that release, as `python -m tests.api.pickles.quoting_types`. Never write it again.
"""

import json
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

import constrained_gen as cg
from constrained_gen.schema.sources import json_spec

FILE = Path(__file__).with_suffix(".json")


class Review(BaseModel):
    said: cg.Quote
    summary: str
    short: cg.Quote = Field(max_length=9, description="A few words")
    maybe: cg.Quote | None = None
    handwritten: str = Field(json_schema_extra={"x-quote": True})


class Thread(BaseModel):
    first: Review
    replies: list["Thread"]


TYPES = {
    "bare": cg.Quote,
    "class": Review,
    "nested": Thread,
    "list": list[cg.Quote],
    "dict": dict[str, cg.Quote],
    "tuple": tuple[str, cg.Quote, str],
    "pattern": Annotated[cg.Quote, Field(pattern="^a")],
    "after": Annotated[cg.Quote, AfterValidator(str.strip)],
    "before": Annotated[cg.Quote, BeforeValidator(str)],
    "late length": Annotated[cg.Quote, AfterValidator(str.strip), Field(max_length=9)],
    "late pattern": Annotated[cg.Quote, AfterValidator(str.strip), Field(pattern="^a")],
    "optional with a length": Annotated[cg.Quote | None, Field(min_length=2)],
}

if __name__ == "__main__":
    texts = {name: json_spec(kind).schema for name, kind in TYPES.items()}
    FILE.write_text(json.dumps(texts, indent=2) + "\n")
