"""Mistral's own tokenizers, and calls as Mistral's own code encodes them."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import constrained_gen as cg
from tests import toys
from tests.structural.cases import TOOLS

mistral_common = pytest.importorskip("mistral_common")
DATA = Path(mistral_common.__file__).parent / "data"
ARGUMENTS = {"city": "São Paulo,\nSP", "days": [1, 2]}


@pytest.fixture(scope="module", params=["240216.model.v2", "241114.model.v7", "240911.json"])
def mistral(request):
    return transformers.MistralCommonBackend(next(DATA.glob(f"*{request.param}")))


def test_its_calls_pass_the_masks(mistral):
    from mistral_common.protocol.instruct.messages import AssistantMessage

    function = {"name": "get_weather", "arguments": json.dumps(ARGUMENTS)}
    message = AssistantMessage(tool_calls=[{"id": "a1B2c3D4e", "function": function}] * 2)
    ids = mistral.tokenizer.instruct_tokenizer.encode_assistant_message(message, False)
    constraint = cg.tool_call(TOOLS, mistral, parallel=True)
    processor = constraint.logits_processor(len(ids) + 20)
    for count, token in enumerate(ids):
        scores = processor(torch.tensor([[1, *ids[:count]]]), torch.zeros(1, len(mistral)))
        assert scores[0, token] == 0
    assert constraint.parse(ids) == [cg.ToolCall("get_weather", ARGUMENTS)] * 2


@pytest.mark.slow
def test_generate_and_rank(mistral):
    model = toys.tiny_model(mistral)
    result = cg.generate(model, mistral, "Hello", cg.regex(r"a b\n\d", mistral))
    assert re.fullmatch(r"a b\n\d", mistral.decode(result.token_ids, skip_special_tokens=True))
    tools = cg.tool_call(TOOLS, mistral, tool_choice="get")
    assert cg.generate(model, mistral, "Hello", tools).calls == [cg.ToolCall("get", {})]
    assert sum(
        chance for _, chance in cg.rank(model, mistral, "Hello", ["a", "b"])
    ) == pytest.approx(1)
