"""Strings, numbers, patterns and formats, judged by `re`, `json` and jsonschema."""

import calendar
import json
import math
import re

import pytest
import regex
from hypothesis import given, settings
from hypothesis import strategies as st

import constrained_gen as cg
from benchmarks.harness.judge import fault
from benchmarks.harness.walks import STRATEGIES, Walker
from constrained_gen.automata.regular import charsets, dialects, formats

NUMBER, INTEGER = {"type": "number"}, {"type": "integer"}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": '^[^"]*$'}, [r'"a\\b\n"'], [r'"\""', r'"\u0022"']),
        ({"pattern": r"^[^\\]*$"}, [r'"\""'], [r'"\\"', r'"\u005c"']),
        ({"pattern": r"^\W$"}, ['"-"', '"€"', '"🙂"', '"é"'], ['"_"']),
        ({"pattern": r"^\D$"}, ['"é"', '"٣"'], ['"3"']),
        ({"pattern": r"^\d$"}, ['"3"'], ['"٣"', r'"3\n"']),
        ({"not": {"pattern": r"^\d$"}}, ['"a"', '"٣"'], ['"3"', r'"3\n"']),
        ({"pattern": r"^(?!ab)(?=.*c)[a-c]+$"}, ['"acb"'], ['"abc"', '"aa"']),
        ({"maxLength": 1}, [r'"\ud83d\ude42"', r'"\/"', '"🙂"'], [r'"\ud83d"', '"ab"', '"\n"']),
        ({"exclusiveMaximum": 1}, ["0.9999999999999999"], ["0." + "9" * 20, "1", "1.0", "1e0"]),
        ({"exclusiveMinimum": 0}, ["1e-05", "0.001"], ["1e-999", "0.0", "-0.0"]),
        ({"const": 9007199254740993}, ["9007199254740993"], ["9007199254740992"]),
        ({"minimum": 9007199254740993}, ["9007199254740993"], ["9007199254740993.0"]),
        (NUMBER, ["1e+307", "-0.0", "2.5E-3"], ["1e999", "9" * 400 + ".0", "01", "1.", "NaN"]),
        (INTEGER, ["9" * 100], ["9" * 4301]),
        (
            {"multipleOf": 0.01},
            ["0.25", "3", "0.07", "10907340.62"],
            ["0.001", "1.01" + "0" * 20 + "1"],
        ),
        ({"multipleOf": 1e-8}, ["1e-05", "2.5e-7"], ["1e-9"]),
        ({"maximum": 5000}, ["2e3", "5.0E+3"], ["5.1e3", "1e4"]),
        ({"minimum": 2e-5, "maximum": 5e-4}, ["2e-05", "3e-4"], ["1e-5", "6e-4"]),
        ({"minimum": 1e-40, "maximum": 5e-34}, ["6.6e-36", "4e-34"], ["0", "6e-34"]),
        ({"minimum": 0, "maximum": 1e200}, ["1e+200", "3e150"], ["1e300"]),
        ({"enum": [0.001, 1e-05]}, ["1e-3", "0.001", "0.00001", "1e-5"], ["0.0001"]),
        ({"not": INTEGER}, ["19.90", "3.14159265358", "123456789012.5", "1e-7"], ["2.0", "1e3"]),
        ({"multipleOf": 86400, "minimum": 1}, ["172800"], ["0", "86401"]),
        ({}, ["[" * 60 + "]" * 60], ["[" * 1000 + "]" * 1000, '{"a":' * 300 + "1" + "}" * 300]),
        ({"format": "date"}, ['"2024-02-29"'], ['"2023-02-29"', '"0000-01-01"']),
        ({"format": "date-time"}, ['"2016-12-31T23:59:59Z"'], ['"2016-12-31T23:59:60Z"']),
        ({"format": "made-up"}, ['"anything"'], []),
    ],
)
def test_admits_only_what_validates(tokenizer, schema, good, bad):
    constraint = cg.json_schema(schema, tokenizer)
    assert [text for text in good + bad if constraint.accepts(text)] == good
    assert not any(fault(schema, text) for text in good)


