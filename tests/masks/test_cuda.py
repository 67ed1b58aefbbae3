"""What only a CUDA device shows: the launch, its fallback, and a host that runs ahead."""

import contextlib
import math
import sys
import types
import warnings

import pytest
import torch

import constrained_gen as cg
from constrained_gen.masks import apply
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.masks.bits import pack, words
from tests.masks.cases import DEVICES, allowed, assert_same_bits, awkward, reference

KERNEL = "constrained_gen.masks.triton_kernel"

pytestmark = pytest.mark.filterwarnings("error:Triton cannot run")


@pytest.fixture(autouse=True)
def triton_not_given_up(monkeypatch):
    monkeypatch.setattr(apply, "_without_triton", set())


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def no_compiler(*arguments):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "module", [None, types.SimpleNamespace(launch=no_compiler)], ids=["missing", "no compiler"]
)
def test_without_triton_the_scores_are_the_same_and_one_warning_says_why(
    device, module, monkeypatch
):
    monkeypatch.setitem(sys.modules, KERNEL, module)
    if device == "cpu":
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    scores, mask = awkward(300, torch.bfloat16, device=device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            masked = apply.mask_on_cuda(scores.to(device), mask.to(device))
            assert_same_bits(masked, reference(scores, mask))
    assert len(caught) == 1
    assert ("Failed to find" if module else "ModuleNotFoundError") in str(caught[0].message)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [50_257, 128_256, 151_936])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_real_widths(width, dtype):
    scores, mask = awkward(width, dtype, device="cuda")
    assert mask.is_pinned()
    assert_same_bits(apply_mask(scores.cuda(), mask), reference(scores, mask))


@pytest.mark.gpu
@pytest.mark.parametrize("triton", [True, False])
def test_the_host_never_waits(triton):
    scores, mask = awkward(5000, torch.float32, device="cuda")
    given, input_ids = scores.cuda(), torch.zeros(len(scores), 3, dtype=torch.long).cuda()
    if not triton:
        apply._without_triton.add(given.device)
    bias, only = cg.LogitsBias({7: -math.inf, 9: 2.0}), cg.AllowedTokens(lambda *_: [7, 9])
    zeros = torch.zeros_like(given)
    bias(input_ids, zeros)  # The first call puts the biases on the device.
    with no_host_sync():
        masked = apply_mask(given, mask)
        processed = only(input_ids, bias(input_ids, zeros))
    assert_same_bits(masked, reference(scores, mask))
    assert allowed(processed) == [[9]] * len(scores)


@pytest.mark.gpu
@pytest.mark.parametrize("own_stream", [False, True])
def test_masks_survive_while_the_device_lags(own_stream):
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        scores = torch.zeros(1, 4096, device="cuda")
        apply_mask(scores, host_mask(1, words(4096), scores.device))
        torch.cuda._sleep(400_000_000)
        results = []
        for token in range(100):
            mask = host_mask(1, words(4096), scores.device)
            mask.numpy()[0] = pack([token], 4096)
            results.append(apply_mask(scores, mask))
        assert allowed(torch.cat(results)) == [[token] for token in range(100)]


@pytest.mark.gpu
def test_more_scores_than_32_bits_can_count():
    rows, width = 70_000, 32_768
    if torch.cuda.mem_get_info()[0] < 5 * rows * width:
        pytest.skip("needs 12 GB of device memory")
    scores = torch.ones(rows, width, dtype=torch.float16, device="cuda")
    scores[-1] = 2
    mask = torch.zeros(rows, 1, dtype=torch.int32)
    mask[-1] = 4
    last = apply_mask(scores, mask)[-2:]
    assert allowed(last) == [[], [2]]
    assert last[1, 2] == 2


@pytest.mark.gpu
def test_the_launch_is_under_the_scores_device_whichever_is_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    scores, mask = awkward(5000, torch.float32, device="cuda")
    with torch.cuda.device(0):
        masked = apply_mask(scores.to("cuda:1"), mask)
        assert torch.cuda.current_device() == 0
    assert_same_bits(masked, reference(scores, mask))
