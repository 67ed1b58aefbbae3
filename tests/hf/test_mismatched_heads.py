"""Models whose head is narrower (Llama 3.2 Vision) or wider (Qwen) than their tokenizer."""

import math

import pytest
import torch
from transformers import MllamaConfig, MllamaForConditionalGeneration

import constrained_gen as cg
from tests import toys
from tests.masks.cases import DEVICES

IMAGE = WIDTH = 128_256
MODES = [{}, {"do_sample": True}, {"num_beams": 2}]


def tiny_mllama():
    torch.manual_seed(0)
    text = {
        "vocab_size": WIDTH,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "cross_attention_layers": [1],
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "rope_scaling": {"rope_type": "default"},
    }
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_global_layers": 1,
        "attention_heads": 2,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 32,
        "image_size": 28,
    }
    config = MllamaConfig(text_config=text, vision_config=vision, image_token_index=IMAGE)
    return MllamaForConditionalGeneration(config).eval()


@pytest.fixture(scope="module", params=DEVICES)
def mllama(request):
    return tiny_mllama().to(request.param)


def with_image_token(batch_id, input_ids):
    return [7, WIDTH - 2, IMAGE]


def generate(model, prompt=(IMAGE, 5), **options):
    prompt = torch.tensor([prompt], device=model.device)
    output = model.generate(prompt, max_new_tokens=4, pad_token_id=0, **options)
    return output[:, prompt.shape[1] :].flatten().tolist()


def test_the_bare_function_crashes_transformers():
    # On the CPU only: on CUDA this is a device-side assert, which no later test would survive.
    with pytest.raises(IndexError, match="128256"):
        generate(tiny_mllama(), prefix_allowed_tokens_fn=with_image_token)


@pytest.mark.parametrize("options", MODES, ids=str)
def test_an_id_that_has_an_embedding_but_no_logit(mllama, options):
    assert mllama.get_input_embeddings().num_embeddings > IMAGE
    processor = cg.AllowedTokens(with_image_token, options.get("num_beams", 1))
    for hook in (
        {"logits_processor": [processor]},
        {"prefix_allowed_tokens_fn": cg.clamp(with_image_token, mllama)},
        {"logits_processor": [cg.LogitsBias({7: 50.0, IMAGE: 99.0})]},
    ):
        with pytest.warns(UserWarning, match="ids 128256: .* 0 to 128255"):
            tokens = generate(mllama, **hook, **options)
        assert len(tokens) == 4
        assert set(tokens) <= {7, WIDTH - 2}


def test_only_that_id_is_a_dead_end_that_the_device_survives(mllama):
    with pytest.raises(cg.DeadEnd, match=r"row 0.* only 128256"):
        generate(mllama, prefix_allowed_tokens_fn=cg.clamp(lambda *_: [IMAGE], mllama))
    processor = cg.AllowedTokens(lambda *_: [IMAGE], fallback_token_id=9)
    with pytest.warns(UserWarning, match="128256"):
        assert generate(mllama, logits_processor=[processor]) == [9] * 4


@pytest.mark.parametrize("device", DEVICES)
def test_the_tail_of_a_padded_head_is_never_sampled(tokenizer, device):
    size = len(tokenizer)
    model = toys.tiny_model(tokenizer, width=10 * size + 3).to(device)
    options = {"prompt": (0, 5), "do_sample": True, "num_return_sequences": 8}
    assert max(generate(model, **options)) >= size

    def whole_tokenizer(batch_id, input_ids):
        return range(size)

    for hook in (
        {"logits_processor": [cg.AllowedTokens(whole_tokenizer)]},
        {"prefix_allowed_tokens_fn": cg.clamp(whole_tokenizer, model)},
        {"logits_processor": [cg.LogitsBias(dict.fromkeys(range(size, 10 * size + 3), -math.inf))]},
    ):
        assert max(generate(model, **hook, **options)) < size


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("options", MODES, ids=str)
def test_the_function_wins_over_bad_words_and_leaves_the_logits_alone(tokenizer, device, options):
    model = toys.tiny_model(tokenizer).to(device)
    output = model.generate(
        torch.tensor([[0, 5]], device=device),
        max_new_tokens=3,
        bad_words_ids=[[9]],
        logits_processor=[cg.AllowedTokens(lambda *_: [9]), cg.LogitsBias({9: -math.inf})],
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    assert output.sequences.tolist() == [[0, 5, 9, 9, 9]]
    assert torch.stack(output.logits).isfinite().all()
