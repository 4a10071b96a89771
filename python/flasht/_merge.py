"""Joins results over separate keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flasht import _derivatives, _launch, _library, _ops, _problem
from flasht._library import InvalidError


def _merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    def dense(tensor: Tensor) -> Tensor:
        in_place = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()
        return tensor if in_place else tensor.clone(memory_format=torch.contiguous_format)

    outs, lses = [dense(out) for out in outs], [dense(lse) for lse in lses]
    out, lse = _fake_merge(outs, lses)
    problem = _library.new_problem()
    problem.device, stream = _launch.locate(out)
    problem.dtype = _problem.require_half_dtype(out)
    problem.batch, problem.q_length, problem.heads, problem.head_dim = (1, *out.shape)[-4:]
    problem.out, problem.lse = _problem.rows_view(out), lse.data_ptr()
    _library.merge(problem, [part.data_ptr() for part in outs], [part.data_ptr() for part in lses], stream)
    return out, lse


def _fake_merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), _launch.new_lse(outs[0])


def _save(ctx: Any, inputs: tuple[list[Tensor], list[Tensor]], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1], output[1])


def _gradients(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    *parts, lse = ctx.saved_tensors
    outs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    shares = [torch.where(part.isinf(), 0, (part - lse).exp()) for part in lses]
    dots = [(d_out.float() * out).sum(-1).transpose(-1, -2) for out in outs]
    dots = [torch.where(part.isinf(), 0, dot) for part, dot in zip(lses, dots, strict=True)]
    mean = sum(share * dot for share, dot in zip(shares, dots, strict=True))
    d_outs = [(share.transpose(-1, -2)[..., None] * d_out).to(d_out.dtype) for share in shares]
    return d_outs, [share * (dot - mean + d_lse) for share, dot in zip(shares, dots, strict=True)]


_SCHEMA = "(Tensor[] outs, Tensor[] lses) -> (Tensor, Tensor)"
merge_op = torch.library.custom_op("flasht::merge", _merge, mutates_args=(), schema=_SCHEMA)
merge_op.register_fake(_fake_merge)
merge_op.register_autograd(_gradients, setup_context=_save)
_derivatives.guard_against_tangents(merge_op)


def _check(outs: list[Tensor], lses: list[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise InvalidError(f"there are {len(outs)} outputs and {len(lses)} LSEs: give one of each for every part")
    first = outs[0]
    _problem.require_half_dtype(first)
    if first.dim() not in (3, 4):
        raise InvalidError(f"the outputs are {tuple(first.shape)}: they must be [batch, length, heads, dim], or ragged")
    lse_shape = _problem.lse_shape(first)
    for index, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        alike = out.dtype == first.dtype and out.device == lse.device == first.device
        if not alike or out.shape != first.shape or lse.shape != lse_shape:
            raise InvalidError(
                f"part {index} is {tuple(out.shape)} with an LSE of {tuple(lse.shape)}: it must be "
                f"{tuple(first.shape)} and {lse_shape}, in {first.dtype} on {first.device}"
            )


def merge(outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Joins the results of attention over separate sets of keys into the result over all of them. It has gradients.

    Args:
        outs: each part's output, as `attention` returns it.
        lses: each part's log-sum-exp. Where it is infinite, the part has no keys and counts for nothing.

    Returns:
        The output and the log-sum-exp.
    """
    parts, sums = list(outs), [lse.float() for lse in lses]
    _check(parts, sums)
    columns = parts[0].shape[-1]
    parts = [pad(out, (0, -columns % 8)) for out in parts] if columns % 8 else parts
    call = _merge if _ops.is_plain(*parts, *sums) and not _ops.is_tracked(*parts, *sums) else merge_op
    while True:
        out, lse = call(parts[: _library.MAX_PARTS], sums[: _library.MAX_PARTS])
        if len(parts) <= _library.MAX_PARTS:
            return out[..., :columns], lse
        parts, sums = [*parts[_library.MAX_PARTS :], out], [*sums[_library.MAX_PARTS :], lse]
