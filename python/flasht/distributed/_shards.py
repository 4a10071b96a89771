"""Cuts a sequence into the ranks' shares, and joins them again."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flasht._library import InvalidError
from flasht.distributed._layout import Region, Spans, spans_of
from flasht.distributed._transfer import Link, Transfer


def _own_spans(rank: int, size: int, length: int) -> Spans:
    return spans_of(range(rank, rank + 1), size, length)


def whole_length(lengths: Sequence[int]) -> int:
    """From each rank's."""
    length = sum(lengths)
    expected = [sum(map(len, _own_spans(rank, len(lengths), length))) for rank in range(len(lengths))]
    if list(lengths) != expected:
        raise InvalidError(f"the ranks have {list(lengths)} tokens, and `shard` cuts {length} into {expected}: use it")
    return length


def shard(x: Tensor, dim: int = 1, group: Any = None) -> Tensor:
    """This rank's share of a tensor that every rank has whole. It has a gradient, and sends nothing."""
    link = Link(group)
    return torch.cat(
        [x.narrow(dim, span.start, len(span)) for span in _own_spans(link.rank, link.size, x.shape[dim])], dim
    )


def positions(length: int, group: Any = None, device: Any = None) -> Tensor:
    """The places of this rank's tokens in a sequence of that length, such as rotary embeddings need."""
    return shard(torch.arange(length, device=device), 0, group)


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, link: Link, length: int) -> Tensor:
        ctx.dim, ctx.group = dim, link.group
        share = x.movedim(dim, 0)[None, :, None]
        whole = Region((range(length),), range(1))
        owned = {rank: Region(_own_spans(rank, link.size, length), range(1)) for rank in range(link.size)}
        target = share.new_empty((1, length, *share.shape[2:]))
        Transfer(link, (owned[link.rank], [share]), dict.fromkeys(owned, whole), (whole, [target]), owned).finish()
        return target[0, :, 0].movedim(0, dim).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return shard(gradient, ctx.dim, ctx.group), None, None, None


def unshard(x: Tensor, dim: int = 1, group: Any = None) -> Tensor:
    """The whole tensor, on every rank. Its gradient takes it that every rank then computes the same loss."""
    link = Link(group)

    def look() -> tuple[dict[str, object], int]:
        return {"dim": dim % x.dim(), "dtype": x.dtype, "a token's shape": x.movedim(dim, 0).shape[1:]}, x.shape[dim]

    return _Unshard.apply(x, dim, link, whole_length(link.agree(look)))  # type: ignore[no-untyped-call]
