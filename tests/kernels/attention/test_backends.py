import pytest
import torch

from tests.interpreter import run_interpreted
from tests.kernels.attention.cases import CASES, WIDE_CASES, error, states_come_back


@pytest.mark.parametrize("name", CASES)
def test_torch(name):
    assert error(CASES[name], "torch") < 1e-4


def test_rope_in_torch():
    assert error(CASES["odd sizes"], "torch", rotates=True) < 1e-4


def test_states_in_torch():
    assert states_come_back("torch")


@pytest.mark.extended
def test_triton_in_its_interpreter():
    process = run_interpreted("tests.kernels.attention.cases")
    assert "all agree" in process.stdout, process.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES | WIDE_CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 3e-2)])
def test_on_a_gpu(name, dtype, tolerance):
    if name in WIDE_CASES and dtype == torch.float32:
        pytest.skip("takes long to compile")
    for backend in ("triton", "torch"):
        assert error((CASES | WIDE_CASES)[name], backend, "cuda", dtype, 1500) < tolerance


@pytest.mark.gpu
def test_rope_on_a_gpu():
    assert error(WIDE_CASES["llama 8b"], "triton", "cuda", torch.bfloat16, 1500, True) < 3e-2
    assert error(CASES["odd sizes"], "triton", "cuda", rotates=True) < 1e-4


@pytest.mark.gpu
def test_states_on_a_gpu():
    assert states_come_back("triton", "cuda")