BOUNDS = st.integers(-2000, 2000) | st.floats(-1e30, 1e30) | st.decimals(-9, 9, places=2).map(float)


@settings(max_examples=120)
@given(BOUNDS, BOUNDS, st.booleans(), st.booleans(), st.lists(BOUNDS, max_size=4))
@pytest.mark.slow
def test_ranges_are_exact(tokenizer, low, high, low_open, high_open, others):
    low, high = sorted([low, high])
    schema = {"exclusiveMinimum" if low_open else "minimum": low}
    schema["exclusiveMaximum" if high_open else "maximum"] = high
    constraint = cg.json_schema(schema, tokenizer)
    near = [math.nextafter(bound, way) for bound in (low, high) for way in (-math.inf, math.inf)]
    for value in [low, high, int(low), int(high), (low + high) / 2, *near, *others]:
        for text in (json.dumps(value), f"{value:.30f}", f"{value:.3e}"):
            valid, accepted = fault(schema, text) is None, constraint.accepts(text)
            assert valid or not accepted, text
            if text == json.dumps(value) and not 0 < abs(value) < 1e-307:
                assert accepted == valid, text


ATOMS = st.sampled_from(["a", "b", ".", "[^a]", r"\d", r"\W", '"', r"\\", "é", "(?i:A)", "()"])
PATTERNS = st.recursive(
    ATOMS | st.sampled_from(["^", "$", "(?=a)", "(?!b)"]),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner)
        | st.builds("({}){}".format, inner, st.sampled_from(["?", "*", "+", "{2}", "{1,3}?"]))
    ),
    max_leaves=6,
)


@settings(max_examples=200)
@given(PATTERNS, st.lists(st.text('abA1-"\\', max_size=4), min_size=15, max_size=15))
@pytest.mark.slow
def test_patterns_mean_what_they_mean_to_re(tokenizer, pattern, texts):
    for schema in ({"pattern": pattern}, {"not": {"pattern": pattern, "type": "string"}}):
        try:
            constraint = cg.json_schema(schema, tokenizer)
        except cg.UnsupportedSchema as error:
            assert "repeat" in str(error)
            continue
        anchors_repeat = re.search(r"(?<!\[)[$^].*\)[*+{]", pattern)
        for text in texts:
            valid = bool(re.search(pattern, text)) == ("pattern" in schema)
            accepted = constraint.accepts(json.dumps(text))
            assert accepted == valid or (valid and anchors_repeat), text


@pytest.mark.parametrize("letter", "dDwWsS")
def test_classes_hold_only_what_every_dialect_puts_in_them(letter):
    text = "".join(chr(c) for low, high in charsets.EVERY for c in range(low, min(high, 0x20000)))
    narrow, wide = (
        dialects.category(letter, wide, False, dialects.Dialect.SHARED) for wide in (False, True)
    )
    for dialect, flags in ((re, 0), (regex, 0)):
        runs = dialect.finditer(f"\\{letter}+", text, flags=flags)
        held = charsets.common(tuple((ord(r[0][0]), ord(r[0][-1])) for r in runs), charsets.EVERY)
        assert not charsets.minus(held, wide)
        assert not charsets.minus(charsets.common(narrow, ((0, 0xD7FE), (0xE000, 0x1FFFF))), held)


def test_every_leap_day(tokenizer):
    constraint = cg.json_schema({"format": "date"}, tokenizer)
    years = [year for year in range(2500) if constraint.accepts(f'"{year:04}-02-29"')]
    assert years == [year for year in range(1, 2500) if calendar.isleap(year)]


@pytest.mark.parametrize("name", sorted(formats.KNOWN))
def test_formats_pass_their_checkers(tokenizer, name):
    schema = {"type": "string", "format": name, "minLength": 6}
    constraint, walker = cg.json_schema(schema, tokenizer), Walker(tokenizer)
    for strategy in STRATEGIES:
        budget = constraint.min_tokens + 20
        ids = walker.walk(constraint.logits_processor(max_new_tokens=budget), strategy, budget)
        assert fault(schema, tokenizer.decode(ids[:-1])) is None
