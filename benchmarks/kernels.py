"""How fast are our GPU kernels, beside those of torch, xgrammar and Liger?

    python -m benchmarks.kernels attention
    python -m benchmarks.kernels mask
    python -m benchmarks.kernels fused

All need a CUDA device.
"""

import copy
import importlib.util
import inspect
import math
import random
import sys
from array import array
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from statistics import median

import torch
from transformers import DynamicCache, Qwen2Config, StaticCache
from transformers.models.qwen2 import modeling_qwen2
from triton.testing import do_bench_cudagraph

import constrained_gen as cg
from benchmarks.harness.clocks import timed, turn_off_cudnn_attention
from benchmarks.harness.models import with_random_weights
from benchmarks.harness.options import Script, count, option, some_of
from benchmarks.harness.report import logged, print_environment, print_table
from constrained_gen.kernels import formulas
from constrained_gen.kernels.attention.cache import (
    AttentionSpec,
    CacheLayout,
    CacheSize,
    KVCache,
    Segment,
    Window,
)
from constrained_gen.kernels.attention.triton_backend import PassEncoder, TritonAttention
from constrained_gen.kernels.patching import Launcher
from constrained_gen.masks.apply import apply_mask, host_mask, mask_portably
from constrained_gen.masks.bits import words

CUDA = torch.device("cuda")
script = Script(__doc__)


def require_cuda(*packages):
    if not torch.cuda.is_available():
        script.parser.error("this benchmark needs a CUDA device")
    print_environment(CUDA, "triton", *packages)


def normal(*shape):
    return torch.randn(*shape, device=CUDA, dtype=torch.bfloat16)


# Paged attention

HEADS, KV_HEADS = 32, 8
# Rows, their shared tokens, their own earlier ones, and their new ones.
ATTENTION_CASES = {
    "4 prompts of 512 after 800 shared": (4, 800, 0, 512),
    "2,048 tokens after 8,000": (1, 0, 8000, 2048),
    "300 tokens after 12,000": (1, 0, 12000, 300),
    "128 rows decoding at 1,300": (128, 0, 1300, 2),
    "The same, with 800 shared": (128, 800, 500, 2),
    "1 row decoding at 12,000": (1, 0, 12000, 2),
    "1 row decoding at 200": (1, 0, 200, 2),
}


