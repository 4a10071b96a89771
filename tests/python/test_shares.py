"""One attention in several calls, and how ranks would divide it."""

from itertools import product

import pytest
import torch

import flasht
from accuracy import DEVICE, assert_accurate, normal, unfused
from flasht._options import Options
from flasht.distributed._layout import Division, spans_of
from flasht.distributed._pieces import keys_in, pieces


def running_result(q, k, v, step):
    running = torch.full(q.shape, torch.nan, device=DEVICE), torch.full((1, 2, q.shape[1]), -torch.inf, device=DEVICE)
    for first in range(0, k.shape[1], step):
        keys = (x[:, first : first + step] for x in (k, v))
        out, lse = flasht.attention(
            q, *keys, True, return_lse=True, origin=flasht.Origin(k.shape[1] - q.shape[1], first)
        )
        flasht.accumulate(*running, out, lse)
    assert torch.equal(running[0].to(q.dtype), out)
    return out, lse


def test_a_running_merge_does_not_drift():
    q, (k, v) = normal(1, 70, 2, 64), normal(2, 1, 1024, 2, 64)
    out, lse = running_result(q, k, v, 16)
    assert_accurate(out, lse, q, k, v, causal=True)
    exact = unfused(q.double(), k.double(), v.double(), True)[0]
    assert (out - exact).norm() < 1.3 * (flasht.attention(q, k, v, True) - exact).norm()


def test_the_backward_pass_on_a_share_of_the_keys():
    q, k, v = (normal(1, 140, 2, 64).requires_grad_() for _ in "qkv")
    (out, lse), d_out = flasht.attention(q, k, v, True, return_lse=True), normal(1, 140, 2, 64)
    shares = [
        flasht.attention_backward(
            d_out, q, k[:, keys], v[:, keys], out, lse, causal=True, origin=flasht.Origin(0, keys.start)
        )
        for keys in (slice(0, 50), slice(50, 140))
    ]
    d_q, d_k, d_v = zip(*shares, strict=True)
    joined = sum(d_q), torch.cat(d_k, 1), torch.cat(d_v, 1)
    for found, expected in zip(joined, torch.autograd.grad(out, (q, k, v), d_out), strict=True):
        assert (found - expected).norm() < 0.01 * expected.norm()


def test_accumulate_refuses_what_it_would_misread():
    out, lse = normal(1, 3, 2, 64), normal(1, 2, 3).float()
    with pytest.raises(flasht.InvalidError, match=r"running_out .* must be .*float32"):
        flasht.accumulate(out.clone(), lse.clone(), out, lse)


@pytest.mark.parametrize("cuts", [(0, 97), (3, 3, 10, 11, 60, 60, 61, 70, 90)])
@pytest.mark.parametrize("options", [Options(), Options(1), Options(0, None, 5, 9), Options(1, chunk=7)])
def test_pieces_hold_every_visible_score_once(cuts, options):
    places = torch.arange(97)
    document = torch.bucketize(places, torch.tensor(cuts), right=True)
    row, key = (x := places - torch.tensor((0, *cuts))[document])[:, None], x
    visible = (document[:, None] == document) & (places >= cuts[0]) & (places < cuts[-1])
    visible &= (key <= row) if options.causal else (options.window_left < 0) | ((row - key <= 5) & (key - row <= 9))
    visible &= row // (options.chunk or 97) == key // (options.chunk or 97)
    for size in 1, 3, 8, 60:
        held = torch.zeros(97, 97, dtype=torch.int)
        for ranks in product(range(size), repeat=2):
            for piece in pieces(*(spans_of(range(r, r + 1), size, 97) for r in ranks), cuts, options):
                held[piece.rows.start : piece.rows.stop, piece.keys.start : piece.keys.stop] += 1
        assert held[visible].eq(1).all()


def test_causal_work_is_level_and_a_window_needs_few_keys():
    length, division = 131072 + 77, Division(8, 131072 + 77, 32, 8, 1, False)
    work = [sum(sum(span) for span in division.owned(rank, False).spans) for rank in range(8)]
    assert max(work) < 1.01 * length**2 / 2 / 8
    needed = keys_in(pieces(division.owned(3, False).spans, (range(length),), (0, length), Options(1, None, 1023, 0)))
    assert sum(map(len, needed)) <= division.owned(3, False).sizes[0] + 2 * 1024
