"""Tensors whose memory is not simply their values: lazy views, subclasses, repeats and wide integers."""

import warnings

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils._pytree import tree_map_only

import flasht
from accuracy import DEVICE, assert_accurate, assert_gradients_accurate, coins, integers, normal
from flasht import _convert, _launch, flash_attn


def lazily_negated(x):
    """The same values, over memory that holds their negatives."""
    return torch._neg_view(-x)


class Labelled(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    """It has no memory of its own, as a DTensor has none."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return op(*args, **kwargs)


DISGUISES = pytest.mark.parametrize(
    "disguise", [lazily_negated, lambda x: x.as_subclass(Labelled), Wrapper], ids=["negated", "subclass", "wrapper"]
)


@DISGUISES
def test_any_argument_may_be_disguised(disguise):
    arguments = dict(zip("qkv", normal(3, 1, 70, 2, 64), strict=True))
    arguments |= dict(bias=normal(1, 2, 70, 70), sinks=normal(2).float(), alibi_slopes=normal(2).float())
    expected = flasht.attention(**arguments)
    for name, x in arguments.items():
        assert torch.equal(flasht.attention(**(arguments | {name: disguise(x)})), expected), name


@DISGUISES
def test_any_argument_of_an_append_may_be_disguised(disguise):
    def step(rotary_cos, **arguments):
        out = flasht.cached_attention(**arguments, rotary=(rotary_cos, sin))
        return out, arguments["k_cache"] + 0, arguments["v_cache"] + 0

    sin, arguments = normal(30, 32), dict(zip("qkv", normal(3, 1, 1, 2, 64), strict=True))
    arguments |= dict(k_cache=normal(1, 30, 2, 64), v_cache=normal(1, 30, 2, 64), cache_seqlens=integers(9))
    arguments |= dict(rotary_cos=normal(30, 32))
    expected = step(**{name: x.clone() for name, x in arguments.items()})
    for chosen in arguments:
        found = step(**{name: disguise(x.clone()) if name == chosen else x.clone() for name, x in arguments.items()})
        assert all(map(torch.equal, found, expected)), chosen


@DISGUISES
def test_gradients_and_merged_parts_may_be_disguised(disguise):
    x = normal(1, 70, 2, 64).requires_grad_()
    results = flasht.attention(x, x, x, return_lse=True, deterministic=True)
    out, lse = (result.detach() for result in results)
    (expected,) = torch.autograd.grad(results, x, (out, lse), retain_graph=True)
    merged = flasht.merge([out, -out], [lse, lse / 2])
    for first, second in ((disguise(out), lse), (out, disguise(lse))):
        assert torch.equal(torch.autograd.grad(results, x, (first, second), retain_graph=True)[0], expected)
        assert all(map(torch.equal, flasht.merge([first, -out], [second, lse / 2]), merged))


def test_a_gradient_of_zeros_may_have_no_memory():
    x = normal(1, 70, 2, 64).requires_grad_()
    assert not torch.autograd.grad(flasht.attention(x, x, x).sgn().sum(), x)[0].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: dict(q=x.to_sparse()), "q is torch.sparse_coo"),
        (lambda x: dict(k=torch.nested.nested_tensor(list(x))), "k is a nested tensor"),
        (lambda x: dict(q=torch.nested.nested_tensor(list(x), layout=torch.jagged)), "q is a nested tensor"),
        (lambda x: dict(mask=coins(8, 8).to_sparse_csr()), "mask is torch.sparse_csr"),
        (lambda x: dict(bias=normal(8, 8).cfloat().conj()), "must be floating point"),
        (lambda x: dict(bias=causal_upper_left(8, 8)), "bias is a CausalBias"),
        (lambda x: dict(mask=causal_lower_right(8, 8)), "mask is a CausalBias"),
        (lambda x: dict(mask=coins(8, 8).long()), "must be boolean"),
        (lambda x: dict(mask=coins(8, 8).byte()), "must be boolean"),
        (lambda x: dict(block_mask=coins(1, 1).int()), "must be boolean"),
        (lambda x: dict(q=x[0], k=x[0], v=x[0], cu_seqlens=coins(2)), "must hold integers"),
    ],
)
def test_what_would_be_misread_is_refused(change, message):
    x = normal(1, 8, 4, 64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PyTorch calls some of these kinds prototypes
        arguments = dict(q=x, k=x, v=x) | change(x)
    with pytest.raises(ValueError, match=message):
        flasht.attention(**arguments)


@pytest.mark.parametrize(("make", "causal"), [(causal_lower_right, True), (causal_upper_left, "top_left")])
def test_pytorch_s_causal_masks_are_alignments(make, causal):
    q, (k, v) = normal(1, 4, 2, 64), normal(2, 1, 16, 2, 64)
    heads_first = [x.transpose(1, 2) for x in (q, k, v)]
    out = flasht.scaled_dot_product_attention(*heads_first, make(4, 16))
    assert_accurate(out.transpose(1, 2), None, q, k, v, causal=causal)


class Banded(torch.Tensor):
    """It stands for a mask by catching PyTorch's function."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize(
    ("make_options", "message"),
    [
        (lambda: dict(attn_mask=(1 - coins(4, 16).long()) * -10000), "attn_mask is torch.int64"),
        (lambda: dict(attn_mask=coins(4, 16).byte()), "attn_mask is torch.uint8"),
        (lambda: dict(attn_mask=causal_lower_right(4, 15)), "4 queries and 16 keys"),
        (lambda: dict(attn_mask=causal_lower_right(4, 16), is_causal=True), "leave out is_causal"),
        (lambda: dict(attn_mask=normal(4, 16).as_subclass(Banded)), "mask is a Banded"),
    ],
)
def test_pytorch_s_function_refuses_a_mask_that_it_cannot_be_sure_of(make_options, message):
    with pytest.raises(ValueError, match=message):
        flasht.scaled_dot_product_attention(normal(1, 2, 4, 64), *normal(2, 1, 2, 16, 64), **make_options())


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of the memory behind each tensor that a launch is about to read, by name."""
    sizes, prepare = {}, _launch.with_readable_scores

    def record(inputs):
        inputs = prepare(inputs)
        sizes.update({name: x.untyped_storage().nbytes() for name, x in inputs.items()})
        return inputs

    monkeypatch.setattr(_launch, "with_readable_scores", record)
    return sizes


@pytest.mark.parametrize(
    ("name", "make", "size"),
    [
        ("bias", lambda: normal(90, dtype=torch.float16), 4 * 90),
        ("bias", lambda: normal(2, 1, 1, 90, dtype=torch.float64), 4 * 2 * 90),
        ("bias", lambda: normal(90, 70).T, 2 * 70 * 90),
        ("bias", lambda: lazily_negated(normal(90)), 2 * 90),
        ("bias", lambda: normal(4, 159, dtype=torch.float16).unfold(1, 90, 1), 4 * 4 * 159),
        ("mask", lambda: coins(180)[::2], 90),
        ("mask", lambda: coins(70, 1), 70 * 90),
    ],
)
def test_a_conversion_does_not_write_out_repeats(name, make, size, bytes_read):
    q, (k, v), options = normal(2, 70, 4, 64), normal(2, 2, 90, 4, 64), {name: make().expand(2, 4, 70, 90)}
    assert_accurate(flasht.attention(q, k, v, **options), None, q, k, v, **options)
    assert bytes_read[name] == size


def test_joining_batch_axes_does_not_write_out_repeats(bytes_read):
    (q, k, v), mask = normal(3, 2, 3, 4, 70, 64), coins(2, 1, 1, 1, 70).expand(2, 3, 4, 70, 70)
    out = flasht.scaled_dot_product_attention(q, k, v, mask)
    assert bytes_read["mask"] == 2 * 3 * 70
    out, q, k, v = (x.flatten(0, 1).transpose(1, 2) for x in (out, q, k, v))
    assert_accurate(out, None, q, k, v, mask=mask.flatten(0, 1))


def test_an_expanded_bias_has_a_gradient_for_each_repeat(bytes_read):
    leaves = dict(zip("qkv", normal(3, 2, 70, 2, 64), strict=True))
    leaves["bias"] = normal(70, dtype=torch.float16).expand(2, 2, 70, 70)
    assert_gradients_accurate(lambda **inputs: flasht.attention(**inputs, return_lse=True), leaves)
    assert bytes_read["bias"] == 4 * 70


@pytest.mark.parametrize(
    ("dtype", "given", "expected"),
    [
        (torch.int64, [5, -1, 2**31, 2**32 + 5, 5 - 2**32], [5, -1, 2**31 - 1, 2**31 - 1, -(2**31)]),
        (torch.uint64, [5, 2**32 + 5, 2**64 - 1], [5, 2**31 - 1, 2**31 - 1]),
        (torch.uint32, [5, 2**32 - 1], [5, 2**31 - 1]),
        (torch.int16, [5, -1], [5, -1]),
    ],
)
def test_integers_saturate(dtype, given, expected):
    found = _convert.as_int32("lengths", torch.tensor(given, dtype=dtype).to(DEVICE))
    assert (found.dtype, found.tolist()) == (torch.int32, expected)


@pytest.mark.parametrize(
    "make_options",
    [
        lambda far: dict(cache_seqlens=far),
        lambda far: dict(cache_seqlens=3, cache_batch_idx=far),
        lambda far: dict(cache_seqlens=3, block_table=far[None]),
        lambda far: dict(cache_seqlens=3, block_table=integers([0], [1]), cache_batch_idx=far),
        lambda far: dict(cache_seqlens=3, block_table=integers([0], [1]), cache_batch_idx=integers(-1)),
    ],
)
def test_an_index_out_of_range_does_not_wrap_into_the_cache(make_options):
    cache, new = normal(2, 2, 16, 2, 64), normal(3, 1, 1, 2, 64)
    before, options = cache.clone(), make_options(torch.tensor([2**32 + 1], device=DEVICE))
    flash_attn.flash_attn_with_kvcache(new[0], *cache, *new[1:], **options)
    assert torch.equal(cache, before)
