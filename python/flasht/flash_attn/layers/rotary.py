"""Rotary position embedding, in PyTorch's own ops."""

import torch
from torch import Tensor
from torch.nn.functional import embedding

from flasht._library import InvalidError
from flasht._offsets import sequences_ended


def _positions(x: Tensor, offsets: int | Tensor, cu_seqlens: Tensor | None) -> Tensor:
    tokens = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return tokens + (offsets[:, None] if isinstance(offsets, Tensor) else offsets)
    sequences = sequences_ended(tokens, cu_seqlens[1:-1])
    return tokens - cu_seqlens[sequences] + (offsets[sequences] if isinstance(offsets, Tensor) else offsets)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns the first columns of x, which is [batch, length, heads, dim], or ragged with cu_seqlens.

    cos and sin are [positions, rotary_dim / 2]. A token's position is its own number plus seqlen_offsets.
    """
    pairs = cos.shape[-1]
    if 2 * pairs > x.shape[-1]:
        raise InvalidError(f"the tables turn {2 * pairs} columns, and x has {x.shape[-1]}")
    if not (isinstance(seqlen_offsets, Tensor) or torch.compiler.is_compiling()):  # it would narrow a graph's lengths
        length = x.shape[-3] if cu_seqlens is None else 0
        if not 0 <= seqlen_offsets <= cos.shape[0] - length:
            raise InvalidError(f"x's tokens, from {seqlen_offsets} on, leave the tables' {cos.shape[0]} positions")
    positions = _positions(x, seqlen_offsets, cu_seqlens)
    # Indexing would count a negative position from the tables' end.
    cosines, sines = (embedding(positions.long(), table)[..., None, :].float() for table in (cos, sin))
    axis = -1 if interleaved else -2
    first, second = x[..., : 2 * pairs].float().unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack((first * cosines - second * sines, first * sines + second * cosines), axis).flatten(-2)
    if not inplace:
        return torch.cat((turned.to(x.dtype), x[..., 2 * pairs :]), -1)
    x[..., : 2 * pairs] = turned
    return x


apply_rotary_emb_func = apply_rotary_emb
