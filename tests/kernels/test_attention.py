import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from constrained_gen.kernels.attention import kernel_works
from tests.kernels.attention_cases import TEXTS, check


@pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
def test_the_kernel_under_tritons_interpreter():
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.attention_cases"],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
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
