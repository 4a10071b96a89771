"""Every entry point, compiled or exported: one whole graph serves every length, passed as a shape or as a number."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import flasht
from accuracy import DEVICE, coins, integers, normal
from flasht import flash_attn, flash_attn_3
from flasht.flash_attn.layers.rotary import apply_rotary_emb
from support import ROOT

BACKEND = "aot_eager" if DEVICE == "cpu" else "inductor"
REPEATABLE = dict(deterministic=True)
CALLS = {}


def call(make):
    """`make` takes a length, and returns a function with its positional and keyword arguments."""
    CALLS[make.__name__] = make
    return make


def leaf(*shape, dim=64):
    return normal(*shape, dim).requires_grad_()


def dense(n, dim=64):
    return [leaf(3, n, 4, dim=dim), leaf(3, n + 9, 2, dim=dim), leaf(3, n + 9, 2, dim=dim)]


def ragged(n):
    return [leaf(n, 4), leaf(n + 9, 2), leaf(n + 9, 2)]


def lengths(n):
    return [integers(0, 20, n), integers(0, 25, n + 9), n - 20, n - 16]


def decoding(n):
    return [normal(3, 1, 4, 64), *normal(2, 3, n, 2, 64).unbind()]


@call
def window_and_bias(n):
    options = dict(causal=True, window=(n - 30, 0), bias=leaf(n, dim=n + 9), sinks=leaf(dim=4), return_lse=True)
    return flasht.attention, dense(n), options | REPEATABLE


@call
def masks(n):
    blocks = dict(block_mask=coins((n + 15) // 16, (n + 24) // 16), block_mask_size=(16, 16))
    return flasht.attention, dense(n), dict(mask=coins(3, 1, n, 1), chunk=n - 30) | blocks | REPEATABLE


@call
def padded_head_dimension(n):
    return flasht.attention, dense(n, 59), dict(causal="top_left") | REPEATABLE


@call
def longest_length(n):
    q_offsets, k_offsets, *longest = lengths(n)
    options = dict(cu_seqlens=(q_offsets, k_offsets), max_seqlen=tuple(longest), seqused=integers(7, 30))
    return flasht.attention, ragged(n), options | REPEATABLE


@call
def ragged_mask_by_row(n):
    return flasht.attention, ragged(n), dict(cu_seqlens=tuple(lengths(n)[:2]), mask=coins(n, 1)) | REPEATABLE


@call
def schedule(n):
    return flasht.attention, [x.detach() for x in dense(n)], dict(schedule={"max": "lazy"})


@call
def quantized(n):
    return flasht.attention, [x.detach() for x in dense(n)], dict(quantize=True)


@call
def appending(n):
    options = dict(k=normal(3, 1, 2, 64), v=normal(3, 1, 2, 64), rotary=(normal(n, 32), normal(n, 32)))
    return flasht.cached_attention, [*decoding(n), integers(5, 20, 0)], options


@call
def ragged_queries_on_pages(n):
    pages = [normal(n // 10, 16, 2, 64) for _ in "kv"]
    options = dict(page_table=integers([3, 1], [0, 2]), cu_seqlens=integers(0, 20, n), max_seqlen=n - 20)
    return flasht.cached_attention, [normal(n, 4, 64), *pages, integers(30, 17)], options


@call
def merging(n):
    return flasht.merge, [[leaf(3, n, 4) for _ in "ab"], [normal(3, 4, n).float() for _ in "ab"]], {}


@call
def pytorch_s_function(n):
    arguments = [normal(3, 4, n, 64), normal(3, 2, n + 9, 64), normal(3, 2, n + 9, 64), coins(n, n + 9)]
    return flasht.scaled_dot_product_attention, arguments, dict(scale=0.2, enable_gqa=True)


@call
def pytorch_s_function_with_five_axes(n):
    arguments = [*normal(3, 2, 3, 4, n, 64).unbind(), normal(2, 1, 1, 1, n, dtype=torch.float16)]
    return flasht.scaled_dot_product_attention, arguments, {}


@call
def version_2(n):
    tail = [0.0, 0.2, True, (n - 30, 0), 5.0, normal(4).float(), True, True]
    return flash_attn.flash_attn_func, dense(n) + tail, {}


@call
def version_2_packed(n):
    return flash_attn.flash_attn_qkvpacked_func, [leaf(2, n, 3, 4)], REPEATABLE


@call
def version_2_ragged(n):
    return flash_attn.flash_attn_varlen_func, ragged(n) + lengths(n), REPEATABLE


@call
def version_2_ragged_and_packed(n):
    return flash_attn.flash_attn_varlen_qkvpacked_func, [leaf(n, 3, 4), integers(0, 20, n), n - 20], REPEATABLE


@call
def version_2_longest_in_a_tensor(n):
    *offsets, longest_q, longest_k = lengths(n)
    arguments = [leaf(n, 4), leaf(n + 9, 2, 2), *offsets, torch.tensor(longest_q), torch.tensor(longest_k)]
    return flash_attn.flash_attn_varlen_kvpacked_func, arguments, REPEATABLE


@call
def version_2_cache(n):
    options = dict(k=normal(3, 1, 2, 64), v=normal(3, 1, 2, 64), cache_seqlens=n - 30, num_splits=n // 20)
    return flash_attn.flash_attn_with_kvcache, decoding(n), options


@call
def version_2_rows_of_a_table(n):
    pages = [normal(n // 10, 16, 2, 64) for _ in "kv"]
    options = dict(block_table=integers([3, 1], [0, 2]).long(), cache_batch_idx=integers(1, 0).long())
    return flash_attn.flash_attn_with_kvcache, [normal(2, 1, 4, 64), *pages], options


@call
def ragged_rotary(n):
    # With no sines and small whole cosines, fused arithmetic rounds nothing.
    cos = torch.arange(n, device=DEVICE).bfloat16()[:, None].repeat(1, 32)
    arguments = [normal(n, 4, 64), cos, torch.zeros_like(cos)]
    return apply_rotary_emb, arguments, dict(cu_seqlens=integers(0, 9, 20, n))


@call
def version_3(n):
    return flash_attn_3.flash_attn_func, dense(n), dict(attention_chunk=n - 30, return_attn_probs=True) | REPEATABLE


@call
def version_3_ragged(n):
    return flash_attn_3.flash_attn_varlen_func, ragged(n) + lengths(n), REPEATABLE


@call
def version_3_descales(n):
    descales = {f"{name}_descale": normal(2, 2).float().exp2() for name in "qkv"}
    return flash_attn_3.flash_attn_varlen_func, [x.detach() for x in ragged(n)] + lengths(n), descales


@call
def version_3_padded(n):
    arguments = [*dense(n), None, None, None, None, integers(33, n, 0), integers(n, 5, 7)]
    return flash_attn_3.flash_attn_varlen_func, arguments, dict(return_attn_probs=True) | REPEATABLE


@call
def version_3_cache(n):
    options = dict(cache_seqlens=n - 5, cu_seqlens_q=integers(0, 9, 20, n), max_seqlen_q=n - 20)
    return flash_attn_3.flash_attn_with_kvcache, [normal(n, 4, 64), *decoding(n)[1:]], options


def results_of(function, arguments, options):
    """What a call on copies returns, what it leaves in its arguments, and their gradients."""
    arguments, options = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), (arguments, options)
    )
    given, results = (
        [x for x in tree_leaves(tree) if torch.is_tensor(x)]
        for tree in ((arguments, options), function(*arguments, **options))
    )
    leaves = [x for x in given if x.requires_grad]
    return *results, *given, *(torch.autograd.grad(results[0], leaves, results[0].detach()) if leaves else ())


@pytest.mark.parametrize("make", CALLS.values(), ids=CALLS)
def test_one_graph_serves_every_length(make):
    torch.compiler.reset()
    compiled = torch.compile(make(70)[0], fullgraph=True, dynamic=True, backend=BACKEND)
    for length in (70, 101):
        function, *given = make(length)
        with torch._dynamo.config.patch(error_on_recompile=length != 70):
            found = results_of(compiled, *given)
        torch.testing.assert_close(found, results_of(function, *given), rtol=0, atol=0)


def test_a_compiled_step_appends_to_the_cache():
    def step(q, k_cache, v_cache, lengths, k, v):
        return flasht.cached_attention(q, k_cache, v_cache, lengths, k=k, v=v)

    arguments = [*decoding(30), integers(5, 20, 0), normal(3, 1, 2, 64), normal(3, 1, 2, 64)]
    copies = [x.clone() for x in arguments]
    assert torch.equal(torch.compile(step, fullgraph=True, backend="aot_eager")(*arguments), step(*copies))
    torch.testing.assert_close(arguments, copies, rtol=0, atol=0)
    assert torch.equal(arguments[1][1, 20], arguments[4][1, 0])


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{}, dict(activation_memory_budget=0.5), dict(activation_memory_budget=0.0), dict(aggressive_recomputation=True)],
    ids=str,
)
def test_compiled_gradients_drop_what_the_forward_pass_dropped(settings, checkpointed):
    def layers(q, k, v):
        return torch.cat([flasht.attention(q, k, v, dropout=0.5) for _ in range(2)])

    # With the identity as V and as dO, the output is the weights and dV is their transpose.
    (q, k), v = normal(2, 1, 64, 1, 64), torch.eye(64, device=DEVICE).bfloat16()[None, :, None].requires_grad_()
    torch.compiler.reset()
    function = (lambda *inputs: checkpoint(layers, *inputs, use_reentrant=False)) if checkpointed else layers
    with torch._functorch.config.patch(settings):
        backend = "aot_eager_decomp_partition" if DEVICE == "cpu" else BACKEND  # which obeys the settings
        compiled = torch.compile(function, fullgraph=True, backend=backend)
        earlier, out = compiled(q, k, v), compiled(q, k, v)
        (d_v,) = torch.autograd.grad(out, v, v.detach().expand_as(out))
    torch.testing.assert_close(d_v[0, :, 0].T, out[:, :, 0].sum(0), atol=0.01, rtol=0.02)
    assert not torch.equal(out[0], out[1])
    assert not torch.equal(out, earlier)


def test_a_compiled_call_takes_pytorch_s_causal_mask():
    arguments = normal(1, 2, 4, 64), *normal(2, 1, 2, 16, 64), causal_lower_right(4, 16)
    torch.compiler.reset()
    compiled = torch.compile(flasht.scaled_dot_product_attention, backend=BACKEND)
    assert torch.equal(compiled(*arguments), flasht.scaled_dot_product_attention(*arguments))


def test_an_exported_graph_serves_every_length():
    class Layer(torch.nn.Module):
        def forward(self, x, offsets):
            total = x.shape[0]
            options = dict(window_size=(total // 2, 0), attention_chunk=total - 5)
            return flash_attn_3.flash_attn_varlen_func(x, x, x, offsets, offsets, total, total, **options)

    dynamic = ({0: torch.export.Dim("total", min=8)}, None)
    exported = torch.export.export(Layer(), (normal(70, 2, 64), integers(0, 3, 70)), dynamic_shapes=dynamic)
    longer = normal(101, 2, 64), integers(0, 3, 101)
    assert torch.equal(exported.module()(*longer), Layer()(*longer))


@pytest.mark.skipif(torch.__version__ < "2.11" or DEVICE != "cpu", reason="PyTorch 2.11 saved it, with CPU tensors")
def test_a_program_exported_with_the_first_release_still_runs():
    (q, k, v), lengths = normal(3, 1, 4, 1, 16), integers(3)
    parts = [
        flasht.attention(q, k, v, causal=True, softcap=30.0, return_lse=True),
        flasht.cached_attention(q, k, v, lengths, return_lse=True),
    ]
    saved = torch.export.load(ROOT / "tests/packs/version-1.pt2").module()
    assert torch.equal(saved(q, k, v, lengths), flasht.merge(*map(list, zip(*parts, strict=True)))[0])
