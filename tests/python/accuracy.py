"""The accuracy rule, in PyTorch."""

import os

import torch

DEVICE = "cpu" if os.environ.get("FLASHT_HOST_TENSORS") else "cuda"


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def unfused(q, k, v, causal=False, scale=None, window=(-1, -1), chunk=0, softcap=0, alibi_slopes=None, sinks=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    key = torch.arange(k.shape[1], device=q.device)
    position = torch.arange(q.shape[1], device=q.device)[:, None] + (causal != "top_left") * (k.shape[1] - q.shape[1])
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = (scores - alibi_slopes[..., None, None].double() * (position - key).abs()).to(q.dtype)
    left, right = window[0], 0 if causal else window[1]
    hidden = (left >= 0) & (key < position - left) | (right >= 0) & (key > position + right)
    if chunk:
        hidden |= key // chunk != position // chunk
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1).nan_to_num()[..., : k.shape[1]]
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), scores.logsumexp(-1)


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
