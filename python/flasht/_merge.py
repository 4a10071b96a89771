"""Joins results over separate keys."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flasht import _buffers, _derivatives, _launch, _library, _ops, _problem
from flasht._library import InvalidError
from flasht._options import given_results


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()


def _overlap(first: Tensor, second: Tensor) -> bool:
    return first.data_ptr() < second.data_ptr() + second.nbytes and second.data_ptr() < first.data_ptr() + first.nbytes


def _merge(outs: list[Tensor], lses: list[Tensor], given: dict[str, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """It writes those of the given results that the kernel can, and makes the others."""

    def dense(tensor: Tensor) -> Tensor:
        return tensor if _is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)

    def result(name: str, parts: list[Tensor]) -> Tensor:
        found = (given or {}).get(name)
        if found is None or not _is_dense(found) or found.shape != parts[0].shape:
            return torch.empty_like(parts[0], memory_format=torch.contiguous_format)
        return torch.empty_like(found) if any(_overlap(found, part) for part in parts) else found

    outs, lses = [dense(out) for out in outs], [dense(lse) for lse in lses]
    out, lse = result("out", outs), result("lse", lses)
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


def merge(
    outs: Sequence[Tensor] | Tensor,
    lses: Sequence[Tensor] | Tensor,
    *,
    out: Tensor | tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Joins the results of attention over separate sets of keys into the result over all of them. It has gradients.

    Args:
        outs: each part's output, as `attention` returns it.
        lses: each part's log-sum-exp. Where it is infinite, the part has no keys and counts for nothing.
        out: where to write the output, or a pair for it and the log-sum-exp. There is then no gradient.

    Returns:
        The output and the log-sum-exp.
    """
    parts, sums = list(outs), [lse.float() for lse in lses]
    _check(parts, sums)
    given = given_results(out, True)
    if given:
        _buffers.check_results(given, {"out": parts[0], "lse": sums[0]})
        _buffers.refuse_gradients(*parts, *sums, *given.values())
    columns = parts[0].shape[-1]
    parts = [pad(part, (0, -columns % 8)) for part in parts] if columns % 8 else parts
    is_direct = _ops.is_plain(*parts, *sums, *given.values()) and not _ops.is_tracked(*parts, *sums)
    while len(parts) > _library.MAX_PARTS:
        joined, lse = (_merge if is_direct else merge_op)(parts[: _library.MAX_PARTS], sums[: _library.MAX_PARTS])
        parts, sums = [*parts[_library.MAX_PARTS :], joined], [*sums[_library.MAX_PARTS :], lse]
    joined, lse = _merge(parts, sums, given) if is_direct else merge_op(parts, sums)
    results = {"out": joined[..., :columns] if columns % 8 else joined, "lse": lse}
    for name, target in given.items():
        if target is results[name]:
            _ops.mark_changed(target)
        else:
            results[name] = target.copy_(results[name])
    return results["out"], results["lse"]
