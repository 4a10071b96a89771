"""Attention on PyTorch tensors."""

import operator
import os
from collections.abc import Mapping
from typing import Any, Literal, NoReturn, overload

from flasht import _library, _nvrtc
from flasht._library import InvalidError, UnsupportedError

try:
    import torch
except ModuleNotFoundError as error:
    raise ImportError("flasht needs PyTorch: pip install torch") from error

Causal = bool | Literal["bottom_right", "top_left"]
Schedule = str | Mapping[str, str | int] | None

_DTYPES = {torch.float16: _library.FP16, torch.bfloat16: _library.BF16}
_MASKS: dict[object, int] = {
    False: _library.CAUSAL_NONE,
    True: _library.CAUSAL_BOTTOM_RIGHT,
    "bottom_right": _library.CAUSAL_BOTTOM_RIGHT,
    "top_left": _library.CAUSAL_TOP_LEFT,
}

_nvrtc.preload(torch.version.cuda)


def _check_tensors(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, not a torch.Tensor")
        if tensor.dim() != 4:
            raise InvalidError(f"{name} has shape {tuple(tensor.shape)}: it must be [batch, length, heads, dim]")
        if tensor.dtype != q.dtype or tensor.device != q.device:
            raise InvalidError(
                f"{name} is {tensor.dtype} on {tensor.device}, and q is {q.dtype} on {q.device}: they must match"
            )
    if q.dtype not in _DTYPES:
        raise UnsupportedError(f"{q.dtype} is not supported: convert to torch.float16 or torch.bfloat16")
    if k.shape[:3] != v.shape[:3] or k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        raise InvalidError(
            f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} do not fit: in [batch, length, heads, dim],"
            " k shares batch and dim with q, and batch, length and heads with v"
        )


def _mask_of(causal: Causal) -> int:
    mask = _MASKS.get(causal.lower().replace("-", "_") if isinstance(causal, str) else causal)
    if mask is None:
        raise InvalidError(f"causal is {causal!r}: it must be False, True, 'bottom_right' or 'top_left'")
    return mask


def _schedule_text(schedule: Schedule) -> bytes | None:
    if isinstance(schedule, Mapping):
        schedule = ",".join(f"{name}={value}" for name, value in schedule.items())
    if not isinstance(schedule, str | None):
        raise TypeError(f"schedule is a {type(schedule).__name__}, not a string or a mapping")
    return schedule.encode() if schedule else None


def _set_window(problem: _library.Problem, window: tuple[int, int], chunk: int) -> None:
    if not isinstance(window, tuple | list) or len(window) != 2:
        raise InvalidError(f"window is {window!r}: it must be (left, right), with -1 for an unbounded side")
    # ctypes would wrap a larger integer round silently.
    sizes = (max(-1, min(operator.index(size), 2**62)) for size in (*window, chunk))
    problem.window_left, problem.window_right, problem.chunk = sizes


def _per_head(name: str, values: torch.Tensor | None, q: torch.Tensor, per_batch: bool) -> torch.Tensor | None:
    """As dense float32."""
    if values is None:
        return None
    if not isinstance(values, torch.Tensor):
        raise TypeError(f"{name} is a {type(values).__name__}, not a torch.Tensor")
    shapes = [(q.shape[2],), (q.shape[0], q.shape[2])] if per_batch else [(q.shape[2],)]
    if values.shape not in shapes or values.device != q.device:
        raise InvalidError(
            f"{name} is {tuple(values.shape)} on {values.device}: "
            f"it must be {' or '.join(map(str, shapes))} on {q.device}"
        )
    return values.float().contiguous()


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _locate(tensor: torch.Tensor) -> tuple[int, int]:
    """The GPU that holds a tensor, and PyTorch's current stream there."""
    if tensor.is_cuda:
        return tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream
    if tensor.is_cpu and os.environ.get("FLASHT_HOST_TENSORS") == "1":  # for the emulator; a real driver refuses them
        return 0, 0
    raise InvalidError(f"the tensors are on {tensor.device}: move them to a CUDA device")


