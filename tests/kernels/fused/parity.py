"""Our kernels against their formulas in awkward shapes, for any device."""

import torch

from constrained_gen.kernels import formulas
from constrained_gen.kernels.patching import distance


def cases(draw):
    """Yields a kernel's name and arguments. `draw(*shape)` makes a random tensor."""
    for width in (1, 24, 128, 1536, 5000):
        for offset, in_fp32 in ((0.0, False), (1.0, True)):
            yield "rms_norm", (draw(3, 5, width), draw(width), 1e-6, offset, in_fp32)
    yield "rms_norm", (draw(2, 7, 3, 24).transpose(1, 2), draw(48)[::2], 1e-6, 0.0, False)
    yield "rms_norm", (draw(4, 24) * 1e-3, draw(24).float(), 1e-6, 0.0, False)
    for activation in ("silu", "gelu_tanh", "gelu"):
        yield "gated", (draw(3, 1, 1001) * 4, draw(3, 1, 1001), activation)
        yield "gated", (draw(2, 96) * 20, draw(2, 96), activation)
    yield "gated", (*draw(5, 64).chunk(2, dim=-1), "silu")
    for batch, rows, q_heads, k_heads, tokens, width in [
        (2, 1, 12, 2, 3, 128),
        (2, 2, 40, 20, 2, 128),
        (3, 3, 7, 1, 1, 80),
        (1, 1, 1, 1, 4, 2),
    ]:
        q, k = (draw(batch, tokens, heads, width).transpose(1, 2) for heads in (q_heads, k_heads))
        cos, sin = draw(rows, tokens, width), draw(rows, tokens, width)
        yield "rope", (q, k, cos, sin)
        yield "rope", (q.contiguous(), k.contiguous(), cos.float(), sin.float())


def assert_parity(launcher, device, dtype, tolerance):
    torch.manual_seed(0)
    for name, args in cases(lambda *shape: torch.randn(shape).to(device, dtype)):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        inputs = [tensor.clone() for tensor in tensors]
        got, expected = getattr(launcher, name)(*args), getattr(formulas, name)(*args)
        case = (name, [tuple(tensor.shape) for tensor in tensors])
        assert distance(got, expected) <= tolerance, case
        assert got[0].dtype == expected[0].dtype, case
        assert all(map(torch.equal, tensors, inputs)), case
