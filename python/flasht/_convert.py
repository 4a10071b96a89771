"""Refuses tensors whose elements the kernels would misread, and gives the smaller arguments their dtypes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from flasht import _problem
from flasht._library import InvalidError, UnsupportedError

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_INT32_MIN, _INT32_MAX = -(2**31), 2**31 - 1


def _redefines_functions(kind: type[Tensor]) -> bool:
    """Such a class may stand for a mask that it does not store, as PyTorch's CausalBias does."""
    for base in kind.__mro__:
        if base is not Tensor and "__torch_function__" in base.__dict__:
            return base.__torch_function__ is not torch._C._disabled_torch_function_impl  # type: ignore[attr-defined]
    return False


def require_tensors(arrays: Mapping[str, object]) -> None:
    for name, value in arrays.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}, not a torch.Tensor")
        if type(value) not in PLAIN_TYPES and name in _problem.SCORES and _redefines_functions(type(value)):
            raise UnsupportedError(
                f"{name} is a {type(value).__name__}, whose elements may not be what it means: "
                "pass a plain tensor, or `causal` for a causal mask"
            )
        if value.is_nested:
            raise UnsupportedError(f"{name} is a nested tensor: pass its values, with its offsets as cu_seqlens")
        if value.layout != torch.strided:
            raise UnsupportedError(f"{name} is {value.layout}: call to_dense() on it")


def as_int32(name: str, tensor: Tensor) -> Tensor:
    """A value that does not fit saturates, since wrapping round could make it a valid one."""
    if tensor.dtype == torch.int32:
        return tensor
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise InvalidError(f"{name} is {tensor.dtype}: it must hold integers")
    wide = tensor.long()
    if tensor.dtype == torch.uint64:
        wide = torch.where(wide < 0, _INT32_MAX, wide)
    return wide.clamp(_INT32_MIN, _INT32_MAX).int()


def converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Takes any argument but the rows, and q's dtype."""
    if name == "dropout_seed_pointer" or name in _problem.TABLES:
        return tensor
    if name in _problem.INTEGERS:
        return as_int32(name, tensor)
    if name in ("mask", "block_mask"):
        if tensor.dtype != torch.bool:
            raise InvalidError(
                f"{name} is {tensor.dtype}: it must be boolean, and true keeps; pass floats to add as `bias`"
            )
        return tensor
    if not tensor.is_floating_point():
        raise InvalidError(f"{name} is {tensor.dtype}: it must be floating point")
    if name == "bias":  # the launch converts it, where autograd does not need it at its full size
        return tensor
    return tensor if tensor.dtype == dtype and name in ("rotary_cos", "rotary_sin") else tensor.float()
