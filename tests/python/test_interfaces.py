"""The interfaces of flash-attn and PyTorch, and DLPack."""

import inspect
import re
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import flasht
from accuracy import DEVICE, assert_accurate, assert_gradients_accurate, coins, integers, normal
from flasht import _activation, _keywords, _library, flash_attn, flash_attn_3
from flasht.flash_attn import bert_padding
from flasht.flash_attn.layers.rotary import apply_rotary_emb
from support import ROOT

TAIL = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
TAIL_3 = (
    "softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1), "
    "attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, sm_margin=0, "
    "return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    flash_attn.flash_attn_func: f"q, k, v, {TAIL}",
    flash_attn.flash_attn_kvpacked_func: f"q, kv, {TAIL}",
    flash_attn.flash_attn_qkvpacked_func: f"qkv, {TAIL}",
    flash_attn.flash_attn_varlen_func: f"q, k, v, {LENGTHS}, {TAIL}, block_table=None",
    flash_attn.flash_attn_varlen_kvpacked_func: f"q, kv, {LENGTHS}, {TAIL}",
    flash_attn.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {TAIL}",
    flash_attn.flash_attn_with_kvcache: (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
    flash_attn_3.flash_attn_func: f"q, k, v, {TAIL_3}",
    flash_attn_3.flash_attn_varlen_func: f"q, k, v, {LENGTHS}, seqused_q=None, seqused_k=None, {TAIL_3}",
}


def run_python(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda function: function.__name__)
def test_signatures(function):
    parameters = inspect.signature(function).parameters.values()
    assert (
        ", ".join(str(p.replace(annotation=p.empty)) for p in parameters if p.kind != p.KEYWORD_ONLY)
        == SIGNATURES[function]
    )


def test_every_form_gives_the_same():
    qkv, slopes, offsets = normal(2, 70, 3, 2, 64), normal(2).abs().float() / 8, integers(0, 70, 140)
    (q, k, v), flat, tail = qkv.unbind(2), qkv.flatten(0, 1), (0.0, 0.2, True, (30, 0), 5.0, slopes)
    options = dict(scale=0.2, causal=True, window=(30, 0), softcap=5.0, alibi_slopes=slopes)
    lengths = (offsets, offsets, 70, torch.tensor(70))
    for out in (
        flash_attn.flash_attn_func(q, k, v, *tail),
        flash_attn.flash_attn_kvpacked_func(q, qkv[:, :, 1:], *tail),
        flash_attn.flash_attn_qkvpacked_func(qkv, *tail),
        flash_attn.flash_attn_varlen_func(*flat.unbind(1), *lengths, *tail),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], *lengths, *tail),
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, offsets, 70, *tail),
        flash_attn.flash_attn_varlen_func(flat[:, 0], k, v, *lengths, *tail, block_table=integers([0], [1])),
    ):
        assert_accurate(out.view(q.shape), None, q, k, v, **options)


def test_a_block_table_takes_leaves_but_gives_no_gradient():
    q, (k, v), offsets = normal(70, 2, 64).requires_grad_(), normal(2, 1, 70, 2, 64), integers(0, 70)
    out = flash_attn.flash_attn_varlen_func(q, k, v, offsets, offsets, 70, 70, block_table=integers([0]))
    assert_accurate(out.detach()[None], None, q.detach()[None], k, v)
    with pytest.raises(flasht.UnsupportedError, match="gradient"):
        out.sum().backward()


def test_e4m3_leaves_are_refused_only_in_the_backward_pass():
    q = normal(1, 70, 2, 64).to(torch.float8_e4m3fn).requires_grad_()
    out = flash_attn_3.flash_attn_func(q, q, q)
    assert torch.equal(out, flasht.attention(*[q.detach()] * 3))
    with pytest.raises(flasht.UnsupportedError, match="gradient"):
        out.sum().backward()


def test_every_form_of_the_third_version_gives_the_same():
    qkv, offsets = normal(2, 70, 3, 2, 64), integers(0, 70, 140)
    (q, k, v), options = qkv.unbind(2), dict(causal=True, attention_chunk=32)
    for out in (
        flash_attn_3.flash_attn_func(q, k, v, **options),
        flash_attn_3.flash_attn_qkvpacked_func(qkv, **options),
        flash_attn_3.flash_attn_qkvpacked_func(qkv.flatten(2, 3), num_heads_q=2, **options),
        flash_attn_3.flash_attn_varlen_func(*qkv.flatten(0, 1).unbind(1), offsets, offsets, 70, 70, **options),
        flash_attn_3.flash_attn_with_kvcache(q.flatten(0, 1), k, v, cu_seqlens_q=offsets, max_seqlen_q=70, **options),
    ):
        assert_accurate(out.view(q.shape), None, q, k, v, causal=True, chunk=32)


