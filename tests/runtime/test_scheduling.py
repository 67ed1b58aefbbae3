"""However rows are scheduled, each gets the answer that it would get alone."""

import random
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

import constrained_gen as cg
from constrained_gen.api.constraint import compiled_of
from constrained_gen.errors import ConstraintError
from constrained_gen.grammar import GrammarState
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime import verifier
from constrained_gen.runtime.loading import runner_for
from constrained_gen.runtime.model_runner import ModelRunner
from constrained_gen.runtime.runtime import Limits, Runtime
from constrained_gen.runtime.scheduler import Scheduler
from constrained_gen.runtime.sequence import Sequence
from tests import toys
from tests.cases import PATTERN, PROMPTS, SCHEMA, new_rows
from tests.masks.cases import DEVICES
from tests.runtime.cases import KINDS, NESTED, model_of_kind, one_by_one, text


@pytest.fixture
def preempted(monkeypatch):
    seen, preempt = [], Scheduler.preempt
    monkeypatch.setattr(Scheduler, "preempt", lambda *a: seen.append(a[1]) or preempt(*a))
    return seen


def parts_at_a_tie(model, prompt, output, expected):
    """fla multiplies float32 on tensor cores, with ten bits of precision."""
    for index, (ours, theirs) in enumerate(zip(output, expected, strict=False)):
        if ours != theirs:
            ids = torch.tensor([prompt + output[:index]])
            logits = model(ids.to(model.device)).logits[0, -1]
            assert abs(logits[ours] - logits[theirs]) < 0.01 * logits.std()
            return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kind",
    [
        # Between them, these two have full, windowed and recurrent layers.
        kind
        if kind in ("hybrid", "convolution")
        else pytest.param(kind, marks=pytest.mark.extended)
        for kind in KINDS
    ],
)
def test_random_arrivals_cancellations_and_tiny_caches(tokenizer, kind, device, preempted):
    model = model_of_kind(kind, tokenizer).to(device)
    runner, eos = runner_for(inspect_model(model)), tokenizer.eos_token_id
    constraints = [None, cg.json_schema(NESTED, tokenizer, model=model)]
    constraints += [cg.regex(one, tokenizer, model=model) for one in (PATTERN, "[A-Z]{90}")]
    rng, jobs = random.Random(kind), []
    for number in range(8):
        prompt = text(number % 2, rng.choice([0, 0, 33, 80])) + text(number + 9, rng.randint(1, 30))
        constraint = constraints[number % 4]
        budget = (constraint.min_tokens if constraint else 1) + rng.choice([0, 5, 50])
        options = constraint.generate_kwargs(budget) if constraint else {"max_new_tokens": budget}
        (expected,) = new_rows(model, tokenizer, [prompt], **options)
        jobs.append((tokenizer.encode(prompt), budget, constraint, expected))

    for trial in range(4):
        layout, blocks = runner.layout, (18, 18, 24, 200)[trial]
        memory = blocks * sum(layout.block_bytes) + 12 * layout.state_bytes
        runtime = Runtime(runner, tokenizer, Limits(memory, 3 if trial == 2 else 64))
        sizes = {"max_tokens": rng.choice([7, 40, 512]), "max_logits": rng.choice([2, 64])}
        pipeline = rng.choice([None, 2])
        sizes["run_ahead_after"] = trial % 2 * 2
        scheduler = runtime.scheduler
        scheduler.config = replace(scheduler.config, pipeline_rows=pipeline, **sizes)
        arriving, added = rng.choices(jobs, k=12), {}
        while arriving or not runtime.is_idle:
            while arriving and rng.random() < 0.4:
                prompt, budget, constraint, expected = arriving.pop()
                compiled, shared = constraint and compiled_of(constraint), len(prompt) - 1
                sequence = Sequence(
                    prompt.copy(), budget, {eos}, compiled, shared_length=shared * (trial % 2)
                )
                added[sequence] = expected
                runtime.add([sequence])
            if added and rng.random() < 0.01:
                rng.choice(list(added)).is_cancelled = True
                runtime.note_cancelled()
            runtime.step()
        for sequence, expected in added.items():
            assert sequence.is_finished and sequence.exception is None, sequence.exception
            given = sequence.tokens[: sequence.prompt_length], sequence.output, expected
            if (kind, device) == ("delta net", "cuda") and parts_at_a_tie(model, *given):
                continue
            if sequence.is_cancelled:
                assert sequence.output == expected[: len(sequence.output)]
            else:
                assert (sequence.failure, sequence.output) == (None, expected)
        assert runtime.scheduler.blocks.held == 0
    assert preempted or kind != "full"


