"""The Triton kernel. Importing this module imports Triton."""

# Triton reads the annotations of a kernel itself, and ships no types for mypy.
# mypy: ignore-errors

import torch
import triton
import triton.language as tl

from constrained_gen.masks.scores import ENCODINGS

# Smaller blocks are up to 4% faster on an H100, but several times slower on a row that is all -inf.
_WORDS_PER_BLOCK = 128
_WARPS = 8


@triton.jit
def _load_block(scores, mask, block, width, words, stride, BANNED, WORDS: tl.constexpr):
    """A block's tokens, which of them are legal, and their masked scores."""
    word = block * WORDS + tl.arange(0, WORDS)
    bit = tl.arange(0, 32)[None, :]
    token = word[:, None] * 32 + bit
    # Loaded flat: as a column, Triton 3.6 loads each word again for every token.
    packed = tl.load(mask + word, mask=word < words, other=0)[:, None]
    inside = token < width
    legal = (((packed >> bit) & 1) != 0) & inside
    # Skipping by the word and not by the token keeps the loads 16 bytes wide.
    found = tl.load(scores + token.to(tl.int64) * stride, mask=inside & (packed != 0))
    return token, legal, tl.where(legal, found, BANNED)


@triton.jit
def _mask_kernel(
    scores,
    mask,
    out,
    width,
    words,
    row_stride,
    stride,
    BANNED: tl.constexpr,
    WORDS: tl.constexpr,
):
    # One axis, since the other two end at 65,535.
    blocks = tl.cdiv(width, 32 * WORDS)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    block = tl.program_id(0) % blocks
    scores += row * row_stride
    mask += row * words
    banned = tl.full((1, 1), BANNED, out.dtype.element_ty)
    token, legal, masked = _load_block(scores, mask, block, width, words, stride, banned, WORDS)
    # Only a block whose legal tokens are all at -inf depends on the rest of its row. It scans the
    # row itself, which spares the usual case a second launch or atomics.
    if tl.max(legal.to(tl.int32) + (masked != banned).to(tl.int32)) == 1:
        alive = 0
        other = 0
        while (other < blocks) & (alive == 0):
            _t, _l, seen = _load_block(scores, mask, other, width, words, stride, banned, WORDS)
            alive = tl.max((seen != banned).to(tl.int32))
            other += 1
        masked = tl.where(legal & (alive == 0), tl.zeros_like(masked), masked)
    tl.store(out + row * width + token, masked, mask=token < width)


def launch(scores: torch.Tensor, mask: torch.Tensor, out: torch.Tensor) -> None:
    """Writes the masked scores to `out` on the current device. `mask` and `out` are contiguous."""
    rows, width = scores.shape
    integers, banned = ENCODINGS[scores.dtype]
    blocks = -(-width // (32 * _WORDS_PER_BLOCK))
    _mask_kernel[(rows * blocks,)](
        scores.view(integers),
        mask,
        out.view(integers),
        width,
        mask.shape[1],
        *scores.stride(),
        BANNED=banned,
        WORDS=_WORDS_PER_BLOCK,
        num_warps=_WARPS,
        enable_fp_fusion=False,  # Nothing here multiplies, but Triton 3.9 warns unless told.
    )
