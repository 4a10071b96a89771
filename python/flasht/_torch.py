"""Brings PyTorch tensors to the dtypes and shapes that the kernels take, by ops that autograd and compilers follow."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn.functional import pad

from flasht import _derivatives, _dropout, _ops, _problem, _sharded
from flasht._convert import PLAIN_TYPES, converted, require_tensors
from flasht._launch import Tensors
from flasht._library import InvalidError
from flasht._options import Options


def _key_count(tensors: Tensors, options: Options) -> int:
    k = tensors["k"]
    if k.dim() == 4:
        return k.shape[1] * (tensors["page_table"].shape[-1] if "page_table" in tensors else 1)
    bound = _problem.covered(tensors, 3, options.block_mask_keys)
    return bound[1] if bound else k.shape[0]


def _spread_over_keys(tensors: Tensors, options: Options) -> None:
    """The kernels broadcast every axis of a mask or bias but the last."""
    names = [name for name in ("mask", "bias", "block_mask") if name in tensors]
    for name in names:
        if tensors[name].dim() < 4:
            tensors[name] = tensors[name][(None,) * (4 - tensors[name].dim())]
    for name in names:
        cell = max(options.block_mask_keys, 1) if name == "block_mask" else 1
        if tensors[name].dim() == 4 and tensors[name].shape[3] == 1 and not (name == "mask" and options.draft_mask):
            tensors[name] = tensors[name].expand(-1, -1, -1, (_key_count(tensors, options) + cell - 1) // cell)


def with_small_arrays_converted(tensors: Tensors, options: Options) -> Tensors:
    dtype = tensors["q"].dtype
    tensors = {name: x if name in _problem.ROWS else converted(name, x, dtype) for name, x in tensors.items()}
    _spread_over_keys(tensors, options)
    return tensors


def padding_step(tensors: Tensors, options: Options) -> int:
    """It is 0 if the head dimensions need no padding."""
    step = 16 if options.quantize or tensors["k"].dtype == torch.float8_e4m3fn else 8
    return step if tensors["q"].shape[-1] % step or tensors["v"].shape[-1] % step else 0


def _padded(rows: Tensor, step: int) -> Tensor:
    if rows.dtype == torch.float8_e4m3fn:  # which PyTorch cannot pad
        return _padded(rows.view(torch.uint8), step).view(rows.dtype)
    columns = rows.shape[-1]
    return pad(rows, (0, (columns + step - 1) // step * step - columns))  # PyTorch 2.4 cannot trace -columns % step


def padded(tensors: Tensors, step: int) -> Tensors:
    return {name: _padded(x, step) if name in _problem.ROWS else x for name, x in tensors.items()}


def _attend_padded(tensors: Tensors, options: Options, cached: bool, with_lse: bool, step: int) -> Sequence[Tensor]:
    if not is_compiling() and _derivatives.in_forward_mode():  # the op will not see those of what is padded as bytes
        _derivatives.refuse_tangents({name: x for name, x in tensors.items() if x.dtype == torch.float8_e4m3fn})
    wider = padded(tensors, step)
    if options.scale is None:
        # Older compilers trace neither Options._replace nor a power of a symbolic size, which `range` makes a constant.
        rest: list[Any]
        causal, _, *rest = options
        options = Options(causal, max(len(range(tensors["q"].shape[-1])), 1) ** -0.5, *rest)
    out, *lse = _ops.attend(wider, options, cached, with_lse)
    for name in ("k", "v") if "new_k" in tensors else ():
        tensors[name].copy_(wider[name][..., : tensors[name].shape[-1]])
    return out[..., : tensors["v"].shape[-1]].contiguous(), *lse


def autocast(tensors: Tensors, cached: bool) -> Tensors:
    require_tensors(tensors)
    dtype = tensors["k"].dtype
    if "new_k" in tensors and tensors["v"].dtype != dtype:  # the new values would go into a converted copy
        raise InvalidError(
            f"k_cache is {dtype} and v_cache is {tensors['v'].dtype}: to be appended to, they must match"
        )
    if not cached or dtype == torch.float8_e4m3fn:
        dtype = torch.get_autocast_dtype(tensors["q"].device.type)
    kept = (dtype, torch.float8_e4m3fn)
    return {name: x.to(dtype) if name in _problem.ROWS and x.dtype not in kept else x for name, x in tensors.items()}


def attend(tensors: Tensors, options: Options, cached: bool, with_lse: bool) -> Sequence[Tensor]:
    if torch.is_autocast_enabled("cuda" if tensors["q"].is_cuda else "cpu"):
        tensors = autocast(tensors, cached)
    if results := _ops.repeat(tensors, options, cached, with_lse):
        return results
    require_tensors(tensors)
    if type(tensors["q"]) not in PLAIN_TYPES and hasattr(tensors["q"], "device_mesh"):
        return _sharded.attend(tensors, options, lambda own, local: attend(own, local, cached, with_lse))
    _problem.check_rows(tensors)
    if _ops.is_tracked(*tensors.values()):  # before any padding, which takes e4m3 out of autograd's sight
        _ops.require_gradients(tensors, options, cached)
    q = tensors["q"]
    if len(tensors) > 3:
        tensors = with_small_arrays_converted(tensors, options)
    if options.dropout > 0 and "dropout_seed_pointer" not in tensors:
        tensors["dropout_seed_pointer"] = _dropout.new_seed(q.device)
    if step := padding_step(tensors, options):
        return _attend_padded(tensors, options, cached, with_lse, step)
    return _ops.attend(tensors, options, cached, with_lse)
