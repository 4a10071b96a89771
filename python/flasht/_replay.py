"""Remembers forward calls by their arguments' layouts, so that a repeated one only fills in its pointers."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from flasht import _launch, _problem
from flasht._launch import Launch, Tensors
from flasht._library import Problem
from flasht._options import Options

_MOST_REMEMBERED = 1024
_STRIDED = _problem.ROWS | _problem.SCORES


class _Call(NamedTuple):
    launch: Launch
    out_shape: torch.Size
    lse_shape: torch.Size | None


_calls: dict[Hashable, _Call] = {}


def signature(inputs: Tensors, options: Options, with_lse: bool) -> Hashable:
    """Everything that the checks and the problem depend on."""
    layouts = [(name, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16) for name, x in inputs.items()]
    return options, with_lse, *layouts


def replay(key: Hashable, inputs: Tensors) -> tuple[Tensor, ...] | None:
    """Returns out and perhaps the LSE, or None if no such call has been made."""
    call = _calls.get(key)
    if call is None:
        return None
    q, problem = inputs["q"], Problem.from_buffer_copy(call.launch.problem)
    for name, tensor in inputs.items():
        if name in _STRIDED:
            getattr(problem, name).data = tensor.data_ptr()
        else:
            setattr(problem, name, tensor.data_ptr())
    results: tuple[Tensor, ...] = (q.new_empty(call.out_shape),)
    problem.out.data = results[0].data_ptr()
    if call.lse_shape is not None:
        results += (q.new_empty(call.lse_shape, dtype=torch.float32),)
        problem.lse = results[1].data_ptr()
    _launch.start(Launch(problem, call.launch.workspace_bytes), q)
    return results


def forward(inputs: Tensors, options: Options, with_lse: bool) -> tuple[Tensor, ...]:
    """Takes inputs that have been checked and converted."""
    key = signature(inputs, options, with_lse)
    if replayed := replay(key, inputs):
        return replayed
    results = _launch.new_results(inputs, with_lse)
    if launch := _launch.run(inputs, results, options):
        if len(_calls) >= _MOST_REMEMBERED:
            _calls.clear()
        _calls[key] = _Call(launch, results["out"].shape, results["lse"].shape if with_lse else None)
    return tuple(results.values())
