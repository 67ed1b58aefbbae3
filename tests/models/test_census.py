"""A sample of the census: the architectures in most use, and one for each kind of layer."""

import pytest

from benchmarks.census import examine
from benchmarks.harness.architectures import NAMES, small_model
from tests.masks.cases import DEVICES
from tests.models.test_as_users_have_it import checked_tokens

DENSE = "gemma2 gemma3_text phi3 olmo3 gpt2 qwen2 gemma3"
EXPERTS = "qwen3_moe gpt_oss mixtral glm4_moe deepseek_v3 llama4_text gemma4_text"
RECURRENT = "qwen3_next qwen3_5_text granitemoehybrid lfm2 mamba"
INLINE = "bloom mpt gpt_neo"
# Falcon has the slopes inside its mask.
ALIBI = {"bloom": {}, "mpt": {}, "falcon": {"alibi": True, "multi_query": False}}

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", f"{DENSE} {EXPERTS} {RECURRENT} {INLINE} bart trocr".split())
def test_the_tokens_are_those_of_stock_generate(name):
    if name not in NAMES:
        pytest.skip(f"this transformers has no {name}")
    entry = examine(name)
    assert entry.path == "fast", entry


def test_small_configs_keep_each_kind_of_layer():
    for name in ("gemma3_text", "llama4_text", "gpt_oss", "qwen3_next"):
        assert len(set(small_model(name).config.layer_types)) == 2


def test_alibi_inside_a_mask():
    assert examine("falcon", alibi=True).path == "fast"


@pytest.mark.parametrize("name", ALIBI)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("error:This model")
def test_alibi(name, device):
    checked_tokens(small_model(name, **ALIBI[name]).to(device))
