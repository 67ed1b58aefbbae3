"""Both backends against attention written out in float64, on scattered blocks full of NaN."""

import random
from array import array
from unittest import mock

import torch

from constrained_gen.kernels.attention import triton_backend, triton_tiles
from constrained_gen.kernels.attention.cache import (
    AttentionSpec,
    CacheLayout,
    CacheSize,
    KVCache,
    Segment,
    StateSpec,
    Window,
)
from constrained_gen.kernels.attention.torch_backend import TorchAttention
from constrained_gen.kernels.attention.triton_backend import PassEncoder, TritonAttention

# Heads, key heads, the widths of keys and values, the window, the soft cap, sinks, and ALiBi.
CASES = {
    "causal": (4, 1, 64, 64, Window(), None, False),
    "odd sizes": (6, 2, 24, 12, Window(), None, False),
    "sliding": (2, 2, 16, 16, Window(21), None, True),
    "chunked": (2, 1, 16, 16, Window(24, True), 3.0, False),
    "cap and sinks": (4, 2, 16, 16, Window(), 2.0, True),
    "alibi": (4, 2, 16, 16, Window(), None, False, True),
}
WIDE_CASES = {
    "llama 8b": (32, 8, 128, 128, Window(), None, False),
    "gemma": (4, 1, 256, 256, Window(512), None, False),
    "gemma 4": (8, 1, 512, 512, Window(), None, False),
    "latent": (4, 4, 192, 128, Window(), None, False),
}
SHARED, ROWS = 128, 10


@mock.patch.object(triton_backend, "_LEAST_SHARING", 8)  # so that few rows share their prefix
def error(case, backend, device="cpu", dtype=torch.float32, longest=660, rotates=False):
    """The largest relative error over a few passes of sequences that share a prefix."""
    heads, kv_heads, key_dim, value_dim, window, softcap, has_sinks, *alibi = case
    torch.manual_seed(0)
    spec = AttentionSpec(heads, kv_heads, key_dim, value_dim, dtype, window, 0)
    layout, each = CacheLayout((spec,), ()), longest // 16 + 5
    cache = KVCache(layout, CacheSize((ROWS * each + 1,), 0), torch.device(device))
    cache.keys[0].fill_(torch.nan)
    cache.values[0].fill_(torch.nan)
    blocks = random.Random(0).sample(range(1, ROWS * each + 1), ROWS * each)
    tables = [
        blocks[: SHARED // 16] + blocks[n * each + SHARED // 16 :][:each] for n in range(ROWS)
    ]
    shapes = (heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)
    texts = [torch.randn(ROWS, longest + 48, *shape).to(device, dtype) for shape in shapes]
    for part in texts:
        part[1:, :SHARED] = part[0, :SHARED]
    turns = torch.randn(longest + 48, key_dim // 2).repeat(1, 2).to(device)
    cos, sin = turns.cos().to(dtype), turns.sin().to(dtype)
    rotated = [_rotated(part, cos, sin) if rotates else part for part in texts[:2]] + texts[2:]
    sinks = torch.randn(heads).to(device, dtype) if has_sinks else None
    slopes = torch.rand(heads).to(device) / 20 if alibi else None
    image = (138, 147)
    starts, errors = [0] + [SHARED] * (ROWS - 1), []
    for more, *others in ((0, 168, 129), (1, 173, 130), (8, 174, 131), (48, 175, 132)):
        ends = [longest + more, *others]
        ends += ends[-1:] * (ROWS - 3)
        spans = list(enumerate(zip(starts, ends, strict=True)))
        segments = [
            Segment(a, b - a, [array("q", tables[n])], spans=[image] * (n == 1 and a == SHARED))
            for n, (a, b) in spans
        ]
        count = sum(segment.length for segment in segments)
        size = count + 3 * (backend == "triton")
        packed = [
            torch.cat([*(part[n, a:b] for n, (a, b) in spans), part[0, : size - count]])
            for part in texts
        ]
        paged = _paged(backend, cache, segments, size)
        positions = [at for _, span in spans for at in range(*span)] + [0] * (size - count)
        angles = (cos[None, positions], sin[None, positions]) if rotates else None
        found = paged.attend(0, *packed, 0.2, softcap, sinks, slopes, angles)
        expected = torch.cat(
            [
                _reference(
                    [part[n, :b] for part in rotated], window, softcap, sinks, slopes, one.spans
                )[a:]
                for (n, (a, b)), one in zip(spans, segments, strict=True)
            ]
        )
        assert found.isfinite().all()
        errors.append(((found[:count] - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
        starts = ends
    return float(max(errors))


def states_come_back(backend, device="cpu"):
    layout = CacheLayout((), (StateSpec((3, 900), torch.float32),))
    cache = KVCache(layout, CacheSize((2,), 6), torch.device(device))
    paged = _paged(backend, cache, [Segment(0, 1, [array("q", [1])])], 1)
    states, slots = torch.randn(2, 3, 900, device=device), torch.tensor([5, 2], device=device)
    paged.write_state(0, slots, states)
    stored = torch.equal(cache.states[0][slots], states)
    return stored and torch.equal(paged.read_state(0, slots.flip(0)), states.flip(0))


def _paged(backend, cache, segments, size):
    if backend == "torch":
        return TorchAttention(cache, segments)
    encoder, count = PassEncoder(cache.layout, cache.device), sum(one.length for one in segments)
    meta = encoder.encode(cache, [0] * count, segments, size)
    return TritonAttention(encoder, size, torch.tensor(meta, device=cache.device))


def _rotated(part, cos, sin):
    """RoPE as a product of complex numbers, whose parts are the halves of a head."""
    turned = torch.complex(*part.double().chunk(2, -1))
    turned *= torch.complex(cos.double(), sin.double()).chunk(2, -1)[0][:, None]
    return torch.cat([turned.real, turned.imag], -1)


def _reference(text, window, softcap, sinks, slopes, spans):
    query, key, value = (part.double().transpose(0, 1) for part in text)
    key, value = (part.repeat_interleave(len(query) // len(key), 0) for part in (key, value))
    scores = 0.2 * query @ key.mT
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    at = torch.arange(scores.shape[1], device=scores.device)
    if slopes is not None:
        scores = scores + slopes[:, None, None] * (at[None] - at[:, None])
    seen = at[None] <= at[:, None]
    for low, high in spans:
        seen[low:high, low:high] = True
    if window.chunked:
        seen &= at[None] // window.size >= at[:, None] // window.size
    elif window.size:
        seen &= at[:, None] - at[None] < window.size
    weights = scores.exp() * seen
    total = weights.sum(-1, keepdim=True) + (
        0 if sinks is None else sinks.double().exp()[:, None, None]
    )
    return (weights / total @ value).transpose(0, 1)


if __name__ == "__main__":
    for name, case in CASES.items():
        longest = 660 if name == "cap and sinks" else 170
        assert (found := error(case, "triton", longest=longest)) < 1e-4, (name, found)
    assert (found := error(CASES["odd sizes"], "triton", longest=170, rotates=True)) < 1e-4, found
    with mock.patch.object(triton_tiles, "_MOST_LINES", 16):  # so that two programs share the heads
        found = error((19, 1, *CASES["cap and sinks"][2:]), "triton", longest=170)
    assert found < 1e-4, found
    assert states_come_back("triton")
    print("all agree")