@pytest.mark.parametrize(
    ("pipeline", "order"), [(None, [0, 1, 2, 3, 4, 5]), (2, [0, 1, 3, 5, 4, 2])]
)
def test_where_passes_overlap_a_jobs_last_rows_start_shortest_first(
    model, tokenizer, pipeline, order
):
    runtime = Runtime(runner_for(inspect_model(model)), tokenizer, Limits(max_rows=4))
    scheduler = runtime.scheduler
    scheduler.config = replace(scheduler.config, pipeline_rows=pipeline)
    lengths = enumerate([700, 10, 600, 50, 300, 20])
    runtime.add([Sequence([5] * length, 1, number=number) for number, length in lengths])
    assert [one.number for one in scheduler.waiting] == order


@pytest.mark.parametrize(
    ("pipeline", "fails", "expected"),
    [
        (None, False, ["pass", 0, "pass", 1]),
        (8, False, ["pass", "pass", 0, 1]),
        (8, True, ["pass", "pass", 1, 0]),
    ],
)
def test_where_passes_overlap_a_finished_row_is_reported_after_the_next_launch(
    model, tokenizer, monkeypatch, pipeline, fails, expected
):
    runtime = Runtime(runner_for(inspect_model(model)), tokenizer, Limits())
    runtime.scheduler.config = replace(runtime.scheduler.config, pipeline_rows=pipeline)
    events, forward = [], ModelRunner.forward

    def noted(*given):
        events.append("pass")
        if fails and len(events) > 1:
            raise RuntimeError("The second pass fails.")
        return forward(*given)

    monkeypatch.setattr(ModelRunner, "forward", noted)
    rows = [
        Sequence([5, 6], 1 + at, number=at, on_progress=lambda one: events.append(one.number))
        for at in range(2)
    ]
    runtime.add(rows)
    while not runtime.is_idle:
        runtime.step()
    assert events == expected
    assert [bool(one.exception) for one in rows] == [False, fails]


@pytest.mark.gpu
def test_rows_that_attend_to_their_prefix_together_agree_with_generate(tokenizer):
    model = model_of_kind("full", tokenizer).cuda()
    prompts = [text(0, 200) + text(n, 1 + n % 9) for n in range(1, 161)]
    found = cg.generate(model, tokenizer, prompts, None, max_new_tokens=8)
    assert found[::16] == one_by_one(model, tokenizer, prompts[::16], None, max_new_tokens=8)


@pytest.mark.parametrize("options", [{}, {"do_sample": True, "seed": 3}])
@pytest.mark.slow
def test_a_small_cache_gives_the_same_answers(model, tokenizer, options, preempted):
    prompts = [text(0, 40) + text(n, n) for n in range(1, 20)]
    roomy = cg.generate(model, tokenizer, prompts, NESTED, max_new_tokens=120, **options)
    assert not preempted
    options |= {"max_new_tokens": 120, "max_memory": "120KB"}
    assert cg.generate(model, tokenizer, prompts, NESTED, **options) == roomy and preempted


@pytest.mark.slow
def test_a_window_frees_its_old_blocks(tokenizer):
    model, prompt = model_of_kind("window", tokenizer), text(0, 900)
    expected = cg.generate(model, tokenizer, prompt, NESTED, max_new_tokens=200, fast=False)
    ours = cg.generate(model, tokenizer, prompt, NESTED, max_new_tokens=200, max_memory=8 * 4096)
    assert (ours, ours.path) == (expected, "fast")


