"""Kernels from FlashT 0.1.0's packs still run, and never fault. They need an H100, and a process with no compiler."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import flasht
from accuracy import assert_accurate, integers, normal
from support import BUILD, ROOT

OFFSETS = (0, 130, 135, 400)


def with_room_before(*shape):
    return normal(2, *shape)[1]


def ragged():
    for head_dim in (64, 256):
        q, k, v = with_room_before(3, 400, 2, head_dim)
        out = flasht.attention(q, k, v, causal=True, cu_seqlens=integers(*OFFSETS))
        assert_accurate(out[None, 135:], None, q[None, 135:], k[None, 135:], v[None, 135:], causal=True)
        assert_accurate(out[None, :130], None, q[None, :130], k[None, :130], v[None, :130], causal=True)


def gradients_and_quantizing():
    leaves = [x.requires_grad_() for x in normal(3, 400, 2, 64)]
    options = dict(causal=True, cu_seqlens=integers(*OFFSETS))
    out = flasht.attention(*leaves, **options)
    q, k, v = (x[135:].transpose(0, 1).float() for x in leaves)
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1)
    for got, expected in zip(*(torch.autograd.grad(x.square().sum(), leaves) for x in (out[135:], exact)), strict=True):
        assert (got - expected).norm() < 0.02 * expected.norm()
    quantized = flasht.attention(*(x.detach() for x in leaves), quantize=True, **options)
    assert (quantized - out).norm() < 0.065 * out.norm()


def caches():
    q, (k, v), (new_k, new_v) = normal(1, 1, 4, 64), with_room_before(2, 1, 640, 2, 64), normal(2, 1, 1, 2, 64)
    pages, table = [x.view(40, 16, 2, 64) for x in (k, v)], integers([*range(40)])
    options = dict(causal=True, splits=2)
    outs = (
        flasht.cached_attention(q, k, v, integers(599), k=new_k, v=new_v, **options),
        flasht.cached_attention(q, *pages, integers(600), page_table=table, **options),
        flasht.cached_attention(q[0], *pages, integers(600), page_table=table, cu_seqlens=integers(0, 1), **options),
    )
    assert torch.equal(k[:, 599:600], new_k)
    for out in outs:
        assert_accurate(out.view_as(q), None, q, k[:, :600], v[:, :600])


def a_pool_that_begins_an_allocation():
    pool = torch.zeros(16384, 16, 8, 64, device="cuda", dtype=torch.bfloat16)
    q, table = torch.ones(1, 1, 8, 64, device="cuda", dtype=torch.bfloat16), integers([8, 9])
    with pytest.raises(flasht.FlashTError, match="before k: rebuild the pack"):
        flasht.cached_attention(q, pool, pool, integers(20), page_table=table, causal=True)
    torch.cuda.synchronize()


def run_all():
    a_pool_that_begins_an_allocation()
    ragged()
    gradients_and_quantizing()
    caches()


def test_they_give_right_results_or_are_refused(program):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the stored packs are for sm_90")
    python = replace(program, path=Path(sys.executable)).using(
        FLASHT_PACKS=ROOT / "tests/packs/version-1-sequences.pack",
        FLASHT_JIT=0,
        FLASHT_LIBRARY=BUILD / "libflasht.so",
        PYTHONPATH=f"{ROOT}/python:{ROOT}/tests/python",
    )
    assert "done" in python("-c", "import test_released_kernels as tests; tests.run_all(); print('done')")
