"""Our attention kernel against float64. As a program, it runs under Triton's interpreter."""

import torch

from constrained_gen.kernels.attention.ranges import by_kernel, kernel_works
from constrained_gen.kernels.fused.agreement import TOLERANCES, distance

# Each text's first slot, the slot of its first token in the pass, and how many tokens it brings.
TEXTS = [(0, 0, 7), (7, 7, 2), (20, 339, 6), (400, 401, 1), (410, 410, 1), (410, 410, 1)]


def check(device, dtype, key_heads, groups, features, longest, texts=TEXTS):
    generator = torch.Generator().manual_seed(groups)
    ranges = [(first, slot + step) for first, slot, count in texts for step in range(count)]
    capacity = max(slot for _, slot in ranges) + 3
    shapes = [(len(ranges), key_heads * groups), *[(key_heads, capacity)] * 2]
    query, keys, values = (torch.randn(*s, features, generator=generator).to(dtype) for s in shapes)
    expected, seen = [], torch.zeros(capacity, dtype=torch.bool)
    for one, (first, slot) in zip(query.double(), ranges, strict=True):
        k, v = (
            x[:, first : slot + 1].double().repeat_interleave(groups, 0) for x in (keys, values)
        )
        expected.append(((0.2 * one[:, None] @ k.mT).softmax(-1) @ v)[:, 0])
        seen[first : slot + 1] = True
    keys[:, ~seen] = values[:, ~seen] = torch.nan
    given = (x[None].to(device) for x in (query.transpose(0, 1), keys, values))
    first, slots = torch.tensor(ranges).T.contiguous()[:, None].to(device)
    found = by_kernel(*given, 0.2, first, slots, longest)[0].cpu()
    assert distance(found, torch.stack(expected)) <= TOLERANCES[dtype]


if __name__ == "__main__":
    check("cpu", torch.float32, 2, 4, 8, 512)
    check("cpu", torch.float32, 1, 3, 24, 1536)
    check("cpu", torch.float16, 1, 1, 16, 512)
    check("cpu", torch.float32, 1, 20, 16, 512)
    assert kernel_works(torch.zeros(1, 1, 1, 16), 2)
    print("matched")
