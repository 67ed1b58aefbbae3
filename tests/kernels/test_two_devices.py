"""Real kernels on two simulated GPUs; see `simulated_triton` for what is simulated."""

import accelerate
import pytest
import torch

import constrained_gen as cg
from constrained_gen.kernels import guard, patch
from tests import toys
from tests.kernels import simulated_triton, third_party
from tests.kernels.models import assert_close, decoded_logits, logits, split_map, tiny
from tests.kernels.simulated_triton import POINTER_ERROR
from tests.simulated_devices import SIM0, SIM1, with_simulated_devices


def rope_devices(launches):
    return [device for kernel, device in launches if "rope" in kernel]


@with_simulated_devices
def test_liger_launches_on_the_device_of_its_tensors():
    expected = logits(tiny())
    placements = {
        (SIM1, SIM1): tiny().to(SIM1),
        (SIM0, SIM1): accelerate.dispatch_model(tiny(), split_map(SIM0, SIM1)),
        (SIM1,): accelerate.dispatch_model(tiny(), split_map(SIM1, "cpu"), main_device="cpu"),
    }
    third_party.liger()
    launches = simulated_triton.install()
    for devices, model in placements.items():
        third_party.apply_liger(model)
        with pytest.raises(ValueError, match=POINTER_ERROR):
            logits(model, devices[0])
        assert "may launch on the current device" in str(cg.doctor(model, toys.byte_level(300)))

        launches.clear()
        assert_close(logits(guard(model), devices[0]), expected)
        assert rope_devices(launches) == list(devices)
        assert torch.sim.current_device() == 0


@with_simulated_devices
def test_liger_after_offload_never_launches_on_unloaded_weights():
    expected = logits(tiny())
    model = third_party.apply_liger(accelerate.cpu_offload(tiny(), execution_device=SIM0))
    launches = simulated_triton.install()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        logits(model, SIM0)

    report = cg.doctor(model, toys.byte_level(300))
    assert not report.ok
    assert "overwritten accelerate's hook" in str(report)
    assert "None disagrees" in str(report)

    launches.clear()
    assert_close(logits(guard(model), SIM0), expected)
    assert sum("rms_norm" in kernel for kernel, _ in launches) == 5


@with_simulated_devices
def test_inputs_on_another_device_are_moved():
    expected = decoded_logits(tiny())
    model = third_party.apply_liger(tiny().to(SIM1))
    simulated_triton.install()
    with pytest.raises(RuntimeError, match="same device"):
        logits(model, "cpu")
    assert_close(decoded_logits(guard(model), "cpu"), expected)
    assert_close(logits(model, SIM0), logits(model, SIM1))


@with_simulated_devices
def test_fla_that_found_no_driver_is_avoided_on_a_gpu_too(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("fla's driver probe succeeds here")
    expected = third_party.without_fla(tmp_path)
    third_party.wire_in_fla()
    launches = simulated_triton.install()
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="eager")
    assert_close(decoded_logits(guard(model.to(SIM0)), SIM0), expected)
    assert not launches


@with_simulated_devices
def test_our_kernels_launch_on_the_device_of_their_tensors():
    expected = logits(tiny())
    launches = simulated_triton.install()
    for devices, model in {
        (SIM0, SIM1): accelerate.dispatch_model(tiny(), split_map(SIM0, SIM1)),
        (SIM1, SIM1): accelerate.cpu_offload(tiny(), execution_device=SIM1),
    }.items():
        assert len(patch(model).patched) == 9
        launches.clear()
        assert_close(logits(model, devices[0]), expected)
        assert len(launches) == 9
        assert rope_devices(launches) == list(devices)


@with_simulated_devices
def test_doctor_catches_a_kernel_that_computes_something_else():
    model = third_party.apply_liger(tiny().to(SIM0))
    simulated_triton.install()
    tokenizer = toys.byte_level(300)
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    report = cg.doctor(model, tokenizer)
    assert report.ok
    assert "Of 9 kernels, 9 were launched" in str(report)

    model.model.layers[1].input_layernorm.offset = 1.0
    report = cg.doctor(guard(model), tokenizer)
    (finding,) = (finding for finding in report.findings if finding.level == "error")
    assert "disagrees" in finding.message
    assert finding.message.endswith(": model.layers.1.input_layernorm.")
