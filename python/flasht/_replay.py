"""Remembers forward calls by their arguments' layouts, so that a repeated one only fills in its pointers."""

import ctypes
from collections.abc import Hashable

import torch
from torch import Tensor

from flasht import _launch, _library
from flasht._launch import Launch, Tensors
from flasht._library import Problem
from flasht._options import Options

_MOST_REMEMBERED = 1024
_Words = ctypes.c_uint64 * (ctypes.sizeof(Problem) // 8)


class Call:
    def __init__(self, launch: Launch, inputs: Tensors, results: Tensors) -> None:
        q, out = inputs["q"], results["out"]
        self._problem, self._workspace_bytes = launch
        self._places = [getattr(Problem, name).offset // 8 for name in (*inputs, *results)]
        like_q = q.shape == out.shape and q.dtype == out.dtype and q.is_contiguous()
        self._out_shape = None if like_q else tuple(out.shape)
        self._lse_shape = tuple(results["lse"].shape) if "lse" in results else None
        # Allocating costs half as much when it need not read a dtype.
        self._new_out = out.new_empty(0).new_empty
        self._new_floats = q.new_empty(0, dtype=torch.float32).new_empty
        self._new_bytes = q.new_empty(0, dtype=torch.uint8).new_empty
        self._stream = _launch.stream_finder(q)

    def run(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Takes q first. Returns out and perhaps the LSE."""
        out = self._new_out(*self._out_shape) if self._out_shape else torch.empty_like(inputs[0])
        results = (out, self._new_floats(*self._lse_shape)) if self._lse_shape else (out,)
        problem = _Words.from_buffer_copy(self._problem)
        for place, tensor in zip(self._places, inputs + results):  # noqa: B905
            problem[place] = tensor.data_ptr()
        size = self._workspace_bytes
        workspace = self._new_bytes(size) if size else None
        _library.forward(problem, 0 if workspace is None else workspace.data_ptr(), size, self._stream())
        return results


_calls: dict[Hashable, Call] = {}


def _signature(inputs: Tensors, options: Options, with_lse: bool) -> Hashable:
    """Everything that the checks and the problem depend on."""
    parts: list[Hashable] = [options, with_lse]
    for name, x in inputs.items():
        parts += name, x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16
    return tuple(parts)


def find(inputs: Tensors, options: Options, with_lse: bool) -> Call | None:
    return _calls.get(_signature(inputs, options, with_lse))


def forward(inputs: Tensors, options: Options, with_lse: bool) -> tuple[Tensor, ...]:
    """Takes inputs that have been checked and converted."""
    if call := find(inputs, options, with_lse):
        return call.run(tuple(inputs.values()))
    results = _launch.new_results(inputs, options, with_lse)
    if launch := _launch.run(inputs, results, options):
        if len(_calls) >= _MOST_REMEMBERED:
            _calls.clear()
        _calls[_signature(inputs, options, with_lse)] = Call(launch, inputs, results)
    return tuple(results.values())
