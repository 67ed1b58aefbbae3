"""A schema's patterns, judged by Node.js. `cg.regex` is judged by `re`."""

import itertools
import json
import random
import re
import shutil
import subprocess
from typing import Annotated

import pydantic as p
import pytest

import constrained_gen as cg

# With the `u` flag where that compiles. Null for a pattern that is malformed either way.
JUDGE = """
const {patterns, texts} = JSON.parse(require("fs").readFileSync(0, "utf8"));
const compile = (p, flags) => { try { return new RegExp(p, flags); } catch { return null; } };
console.log(JSON.stringify(patterns.map((pattern) => {
  const regex = compile(pattern, "u") || compile(pattern, "");
  return regex && texts.map((text) => regex.test(text));
})));
"""
CASES = [
    (r"^[\w-\.]+$", ["a-b.c"], ["a/b", "a,b"]),
    (r"^[\d-a-c]$", ["-", "a", "c", "1"], ["b"]),
    (r"^[+-\d]$", ["+", "-", "1"], [","]),
    (r"^[\p{Lu}-z]$", ["A", "z", "-"], ["a"]),
    (r"^\uD83D\uDE00{2}$", ["😀😀"], ["😀"]),
    (r"^[\ud83d\ude00-\ud83d\ude4f]$", ["🙂"], ["🚀", "-"]),
    (r"^[^\uD83D\uDE00]$", ["🙂"], ["😀"]),
    (r"^(a|[])$", ["a"], ["", "]"]),
    (r"^[^]*[a-z]$", ["\na"], ["A"]),
    (r"^\h\_\8\x4\u12\k$", ["h_8x4u12k"], [""]),
    (r"^\1\18\400[\c1]\c$", ["\x01\x018 0\x11\\c"], [""]),
    (r"^(?<$a>x)(?<é>y)$", ["xy"], [""]),
    (r"^\u{1F600}\cJ$", ["😀\n"], [""]),
    (r"^a{1, 2}$", ["a{1, 2}"], ["a"]),
]


def judged(patterns, texts):
    if not shutil.which("node"):
        pytest.skip("needs Node.js")
    given = json.dumps({"patterns": patterns, "texts": texts})
    run = subprocess.run(["node", "-e", JUDGE], input=given, capture_output=True, text=True)
    return json.loads(run.stdout)


def admitted(constraint, texts):
    return [text for text in texts if constraint.accepts(json.dumps(text, ensure_ascii=False))]


@pytest.mark.parametrize(("pattern", "good", "bad"), CASES)
def test_what_python_refuses_or_misreads(tokenizer, pattern, good, bad):
    constraint = cg.json_schema({"pattern": pattern}, tokenizer)
    assert admitted(constraint, good + bad) == good
    assert [constraint.parse(json.dumps(text, ensure_ascii=False)) for text in good] == good
    assert admitted(cg.json_schema({"not": {"pattern": pattern}}, tokenizer), good + bad) == bad
    keys = {"patternProperties": {pattern: True}, "additionalProperties": False}
    objects = [{text: 1} for text in good + bad]
    assert admitted(cg.json_schema(keys, tokenizer), objects) == objects[: len(good)]


def test_node_agrees_with_those_cases():
    texts = [text for _, good, bad in CASES for text in good + bad]
    # Browsers have no properties in a pattern that needs their leniency.
    cases = [case for case in CASES if r"\p" not in case[0]]
    verdicts = judged([pattern for pattern, _, _ in cases], texts)
    for (pattern, good, bad), found in zip(cases, verdicts, strict=True):
        assert [text for text in good + bad if found[texts.index(text)]] == good, pattern


@pytest.mark.parametrize(
    ("pattern", "remedy"),
    [
        (r"\A[\w-.]", "write ^"),
        (r"\x{41}", r"write \u0041"),
        (r"[\w-.][^]]", r"write \]"),
        (r"(?<a>x)\k<a>", "backreference"),
        (r"\1(x)", "backreference"),
    ],
)
def test_what_neither_dialect_reads_is_refused(tokenizer, pattern, remedy):
    with pytest.raises(cg.UnsupportedSchema, match=re.escape(remedy)) as caught:
        cg.json_schema({"pattern": pattern}, tokenizer)
    assert caught.value.keyword == "pattern"


