"""The two passes apart, for other libraries' low-level functions, whose callers keep what lies between."""

import torch
from torch import Tensor

from flasht import _dropout, _launch, _ops, _problem, _torch
from flasht._convert import require_tensors
from flasht._launch import Tensors
from flasht._library import InvalidError
from flasht._options import Options


def given(**tensors: Tensor | None) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def forward(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, the LSE, and dropout's state, which has two numbers as the originals' does."""
    q = tensors["q"]
    state = _dropout.new_seed(q.device).repeat(2) if options.dropout > 0 else q.new_empty(2, dtype=torch.int64)
    out, lse = repeat(tensors, options, state)
    return out, lse, state


def repeat(tensors: Tensors, options: Options, state: Tensor) -> tuple[Tensor, Tensor]:
    seed = {"dropout_seed_pointer": state[:1]} if options.dropout > 0 else {}
    out, lse = _torch.attend(tensors | seed, options, "cache_seqlens" in tensors, True)
    return out, lse


def _as_written(lse: Tensor, q: Tensor) -> Tensor:
    """The originals read its memory and not its strides, so some callers hand it back transposed."""
    shape = _problem.lse_shape(q)
    if lse.dim() > 1 and not lse.is_contiguous() and lse.mT.shape == shape and lse.mT.is_contiguous():
        lse = lse.mT
    if lse.shape != shape:
        raise InvalidError(f"softmax_lse is {tuple(lse.shape)}: it must be {shape}")
    return lse.masked_fill(lse == torch.inf, -torch.inf)


def backward(tensors: Tensors, targets: Tensors, options: Options, state: Tensor | None) -> list[Tensor]:
    """Takes the forward pass's tensors, with out, lse and d_out. Writes those of d_q, d_k and d_v that are given."""
    require_tensors(tensors | targets)
    tensors = _torch.with_small_arrays_converted(tensors | {"lse": _as_written(tensors["lse"], tensors["q"])}, options)
    if options.dropout > 0:
        if state is None:
            raise InvalidError("dropout needs rng_state, as the forward pass returned it")
        tensors["dropout_seed_pointer"] = state.view(torch.int64)[:1]
    for name in ("out", "d_out"):
        _problem.require_shape(name, tensors[name], (*tensors["q"].shape[:-1], tensors["v"].shape[-1]))
    for name, target in targets.items():
        _problem.require_shape(name, target, tuple(tensors[name.removeprefix("d_")].shape))
    with torch.no_grad():
        is_direct = len(targets) == 3 and _ops.is_plain(*tensors.values(), *targets.values())
        if is_direct and all(_launch.has_readable_rows(x) and x.dtype == tensors["q"].dtype for x in targets.values()):
            deterministic = options.deterministic or torch.are_deterministic_algorithms_enabled()
            _launch.run(tensors, targets, options._replace(deterministic=deterministic))
            return [targets[name] for name in ("d_q", "d_k", "d_v")]
        found = _ops.backward_op(*_ops.flatten_backward(tensors, options, False))
        pairs = zip(("d_q", "d_k", "d_v"), found, strict=False)
        return [targets[name].copy_(gradient) if name in targets else gradient for name, gradient in pairs]
