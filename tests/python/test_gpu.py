"""What only hardware can show: streams, graphs, large sizes, and the error beside FlashAttention-2's."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flasht
from accuracy import assert_accurate, integers, normal, unfused
from support import ROOT


def test_a_graph_replays_with_new_inputs_and_may_compile_while_capturing():
    q, k, v = normal(3, 4, 1000, 16, 88)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first = flasht.attention(q, k, v, causal=True)
        second = flasht.attention(first, k, v, causal=True)
    for _ in range(3):
        q.normal_()
        graph.replay()
        assert_accurate(first, None, q, k, v, causal=True)
        assert torch.equal(second, flasht.attention(first, k, v, causal=True))


def test_a_graph_reports_the_mistakes_of_each_replay():
    (q, new), cache = normal(2, 2, 1, 2, 64), normal(4, 16, 2, 64)
    lengths, table, graph = integers(5, 20), integers([0, 1], [2, 3]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flasht.cached_attention(q, cache, cache.clone(), lengths, k=new, v=new, page_table=table)
    for page in (3, 4, 3):
        table[1, 1] = page
        graph.replay()
        assert out.isnan().flatten(1).any(1).tolist() == [False, page == 4]
        with pytest.raises(flasht.InvalidError, match="sequence 1") if page == 4 else contextlib.nullcontext():
            flasht.check()


def test_repeated_calls_give_their_workspace_back():
    q, k, v = normal(3, 24, 128, 8, 128)
    expected = flasht.attention(q, k, v, causal=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        flasht.attention(q, k, v, causal=True)
    assert torch.cuda.max_memory_allocated() > before + expected.nbytes
    assert torch.cuda.memory_allocated() == before
    assert torch.equal(flasht.attention(q, k, v, causal=True), expected)


def test_a_graph_reads_ragged_lengths_at_each_replay():
    q, k, v = normal(3, 3000, 4, 128)
    offsets, graph = torch.zeros(3, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flasht.attention(q, k, v, causal=True, cu_seqlens=offsets)
    for middle, end in ((1000, 3000), (2500, 2600), (1, 2)):
        offsets.copy_(torch.tensor([0, middle, end]))
        graph.replay()
        for rows in (slice(0, middle), slice(middle, end)):
            assert_accurate(out[None, rows], None, q[None, rows], k[None, rows], v[None, rows], causal=True)
        assert (out[end:] == 0).all()


def test_one_graph_plans_each_uneven_step():
    q, (k, v) = normal(3, 1, 8, 128), normal(2, 3, 9000, 2, 128)
    lengths, plan, graph = integers(1, 1, 1), flasht.Plan(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [flasht.cached_attention(rows, k, v, lengths, plan=plan) for rows in (q, -q)]
    for step in ((9000, 5, 700), (1, 4000, 4001)):
        lengths.copy_(torch.tensor(step))
        graph.replay()
        for i, length in enumerate(step):
            assert_accurate(outs[1][None, i], None, -q[None, i], k[None, i, :length], v[None, i, :length])


def test_one_graph_serves_every_step_of_decoding():
    (q, k, v), (k_cache, v_cache) = normal(3, 1, 1, 8, 128), normal(2, 1, 5000, 8, 128)
    lengths, graph = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = flasht.cached_attention(q, k_cache, v_cache, lengths, k=k, v=v)
    for length in (0, 130, 4999):
        lengths.fill_(length)
        graph.replay()
        assert torch.equal(k_cache[:, length], k[:, 0])
        assert_accurate(out, None, q, k_cache[:, : length + 1], v_cache[:, : length + 1])


def test_a_captured_training_step_drops_other_weights_at_each_replay():
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        q, k, v = (normal(1, 300, 2, 64).requires_grad_() for _ in "qkv")
        torch.autograd.grad(flasht.attention(q, k, v, dropout=0.5).sum(), v)
    with torch.cuda.graph(graph, stream=stream):
        (d_v,) = torch.autograd.grad(flasht.attention(q, k, v, dropout=0.5).sum(), v)
    graph.replay()
    first = d_v.clone()
    graph.replay()
    assert not torch.equal(d_v, first)
    assert abs(d_v.float().mean().item() - 1) < 0.02


def test_pytorch_s_own_function_can_run_ours():
    q, k, v = normal(3, 2, 300, 4, 64)
    torch.nn.attention.activate_flash_attention_impl(flasht.register_with_pytorch())
    try:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in (q, k, v)), is_causal=True
            )
    finally:
        torch.nn.attention.restore_flash_attention_impl()
    assert torch.equal(out.transpose(1, 2), flasht.attention(q, k, v, causal=True))


def test_a_graph_may_own_its_memory():
    script = """
import flasht, torch
x = torch.ones(100, 300, 2, 64, device="cuda").bfloat16()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    outs = [flasht.attention(x + 1, x, x + 2, causal=True) for _ in ("first", "repeated")]
graph.replay()
assert all((out == 3).all() for out in outs)
"""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_a_call_keeps_stream_order_and_does_not_wait():
    q, k, v = normal(3, 2, 1000, 16, 64)
    flasht.attention(q, k, v, causal=True)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):  # the first round warms the allocator
            torch.cuda._sleep(200_000_000)
            out = flasht.attention(q.normal_(), k, v, causal=True)
            still_running = not torch.cuda.current_stream().query()
            assert_accurate(out, None, q, k, v, causal=True)
    assert still_running


@pytest.mark.parametrize("schedule", [None, "family=ampere"])
def test_offsets_past_32_bits(schedule):
    storage = torch.empty(2**32 + 2**16, device="cuda", dtype=torch.bfloat16)
    x = storage.as_strided((2, 100, 2, 64), (2**32, 128, 64, 1)).normal_()
    assert_accurate(flasht.attention(x, x, x, schedule=schedule), None, x, x, x)
    q = normal(1, 128, 2, 128).expand(2**17 + 2, -1, -1, -1)
    out, lse = flasht.attention(q, q[:, :16], q[:, :16], return_lse=True, schedule=schedule)
    assert_accurate(out[-1:], lse[-1:], q[:1], q[:1, :16], q[:1, :16])


def test_extra_memory_is_constant():
    q, k, v = normal(3, 1, 32768, 2, 64)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = flasht.attention(q, k, v, causal=True)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + 512


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("head_dim", [64, 72, 128, 256])
@pytest.mark.parametrize("gain", [1, 6])
@pytest.mark.parametrize("schedule", [None, "family=ampere"])
def test_rms_error_is_near_flash_attention_2(dtype, head_dim, gain, schedule):
    torch.manual_seed(0)
    q, k, v = normal(3, 1, 4500, 4, head_dim, dtype=dtype)
    q *= gain
    exact = unfused(q.double(), k.double(), v.double(), causal=True)[0]
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        peer = torch.nn.functional.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=True)
    out = flasht.attention(q, k, v, causal=True, schedule=schedule)
    assert (out - exact).norm() <= 1.15 * (peer.transpose(1, 2) - exact).norm()


@pytest.mark.parametrize("mask", ["--causal", "--no-causal"])
def test_packs_of_every_format_version_run(program, mask):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the stored packs are for sm_90")
    old = program.using(FLASHT_PACKS=ROOT / "tests/packs/version-1.pack", FLASHT_JIT=0)
    assert "correct" in old("run", "--head-dim", "64", "--seqlen", "1000", mask)