@pytest.mark.parametrize(("padded_q", "padded_k"), [(True, True), (True, False), (False, True)])
def test_the_third_version_takes_padded_batches(padded_q, padded_k):
    leaves = dict(q=normal(2, 70, 2, 64), k=normal(2, 90, 1, 64), v=normal(2, 90, 1, 64))
    used_q, used_k = integers(70, 33), integers(41, 90)
    rows, keys = (torch.arange(n, device=DEVICE) < used[:, None] for n, used in ((70, used_q), (90, used_k)))

    def attend(q, k, v, mask):
        q, q_offsets = (q, None) if padded_q else (q.flatten(0, 1), integers(0, 70, 140))
        k, v, k_offsets = (k, v, None) if padded_k else (k.flatten(0, 1), v.flatten(0, 1), integers(0, 90, 180))
        arguments = q, k, v, q_offsets, k_offsets, None, None, used_q, used_k
        out, lse = flash_attn_3.flash_attn_varlen_func(*arguments, return_attn_probs=True)
        assert torch.equal(flash_attn_3.flash_attn_varlen_func(*arguments), out)
        return (out, lse) if padded_q else (out.view(2, 70, 2, 64), lse.view(2, 2, 70).transpose(0, 1))

    mask = rows[:, None, :, None] & keys[:, None, None]
    assert_accurate(*attend(**leaves, mask=mask), **leaves, mask=mask)
    assert_gradients_accurate(attend, leaves, mask=mask)


def test_missing_offsets_are_named():
    (q, k), offsets = normal(2, 2, 70, 2, 64), integers(0, 70, 140)
    with pytest.raises(flasht.InvalidError, match=r"cu_seqlens_q is None.*\(140, 2, 64\)"):
        flash_attn_3.flash_attn_varlen_func(q.flatten(0, 1), k, k, None, None, 70, 70)
    with pytest.raises(flasht.InvalidError, match=r"cu_seqlens_k is None.*\(70, 2, 2, 64\)"):
        flash_attn_3.flash_attn_varlen_func(q.flatten(0, 1), k, k.transpose(0, 1), offsets, None, 70, 70)
    with pytest.raises(flasht.InvalidError, match="cu_seqlens_k"):
        flash_attn_3.flash_attn_varlen_func(q, k[:1], k[:1], None, None, 70, 70)


