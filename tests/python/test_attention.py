"""flasht.attention, on the emulator or on a GPU."""

import pytest
import torch

import flasht
from accuracy import DEVICE, assert_accurate, coins, integers, normal


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("causal", [False, True, "top_left"])
@pytest.mark.parametrize(("q_length", "kv_length"), [(130, 257), (200, 70)])
def test_it_matches_the_reference(dtype, causal, q_length, kv_length):
    q, k, v = (normal(2, *shape, dtype=dtype) for shape in ((q_length, 4, 72), (kv_length, 2, 72), (kv_length, 2, 40)))
    out, lse = flasht.attention(q, k, v, causal=causal, return_lse=True)
    assert_accurate(out, lse, q, k, v, causal=causal)
    assert torch.equal(flasht.attention(q, k, v, causal), out)


@pytest.mark.parametrize(
    "make_options",
    [
        lambda: dict(window=(70, 5), softcap=2.0),
        lambda: dict(causal=True, chunk=100, sinks=normal(4)),
        lambda: dict(alibi_slopes=normal(4, dtype=torch.float32).abs() / 8),
        lambda: dict(causal="top_left", window=(20, -1), alibi_slopes=normal(4, 2).abs().T, sinks=normal(8)[::2]),
        lambda: dict(mask=coins(2, 1, 1, 257), bias=normal(4, 257, 130).mT),
        lambda: dict(mask=coins(130, 1), bias=normal(257, dtype=torch.float64)),
        lambda: dict(causal=True, block_mask=coins(4, 3, 9), block_mask_size=(50, 30)),
    ],
)
def test_masks_and_modifiers(make_options):
    q, k, v, options = normal(2, 130, 4, 64), normal(2, 257, 2, 64), normal(2, 257, 2, 64), make_options()
    assert_accurate(*flasht.attention(q, k, v, return_lse=True, **options), q, k, v, **options)


def test_a_ragged_batch_equals_separate_calls():
    q, k, v = normal(290, 4, 64), normal(400, 2, 64), normal(400, 2, 32)
    q_offsets, kv_offsets = (torch.tensor(x, device=DEVICE) for x in ([0, 140, 140, 280], [0, 150, 170, 400]))
    kv_used, slopes = torch.tensor([150, 5, 200], device=DEVICE), normal(3, 4).abs() / 8
    options = dict(causal=True, window=(90, 0))
    lengths = dict(cu_seqlens=(q_offsets, kv_offsets.int()), seqused=(None, kv_used))
    out, lse = flasht.attention(q, k, v, return_lse=True, alibi_slopes=slopes, **lengths, **options)
    for index, rows, keys in ((0, slice(0, 140), slice(0, 150)), (2, slice(140, 280), slice(170, 370))):
        alone = (out[None, rows], lse[None, :, rows], q[None, rows], k[None, keys], v[None, keys])
        assert_accurate(*alone, alibi_slopes=slopes[index], **options)
    assert (out[280:] == 0).all()
    assert (lse[:, 280:] == -torch.inf).all()


@pytest.mark.parametrize("scale", [0, -0.5, 2])
def test_any_finite_scale(scale):
    q, k, v = normal(3, 1, 100, 2, 64)
    assert_accurate(*flasht.attention(q, k, v, scale=scale, return_lse=True), q, k, v, scale=scale)


def test_odd_strides_in_any_order():
    dense = normal(3, 100, 2, 64)
    layouts = [
        normal(1, 100, 2, 64).expand(3, -1, -1, -1),
        dense,
        normal(dense.numel() + 1)[1:].view_as(dense),
        normal(3, 2, 100, 64).transpose(1, 2),
        normal(3, 100, 3, 2, 64)[:, :, 1],
        normal(3, 100, 2, 68)[..., :64],
        normal(3, 100, 64, 2).transpose(2, 3),
    ]
    for x in layouts + layouts[::-1]:
        assert_accurate(flasht.attention(x, x, x), None, x, x, x)


def test_empty_tensors():
    some, none = normal(1, 5, 2, 64), normal(1, 0, 2, 64)
    assert flasht.attention(none, some, some).shape == (1, 0, 2, 64)
    assert flasht.attention(some[:0], some[:0], some[:0]).shape == (0, 5, 2, 64)
    out, lse = flasht.attention(some, none, none, return_lse=True)
    assert (out == 0).all()
    assert (lse == -torch.inf).all()


def test_schedule_overrides():
    q, k, v = normal(3, 1, 100, 2, 64)
    out = flasht.attention(q, k, v, schedule={"block_size": "64x32", "max": "lazy"})
    assert_accurate(out, None, q, k, v)
    assert torch.equal(out, flasht.attention(q, k, v, schedule="max=lazy, block_size=64x32"))
    with pytest.raises(flasht.UnsupportedError, match="registers"):
        flasht.attention(q, k, v, schedule="block_size=256x256")


def test_a_repeated_call_takes_its_own_tensors():
    for shift in (0, 0, 1, 0):
        q, k, v = normal(3 * 70 * 128 + 1)[shift:][: 3 * 70 * 128].view(3, 1, 70, 2, 64)
        options = dict(mask=coins(1, 2, 70, 70), sinks=normal(2, dtype=torch.float32))
        assert_accurate(*flasht.attention(q, k, v, return_lse=True, **options), q, k, v, **options)


