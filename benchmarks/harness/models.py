"""The Llama 3 vocabulary, and models of real shapes with random weights."""

import importlib.util
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)
from transformers.convert_slow_tokenizer import TikTokenConverter

from constrained_gen.models import pretrained

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)
# Llamas, by the sizes above.
SHAPES = {
    "llama-8b": (32, 4096, 14336, 32, 8),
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


def encode(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def output_ids(tokenizer, text):
    """The tokens of an output with this text, EOS included."""
    return [*encode(tokenizer, text), tokenizer.eos_token_id]


def load_model(name, dtype, device):
    """A model with its real weights, and its tokenizer."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model.to(device), AutoTokenizer.from_pretrained(name)


def with_random_weights(config, device):
    """In bfloat16 on a GPU, and else in float32."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def random_model(shape, tokenizer, device):
    config = llama_config(SHAPES[shape], tokenizer, max_position_embeddings=131_072)
    model = with_random_weights(config, device)
    model.generation_config.pad_token_id = tokenizer.eos_token_id
    return model


def one_layer_model(tokenizer, device):
    """So small that its weights and its KV cache hide no growth of memory."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
    )
    return LlamaForCausalLM(config).eval().to(device)


def _config(family, sizes, tokenizer, **settings):
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    defaults = {"vocab_size": len(tokenizer), "tie_word_embeddings": True, **ids}
    return AutoConfig.for_model(
        family, **dict(zip(_SIZES, sizes, strict=True)), **defaults | settings
    )


llama_config = partial(_config, "llama")


def _of_family(family, sizes, tokenizer, device, **settings):
    config = _config(family, sizes, tokenizer, pad_token_id=tokenizer.eos_token_id, **settings)
    return with_random_weights(config, device)


def _with_lora(tokenizer, device):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=16, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(random_model("llama-1b", tokenizer, device), config).eval()


def _in_nf4(shape, tokenizer, device):
    """Quantized by bitsandbytes, saved, and loaded by name as `LLM` does."""
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    with TemporaryDirectory() as dense, TemporaryDirectory() as folder:
        random_model(shape, tokenizer, device).save_pretrained(dense)
        options = {"quantization_config": config, "device_map": {"": device}}
        AutoModelForCausalLM.from_pretrained(dense, **options).save_pretrained(folder)
        return pretrained.load_model(folder, str(device))


def _with_liger(tokenizer, device):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model = random_model("llama-1b", tokenizer, device)
    apply_liger_kernel_to_llama(model=model)
    return model


# By name, a function from a tokenizer and a device to a model.
ARCHITECTURES = {
    "llama-1b": partial(random_model, "llama-1b"),
    "qwen3-0.6b": partial(_of_family, "qwen3", (28, 1024, 3072, 16, 8), head_dim=128),
    "gemma3-1b": partial(
        _of_family, "gemma3_text", (26, 1152, 6912, 4, 1), head_dim=256, sliding_window=512
    ),
    "qwen3.5-0.8b": partial(
        _of_family, "qwen3_5_text", (24, 1024, 3584, 8, 2), head_dim=256, linear_num_value_heads=16
    ),
    "qwen3-moe-1.4b": partial(
        _of_family,
        "qwen3_moe",
        (16, 1024, 3072, 16, 4),
        head_dim=128,
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=384,
    ),
    "llama-1b-nf4": partial(_in_nf4, "llama-1b"),
    "llama-1b-lora": _with_lora,
    "llama-1b-liger": _with_liger,  # last, since Liger changes every Llama in the process
}
