"""Attention in which each token sees its own range of a cache's slots, from `first` to `slots`.

Queries are rows, heads, tokens, features; keys and values have slots for tokens, and may have
fewer heads. The result is rows, tokens, heads, features.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from constrained_gen.kernels.fused.agreement import TOLERANCES, distance
from constrained_gen.kernels.fused.launchers import Launcher
from constrained_gen.kernels.guard.routing import call_on


def mask_of(first: Tensor, slots: Tensor, span: int, groups: int, dtype: torch.dtype) -> Tensor:
    columns = torch.arange(span, device=slots.device)
    hidden = (columns < first[:, :, None]) | (columns > slots[:, :, None])
    mask = torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)
    return mask[:, None].repeat(1, 1, groups, 1)


def by_torch(query: Tensor, keys: Tensor, values: Tensor, scale: float, mask: Tensor) -> Tensor:
    """Heads that share keys go in as more queries, which spares a copy of the cache per head."""
    rows, heads, count, features = query.shape
    folded = query.reshape(rows, keys.shape[1], -1, features)
    output = nn.functional.scaled_dot_product_attention(folded, keys, values, mask, scale=scale)
    return output.reshape(rows, heads, count, -1).transpose(1, 2)


def by_kernel(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    first: Tensor,
    slots: Tensor,
    longest: int,
) -> Tensor:
    """For one row. It reads only the slots that are seen, of which a token has up to `longest`."""
    from constrained_gen.kernels.attention.triton_kernel import attend

    given = query[0], keys[0], values[0], scale, first[0], slots[0], longest
    output: Tensor = attend(*given) if query.is_cpu else call_on(query.device, attend, given, {})
    return output[None]


def kernel_works(like: Tensor, groups: int) -> bool:
    """Whether it runs for keys like these, and agrees with torch."""
    if Launcher.for_this_machine().device_type != like.device.type or like.dtype not in TOLERANCES:
        return False
    _, heads, _, features = like.shape
    generator = torch.Generator().manual_seed(0)  # the user's random stream stays where it was

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(like)

    ranges = [[[3] * 9 + [200]], [[*range(140, 149), 203]]]
    first, slots = torch.tensor(ranges, device=like.device)
    query = draw(1, 10, heads * groups, features).transpose(1, 2)
    given = query, draw(1, heads, 208, features), draw(1, heads, 208, features), features**-0.5
    expected = by_torch(*given, mask_of(first, slots, 208, groups, like.dtype))
    try:
        found = by_kernel(*given, first, slots, 208)
    except Exception:  # Triton's compiler has errors of many kinds.
        return False
    return distance(found, expected) <= TOLERANCES[like.dtype]
