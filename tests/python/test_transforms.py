"""torch.func, FlopCounterMode, and the ops that PyTorch's ragged attention reaches."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.func import grad, vmap
from torch.utils.flop_counter import FlopCounterMode

import flasht
from accuracy import DEVICE, assert_accurate, integers, normal
from flasht import _activation


def loss(q, k, v, sinks=None):
    out, lse = flasht.attention(q, k, v, causal=True, sinks=sinks, return_lse=True, deterministic=True)
    return out.float().square().sum() + lse.sum()


def by_autograd(*inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(loss(*leaves), leaves)


@pytest.mark.parametrize("with_sinks", [False, True])
def test_gradients_of_each_sample(with_sinks):
    q, (k, v), sinks = normal(2, 3, 20, 2, 64), normal(2, 2, 20, 2, 64), [normal(2).float()] * with_sinks
    every = tuple(range(3 + with_sinks))
    found = vmap(grad(loss, every), (1, None, None, *[None] * with_sinks))(q, k, v, *sinks)
    for sample in range(3):
        expected = by_autograd(q[:, sample], k, v, *sinks)
        torch.testing.assert_close(grad(loss, every)(q[:, sample], k, v, *sinks), expected)
        torch.testing.assert_close(tuple(x[sample] for x in found), expected)


def test_a_gradient_through_vmap():
    q, k, v = normal(3, 2, 1, 20, 2, 64)
    expected = by_autograd(q[:, 0], k[:, 0], v[:, 0])[0]
    torch.testing.assert_close(grad(lambda q: vmap(loss)(q, k, v).sum())(q)[:, 0], expected)
    vmap(loss)(q.requires_grad_(), k, v).sum().backward()
    torch.testing.assert_close(q.grad[:, 0], expected)


def test_vmap_of_a_ragged_batch():
    q, offsets = normal(2, 30, 2, 64), integers([0, 10, 30], [0, 25, 30])
    found = vmap(lambda x, ends: flasht.attention(x, x, x, cu_seqlens=ends))(q, offsets)
    assert torch.equal(found[1], flasht.attention(q[1], q[1], q[1], cu_seqlens=offsets[1]))


def test_a_second_derivative_is_refused():
    q = normal(1, 20, 2, 64)
    with pytest.raises(flasht.UnsupportedError, match="second derivative"):
        grad(lambda x: grad(loss)(x, q, q).float().sum())(q)


def flops_of(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def test_flops_are_counted_as_for_pytorch_s_attention():
    q, k, v = normal(2, 20, 4, 64).requires_grad_(), normal(2, 30, 2, 64), normal(2, 30, 2, 32)
    scores = 2 * 4 * 20 * 30
    assert flops_of(lambda: flasht.attention(q, k, v).sum().backward()) == 2 * scores * (4 * 64 + 3 * 32)
    q, offsets = q.detach(), (integers(0, 5, 20), integers(0, 10, 30))
    assert flops_of(lambda: flasht.attention(q[0], k[0], v[0], cu_seqlens=offsets)) == 2 * 4 * (50 + 300) * 96
    assert flops_of(lambda: flasht.cached_attention(q, k, v, integers(7, 30))) == 2 * 4 * 20 * 37 * 96


def test_flops_are_counted_at_the_first_use():
    script = """
import flasht
from accuracy import normal
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    flasht.attention(*normal(3, 1, 20, 2, 64))
assert counter.get_total_flops() == 4 * 20 * 20 * 2 * 64
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)


@pytest.fixture
def activated():
    if not hasattr(torch.nn.attention, "register_flash_attention_impl"):
        pytest.skip("this PyTorch takes no flash attention of ours")
    override = _activation.Override(DEVICE.upper())
    yield
    override.remove()


def test_varlen_attn_reaches_flasht(activated, monkeypatch):
    from torch.nn.attention import varlen

    monkeypatch.setattr(varlen, "_should_use_cudnn", lambda _: False)
    offsets = integers(0, 40, 80)

    def attend(q, k, v, **_):
        rows = (x.flatten(0, 1) for x in (q, k, v))
        out, lse = varlen.varlen_attn(
            *rows, offsets, offsets, 40, 40, window_size=(9, 0), return_aux=varlen.AuxRequest(lse=True)
        )
        return out.view(q.shape), lse.view(2, 2, 40).transpose(0, 1)

    leaves = dict(zip("qkv", normal(3, 2, 40, 2, 64), strict=True))
    assert_accurate(*attend(**leaves), **leaves, window=(9, 0))
    q = leaves.pop("q").requires_grad_()
    (found,) = torch.autograd.grad(attend(q, **leaves)[0].float().square().sum(), q)
    (expected,) = torch.autograd.grad(flasht.attention(q, **leaves, window=(9, 0)).float().square().sum(), q)
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0.02)


def test_jagged_tensors_reach_flasht(activated, monkeypatch):
    from torch.nested._internal import sdpa

    monkeypatch.setattr(sdpa, "_select_sdp_backend", lambda *_: torch.nn.attention.SDPBackend.FLASH_ATTENTION)
    values, offsets = normal(70, 2, 64).requires_grad_(), integers(0, 30, 70)
    x = torch.nested.nested_tensor_from_jagged(values, offsets.long(), min_seqlen=30, max_seqlen=40).transpose(1, 2)
    found = torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True).transpose(1, 2).values()
    expected = flasht.attention(values, values, values, causal=True, cu_seqlens=offsets)
    assert torch.equal(found, expected)
    gradients = [torch.autograd.grad(out.float().square().sum(), values)[0].float() for out in (found, expected)]
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()
