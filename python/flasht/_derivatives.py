"""Makes a derivative that the kernels lack an error, where PyTorch would take it for 0."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flasht._library import UnsupportedError

_guards: Any = torch.library.Library("flasht", "FRAGMENT")


def in_forward_mode() -> bool:
    """torch.func.jvp opens a level of dual tensors too."""
    return forward_ad._current_level >= 0


def refuse_tangents(arguments: Mapping[str, object]) -> None:
    for name, value in arguments.items():
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, Tensor) and forward_ad.unpack_dual(tensor).tangent is not None:
                raise UnsupportedError(
                    f"{name} carries a tangent, and FlashT has no forward-mode derivative: use the backward pass"
                )


def guard_against_tangents(op: Any, when_tracked: Callable[..., Any] | None = None) -> None:
    """A custom op drops tangents, and only its autograd kernel sees those of every nested transform.

    `when_tracked` takes the op's place where an argument needs a gradient.
    """
    overload = op._opoverload
    names = [argument.name for argument in overload._schema.arguments]
    differentiate = torch._library.autograd.make_autograd_impl(overload, op)

    def guarded(keys: object, *arguments: object) -> Any:
        if in_forward_mode():
            refuse_tangents(dict(zip(names, arguments, strict=False)))
        if when_tracked and torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in arguments):
            return when_tracked(*arguments)
        return differentiate(keys, *arguments)

    for key in ("AutogradCUDA", "AutogradCPU", "AutogradMeta"):  # these come before the op's own kernel
        _guards.impl(overload, guarded, key, with_keyset=True)


def require_constant(name: str, number: Tensor) -> None:
    if (number.requires_grad and torch.is_grad_enabled()) or in_forward_mode():
        advice = "multiply q by it instead" if name == "scale" else "pass a float"
        raise UnsupportedError(f"{name} is a tensor that is being differentiated, and gets no gradient: {advice}")


# An op, so that a compiled backward pass fails when it runs, and not when it is traced.
@torch.library.custom_op("flasht::missing_gradient", mutates_args=())
def _missing_gradient(d_result: Tensor) -> Tensor:
    raise UnsupportedError("attention in e4m3 or over a KV cache has no gradient: train in 16 bits, with no cache")


_missing_gradient.register_fake(lambda d_result: d_result.new_empty(()))


class _FailingBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        ctx.shape, ctx.dtype, ctx.device = source.shape, source.dtype, source.device
        return result.clone()

    @staticmethod
    def backward(ctx: Any, d_result: Tensor) -> tuple[Tensor, Tensor]:
        return d_result, _missing_gradient(d_result).to(ctx.device, ctx.dtype).expand(ctx.shape)


def with_failing_backward(result: Tensor, sources: Iterable[Tensor]) -> Tensor:
    """For a result that was computed from those tensors with autograd off."""
    for source in sources:
        result = _FailingBackward.apply(result, source)  # type: ignore[no-untyped-call]
    return result
