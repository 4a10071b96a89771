"""The custom ops and their gradients. Plain eager calls go round the dispatcher, which costs more than they do."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from flasht import _derivatives, _launch, _replay
from flasht._convert import PLAIN_TYPES
from flasht._launch import Tensors
from flasht._library import UnsupportedError
from flasht._options import Options

# Exported graphs store the ops' arguments in this order, and then the options.
_SHARED = ("bias", "sinks", "mask", "block_mask", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "seqused_q")
_DESCALES = ("q_descale", "k_descale", "v_descale")
FORWARD = ("q", "k", "v", *_SHARED, "seqused_k", "dropout_seed_pointer", *_DESCALES)
BACKWARD = (*FORWARD, "out", "lse", "d_out", "d_lse")
CACHED = (
    *("q", "k", "v", *_SHARED, "new_k", "new_v", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table"),
    *("rotary_cos", "rotary_sin", "rotary_seqlens", *_DESCALES),
)

_TYPES = {int: "SymInt", float: "float", float | None: "float?", bool: "bool", str: "str"}
_OPTIONS = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in Options.__annotations__.items())


def _define(name: str, tensors: Sequence[str], rest: str, mutated: Sequence[str] = ()) -> Callable[..., Any]:
    def declared(tensor: str) -> str:
        return (
            f"Tensor({tensor}!) {tensor}" if tensor in mutated else f"Tensor{'' if len(tensor) == 1 else '?'} {tensor}"
        )

    schema = f"({', '.join(map(declared, tensors))}, {_OPTIONS}{rest}"
    return torch.library.custom_op(f"flasht::{name}", mutates_args=mutated, schema=schema)


def _unflatten(names: Sequence[str], arguments: Sequence[Any]) -> tuple[Tensors, Options]:
    tensors = {name: tensor for name, tensor in zip(names, arguments, strict=False) if tensor is not None}
    return tensors, Options(*arguments[len(names) : len(names) + len(Options._fields)])


def flatten(names: Sequence[str], tensors: Tensors, options: Options) -> list[Any]:
    return [*(tensors.get(name) for name in names), *options]


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    return _replay.forward(*_unflatten(FORWARD, arguments), True)


def _cached(*arguments: Any) -> tuple[Tensor, ...]:
    return _replay.forward(*_unflatten(CACHED, arguments), True)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_launch.backward(*_unflatten(BACKWARD, arguments), arguments[-1]).values())


def _fake_forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return _launch.new_out(q, v, Options(*rest[-len(Options._fields) :])), _launch.new_lse(q)


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_launch.new_gradients(_unflatten(BACKWARD, arguments)[0], arguments[-1]).values())


_TWO, _FIVE = ") -> (Tensor, Tensor)", ", bool of_bias) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
attention_op = _define("attention", FORWARD, _TWO)(_forward)
backward_op = _define("attention_backward", BACKWARD, _FIVE)(_backward)
cached_op = _define("cached_attention", CACHED, _TWO)(_cached)
appending_op = _define("appending_attention", CACHED, _TWO, mutated=("k", "v"))(_cached)
backward_op.register_fake(_fake_backward)
for _op in (attention_op, cached_op, appending_op):
    _op.register_fake(_fake_forward)
for _op in (attention_op, backward_op, cached_op, appending_op):
    _derivatives.guard_against_tangents(_op)

# Where a release lacks these private names, every call takes the dispatcher.
_dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_transforms_are_active: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_is_tracing: Callable[[], bool] = torch._C._is_tracing


def _is_watched() -> bool:
    return (
        is_compiling()
        or _dispatch_modes() > 0
        or _transforms_are_active()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def is_plain(*tensors: Tensor) -> bool:
    """Whether nothing is watching that needs to see an op."""
    return not _is_watched() and all([type(tensor) in PLAIN_TYPES and not tensor.is_meta for tensor in tensors])


def is_tracked(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors])


def _obstacle_to_gradients(tensors: Tensors, options: Options, cached: bool) -> str:
    if options.quantize or tensors["k"].dtype == torch.float8_e4m3fn:
        return "attention in e4m3 has no gradient: call it under torch.no_grad()"
    if cached:
        return "attention over a KV cache has no gradient: call it under torch.no_grad()"
    if "alibi_slopes" in tensors and tensors["alibi_slopes"].requires_grad:
        return "alibi_slopes get no gradient: detach them, or pass the whole bias as `bias`"
    return ""


def require_gradients(tensors: Tensors, options: Options, cached: bool) -> None:
    if obstacle := _obstacle_to_gradients(tensors, options, cached):
        raise UnsupportedError(obstacle)


def _differentiate(
    saved: Tensors, options: Options, d_out: Tensor | None, d_lse: Tensor | None, wanted: Mapping[str, bool]
) -> Tensors:
    """By the name of what each gradient belongs to."""
    tensors = saved | {"d_out": torch.zeros_like(saved["out"]) if d_out is None else d_out}
    if d_lse is not None:
        tensors["d_lse"] = d_lse
    of_bias = wanted.get("bias", False)
    if is_plain(*tensors.values()) and not torch.is_grad_enabled():
        found = _launch.backward(tensors, options, of_bias).values()
    else:
        found = backward_op(*flatten(BACKWARD, tensors, options), of_bias)
    return {name: x.to(saved[name].dtype) for name, x in zip(FORWARD, found, strict=False) if wanted.get(name)}


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[: len(FORWARD)], *output)
    ctx.options = Options(*inputs[len(FORWARD) :])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = {name: x for name, x in zip(BACKWARD, ctx.saved_tensors, strict=False) if x is not None}
    require_gradients(saved, ctx.options, False)  # an exported graph calls the op with no check before it
    found = _differentiate(saved, ctx.options, d_out, d_lse, dict(zip(FORWARD, ctx.needs_input_grad, strict=False)))
    return tuple(found.get(name) for name in (*FORWARD, *Options._fields))


attention_op.register_autograd(_gradients, setup_context=_save)


class _EagerAttention(torch.autograd.Function):
    """Takes only the tensors that are given, since autograd's cost grows with each argument and result.

    `call` lives as long as the graph, so it must hold no tensor: checkpointing frees only those that are saved.
    """

    @staticmethod
    def forward(ctx: Any, call: tuple[Callable[..., Any], tuple[str, ...], Options, bool], *inputs: Tensor) -> Any:
        run, _, _, with_lse = ctx.call = call
        results = run(inputs)
        ctx.save_for_backward(*inputs, *results)
        if not with_lse:
            return results[:1]
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        _, names, options, _ = ctx.call
        saved = dict(zip((*names, "out", "lse"), ctx.saved_tensors, strict=True))
        found = _differentiate(saved, options, d_out, d_lse, dict(zip(names, ctx.needs_input_grad[1:], strict=True)))
        return None, *(found.get(name) for name in names)


# Function.apply adds only what functorch needs, and plain calls have none of that.
_apply_eagerly: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _EagerAttention).apply


def _mark_cache_changed(tensors: Tensors) -> None:
    """So that autograd refuses a backward pass that needs the old contents."""
    for cache in tensors["k"], tensors["v"]:
        if not cache.is_inference():  # which has no version
            increment_version(cache)


def repeat(tensors: Tensors, options: Options, cached: bool, with_lse: bool) -> Sequence[Tensor] | None:
    """The results, if this is a plain call like an earlier one that was checked and needed no converting."""
    # Any other tensor on another device makes the call unlike the earlier one.
    if _is_watched() or tensors["q"].is_meta:
        return None
    inputs, tracked = tuple(tensors.values()), False
    for tensor in inputs:
        if type(tensor) not in PLAIN_TYPES:
            return None
        tracked = tracked or tensor.requires_grad
    if not (tracked and torch.is_grad_enabled()):
        call = _replay.find(tensors, options, with_lse)
        if cached and call and "new_k" in tensors:
            _mark_cache_changed(tensors)
        return call.run(inputs) if call else None
    if _obstacle_to_gradients(tensors, options, cached):
        return None
    call = _replay.find(tensors, options, True)
    return _apply_eagerly((call.run, tuple(tensors), options, with_lse), *inputs) if call else None


def _run_by_name(names: Sequence[str], options: Options, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return _replay.forward(dict(zip(names, inputs, strict=True)), options, True)


def attend(tensors: Tensors, options: Options, cached: bool, with_lse: bool) -> Sequence[Tensor]:
    """Returns out, and then the LSE if it is wanted."""
    tracked = is_tracked(*tensors.values())
    plain = is_plain(*tensors.values())
    if plain and not tracked:
        results = _replay.forward(tensors, options, with_lse)
        if "new_k" in tensors:
            _mark_cache_changed(tensors)
        return results
    if cached:
        return tuple((appending_op if "new_k" in tensors else cached_op)(*flatten(CACHED, tensors, options)))
    if plain:
        names = tuple(tensors)
        return _apply_eagerly((partial(_run_by_name, names, options), names, options, with_lse), *tensors.values())
    return attention_op(*flatten(FORWARD, tensors, options))
