"""A sample of the census: the architectures in most use, and one for each kind of layer."""

import pytest
import transformers

from benchmarks.census import examine
from benchmarks.harness.architectures import NAMES

DENSE = "gemma2 gemma3_text phi3 olmo3 gpt2 qwen2 gemma3"
EXPERTS = "qwen3_moe gpt_oss mixtral glm4_moe deepseek_v3 llama4_text gemma4_text"
RECURRENT = "qwen3_next qwen3_5_text granitemoehybrid lfm2 mamba"
INLINE = "bloom mpt gpt_neo"


@pytest.mark.parametrize("name", f"{DENSE} {EXPERTS} {RECURRENT} {INLINE} bart".split())
def test_the_tokens_are_those_of_stock_generate(name):
    if name not in NAMES:
        pytest.skip(f"this transformers has no {name}")
    entry = examine(name)
    # transformers 4 keeps recurrent states in a class per model.
    may_fall_back = transformers.__version__ < "5" and name in RECURRENT.split()
    assert entry.path == "fast" or (may_fall_back and entry.path == "stock"), entry


def test_alibi_inside_a_mask():
    assert examine("falcon", alibi=True).path == "fast"
