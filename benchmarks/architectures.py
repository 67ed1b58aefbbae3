"""Milliseconds per token by kind of model, on our runtime and in stock `generate`.

    python -m benchmarks.architectures --batch 1 32

Random weights in real shapes, sampling, not steered: a schema of four fields behind prompts of 100
words. The time is the whole call's, over the tokens of its longest row.
"""

import argparse
import gc
import random
import sys
from functools import partial
from statistics import median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import constrained_gen as cg
from benchmarks.harness import documents as sources
from benchmarks.harness.clocks import timed
from benchmarks.harness.judge import fault
from benchmarks.harness.models import load_tokenizer, random_model
from benchmarks.harness.options import positive
from benchmarks.harness.report import environment, table

SCHEMA = sources.record(
    name=sources.TEXT, age={"type": "integer"}, city=sources.TEXT, active={"type": "boolean"}
)
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size")
_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")


def from_config(family, sizes, tokenizer, device, **more):
    config = AutoConfig.for_model(
        family,
        **dict(zip(_SIZES + _HEADS, sizes, strict=True)),
        **more,
        vocab_size=len(tokenizer),
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def with_lora(tokenizer, device):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=16, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(random_model("llama-1b", tokenizer, device), config).eval()


def with_liger(tokenizer, device):
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model = random_model("llama-1b", tokenizer, device)
    apply_liger_kernel_to_llama(model=model)
    return model


MODELS = {
    "llama-1b": partial(random_model, "llama-1b"),
    "qwen3-0.6b": partial(from_config, "qwen3", (28, 1024, 3072, 16, 8, 128)),
    "gemma3-1b": partial(
        from_config, "gemma3_text", (26, 1152, 6912, 4, 1, 256), sliding_window=512
    ),
    "qwen3.5-0.8b": partial(
        from_config, "qwen3_5_text", (24, 1024, 3584, 8, 2, 256), linear_num_value_heads=16
    ),
    "qwen3-moe-1.4b": partial(
        from_config,
        "qwen3_moe",
        (16, 1024, 3072, 16, 4, 128),
        num_experts=64,
        num_experts_per_tok=8,
        moe_intermediate_size=384,
    ),
    "llama-1b-lora": with_lora,
    "llama-1b-liger": with_liger,  # last, since Liger changes every Llama in the process
}


def per_token(model, tokenizer, batch, seed, **options):
    rng = random.Random(seed)
    prompts = [sources.words(rng, 100) for _ in range(batch)]
    schema = {**SCHEMA, "$comment": f"{batch} {seed} {options}"}
    call = partial(cg.generate, model, tokenizer, prompts, schema, do_sample=True, **options)
    results, seconds = timed(model.device, call)
    if any(fault(SCHEMA, result.text) for result in results):
        sys.exit("An output is invalid.")
    if options.get("fast", True) and results[0].path != "fast":
        sys.exit(f"The model fell back: {results[0].path_reason}")
    return 1000 * seconds / max(len(result.token_ids) for result in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--models", choices=MODELS, nargs="+", default=list(MODELS))
    add("--batch", type=positive, nargs="+", default=[1, 32])
    add("--max-new-tokens", type=positive, default=128)
    add("--rounds", type=positive, default=3, help="of our runtime; stock `generate` gets one")
    add("--no-stock", action="store_true")
    add("--tokenizer", help="a folder or a Hub name; default: Llama 3's, from llama-models")
    arguments, device = parser.parse_args(), torch.device("cuda")
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each unseen length
    tokenizer, rows = load_tokenizer(arguments.tokenizer), []
    for name in arguments.models:
        model = MODELS[name](tokenizer, device)
        for batch in arguments.batch:
            run = partial(
                per_token, model, tokenizer, batch, max_new_tokens=arguments.max_new_tokens
            )
            ours = median([run(seed) for seed in range(1 + arguments.rounds)][1:])
            row = {"Model": name, "Batch": batch, "Our runtime": f"{ours:.1f}"}
            if not arguments.no_stock:
                cg.generate(
                    model, tokenizer, ["Warm up"] * batch, None, max_new_tokens=3, fast=False
                )
                stock = run(0, fast=False)
                row |= {"Stock": f"{stock:.1f}", "As fast": f"{stock / ours:.1f}×"}
            print(row, file=sys.stderr, flush=True)
            rows.append(row)
        del model, run
        gc.collect()
    print(f"{environment(device, ['transformers', 'llguidance', 'fla-core'])}\n\n{table(rows)}")


if __name__ == "__main__":
    main()
