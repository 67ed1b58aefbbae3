"""A heavy job does not hold up a light one, and neither changes the other's tokens."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import constrained_gen as cg
from constrained_gen.api.constraint import compiled_of
from constrained_gen.api.llm import engine_of
from constrained_gen.grammar import GrammarState
from constrained_gen.grammar.backends.earley import EarleyMatcher
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime import fair_share
from constrained_gen.runtime.loading import runner_for
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.runtime.runtime import Limits, Runtime
from constrained_gen.runtime.sequence import SamplingParams, Sequence
from tests.runtime.cases import model_of_kind, text

GRAMMAR = 'start: s\ns: s s | /[a-z]/ | "(" s ")"'
PASS, TOKEN, SLOW = 0.01, 0.002, 0.3  # seconds on the fake clock


@pytest.fixture
def clock(monkeypatch):
    """Only passes take time, and what `slow_down` names."""
    clock, forward = SimpleNamespace(now=0.0, per_pass=PASS), ModelRunner.forward

    def timed_forward(runner, cache, tokens, *more):
        clock.now += clock.per_pass + TOKEN * len(tokens)
        return forward(runner, cache, tokens, *more)

    def slow_down(kind, name):
        work = getattr(kind, name)

        def slow(one, *given):
            clock.now += SLOW * isinstance(getattr(one, "matcher", one), EarleyMatcher)
            return work(one, *given)

        monkeypatch.setattr(kind, name, slow)

    monkeypatch.setattr(ModelRunner, "forward", timed_forward)
    monkeypatch.setattr(fair_share, "clock", lambda: clock.now)
    clock.slow_down = slow_down
    return clock


def new_runtime(model, tokenizer, limits=None, **config):
    runtime = Runtime(runner_for(inspect_model(model)), tokenizer, limits or Limits())
    runtime.scheduler.config = replace(runtime.scheduler.config, **config)
    return runtime


def rows(tokenizer, prompt, budget, constraint=None, count=1):
    eos = frozenset([tokenizer.eos_token_id] if constraint else [])
    given = budget, eos, constraint and compiled_of(constraint), SamplingParams(1.0)
    return [
        Sequence(tokenizer.encode(prompt), *given, seed, top_logprobs=2) for seed in range(count)
    ]


def run(runtime, clock, sequences=None):
    """The seconds of each step, until those sequences have finished, or all."""
    seconds = []
    while not (all(one.is_finished for one in sequences) if sequences else runtime.is_idle):
        before = clock.now
        runtime.step()
        seconds.append(clock.now - before)
        assert len(seconds) < 5000
    return seconds


def assert_as_alone(model, tokenizer, clock, sequences):
    runtime, alone = new_runtime(model, tokenizer), []
    for one in sequences:
        given = one.max_new_tokens, one.eos, one.constraint, one.params, one.seed
        alone.append(Sequence(one.tokens[: one.prompt_length], *given, top_logprobs=2))
    runtime.add(alone)
    run(runtime, clock)
    for one, expected in zip(sequences, alone, strict=True):
        assert (one.exception, one.failure) == (None, None)
        assert (one.output, one.was_shaped) == (expected.output, expected.was_shaped)
        ours, theirs = ([step[0] for step in it.token_logprobs] for it in (one, expected))
        assert ours == pytest.approx(theirs, abs=1e-3) and len(ours) == len(one.output)


@pytest.mark.parametrize("config", [{}, {"pipeline_rows": 2}, {"run_ahead_after": 0}], ids=str)
@pytest.mark.parametrize(
    "slow",
    [(EarleyMatcher, "fill_bitmask"), (GrammarState, "accept_token"), (GrammarState, "restrict")],
    ids=lambda slow: slow[1],
)
def test_a_slow_grammar_takes_turns(model, tokenizer, clock, slow, config):
    clock.slow_down(*slow)
    runtime = new_runtime(model, tokenizer, **config)
    heavy = rows(tokenizer, "a", 6, cg.lark(GRAMMAR, tokenizer), 16)
    for one in heavy:  # as the server has its choices
        runtime.add([one], expects_others=True)
    steps = []
    while not all(len(one.output) for one in heavy):
        before = clock.now
        runtime.step()
        steps.append(clock.now - before)
    light = rows(tokenizer, "b", 8, cg.regex("[A-Z]{7}", tokenizer))
    runtime.add(light)
    beside = run(runtime, clock, light)
    assert not all(one.is_finished for one in heavy)
    steps += run(runtime, clock)
    assert SLOW < max(steps) < 4 * SLOW and sum(beside) < 1 + 8 * PASS
    assert runtime.scheduler.blocks.held == 0
    assert_as_alone(model, tokenizer, clock, heavy + light)


@pytest.mark.parametrize("kind", ["full", "convolution"])
def test_deferred_rows_survive_preemption_and_cancellation(tokenizer, clock, kind):
    model = model_of_kind(kind, tokenizer)
    clock.slow_down(EarleyMatcher, "fill_bitmask")
    layout = runner_for(inspect_model(model)).layout
    runtime = new_runtime(
        model, tokenizer, Limits(16 * sum(layout.block_bytes) + 12 * layout.state_bytes)
    )
    heavy = rows(tokenizer, text(0, 30), 40, cg.lark(GRAMMAR, tokenizer), 4)
    light = rows(tokenizer, text(1, 30), 40, count=2)
    runtime.add(heavy, expects_others=True)
    while not (waiting := [one for one in heavy if one.in_flight]):
        runtime.step()
    waiting[0].is_cancelled = True
    runtime.note_cancelled()
    runtime.add(light)
    run(runtime, clock)
    assert waiting[0].failure.code == "cancelled" and runtime.scheduler.blocks.held == 0
    assert_as_alone(model, tokenizer, clock, [one for one in heavy + light if not one.is_cancelled])


def test_a_long_prompt_is_read_once_and_between_a_small_requests_passes(
    model, tokenizer, clock, passes
):
    runtime, heavy = new_runtime(model, tokenizer), rows(tokenizer, text(0, 1500), 2, count=4)
    for one in heavy:
        runtime.add([one], expects_others=True)
    runtime.step()
    runtime.add(light := rows(tokenizer, "b", 8))
    assert sum(run(runtime, clock, light)) < 2 * fair_share.PREFILL_SLICE
    assert not any(one.output for one in heavy)
    assert max(run(runtime, clock)) < 1.2 * fair_share.PREFILL_SLICE
    assert sum(map(sum, passes)) < 1500 + 4 * 20 + 30
    assert_as_alone(model, tokenizer, clock, heavy + light)


def test_the_choices_of_a_request_weigh_together(model, tokenizer, clock, passes):
    runtime, clock.per_pass = new_runtime(model, tokenizer), 0.1
    for one in (heavy := rows(tokenizer, text(0, 30), 50, count=16)):
        runtime.add([one], expects_others=True)
    while not all(one.output for one in heavy):
        runtime.step()
    runtime.add(light := rows(tokenizer, "b", 8))
    passes.clear()
    run(runtime, clock, light)
    assert {len(lengths) for lengths in passes} == {1, 17}


def test_many_short_prompts_still_share_a_pass(model, tokenizer, clock, passes):
    runtime = new_runtime(model, tokenizer)
    for number in range(10):
        runtime.add(rows(tokenizer, text(number, 50), 1), expects_others=True)
    run(runtime, clock)
    assert passes[-1] == [50] * 10


def test_a_cached_prefix_does_not_make_a_job_heavy(model, tokenizer, clock):
    runtime = new_runtime(model, tokenizer)
    runtime.add(rows(tokenizer, text(1, 1000), 1))
    run(runtime, clock)
    runtime.add(rows(tokenizer, text(0, 1500), 1), expects_others=True)
    runtime.step()
    runtime.add(light := rows(tokenizer, text(1, 1000) + "b", 8))
    assert sum(run(runtime, clock, light)) < 1


def test_light_jobs_leave_a_heavy_one_half_of_the_time(model, tokenizer, clock):
    runtime = new_runtime(model, tokenizer)
    runtime.add(heavy := rows(tokenizer, text(0, 1500), 1), expects_others=True)
    light = []
    while not heavy[0].is_finished:
        if all(one.is_finished for one in light):
            runtime.add(light := rows(tokenizer, "b", 8))
        runtime.step()
        assert clock.now < 2.2 * 1500 * TOKEN


def test_light_jobs_cannot_keep_a_heavy_one_out_of_the_cache(model, tokenizer, clock):
    blocks = sum(runner_for(inspect_model(model)).layout.block_bytes)
    runtime, light = new_runtime(model, tokenizer, Limits(100 * blocks)), []
    heavy, clock.per_pass = rows(tokenizer, text(0, 1000), 1), 1.0
    for step in range(300):
        light = [one for one in light if not one.is_finished]
        for number in range(len(light), 40):
            light += rows(tokenizer, text(100 * step + number, 30), 5 + number % 7)
            runtime.add(light[-1:])
        if step == 5:
            runtime.add(heavy)
        runtime.step()
        if heavy[0].is_finished:
            break
    assert heavy[0].output


def test_a_lone_job_keeps_whole_passes_unless_others_are_expected(model, tokenizer, clock, passes):
    with cg.LLM(model, tokenizer) as llm:
        llm.generate([text(0, 900), "a"], max_new_tokens=1)
        assert max(map(sum, passes)) > 900
        passes.clear()
        engine_of(llm).driver.expects_others = True
        llm.generate([text(1, 900), "b"], max_new_tokens=1)
        assert max(map(sum, passes)) <= fair_share.PREFILL_SLICE / TOKEN
