"""FlashAttention-3's interface.

`qv` is refused. `pack_gqa`, `sm_margin` and `scheduler_metadata` are tuning hints, and are ignored. So are the
descales of inputs that are not FP8, as they are there.
"""

from typing import Any

import torch
from torch import Tensor

from flasht._attention import attention, cached_attention
from flasht._library import InvalidError, UnsupportedError
from flasht.flash_attn.flash_attn_interface import cache_arguments

Result = Tensor | tuple[Tensor, Tensor]


def _options(
    qv: Tensor | None, window: tuple[int, int], chunk: int | None, softcap: float, splits: int, return_lse: bool
) -> dict[str, Any]:
    if qv is not None:
        raise UnsupportedError("qv is not supported: join it to q, and v to k, along the last axis")
    return {
        "window": window,
        "chunk": chunk or 0,
        "softcap": softcap,
        "splits": max(splits, 0),
        "return_lse": return_lse,
    }


def _descales(q: Tensor, k: Tensor, *given: Tensor | None) -> dict[str, Any]:
    """There q's descales are for each KV head too."""
    of_q, of_k, of_v = (
        x if rows.dtype == torch.float8_e4m3fn else None for x, rows in zip(given, (q, k, k), strict=True)
    )
    if of_q is not None and of_q.dim() == 2 and 1 < of_q.shape[1] < q.shape[-2]:
        of_q = of_q.repeat_interleave(q.shape[-2] // of_q.shape[1], 1)
    return {"descales": (of_q, of_k, of_v)}


def _as_ragged(name: str, offsets: Tensor | None, *tensors: Tensor) -> tuple[Tensor, ...]:
    """The offsets, and then the tensors. A padded batch is a ragged one whose slots are equal."""
    if offsets is not None:
        return offsets, *tensors
    first = tensors[0]
    if any(x.dim() != 4 or x.shape[:2] != first.shape[:2] for x in tensors):
        shapes = " and ".join(str(tuple(x.shape)) for x in tensors)
        raise InvalidError(f"{name} is None, which needs [batch, length, heads, dim] and not {shapes}")
    offsets = torch.arange(first.shape[0] + 1, dtype=torch.int32, device=first.device) * first.shape[1]
    return offsets, *(x.flatten(0, 1) for x in tensors)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """Attention on [batch, length, heads, dim]."""
    options = _options(qv, window_size, attention_chunk, softcap, num_splits, return_attn_probs)
    options |= _descales(q, k, q_descale, k_descale, v_descale)
    return attention(q, k, v, causal, softmax_scale, deterministic=deterministic, **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """qkv is [batch, length, 3, heads, dim], or [batch, length, num_heads_q + 2 kv_heads, dim]."""
    if qkv.dim() == 5:
        q, k, v = qkv.unbind(2)
    elif num_heads_q is None:
        raise InvalidError(f"qkv is {tuple(qkv.shape)}: give it an axis of 3, or pass num_heads_q")
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    options = _options(None, window_size, attention_chunk, softcap, 1, return_attn_probs)
    options |= _descales(q, k, q_descale, k_descale, v_descale)
    return attention(q, k, v, causal, softmax_scale, deterministic=deterministic, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Result:
    """Attention on [total, heads, dim]. Queries or keys whose offsets are None are [batch, length, heads, dim]."""
    q_offsets, q_rows = _as_ragged("cu_seqlens_q", cu_seqlens_q, q)
    k_offsets, k_rows, v_rows = _as_ragged("cu_seqlens_k", cu_seqlens_k, k, v)
    longest_q = q.shape[1] if cu_seqlens_q is None else max_seqlen_q
    longest_k = k.shape[1] if cu_seqlens_k is None else max_seqlen_k
    options = _options(qv, window_size, attention_chunk, softcap, num_splits, return_attn_probs)
    options |= _descales(q, k, q_descale, k_descale, v_descale)
    options |= {"cu_seqlens": (q_offsets, k_offsets), "seqused": (seqused_q, seqused_k)}
    options |= {"max_seqlen": (longest_q, longest_k), "deterministic": deterministic}
    result: Result = attention(q_rows, k_rows, v_rows, causal, softmax_scale, **options)
    if cu_seqlens_q is not None:
        return result
    if isinstance(result, Tensor):
        return result.unflatten(0, q.shape[:2])
    return result[0].unflatten(0, q.shape[:2]), result[1].unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: object = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Appends k and v to the cache, and attends to it. The result has no gradient."""
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    options = _options(qv, window_size, attention_chunk, softcap, num_splits, return_softmax_lse)
    options |= _descales(q, k_cache, q_descale, k_descale, v_descale)
    options |= cache_arguments(q, k_cache, batch, cache_seqlens, k, page_table, cache_batch_idx)
    options |= {"k": k, "v": v, "cache_leftpad": cache_leftpad, "causal": causal, "scale": softmax_scale}
    options |= {"cu_seqlens": (cu_seqlens_q, cu_seqlens_k_new), "max_seqlen": max_seqlen_q}
    options |= {"rotary": None if rotary_cos is None and rotary_sin is None else (rotary_cos, rotary_sin)}
    options |= {"rotary_interleaved": rotary_interleaved, "rotary_seqlens": rotary_seqlens}
    with torch.no_grad():
        return cached_attention(q, k_cache, v_cache, **options)


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Joins float32 parts, [parts, batch, length, heads, dim], by LSEs that lack the last axis."""
    lse, keyless = lse_partial.logsumexp(0), (lse_partial == -torch.inf)[..., None]
    joined = torch.where(keyless, 0, (lse_partial - lse).exp()[..., None] * out_partial).sum(0)
    return joined.to(out_dtype or out_partial.dtype) if out is None else out.copy_(joined), lse


def get_scheduler_metadata(*arguments: object, **options: object) -> None:
    """Work is dealt on the device, so there is nothing to prepare."""
