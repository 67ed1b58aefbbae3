"""Values as people write them, and edits of a JSON text."""

import json
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from constrained_gen.schema.pointers import edited, keys_of, leaves
from constrained_gen.tasks.extraction import conversions


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        *[("$1,200.50", "1200.5"), ("1.200,50 €", "1200.5"), ("1 200", "1200"), ("85k", "85000")],
        *[("3,5 kg", "3.5"), ("USD 2 million", "2000000"), ("−4", "-4"), ("1,00,000", "100000")],
        *[("12345678901234567890123456789012", "12345678901234567890123456789012")],
        *[("5m", None), ("3 to 5", None), ("two", None), ("1.2.3", None)],
    ],
)
def test_numbers(text, meant):
    assert conversions.number(text) == (meant and Decimal(meant))


@pytest.mark.parametrize(
    ("text", "format", "meant"),
    [
        ("15 June 2025", "date", ["2025-06-15"]),
        ("June 15th, 2025", "date", ["2025-06-15"]),
        ("15/06/25", "date", ["2025-06-15"]),
        ("2025/06/05", "date", ["2025-06-05"]),
        ("2025年6月5日", "date", ["2025-06-05"]),
        ("03/04/2025", "date", ["2025-03-04", "2025-04-03"]),
        ("15 June", "date", ["2031-06-15"]),
        ("31 de enero de 2025", "date", [f"2025-{m:02}-31" for m in (1, 3, 5, 7, 8, 10, 12)]),
        ("June 2025", "date", []),
        ("next Friday", "date", []),
        ("Friday", "date", []),
        ("3 pm", "time", ["15:00:00"]),
        ("15 June 2025", "time", []),
        ("1 May 2025 9:30 +02:00", "date-time", ["2025-05-01T09:30:00+02:00"]),
        ("1 May 2025 9:30 EST", "date-time", ["2025-05-01T09:30:00"]),
    ],
)
def test_moments(text, format, meant):
    assert conversions.moments(text, format, "Written in 2031.") == meant


def test_a_year_is_never_made_up():
    assert conversions.moments("15 June", "date", "no year") == []


VALUES = st.recursive(
    st.integers(0, 9) | st.text('a,"}', max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("k/", max_size=2), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.sampled_from("abc"), VALUES), st.sampled_from([None, 1]), st.randoms())
def test_edits_of_the_text_are_those_of_the_value(value, indent, random):
    value = json.loads(json.dumps(value))
    data, edits = json.dumps(value, indent=indent).encode(), {"new": "1"}
    for leaf in reversed([one for one in leaves(data) if one.pointer and random.random() < 0.6]):
        edits[leaf], parent = random.choice([None, "null"]), value
        *path, last = keys_of(leaf.pointer)
        for key in path:
            parent = parent[int(key) if isinstance(parent, list) else key]
        last = int(last) if isinstance(parent, list) else last
        if edits[leaf]:
            parent[last] = None
        else:
            del parent[last]
    assert json.loads(edited(data, edits)) == value | {"new": 1}
