"""Prompts with images take the fast path, and give what stock `generate` gives."""

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

import constrained_gen as cg
from constrained_gen.chat import media
from constrained_gen.runtime.config import RuntimeConfig
from tests import toys
from tests.cases import SCHEMA
from tests.runtime.cases import DELTA_NET, WINDOW, text

START, IMAGE, END, VIDEO = 400, 401, 402, 403
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
TEXT = SIZES | {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
TEXT |= {"vocab_size": 420, "initializer_range": 0.3, "eos_token_id": 1, "pad_token_id": 0}
TEXT |= {"tie_word_embeddings": False}
VISION = SIZES | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
QWEN_VISION = {
    "depth": 2,
    "hidden_size": 32,
    "num_heads": 2,
    "patch_size": 2,
    "intermediate_size": 48,
}
QWEN_VISION |= {"temporal_patch_size": 1, "out_hidden_size": 32}
QWEN_IDS = {"vision_start_token_id": START, "vision_end_token_id": END, "video_token_id": VIDEO}


def qwen(text, vision, **more):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], **more}
    return QWEN_IDS | {
        "text_config": TEXT | text | {"rope_parameters": rope},
        "vision_config": QWEN_VISION | vision,
    }


CONFIGS = {
    "gemma3": {"text_config": TEXT | WINDOW, "vision_config": VISION, "mm_tokens_per_image": 16},
    "smolvlm": {"text_config": TEXT, "vision_config": VISION, "scale_factor": 1},
    "qwen2_5_vl": qwen({}, {"fullatt_block_indexes": [1], "window_size": 8}),
    "qwen3_vl": qwen({}, {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}),
    "qwen3_5": qwen(DELTA_NET, {"num_position_embeddings": 16}, partial_rotary_factor=0.5),
}


def processed(family, tokenizer, chats):
    """In place of the processors, most of which need torchvision. An image is a seed."""
    (chat,), ids, pixels = chats, [], []
    for part in chat.prompt[-1]["content"]:
        if part["type"] == "text":
            ids += tokenizer.encode(part["text"])
            continue
        ids += [START, *[IMAGE] * 16, END]
        shape = (64, 12) if "qwen" in family else (1, 3, 16, 16)
        pixels.append(
            3 * torch.randn(shape, generator=torch.Generator().manual_seed(part["image"]))
        )
    ids = torch.tensor([ids])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if pixels:
        inputs["pixel_values"] = (
            torch.cat(pixels)[None] if family == "smolvlm" else torch.cat(pixels)
        )
    if family == "gemma3":
        inputs["token_type_ids"] = (ids == IMAGE).long()
    if "qwen" in family and pixels:
        inputs["image_grid_thw"] = torch.tensor([[1, 8, 8]] * len(pixels))
        inputs["mm_token_type_ids"] = (ids == IMAGE).int()
    return inputs


def chat(*parts):
    kinds = (
        {"type": "image", "image": p} if type(p) is int else {"type": "text", "text": p}
        for p in parts
    )
    return [{"role": "user", "content": list(kinds)}]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.slow
def test_the_image_is_part_of_the_prefix(monkeypatch, family, device):
    if "qwen3_5" not in CONFIG_MAPPING:
        pytest.skip("these configs are those of transformers 5")
    tokenizer = toys.byte_level()
    tokenizer.chat_template = "{{ messages[-1].content }}"
    torch.manual_seed(0)
    marker = "image_token_index" if family == "gemma3" else "image_token_id"
    config = AutoConfig.for_model(
        family, **CONFIGS[family], **{marker: IMAGE}, tie_word_embeddings=False
    )
    model = AutoModelForImageTextToText.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "language_model" not in name and weight.ndim > 1:
            torch.nn.init.normal_(weight, std=0.2)
    model.to(device)
    monkeypatch.setattr(media, "encode", lambda chats, *_: processed(family, tokenizer, chats))
    # Passes shorter than an image.
    monkeypatch.setattr(RuntimeConfig, "of", lambda *_: RuntimeConfig(12, 12, 8, 4096, 24, None))
    lead, question = text(0, 40), text(1, 30)
    chats = [chat(lead, 1, question), chat(lead, 2, question), lead, chat(1, "a", 2, "b")]
    options = {"max_new_tokens": 12, "eos_token_id": 1}
    with cg.LLM(model, tokenizer) as llm:
        expected = [llm.generate(one, fast=False, **options) for one in chats]
        assert expected[0] != expected[1]
        found = llm.generate(chats, **options)
        assert [one.path_reason for one in found] == [None] * 4 and found == expected
        assert found[1].usage.cached_tokens <= 32
        again = llm.generate(chats[1], SCHEMA)
        assert again.usage.cached_tokens == 80
        assert again == llm.generate(chats[1], SCHEMA, fast=False)
