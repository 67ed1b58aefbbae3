"""Whole masks against brute force: list the language, then try every token on every prefix."""

import itertools
import json
import random
import re

import pytest

import constrained_gen as cg
from tests import toys


def spelt(alphabet, longest):
    for length in range(longest + 1):
        yield from map("".join, itertools.product(alphabet, repeat=length))


PATTERN = r" ?(a|no|1[02]){1,2}c?"
OPTIONS = ["yes", "no", "no no", " a", "", "a1"]
SCHEMA = {
    "type": "array",
    "items": {"enum": [1, 10, "a", "é", {"ok": True}]},
    "maxItems": 2,
}
CASES = {
    "regex": (
        lambda tokenizer: cg.regex(PATTERN, tokenizer),
        [text for text in spelt(" ano102c", 6) if re.fullmatch(PATTERN, text)],
    ),
    "choice": (lambda tokenizer: cg.choice(OPTIONS, tokenizer), OPTIONS),
    "lark": (
        lambda tokenizer: cg.lark('start: "[" item ("," item)? "]"\nitem: "a" | "[]"', tokenizer),
        ["[a]", "[[]]", "[a,a]", "[a,[]]", "[[],a]", "[[],[]]"],
    ),
    "json": (
        lambda tokenizer: cg.json_schema(SCHEMA, tokenizer, whitespace="compact"),
        [
            json.dumps(items, separators=(",", ":"), ensure_ascii=False)
            for count in range(3)
            for items in itertools.product(SCHEMA["items"]["enum"], repeat=count)
        ],
    ),
}


SECOND_HALF = {"byte_level": "©", "byte_fallback": "<0xA9>"}


def decoded(family, tokenizer, ids, language):
    """The texts that `ids` can begin, by the tokenizer's own decoding."""
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if "\ufffd" not in text:
        return [word for word in language if word.startswith(text)]
    # Half a character: the language has only "é", so one more token must complete it.
    text = tokenizer.decode([*ids, tokenizer.convert_tokens_to_ids(SECOND_HALF[family])])
    return [word for word in language if word.startswith(text)]


@pytest.mark.parametrize("family", ["byte_level", "byte_fallback", "sentencepiece", "unigram"])
@pytest.mark.parametrize("case", CASES)
def test_masks_hold_exactly_the_tokens_that_can_continue(family, case):
    if (family, case) == ("unigram", "json"):
        pytest.skip("this tokenizer cannot spell the language")
    tokenizer = toys.FAMILIES[family]()
    build, language = CASES[case]
    constraint = build(tokenizer)
    special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
    ordinary = set(range(len(tokenizer))) - special
    chance = random.Random(0)
    for _ in range(2 if case == "json" else 8):
        ids = []
        while tokenizer.eos_token_id not in ids:
            expected = {t for t in ordinary if decoded(family, tokenizer, [*ids, t], language)}
            if tokenizer.decode(ids, clean_up_tokenization_spaces=False) in language:
                expected.add(tokenizer.eos_token_id)
            # The head is padded, and the padding is never allowed.
            width = len(tokenizer) + 45
            assert toys.allowed_after(constraint.logits_processor(), ids, width) == expected
            ids.append(chance.choice(sorted(expected)))
        assert constraint.parse(ids) in [*language, *map(json.loads, CASES["json"][1])]