@pytest.mark.parametrize(
    ("pattern", "for_python"),
    [
        *((one, one) for one in ("^a{,2}$", r"\Aa\Z", r"^[\a]$", r"^\U00000061\N{DIGIT ONE}$")),
        *((one, one) for one in (r"^[]a]+$", r"^\[[^]]*\]$", r"^[][]$", r"^\[[^]]*$")),
        (r"a\z", r"a\Z"),
        (r"^\pL$", "^[a-zA-Z]$"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*is read as Python's")
def test_a_pattern_that_was_written_for_python_is_read_so(tokenizer, pattern, for_python):
    texts = ["", "a", "aa", "aaa", "a{,2}", "AaZ", "az", "pL", "a1", "\a", "]a", "[", "[a]", "[]]"]
    good = [text for text in texts if re.search(for_python, text)]
    constraint = cg.json_schema({"type": "string", "pattern": pattern}, tokenizer)
    assert good and admitted(constraint, texts) == good
    assert [constraint.parse(json.dumps(text)) for text in good] == good
    negated = cg.json_schema({"not": {"pattern": pattern}}, tokenizer)
    assert admitted(negated, texts) == [text for text in texts if text not in good]
    keys = {"patternProperties": {pattern: True}, "additionalProperties": False}
    objects = admitted(cg.json_schema(keys, tokenizer), [{text: 1} for text in texts])
    assert objects == [{text: 1} for text in good]


def test_that_reading_is_not_silent(tokenizer):
    with pytest.warns(UserWarning, match=r"/pattern is read as Python's.*write \{0,7\}"):
        cg.json_schema({"pattern": "^a{,7}$"}, tokenizer)


PIECES = r"a b z 1 , - - [ [ [^ ] ] \w \d \W \. \- \] \\ \c \h \1 \8 \0 \x \u \A \k { } {1} {,2}"
PIECES += r" ( ) (?: (?<n> | * + ? . ^ \x61 \u0062 \cJ \141"


@pytest.mark.slow
def test_random_patterns_mean_what_they_mean_to_node(tokenizer):
    draw, pieces = random.Random(0), PIECES.split()
    patterns = ["".join(draw.choices(pieces, k=draw.randint(1, 5))) for _ in range(900)]
    patterns += [f"[{pattern}]" for pattern in patterns[:500]]
    patterns = [f"^(?:{pattern})$" for pattern in patterns]
    texts = [*"abchkuxzA18,-.[]{}^\\\n\0\x01", *map("".join, itertools.product("a-]\\c", repeat=2))]
    compared = 0
    for pattern, found in zip(patterns, judged(patterns, texts), strict=True):
        if found is None or not any(found) or re.search(r"\\A|\{,2|\[\^?\]", pattern):
            continue
        try:
            constraint = cg.json_schema({"type": "string", "pattern": pattern}, tokenizer)
        except cg.UnsupportedSchema as error:
            assert re.search("unlike Python|backreference|anchor", str(error)), pattern
            continue
        assert admitted(constraint, texts) == list(itertools.compress(texts, found)), pattern
        compared += 1
    assert compared > 300


@pytest.mark.parametrize("pattern", [r"\Aa{,2}\Z", r"^[]a]+[^]]?$", r"^\a?\N{DIGIT ONE}?a$"])
def test_regex_and_python_types_keep_pythons_dialect(tokenizer, pattern):
    texts = ["", "a", "aa", "aaa", "a{,2}", "]", "]b", "1a", "Aa"]
    expected = [text for text in texts if re.fullmatch(pattern, text)]
    assert list(filter(cg.regex(pattern, tokenizer).accepts, texts)) == expected
    typed = Annotated[str, p.Field(pattern=re.compile(pattern))]
    assert admitted(cg.json_schema(typed, tokenizer), texts) == expected


@pytest.mark.parametrize("pattern", [r"\A\pL{1, 2}\z", r"^\x{61}+$", r"^[]a]+$", r"(?i)\Aa\z"])
def test_pydantics_own_patterns_are_rusts(tokenizer, pattern):
    typed = Annotated[str, p.Field(pattern=pattern)]
    texts = ["", "a", "A", "aa", "aaa", "a{1, 2}", "]", "x" * 61]
    valid = p.TypeAdapter(list[p.OnErrorOmit[typed]]).validate_python(texts)
    assert admitted(cg.json_schema(typed, tokenizer), texts) == valid
