"""A call changes the garbage collector's threshold only while it runs."""

import gc

import pytest

import constrained_gen as cg
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.tasks.collector import rare_collections
from tests.runtime.cases import family_model


@pytest.fixture(autouse=True)
def thresholds():
    before = gc.get_threshold()
    gc.set_threshold(900, 11)
    yield gc.get_threshold()
    gc.set_threshold(*before)


def test_a_call_raises_it_and_puts_it_back(tokenizer, thresholds, monkeypatch):
    model, seen, forward = family_model("llama", tokenizer), set(), ModelRunner.forward
    monkeypatch.setattr(
        ModelRunner, "forward", lambda *given: seen.add(gc.get_threshold()[0]) or forward(*given)
    )
    cg.generate(model, tokenizer, "a", None, max_new_tokens=2)
    assert seen == {100_000} and gc.get_threshold() == thresholds
    with pytest.raises(TypeError, match="Prompt 0"):
        cg.generate(model, tokenizer, [1], None)
    assert gc.get_threshold() == thresholds


def test_calls_may_end_in_any_order(thresholds):
    first, second = rare_collections(), rare_collections()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert gc.get_threshold()[0] == 100_000
    second.__exit__(None, None, None)
    assert gc.get_threshold() == thresholds


@pytest.mark.parametrize("own", [0, 100_000, 10**6])
def test_a_program_that_collects_rarely_or_never_keeps_its_setting(own):
    gc.set_threshold(own)
    with rare_collections():
        assert gc.get_threshold()[0] == own
    assert gc.get_threshold()[0] == own


def test_a_setting_made_during_a_call_stays():
    with rare_collections():
        gc.set_threshold(5000)
    assert gc.get_threshold()[0] == 5000
