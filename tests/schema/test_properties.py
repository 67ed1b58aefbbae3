"""Random schemas, judged by jsonschema."""

import json

import jsonschema
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import constrained_gen as cg
from benchmarks.harness.judge import fault
from benchmarks.harness.walks import STRATEGIES, Walker
from tests.schema.strategies import VALUES, schemas

SLOW = [HealthCheck.too_slow]


def compiled(schema, tokenizer, **options):
    try:
        return cg.json_schema(schema, tokenizer, **options)
    except cg.UnsupportedSchema:
        return None


@pytest.fixture(scope="module")
def walker(tokenizer):
    return Walker(tokenizer)


@settings(max_examples=250, suppress_health_check=SLOW)
@given(schemas(), st.lists(VALUES, min_size=12, max_size=12))
def test_rewrites_never_widen(tokenizer, schema, values):
    constraint = compiled(schema, tokenizer, key_order="any")
    for value in values if constraint else ():
        if constraint.accepts(json.dumps(value, ensure_ascii=False)):
            jsonschema.validate(value, schema)


@settings(max_examples=250, suppress_health_check=SLOW)
@given(
    schemas(),
    st.sampled_from(["flexible", "single_line", "compact"]),
    st.sampled_from(["declared", "any"]),
    st.sampled_from([0, 1, 5, 25]),
    st.integers(0, 2**32),
)
def test_hostile_walks_end_valid_and_in_time(
    tokenizer, walker, schema, whitespace, key_order, slack, seed
):
    constraint = compiled(schema, tokenizer, whitespace=whitespace, key_order=key_order)
    walker.seed(seed)
    for strategy in STRATEGIES if constraint else ():
        budget = constraint.min_tokens + slack
        ids = walker.walk(constraint.logits_processor(max_new_tokens=budget), strategy, budget)
        text = tokenizer.decode(ids[:-1], clean_up_tokenization_spaces=False)
        assert ids[-1] == tokenizer.eos_token_id, text
        assert fault(schema, text) is None, text
