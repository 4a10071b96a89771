"""A derivative is right or is refused, and a graph keeps no more than it saves."""

import weakref
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import flasht
from accuracy import DEVICE, coins, integers, normal
from flasht import flash_attn, flash_attn_3

E4M3 = torch.float8_e4m3fn
NESTED_TRANSFORMS = pytest.mark.skipif(torch.__version__ < "2.5", reason="PyTorch 2.4 refuses any custom op under jvp")


def rows(dim=64):
    return normal(1, 70, 2, dim)


def floats(*shape):
    return normal(*shape, dtype=torch.float32)


def append(x, **options):
    new = dict(k=x[:, :1], v=x[:, :1])
    return flasht.cached_attention(x[:, :1], x.clone(), x.clone(), integers(5), **(new | options))


def with_descale(x, descale):
    return flasht.attention(x, x.to(E4M3), x.to(E4M3), descales=(None, descale, None))


def merged(x, out=None, lse=None):
    return flasht.merge([x, x if out is None else out], [floats(1, 2, 70), floats(1, 2, 70) if lse is None else lse])[0]


def heads_first(x, **options):
    return flasht.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3, **options)


# What makes an argument, and a call that takes plain rows and that argument.
WITH_GRADIENTS = {
    "q": (rows, lambda x, a: flasht.attention(a, x, x)),
    "k": (rows, lambda x, a: flasht.attention(x, a, x)),
    "v": (rows, lambda x, a: flasht.attention(x, x, a)),
    "padded v": (lambda: rows(59), lambda x, a: flasht.attention(x, x, a)),
    "bias": (lambda: normal(1, 1, 70, 70), lambda x, a: flasht.attention(x, x, x, bias=a)),
    "sinks": (lambda: floats(2), lambda x, a: flasht.attention(x, x, x, sinks=a)),
    "attn_mask": (lambda: floats(70, 70), lambda x, a: heads_first(x, attn_mask=a)),
    "merged out": (rows, lambda x, a: merged(x, out=a)),
    "merged lse": (lambda: floats(1, 2, 70), lambda x, a: merged(x, lse=a)),
    "16-bit descale": (lambda: floats(1, 2), lambda x, a: flash_attn_3.flash_attn_func(x, x, x, k_descale=a)),
}
WITHOUT_GRADIENTS = {
    "scale": (lambda: floats(), lambda x, a: flasht.attention(x, x, x, scale=a)),
    "softcap": (lambda: floats().abs() + 1, lambda x, a: flasht.attention(x, x, x, softcap=a)),
    "dropout": (lambda: floats().sigmoid(), lambda x, a: flasht.attention(x, x, x, dropout=a)),
    "slopes": (lambda: floats(2), lambda x, a: flasht.attention(x, x, x, alibi_slopes=a)),
    "descale": (lambda: floats(1, 2).exp(), with_descale),
    "padded e4m3": (lambda: rows(56).to(E4M3), lambda x, a: flasht.attention(a, a, a)),
    "PyTorch's scale": (lambda: floats(), lambda x, a: heads_first(x, scale=a)),
    "softmax_scale": (lambda: floats(), lambda x, a: flash_attn.flash_attn_func(x, x, x, softmax_scale=a)),
    "the cache's scale": (lambda: floats(), lambda x, a: append(x, scale=a)),
    "the cache's softcap": (lambda: floats().abs() + 1, lambda x, a: append(x, softcap=a)),
    "new keys": (lambda: rows()[:, :1].clone(), lambda x, a: append(x, k=a)),
    "rotary": (lambda: normal(70, 32), lambda x, a: append(x, rotary=(a, a))),
}
ARGUMENTS = WITH_GRADIENTS | WITHOUT_GRADIENTS


