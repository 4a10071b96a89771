"""Runs the C library on real PyTorch tensors: copies what the kernels cannot read, and allocates the rest."""

import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from flasht import _library, _nvrtc, _problem
from flasht._library import InvalidError, Problem
from flasht._options import Options

Tensors = dict[str, Tensor]  # by the name of the problem's field

# How many of its results a forward call makes.
OUT, WITH_LSE, FOR_GRADIENTS = 1, 2, 3

_nvrtc.preload(torch.version.cuda)

# The public way builds a Stream object at each call.
_current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def locate(tensor: Tensor) -> tuple[int, int]:
    """The GPU that holds a tensor, and PyTorch's current stream there."""
    if tensor.is_cuda:
        index = tensor.get_device()
        return index, _current_stream(index)
    if tensor.is_cpu and os.environ.get("FLASHT_HOST_TENSORS") == "1":  # for the emulator; a real driver refuses them
        return 0, 0
    raise InvalidError(f"the tensors are on {tensor.device}: move them to a CUDA device")


def stream_finder(tensor: Tensor) -> Callable[[], int]:
    return partial(_current_stream, tensor.get_device()) if tensor.is_cuda else int


def has_readable_rows(tensor: Tensor) -> bool:
    *outer, inner = tensor.stride()
    address = tensor.data_ptr()  # autograd may pass a gradient of zeros that has none
    if inner != 1 or not address or address % 16 or tensor.is_neg():
        return False
    if not any(outer) and tensor.numel() > tensor.shape[-1]:  # the library takes these for strides that were not set
        return False
    piece = 16 // tensor.element_size()
    if not (outer[0] | outer[1] | outer[-1]) % piece:
        return True
    return all(stride % piece == 0 or size == 1 for stride, size in zip(outer, tensor.shape, strict=False))


def unexpanded(scores: Tensor, axes: int) -> Tensor:
    """Keeps one entry of each of the first axes along which it only repeats."""
    for axis in range(axes):
        if scores.stride(axis) == 0 and scores.shape[axis] > 1:
            scores = scores.narrow(axis, 0, 1)
    return scores


def _readable_scores(scores: Tensor, dtype: torch.dtype) -> Tensor:
    """Copies no element twice, unless it repeats along the keys, which the kernels do not broadcast."""
    keys_are_adjacent = scores.dim() == 0 or scores.stride(-1) == 1 or scores.shape[-1] == 1
    if keys_are_adjacent and scores.dtype == dtype and not scores.is_neg():
        return scores
    stored = unexpanded(scores, scores.dim() - 1)
    span = 1 + sum((size - 1) * stride for size, stride in zip(stored.shape, stored.stride(), strict=True))
    if keys_are_adjacent and 0 < span < stored.numel():  # its rows overlap, as those of a relative bias may
        return _readable_scores(scores.as_strided((span,), (1,)), dtype).as_strided(scores.shape, scores.stride())
    return stored.new_empty(stored.shape, dtype=dtype).copy_(stored).expand(scores.shape)


def with_readable_scores(inputs: Tensors) -> Tensors:
    for name in _problem.SCORES.intersection(inputs):
        dtype = inputs[name].dtype
        if name == "bias" and (dtype != inputs["q"].dtype or dtype == torch.float8_e4m3fn):
            dtype = torch.float32
        inputs = inputs | {name: _readable_scores(inputs[name], dtype)}
    return inputs


def readable(name: str, tensor: Tensor) -> Tensor:
    """The tensor itself if the kernels can read it in place, or else a dense copy. Scores must be readable already."""
    if name in _problem.ROWS:
        return tensor if has_readable_rows(tensor) else tensor.clone(memory_format=torch.contiguous_format)
    tensor = tensor.resolve_neg()
    if name == "page_table" and tensor.dim() == 2 and tensor.stride(1) == 1:
        return tensor
    return tensor if name in _problem.DESCALES or name in _problem.SCORES else tensor.contiguous()


class Launch(NamedTuple):
    problem: Problem
    workspace_bytes: int


def run(inputs: Tensors, results: Tensors, options: Options) -> Launch | None:
    """Returns the launch if it read every input in place."""
    q = inputs["q"]
    device, stream = locate(q)
    tensors = {name: readable(name, tensor) for name, tensor in inputs.items()} | results
    problem = _problem.describe(tensors, options)
    # An empty tensor has no address, so the library would take it for absent.
    if q.numel() == 0 and tensors.get("new_k", q).numel() == 0:
        for result in results.values():
            result.zero_()
        return None
    problem.device = device
    launch = Launch(problem, _library.prepare(problem).workspace_bytes)
    workspace = q.new_empty(launch.workspace_bytes, dtype=torch.uint8)
    _library.launch(problem, workspace.data_ptr(), launch.workspace_bytes, stream)
    copied = [name for name, tensor in inputs.items() if tensors[name] is not tensor]
    for name in {"k", "v"}.intersection(copied) if "new_k" in inputs else ():
        inputs[name].copy_(tensors[name])
    return None if copied else launch


