"""The tiles of smaller GPUs, run on the GPU at hand."""

from unittest import mock

import pytest
import torch

import constrained_gen as cg
from constrained_gen.kernels.attention.cache import Window
from constrained_gen.kernels.attention.triton_backend import PassEncoder
from constrained_gen.models.support import inspect_model
from constrained_gen.runtime.loading import runner_for
from tests.kernels.attention.cases import CASES, WIDE_CASES, error
from tests.kernels.fused.layers import experts_error, linear_error
from tests.kernels.targets import TARGETS, limits_of, too_large
from tests.runtime.cases import WINDOW, family_model, text

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:This model")]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
SHAPES = CASES | WIDE_CASES
SHAPES |= {
    "smollm2": (4, 4, 64, 64, Window(), None, False),
    "falcon": (71, 1, 64, 64, Window(), None, False),
    "many wide heads": (71, 1, 256, 256, Window(), None, True),
}
# With the head sizes of SmolLM2-1.7B, GPT-2 and Gemma 2.
MODELS = {
    "llama": {
        "hidden_size": 256,
        "intermediate_size": 2048,
        "head_dim": 64,
        "num_key_value_heads": 4,
    },
    "gpt2": {"hidden_size": 256, "n_positions": 2048},
    "gemma2": WINDOW | {"head_dim": 256, "sliding_window": 300},
}


@pytest.fixture(params=["T4", "A10"])
def target(request):
    from constrained_gen.kernels import triton_launch

    name = request.param
    if triton_launch.limits_of(torch.device("cuda")).shared_memory < TARGETS[name][1]:
        pytest.skip("needs a larger GPU")
    with limits_of(name) as kernels:
        yield name
    assert not too_large(kernels, name)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, torch.float16) for name in SHAPES),
        ("llama 8b", torch.bfloat16),
        ("smollm2", torch.float32),
        ("gemma 4", torch.float32),
    ],
)
def test_attention(target, name, dtype):
    assert error(SHAPES[name], "triton", "cuda", dtype, 700) < TOLERANCES[dtype]


@pytest.mark.parametrize("target", ["A10"], indirect=True)  # a T4 leaves them to cuBLAS
@pytest.mark.parametrize("tokens", [1, 64, 128])
def test_linear_layers_and_experts(target, tokens):
    assert linear_error("cuda", torch.float16, tokens, 2048, [2048, 512, 512]) < 3e-3
    assert experts_error("cuda", torch.float16, tokens) < 3e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", MODELS)
def test_a_long_prompt_compiles_nothing_after_the_check(target, tokenizer, family, dtype):
    import triton

    model = family_model(family, tokenizer, initializer_range=0.05, **MODELS[family])
    model, prompts = model.to("cuda", dtype), [text(0, 1500), text(1, 200), text(2, 40)]
    runner, options = runner_for(inspect_model(model)), {"do_sample": True, "top_logprobs": 1}
    with mock.patch.object(triton.JITFunction, "_do_compile", side_effect=AssertionError):
        results = cg.generate(model, tokenizer, prompts, None, max_new_tokens=20, **options)
    assert runner._graphs._graphs
    model.float()
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([*tokenizer.encode(prompt), *result.token_ids], device="cuda")
        count = len(result.token_ids)
        expected = model(ids[None]).logits[0, -count - 1 : -1].log_softmax(-1)
        chosen = expected.gather(1, ids[-count:, None])[:, 0].tolist()
        assert result.path == "fast"
        assert result.logprobs == pytest.approx(chosen, abs=15 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_check_notices_wrong_results_from_wide_tiles(tokenizer, monkeypatch, dtype):
    def without_wide(self, tiles, keys, split, is_wide, own=PassEncoder._in_parts):
        return [] if is_wide else own(self, tiles, keys, split, is_wide)

    monkeypatch.setattr(PassEncoder, "_in_parts", without_wide)
    model = family_model("llama", tokenizer, num_key_value_heads=4).to("cuda", dtype)
    with pytest.warns(match="without our kernels.*logits that differ"):
        assert not runner_for(inspect_model(model)).uses_triton
