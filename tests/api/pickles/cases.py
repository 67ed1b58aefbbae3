"""The constraints that are stored beside this file, one pickle per format version.

Those files are what users have on disk: never write them again. They name `Person` and `add` in
this module. For a new format, run `python -m tests.api.pickles.cases FILE`.
"""

import pickle
import sys
from pathlib import Path

from pydantic import BaseModel

import constrained_gen as cg
from tests.structural.cases import tagged

SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 3, "maximum": 9}},
    "required": ["n"],
    "additionalProperties": False,
}


class Person(BaseModel):
    name: str
    age: int


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def toy_tokenizer():
    """Its pieces are listed, not trained, so no release of `tokenizers` changes them."""
    return tagged("special", "byte_fallback")


def build():
    import lmformatenforcer as lmfe

    tokenizer, thinking = toy_tokenizer(), cg.Thinking(max_tokens=5)
    code = lmfe.UnionParser([lmfe.RegexParser("[ab]{2}"), lmfe.StringParser("none")])
    parser = lmfe.SequenceParser([code, lmfe.JsonSchemaParser(SCHEMA)])
    return {
        "dict": cg.json_schema(SCHEMA, tokenizer, whitespace="compact"),
        "pydantic": cg.json_schema(Person, tokenizer),
        "regex": cg.regex("[0-9]{4}", tokenizer),
        "choice": cg.choice(["yes", "no"], tokenizer),
        "lark": cg.lark('start: "(" start ")" | "x"', tokenizer),
        "tools": cg.tool_call(
            [add], tokenizer, format="hermes", tool_choice="required", thinking=thinking
        ),
        "parser": cg.json_schema(parser, tokenizer),
    }


if __name__ == "__main__":
    from tests.api.pickles import cases  # so that the pickles do not name `__main__`

    stored = {name: pickle.dumps(one, protocol=4) for name, one in cases.build().items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored, protocol=4))