def test_prompts_are_read_unpadded_beside_decoding_and_shared_tokens_once(model, tokenizer, passes):
    prompts = [text(0, 800) + text(n, 50 * n) for n in range(1, 10)]
    cg.generate(model, tokenizer, "a", None, max_new_tokens=1)
    passes.clear()
    results = cg.generate(model, tokenizer, prompts, None, max_new_tokens=2)
    assert sum(map(sum, passes)) == 800 + sum(range(50, 500, 50)) + 9
    assert any(1 in lengths and max(lengths) > 100 for lengths in passes)
    assert [(one.usage.prompt_tokens, one.usage.cached_tokens) for one in results[:2]] == [
        (850, 0),
        (900, 800),
    ]
    assert {one.usage.completion_tokens for one in results} == {2}
    assert (
        cg.generate(model, tokenizer, prompts[0], None, max_new_tokens=1).usage.cached_tokens == 0
    )


@pytest.mark.parametrize("kind", KINDS)
def test_several_outputs_and_options_read_their_prompt_once(tokenizer, kind, passes):
    model, prompts = model_of_kind(kind, tokenizer), [text(1, 75), text(2, 41)]
    options = {"do_sample": True, "top_k": 1, "max_new_tokens": 9}
    expected = [cg.generate(model, tokenizer, one, None, **options) for one in prompts]
    found = cg.generate(model, tokenizer, prompts, None, num_return_sequences=3, **options)
    assert found == [[one] * 3 for one in expected]
    assert [one.usage.cached_tokens for one in found[0]] == [0, 74, 74]
    passes.clear()
    cg.rank(model, tokenizer, [f"{one}\n" for one in prompts], ["Q", "WX", "ZJK"])
    assert sum(map(sum, passes)) == 76 + 42 + 2 * 6


@pytest.mark.slow
def test_a_seed_fixes_a_rows_answer_whatever_its_batch(model, tokenizer):
    def run(prompts, seed, **more):
        return cg.generate(model, tokenizer, prompts, SCHEMA, do_sample=True, seed=seed, **more)

    for fast in (True, False):
        state = torch.get_rng_state()
        alone = [run(prompt, seed, fast=fast) for seed, prompt in enumerate(PROMPTS)]
        assert run(PROMPTS, [0, 1, 2], fast=fast) == alone != run(PROMPTS, 7, fast=fast)
        assert torch.equal(torch.get_rng_state(), state)
    assert len({one.text for one in run("a", 1, num_return_sequences=4)}) > 1
    with pytest.raises(ValueError, match="2 seeds for 3 prompts"):
        run(PROMPTS, [1, 2])
    with pytest.raises(TypeError, match="whole number"):
        run(PROMPTS, "1")


@pytest.mark.parametrize("fast", [True, False])
def test_a_prompt_past_the_context_fails_alone(model, tokenizer, fast):
    alone = cg.generate(model, tokenizer, "a", NESTED, fast=fast)
    long, near, short = cg.generate(
        model, tokenizer, [text(0, 2049), text(0, 2000), "a"], NESTED, fast=fast
    )
    assert long.value is None and "2,049 tokens" in long.error and long.token_ids == []
    assert near.error is None and short == alone


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_the_cache_grows_with_the_outputs(tokenizer, kind, device, monkeypatch, passes):
    monkeypatch.setattr("constrained_gen.runtime.runtime.EXPECTED_TOKENS", 4)
    model, prompts = model_of_kind(kind, tokenizer).to(device), [text(n, 9 + n) for n in range(3)]
    options = {"max_new_tokens": 120, "logit_bias": {tokenizer.eos_token_id: -99}}
    expected = one_by_one(model, tokenizer, prompts, None, **options)
    cg.generate(model, tokenizer, "a", bool)
    passes.clear()
    found = cg.generate(model, tokenizer, prompts, None, **options)
    assert max(map(max, passes)) <= 16  # none was preempted and read again
    has_fla = (kind, device) == ("delta net", "cuda") and find_spec("fla")
    for prompt, ours, theirs in zip(map(tokenizer.encode, prompts), found, expected, strict=True):
        given = prompt, ours.token_ids, theirs.token_ids
        assert ours == theirs or (has_fla and parts_at_a_tie(model, *given))


