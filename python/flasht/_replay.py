"""Remembers forward calls by their arguments' layouts, so that a repeated one only fills in its pointers."""

import ctypes
from collections.abc import Hashable
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from flasht import _launch, _library, _problem
from flasht._launch import Launch, Tensors
from flasht._library import Problem
from flasht._options import Options

MOST_REMEMBERED = 1024
_Words = ctypes.c_uint64 * (ctypes.sizeof(Problem) // 8)
copy_as_words = _Words.from_buffer_copy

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
        problem = copy_as_words(self._problem)
        for place, tensor in zip(self._places, tensors):  # noqa: B905
            problem[place] = tensor.data_ptr()
        return problem

    def run(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Takes q first. Returns the results in the order of _launch.new_results."""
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


def signature(inputs: Tensors, options: Options, count: int) -> Hashable:
    """Everything that the checks and the problem depend on."""
    parts: list[Hashable] = [options, count, "cache_seqlens" in inputs and _problem.is_latent(inputs)]
    for name, x in inputs.items():
        parts += name, x.shape, x.stride(), x.dtype, x.get_device(), x.data_ptr() % 16, x.is_neg()
    return tuple(parts)


def find(inputs: Tensors, options: Options, count: int) -> Call | None:
    try:
        return _calls.get(signature(inputs, options, count))
    except RuntimeError:  # a sparse or nested tensor, which the checks will name
        return None


def forward(inputs: Tensors, options: Options, count: int) -> tuple[Tensor, ...]:
    """Takes inputs that have been checked and converted."""
    inputs = _launch.with_readable_scores(inputs)
    if call := find(inputs, options, count):
        return call.run(tuple(inputs.values()))
    results = _launch.new_results(inputs, options, count)
    launch = _launch.run(inputs, results, options)
    if count == _launch.FOR_GRADIENTS:  # afterwards, so that a mistake in the call itself is named as such
        _launch.require_backward_pass(inputs, options)
    if launch:
        if len(_calls) >= MOST_REMEMBERED:
            _calls.clear()
        _calls[signature(inputs, options, count)] = Call(launch, inputs, results)
    return tuple(results.values())
