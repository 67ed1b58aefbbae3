"""The sizes of attention's tiles on a GPU.

A tile, the work of one program, has a line for each of its tokens and each query head that shares
its key head. Decoding is bound by memory, and gets narrow tiles; prompts are bound by arithmetic,
and get wide ones. The sizes were tuned on an H100, and shrink until they fit.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from constrained_gen.kernels.attention.cache import AttentionSpec

if TYPE_CHECKING:
    from constrained_gen.kernels.triton_launch import DeviceLimits

NARROW_LINES = 16
_MOST_LINES, _LEAST_KEYS = 128, 16
_SCRATCH = 2048  # bytes of shared memory, for block numbers and reductions


class Tiles(NamedTuple):
    heads: int  # of those that share a key head; further programs take the others
    lines: int
    keys: int  # in a turn of the loop
    warps: int
    stages: int  # of loads


def tile_tokens(specs: tuple[AttentionSpec, ...], limits: DeviceLimits, is_wide: bool) -> int:
    """One number for all layers, since they read the same description of a pass."""
    sharing = max((spec.heads // spec.kv_heads for spec in specs), default=1)
    lines = (min(_usual_lines(spec, is_wide), _most_lines(spec, limits)) for spec in specs)
    return max(min(lines, default=NARROW_LINES) // sharing, 1)


def tiles_for(spec: AttentionSpec, limits: DeviceLimits, tokens: int, is_wide: bool) -> Tiles:
    most, line_bytes = _most_lines(spec, limits), _line_bytes(spec)
    heads = min(spec.heads // spec.kv_heads, most)
    lines = min(power_of_two(tokens * heads), most)
    if _would_spill(spec, limits):
        keys = 32 if not is_wide and _columns(spec) <= 64 else _LEAST_KEYS
        return Tiles(heads, lines, keys, 256 // limits.warp_size, 1)
    if is_wide and line_bytes <= 128:
        keys, stages = 64, 5
    elif not is_wide and line_bytes <= 256:
        keys, stages = 128, 2
    else:
        keys, stages = max(2**14 // line_bytes, _LEAST_KEYS), 3
    stages = limits.stages(stages)
    while stages > 1 and _shared_memory(spec, limits, lines, keys, stages) > limits.shared_memory:
        if stages > 2 or keys == _LEAST_KEYS:
            stages -= 1
        else:
            keys //= 2
    threads = 256 if lines * power_of_two(spec.value_dim) > 2**13 else 128
    return Tiles(heads, lines, keys, max(threads // limits.warp_size, 4), stages)


def _usual_lines(spec: AttentionSpec, is_wide: bool) -> int:
    if not is_wide:
        return NARROW_LINES
    line_bytes = _line_bytes(spec)
    return 128 if line_bytes <= 128 else 64 if line_bytes <= 512 else 32


def _most_lines(spec: AttentionSpec, limits: DeviceLimits) -> int:
    lines = min(max(2**13 // _columns(spec), 1), 64) if _would_spill(spec, limits) else _MOST_LINES
    while lines > 1 and _shared_memory(spec, limits, lines, _LEAST_KEYS, 1) > limits.shared_memory:
        lines //= 2
    return lines


def _would_spill(spec: AttentionSpec, limits: DeviceLimits) -> bool:
    """Whether the tuned tiles need far more registers than there are.

    They do without matrix units, which NVIDIA's GPUs lack for exact float32, and on AMD's RDNA.
    """
    is_rdna = limits.is_amd and limits.warp_size == 32
    is_float32 = spec.dtype.itemsize > 2 and not limits.is_hopper_or_later
    return is_rdna or is_float32 or not limits.has_matrix_units


def _shared_memory(
    spec: AttentionSpec, limits: DeviceLimits, lines: int, keys: int, stages: int
) -> int:
    """An upper bound, which spares compiling a tile to find that it does not fit."""
    key, value = power_of_two(spec.key_dim), power_of_two(spec.value_dim)
    # Every other stage loads block numbers, and so needs no buffer for keys and values.
    loaded = (stages + 1) // 2 * (key + value) if stages > 1 else max(key, value)
    itemsize = spec.dtype.itemsize if limits.has_matrix_units else 4
    in_loop = itemsize * (lines * (key + keys) + keys * loaded) + _SCRATCH
    return max(in_loop, 4 * lines * value)  # results may pass through it, in float32


def _columns(spec: AttentionSpec) -> int:
    return power_of_two(max(spec.key_dim, spec.value_dim))


def _line_bytes(spec: AttentionSpec) -> int:
    return _columns(spec) * spec.dtype.itemsize


def power_of_two(least: int) -> int:
    """At least 16, the fewest that the matrix units take."""
    return max(1 << (least - 1).bit_length(), 16)
