import pytest
import torch

from tests.interpreter import run_interpreted
from tests.kernels.fused.layers import (
    FAMILIES,
    experts_error,
    few_logits_error,
    linear_error,
    logits_error,
)


@pytest.mark.extended
def test_in_tritons_interpreter():
    process = run_interpreted("tests.kernels.fused.layers")
    assert "all agree" in process.stdout, process.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tokens", "depth", "widths"),
    [
        (torch.bfloat16, 1, 4096, [4096, 1024, 1024]),
        (torch.bfloat16, 16, 2048, [8192]),
        (torch.bfloat16, 50, 1024, [6144, 2048, 16, 16]),
        (torch.bfloat16, 100, 2048, [2048, 512, 512]),
        (torch.bfloat16, 200, 2048, [2048, 512, 512]),
        (torch.float16, 9, 576, [576, 16, 192, 48]),
    ],
)
def test_linear_layers_on_a_gpu(dtype, tokens, depth, widths):
    assert linear_error("cuda", dtype, tokens, depth, widths) < 3 * torch.finfo(dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 40, 128])
def test_experts_on_a_gpu(tokens):
    assert experts_error("cuda", torch.bfloat16, tokens) < 2e-2


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_family_rounds_no_worse_than_its_own_code(family, dtype):
    error, own = logits_error(family, "cuda", dtype)
    assert error < 3 * own + 5e-3  # in float32, its own convolutions take TF32


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_the_last_layer_finishes_only_tokens_that_get_logits(family):
    assert few_logits_error(family, "cuda") < 5e-3
