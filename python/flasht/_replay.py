"""Remembers forward calls by their arguments' layouts, so that a repeated one only fills in its pointers."""

import ctypes
from collections.abc import Hashable
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from flasht import _launch, _library
from flasht._launch import Launch, Tensors
from flasht._library import Problem
from flasht._options import Options

_MOST_REMEMBERED = 1024
_Words = ctypes.c_uint64 * (ctypes.sizeof(Problem) // 8)
_copy_as_words = _Words.from_buffer_copy

# These take half as long as the public ways to allocate, on the current device. A release may lack them.
try:
    _internals: Any = torch._C
    _current_device, _new_strided = _internals._cuda_getDevice, _internals._dynamo.guards._empty_strided_cuda
    _allocate, _free = _internals._cuda_cudaCachingAllocator_raw_alloc, _internals._cuda_cudaCachingAllocator_raw_delete
except AttributeError:
    _current_device = None


class Call:
    def __init__(self, launch: Launch, inputs: Tensors, results: Tensors) -> None:
        q = inputs["q"]
        self._problem, self._workspace_bytes = launch
        self._places = [getattr(Problem, name).offset // 8 for name in (*inputs, *results)]
        self._results = [(tuple(x.shape), x.stride(), x.dtype) for x in results.values()]
        self._stream = _launch.stream_finder(q)
        self._direct_device = q.get_device() if q.is_cuda and _current_device else None

    def _problem_for(self, tensors: tuple[Tensor, ...]) -> "ctypes.Array[ctypes.c_uint64]":
        problem = _copy_as_words(self._problem)
        for place, tensor in zip(self._places, tensors):  # noqa: B905
            problem[place] = tensor.data_ptr()
        return problem

    def run(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Takes q first. Returns out and perhaps the LSE."""
        size, stream = self._workspace_bytes, self._stream()
        if self._direct_device is None or self._direct_device != _current_device():
            q = inputs[0]
            results = tuple(q.new_empty_strided(shape, steps, dtype=dtype) for shape, steps, dtype in self._results)
            workspace = q.new_empty(size, dtype=torch.uint8)
            _library.forward(self._problem_for(inputs + results), workspace.data_ptr(), size, stream)
            return results
        results = tuple(starmap(_new_strided, self._results))
        address = size and _allocate(size, stream)
        try:
            _library.forward(self._problem_for(inputs + results), address, size, stream)
        finally:
            if address:
                _free(address)
        return results


_calls: dict[Hashable, Call] = {}


def _signature(inputs: Tensors, options: Options, with_lse: bool) -> Hashable:
    """Everything that the checks and the problem depend on."""
    parts: list[Hashable] = [options, with_lse]
    for name, x in inputs.items():
        parts += name, x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16, x.is_neg()
    return tuple(parts)


def find(inputs: Tensors, options: Options, with_lse: bool) -> Call | None:
    try:
        return _calls.get(_signature(inputs, options, with_lse))
    except RuntimeError:  # a sparse or nested tensor, which the checks will name
        return None


def forward(inputs: Tensors, options: Options, with_lse: bool) -> tuple[Tensor, ...]:
    """Takes inputs that have been checked and converted."""
    inputs = _launch.with_readable_scores(inputs)
    if call := find(inputs, options, with_lse):
        return call.run(tuple(inputs.values()))
    results = _launch.new_results(inputs, options, with_lse)
    if launch := _launch.run(inputs, results, options):
        if len(_calls) >= _MOST_REMEMBERED:
            _calls.clear()
        _calls[_signature(inputs, options, with_lse)] = Call(launch, inputs, results)
    return tuple(results.values())
