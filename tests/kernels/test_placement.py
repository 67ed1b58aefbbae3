import accelerate
import pytest
import torch

from constrained_gen.kernels.placement import input_device
from tests.kernels.models import IDS, split_map, tiny
from tests.simulated_devices import SIM0, SIM1, with_simulated_devices


@with_simulated_devices
def test_simulated_devices_hold_values_and_refuse_to_mix():
    first = torch.tensor([1.0, 2.0], device=SIM0)
    second = torch.arange(2, device=SIM1) + torch.ones(2, device=SIM1)
    assert (first.device, second.device) == (torch.device(SIM0), torch.device(SIM1))
    assert (first.to(SIM1) * second).cpu().tolist() == [1.0, 4.0]
    assert torch.empty(2).copy_(first).tolist() == [1.0, 2.0]
    assert torch.zeros(2, device=SIM1).copy_(torch.ones(2)).tolist() == [1.0, 1.0]
    first[[1]] = 5
    assert first[torch.tensor([1])].item() == 5
    assert first.clone().unsqueeze_(0).shape == (1, 2)
    for other in (second, torch.ones(2)):
        with pytest.raises(RuntimeError, match="same device"):
            first + other


@with_simulated_devices
def test_generate_gives_the_same_tokens_on_a_simulated_device():
    model = tiny()
    for options in ({}, {"num_beams": 2}, {"do_sample": True}):
        tokens = []
        for device in ("cpu", SIM1, SIM0):
            torch.manual_seed(1)
            tokens.append(model.to(device).generate(IDS.to(device), max_new_tokens=3, **options))
        assert tokens[0].tolist() == tokens[1].tolist() == tokens[2].tolist()
    with torch.inference_mode():
        assert model(IDS.to(SIM0)).logits.device == torch.device(SIM0)


@with_simulated_devices
def test_input_device_follows_the_embeddings():
    assert input_device(tiny().to(SIM1)) == torch.device(SIM1)
    expected = tiny().generate(IDS, max_new_tokens=2).tolist()
    for model, device in [
        (accelerate.dispatch_model(tiny(), split_map(SIM1, SIM0)), SIM1),
        (accelerate.cpu_offload(tiny(), execution_device=SIM1), SIM1),
        (accelerate.cpu_offload_with_hook(tiny(), execution_device=SIM1)[0], SIM1),
        (accelerate.dispatch_model(tiny(), split_map("cpu", SIM0)), SIM0),
    ]:
        assert input_device(model) == torch.device(device)
        assert model.generate(IDS.to(device), max_new_tokens=2).tolist() == expected


def test_input_device_under_disk_offload(tmp_path):
    model = accelerate.disk_offload(tiny(), tmp_path, execution_device="cpu")
    assert model.device.type == "meta"
    assert input_device(model) == torch.device("cpu")


def test_a_model_without_weights_is_refused():
    with pytest.raises(ValueError, match="meta device"):
        input_device(tiny().to("meta"))
