"""Users' masks and score modifiers, in the form that a call takes."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flasht import _launch, _problem, _tracing
from flasht._library import InvalidError
from flasht._options import Mods

_READ_IN_PLACE = (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32)
_SIGNATURES = {"mask": "(b, h, q_idx, kv_idx)", "score": "(score, b, h, q_idx, kv_idx)"}


class Mod:
    """A traced function. It keeps the numbers that it captured, and reads its tensors at each call."""

    def __init__(self, function: Callable[..., Any], kind: str) -> None:
        self.kind = kind
        self.text, trace = _tracing.trace(function, kind == "score")
        self.tables, self.integers, self.floats = trace.tables, tuple(trace.integers), tuple(trace.floats)


def mod(function: Callable[..., Any]) -> Mod:
    """Traces a mask_mod or score_mod once. A bare function is traced at every call, since its closure may change."""
    count = sum(p.default is p.empty for p in inspect.signature(function).parameters.values())
    if count not in (4, 5):
        raise InvalidError(f"the function has {count} parameters: it must take {' or '.join(_SIGNATURES.values())}")
    return Mod(function, "score" if count == 5 else "mask")


def _traced(given: Any, kind: str) -> Mod:
    if not isinstance(given, Mod) and not callable(given):
        advice = "pass its mask_mod" if hasattr(given, "mask_mod") else f"pass a function of {_SIGNATURES[kind]}"
        raise TypeError(f"{kind}_mod is a {type(given).__name__}: {advice}")
    found = given if isinstance(given, Mod) else Mod(given, kind)
    if found.kind != kind:
        raise InvalidError(f"{kind}_mod was traced as a {found.kind}_mod: it must take {_SIGNATURES[kind]}")
    return found


def _as_table(tensor: Tensor, kind: str, q: Tensor) -> Tensor:
    if tensor.dim() > 0 and tensor.device != q.device:
        raise InvalidError(f"{kind}_mod reads a tensor on {tensor.device}, and q is on {q.device}: move it there")
    if tensor.numel() == 0:
        raise InvalidError(f"{kind}_mod reads a tensor of shape {tuple(tensor.shape)}, which is empty")
    if kind == "mask" and tensor.requires_grad:
        tensor = tensor.detach()
    if not tensor.requires_grad:  # an index past an axis of one element takes that element
        tensor = _launch.unexpanded(tensor, tensor.dim())
    if tensor.dtype not in _READ_IN_PLACE:
        tensor = tensor.float() if tensor.is_floating_point() else tensor.long()
    return tensor.to(q.device).reshape(1) if tensor.dim() == 0 else tensor


def add_mods(arrays: dict[str, Any], mask_mod: Any, score_mod: Any) -> Mods:
    """Adds their tables to the arrays."""
    fields: list[Any] = []
    for kind, given in (("mask", mask_mod), ("score", score_mod)):
        if given is None:
            fields += ["", (), ()]
            continue
        found, declarations = _traced(given, kind), ""
        for number, tensor in enumerate(found.tables):
            table = arrays[f"{kind}_t{number}"] = _as_table(tensor, kind, arrays["q"])
            declarations += f"{_problem.dtype_name(table)} t{number};"
        fields += [declarations + found.text, found.integers, found.floats]
    return Mods(*fields)
