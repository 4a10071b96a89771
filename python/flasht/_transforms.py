"""Attention under torch.func's grad and vmap, which a custom op's own gradient does not serve."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flasht._library import UnsupportedError

# Their first axis is the batch.
_BY_BATCH = ("q", "k", "v", "out", "lse", "out_residual", "d_out", "d_lse")


@dataclass(frozen=True)  # the transforms would take a tuple apart
class Pass:
    run: Callable[[dict[str, Tensor]], Sequence[Tensor]]
    names: tuple[str, ...]
    differentiate: Callable[..., dict[str, Tensor]] | None = (
        None  # takes what is saved, d_out, d_lse, and what is wanted
    )
    sees_batch: bool = False  # a mod may read the number of the batch entry


def _folded(call: Pass, size: int, axes: Sequence[int | None], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    mapped = [
        x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0) for x, axis in zip(inputs, axes, strict=True)
    ]
    results, batch = apply(call, *(x.flatten(0, 1) for x in mapped)), mapped[0].shape[1]
    # The backward pass gives empty gradients for a bias and sinks that are not there.
    return [x.unflatten(0, (size, batch)) if x.dim() > 1 else x.expand(size, 0) for x in results]


def _one_by_one(call: Pass, size: int, axes: Sequence[int | None], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    samples = (
        apply(call, *(x if axis is None else x.select(axis, index) for x, axis in zip(inputs, axes, strict=True)))
        for index in range(size)
    )
    return [torch.stack(results) for results in zip(*samples, strict=True)]


class _Transformable(torch.autograd.Function):
    @staticmethod
    def forward(call: Pass, *inputs: Tensor) -> Any:
        return tuple(call.run(dict(zip(call.names, inputs, strict=True))))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:], *output)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        names, differentiate = ctx.call.names, ctx.call.differentiate
        if not differentiate:
            raise UnsupportedError("FlashT has no second derivative")
        saved = dict(zip((*names, "out", "lse", "out_residual"), ctx.saved_tensors, strict=True))
        found = differentiate(saved, *gradients[:2], dict(zip(names, ctx.needs_input_grad[1:], strict=True)))
        return None, *(found.get(name) for name in names)

    @staticmethod
    def vmap(info: Any, axes: Sequence[int | None], call: Pass, *inputs: Tensor) -> Any:
        """One call serves all the samples where only the rows are given."""
        run = _folded if not call.sees_batch and all(name in _BY_BATCH for name in call.names) else _one_by_one
        results = tuple(run(call, info.batch_size, axes[1:], inputs))
        return results, (0,) * len(results)


def apply(call: Pass, *inputs: Tensor) -> Sequence[Tensor]:
    return _Transformable.apply(call, *inputs)  # type: ignore[no-untyped-call]
