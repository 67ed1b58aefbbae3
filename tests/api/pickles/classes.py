"""Constraints with classes of characters and optional keys, and what earlier releases made of them.

`classes1.pickle` and `classes2.pickle` hold them in those forms, with the texts that each accepted.
This module wrote them in checkouts of 0.2 and 0.3, as `python -m tests.api.pickles.classes FILE`.
Never write them again.
"""

import json
import pickle
import sys
from pathlib import Path

from pydantic import BaseModel, Field, RootModel

import constrained_gen as cg
from tests.api.pickles.cases import toy_tokenizer

WORDS = ["Jose", "José", "É", "-", "3", "٣", "ı", "\r"]
PATTERNS = [r"^\w+$", r"^\W$", r"^\d$", r"^\D$", r"(?i)^[a-z]+$", r"^.$"]


class Person(BaseModel):
    age: int = 0
    name: str = Field(pattern=r"^[\w ]+$")


class Name(RootModel):
    root: str = Field(pattern=r"^\w+$")


class Price(RootModel):
    root: float = Field(multiple_of=0.01)


def texts(name):
    if name.startswith("regex"):
        return WORDS
    if name == "thinking":
        return [f"<think></think>{word}" for word in WORDS]
    if name not in ("person", "tool"):
        return [json.dumps(word, ensure_ascii=False) for word in WORDS]
    people = [{"age": 3, "name": "Jose"}, {"name": "Jose", "age": 3}, {"name": "José"}]
    found = [json.dumps(person, ensure_ascii=False) for person in people]
    call = '<tool_call>\n{"name": "Person", "arguments": %s}\n</tool_call>'
    return found if name == "person" else [call % one for one in found]


def build(tokenizer):
    return {
        **{f"regex {one}": cg.regex(one, tokenizer) for one in PATTERNS},
        **{one: cg.json_schema({"type": "string", "pattern": one}, tokenizer) for one in PATTERNS},
        "thinking": cg.regex(r"\w+", tokenizer, thinking=cg.Thinking()),
        "person": cg.json_schema(Person, tokenizer),
        "name": cg.json_schema(Name, tokenizer),
        "tool": cg.tool_call([Person], tokenizer, format="hermes", tool_choice="required"),
    }


if __name__ == "__main__":
    from tests.api.pickles import classes  # so that the pickle does not name `__main__`

    tokenizer = toy_tokenizer()
    constraints = classes.build(tokenizer)
    accepted = {name: list(filter(one.accepts, texts(name))) for name, one in constraints.items()}
    prices = [cg.json_schema(one, tokenizer) for one in (classes.Price, {"multipleOf": 0.01})]
    Path(sys.argv[1]).write_bytes(pickle.dumps((constraints, accepted, prices), protocol=4))
