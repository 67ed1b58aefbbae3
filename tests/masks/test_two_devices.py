"""The safe layer on two simulated devices, which refuse to be mixed."""

import math
import sys
import types
from unittest import mock

import pytest
import torch

import constrained_gen as cg
from constrained_gen.hf.logits_bias import PenaltyProcessor
from constrained_gen.masks.apply import apply_mask, mask_on_cuda
from constrained_gen.masks.biases import take_penalties
from tests import toys
from tests.masks.cases import allowed, assert_same_bits, awkward, reference
from tests.simulated_devices import SIM0, SIM1, with_simulated_devices


@with_simulated_devices
def test_one_processor_follows_the_scores_from_device_to_device():
    only = cg.AllowedTokens(lambda *_: torch.tensor([2, 5, 6], device=SIM0))
    bias = cg.LogitsBias({2: -math.inf, (1, 5): 3.0})
    for device in (SIM1, "cpu", SIM0):
        input_ids = torch.tensor([[1], [0]], device=SIM0)
        scores = bias(input_ids, only(input_ids, torch.zeros(2, 40, device=device)))
        assert scores.device == torch.device(device)
        assert allowed(scores) == [[5, 6], [5, 6]]
        assert scores[:, 5].tolist() == [3, 0]
        scores, mask = awkward(100, torch.bfloat16)
        assert_same_bits(apply_mask(scores.to(device), mask), reference(scores, mask))


@with_simulated_devices
def test_penalties_on_another_device_than_the_ids():
    processor = PenaltyProcessor(take_penalties({"logit_bias": {2: 1.5}, "frequency_penalty": 1}))
    input_ids = torch.tensor([[0, 1, 1], [0, 2, 3]], device=SIM0)
    processor(input_ids[:, :1], torch.zeros(2, 4, device=SIM1))
    scores = processor(input_ids, torch.zeros(2, 4, device=SIM1))
    assert scores.device == torch.device(SIM1)
    assert scores.tolist() == [[0, -2, 1.5, 0], [0, 0, 0.5, -1]]


@with_simulated_devices
def test_generation_with_ids_from_the_other_device():
    model = toys.tiny_model(toys.unigram(), width=50).to(SIM1)
    prompt = torch.tensor([[1, 4]], device=SIM1)

    def fn(batch_id, input_ids):
        return torch.tensor([len(input_ids) + 10, 50], device=SIM0)

    for hook in (
        {"logits_processor": [cg.AllowedTokens(fn)]},
        {"prefix_allowed_tokens_fn": cg.clamp(fn, model)},
    ):
        with pytest.warns(UserWarning, match="ids 50:"):
            output = model.generate(prompt, max_new_tokens=3, pad_token_id=0, **hook)
        assert output.tolist() == [[1, 4, 12, 13, 14]]


@with_simulated_devices
def test_the_kernel_is_launched_with_the_scores_device_current():
    current = []
    kernel = types.SimpleNamespace(launch=lambda *_: current.append(torch.sim.current_device()))
    scores, mask = awkward(40, torch.float32)
    with (
        mock.patch.dict(sys.modules, {"constrained_gen.masks.triton_kernel": kernel}),
        mock.patch.object(torch.cuda, "device", torch.sim.device),
    ):
        masked = mask_on_cuda(scores.to(SIM1), mask.to(SIM1))
    assert (current, torch.sim.current_device()) == ([1], 0)
    assert masked.device == torch.device(SIM1)
