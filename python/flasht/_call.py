"""Turns PyTorch tensors into one call of the C library."""

import operator
import os
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from flasht import _library, _nvrtc
from flasht._library import InvalidError, Problem, UnsupportedError

Causal = bool | Literal["bottom_right", "top_left"]
Schedule = str | Mapping[str, str | int] | None
Arrays = dict[str, Tensor]  # by the name of the problem's field

_DTYPES = {torch.float16: _library.FP16, torch.bfloat16: _library.BF16}
_MASKS: dict[object, int] = {
    False: _library.CAUSAL_NONE,
    True: _library.CAUSAL_BOTTOM_RIGHT,
    "bottom_right": _library.CAUSAL_BOTTOM_RIGHT,
    "top_left": _library.CAUSAL_TOP_LEFT,
}

_nvrtc.preload(torch.version.cuda)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, not a torch.Tensor")


def check_inputs(q: Tensor, k: Tensor, v: Tensor, axes: tuple[str, ...]) -> None:
    layout = f"[{', '.join(axes)}]"
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, tensor)
        if tensor.dim() != len(axes):
            raise InvalidError(f"{name} has shape {tuple(tensor.shape)}: it must be {layout}")
        if tensor.dtype != q.dtype or tensor.device != q.device:
            raise InvalidError(
                f"{name} is {tensor.dtype} on {tensor.device}, and q is {q.dtype} on {q.device}: they must match"
            )
    if q.dtype not in _DTYPES:
        raise UnsupportedError(f"{q.dtype} is not supported: convert to torch.float16 or torch.bfloat16")
    if k.shape[:-1] != v.shape[:-1] or k.shape[:-3] != q.shape[:-3] or k.shape[-1] != q.shape[-1]:
        raise InvalidError(
            f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} do not fit: in {layout}, "
            "k may differ from q only in length and heads, and v from k only in dim"
        )


def describe(
    causal: Causal, scale: float | None, window: tuple[int, int], chunk: int, softcap: float, schedule: Schedule
) -> Problem:
    """A problem with everything but its sizes and pointers."""
    problem = _library.new_problem()
    mask = _MASKS.get(causal.lower().replace("-", "_") if isinstance(causal, str) else causal)
    if mask is None:
        raise InvalidError(f"causal is {causal!r}: it must be False, True, 'bottom_right' or 'top_left'")
    problem.causal, problem.softcap = mask, float(softcap)
    if scale is not None:
        problem.scale = float(scale)

    if not isinstance(window, tuple | list) or len(window) != 2:
        raise InvalidError(f"window is {window!r}: it must be (left, right), with -1 for an unbounded side")
    # ctypes would wrap a larger integer round silently.
    sizes = (max(-1, min(operator.index(size), 2**62)) for size in (*window, chunk))
    problem.window_left, problem.window_right, problem.chunk = sizes

    if isinstance(schedule, Mapping):
        schedule = ",".join(f"{name}={value}" for name, value in schedule.items())
    if not isinstance(schedule, str | None):
        raise TypeError(f"schedule is a {type(schedule).__name__}, not a string or a mapping")
    problem.schedule = schedule.encode() if schedule else None
    return problem


def small_array(name: str, values: Tensor | None, dtype: torch.dtype, q: Tensor, *shapes: tuple[int, ...]) -> Arrays:
    if values is None:
        return {}
    require_tensor(name, values)
    if values.shape not in shapes or values.device != q.device:
        raise InvalidError(
            f"{name} is {tuple(values.shape)} on {values.device}: "
            f"it must be {' or '.join(map(str, shapes))} on {q.device}"
        )
    if values.is_floating_point() and not dtype.is_floating_point:
        raise InvalidError(f"{name} is {values.dtype}: it must hold integers")
    return {name: values.to(dtype).contiguous()}


def _locate(tensor: Tensor) -> tuple[int, int]:
    """The GPU that holds a tensor, and PyTorch's current stream there."""
    if tensor.is_cuda:
        return tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream
    if tensor.is_cpu and os.environ.get("FLASHT_HOST_TENSORS") == "1":  # for the emulator; a real driver refuses them
        return 0, 0
    raise InvalidError(f"the tensors are on {tensor.device}: move them to a CUDA device")


def _readable(tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it in place, or else a dense copy."""
    *outer, inner = tensor.stride()
    aligned = all(stride % 8 == 0 or size == 1 for stride, size in zip(outer, tensor.shape, strict=False))
    if inner == 1 and aligned and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _view(tensor: Tensor) -> _library.Tensor:
    return _library.Tensor(tensor.data_ptr(), *(0, *tensor.stride())[-4:-1])


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _run(
    problem: Problem, return_lse: bool, q: Tensor, k: Tensor, v: Tensor, *_: Tensor
) -> tuple[Tensor, Tensor | None]:
    problem.device, stream = _locate(q)
    workspace_bytes = _library.prepare(problem).workspace_bytes
    q, k, v = _readable(q), _readable(k), _readable(v)
    *batch, length, heads, _dim = q.shape
    out = q.new_empty((*batch, length, heads, v.shape[-1]))
    lse = q.new_empty((*batch, heads, length), dtype=torch.float32) if return_lse else None
    workspace = q.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    problem.q, problem.k, problem.v, problem.out, problem.lse = _view(q), _view(k), _view(v), _view(out), _address(lse)
    _library.forward(problem, _address(workspace), workspace_bytes, stream)
    return out, lse


class _ForwardOnly(torch.autograd.Function):
    """Keeps the result in the autograd graph, so that training fails loudly instead of losing gradients."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        return _run(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise UnsupportedError("FlashT has no backward pass: use another attention for training")


def forward(
    problem: Problem,
    inputs: tuple[Tensor, Tensor, Tensor],
    lengths: Arrays,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    return_lse: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    """Takes a problem whose batch and lengths are set."""
    q, _, v = inputs
    problem.dtype = _DTYPES[q.dtype]
    problem.heads, problem.head_dim, problem.kv_heads, problem.value_dim = *q.shape[-2:], *v.shape[-2:]
    arrays = (
        lengths
        | small_array("alibi_slopes", alibi_slopes, torch.float32, q, (problem.heads,), (problem.batch, problem.heads))
        | small_array("sinks", sinks, torch.float32, q, (problem.heads,))
    )
    for name, array in arrays.items():
        setattr(problem, name, array.data_ptr())
    if alibi_slopes is not None and alibi_slopes.dim() == 2:
        problem.alibi_batch_stride = problem.heads

    tensors = (*inputs, *arrays.values())
    tracked = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    run: Any = _ForwardOnly.apply if tracked else _run
    out, lse = run(problem, return_lse, *tensors)
    return (out, lse) if return_lse else out