def test_a_row_that_the_cache_cannot_hold_fails_alone(model, tokenizer):
    prompts = [text(0, 500), "a", text(1, 100)]
    big, small, growing = cg.generate(
        model, tokenizer, prompts, None, max_new_tokens=70, max_memory=10 * 4096
    )
    assert "raise max_memory" in big.error and "raise max_memory" in growing.error
    assert big.error_code == growing.error_code == "out_of_memory"
    assert small == cg.generate(model, tokenizer, "a", None, max_new_tokens=70)


def test_the_default_cache_grows_for_a_long_row(model, tokenizer, monkeypatch):
    expected = cg.generate(model, tokenizer, ["a", text(0, 500)], SCHEMA)
    monkeypatch.setattr("constrained_gen.runtime.runtime.cache_memory", lambda *_: 30_000)
    assert cg.generate(model, tokenizer, ["a", text(0, 500)], SCHEMA) == expected


def test_a_dead_end_and_a_backends_error_fail_alone(tokenizer, monkeypatch):
    model = toys.tiny_model(tokenizer)
    expected = cg.generate(model, tokenizer, "a", SCHEMA)
    failing, fill, accept = (
        cg.regex("Q{9}", tokenizer),
        verifier.fill_bitmasks,
        GrammarState.accept_token,
    )

    def fill_bitmasks(states, bitmasks, numbers, is_wanted):
        if 0 in numbers:
            raise cg.DeadEnd("No token.")
        fill(states, bitmasks, numbers=numbers)

    def accept_token(state, token):
        if state.tokens == tokenizer.encode("QQ"):
            raise ConstraintError("The backend failed.")
        return accept(state, token)

    monkeypatch.setattr(verifier, "fill_bitmasks", fill_bitmasks)
    monkeypatch.setattr(GrammarState, "accept_token", accept_token)
    dead, failed, good = cg.generate(model, tokenizer, ["a"] * 3, [SCHEMA, failing, SCHEMA])
    assert (dead.error, failed.error, failed.text) == ("No token.", "The backend failed.", "QQ")
    assert good == expected


def test_logits_that_are_not_numbers_fail_their_row_alone(tokenizer):
    model = toys.tiny_model(tokenizer)
    model.model.embed_tokens.weight.data[tokenizer.encode("Q")] = torch.nan
    options = {"do_sample": True, "seed": 0}
    bad, good = cg.generate(
        model, tokenizer, ["aQa", "a"], cg.regex("[ab]{9}", tokenizer), **options
    )
    assert "NaN" in bad.error and (bad.error_code, good.error) == ("decoding", None)


@pytest.mark.parametrize("fast", [True, False])
def test_greedy_decoding_notices_an_overflow_in_float16(tokenizer, fast):
    model = toys.tiny_model(tokenizer).half()
    model.model.embed_tokens.weight.data[tokenizer.encode("Q")] = torch.inf
    bad, good = cg.generate(
        model, tokenizer, ["aQa", "a"], cg.regex("[ab]{9}", tokenizer), fast=fast
    )
    assert "NaN" in bad.error and (bad.error_code, good.error) == ("decoding", None)


def test_passes_shrink_when_memory_runs_out(model, tokenizer, monkeypatch):
    prompts = [text(n, 90) for n in range(4)]
    expected, forward, most = (
        cg.generate(model, tokenizer, prompts, SCHEMA),
        ModelRunner.forward,
        100,
    )

    def limited(runner, cache, tokens, *more):
        if len(tokens) > most:
            raise torch.cuda.OutOfMemoryError
        return forward(runner, cache, tokens, *more)

    monkeypatch.setattr(ModelRunner, "forward", limited)
    assert cg.generate(model, tokenizer, prompts, SCHEMA) == expected
    most = 0
    with pytest.raises(torch.cuda.OutOfMemoryError):
        cg.generate(model, tokenizer, prompts, SCHEMA)
