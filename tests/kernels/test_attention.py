import pytest
import torch

from constrained_gen.kernels.attention.ranges import kernel_works
from tests.interpreter import run_interpreted
from tests.kernels.attention_cases import TEXTS, check


def test_the_kernel_under_tritons_interpreter():
    run = run_interpreted("tests.kernels.attention_cases")
    assert run.stdout.strip() == "matched", run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "key_heads", "groups", "features"),
    [
        (torch.bfloat16, 8, 4, 64),
        (torch.bfloat16, 4, 7, 128),
        (torch.float16, 1, 8, 256),
        (torch.float16, 3, 1, 96),
        (torch.float32, 3, 3, 64),
    ],
)
def test_on_a_gpu(dtype, key_heads, groups, features):
    assert kernel_works(torch.zeros(1, key_heads, 1, features, dtype=dtype, device="cuda"), groups)
    check("cuda", dtype, key_heads, groups, features, 512)
    check("cuda", dtype, key_heads, groups, features, 6144, [*TEXTS, (500, 6000, 5)])
