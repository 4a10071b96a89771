"""Gradients, and the custom ops under PyTorch's own machinery."""

import runpy
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flasht
from accuracy import DEVICE, assert_gradients_accurate, coins, integers, normal
from flasht import _merge, _ops
from flasht._options import Options
from support import ROOT

attend = partial(flasht.attention, return_lse=True)


def inputs(q_length=70, kv_length=90, dim=64):
    return dict(q=normal(2, q_length, 4, dim), k=normal(2, kv_length, 2, dim), v=normal(2, kv_length, 2, dim))


def gradients_of(function, leaves):
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    return torch.autograd.grad(function(*leaves).float().square().sum(), leaves)


def assert_all_equal(found, expected):
    assert all(torch.equal(a, b) for a, b in zip(found, expected, strict=True))


def test_gradients_of_both_results():
    assert_gradients_accurate(attend, inputs(90, 70), causal=True)


def test_gradients_of_a_padded_head_dimension():
    assert_gradients_accurate(attend, inputs(dim=59), causal=True)


@pytest.mark.parametrize(("shape", "deterministic"), [((4, 70, 90), False), ((2, 1, 1, 90), False), ((70, 90), True)])
def test_gradients_of_a_broadcast_bias_and_sinks(shape, deterministic):
    leaves = inputs() | dict(bias=normal(*shape), sinks=normal(4))
    assert_gradients_accurate(partial(attend, deterministic=deterministic), leaves, mask=coins(70, 90))


def test_gradients_through_a_merge():
    def in_two_parts(q, k, v, causal):
        parts = attend(q, k[:, :20], v[:, :20]), attend(q, k[:, 20:], v[:, 20:], causal)
        return flasht.merge(*zip(*parts, strict=True))

    assert_gradients_accurate(in_two_parts, inputs(), causal=True)


def test_a_ragged_batch_has_the_gradients_of_separate_calls():
    def ragged(q, k, v, causal):
        out, lse = attend(
            *(x.flatten(0, 1) for x in (q, k, v)), causal, cu_seqlens=(integers(0, 70, 140), integers(0, 90, 180))
        )
        return out.view(2, 70, 4, 64), lse.view(4, 2, 70).transpose(0, 1)

    assert_gradients_accurate(ragged, inputs(), causal=True)


def test_a_gradient_that_is_one_broadcast_number():
    q, k, v = (x.requires_grad_() for x in inputs().values())
    flasht.attention(q, k, v, causal=True).sum().backward()
    torch.testing.assert_close(v.grad.float().sum(1), torch.full((2, 2, 64), 140.0, device=DEVICE), rtol=0.01, atol=0)


def test_the_output_may_be_its_own_gradient():
    leaves = [x.requires_grad_() for x in inputs().values()]
    out = flasht.attention(*leaves, causal=True, deterministic=True)
    assert_all_equal(*(torch.autograd.grad(out, leaves, d_out, retain_graph=True) for d_out in (out, out.clone())))


def test_checkpointing_repeats_the_dropout():
    run, leaves = partial(flasht.attention, dropout=0.3, deterministic=True), inputs().values()
    torch.manual_seed(1)
    expected = gradients_of(run, leaves)
    torch.manual_seed(1)
    assert_all_equal(gradients_of(partial(checkpoint, run, use_reentrant=False), leaves), expected)


def test_autocast():
    leaves = [x.float() for x in inputs().values()]
    with torch.autocast(DEVICE, torch.bfloat16):
        out = flasht.attention(*leaves, causal=True)
        assert gradients_of(partial(flasht.attention, causal=True), leaves)[0].dtype == torch.float32
    assert torch.equal(out, flasht.attention(*(x.bfloat16() for x in leaves), causal=True))


def test_autocast_appends_to_the_cache_itself():
    (q, k, v), (k_cache, v_cache) = normal(3, 1, 1, 2, 64, dtype=torch.float32), normal(2, 1, 8, 2, 64)
    with torch.autocast(DEVICE, torch.float16):
        flasht.cached_attention(q, k_cache, v_cache, integers(3), k=k, v=v)
        for caches in ((k_cache, v_cache.float()), (k_cache, v_cache.half()), (k_cache.float(), v_cache)):
            with pytest.raises(flasht.InvalidError, match=r"k_cache is torch.*and v_cache is torch"):
                flasht.cached_attention(q, *caches, integers(3), k=k, v=v)
    assert torch.equal(v_cache[:, 3:4], v.bfloat16())


