"""The Llama 3 vocabulary, and models of real shapes with random weights."""

import importlib.util
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

# Layers, width, feed-forward width, heads, key-value heads.
SHAPES = {
    "llama-1b": (16, 2048, 8192, 32, 8),
    "smol-135m": (30, 576, 1536, 9, 3),
    "tiny": (2, 128, 512, 4, 2),
}


def load_tokenizer(name=None):
    """The tokenizer in a folder or on the Hub; by default Llama 3's, from `llama-models`."""
    if name is not None:
        # Steering goes by position, so prompts must reach the model as they are.
        tokenizer = AutoTokenizer.from_pretrained(name)
        tokenizer.chat_template = None
        return tokenizer
    package = importlib.util.find_spec("llama_models")
    if package is None:
        raise SystemExit("Install llama-models and tiktoken, or pass --tokenizer.")
    ranks = Path(package.submodule_search_locations[0], "llama3", "tokenizer.model")
    backend = TikTokenConverter(str(ranks)).converted()
    first, last = "<|begin_of_text|>", "<|end_of_text|>"
    backend.add_special_tokens([first, last, *(f"<|reserved_{n}|>" for n in range(254))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=first, eos_token=last)


def random_model(shape, tokenizer, device):
    layers, width, feed_forward, heads, key_value_heads = SHAPES[shape]
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=feed_forward,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.generation_config.pad_token_id = tokenizer.eos_token_id
    return model
