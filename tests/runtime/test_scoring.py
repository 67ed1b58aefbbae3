"""However options are scheduled, each has the probability that one whole pass gives it."""

import math
import random
from dataclasses import replace

import pytest

import constrained_gen as cg
from constrained_gen.engine.runtime_path import score
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime.loading import runner_for
from constrained_gen.runtime.runtime import Limits, Runtime
from constrained_gen.runtime.scheduler import Scheduler
from constrained_gen.runtime.scoring import Continuations
from tests.api.test_rank import check, naive
from tests.runtime.cases import KINDS, family_model, model_of_kind, text


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_small_passes_and_tiny_caches(tokenizer, kind):
    model, rng = model_of_kind(kind, tokenizer), random.Random(kind)
    runner = runner_for(inspect_model(model))
    prompts = [tokenizer.encode(text(0, length)) for length in (1, 15, 32, 47)]
    rows = [tokenizer.encode(text(seed, length)) for seed in (1, 2) for length in (0, 1, 3, 20)]
    biases = [rng.random() for _ in rows]
    for eos in ([1, 5], []):
        expected = [
            [naive(model, prompt, row, eos or list(range(runner.width))) for row in rows]
            for prompt in prompts
        ]
        for blocks, slots in ((7, 3), (9, 5), (200, 40)):
            layout, totals, margin = runner.layout, {}, rng.choice([None, None, 9])
            memory = blocks * sum(layout.block_bytes) + slots * layout.state_bytes
            runtime = Runtime(runner, tokenizer, Limits(memory))
            sizes = {"max_tokens": rng.choice([7, 512]), "max_logits": rng.choice([2, 24, 64])}
            scheduler, turns = runtime.scheduler, rng.choice([None, 2])
            scheduler.config = replace(scheduler.config, pipeline_rows=turns, **sizes)
            work = [Continuations(prompt, rows, biases) for prompt in prompts]
            for event in score(work, eos, lambda job, to=runtime: to.add(job.sequences), margin):
                totals |= event.outputs
                if event.job.remaining:
                    runtime.step()
            assert runtime.scheduler.blocks.held == 0
            for number, exact in enumerate(expected):
                wanted = [sum(pair) for pair in zip(exact, biases, strict=True)]
                for ours, theirs in zip(totals[number].tolist(), wanted, strict=True):
                    is_skipped = margin and ours == -math.inf and theirs < max(wanted) - margin
                    assert is_skipped or ours == pytest.approx(theirs, abs=2e-3)


def test_options_need_no_sequences_of_their_own(tokenizer, monkeypatch):
    added, add = [], Scheduler.add
    model, options = model_of_kind("full", tokenizer), [text(seed, 6) for seed in range(90)]
    monkeypatch.setattr(Scheduler, "add", lambda *given: added.append(add(*given)))
    cg.rank(model, tokenizer, ["Q\n", "W\n"], options)
    assert len(added) == 2


def test_an_option_that_crosses_the_switch_of_longrope(tokenizer):
    rope = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 5.0, 9.0]}
    # The options share their first token, whose probability comes from the prompt alone.
    model = family_model("phi3", tokenizer, rope_scaling=rope, original_max_position_embeddings=24)
    for prompt in (f"{text(0, 19)}\n", f"{text(0, 30)}\n"):
        check(model, tokenizer, prompt, prompt, options=[f"Q{text(1, 4)}", f"Q{text(2, 9)}"])
