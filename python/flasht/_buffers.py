"""Forward calls into memory that the caller owns. Once warm they allocate, convert and compile nothing."""

import ctypes
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flasht import _launch, _library, _ops, _problem, _replay, _torch
from flasht._convert import PLAIN_TYPES, require_tensors
from flasht._launch import Tensors
from flasht._library import InvalidError, Problem, UnsupportedError
from flasht._options import Options
from flasht._plan import Plan

_PLAN, _PLAN_BYTES = Problem.plan.offset // 8, Problem.plan_bytes.offset // 8


class Sizing:
    """Stands in for a workspace. A call that gets one only prepares, for its sizes and all smaller ones."""

    workspace_bytes = 0


class Noting:
    """Stands in for a workspace too. A call that gets one only leaves its arguments here."""

    tensors: Tensors
    options: Options


class Buffers(NamedTuple):
    results: Tensors  # out and lse, where given
    workspace: Tensor | Sizing | Noting | None
    plan: Plan | None


def check_results(given: Tensors, wanted: Tensors) -> None:
    """Takes the shapes and dtypes from `wanted`."""
    require_tensors(given)
    for name, found in given.items():
        like = wanted[name]
        if found.shape != like.shape or found.dtype != like.dtype or found.device != like.device:
            raise InvalidError(
                f"{name} is {tuple(found.shape)}, {found.dtype} on {found.device}: "
                f"it must be {tuple(like.shape)}, {like.dtype} on {like.device}"
            )


def refuse_gradients(*tensors: Tensor) -> None:
    if _ops.is_tracked(*tensors):
        raise UnsupportedError("a call with out= has no gradient: call it under torch.no_grad(), or leave out= away")


def _wanted_results(tensors: Tensors, options: Options, with_lse: bool) -> Tensors:
    """They have one element of memory each."""
    q = tensors["q"]
    dtype = getattr(torch, _problem.out_dtype_name(q, options))
    wanted = {"out": q.new_empty((), dtype=dtype).expand(*q.shape[:-1], tensors["v"].shape[-1])}
    return wanted | {"lse": q.new_empty((), dtype=torch.float32).expand(_problem.lse_shape(q))} if with_lse else wanted


def _check_workspace(workspace: object, q: Tensor) -> None:
    if workspace is None:
        return
    if not isinstance(workspace, Tensor) or workspace.device != q.device or not workspace.is_contiguous():
        raise InvalidError(f"workspace must be a contiguous tensor on {q.device}: flasht.prepare gives its bytes")


