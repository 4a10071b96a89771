"""What it takes to compute one attention in several calls, each on a share of its rows and keys."""

from typing import Any

import torch
from torch import Tensor

from flasht import _attention, _buffers, _launch, _library, _ops, _problem, _torch
from flasht._convert import require_tensors
from flasht._launch import Tensors
from flasht._library import InvalidError, UnsupportedError
from flasht._options import Options


def describe_call(q: Tensor, k: Tensor, v: Tensor, **keywords: Any) -> tuple[Tensors, Options]:
    """The checked arguments of that call of `attention`, which is not made."""
    require_tensors({"q": q, "k": k, "v": v})
    noted = keywords["workspace"] = _buffers.Noting()
    _attention.attention(q, k, v, **keywords)
    require_tensors(noted.tensors)
    tensors = _torch.autocast(noted.tensors, False) if torch.is_autocast_enabled(q.device.type) else noted.tensors
    _problem.check_rows(tensors)
    return _torch.with_small_arrays_converted(tensors, noted.options), noted.options


def accumulate(
    running_out: Tensor, running_lse: Tensor, out: Tensor, lse: Tensor, residual: Tensor | None = None
) -> None:
    """Joins a result over further keys into a running one in float32, in place. It has no gradient.

    Args:
        running_out: float32, in the shape of out. What it holds does not matter where running_lse is -inf.
        running_lse: float32, in the shape of lse. Start it at -inf.
        out: the new result. It receives the joined one, rounded.
        lse: its log-sum-exp. It receives the joined one too.
        residual: int8, in the shape of out: what the rounding of out dropped, before the call and after it.
    """
    tensors = {"running_out": running_out, "running_lse": running_lse, "out": out, "lse": lse}
    tensors |= {} if residual is None else {"out_residual": residual}
    require_tensors(tensors)
    if _ops.is_tracked(*tensors.values()):
        raise UnsupportedError("accumulate has no gradient: call it under torch.no_grad(), or use merge")
    if out.dim() not in (3, 4):
        raise InvalidError(
            f"out has shape {tuple(out.shape)}: it must be [batch, length, heads, dim], or have no batch"
        )
    dtypes = {"out": out.dtype, "out_residual": torch.int8}
    wanted = {
        name: out.new_empty((), dtype=dtypes.get(name, torch.float32)).expand(
            _problem.lse_shape(out) if name.endswith("lse") else out.shape
        )
        for name in tensors
    }
    _buffers.check_results(tensors, wanted)
    problem = _library.new_problem()
    problem.dtype = _problem.require_half_dtype(out)
    problem.device, stream = _launch.locate(out)
    problem.batch, problem.q_length, problem.heads, problem.head_dim = (1, *out.shape)[-4:]
    # The copies must outlive the launch.
    dense = {name: x if name.endswith("out") and x.stride(-1) == 1 else x.contiguous() for name, x in tensors.items()}
    for name, x in dense.items():
        setattr(problem, name, _problem.rows_view(x) if name.endswith("out") else x.data_ptr())
    if out.numel():
        _library.accumulate(problem, stream)
    for name, x in tensors.items():
        if dense[name] is not x:
            x.copy_(dense[name])
    _ops.mark_changed(*tensors.values())


def attention_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, **options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v that come from these rows and keys, where the rows may have seen other keys too.

    `out` and `lse` are those over all the keys. The options are those of `attention`, without dropout.
    """
    tensors, described = describe_call(q, k, v, **options)
    if described.dropout > 0:
        raise UnsupportedError(
            "attention_backward cannot repeat the seed of dropout: use flasht.distributed, or the C API"
        )
    results = {"d_out": d_out, "out": out, "lse": lse}
    like_out = out.new_empty((), dtype=q.dtype).expand(*q.shape[:-1], v.shape[-1])
    like_lse = q.new_empty((), dtype=torch.float32).expand(_problem.lse_shape(q))
    _buffers.check_results(results, {"d_out": like_out, "out": like_out, "lse": like_lse})
    with torch.no_grad():
        found = _launch.backward(tensors | results, described, False)
    return found["d_q"], found["d_k"], found["d_v"]
