import pytest
import torch

from tests.interpreter import run_interpreted
from tests.kernels.sampling import check_gumbel_max, check_top_scores


def test_the_interpreted_kernel_samples_as_torch_does():
    run = run_interpreted("tests.kernels.sampling")
    assert run.returncode == 0, run.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_kernel_samples_as_torch_does(dtype):
    check_gumbel_max("cuda", dtype, 2000)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "count"), [(128_256, 128), (50_257, 5), (40, 40)])
def test_the_top_scores_are_those_of_a_stable_sort(dtype, width, count):
    check_top_scores("cuda", dtype, width, count)
