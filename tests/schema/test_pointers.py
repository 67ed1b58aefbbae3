"""Edits of a JSON text."""

import json

from hypothesis import given
from hypothesis import strategies as st

from constrained_gen.schema.pointers import edited, keys_of, leaves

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
