"""The reported faults on a real GPU. Each test has its own process: some kill the CUDA context."""

import re

import accelerate
import pytest
import torch
from transformers import AutoModelForCausalLM

import constrained_gen as cg
from constrained_gen.kernels import guard
from tests import toys
from tests.kernels import third_party
from tests.kernels.models import assert_close, decoded_logits, logits, split_map, tiny
from tests.kernels.simulated_triton import CPU_ERRORS, record_launches
from tests.simulated_devices import in_own_process

pytestmark = pytest.mark.gpu


def errors(model):
    report = cg.doctor(model, toys.byte_level(300))
    found = [f for f in report.findings if f.level != "ok" and f.topic not in ("eos", "path")]
    return "\n".join(map(str, found))


def assert_generates_under_a_constraint(model):
    tokenizer = toys.byte_level(300)
    constraint = cg.regex(r"\d{2}-[a-c]{2}", tokenizer)
    result = cg.generate(model, tokenizer, "a", constraint, max_new_tokens=8)
    assert re.fullmatch(r"\d{2}-[a-c]{2}", result.text)


@pytest.mark.parametrize("route", third_party.LIGER_ROUTES)
@in_own_process
def test_liger_on_the_gpu_then_partly_then_wholly_on_the_cpu(route, tmp_path):
    original = tiny()
    expected = decoded_logits(original)
    model = third_party.ligered(route, original, tmp_path).cuda()
    assert not errors(model)
    launches = record_launches()
    logits(model, "cuda")
    unguarded = launches[:]

    accelerate.dispatch_model(model, split_map("cuda:0", "cpu"), main_device="cpu")
    with pytest.raises(ValueError, match=CPU_ERRORS):
        logits(model, "cuda")
    assert "cannot run on cpu" in errors(model)
    assert_close(decoded_logits(guard(model), "cuda"), expected)
    assert not errors(model)

    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    launches.clear()
    logits(model.cuda(), "cuda")
    assert launches == unguarded
    assert_close(decoded_logits(model, "cuda"), expected)
    assert_close(decoded_logits(model, "cpu"), expected)
    assert_generates_under_a_constraint(model)
    assert_close(decoded_logits(model.cpu()), expected)


@in_own_process
def test_liger_after_offload_kills_the_context_without_guard():
    model = third_party.apply_liger(accelerate.cpu_offload(tiny(), execution_device="cuda:0"))
    with pytest.raises(RuntimeError):
        logits(model, "cuda")
    with pytest.raises(RuntimeError, match="illegal memory access"):
        torch.ones(1, device="cuda").item()


@in_own_process
def test_liger_after_offload_with_guard():
    expected = decoded_logits(tiny())
    whole = accelerate.cpu_offload(tiny(), execution_device="cuda:0")
    partly = accelerate.dispatch_model(tiny(), split_map(0, "cpu"))
    for model in (whole, partly):
        third_party.apply_liger(model)
        assert "overwritten accelerate's hook" in errors(model)
        assert_close(decoded_logits(guard(model), "cuda"), expected)
        assert not errors(model)


@in_own_process
def test_inputs_on_the_cpu_and_a_bystander():
    patched, bystander = tiny(), tiny()
    expected = decoded_logits(bystander)
    third_party.apply_liger(patched.cuda())
    with pytest.raises(RuntimeError, match="same device"):
        logits(patched, "cpu")
    assert_close(decoded_logits(guard(patched), "cpu"), expected)
    with pytest.raises(ValueError, match=CPU_ERRORS):
        logits(bystander)
    assert_close(decoded_logits(guard(bystander)), expected)


@in_own_process
def test_fla_on_the_cpu_then_on_the_gpu_then_on_both(tmp_path):
    expected = third_party.without_fla(tmp_path)
    third_party.wire_in_fla()
    model = AutoModelForCausalLM.from_pretrained(tmp_path).cpu()
    with pytest.raises(Exception, match=CPU_ERRORS):
        logits(model)
    assert "cannot run on cpu" in errors(model)
    assert_close(decoded_logits(guard(model)), expected)

    # fla multiplies float32 on tensor cores, hence the wider tolerance.
    launches = record_launches()
    assert_close(decoded_logits(model.cuda(), "cuda"), expected, 1e-2)
    assert any("chunk" in name for name in launches)
    assert any("recurrent" in name for name in launches)
    assert not errors(model)
    assert_generates_under_a_constraint(model)

    accelerate.dispatch_model(model, split_map("cpu", "cuda:0"), main_device="cpu")
    assert_close(decoded_logits(model), expected, 1e-3)


@in_own_process
def test_hub_kernels_then_a_move_to_the_cpu(tmp_path):
    expected = decoded_logits(tiny())
    model = third_party.kernelize(tiny().cuda(), tmp_path)
    launches = record_launches()
    logits(model, "cuda")
    unguarded = launches[:]
    assert len(unguarded) == 9
    assert not errors(model)
    with pytest.raises(ValueError, match=CPU_ERRORS):
        logits(model.cpu())

    assert_close(decoded_logits(guard(model)), expected)
    launches.clear()
    on_gpu = logits(model.cuda(), "cuda")
    assert launches == unguarded
    assert_close(decoded_logits(model, "cuda"), expected)
    assert_close(logits(torch.compile(model, backend="eager"), "cuda"), on_gpu)


@in_own_process
def test_use_kernels_then_a_move_to_the_cpu(tmp_path):
    repository = third_party.hub_repository(tmp_path)
    from transformers import KernelConfig

    original, model = tiny(), tiny().cuda()
    # What `use_kernels=True` calls; `from_pretrained` itself fails on a local repository.
    config = KernelConfig({"RMSNorm": f"{repository}:Norm"}, use_local_kernel=True)
    model.set_use_kernels(True, config)
    on_gpu = logits(model, "cuda")
    with pytest.raises(ValueError, match=CPU_ERRORS):
        logits(model.cpu())
    assert_close(decoded_logits(guard(model)), decoded_logits(original))

    compiled = torch.compile(model.cuda(), backend="eager", fullgraph=True)
    assert_close(logits(compiled, "cuda"), on_gpu)

    launches = record_launches()
    assert len(cg.kernels.patch(model).patched) == 9
    launches.clear()
    assert_close(logits(model, "cuda"), on_gpu)
    assert launches.count("_rms_norm") == 5


@in_own_process
def test_a_guarded_liger_model_compiles_into_one_graph():
    model = tiny().cuda()
    expected = logits(model, "cuda")
    guard(third_party.apply_liger(model))
    assert_close(logits(torch.compile(model, backend="eager", fullgraph=True), "cuda"), expected)
