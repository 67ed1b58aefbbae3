"""Times plain transformers, Liger, guarded Liger and `cg.kernels.patch` on one GPU.

    python benchmarks/fused_kernels.py

The model has Qwen2.5-1.5B's shape and random bfloat16 weights. The variants take turns, one
step each, so that drift in the machine's speed hits all alike. Exits with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import inspect
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import torch
from liger_kernel.transformers import apply_liger_kernel_to_qwen2
from transformers import AutoModelForCausalLM, DynamicCache, Qwen2Config, StaticCache
from transformers.models.qwen2 import modeling_qwen2

import constrained_gen as cg

Step = Callable[[], Any]
Times = dict[str, list[float]]

SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
PROMPT = 128
REPLAYS = 16
# Differences below this are within the spread of repeated runs.
LEVEL = 0.99


class Variant:
    """A model, and the rotary function that its modeling file holds while it runs."""

    def __init__(self, model: Any):
        self.model = model
        self.rope = modeling_qwen2.apply_rotary_pos_emb
        accepted = inspect.signature(model.forward).parameters
        self.cache_keyword = "cache" if "cache" in accepted else "past_key_values"

    def __call__(self, ids: torch.Tensor, cache: Any = None, **inputs: Any) -> torch.Tensor:
        # Liger's RoPE is a global, and would otherwise run in the plain model too.
        modeling_qwen2.apply_rotary_pos_emb = self.rope
        inputs.update({self.cache_keyword: cache, "use_cache": cache is not None})
        return self.model(ids, logits_to_keep=1, return_dict=True, **inputs).logits


def build() -> dict[str, Variant]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        plain = AutoModelForCausalLM.from_config(Qwen2Config(**SHAPE), dtype=torch.bfloat16).eval()
    liger, guarded, patched = (copy.deepcopy(plain) for _ in range(3))
    report = cg.kernels.patch(patched)
    assert report.device_type == "cuda" and not report.rejected and not report.unknown, report
    variants = {"plain": Variant(plain), "patch": Variant(patched)}
    for model in (liger, guarded):
        # The fused loss is for training, and would give these two another top-level forward.
        apply_liger_kernel_to_qwen2(model=model, fused_linear_cross_entropy=False)
    return {**variants, "Liger": Variant(liger), "guard": Variant(cg.kernels.guard(guarded))}


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(SHAPE["vocab_size"], (batch, length), device="cuda")


def in_turns(steps: dict[str, Step], rounds: int, per_step: int = 1) -> Times:
    """Milliseconds per step, after two rounds of warming up."""
    times: Times = {name: [] for name in steps}
    order, shuffler = list(steps), random.Random(0)
    for _ in range(rounds + 2):
        shuffler.shuffle(order)
        for name in order:
            torch.cuda.synchronize()
            start = time.perf_counter()
            steps[name]()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) * 1e3 / per_step)
    return {name: found[2:] for name, found in times.items()}


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """It plans anew for each length that it has not seen, which would swamp a decoding step."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


def eager_step(variant: Variant, prompt: torch.Tensor) -> Step:
    cache = DynamicCache(config=variant.model.config)
    variant(prompt, cache)
    return lambda: variant(prompt[:, :1], cache)


