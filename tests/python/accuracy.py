"""The accuracy rule, in PyTorch."""

import os

import torch

DEVICE = "cpu" if os.environ.get("FLASHT_HOST_TENSORS") else "cuda"


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def unfused(
    q,
    k,
    v,
    causal=False,
    scale=None,
    window=(-1, -1),
    chunk=0,
    softcap=0,
    alibi_slopes=None,
    sinks=None,
    bias=None,
    mask=None,
    block_mask=None,
    block_mask_size=(128, 128),
    mask_mod=None,
    score_mod=None,
):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    key = torch.arange(k.shape[1], device=q.device)
    position = torch.arange(q.shape[1], device=q.device)[:, None] + (causal != "top_left") * (k.shape[1] - q.shape[1])
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    sizes = scores.shape if mask_mod or score_mod else ()
    places = [torch.arange(size, device=q.device).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(sizes)]
    if score_mod:
        scores = score_mod(scores, *places).to(q.dtype)
    if alibi_slopes is not None:
        scores = (scores - alibi_slopes[..., None, None].double() * (position - key).abs()).to(q.dtype)
    if bias is not None:
        scores = (scores + bias).to(q.dtype)
    left, right = window[0], 0 if causal else window[1]
    hidden = (left >= 0) & (key < position - left) | (right >= 0) & (key > position + right)
    if chunk:
        hidden |= key // chunk != position // chunk
    if mask_mod:
        hidden = hidden | ~mask_mod(*places)
    if mask is not None:
        hidden = hidden | ~mask
    if block_mask is not None:
        rows = torch.arange(q.shape[1], device=q.device)[:, None]
        hidden = hidden | ~block_mask[..., rows // block_mask_size[0], key // block_mask_size[1]]
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
    keyless = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(keyless, 0)
    weights = scores.softmax(-1).masked_fill(keyless, 0)[..., : k.shape[1]]
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), scores.logsumexp(-1).masked_fill(keyless[..., 0], -torch.inf)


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


def assert_gradients_accurate(attend, leaves, reference=unfused, **options):
    """`attend` and `reference` take the leaves by name, and return the output and the LSE."""
    weights = None

    def gradients(function, dtype=None):
        nonlocal weights
        inputs = {name: leaf.detach().to(dtype or leaf.dtype).requires_grad_() for name, leaf in leaves.items()}
        out, lse = function(**inputs, **options)
        weights = weights or (torch.randn_like(out), torch.randn_like(lse))
        loss = (out.double() * weights[0]).sum() + (lse.nan_to_num(neginf=0).double() * weights[1]).sum()
        return torch.autograd.grad(loss, list(inputs.values()))

    results = zip(leaves, gradients(attend), gradients(reference, torch.float64), gradients(reference), strict=True)
    for name, found, exact, baseline in results:
        assert found.dtype == leaves[name].dtype
        rounding = exact.abs() * torch.finfo(leaves["q"].dtype).eps / 2
        assert ((found - exact).abs() <= 3 * (baseline - exact).abs().max() + 1e-5 + rounding).all(), name


def coins(*shape):
    return torch.rand(shape, device=DEVICE) < 0.6


def integers(*values):
    return torch.tensor(values, device=DEVICE, dtype=torch.int32)
