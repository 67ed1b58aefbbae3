"""Runs the Triton kernel on the CPU. TRITON_INTERPRET must be set before Triton is imported."""

import torch

from constrained_gen.masks.triton_kernel import launch
from tests.masks.cases import assert_same_bits, awkward, reference

CASES = [(4100, torch.float32, 0), (70, torch.bfloat16, 2), (100, torch.float16, -1)]

if __name__ == "__main__":
    for width, dtype, extra_words in CASES:
        scores, mask = awkward(width, dtype, extra_words)
        if extra_words:
            scores = scores.T.contiguous().T
        else:  # The interpreter is slow, so only the masks that span blocks.
            scores, mask = scores[14:21], mask[14:21]
        out = torch.ones(scores.shape, dtype=dtype)
        launch(scores, mask, out)
        assert_same_bits(out, reference(scores, mask))
    print("matched")
