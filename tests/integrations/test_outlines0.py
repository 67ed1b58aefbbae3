"""The sampler adapter in outlines 0.2.3's own loop. `make test-outlines0` installs that."""

import itertools

import pytest
import torch

import constrained_gen as cg
from constrained_gen.integrations import outlines as ours
from tests import cases, toys
from tests.cases import PATTERN, judge
from tests.simulated_devices import PRELOADED, SIM0, SIM1, with_simulated_devices

theirs = pytest.importorskip("outlines.samplers", reason="needs outlines 0.2.3")
loop = pytest.importorskip("outlines.generate.generator")
guides = pytest.importorskip("outlines.fsm.guide")
PRELOADED.append(__name__)

NAMES = ["greedy", "multinomial", "beam_search"]
samplers = pytest.mark.parametrize("name", NAMES)
makers = pytest.mark.parametrize("maker", ["theirs", "ours"])


def make(maker, name):
    module = theirs if maker == "theirs" else ours
    return getattr(module, name)(*[] if name == "greedy" else [3])


def run(sampler, model_on="cpu", weights_on="cpu", tokens_on=None, rng_on="cpu", steps=8):
    """Two prompts, set up as outlines' SequenceGenerator does. Returns new ids and weights."""
    tokenizer = toys.byte_level()
    model = toys.tiny_model(tokenizer).to(model_on)

    @torch.no_grad()
    def forward(token_ids, attention_masks, cache):
        return model(token_ids.to(model_on), use_cache=False).logits[:, -1], None

    prompts = torch.tensor([[5, 6], [70, 80]]).repeat_interleave(sampler.samples, dim=0)
    prompts, rows = prompts.to(tokens_on or weights_on), len(prompts)
    guide = guides.StopAtEOSGuide(type("Tokens", (), {"eos_token_id": 1, "vocabulary": {}}))
    states = loop.sequence_generator(
        forward,
        sampler,
        [guide] * rows,
        prompts,
        torch.zeros(rows, device=weights_on),
        torch.ones_like(prompts),
        [0] * rows,
        torch.Generator(rng_on).manual_seed(7),
    )
    *_, last = itertools.islice(states, steps)
    assert last.token_ids.device == prompts.device
    return last.token_ids[:, 2:].tolist(), pytest.approx(last.weights.tolist(), abs=1e-3)


def check_two_devices(maker, name, model_on, other, rng_on="cpu", alone_rng_on="cpu"):
    with pytest.raises(RuntimeError, match=r"same device|device type for generator"):
        run(make("theirs", name), model_on, other, rng_on=rng_on)
    ids, weights = run(make(maker, name), model_on, model_on, rng_on=alone_rng_on)
    for tokens_on in (other, model_on):
        adapted = cg.OutlinesSampler(make(maker, name))
        found = run(adapted, model_on, other, tokens_on, rng_on)
        assert found[0] == ids and found[1].expected == weights


def check_constrained(maker, name, *devices):
    tokenizer = toys.byte_level()
    constraint = cg.regex(PATTERN, tokenizer)
    for budget in (None, constraint.min_tokens + 2):
        given = constraint.logits_processor(budget) if budget else constraint
        sampler = cg.OutlinesSampler(make(maker, name), given)
        first, second = (run(sampler, *devices, steps=budget or 40)[0] for _ in range(2))
        assert first == second
        for row in first:
            judge(PATTERN, cases.text_of(tokenizer, row))


@makers
@samplers
@with_simulated_devices
def test_two_simulated_devices(maker, name):
    check_two_devices(maker, name, SIM1, SIM0)
    check_constrained(maker, name, SIM1, SIM0)


@pytest.mark.gpu
@makers
@samplers
def test_cpu_and_gpu(maker, name):
    check_two_devices(maker, name, "cuda", "cpu", rng_on="cpu", alone_rng_on="cuda")
    check_two_devices(maker, name, "cpu", "cuda", rng_on="cuda", alone_rng_on="cpu")
    check_constrained(maker, name, "cuda", "cpu")


@samplers
def test_our_samplers_choose_as_theirs_do(name):
    ids, weights = run(make("theirs", name))
    found = run(make("ours", name))
    assert found[0] == ids and found[1].expected == weights


@makers
def test_more_beams_than_allowed_tokens(maker):
    tokenizer = toys.byte_level()
    sampler = cg.OutlinesSampler(make(maker, "beam_search"), cg.regex("z[xq]z", tokenizer))
    assert {cases.text_of(tokenizer, row) for row in run(sampler)[0]} == {"zxz", "zqz"}


def test_our_bias_logits_in_their_loop(monkeypatch):
    expected = run(theirs.greedy())[0]
    monkeypatch.setattr(loop, "bias_logits", ours.bias_logits)
    assert run(theirs.greedy())[0] == expected


def test_the_high_level_api_cannot_drop_a_constraint():
    from outlines.generate.api import SequenceGeneratorAdapter

    plain = SequenceGeneratorAdapter(None, None, cg.OutlinesSampler(ours.multinomial(2, top_k=5)))
    assert (plain.sampling_params.num_samples, plain.sampling_params.top_k) == (2, 5)
    sampler = cg.OutlinesSampler(ours.greedy(), cg.regex("a", toys.byte_level()))
    with pytest.raises(cg.ConstraintError, match="would be ignored"):
        SequenceGeneratorAdapter(None, None, sampler)