@pytest.mark.parametrize("form", ["dense", "packed", "ragged", "cache", "ragged on a cache", "e4m3 cache"])
def test_the_third_version_descales_16_bit_inputs(form):
    q, (k, v) = normal(2, 70, 4, 64), normal(2, 2, 70, 2, 64).to(torch.float8_e4m3fn).bfloat16()
    of_q, of_k, of_v = 2.0 ** torch.randint(-2, 2, (3, 2, 2), device=DEVICE)  # powers of two add no rounding
    offsets, descales = integers(0, 70, 140), dict(q_descale=of_q, k_descale=of_k, v_descale=of_v)
    flat, narrow = [x.flatten(0, 1) for x in (q, k, v)], [x.to(torch.float8_e4m3fn) for x in (k, v)]
    out = {
        "dense": partial(flash_attn_3.flash_attn_func, q, k, v),
        "packed": partial(flash_attn_3.flash_attn_qkvpacked_func, torch.cat((q, k, v), 2), num_heads_q=4),
        "ragged": partial(flash_attn_3.flash_attn_varlen_func, *flat, offsets, offsets, 70, 70),
        "cache": partial(flash_attn_3.flash_attn_with_kvcache, q, k, v),
        "ragged on a cache": partial(flash_attn_3.flash_attn_with_kvcache, flat[0], k, v, cu_seqlens_q=offsets),
        "e4m3 cache": partial(flash_attn_3.flash_attn_with_kvcache, q, *narrow),
    }[form](**descales)
    pairs = (q, of_q.repeat_interleave(2, 1)), (k, of_k), (v, of_v)
    assert_accurate(out.view(q.shape), None, *((x * descale[:, None, :, None]).bfloat16() for x, descale in pairs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: flash_attn_3.flash_attn_func(x, x, x, v_descale=normal(3, 2)), r"v_descale is \(3, 2\)"),
        (lambda x: flash_attn_3.flash_attn_func(x, x, x, q_descale=integers(1)), "must be floating point"),
        (lambda x: flash_attn_3.flash_attn_qkvpacked_func(torch.stack([x] * 3, 2), num_heads_q=1), "has 2 heads"),
        (lambda x: flash_attn_3.flash_attn_combine(x[None], x[None, ..., 0], x, torch.float16), "out_dtype is"),
        (lambda x: flash_attn.flash_attn_with_kvcache(x, x, x, cache_seqlens=9), "cache's 8 slots"),
        (lambda x: flash_attn.flash_attn_with_kvcache(x, x, x, cache_seqlens=-1), "cache_seqlens is -1"),
        (lambda x: flash_attn.flash_attn_with_kvcache(x, x, x, cache_seqlens=2**32), "cache's 8 slots"),
        (lambda x: flash_attn.flash_attn_with_kvcache(x, x, x, x, x, cache_seqlens=1), "with 8 new keys"),
        (lambda x: flash_attn.flash_attn_with_kvcache(x, x, x, x, x, normal(8, 8), cache_seqlens=0), "rotary"),
        (lambda x: apply_rotary_emb(x, *normal(2, 20, 8), seqlen_offsets=-1), "from -1 on"),
        (lambda x: apply_rotary_emb(x, *normal(2, 20, 8), seqlen_offsets=13), "20 positions"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused(call, message):
    with pytest.raises(flasht.InvalidError, match=message):
        call(normal(2, 8, 2, 64))


def test_combining_float32_parts():
    q, k, v = normal(3, 1, 70, 2, 64)
    outs, lses = zip(
        *(flasht.attention(q, k[:, s], v[:, s], return_lse=True) for s in (slice(30), slice(30, 70), slice(0))),
        strict=True,
    )
    out, lse = flash_attn_3.flash_attn_combine(torch.stack(outs).float(), torch.stack(lses).mT, out_dtype=q.dtype)
    assert_accurate(out, lse.mT, q, k, v)


def test_rows_without_keys_have_each_version_s_own_lse():
    q, (k, v) = normal(1, 5, 2, 64), normal(2, 1, 2, 2, 64)
    _, lse, matrix = flash_attn.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    assert matrix is None
    assert (lse[..., :3] == torch.inf).all()
    assert (flash_attn_3.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)[1][..., :3] == -torch.inf).all()


def test_the_cache_function_takes_one_length_and_turns_neighbours():
    (q, k, v), (k_cache, v_cache), angles = normal(3, 2, 1, 2, 64), normal(2, 2, 20, 2, 64), normal(20, 32)
    rotary = angles.cos(), angles.sin()
    out = flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, *rotary, cache_seqlens=9)
    q, k = (apply_rotary_emb(x, *rotary, interleaved=True, seqlen_offsets=9) for x in (q, k))
    torch.testing.assert_close(k_cache[:, 9:10], k)
    assert_accurate(out, None, q, k_cache[:, :10], v_cache[:, :10])


def test_changing_lengths_compile_one_kernel():
    errors = run_python(f"""
import os
os.environ["FLASHT_LOG"] = "1"
import torch
from flasht.flash_attn import flash_attn_varlen_func
for length in range(70, 90):
    x, offsets = torch.ones(length, 1, 64, device="{DEVICE}").half(), torch.tensor([0, length], device="{DEVICE}")
    flash_attn_varlen_func(x, x, x, offsets, offsets, torch.tensor(length), torch.tensor(length))
""")
    assert errors.count("flasht: arch=") == 1


def test_padding_and_rotary_helpers():
    x, used, angles = normal(2, 4, 1, 8), integers([1, 1, 0, 0], [0, 1, 1, 1]), normal(9, 2)
    tokens, indices, offsets, longest, lengths = bert_padding.unpad_input(x, used)
    assert (indices.tolist(), offsets.tolist(), longest, lengths.tolist()) == ([0, 1, 5, 6, 7], [0, 2, 5], 3, [2, 3])
    assert torch.equal(bert_padding.pad_input(tokens, indices, 2, 4), x * used[..., None, None])
    rotary = angles.cos(), angles.sin()
    ragged = apply_rotary_emb(tokens, *rotary, seqlen_offsets=integers(0, 5), cu_seqlens=offsets, max_seqlen=3)
    assert torch.equal(ragged[2:], apply_rotary_emb(x[1:, 1:].clone(), *rotary, inplace=True, seqlen_offsets=5)[0])


def test_import_flash_attn_can_be_ours():
    run_python("""
import importlib.metadata, importlib.util, flasht
flasht.install_as_flash_attn()
flasht.install_as_flash_attn()
import flash_attn.layers.rotary, flash_attn_interface
from flash_attn.bert_padding import unpad_input
from flash_attn.flash_attn_interface import flash_attn_func
assert flash_attn_func is flasht.flash_attn.flash_attn_func and flash_attn_interface is flasht.flash_attn_3
assert importlib.util.find_spec("flash_attn") and importlib.metadata.version("flash-attn") == flash_attn.__version__
""")


