"""Constraints whose syntax another dialect reads otherwise, and what release 0.2 made of them.

`dialects.pickle` holds them, and those of `TEXTS` that each accepted. This module wrote
it in a checkout of 0.2, as `python -m tests.api.pickles.dialects FILE`. Never write it again.
"""

import itertools
import json
import pickle
import sys
from pathlib import Path

from pydantic import Field, RootModel

import constrained_gen as cg
from tests import toys

PATTERNS = [
    r"^a{,2}$",
    r"\Aa+\Z",
    r"\Ab\z",
    r"^[\ab]$",
    r"^\pL\PL$",
    r"^\N{LATIN SMALL LETTER A}\U00000062$",
    r"^[]a]+$",
    r"^[^]a]$",
    r"^[][]$",
    r"^[a\ud83c\udf00-\udfff]$",
]
GRAMMARS = [
    "start: /a.*?b/",
    "start: /a|ab/",
    'start: "a" "b"\n%ignore " "',
    'start: "a" TEXT "]" | "b"  // a comment\nTEXT: /.+/  // and no line break',
    '%llguidance {"no_forcing": true}\nstart: "a"{2}',
]
TEXTS = ["".join(text) for n in range(4) for text in itertools.product("ab] \a", repeat=n)]


class Letters(RootModel):
    root: str = Field(pattern=r"\A\pL{2}\z")


def spelt(name, text):
    """A text as the output of that constraint."""
    if name.startswith("thinking"):
        return f"<think></think>{text}"
    return text if name in GRAMMARS else json.dumps(text)


def build(tokenizer):
    return {
        **{one: cg.json_schema({"type": "string", "pattern": one}, tokenizer) for one in PATTERNS},
        **{one: cg.lark(one, tokenizer) for one in GRAMMARS},
        "typed": cg.json_schema(Letters, tokenizer),
        "thinking": cg.lark("start: /a|ab/", tokenizer, thinking=cg.Thinking()),
    }


if __name__ == "__main__":
    from tests.api.pickles import dialects  # so that the pickle does not name `__main__`

    constraints = dialects.build(toys.FAMILIES["byte_fallback"]())
    accepted = {
        name: [text for text in TEXTS if one.accepts(spelt(name, text))]
        for name, one in constraints.items()
    }
    Path(sys.argv[1]).write_bytes(pickle.dumps((constraints, accepted), protocol=4))
