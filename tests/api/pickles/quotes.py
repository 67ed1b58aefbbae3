"""Constraints with quotes and no source, and a `Thinking` by itself, as earlier code stored them.

This module wrote `quotes1.pickle` and `quotes2.pickle` in checkouts that had those versions of the
format, as `python -m tests.api.pickles.quotes FILE`. Never write them again.
"""

import pickle
import sys
from pathlib import Path

import constrained_gen as cg
from tests.api.pickles.cases import toy_tokenizer

SCHEMA = {
    "type": "object",
    "properties": {"said": {"type": "string", "x-quote": True}},
    "required": ["said"],
    "additionalProperties": False,
}


def build(tokenizer):
    tool = {"name": "note", "parameters": SCHEMA}
    found = {
        "handwritten": cg.json_schema(SCHEMA, tokenizer),
        "tool": cg.tool_call([tool], tokenizer, format="hermes", tool_choice="required"),
        "thinking": cg.Thinking("<a>", "</a>", 7),
    }
    return found | ({"typed": cg.json_schema(cg.Quote, tokenizer)} if "Quote" in dir(cg) else {})


if __name__ == "__main__":
    stored = {name: pickle.dumps(one, protocol=4) for name, one in build(toy_tokenizer()).items()}
    Path(sys.argv[1]).write_bytes(pickle.dumps(stored, protocol=4))
