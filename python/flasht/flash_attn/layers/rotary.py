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


def _writable(x: Tensor) -> Tensor:
    """Autograd forbids changing a leaf in place, which the original does behind its back."""
    return x.clone() if x.is_leaf and x.requires_grad and torch.is_grad_enabled() else x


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
    x = _writable(x)
    x[..., : 2 * pairs] = turned
    return x


apply_rotary_emb_func = apply_rotary_emb


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """A quarter turn of every pair."""
    axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    return torch.stack((-second, first), axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Here the tables have a row for each token, and perhaps a batch axis."""
    cos, sin = (
        (table.repeat_interleave(2, -1) if interleaved else table.tile(2))[..., None, :] for table in (cos, sin)
    )
    turning, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    return torch.cat((turning * cos + rotate_half(turning, interleaved) * sin, rest), -1)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in [batch, length, 3, heads, dim], or in [batch, length, num_heads_q + 2 kv_heads, dim]."""
    qkv = _writable(qkv)
    if qkv.dim() == 5:
        q, k = qkv[:, :, 0], qkv[:, :, 1]
    elif num_heads_q is None:
        raise InvalidError(f"qkv is {tuple(qkv.shape)}: give it an axis of 3, or pass num_heads_q")
    else:
        q, k = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q : (qkv.shape[2] + num_heads_q) // 2]
    apply_rotary_emb(q, cos, sin, interleaved, True, seqlen_offsets)
    apply_rotary_emb(
        k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, interleaved, True, seqlen_offsets
    )
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Turns k in [batch, length, 2, heads, dim]."""
    kv = _writable(kv)
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


class RotaryEmbedding(torch.nn.Module):
    """Makes its tables as they are needed. With scale_base, it also lets q k decay with distance, as xPos does."""

    inv_freq: Tensor
    _cos_cached: Tensor
    _sin_cached: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return self.base ** -(torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim)

    def _update_cos_sin_cache(self, seqlen: int, device: torch.device, dtype: torch.dtype) -> None:
        tables = self._cos_cached if self._seq_len_cached else None
        if tables is not None and seqlen <= len(tables) and (tables.device, tables.dtype) == (device, dtype):
            return
        with torch.inference_mode(False):  # so that training can follow
            # The buffer may have been cast with the model, and angles need float32.
            rates = self.inv_freq.to(device) if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
            positions = torch.arange(max(seqlen, 1), device=device, dtype=torch.float32)[:, None]
            cos, sin, growth = (positions * rates).cos(), (positions * rates).sin(), torch.ones((), device=device)
            if self.scale_base is not None:
                columns = torch.arange(0, self.dim, 2, device=device) / self.dim
                growth = ((columns + 0.4) / 1.4) ** ((positions - seqlen // 2) / self.scale_base)
                self._cos_k_cached, self._sin_k_cached = (cos / growth).to(dtype), (sin / growth).to(dtype)
            self._cos_cached, self._sin_cached = (cos * growth).to(dtype), (sin * growth).to(dtype)
        self._seq_len_cached = len(positions)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With kv, the first argument is q alone. Offsets in a tensor need max_seqlen, or cost a wait for the GPU."""
        if max_seqlen is None:
            max_seqlen = qkv.shape[1] + int(seqlen_offset.max() if isinstance(seqlen_offset, Tensor) else seqlen_offset)
        self._update_cos_sin_cache(max_seqlen, qkv.device, qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        cos_k = cos if self._cos_k_cached is None else self._cos_k_cached
        sin_k = sin if self._sin_k_cached is None else self._sin_k_cached
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