@pytest.mark.parametrize(("make", "call"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_a_tangent_is_refused(make, call):
    function, argument = partial(call, rows()), make()
    function(argument)  # a call like an earlier one skips most checks
    with pytest.raises(flasht.UnsupportedError, match=r"tangent|differentiated"):
        torch.func.jvp(function, (argument,), (argument.clone(),))
    with forward_ad.dual_level(), pytest.raises(flasht.UnsupportedError, match=r"tangent|differentiated"):
        function(forward_ad.make_dual(argument, argument.clone()))


@NESTED_TRANSFORMS
def test_a_tangent_is_refused_under_other_transforms_and_in_graphs():
    class Layer(torch.nn.Module):
        def forward(self, x):
            return flasht.attention(x, x, x)

    x, one = rows(), floats()
    for function in (
        lambda v: torch.func.jvp(lambda factor: Layer()(v) * factor, (one,), (one,))[0],
        lambda v: torch.func.vmap(Layer())(v[None]),
        torch.export.export(Layer(), (x,)).module(),
    ):
        with pytest.raises(flasht.UnsupportedError, match="q carries a tangent"):
            torch.func.jvp(function, (x,), (x,))


def test_a_tangent_in_the_backward_pass_is_refused():
    x = rows().requires_grad_()
    out = flasht.attention(x, x, x)
    with forward_ad.dual_level(), pytest.raises(flasht.UnsupportedError, match="d_out carries a tangent"):
        torch.autograd.grad(out, x, forward_ad.make_dual(rows(), rows()))


@NESTED_TRANSFORMS
def test_forward_mode_may_go_on_beside_a_call():
    x, one = rows(), torch.ones((), device=DEVICE)
    out = flasht.attention(x, x, x)
    assert torch.equal(torch.func.jvp(lambda a: a * flasht.attention(x, x, x), (one,), (one,))[1], out)
    with forward_ad.dual_level():
        assert torch.equal(flasht.attention(x, x, x), out)


@pytest.mark.parametrize(("make", "call"), WITH_GRADIENTS.values(), ids=WITH_GRADIENTS)
def test_an_argument_gets_its_gradient_when_no_other_wants_one(make, call):
    x, argument = rows(), make()
    call(x, argument)
    (gradient,) = torch.autograd.grad(call(x, argument.requires_grad_()).float().square().sum(), argument)
    assert gradient.isfinite().all()
    assert gradient.any()


@pytest.mark.parametrize(("make", "call"), WITHOUT_GRADIENTS.values(), ids=WITHOUT_GRADIENTS)
def test_an_argument_that_gets_no_gradient_may_not_want_one(make, call):
    x, argument = rows(), make().requires_grad_()
    with torch.no_grad():
        assert call(x, argument).isfinite().all()
    with pytest.raises(flasht.UnsupportedError, match="no gradient"):
        call(x, argument)


def test_an_exported_graph_refuses_to_train_slopes():
    class Layer(torch.nn.Module):
        def forward(self, x, slopes):
            return flasht.attention(x, x, x, alibi_slopes=slopes)

    layer = torch.export.export(Layer(), (rows(), floats(2))).module()
    with pytest.raises(flasht.UnsupportedError, match="alibi_slopes get no gradient"):
        layer(rows(), floats(2).requires_grad_()).sum().backward()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("module", [flash_attn, flash_attn_3], ids=["2", "3"])
def test_flash_attn_s_cache_function_runs_under_autograd_and_refuses_the_backward_pass(module, compiled):
    def layer(q, cache):
        return q + module.flash_attn_with_kvcache(q, cache, cache)

    q, cache = rows()[:, :1].requires_grad_(), rows()
    torch.compiler.reset()
    out = (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(q, cache)
    assert torch.equal(out, layer(q.detach(), cache))
    with pytest.raises(flasht.UnsupportedError, match="KV cache has no gradient"):
        out.sum().backward()


def test_a_second_derivative_is_refused():
    x = rows().requires_grad_()
    (gradient,) = torch.autograd.grad(flasht.attention(x, x, x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="attention_backward"):
        gradient.sum().backward()


@pytest.mark.parametrize("dim", [64, 59])
@pytest.mark.parametrize("changed", ["k", "v"])
def test_an_append_spoils_the_backward_pass_of_what_read_the_cache(changed, dim):
    q, cache = rows(dim).requires_grad_(), dict(k=rows(dim), v=rows(dim))
    for _ in ("first", "repeated"):
        loss = (q * cache[changed]).sum()
        flasht.cached_attention(rows(dim), *cache.values(), integers(70))
        loss.backward(retain_graph=True)
        flasht.cached_attention(rows(dim), *cache.values(), integers(0), k=rows(dim), v=rows(dim))
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_an_append_spoils_the_backward_pass_of_attention():
    q, k, v = rows().requires_grad_(), rows(), rows()
    out = flasht.attention(q, k, v)
    flash_attn.flash_attn_with_kvcache(rows(), k, v, rows(), rows(), cache_seqlens=0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_cache_made_in_inference_mode_is_appended_to():
    with torch.inference_mode():
        k_cache, v_cache, new = rows(), rows(), rows()
        flasht.cached_attention(new, k_cache, v_cache, integers(0), k=new, v=new)
    assert torch.equal(k_cache, new)


@pytest.mark.parametrize(
    "make_options",
    [
        dict,
        lambda: dict(dropout=0.1),
        lambda: dict(alibi_slopes=floats(2)),
        lambda: dict(sinks=normal(2)),
        lambda: dict(mask=coins(71, 71), bias=normal(71, dtype=torch.float16)),
    ],
)
def test_checkpointing_frees_the_inputs(make_options):
    storages = []

    def layer(x):
        q, k, v, options = x + 1, x + 2, x + 3, make_options()
        storages.extend(weakref.ref(y.untyped_storage()) for y in (q, k, v, *options.values()) if torch.is_tensor(y))
        return flasht.attention(q, k, v, scale=0.123, **options).sum()

    x = normal(1, 71, 2, 64).requires_grad_()
    for _ in ("first", "repeated"):
        storages.clear()
        loss = checkpoint(layer, x, use_reentrant=False)
        assert [storage() for storage in storages] == [None] * len(storages)
        assert torch.autograd.grad(loss, x)[0].any()