def _readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if the kernels can read it in place, or else a dense copy."""
    *outer, inner = tensor.stride()
    aligned = all(stride % 8 == 0 or size == 1 for stride, size in zip(outer, tensor.shape, strict=False))
    if inner == 1 and aligned and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _view(tensor: torch.Tensor) -> _library.Tensor:
    return _library.Tensor(tensor.data_ptr(), *tensor.stride()[:3])


def _forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    slopes: torch.Tensor | None,
    sinks: torch.Tensor | None,
    problem: _library.Problem,
    return_lse: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    problem.device, stream = _locate(q)
    problem.dtype = _DTYPES[q.dtype]
    problem.batch, problem.q_length, problem.heads, problem.head_dim = q.shape
    _, problem.kv_length, problem.kv_heads, problem.value_dim = v.shape
    problem.alibi_slopes, problem.sinks = _address(slopes), _address(sinks)
    problem.alibi_batch_stride = problem.heads if slopes is not None and slopes.dim() == 2 else 0
    workspace_bytes = _library.prepare(problem).workspace_bytes

    q, k, v = _readable(q), _readable(k), _readable(v)
    out = q.new_empty((*q.shape[:3], v.shape[3]))
    lse = q.new_empty((q.shape[0], q.shape[2], q.shape[1]), dtype=torch.float32) if return_lse else None
    workspace = q.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    problem.q, problem.k, problem.v, problem.out = _view(q), _view(k), _view(v), _view(out)
    problem.lse = _address(lse)
    _library.forward(problem, _address(workspace), workspace_bytes, stream)
    return out, lse


class _ForwardOnly(torch.autograd.Function):
    """Keeps the result in the autograd graph, so that training fails loudly instead of losing gradients."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        return _forward(*arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> NoReturn:
        raise UnsupportedError("flasht.attention has no backward pass: use another attention for training")


@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: Causal = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    *,
    window: tuple[int, int] = ...,
    chunk: int = ...,
    softcap: float = ...,
    alibi_slopes: torch.Tensor | None = ...,
    sinks: torch.Tensor | None = ...,
    schedule: Schedule = ...,
) -> torch.Tensor: ...


@overload
def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: Causal = ...,
    scale: float | None = ...,
    *,
    return_lse: Literal[True],
    window: tuple[int, int] = ...,
    chunk: int = ...,
    softcap: float = ...,
    alibi_slopes: torch.Tensor | None = ...,
    sinks: torch.Tensor | None = ...,
    schedule: Schedule = ...,
) -> tuple[torch.Tensor, torch.Tensor]: ...


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    causal: Causal = False,
    scale: float | None = None,
    return_lse: bool = False,
    *,
    window: tuple[int, int] = (-1, -1),
    chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    schedule: Schedule = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """softmax(scale q k^T) v, on the current stream.

    Args:
        q: [batch, q_length, heads, dim], float16 or bfloat16. dim is a multiple of 8, up to 256.
        k: [batch, kv_length, kv_heads, dim], where kv_heads divides heads.
        v: [batch, kv_length, kv_heads, value_dim].
        causal: True aligns the mask bottom right, as FlashAttention does; "top_left" is PyTorch's is_causal.
        scale: any finite number; dim ** -0.5 by default.
        return_lse: also return each row's log-sum-exp, float32 [batch, heads, q_length].
        window: how many keys to keep (left, right) of a row's own position; a negative side is unbounded.
        chunk: if not 0, a row sees only the chunk of that many keys that holds its own position.
        softcap: if not 0, each scaled score s becomes softcap * tanh(s / softcap).
        alibi_slopes: [heads] or [batch, heads]; slope * distance is subtracted from each score.
        sinks: [heads] logits that join the softmax's denominator and have no value.
        schedule: overrides, such as {"block_size": "128x64", "max": "lazy"}, or the same as name=value text.

    Returns:
        [batch, q_length, heads, value_dim], or that and the log-sum-exp. A row that sees no key gives 0 and -inf.
    """
    _check_tensors(q, k, v)
    problem = _library.new_problem()
    problem.causal = _mask_of(causal)
    problem.schedule = _schedule_text(schedule)
    if scale is not None:
        problem.scale = float(scale)
    _set_window(problem, window, chunk)
    problem.softcap = float(softcap)
    inputs = (q, k, v, _per_head("alibi_slopes", alibi_slopes, q, True), _per_head("sinks", sinks, q, False))
    tracked = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    run: Any = _ForwardOnly.apply if tracked else _forward
    out, lse = run(*inputs, problem, return_lse)
    return (out, lse) if return_lse else out
