"""Our paged attention beside the FlashAttention kernel that ships with torch, on a GPU.

    python -m benchmarks.attention

One layer of Llama-3.2-1B's or Llama-3.1-8B's shape, replayed as a CUDA graph. Our time includes
storing the new keys and values. torch gets each sequence's keys laid end to end for free.
"""

from array import array
from functools import partial
from itertools import accumulate

import torch
from triton.testing import do_bench_cudagraph

from benchmarks.harness.report import environment, table
from constrained_gen.kernels.attention.cache import (
    AttentionSpec,
    CacheLayout,
    CacheSize,
    KVCache,
    Segment,
    Window,
)
from constrained_gen.kernels.attention.triton_backend import PassEncoder, TritonAttention

HEADS, KV_HEADS, DEVICE = 32, 8, torch.device("cuda")
# Rows, their shared tokens, their own earlier ones, and their new ones.
CASES = {
    "4 prompts of 512 behind 800 shared": (4, 800, 0, 512),
    "2,048 tokens after 8,000": (1, 0, 8000, 2048),
    "300 tokens after 12,000": (1, 0, 12000, 300),
    "128 rows decoding at 1,300": (128, 0, 1300, 2),
    "The same, with 800 shared": (128, 800, 500, 2),
    "1 row decoding at 12,000": (1, 0, 12000, 2),
    "1 row decoding at 200": (1, 0, 200, 2),
}


def random(tokens, heads, width):
    return torch.randn(tokens, heads, width, device=DEVICE, dtype=torch.bfloat16)


def ours(rows, shared, own, new, width):
    spec = AttentionSpec(HEADS, KV_HEADS, width, width, torch.bfloat16, Window(), 0)
    layout, first, each = CacheLayout((spec,), ()), 1 + shared // 16, (own + new) // 16 + 1
    cache = KVCache(layout, CacheSize((first + rows * each,), 0), DEVICE)
    cache.keys[0].normal_()
    cache.values[0].normal_()
    tables = (
        [*range(1, first), *range(first + n * each, first + (n + 1) * each)] for n in range(rows)
    )
    segments = [Segment(shared + own, new, [array("q", blocks)]) for blocks in tables]
    encoder, size = PassEncoder(layout), max(rows * new, 16)
    shape, meta = encoder.encode(cache, [0] * (rows * new), segments, size)
    paged = TritonAttention(encoder, shape, torch.tensor(meta, device=DEVICE))
    given = [random(size, heads, width) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    return do_bench_cudagraph(partial(paged.attend, 0, *given, width**-0.5, None, None), rep=5)


def flash(rows, shared, own, new, width):
    length = shared + own + new
    query, keys = random(rows * new, HEADS, width), random(rows * length, KV_HEADS, width)
    ends = [
        torch.tensor([0, *accumulate([count] * rows)], dtype=torch.int32, device=DEVICE)
        for count in (new, length)
    ]
    given = query, keys, keys.clone(), *ends, new, length, 0.0, True, False
    return do_bench_cudagraph(partial(torch.ops.aten._flash_attention_forward, *given), rep=5)


def main():
    rows = [
        {"Case": name}
        | {
            f"{way.__name__}, heads of {width}": f"{1000 * way(*case, width):.0f} µs"
            for width in (64, 128)
            for way in (ours, flash)
        }
        for name, case in CASES.items()
    ]
    print(f"{environment(DEVICE, ['triton'])}\n\n{table(rows)}")


if __name__ == "__main__":
    main()
