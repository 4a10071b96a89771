"""Brings PyTorch tensors to the dtypes and shapes that the kernels take, by ops that autograd and compilers follow."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from flasht import _ops, _problem
from flasht._launch import Tensors
from flasht._library import InvalidError, UnsupportedError
from flasht._options import Options


def _converted(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if name in _problem.INTEGERS:
        if tensor.is_floating_point():
            raise InvalidError(f"{name} is {tensor.dtype}: it must hold integers")
        return tensor.to(torch.int32)
    if name in ("mask", "block_mask"):
        if tensor.is_floating_point():
            raise InvalidError(f"{name} is {tensor.dtype}: it must be boolean; pass numbers to add as `bias`")
        return tensor.to(torch.bool)
    if not tensor.is_floating_point():
        raise InvalidError(f"{name} is {tensor.dtype}: it must be floating point")
    if name == "alibi_slopes" and tensor.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError("alibi_slopes get no gradient: detach them, or pass the whole bias as `bias`")
    return tensor if tensor.dtype == dtype and name in ("bias", "rotary_cos", "rotary_sin") else tensor.float()


def _key_count(tensors: Tensors, options: Options) -> int:
    k = tensors["k"]
    if k.dim() == 4:
        return k.shape[1] * (tensors["page_table"].shape[-1] if "page_table" in tensors else 1)
    return _problem.longest(tensors, 3, options.longest_kv, options.block_mask_keys, k.shape[0], 1)


def _spread_over_keys(tensors: Tensors, options: Options) -> None:
    """The kernels broadcast every axis of a mask or bias but the last."""
    names = [name for name in ("mask", "bias", "block_mask") if name in tensors]
    for name in names:
        if tensors[name].dim() < 4:
            tensors[name] = tensors[name][(None,) * (4 - tensors[name].dim())]
    for name in names:
        cell = max(options.block_mask_keys, 1) if name == "block_mask" else 1
        if tensors[name].dim() == 4 and tensors[name].shape[3] == 1:
            tensors[name] = tensors[name].expand(-1, -1, -1, (_key_count(tensors, options) + cell - 1) // cell)


def _padded(rows: Tensor, step: int) -> Tensor:
    if rows.dtype == torch.float8_e4m3fn:  # which PyTorch cannot pad
        return _padded(rows.view(torch.uint8), step).view(rows.dtype)
    return pad(rows, (0, -rows.shape[-1] % step))


def _attend_padded(tensors: Tensors, options: Options, cached: bool, with_lse: bool, step: int) -> Sequence[Tensor]:
    padded = {name: _padded(x, step) if name in _problem.ROWS else x for name, x in tensors.items()}
    if options.scale is None:
        options = options._replace(scale=max(tensors["q"].shape[-1], 1) ** -0.5)
    out, *lse = _ops.attend(padded, options, cached, with_lse)
    for name in ("k", "v") if "new_k" in tensors else ():
        tensors[name].copy_(padded[name][..., : tensors[name].shape[-1]])
    return out[..., : tensors["v"].shape[-1]], *lse


def _require_tensors(arrays: Mapping[str, object]) -> None:
    for name, value in arrays.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}, not a torch.Tensor")


def _autocast(tensors: Tensors, cached: bool) -> Tensors:
    _require_tensors(tensors)
    dtype = tensors["k"].dtype
    if not cached or dtype == torch.float8_e4m3fn:
        dtype = torch.get_autocast_dtype(tensors["q"].device.type)
    kept = (dtype, torch.float8_e4m3fn)
    return {name: x.to(dtype) if name in _problem.ROWS and x.dtype not in kept else x for name, x in tensors.items()}


def attend(tensors: Tensors, options: Options, cached: bool, with_lse: bool) -> Sequence[Tensor]:
    if torch.is_autocast_enabled("cuda" if tensors["q"].is_cuda else "cpu"):
        tensors = _autocast(tensors, cached)
    if results := _ops.repeat(tensors, options, cached, with_lse):
        return results
    _require_tensors(tensors)
    _problem.check_rows(tensors)
    q = tensors["q"]
    if len(tensors) > 3:
        tensors = {name: x if name in _problem.ROWS else _converted(name, x, q.dtype) for name, x in tensors.items()}
        _spread_over_keys(tensors, options)
    if options.dropout > 0:
        # Drawn on the device, so that graph replays differ and checkpointing repeats it.
        tensors["dropout_seed_pointer"] = torch.randint(2**62, (1,), device=q.device)
    step = 16 if options.quantize or tensors["k"].dtype == torch.float8_e4m3fn else 8
    if q.shape[-1] % step or tensors["v"].shape[-1] % step:
        return _attend_padded(tensors, options, cached, with_lse, step)
    return _ops.attend(tensors, options, cached, with_lse)
