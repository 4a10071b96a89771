"""flasht.distributed and DTensors, over gloo on the emulator. Each rank runs this file's checks."""

import json
import os
import subprocess
import sys
from itertools import pairwise

import pytest
import torch
import torch.distributed as dist

import flasht
from accuracy import assert_accurate, assert_gradients_accurate, normal, unfused
from flasht.distributed import attention, positions, shard, unshard
from support import ROOT

LENGTH = 301
CUTS = (0, 7, 7, 20, 31, 210, 240, 290)


def torchrun(ranks, *arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    result = subprocess.run([*command, *arguments], env=environment, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_check(ranks):
    assert torchrun(ranks, __file__).count("all is well") == ranks


def test_the_example_s_loss_follows_one_process_s():
    alone, shared = (
        json.loads(torchrun(ranks, ROOT / "examples/train_long.py", "--steps=4", "--length=150")) for ranks in (1, 2)
    )
    assert alone[-1] < alone[0] - 0.1
    assert shared == pytest.approx(alone, rel=0.005)


class Summed(torch.autograd.Function):
    """Adds up the ranks' gradients of a tensor that each has whole."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        total = gradient.float().contiguous()
        dist.all_reduce(total)
        return total.to(gradient.dtype)


def shared(q, k, v, how, dim=1, table=None, sinks=None, **options):
    options |= mods(None if table is None else Summed.apply(table)) | dict(
        sinks=None if sinks is None else Summed.apply(sinks)
    )
    out, lse = attention(*(shard(Summed.apply(x), dim) for x in (q, k, v)), return_lse=True, **how, **options)
    return unshard(out, dim), unshard(lse, -1)


def mods(table):
    if table is None:
        return {}
    return dict(
        score_mod=lambda s, b, h, i, j: s + table[h, (i - j).clamp(0, 8)],
        mask_mod=lambda b, h, i, j: (i + j + h + b) % 9 > 0,
    )


def whole(q, k, v, how, table=None, **options):
    return unfused(q, k, v, **mods(table), **options)


def inputs(heads, kv_heads, length=LENGTH, dim=64):
    return dict(q=normal(2, length, heads, dim), k=normal(2, length, kv_heads, dim), v=normal(2, length, kv_heads, dim))


def check(leaves, how, **options):
    exact = {name: x for name, x in leaves.items() if name != "table"}
    assert_accurate(*shared(**leaves, how=how, **options), **exact, **mods(leaves.get("table")), **options)
    assert_gradients_accurate(shared, leaves, reference=whole, how=how, **options)


def check_each_method(size):
    ways = [dict(method=name) for name in (None, "ring", "all_gather", "all_to_all")]
    if size == 4:
        ways += [dict(head_ranks=2), dict(head_ranks=2, method="all_gather")]
    for how in ways:
        check(inputs(2 * size, 2 if size % 2 == 0 else size, 150), how, causal=True)
    check(inputs(2, 1, 3, 60), dict(method="ring"), causal=True)  # some ranks have no token


def check_features(size):
    leaves = inputs(size, 1) | dict(sinks=normal(size, dtype=torch.float32), table=normal(size, 9, dtype=torch.float32))
    for how in dict(method="ring"), dict(method="all_to_all"):
        check(leaves, how, window=(90, 20), chunk=130, softcap=8.0, alibi_slopes=normal(2, size).abs().float() / 30)


def check_one_hot_rows():
    leaves = inputs(2, 1, 150)
    assert_gradients_accurate(
        shared, leaves | dict(q=leaves["q"] * 30), reference=whole, how=dict(method="ring"), causal=True
    )


def check_documents_with_dropout(size):
    leaves = [x[0].requires_grad_() for x in inputs(size, 1).values()]
    options, d_out = dict(causal=True, dropout=0.4, cu_seqlens=torch.tensor(CUTS)), normal(LENGTH, size, 64)

    def results(attend, seed):
        torch.manual_seed(seed)
        out = attend()[0]
        return out, *torch.autograd.grad(out, leaves, d_out)

    expected = results(lambda: flasht.attention(*leaves, **options, return_lse=True), 0)
    for method in "ring", "all_gather", "all_to_all":
        found = results(lambda method=method: shared(*leaves, dict(method=method), 0, **options), dist.get_rank())
        for ours, theirs in zip(found, expected, strict=True):
            assert not ours[CUTS[-1] :].any()
            for first, end in pairwise(CUTS):
                assert (ours - theirs)[first:end].norm() <= 0.01 * theirs[first:end].norm(), method
    torch.manual_seed(0)


def check_disagreement(rank):
    q = shard(normal(1, 48, 2, 64))
    for arguments, options, message in (
        ((q, q, q), dict(causal=rank == 1), "disagree: causal is 0 on rank 0, and 1 on rank 1"),
        ((q[..., : 64 - 32 * (rank == 1)],) * 3, {}, "disagree: q is"),
        ((q[:, rank:],) * 3, {}, "`shard` cuts"),
        ((q.detach().requires_grad_(rank == 1), q, q), {}, "whether q needs a gradient"),
        ((q, q, q), dict(dropout=2.0 * (rank == 1)), "dropout is 2"),
        ((q, q, q), dict(head_ranks=5), "head_ranks is 5"),
        ((q[0],) * 3, dict(cu_seqlens=[0, 49]), "ends at 49"),
    ):
        with pytest.raises(flasht.FlashTError, match=message):
            attention(*arguments, **options)


def check_a_subgroup(rank):
    group, (q, k, v) = dist.new_group([1, 2]), inputs(2, 2, 150).values()
    if rank in (1, 2):
        out = attention(*(shard(x, group=group) for x in (q, k, v)), True, group=group)
        assert_accurate(unshard(out, group=group), None, q, k, v, causal=True)


def check_dtensors():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh = init_device_mesh("cpu", (2, 2))

    def attend(q, k, v, table, sinks, placements):
        def spread(x, wanted):
            return dist.tensor.DTensor.from_local(x, mesh, [Replicate()] * 2).redistribute(mesh, wanted)

        rows = [spread(x, placements if x.shape[2] > 1 else [Replicate()] * 2) for x in (q, k, v)]
        results = flasht.attention(*rows, sinks=sinks, **mods(table), return_lse=True)
        assert results[0].placements == tuple(placements)
        return [x.full_tensor() for x in results]

    for placements, kv_heads in ([Shard(0), Shard(2)], 2), ([Shard(2), Replicate()], 1):
        leaves = inputs(4, kv_heads, 70) | dict(
            sinks=normal(4, dtype=torch.float32), table=normal(4, 9, dtype=torch.float32)
        )
        assert_gradients_accurate(
            attend, leaves, reference=lambda placements, **all: whole(**all, how=None), placements=placements
        )
    with pytest.raises(flasht.UnsupportedError, match=r"flasht\.distributed"):
        flasht.attention(*[distribute_tensor(leaves["q"], mesh, [Shard(1), Replicate()])] * 3)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    rank, size = dist.get_rank(), dist.get_world_size()
    assert torch.equal(unshard(positions(LENGTH), 0), torch.arange(LENGTH))
    check_each_method(size)
    check_disagreement(rank)
    if size < 4:
        check_features(size)
        check_documents_with_dropout(size)
        check_one_hot_rows()
    else:
        check_a_subgroup(rank)
        check_dtensors()
    print("all is well")
    dist.destroy_process_group()