def graph_step(variant: Variant, prompt: torch.Tensor) -> Step:
    batch, length = len(prompt), 2 * PROMPT
    cache = StaticCache(config=variant.model.config, max_cache_len=length)
    variant(prompt, cache)
    ids, position = prompt[:, :1].clone(), torch.tensor([PROMPT], device="cuda")
    inputs = {
        "attention_mask": (torch.arange(length, device="cuda") <= PROMPT).repeat(batch, 1, 1, 1),
        "position_ids": position[None],
    }
    if "cache_position" in inspect.signature(variant.model.forward).parameters:
        inputs["cache_position"] = position
    # Newer caches count their own length on the GPU, and replays must not run it off the end.
    counters = [getattr(layer, "cumulative_length", None) for layer in cache.layers]
    counters = [counter for counter in counters if isinstance(counter, torch.Tensor)]
    variant(ids, cache, **inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        variant(ids, cache, **inputs)
        if counters:
            torch._foreach_sub_(counters, 1)

    def step(alive: Any = (cache, ids, inputs)) -> None:
        for _ in range(REPLAYS):
            graph.replay()

    return step


def speedup(times: Times, name: str, over: str) -> float:
    """The median of the ratios within each round."""
    return statistics.median(a / b for a, b in zip(times[over], times[name], strict=True))


def report(title: str, times: Times, target: float) -> bool:
    medians = " | ".join(f"{statistics.median(found):.2f}" for found in times.values())
    over_plain, over_liger = speedup(times, "patch", "plain"), speedup(times, "patch", "Liger")
    cost = speedup(times, "Liger", "guard") - 1
    met = over_plain >= target and over_liger >= LEVEL and cost <= 0.03
    ratios = f"{over_plain:.2f}× | {over_liger:.3f}× | {cost:+.1%}"
    print(f"| {title} | {medians} | {ratios} | {'yes' if met else 'NO'} |", flush=True)
    return met


def compare_models(variants: dict[str, Variant], rounds: int) -> bool:
    print(f"\n| ms | {' | '.join(variants)} | patch over plain | over Liger | guard adds | met |")
    print("|---" * 9 + "|")
    met = []
    for batch in (1, 32):
        prompt = tokens(batch, PROMPT)
        with without_cudnn_attention():
            steps = {name: eager_step(variant, prompt) for name, variant in variants.items()}
            met.append(report(f"Eager decoding, batch {batch}", in_turns(steps, 10 * rounds), 1.0))
    for batch in (1, 32):
        prompt = tokens(batch, PROMPT)
        steps = {name: graph_step(variant, prompt) for name, variant in variants.items()}
        met.append(report(f"CUDA graph, batch {batch}", in_turns(steps, rounds, REPLAYS), 1.3))
    prompt = tokens(8, 4096)
    steps = {name: lambda variant=variant: variant(prompt) for name, variant in variants.items()}
    met.append(report("Prefill, 8 × 4,096", in_turns(steps, rounds), 1.3))
    return all(met)


def single_kernels(batch: int, length: int) -> dict[str, dict[str, Step]]:
    """Each kernel as its library offers it, without the module around it."""
    from liger_kernel.transformers import functional, liger_rotary_pos_emb

    from constrained_gen.kernels import formulas
    from constrained_gen.kernels.fused.launchers import Launcher

    def draw(*shape: int) -> torch.Tensor:
        return torch.randn(batch, length, *shape, device="cuda", dtype=torch.bfloat16)

    ours = Launcher.for_this_machine()
    x, gate, up = draw(1536), draw(8960), draw(8960)
    weight = x[0, 0].clone()
    rope = (draw(12, 128).transpose(1, 2), draw(2, 128).transpose(1, 2))
    angles = draw(128)[:1]
    rope += (angles.cos(), angles.sin())
    return {
        "RMSNorm": {
            "plain": lambda: formulas.rms_norm(x, weight, 1e-6),
            "patch": lambda: ours.rms_norm(x, weight, 1e-6, 0.0, False),
            "Liger": lambda: functional.liger_rms_norm(x, weight, 1e-6),
        },
        "SwiGLU": {
            "plain": lambda: formulas.gated(gate, up, "silu"),
            "patch": lambda: ours.gated(gate, up, "silu"),
            "Liger": lambda: functional.liger_swiglu(gate, up),
        },
        "GeGLU": {
            "plain": lambda: formulas.gated(gate, up, "gelu_tanh"),
            "patch": lambda: ours.gated(gate, up, "gelu_tanh"),
            "Liger": lambda: functional.liger_geglu(gate, up),
        },
        "RoPE": {
            "plain": lambda: formulas.rope(*rope),
            "patch": lambda: ours.rope(*rope),
            "Liger": lambda: liger_rotary_pos_emb(*rope),
        },
    }


def compare_kernels(rounds: int) -> None:
    def repeated(step: Step) -> Step:
        def run() -> None:
            for _ in range(REPLAYS):
                step()

        return run

    print("\n| µs a call | plain | patch | Liger |\n|---|---|---|---|")
    for title, shape in {"one token": (1, 1), "8 × 4,096": (8, 4096)}.items():
        for kernel, steps in single_kernels(*shape).items():
            times = in_turns(
                {name: repeated(step) for name, step in steps.items()}, rounds, REPLAYS
            )
            cells = " | ".join(f"{statistics.median(found) * 1e3:.0f}" for found in times.values())
            print(f"| {kernel}, {title} | {cells} |", flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=12, help="default: %(default)s")
    rounds = parser.parse_args().rounds
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    packages = ("torch", "triton", "transformers", "liger-kernel")
    print(torch.cuda.get_device_name(), *(f"{name} {version(name)}" for name in packages), sep=", ")
    with torch.no_grad():
        variants = build()
        prompt = tokens(2, PROMPT)
        answers = {name: variant(prompt).float() for name, variant in variants.items()}
        for name, found in answers.items():
            error = (found - answers["plain"]).norm() / answers["plain"].norm()
            print(f"{name}: relative distance from plain logits {error:.1e}")
        met = compare_models(variants, rounds)
        compare_kernels(rounds)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
