"""Random schemas, judged by jsonschema."""

import json
from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import constrained_gen as cg
from benchmarks.harness.judge import fault, validator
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


@pytest.mark.slow
def test_rewrites_never_widen_and_seldom_narrow(tokenizer):
    counts = Counter()

    @settings(max_examples=250, suppress_health_check=SLOW)
    @given(schemas(), st.lists(VALUES, min_size=12, max_size=12))
    def check(schema, values):
        constraint = compiled(schema, tokenizer, key_order="any")
        for value in values:
            valid = validator(schema).is_valid(value)
            text = json.dumps(value, ensure_ascii=False)
            accepted = constraint is not None and constraint.accepts(text)
            assert valid or not accepted, text
            counts.update(valid=valid, invalid=not valid, accepted=accepted)

    check()
    # A refused schema accepts nothing, so refusals count against this share.
    assert counts["accepted"] >= 0.97 * counts["valid"]
    assert min(counts["valid"], counts["invalid"]) >= 500


@pytest.mark.slow
def test_adversarial_walks_end_valid_and_in_time(tokenizer, walker):
    counts = Counter()

    @settings(max_examples=250, suppress_health_check=SLOW)
    @given(
        schemas(),
        st.sampled_from(["flexible", "single_line", "compact"]),
        st.sampled_from(["required", "declared", "any"]),
        st.sampled_from([0, 1, 5, 25]),
        st.integers(0, 2**32),
    )
    def check(schema, whitespace, key_order, slack, seed):
        constraint = compiled(schema, tokenizer, whitespace=whitespace, key_order=key_order)
        counts.update(drawn=1, walked=constraint is not None)
        walker.seed(seed)
        for strategy in STRATEGIES if constraint else ():
            budget = constraint.min_tokens + slack
            ids = walker.walk(constraint.logits_processor(max_new_tokens=budget), strategy, budget)
            text = tokenizer.decode(ids[:-1], clean_up_tokenization_spaces=False)
            assert ids[-1] == tokenizer.eos_token_id, text
            assert fault(schema, text) is None, text

    check()
    # Some random schemas have no valid value, and are rightly refused.
    assert counts["walked"] >= 0.7 * counts["drawn"] > 0