class _Call:
    """What stays the same among calls whose tensors have the same layouts."""

    def __init__(self, problem: Problem, names: Sequence[str], results: Tensors, q: Tensor) -> None:
        info = _library.prepare(problem)
        self._problem, self._workspace_bytes = problem, info.workspace_bytes
        self._plan_bytes = info.plan_bytes if problem.plan else 0
        problem.plan = None
        self._places = [getattr(Problem, name).offset // 8 for name in (*names, *results)]
        self._planned_places = [getattr(Problem, name).offset // 8 for name in names if name in _problem.INTEGERS]
        self._results = [(name, x.shape, x.dtype) for name, x in results.items()]
        self._stream = _launch.stream_finder(q)

    def _add_plan(self, problem: "ctypes.Array[ctypes.c_uint64]", plan: Plan, q: Tensor, stream: int) -> None:
        def make(buffer: Tensor) -> None:
            problem[_PLAN] = buffer.data_ptr()
            _library.plan(problem, stream)

        problem[_PLAN_BYTES] = self._plan_bytes
        kind = self, *[problem[place] for place in self._planned_places]
        problem[_PLAN] = plan._for_kind(kind, self._plan_bytes, q, make).data_ptr()

    def run(self, tensors: Tensors, buffers: Buffers) -> Sequence[Tensor]:
        q, given, stream = tensors["q"], buffers.results, self._stream()
        results = [
            given[name] if name in given else q.new_empty(shape, dtype=dtype) for name, shape, dtype in self._results
        ]
        problem = _replay.copy_as_words(self._problem)
        for place, tensor in zip(self._places, (*tensors.values(), *results), strict=True):
            problem[place] = tensor.data_ptr()
        if self._plan_bytes and buffers.plan:
            self._add_plan(problem, buffers.plan, q, stream)
        workspace = buffers.workspace
        if not isinstance(workspace, Tensor):
            workspace = q.new_empty(self._workspace_bytes, dtype=torch.uint8)
        _library.forward(problem, workspace.data_ptr(), workspace.nbytes, stream)
        _ops.mark_changed(*given.values(), *((tensors["k"], tensors["v"]) if "new_k" in tensors else ()))
        return results


_calls: dict[Hashable, _Call] = {}


def _as_kernels_read(tensors: Tensors, options: Options) -> Tensors:
    tensors = _launch.with_readable_scores(_torch.with_small_arrays_converted(tensors, options))
    return {name: _launch.readable(name, tensor) for name, tensor in tensors.items()}


def _new_call(tensors: Tensors, options: Options, with_lse: bool, buffers: Buffers) -> _Call | None:
    """There is none if something must be copied."""
    q, given = tensors["q"], buffers.results
    wanted = _wanted_results(tensors, options, with_lse)
    check_results(given, wanted)
    if _torch.padding_step(tensors, options) or options.dropout > 0 or any(x.numel() == 0 for x in tensors.values()):
        return None
    if "qv" in tensors and q.dtype == torch.float8_e4m3fn:
        return None
    read = _as_kernels_read(tensors, options) | {name: _launch.readable(name, x) for name, x in given.items()}
    if any(read[name].data_ptr() != x.data_ptr() for name, x in (tensors | given).items()):
        return None
    problem = _problem.describe(read, options)
    problem.device = _launch.locate(q)[0]
    problem.plan = q.data_ptr() if buffers.plan else None  # which is not read
    return _Call(problem, tuple(tensors), wanted, q)


def _find_call(tensors: Tensors, options: Options, with_lse: bool, buffers: Buffers) -> _Call | None:
    everything = tensors | buffers.results
    if isinstance(buffers.workspace, Tensor):
        everything["workspace"] = buffers.workspace
    if any(type(x) not in PLAIN_TYPES or x.layout != torch.strided or x.is_nested for x in everything.values()):
        return None
    if not _ops.is_plain(*everything.values()) or _ops.is_tracked(*everything.values()):
        return None
    if torch.is_autocast_enabled(tensors["q"].device.type):
        return None
    signature = _replay.signature(everything, options, 2 * with_lse + (buffers.plan is None))
    if call := _calls.get(signature):
        return call
    _problem.check_rows(tensors)
    _check_workspace(buffers.workspace, tensors["q"])
    if call := _new_call(tensors, options, with_lse, buffers):
        if len(_calls) >= _replay.MOST_REMEMBERED:
            _calls.clear()
        _calls[signature] = call
    return call


def _with_whole_queries(tensors: Tensors) -> Tensors:
    if "qv" not in tensors:
        return tensors
    require_tensors(tensors)
    _problem.check_rows(tensors)
    whole = {name: tensor for name, tensor in tensors.items() if name != "qv"}
    return whole | {"q": torch.cat([tensors["qv"], tensors["q"]], -1)}


def _prepare(tensors: Tensors, options: Options) -> int:
    require_tensors(tensors)
    _problem.check_rows(tensors)
    step = _torch.padding_step(tensors, options)
    if step or tensors["q"].dtype == torch.float8_e4m3fn:
        tensors = _with_whole_queries(tensors)
    tensors = _torch.padded(tensors, step) if step else tensors
    if any(x.numel() == 0 for x in tensors.values()):
        raise InvalidError("a tensor is empty: prepare with the largest sizes that will come")
    problem = _problem.describe(_as_kernels_read(tensors, options), options)
    problem.device = _launch.locate(tensors["q"])[0]
    return _library.prepare_up_to(problem).workspace_bytes


def attend(tensors: Tensors, options: Options, cached: bool, with_lse: bool, buffers: Buffers) -> Sequence[Any]:
    if not (buffers.plan is None or isinstance(buffers.plan, Plan)):
        raise TypeError(f"plan is a {type(buffers.plan).__name__}, not a flasht.Plan")
    if isinstance(buffers.workspace, Noting):
        buffers.workspace.tensors, buffers.workspace.options = tensors, options
        return None, None
    if isinstance(buffers.workspace, Sizing):
        buffers.workspace.workspace_bytes = _prepare(tensors, options)
        return None, None
    if not is_compiling() and (call := _find_call(tensors, options, with_lse, buffers)):
        return call.run(tensors, buffers)
    if buffers.results:
        require_tensors({**tensors, **buffers.results})
        refuse_gradients(*tensors.values(), *buffers.results.values())
    results = _torch.attend(_with_whole_queries(tensors), options, cached, with_lse)
    found = dict(zip(("out", "lse"), results, strict=False))
    check_results(buffers.results, found)
    return [buffers.results[name].copy_(x) if name in buffers.results else x for name, x in found.items()]