def new_out(q: Tensor, v: Tensor, options: Options) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=getattr(torch, _problem.out_dtype_name(q, options)))


def new_lse(q: Tensor) -> Tensor:
    return q.new_empty(_problem.lse_shape(q), dtype=torch.float32)


def new_residual(out: Tensor) -> Tensor:
    return out.new_empty(out.shape, dtype=torch.int8)


def new_results(inputs: Tensors, options: Options, count: int) -> Tensors:
    results = {"out": new_out(inputs["q"], inputs["v"], options)}
    if count >= WITH_LSE:
        results["lse"] = new_lse(inputs["q"])
    if count >= FOR_GRADIENTS:
        results["out_residual"] = new_residual(results["out"])
    return results


# Asking takes milliseconds, and lengths do not change the answer.
_with_backward_pass: set[Hashable] = set()


def require_backward_pass(inputs: Tensors, options: Options) -> None:
    q, deterministic = inputs["q"], options.deterministic or torch.are_deterministic_algorithms_enabled()
    of_bias = "bias" in inputs and inputs["bias"].requires_grad
    features = options.causal, options.window_left, options.window_right, options.chunk, options.softcap > 0
    tensors = q.device, q.shape[-1], inputs["v"].shape[-1], *((name, x.dtype) for name, x in inputs.items())
    learned = [name for name in _problem.SCORE_TABLES if name in inputs and inputs[name].requires_grad]
    mods = options.mods and (options.mods.mask_mod, options.mods.score_mod, *learned)
    kind = *tensors, *features, options.dropout > 0, options.backward_schedule, deterministic, of_bias, mods
    if kind in _with_backward_pass or q.numel() == 0:
        return
    problem = _problem.describe({name: readable(name, tensor) for name, tensor in inputs.items()}, options)
    problem.pass_, problem.device, problem.deterministic = _library.BACKWARD, locate(q)[0], deterministic
    problem.schedule = options.backward_schedule.encode()
    if of_bias and deterministic:
        problem.d_bias.data = problem.bias.data
    elif of_bias:
        problem.d_bias = problem.bias
    for name in learned:
        setattr(problem, f"d_{name}", problem.q.data)  # which is not read
    try:
        _library.require_support(problem)
    except _library.FlashTError as error:
        raise type(error)(f"this call needs gradients, outside torch.no_grad(), and has none: {error}") from None
    _with_backward_pass.add(kind)


def new_gradients(inputs: Tensors, of_bias: bool, of_tables: Sequence[bool] = ()) -> Tensors:
    """Those of the bias, the sinks and a score_mod's tables are empty if they are not wanted."""
    q, bias, sinks = inputs["q"], inputs.get("bias"), inputs.get("sinks")
    gradients = {f"d_{name}": q.new_empty(inputs[name].shape) for name in ("q", "k", "v")}
    gradients["d_bias"] = q.new_empty(bias.shape if of_bias and bias is not None else (0,), dtype=torch.float32)
    gradients["d_sinks"] = q.new_empty((0,) if sinks is None else sinks.shape, dtype=torch.float32)
    for name, is_wanted in zip(_problem.SCORE_TABLES, of_tables, strict=False):
        gradients[f"d_{name}"] = q.new_zeros(inputs[name].shape if is_wanted else (0,), dtype=torch.float32)
    return gradients


def _longest_rows(offsets: Tensor, total: int) -> int:
    """max_seqlen is only a hint, so it cannot size a result. Nothing can be read while a graph is captured."""
    if offsets.numel() < 2 or (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        return total
    return min(max(int(offsets.diff().max()), 0), total)


def backward(inputs: Tensors, options: Options, of_bias: bool, of_tables: Sequence[bool] = ()) -> Tensors:
    inputs = with_readable_scores(inputs)
    gradients = new_gradients(inputs, of_bias, of_tables)
    results = {name: tensor for name, tensor in gradients.items() if name in _problem.ROWS or tensor.numel()}
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    if "d_bias" in results and options.deterministic:  # atomic sums over a broadcast axis have no fixed order
        if "cu_seqlens_q" in inputs and inputs["bias"].shape[2] == 1 and not _problem.covered(inputs, 2, 1):
            options = options._replace(longest_q=_longest_rows(inputs["cu_seqlens_q"], inputs["q"].shape[0]))
        problem = _problem.describe({name: readable(name, tensor) for name, tensor in inputs.items()}, options)
        whole = (problem.batch, problem.heads, problem.q_length, problem.kv_length)
        results["d_bias"] = results["d_bias"].new_empty(whole)
    if "d_bias" in results:
        results["d_bias"].zero_()
    run(inputs, results, options)
    if results.get("d_bias", gradients["d_bias"]) is not gradients["d_bias"]:
        gradients["d_bias"].copy_(results["d_bias"].sum_to_size(gradients["d_bias"].shape))
    return gradients