@pytest.mark.parametrize(
    ("q_shape", "kv_shape", "make_options"),
    [
        ((2, 4, 70), (2, 2, 90), lambda: dict(is_causal=True, enable_gqa=True, scale=0.3)),
        ((2, 2, 70), (1, 1, 90), lambda: dict(attn_mask=coins(2, 1, 70, 90))),
        ((3, 70), (3, 90), lambda: dict(attn_mask=normal(3, 1, 90))),
        ((70,), (90,), lambda: dict(attn_mask=coins(70, 90))),
        ((2, 3, 1, 70), (3, 1, 90), lambda: dict(attn_mask=coins(2, 1, 1, 70, 90))),
    ],
)
def test_pytorch_s_arguments(q_shape, kv_shape, make_options):
    q, k, v, options = normal(*q_shape, 64), normal(*kv_shape, 64), normal(*kv_shape, 64), make_options()
    wide = {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in options.items()}
    groups = q.shape[-3] // k.shape[-3] if wide.pop("enable_gqa", False) else 0  # PyTorch 2.4 lacks the keyword
    exact = scaled_dot_product_attention(
        q.double(), *(x.double().repeat_interleave(groups, -3) if groups else x.double() for x in (k, v)), **wide
    )
    torch.testing.assert_close(
        flasht.scaled_dot_product_attention(q, k, v, **options).double(), exact, atol=0.02, rtol=0.01
    )


def test_behind_pytorch_s_own_op():
    if not hasattr(torch.nn.attention, "register_flash_attention_impl"):
        with pytest.raises(flasht.UnsupportedError, match="upgrade it"):
            flasht.register_with_pytorch()
        pytest.skip(f"PyTorch {torch.__version__} takes no other flash attention")
    name = flasht.register_with_pytorch()
    assert name in torch.nn.attention.list_flash_attention_impls()
    leaves = [normal(1, 70, 2, 64).requires_grad_() for _ in "qkv"]
    override = _activation.Override(DEVICE.upper())
    try:
        out = torch.ops.aten._scaled_dot_product_flash_attention(*(x.transpose(1, 2) for x in leaves), 0.0, True)[0]
        found = torch.autograd.grad(out.square().sum(), leaves)
    finally:
        override.remove()
    expected = flasht.attention(*leaves, causal=True)
    assert torch.equal(out.transpose(1, 2), expected)
    torch.testing.assert_close(found, torch.autograd.grad(expected.square().sum(), leaves))


def test_dlpack_arrays_need_no_pytorch():
    library = "numpy" if DEVICE == "cpu" else "cupy"
    pytest.importorskip(library)
    run_python(f"""
import sys
sys.modules["torch"] = None
import flasht, {library} as xp
q = xp.zeros((1, 4, 1, 64), dtype=xp.float16)
v = q + xp.arange(4, dtype=xp.float16).reshape(4, 1, 1)
out, lse = flasht.attention(q, q, v, causal=True, return_lse=True, mask=xp.asarray([False, True, True, True]))
assert type(out) is type(q) and out[0, :, 0, 0].tolist() == [0, 1, 1.5, 2] and lse[0, 0, 1] == 0
try:
    flasht.attention(q, q, v, sinks=xp.zeros(1))
except flasht.InvalidError as error:
    assert "convert it to float32" in str(error)
else:
    sys.exit("float64 sinks were taken")
""")


def test_the_first_use_may_be_under_the_compiler():
    run_python(f"""
import flasht, torch
x = torch.ones(1, 4, 1, 64, device="{DEVICE}").half()
assert torch.equal(torch.compile(lambda x: flasht.attention(x, x, x), fullgraph=True, backend="eager")(x), x)
""")


def test_the_binding_mirrors_the_header():
    """A field out of place would move these defaults."""
    problem = _library.new_problem()
    tensors = [name for name, kind in problem._fields_ if kind is _library.Tensor]
    assert all(getattr(problem, name).row_stride == (0 if "descale" in name else -(2**63)) for name in tensors)
    header = re.sub(r"(?s)/\*.*?\*/", "", (ROOT / "runtime/flasht.h").read_text())
    fields = re.findall(r"(\w+)[,;]", re.search(r"(?s)struct flasht_problem \{(.*?)\}", header)[1])
    names = [name.removesuffix("_").replace("origin_row", "origin") for name, _ in problem._fields_]
    assert [name for name in names if not re.search(r"_(t\d|integers|floats)$|^origin_", name)] == fields


@pytest.mark.parametrize(
    ("function", "keywords"), [("attention", "AttentionKeywords"), ("cached_attention", "CacheKeywords")]
)
def test_type_checkers_know_every_keyword(function, keywords):
    parameters = inspect.signature(getattr(flasht, function)).parameters.values()
    names = {p.name for p in parameters if p.kind == p.KEYWORD_ONLY} - {"return_lse"}
    assert names == set(getattr(_keywords, keywords).__annotations__)
