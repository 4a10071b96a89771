"""The custom ops and their gradients. Plain eager calls go round the dispatcher, which costs more than they do."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version
from torch.compiler import is_compiling

from flasht import _derivatives, _flops, _launch, _problem, _replay, _transforms
from flasht._convert import PLAIN_TYPES
from flasht._launch import FOR_GRADIENTS, OUT, WITH_LSE, Tensors
from flasht._library import UnsupportedError
from flasht._options import Mods, Options

# Exported graphs store the ops' arguments in this order, and then the options.
_SHARED = ("bias", "sinks", "mask", "block_mask", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k", "seqused_q")
_DESCALES = ("q_descale", "k_descale", "v_descale")
FORWARD = ("q", "k", "v", *_SHARED, "seqused_k", "dropout_seed_pointer", *_DESCALES)
BACKWARD = (*FORWARD, "out", "lse", "d_out", "d_lse")
_RESULTS = ("out", "lse", "out_residual")
CACHED = (
    *("q", "k", "v", *_SHARED, "new_k", "new_v", "cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table"),
    *("rotary_cos", "rotary_sin", "rotary_seqlens", *_DESCALES),
)
# Calls with mods have ops of their own, so that no other call pays for their arguments. Mods come before the options.
# A schema has at most 64 arguments.
MOD_FORWARD, MOD_BACKWARD, MOD_CACHED = ((*names, *_problem.TABLES) for names in (FORWARD, BACKWARD, CACHED))
_MODS = [f"{kind} {name}" for kind, name in zip(("str", "SymInt[]", "float[]") * 2, Mods._fields, strict=True)]
_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", *_problem.SCORE_TABLES)  # as _launch.new_gradients orders them

_TYPES = {int: "SymInt", float: "float", float | None: "float?", bool: "bool", str: "str", tuple[int, ...]: "SymInt[]"}
_FIRST_OPTIONS = Options._fields.index("sm_margin")  # those from here on are newer than some graphs, so have defaults
_OPTIONS = [f"{_TYPES[kind]} {name}" for name, kind in Options.__annotations__.items() if name != "mods"]
_DEFAULTS: list[object] = [[] if default == () else default for default in Options()]
_DEFAULTED = [f"{option}={default}" for option, default in zip(_OPTIONS, _DEFAULTS, strict=False)][_FIRST_OPTIONS:]
_ANY_RELEASE = [*_OPTIONS[:_FIRST_OPTIONS], *_DEFAULTED]


def _define(
    name: str, tensors: Sequence[str], rest: Sequence[str], results: int, mutated: Sequence[str] = ()
) -> Callable[..., Any]:
    def declared(tensor: str) -> str:
        return (
            f"Tensor({tensor}!) {tensor}" if tensor in mutated else f"Tensor{'' if len(tensor) == 1 else '?'} {tensor}"
        )

    schema = f"({', '.join([*map(declared, tensors), *rest])}) -> ({', '.join(['Tensor'] * results)})"
    return torch.library.custom_op(f"flasht::{name}", mutates_args=mutated, schema=schema)


def _unflatten(names: Sequence[str], arguments: Sequence[Any]) -> tuple[Tensors, Options]:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    tensors = {name: tensor for name, tensor in zip(names, arguments, strict=False) if tensor is not None}
    rest: list[Any] = [tuple(value) if isinstance(value, list) else value for value in arguments[len(names) :]]
    if names[-1] not in _problem.TABLES:
        return tensors, Options(*rest)
    return tensors, Options(*rest[len(_MODS) :])._replace(mods=Mods(*rest[: len(_MODS)]))


def flatten(names: Sequence[str], tensors: Tensors, options: Options) -> list[Any]:
    mods = [] if options.mods is None else list(options.mods)
    return [*(tensors.get(name) for name in names), *mods, *list(options)[:-1]]


def flatten_backward(tensors: Tensors, options: Options, of_bias: bool) -> list[Any]:
    first = flatten(BACKWARD, tensors, options)[: len(BACKWARD) + _FIRST_OPTIONS]
    return [*first, of_bias, tensors.get("out_residual"), *options[_FIRST_OPTIONS:-1]]


def _unflatten_backward(arguments: Sequence[Any]) -> tuple[Tensors, Options, bool]:
    end = len(BACKWARD) + _FIRST_OPTIONS
    of_bias, residual = (*arguments, None)[end : end + 2]
    tensors, options = _unflatten(BACKWARD, (*arguments[:end], *arguments[end + 2 :]))
    return tensors if residual is None else tensors | {"out_residual": residual}, options, of_bias


def _define_forward(name: str, tensors: Sequence[str], count: int, mutated: Sequence[str] = ()) -> Any:
    options = _OPTIONS if count == FOR_GRADIENTS else _ANY_RELEASE
    op = _define(name, tensors, [*(_MODS if tensors[-1] in _problem.TABLES else ()), *options], count, mutated)(
        lambda *given: _replay.forward(*_unflatten(tensors, given), count)
    )
    op.register_fake(lambda *given: tuple(_launch.new_results(*_unflatten(tensors, given), count).values()))
    _flops.register(op, lambda given: _unflatten(tensors, given)[0])
    return op


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_launch.backward(*_unflatten_backward(arguments)).values())


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, _, of_bias = _unflatten_backward(arguments)
    return tuple(_launch.new_gradients(tensors, of_bias).values())


attention_op = _define_forward("attention", FORWARD, WITH_LSE)
training_op = _define_forward("attention_for_gradients", FORWARD, FOR_GRADIENTS)
cached_op = _define_forward("cached_attention", CACHED, WITH_LSE)
appending_op = _define_forward("appending_attention", CACHED, WITH_LSE, mutated=("k", "v"))
_BACKWARD_REST = [*_OPTIONS[:_FIRST_OPTIONS], "bool of_bias", "Tensor? out_residual=None", *_DEFAULTED]
backward_op = _define("attention_backward", BACKWARD, _BACKWARD_REST, 5)(_backward)
backward_op.register_fake(_fake_backward)
_flops.register(backward_op, lambda given: _unflatten_backward(given)[0])

mod_attention_op = _define_forward("attention_with_mods", MOD_FORWARD, WITH_LSE)
mod_training_op = _define_forward("attention_with_mods_for_gradients", MOD_FORWARD, FOR_GRADIENTS)
mod_cached_op = _define_forward("cached_attention_with_mods", MOD_CACHED, WITH_LSE)
mod_appending_op = _define_forward("appending_attention_with_mods", MOD_CACHED, WITH_LSE, mutated=("k", "v"))
_WITH_RESIDUAL = ("out_residual", *MOD_BACKWARD)


@_define("attention_with_mods_backward", _WITH_RESIDUAL, [*_MODS, *_OPTIONS, "bool[] wanted"], len(_DIFFERENTIABLE))
def mod_backward_op(*given: Any) -> tuple[Tensor, ...]:
    """`wanted` is for the bias, and then for each table."""
    return tuple(_launch.backward(*_unflatten(_WITH_RESIDUAL, given[:-1]), given[-1][0], given[-1][1:]).values())


def _fake_mod_backward(*given: Any) -> tuple[Tensor, ...]:
    return tuple(_launch.new_gradients(_unflatten(_WITH_RESIDUAL, given[:-1])[0], given[-1][0], given[-1][1:]).values())


mod_backward_op.register_fake(_fake_mod_backward)
_flops.register(mod_backward_op, lambda given: _unflatten(_WITH_RESIDUAL, given[:-1])[0])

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


def _is_transformed() -> bool:
    """By grad or vmap. Forward mode goes to the ops, which refuse it by name."""
    return not is_compiling() and _transforms_are_active() and forward_ad._current_level < 0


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
    of_tables = [wanted.get(name, False) for name in _problem.SCORE_TABLES] if options.mods else []

    def through_op(given: Tensors) -> Any:
        if options.mods:
            return mod_backward_op(*flatten(_WITH_RESIDUAL, given, options), [of_bias, *of_tables])
        return backward_op(*flatten_backward(given, options, of_bias))

    found: Iterable[Tensor]
    if is_plain(*tensors.values()) and not torch.is_grad_enabled():
        found = _launch.backward(tensors, options, of_bias, of_tables).values()
    elif _is_transformed():
        call = _transforms.Pass(through_op, tuple(tensors), sees_batch=bool(options.mods))
        found = _transforms.apply(call, *tensors.values())
    else:
        found = through_op(tensors)
    return {name: x.to(saved[name].dtype) for name, x in zip(_DIFFERENTIABLE, found, strict=False) if wanted.get(name)}


def _save(names: Sequence[str], ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[: len(names)], *output)
    ctx.options = _unflatten(names, inputs)[1]
    ctx.set_materialize_grads(False)


def _gradients(
    names: Sequence[str], ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    saved = {name: x for name, x in zip((*names, *_RESULTS), ctx.saved_tensors, strict=True) if x is not None}
    found = _differentiate(saved, ctx.options, d_out, d_lse, dict(zip(names, ctx.needs_input_grad, strict=False)))
    return *(found.get(name) for name in names), *[None] * (len(ctx.needs_input_grad) - len(names))


def _attend_under_autograd(names: Sequence[str], op: Any, *arguments: Any) -> Sequence[Tensor]:
    """A graph holds the plain op, so only those runs of it that need gradients pay for them."""
    tensors, options = _unflatten(names, arguments)
    require_gradients(tensors, options, False)  # an exported graph calls the op with no check before it
    results: Sequence[Tensor] = op(*flatten(names, tensors, options))
    return results[:WITH_LSE]


for _names, _op, _training in (FORWARD, attention_op, training_op), (MOD_FORWARD, mod_attention_op, mod_training_op):
    _training.register_autograd(partial(_gradients, _names), setup_context=partial(_save, _names))
    _derivatives.guard_against_tangents(_op, partial(_attend_under_autograd, _names, _training))
    _derivatives.guard_against_tangents(_training)
for _op in (backward_op, cached_op, appending_op, mod_backward_op, mod_cached_op, mod_appending_op):
    _derivatives.guard_against_tangents(_op)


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
            return results[:OUT]
        ctx.set_materialize_grads(False)
        return results[:WITH_LSE]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Tensor | None, ...]:
        _, names, options, _ = ctx.call
        saved = dict(zip((*names, *_RESULTS), ctx.saved_tensors, strict=True))
        found = _differentiate(saved, options, d_out, d_lse, dict(zip(names, ctx.needs_input_grad[1:], strict=True)))
        return None, *(found.get(name) for name in names)


# Function.apply adds only what functorch needs, and plain calls have none of that.
_apply_eagerly: Callable[..., Sequence[Tensor]] = super(torch.autograd.Function, _EagerAttention).apply


def mark_changed(*tensors: Tensor) -> None:
    """So that autograd refuses a backward pass that needs the old contents."""
    for tensor in tensors:
        if not tensor.is_inference():  # which has no version
            increment_version(tensor)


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
        call = _replay.find(tensors, options, WITH_LSE if with_lse else OUT)
        if cached and call and "new_k" in tensors:
            mark_changed(tensors["k"], tensors["v"])
        return call.run(inputs) if call else None
    if _obstacle_to_gradients(tensors, options, cached):
        return None
    call = _replay.find(tensors, options, FOR_GRADIENTS)
    return _apply_eagerly((call.run, tuple(tensors), options, with_lse), *inputs) if call else None


def _run_by_name(names: Sequence[str], options: Options, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return _replay.forward(dict(zip(names, inputs, strict=True)), options, FOR_GRADIENTS)


def _attend_under_transforms(tensors: Tensors, options: Options) -> Sequence[Tensor]:
    """Under vmap a tensor does not show whether it needs a gradient."""
    names, plain, training = (
        (MOD_FORWARD, mod_attention_op, mod_training_op) if options.mods else (FORWARD, attention_op, training_op)
    )
    op = training if torch.is_grad_enabled() and not _obstacle_to_gradients(tensors, options, False) else plain
    call = _transforms.Pass(
        lambda given: op(*flatten(names, given, options)),
        tuple(tensors),
        lambda saved, *rest: _differentiate(saved, options, *rest),
        bool(options.mods),
    )
    return _transforms.apply(call, *tensors.values())[:WITH_LSE]


def attend(tensors: Tensors, options: Options, cached: bool, with_lse: bool) -> Sequence[Tensor]:
    """Returns out, and then the LSE if it is wanted."""
    tracked = is_tracked(*tensors.values())
    plain = is_plain(*tensors.values())
    if plain and not tracked:
        results = _replay.forward(tensors, options, WITH_LSE if with_lse else OUT)
        if "new_k" in tensors:
            mark_changed(tensors["k"], tensors["v"])
        return results
    if cached and options.mods is not None:
        op = mod_appending_op if "new_k" in tensors else mod_cached_op
        return tuple(op(*flatten(MOD_CACHED, tensors, options)))
    if cached:
        return tuple((appending_op if "new_k" in tensors else cached_op)(*flatten(CACHED, tensors, options)))
    if plain:
        names = tuple(tensors)
        return _apply_eagerly((partial(_run_by_name, names, options), names, options, with_lse), *tensors.values())
    if _is_transformed():
        return _attend_under_transforms(tensors, options)
    if options.mods is not None:
        return tuple(mod_attention_op(*flatten(MOD_FORWARD, tensors, options)))
    return tuple(attention_op(*flatten(FORWARD, tensors, options)))
