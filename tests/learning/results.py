"""Results as `extract` gives them, from plain values."""

import datetime
import json
from typing import Literal

import pydantic

import constrained_gen as cg
from constrained_gen.api.result import Field
from constrained_gen.schema.pointers import leaves
from constrained_gen.schema.sources import json_spec
from constrained_gen.tasks.extraction.schemas import schema_of_answers


class Item(pydantic.BaseModel):
    name: str
    price: float


class Address(pydantic.BaseModel):
    city: str
    zip: str | None = None


class Invoice(pydantic.BaseModel):
    company: str
    total: float | None = None
    due_date: datetime.date | None = None
    paid: bool | None = None
    kind: Literal["credit_note", "bill"] = "bill"
    address: Address | None = None
    tags: list[str] = []
    items: list[Item] = []


def result_of(value, schema=Invoice, source=None, **fields):
    """`fields` are by key, with "__" for "/". Each is a confidence or a `Field`."""
    text = json.dumps(value)
    found = {one.pointer: Field(0.9) for one in leaves(text.encode())}
    for key, one in fields.items():
        found["/" + key.replace("__", "/")] = one if isinstance(one, Field) else Field(one)
    given = {"value": value, "text": text, "token_ids": [], "finish": "complete", "fields": found}
    return cg.Result(**given, source=source, schema=schema_of_answers(json_spec(schema)))


def scored(pairs, schema=Invoice, **more):
    """For pairs of an answer and a label."""
    results = [result_of(given, schema) for given, _ in pairs]
    return cg.score(results, [(f"t{at}", one[1]) for at, one in enumerate(pairs)], schema, **more)
