"""The accuracy rule, in PyTorch."""

import os

import torch

DEVICE = "cpu" if os.environ.get("FLASHT_HOST_TENSORS") else "cuda"


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def unfused(q, k, v, causal=False, scale=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    if causal:
        diagonal = 0 if causal == "top_left" else k.shape[1] - q.shape[1]
        scores = scores.masked_fill(~torch.ones_like(scores, dtype=torch.bool).tril(diagonal), -torch.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), v), scores.logsumexp(-1)


def assert_accurate(out, lse, q, k, v, **options):
    exact, exact_lse = unfused(q.double(), k.double(), v.double(), **options)
    baseline = (unfused(q, k, v, **options)[0] - exact).abs().max()
    rounding = exact.abs() * torch.finfo(q.dtype).eps / 2
    assert out.dtype == q.dtype
    assert out.shape == exact.shape
    assert ((out - exact).abs() <= 2 * baseline + 1e-5 + rounding).all()
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), exact_lse, atol=2**-7, rtol=2**-21)
