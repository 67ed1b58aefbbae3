"""The samplers, the adapter and `bias_logits`, without outlines."""

import itertools
import subprocess
import sys

import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import constrained_gen as cg
from constrained_gen.integrations import outlines
from constrained_gen.integrations.outlines import beam_search, bias_logits, greedy, multinomial
from tests import cases
from tests.simulated_devices import SIM0, SIM1, with_simulated_devices


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


@pytest.mark.parametrize(("temperature", "k", "p"), [(0.5, 6, 0.8), (3, 4, 0.7), (2.0, 99, 0.3)])
def test_temperature_top_k_and_top_p_combine_as_in_transformers(temperature, k, p):
    logits = expected = torch.randn(1, 12, generator=seeded())
    for warp in (
        TemperatureLogitsWarper(temperature * 1.0),
        TopKLogitsWarper(k),
        TopPLogitsWarper(p),
    ):
        expected = warp(None, expected)
    sampler = multinomial(temperature=temperature, top_k=k, top_p=p)
    ids, _, weights = sampler(logits.expand(4000, -1), torch.zeros(4000), seeded())
    shares = ids.flatten().bincount(minlength=12) / 4000
    assert torch.allclose(shares, expected.softmax(-1)[0], atol=0.03)
    assert torch.allclose(weights, expected.log_softmax(-1)[0, ids.flatten()], atol=1e-5)


def test_beam_search_wide_enough_finds_the_best_sequences():
    table = torch.randn(4, 3, generator=seeded()).log_softmax(-1)
    rows, weights = torch.full((9, 1), 3), torch.zeros(9)
    for _ in range(3):
        ids, ancestors, weights = beam_search(9)(table[rows[:, -1]], weights, None)
        rows = torch.cat([rows[ancestors], ids], dim=1)
    paths = [[3, *path] for path in itertools.product(range(3), repeat=3)]
    paths.sort(key=lambda path: -sum(table[a, b] for a, b in itertools.pairwise(path)))
    assert rows.tolist() == paths[:9]


@pytest.mark.parametrize(
    "options", [{"samples": 0}, {"top_k": 0}, {"top_k": 1.5}, {"top_p": 0}, {"temperature": 0}]
)
def test_bad_settings(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        multinomial(**options)


def test_bad_arguments_to_the_adapter():
    with pytest.raises(TypeError, match="Expected a sampler"):
        cg.OutlinesSampler(greedy)
    with pytest.raises(TypeError, match="Expected a Constraint"):
        cg.OutlinesSampler(greedy(), {"type": "string"})
    with pytest.raises(ValueError, match="one weight each"):
        cg.OutlinesSampler(greedy())(torch.zeros(2, 5), torch.zeros(3), None)


def test_forced_tokens_are_not_taken_for_a_new_generation(tokenizer):
    sampler = cg.OutlinesSampler(greedy(), cg.regex("qxz", tokenizer))
    for _ in range(2):
        weights, row = torch.zeros(1), []
        for _ in range(4):
            ids, _, weights = sampler(torch.zeros(1, 420), weights, None)
            row.append(ids.item())
        assert weights.item() == 0 and cases.text_of(tokenizer, row) == "qxz"


@pytest.mark.parametrize("device", ["cpu", "meta"], ids=["same_type", "other_type"])
def test_a_stand_in_generator_draws_what_the_callers_would(monkeypatch, device):
    monkeypatch.setattr(outlines, "_serves", lambda rng, device: False)
    monkeypatch.setattr(outlines, "_new_generator", lambda device: torch.Generator())
    generator, rng = outlines.DeviceGenerator(), torch.Generator()
    for seed in (3, 3, 4):
        rng.manual_seed(seed)
        alone = seeded(seed)
        for _ in range(3):
            with generator.on(torch.device(device), rng) as local:
                assert local is not rng
                assert torch.rand(1, generator=local) == torch.rand(1, generator=alone)


def check_bias(device, other):
    logits = torch.arange(8.0).reshape(2, 4).to(device)
    with pytest.warns(UserWarning, match="-1, 4"):
        biased = bias_logits(logits, [torch.tensor([-1, 1, 4]).to(other), None])
    assert biased.device == logits.device
    assert biased.tolist() == [[-torch.inf, 1, -torch.inf, -torch.inf], [4, 5, 6, 7]]
    with pytest.raises(cg.DeadEnd, match="row 1"):
        bias_logits(logits, [[0], [4]])


def check_adapter(device, other):
    sampler = cg.OutlinesSampler(multinomial(2))
    logits, weights = torch.eye(2).log().to(device), torch.ones(2, device=other)
    home, rng = weights.device, seeded()
    for _ in range(2):
        ids, ancestors, weights = sampler(logits, weights, rng)
        assert (ids.device, ancestors.device, weights.device) == (home, home, logits.device)
        assert ids.tolist() == [[0], [1]]


@with_simulated_devices
def test_two_simulated_devices():
    check_bias(SIM1, SIM0)
    check_adapter(SIM1, SIM0)


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda")])
def test_cpu_and_gpu(devices):
    check_bias(*devices)
    check_adapter(*devices)


@pytest.mark.extended
def test_no_extra_is_imported():
    code = (
        "import sys, constrained_gen as cg, constrained_gen.integrations.lmfe\n"
        "cg.OutlinesSampler, cg.generate\n"
        "assert not {'outlines', 'outlines_core', 'lmformatenforcer'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
