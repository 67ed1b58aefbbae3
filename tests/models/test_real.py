import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import constrained_gen as cg

GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.mark.extended
def test_granite_4_takes_the_fast_path():
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    ours, stock = (
        cg.generate(model, tokenizer, "What is the capital of France?", None, **options)
        for options in ({"max_new_tokens": 8}, {"max_new_tokens": 8, "fast": False})
    )
    assert ours.path == "fast" and ours.token_ids == stock.token_ids and "Paris" in ours.text
