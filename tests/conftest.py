import pytest
import torch
from hypothesis import settings
from transformers import AutoModelForCausalLM, AutoTokenizer

from constrained_gen.runtime.model_runner import ModelRunner
from tests import toys

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def tokenizer():
    return toys.byte_level()


@pytest.fixture(scope="session")
def model(tokenizer):
    return toys.tiny_model(tokenizer)


@pytest.fixture(scope="session")
def smol_tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="session")
def smol():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


@pytest.fixture
def passes(monkeypatch):
    """Gains, for each pass of our runtime, how many tokens each of its sequences brought."""
    seen, forward = [], ModelRunner.forward

    def noting(runner, cache, tokens, segments, *more):
        seen.append([segment.length for segment in segments])
        return forward(runner, cache, tokens, segments, *more)

    monkeypatch.setattr(ModelRunner, "forward", noting)
    return seen