def test_what_has_no_gradient_says_so_in_the_forward_pass():
    x = normal(1, 4, 1, 512).requires_grad_()
    for attend in flasht.attention, torch.compile(flasht.attention, backend="aot_eager", fullgraph=True):
        for _ in "ab":
            with pytest.raises(flasht.UnsupportedError, match=r"needs gradients.*registers"):
                attend(x, x, x, backward_schedule="family=ampere slices=1")
    with torch.no_grad():
        assert flasht.attention(x, x, x, backward_schedule="family=ampere slices=1").isfinite().all()
    with pytest.raises(flasht.UnsupportedError, match="no gradient"):
        flasht.cached_attention(x, x, x, integers(4))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_row_with_one_key_has_no_gradient_under_dropout(compiled):
    q, k, v = normal(1, 64, 1, 64).requires_grad_(), normal(1, 1, 1, 64).requires_grad_(), normal(1, 1, 1, 64)
    attend = torch.compile(flasht.attention, backend="aot_eager", fullgraph=True) if compiled else flasht.attention
    d_q, d_k = torch.autograd.grad(attend(q, k, v, dropout=0.1), (q, k), normal(1, 64, 1, 64))
    assert d_q.abs().max() < 1e-5
    assert d_k.abs().max() < 1e-5


def test_a_margin_of_sms_changes_no_result():
    q, k, v = (x.requires_grad_() for x in inputs(300, 300).values())
    outs = [flasht.attention(q, k, v, sm_margin=margin) for margin in (0, 1, 1000)]
    d_vs = [torch.autograd.grad(out, v, q.detach())[0] for out in outs]
    for out, d_v in zip(outs, d_vs, strict=True):
        assert torch.equal(out, outs[0])
        torch.testing.assert_close(d_v, d_vs[0])
    with pytest.raises(flasht.InvalidError, match="sm_margin is -1"):
        flasht.attention(q, k, v, sm_margin=-1)


def test_the_ops_pass_opcheck():
    tensors = inputs(20, 30) | dict(bias=normal(1, 4, 20, 30), sinks=normal(4).float(), mask=coins(1, 1, 20, 30))
    options = Options(deterministic=True)
    out, lse, residual = _ops.training_op(*_ops.flatten(_ops.FORWARD, tensors, options))
    saved = tensors | dict(out=out, lse=lse, d_out=normal(*out.shape))
    for more in {}, dict(out_residual=residual):
        torch.library.opcheck(_ops.backward_op, _ops.flatten_backward(saved | more, options, True))
    cache = inputs(1, 30) | dict(cache_seqlens=integers(5, 20))
    torch.library.opcheck(_ops.cached_op, _ops.flatten(_ops.CACHED, cache, options))
    cache |= dict(new_k=normal(2, 1, 2, 64), new_v=normal(2, 1, 2, 64))
    torch.library.opcheck(_ops.appending_op, _ops.flatten(_ops.CACHED, cache, options))
    tracked = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in tensors.items()}
    for op in _ops.attention_op, _ops.training_op:
        torch.library.opcheck(op, _ops.flatten(_ops.FORWARD, tracked, options))
    torch.library.opcheck(
        _merge.merge_op, ([out.clone().requires_grad_(), -out], [lse.clone().requires_grad_(), lse + 1])
    )


def test_an_op_converts_nothing_and_misreads_nothing():
    tensors = inputs(1, 30) | dict(cache_seqlens=integers(5, 20).long())
    with pytest.raises(flasht.InvalidError, match="convert it to int32"):
        _ops.cached_op(*_ops.flatten(_ops.CACHED, tensors, Options()))


def test_the_example_trains_as_pytorch_does():
    train = runpy.run_path(ROOT / "examples/train_gpt.py")["train"]
    size = dict(steps=25, length=80, batch=1, layers=1, width=64) if DEVICE == "cpu" else dict(steps=300)
    ours, theirs = (train(name, DEVICE, **size) for name in ("flasht", "pytorch"))
    assert ours[-1] < 0.75 * ours[0]
    assert abs(sum(ours[-10:]) - sum(theirs[-10:])) < 0.03 * sum(theirs[-10:])