def paged_attention(rows, shared, own, new, width):
    spec = AttentionSpec(HEADS, KV_HEADS, width, width, torch.bfloat16, Window(), 0)
    layout, first, each = CacheLayout((spec,), ()), 1 + shared // 16, (own + new) // 16 + 1
    cache = KVCache(layout, CacheSize((first + rows * each,), 0), CUDA)
    cache.keys[0].normal_()
    cache.values[0].normal_()
    tables = (
        [*range(1, first), *range(first + n * each, first + (n + 1) * each)] for n in range(rows)
    )
    segments = [Segment(shared + own, new, [array("q", blocks)]) for blocks in tables]
    encoder, size = PassEncoder(layout, CUDA), max(rows * new, 16)
    meta = encoder.encode(cache, [0] * (rows * new), segments, size)
    paged = TritonAttention(encoder, size, torch.tensor(meta, device=CUDA))
    given = [normal(size, heads, width) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    return do_bench_cudagraph(partial(paged.attend, 0, *given, width**-0.5, None, None), rep=5)


def flash_attention(rows, shared, own, new, width):
    length = shared + own + new
    query, keys = normal(rows * new, HEADS, width), normal(rows * length, KV_HEADS, width)
    ends = [
        torch.tensor([0, *accumulate([size] * rows)], dtype=torch.int32, device=CUDA)
        for size in (new, length)
    ]
    given = query, keys, keys.clone(), *ends, new, length, 0.0, True, False
    return do_bench_cudagraph(partial(torch.ops.aten._flash_attention_forward, *given), rep=5)


@script.command()
def attention(arguments):
    """Our paged attention beside the FlashAttention kernel that ships with torch.

    One layer of Llama-3.2-1B's or Llama-3.1-8B's shape, replayed as a CUDA graph. Our time includes
    storing the new keys and values. torch gets each sequence's keys laid end to end for free.
    """
    require_cuda()
    rows = [
        {"Case": name}
        | {
            f"{side}, heads of {width}": f"{1000 * measure(*case, width):.0f} µs"
            for width in (64, 128)
            for side, measure in {"Ours": paged_attention, "torch": flash_attention}.items()
        }
        for name, case in ATTENTION_CASES.items()
    ]
    print_table(rows)


# The mask kernel

MASK_TARGET, TARGET_BATCHES = 1.15, (64, 512)
# The share of legal tokens in even and odd rows. In JSON, a string allows nearly all and the
# punctuation between a few dozen. "stuck" is the worst case: every score is -inf already.
MASKS = {
    "dense": (0.97, 0.97),
    "mixed": (0.97, 0.0005),
    "sparse": (0.0005, 0.0005),
    "stuck": (0.97, 0.97),
}


def draw_scores(batch, width, dtype, kind):
    """Scores, their packed mask, and the right answer."""
    scores = torch.randn(batch, width, device=CUDA, dtype=dtype)
    shares = torch.tensor(MASKS[kind], device=CUDA).repeat(batch)[:batch, None]
    legal = torch.rand(batch, 32 * words(width), device=CUDA) < shares
    mask = (legal.view(batch, -1, 32) << torch.arange(32, device=CUDA)).sum(dim=2).int()
    kept = scores
    if kind == "stuck":
        scores, kept = torch.full_like(scores, -math.inf), torch.zeros_like(scores)
    return scores, mask, kept.masked_fill(~legal[:, :width], -math.inf)


def mask_kernels():
    found = {"Copy": lambda scores, _: scores.clone(), "Ours": apply_mask}
    found["Ours without Triton"] = mask_portably
    if importlib.util.find_spec("xgrammar"):
        from xgrammar import apply_token_bitmask_inplace

        def in_place(scores, mask):
            apply_token_bitmask_inplace(scores, mask)
            return scores

        found["xgrammar, copy first"] = lambda scores, mask: in_place(scores.clone(), mask)
        found["xgrammar, in place"] = in_place  # Last, since it spoils the inputs.
    return found


def device_time(function, inputs, replays=15):
    """Microseconds per call, and the outputs."""
    function(*inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Keeping the outputs gives each its own memory, so writes miss the cache as well.
        outputs = [function(*arguments) for arguments in inputs]
    times = []
    for _ in range(replays):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # The device is busy when the clock starts, so launching is not timed.
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / len(inputs))
    return median(times), outputs


def whole_call(scores, mask, repeats=200):
    """Microseconds from a filled host mask to masked scores: transfer, launch, kernel and sync."""
    pinned = host_mask(*mask.shape, CUDA).copy_(mask)
    return 1e6 * median(timed(CUDA, lambda: apply_mask(scores, pinned))[1] for _ in range(repeats))


def time_masks(batch, width, dtype, kind):
    cache = torch.cuda.get_device_properties(CUDA).L2_cache_size
    copies = max(4, math.ceil(4 * cache / (batch * width * dtype.itemsize)))
    drawn = [draw_scores(batch, width, dtype, kind) for _ in range(copies)]
    whole = whole_call(*drawn[0][:2])
    times = {}
    for name, function in mask_kernels().items():
        times[name], outputs = device_time(function, [entry[:2] for entry in drawn])
        # xgrammar leaves a stuck row at -inf.
        checked = name.startswith("Ours") or (name != "Copy" and kind != "stuck")
        if checked and not all(map(torch.equal, outputs, (entry[2] for entry in drawn))):
            sys.exit(f"{name} gave wrong scores at batch {batch} with {kind} masks.")
    return times, whole


@script.command(
    count("--batch", [1, *TARGET_BATCHES]),
    count("--width", 128_256),
    option("--dtype", choices=["float32", "float16", "bfloat16"], default="float32"),
    some_of("--masks", MASKS),
)
def mask(arguments):
    """The mask kernel against a device copy of the same scores, and against xgrammar's kernel.

    Device times come from replays of a CUDA graph that goes through several times more scores than
    the cache holds, with the masks on the device already. Exits with 1 if a result is wrong or the
    target is missed.
    """
    require_cuda("xgrammar")
    torch.manual_seed(0)
    rows, ratios, dtype = [], [], getattr(torch, arguments.dtype)
    for batch in arguments.batch:
        for kind in arguments.masks:
            times, whole = time_masks(batch, arguments.width, dtype, kind)
            floor = times.pop("Copy")
            cells = {name: f"{time:.1f} ({time / floor:.2f}×)" for name, time in times.items()}
            head = {"Batch": batch, "Masks": kind, "Copy": f"{floor:.1f}"}
            rows.append({**head, **cells, "Our whole call": f"{whole:.0f}"})
            if batch in TARGET_BATCHES and kind != "stuck":
                ratios.append(times["Ours"] / floor)
    print_table(rows, f"Microseconds for {arguments.width} {arguments.dtype} scores a row")
    if ratios:
        print(f"At most {max(ratios):.2f}× a copy, stuck rows aside; the target is {MASK_TARGET}×.")
    return any(ratio > MASK_TARGET for ratio in ratios)


# Fused kernels

QWEN_SIZES = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
PROMPT_TOKENS = 128
REPLAYS = 16
# Differences below this are within the spread of repeated runs.
LEVEL = 0.99


class Variant:
    """A model, and the rotary function that its modeling file holds while it runs."""

    def __init__(self, model):
        self.model = model
        self.rope = modeling_qwen2.apply_rotary_pos_emb
        accepted = inspect.signature(model.forward).parameters
        self.cache_keyword = "cache" if "cache" in accepted else "past_key_values"

    def __call__(self, ids, cache=None, **inputs):
        # Liger's RoPE is a global, and would otherwise run in the unpatched model too.
        modeling_qwen2.apply_rotary_pos_emb = self.rope
        inputs.update({self.cache_keyword: cache, "use_cache": cache is not None})
        return self.model(ids, logits_to_keep=1, return_dict=True, **inputs).logits


def build_variants():
    from liger_kernel.transformers import apply_liger_kernel_to_qwen2

    unpatched = with_random_weights(Qwen2Config(**QWEN_SIZES), CUDA)
    liger, guarded, patched = (copy.deepcopy(unpatched) for _ in range(3))
    report = cg.kernels.patch(patched)
    assert report.device_type == "cuda" and not report.rejected and not report.unknown, report
    variants = {"unpatched": Variant(unpatched), "patch": Variant(patched)}
    for model in (liger, guarded):
        # The fused loss is for training, and would give these two another top-level forward.
        apply_liger_kernel_to_qwen2(model=model, fused_linear_cross_entropy=False)
    return {**variants, "Liger": Variant(liger), "guard": Variant(cg.kernels.guard(guarded))}


def tokens(batch, length):
    return torch.randint(QWEN_SIZES["vocab_size"], (batch, length), device=CUDA)


def in_turns(steps, rounds, per_step=1):
    """Milliseconds per step, after two rounds of warming up."""
    times = {name: [] for name in steps}
    order, shuffler = list(steps), random.Random(0)
    for _ in range(rounds + 2):
        shuffler.shuffle(order)
        for name in order:
            times[name].append(1000 * timed(CUDA, steps[name])[1] / per_step)
    return {name: found[2:] for name, found in times.items()}


@contextmanager
def without_cudnn_attention():
    turn_off_cudnn_attention(CUDA)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


def eager_step(variant, prompt):
    cache = DynamicCache(config=variant.model.config)
    variant(prompt, cache)
    return lambda: variant(prompt[:, :1], cache)


def graph_step(variant, prompt):
    batch, length = len(prompt), 2 * PROMPT_TOKENS
    cache = StaticCache(config=variant.model.config, max_cache_len=length)
    variant(prompt, cache)
    ids, position = prompt[:, :1].clone(), torch.tensor([PROMPT_TOKENS], device=CUDA)
    inputs = {
        "attention_mask": (torch.arange(length, device=CUDA) <= PROMPT_TOKENS).repeat(
            batch, 1, 1, 1
        ),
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

    def step(alive=(cache, ids, inputs)):
        for _ in range(REPLAYS):
            graph.replay()

    return step


def speedup(times, name, over):
    """The median of the ratios within each round."""
    return median(a / b for a, b in zip(times[over], times[name], strict=True))


def pass_row(title, times, target):
    over_unpatched = speedup(times, "patch", "unpatched")
    over_liger, cost = speedup(times, "patch", "Liger"), speedup(times, "Liger", "guard") - 1
    met = over_unpatched >= target and over_liger >= LEVEL and cost <= 0.03
    row = {
        "ms": title,
        **{name: f"{median(found):.2f}" for name, found in times.items()},
        "patch over unpatched": f"{over_unpatched:.2f}×",
        "over Liger": f"{over_liger:.3f}×",
        "guard adds": f"{cost:+.1%}",
        "met": "yes" if met else "NO",
    }
    return logged(row)


def pass_rows(variants, rounds):
    for batch in (1, 32):
        prompt = tokens(batch, PROMPT_TOKENS)
        with without_cudnn_attention():
            steps = {name: eager_step(variant, prompt) for name, variant in variants.items()}
            times = in_turns(steps, 10 * rounds)
        yield pass_row(f"Eager decoding, batch {batch}", times, 1.0)
    for batch in (1, 32):
        prompt = tokens(batch, PROMPT_TOKENS)
        steps = {name: graph_step(variant, prompt) for name, variant in variants.items()}
        yield pass_row(f"CUDA graph, batch {batch}", in_turns(steps, rounds, REPLAYS), 1.3)
    prompt = tokens(8, 4096)
    steps = {name: partial(variant, prompt) for name, variant in variants.items()}
    yield pass_row("Prefill, 8 × 4,096", in_turns(steps, rounds), 1.3)


def single_kernels(batch, length):
    """Each kernel as its library offers it, without the module around it."""
    from liger_kernel.transformers import functional, liger_rotary_pos_emb

    ours, draw = Launcher.for_this_machine(), partial(normal, batch, length)
    x, gate, up = draw(1536), draw(8960), draw(8960)
    weight = x[0, 0].clone()
    rope = (draw(12, 128).transpose(1, 2), draw(2, 128).transpose(1, 2))
    angles = draw(128)[:1]
    rope += (angles.cos(), angles.sin())
    return {
        "RMSNorm": {
            "unpatched": lambda: formulas.rms_norm(x, weight, 1e-6),
            "patch": lambda: ours.rms_norm(x, weight, 1e-6, 0.0, False),
            "Liger": lambda: functional.liger_rms_norm(x, weight, 1e-6),
        },
        "SwiGLU": {
            "unpatched": lambda: formulas.gated(gate, up, "silu"),
            "patch": lambda: ours.gated(gate, up, "silu"),
            "Liger": lambda: functional.liger_swiglu(gate, up),
        },
        "GeGLU": {
            "unpatched": lambda: formulas.gated(gate, up, "gelu_tanh"),
            "patch": lambda: ours.gated(gate, up, "gelu_tanh"),
            "Liger": lambda: functional.liger_geglu(gate, up),
        },
        "RoPE": {
            "unpatched": lambda: formulas.rope(*rope),
            "patch": lambda: ours.rope(*rope),
            "Liger": lambda: liger_rotary_pos_emb(*rope),
        },
    }


def kernel_rows(rounds):
    def repeat(step):
        for _ in range(REPLAYS):
            step()

    for title, shape in {"one token": (1, 1), "8 × 4,096": (8, 4096)}.items():
        for kernel, steps in single_kernels(*shape).items():
            repeated = {name: partial(repeat, step) for name, step in steps.items()}
            times = in_turns(repeated, rounds, REPLAYS)
            cells = {name: f"{1000 * median(found):.0f}" for name, found in times.items()}
            yield logged({"µs a call": f"{kernel}, {title}", **cells})


@script.command(count("--rounds", 12))
def fused(arguments):
    """A model as it comes, after `cg.kernels.patch`, with Liger, and with Liger guarded.

    The model has Qwen2.5-1.5B's shape and random bfloat16 weights. The variants take turns, one
    step each, so that drift in the machine's speed hits all alike. Exits with 1 if a target is
    missed.
    """
    require_cuda("transformers", "liger-kernel")
    with torch.no_grad():
        variants = build_variants()
        prompt = tokens(2, PROMPT_TOKENS)
        answers = {name: variant(prompt).float() for name, variant in variants.items()}
        for name, found in answers.items():
            error = (found - answers["unpatched"]).norm() / answers["unpatched"].norm()
            print(f"{name}: relative distance from unpatched logits {error:.1e}")
        rows = list(pass_rows(variants, arguments.rounds))
        print_table(rows, "\nForward passes")
        print_table(list(kernel_rows(arguments.rounds)), "Single kernels")
    return any(row["met"] != "yes" for row in rows)


if __name__ == "__main__":
    script.run()