def test_head_dimensions_are_padded():
    q, k, v = normal(1, 70, 2, 59), normal(1, 90, 2, 59), normal(1, 90, 2, 20)
    assert_accurate(*flasht.attention(q, k, v, return_lse=True), q, k, v)


def test_masks_index_within_ragged_sequences():
    (q, k, v), mask, bias = normal(3, 200, 2, 64), coins(2, 1, 130, 130), normal(2, 1, 130)
    out = flasht.attention(q, k, v, cu_seqlens=integers(0, 70, 200), mask=mask, bias=bias)
    for index, rows, length in ((0, slice(0, 70), 70), (1, slice(70, 200), 130)):
        options = dict(mask=mask[index, :, :length, :length], bias=bias[..., :length])
        assert_accurate(out[None, rows], None, q[None, rows], k[None, rows], v[None, rows], **options)


def test_dropout_follows_the_generator():
    q, k, v = normal(3, 1, 100, 2, 64)
    torch.manual_seed(1)
    first, second = (flasht.attention(q, k, v, dropout=0.5) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(flasht.attention(q, k, v, dropout=0.5), first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize("parts", [1, 3, 18])
def test_merging_gives_the_whole(parts):
    q, (k, v) = normal(1, 5, 2, 64), normal(2, 1, 90, 2, 64)
    pieces = zip((*k.tensor_split(parts, 1), k[:, :0]), (*v.tensor_split(parts, 1), v[:, :0]), strict=True)
    outs, lses = zip(*(flasht.attention(q, *piece, return_lse=True) for piece in pieces), strict=True)
    assert_accurate(*flasht.merge(outs, lses), q, k, v)
    with pytest.raises(flasht.InvalidError, match="part 1 is"):
        flasht.merge([outs[0], outs[0][:, :2]], lses[:2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: dict(q=x[0]), r"q has shape \(8, 4, 64\)"),
        (lambda x: dict(k=x.half()), "must match"),
        (lambda x: dict(q=x.float(), k=x.float(), v=x.float()), "torch.float32 is not supported"),
        (lambda x: dict(v=x[:, :4]), "do not fit"),
        (lambda x: dict(k=x[..., :32]), "do not fit"),
        (lambda x: dict(k=x[:, :, :3], v=x[:, :, :3]), "multiple of kv_heads"),
        (lambda x: dict(v=x.repeat(1, 1, 1, 9)), "value_dim is 576"),
        (lambda x: dict(mask=normal(8, 8)), "must be boolean"),
        (lambda x: dict(mask=coins(3, 8, 8)), r"must broadcast to \(1, 4, 8, 8\)"),
        (lambda x: dict(bias=coins(8, 8)), "must be floating point"),
        (lambda x: dict(block_mask=coins(2, 2)), r"must broadcast to \(1, 4, 1, 1\)"),
        (lambda x: dict(block_mask=coins(1, 1), block_mask_size=(0, 0)), "block_mask_rows is 0"),
        (lambda x: dict(dropout=2), "dropout is 2"),
        (lambda x: dict(splits=2**32 + 1), "splits is"),
        (lambda x: dict(alibi_slopes=normal(4).requires_grad_()), "no gradient"),
        (lambda x: dict(causal="upper"), "'top_left'"),
        (lambda x: dict(window=5), r"must be \(left, right\)"),
        (lambda x: dict(chunk=2**64), "chunk is"),
        (lambda x: dict(cu_seqlens=torch.tensor([0, 8])), r"must be \[length, heads, dim\]"),
        (lambda x: dict(q=x[0], k=x[0], v=x[0], cu_seqlens=normal(2)), "must hold integers"),
        (lambda x: dict(seqused=torch.tensor([8])), "pass cu_seqlens too"),
        (lambda x: dict(softcap=-1), "softcap is -1"),
        (lambda x: dict(sinks=normal(3)), r"sinks is \(3,\).*must be \(4,\)"),
        (lambda x: dict(alibi_slopes=normal(2, 4)), r"must be \(4,\) or \(1, 4\)"),
        (lambda x: dict(scale=float("nan")), "finite"),
    ],
)
def test_bad_arguments_name_the_cause(change, message):
    x = normal(1, 8, 4, 64)
    with pytest.raises(ValueError, match=message):
        flasht.attention(**(dict(q=x, k=x, v=x) | change(x)))


@pytest.mark.parametrize(
    ("name", "value"),
    [("window", (None, None)), ("chunk", 1.5), ("splits", "2"), ("max_seqlen", 8.0), ("block_mask_size", (16, None))],
)
def test_a_size_that_is_no_whole_number_is_named(name, value):
    x = normal(1, 8, 4, 64)
    with pytest.raises(TypeError, match=f"{name} takes whole numbers"):
        flasht.attention(x, x, x, **{name: value})


def test_host_tensors_are_refused(monkeypatch):
    x = normal(1, 8, 4, 64).cpu()
    monkeypatch.delenv("FLASHT_HOST_TENSORS", raising=DEVICE == "cpu")
    with pytest.raises(flasht.InvalidError, match="CUDA device"):
        flasht.attention(x, x, x)


def test_a_bad_pack_is_refused(tmp_path):
    (tmp_path / "x.pack").write_text("a text file, long enough to hold a pack's header")
    with pytest.raises(flasht.FlashTError, match="not a FlashT pack"):
        flasht.add_pack(tmp_path)
