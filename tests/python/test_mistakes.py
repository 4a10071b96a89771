"""Mistakes in lengths, offsets and pages are refused, or give NaN and a cause."""

import contextlib

import pytest
import torch

import flasht
from accuracy import DEVICE, assert_accurate, integers, normal


@pytest.fixture(autouse=True)
def no_earlier_mistakes():
    with contextlib.suppress(flasht.InvalidError):
        flasht.check()


def test_a_bad_page_gives_nan_and_check_names_it_once():
    q, (k, v) = normal(2, 1, 2, 64), normal(2, 4, 16, 2, 64)
    out = flasht.cached_attention(q, k, v, integers(32, 32), page_table=integers([0, 1], [2, -1]))
    assert_accurate(out[:1], None, q[:1], k[:2].flatten(0, 1)[None], v[:2].flatten(0, 1)[None])
    assert out[1].isnan().all()
    with pytest.raises(flasht.InvalidError, match=r"sequence 1 .* page table"):
        flasht.check()
    flasht.check()


def test_check_names_every_kind():
    q, (k, v) = normal(2, 1, 2, 64), normal(2, 2, 16, 2, 64)
    assert flasht.cached_attention(q, k, v, integers(17, 3), cache_batch_idx=integers(0, 2)).isnan().all()
    with pytest.raises(flasht.InvalidError, match=r"sequence 0 .* cache_seqlens.*\nsequence 1 .* cache_batch_idx"):
        flasht.check()


def test_what_the_host_can_see_is_refused():
    (q, k, v), (k_cache, v_cache) = normal(3, 1, 40, 1, 64), normal(2, 1, 32, 1, 64)
    with pytest.raises(flasht.InvalidError, match="40 new keys cannot fit the 32 slots"):
        flasht.cached_attention(q, k_cache, v_cache, integers(0), k=k, v=v)
    short = (torch.ones(16, 32, device=DEVICE),) * 2
    with pytest.raises(flasht.InvalidError, match="rotary tables have 16 positions"):
        flasht.cached_attention(q[:, :1], k_cache, v_cache, integers(20), k=k[:, :1], v=v[:, :1], rotary=short)


def test_a_mask_shorter_than_its_sequence():
    (q, k, v), mask = normal(3, 300, 1, 64), torch.ones(128, 128, dtype=torch.bool, device=DEVICE)
    with pytest.raises(flasht.InvalidError, match="max_seqlen is 200, and mask covers 128"):
        flasht.attention(q, k, v, cu_seqlens=integers(0, 100, 300), max_seqlen=200, mask=mask)
    out = flasht.attention(q, k, v, cu_seqlens=integers(0, 100, 300), mask=mask)
    assert_accurate(out[None, :100], None, q[None, :100], k[None, :100], v[None, :100])
    assert out[100:].isnan().all()
    with pytest.raises(flasht.InvalidError, match="longer than the mask"):
        flasht.check()


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("shape", [(200,), (200, 1), (1, 1)])
def test_too_small_a_hint_changes_no_result(name, shape):
    q, k, v = normal(3, 300, 1, 64)
    options = {name: torch.ones(shape, device=DEVICE, dtype=torch.bool if name == "mask" else q.dtype)}
    out = flasht.attention(q, k, v, cu_seqlens=integers(0, 100, 300), max_seqlen=70, **options)
    assert_accurate(out[None, 100:], None, q[None, 100:], k[None, 100:], v[None, 100:])


def test_nor_a_deterministic_gradient_of_the_bias():
    (q, k, v), gradients = normal(3, 150, 1, 64), []
    for hint in (100, 20):
        bias = torch.zeros(100, device=DEVICE, requires_grad=True)
        out = flasht.attention(q, k, v, cu_seqlens=integers(0, 50, 150), max_seqlen=hint, bias=bias, deterministic=True)
        gradients += torch.autograd.grad(out, bias, q)
    torch.testing.assert_close(*gradients)


def test_one_row_may_stand_for_a_whole_tensor():
    q, k = normal(2, 2, 70, 2, 64)
    v = normal(64).expand_as(k)
    assert_accurate(flasht.attention(q, k, v), None, q, k, v)
