"""Our kernels on a real GPU."""

import accelerate
import pytest
import torch

from constrained_gen.kernels import formulas, patch, unpatch
from constrained_gen.kernels.libraries import call_on
from constrained_gen.kernels.patching import Launcher, distance
from tests.kernels.fused.parity import assert_parity
from tests.kernels.fused.test_patch import FAMILIES
from tests.kernels.models import IDS, assert_close, decoded_logits, logits, split_map, tiny

pytestmark = pytest.mark.gpu
TOLERANCES = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


@pytest.fixture
def launches(monkeypatch):
    seen = []

    def recording(device, op, args, kwargs):
        seen.append(op)
        return call_on(device, op, args, kwargs)

    monkeypatch.setattr("constrained_gen.kernels.patching.call_on", recording)
    return seen


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_each_kernel_matches_its_formula(dtype):
    assert_parity(Launcher.for_this_machine(), "cuda", dtype, TOLERANCES[dtype])


def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB")
    launcher = Launcher.for_this_machine()
    x = torch.randn(2**19 + 8, 4096, device="cuda", dtype=torch.bfloat16)
    tail, weight = x[-4:], x[0]
    got = launcher.rms_norm(x, weight, 1e-6, 0.0, False)[-4:].clone()
    assert distance(got, formulas.rms_norm(tail, weight, 1e-6)) < 8e-3
    got = launcher.gated(x, x, "silu")[-4:].clone()
    assert distance(got, formulas.gated(tail, tail, "silu")) < 8e-3
    q, angles = x.view(1, -1, 32, 128).transpose(1, 2), x[None, :, :128]
    got = launcher.rope(q, q[:, :1], angles, angles)[0][:, :, -4:]
    last = q[:, :, -4:], angles[:, -4:]
    assert distance(got, formulas.rope(last[0], last[0], last[1], last[1])[0]) < 8e-3


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_family_keeps_its_logits(model_type, launches):
    for dtype, tolerance in {torch.float32: 1e-4, torch.bfloat16: 2e-2}.items():
        model = tiny(model_type).to("cuda", dtype)
        expected = logits(model, "cuda")
        report = patch(model)
        assert report.device_type == "cuda" and not report.rejected and not report.unknown
        launches.clear()
        assert_close(logits(model, "cuda"), expected, tolerance)
        assert len(launches) == len(report.patched)
        unpatch(model)
        assert torch.equal(logits(model, "cuda"), expected)


def test_any_placement(launches):
    model = tiny()
    expected = decoded_logits(model)
    patch(model)
    launches.clear()
    assert torch.equal(decoded_logits(model), expected)
    assert not launches
    assert_close(decoded_logits(model.cuda(), "cuda"), expected)
    assert launches
    offloaded = accelerate.dispatch_model(tiny(), split_map(0, "cpu"))
    assert not patch(offloaded).rejected
    assert_close(decoded_logits(offloaded, "cuda"), expected)


def test_autocast(launches):
    model = tiny("qwen3").cuda()
    with torch.autocast("cuda", torch.bfloat16):
        expected = logits(model, "cuda")
        report = patch(model)
        launches.clear()
        assert_close(logits(model, "cuda"), expected, 2e-2)
    assert len(launches) == len(report.patched) == 13


def test_gradients_with_a_frozen_first_layer(launches):
    original, model = tiny().cuda(), tiny().cuda()
    patch(model)
    launches.clear()
    for each in (original, model):
        each.model.embed_tokens.requires_grad_(False)
        each.model.layers[0].requires_grad_(False)
        each(IDS.cuda(), labels=IDS.cuda()).loss.backward()
    assert len(launches) == 4
    for own, expected in zip(model.parameters(), original.parameters(), strict=True):
        if expected.requires_grad:
            assert_close(own.grad, expected.grad, 1e-3)


@torch.no_grad()
def test_a_cuda_graph_replays_on_new_inputs(launches):
    original, model = tiny().cuda(), tiny().cuda()
    patch(model)
    ids = IDS.cuda()
    mask = torch.ones(2, 1, 7, 7, dtype=torch.bool, device="cuda").tril()
    model(ids, attention_mask=mask, use_cache=False)
    launches.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = model(ids, attention_mask=mask, use_cache=False).logits
    assert len(launches) == 9
    ids.copy_(ids.flip(1))
    graph.replay()
    assert_close(output, original(ids).logits)


def test_compiled_generation_with_a_static_cache():
    model = tiny().cuda()
    expected = decoded_logits(model, "cuda")
    patch(model)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(logits(compiled, "cuda"), logits(model, "cuda"))
    model.generation_config.cache_implementation = "static"
    assert_close(decoded_logits(model, "cuda"), expected, 1e-3)
