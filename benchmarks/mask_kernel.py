"""The mask kernel against a device copy of the same scores, and against xgrammar's kernel.

    python -m benchmarks.mask_kernel

Device times come from replays of a CUDA graph that goes through several times more scores than the
cache holds, with the masks on the device already. Exits with 1 if a result is wrong or the target
is missed.
"""

import argparse
import importlib.util
import math
import sys
from statistics import median

import torch

from benchmarks.harness.clocks import timed
from benchmarks.harness.report import environment, table
from constrained_gen.masks.apply import apply_mask, host_mask
from constrained_gen.masks.bits import words
from constrained_gen.masks.portable import mask_portably

TARGET, TARGET_BATCHES = 1.15, (64, 512)
CUDA = torch.device("cuda")
# The share of legal tokens in even and odd rows. In JSON, a string allows nearly all and the
# punctuation between a few dozen. "stuck" is the worst case: every score is -inf already.
MASKS = {
    "dense": (0.97, 0.97),
    "mixed": (0.97, 0.0005),
    "sparse": (0.0005, 0.0005),
    "stuck": (0.97, 0.97),
}


def draw(batch, width, dtype, kind):
    """Scores, their packed mask, and the right answer."""
    scores = torch.randn(batch, width, device=CUDA, dtype=dtype)
    shares = torch.tensor(MASKS[kind], device=CUDA).repeat(batch)[:batch, None]
    legal = torch.rand(batch, 32 * words(width), device=CUDA) < shares
    mask = (legal.view(batch, -1, 32) << torch.arange(32, device=CUDA)).sum(dim=2).int()
    kept = scores
    if kind == "stuck":
        scores, kept = torch.full_like(scores, -math.inf), torch.zeros_like(scores)
    return scores, mask, kept.masked_fill(~legal[:, :width], -math.inf)


def kernels():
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


def measure(batch, width, dtype, kind):
    cache = torch.cuda.get_device_properties(CUDA).L2_cache_size
    count = max(4, math.ceil(4 * cache / (batch * width * dtype.itemsize)))
    drawn = [draw(batch, width, dtype, kind) for _ in range(count)]
    whole = whole_call(*drawn[0][:2])
    times = {}
    for name, function in kernels().items():
        times[name], outputs = device_time(function, [entry[:2] for entry in drawn])
        # xgrammar leaves a stuck row at -inf.
        checked = name.startswith("Ours") or (name != "Copy" and kind != "stuck")
        if checked and not all(map(torch.equal, outputs, (entry[2] for entry in drawn))):
            sys.exit(f"{name} gave wrong scores at batch {batch} with {kind} masks.")
    return times, whole


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, *TARGET_BATCHES])
    parser.add_argument("--width", type=int, default=128_256)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--masks", choices=MASKS, nargs="+", default=list(MASKS))
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a CUDA device")
    torch.manual_seed(0)
    print(environment(CUDA, ["triton", "xgrammar"]))
    rows, ratios = [], []
    for batch in arguments.batch:
        for kind in arguments.masks:
            times, whole = measure(batch, arguments.width, getattr(torch, arguments.dtype), kind)
            copy = times.pop("Copy")
            cells = {name: f"{time:.1f} ({time / copy:.2f}×)" for name, time in times.items()}
            head = {"Batch": batch, "Masks": kind, "Copy": f"{copy:.1f}"}
            rows.append({**head, **cells, "Our whole call": f"{whole:.0f}"})
            if batch in TARGET_BATCHES and kind != "stuck":
                ratios.append(times["Ours"] / copy)
    print(f"\nMicroseconds for {arguments.width} {arguments.dtype} scores a row\n\n{table(rows)}")
    if ratios:
        print(f"At most {max(ratios):.2f}× a copy, stuck rows aside; the target is {TARGET}×.")
        sys.exit(int(max(ratios) > TARGET))


if __name__ == "__main__":
    main()
