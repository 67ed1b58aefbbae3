"""The sampling kernels against torch. Run as a module, Triton interprets them."""

import torch


def check_gumbel_max(device, dtype, rows):
    from constrained_gen.kernels.triton_ops import exponential, gumbel_max

    torch.manual_seed(0)
    scores = (3 * torch.randn(rows, 4500)).to(device, dtype)
    temperatures = torch.tensor([1, 0.5, 0, 2.0] * (rows // 4), device=device)
    seeds = torch.randint(2**62, (rows,)).to(device)
    scores[0, :4096] = -torch.inf
    scores[2, [70, 4100]] = 99  # of equals, greedy decoding takes the first
    scaled = scores.double() / temperatures[:, None]
    expected = (scaled.softmax(-1) / exponential(seeds, 4500)).argmax(-1)
    expected = expected.where(temperatures > 0, scores.argmax(-1))
    assert torch.equal(gumbel_max(scores, temperatures, seeds), expected)
    assert torch.equal(gumbel_max(scores, temperatures, exponential(seeds, 4500)), expected)

    assert exponential(-torch.ones_like(seeds), 50).eq(1).all()

    scores[0], scores[1, 9], scores[2, 4499] = -torch.inf, torch.inf, torch.nan
    expected[:3] = -1
    assert torch.equal(gumbel_max(scores, temperatures, seeds), expected)


def check_top_scores(device, dtype, width, count):
    from constrained_gen.kernels.triton_ops import top_scores

    torch.manual_seed(0)
    scores = (3 * torch.randn(7, width)).to(device, dtype)
    scores[0, 5::1024] += 20  # all in one group
    scores[1, 3:] = -torch.inf
    scores[2], scores[2, 1] = -0.0, 0.0
    scores[3] -= 100
    scores[4] = -torch.inf
    scores[5, -1] = torch.nan
    best, tokens, totals = top_scores(scores, count)
    expected = scores.cpu().double().sort(descending=True, stable=True)
    assert torch.equal(tokens.cpu(), expected.indices[:, :count])
    torch.testing.assert_close(best, scores.gather(1, tokens), rtol=0, atol=0, equal_nan=True)
    logprobs = scores.double().log_softmax(-1).float()
    torch.testing.assert_close(scores - totals, logprobs, rtol=0, atol=2e-5, equal_nan=True)


if __name__ == "__main__":
    check_gumbel_max("cpu", torch.float32, 8)
    check_top_scores("cpu", torch.float32, 9001, 12)
    check_top_scores("cpu", torch.float16, 20, 20)
