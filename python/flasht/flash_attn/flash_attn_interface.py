"""FlashAttention-2's seven functions. With return_attn_probs they give out, lse and, with dropout, S_dmask."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flasht._attention import attention, cached_attention
from flasht._convert import as_int32
from flasht._derivatives import with_failing_backward
from flasht._library import InvalidError, UnsupportedError
from flasht._options import whole
from flasht._passes import given
from flasht.flash_attn import _low_level, _weights
from flasht.flash_attn._low_level import marked

Result = Tensor | tuple[Tensor, Tensor, Tensor | None]

_get_block_size_n = _weights._get_block_size_n
_flash_attn_forward = _wrapped_flash_attn_forward = _low_level._flash_attn_forward
_flash_attn_backward = _wrapped_flash_attn_backward = _low_level._flash_attn_backward
_flash_attn_varlen_forward = _wrapped_flash_attn_varlen_forward = _low_level._flash_attn_varlen_forward
_flash_attn_varlen_backward = _wrapped_flash_attn_varlen_backward = _low_level._flash_attn_varlen_backward


def _finish(result: Any, with_lse: bool) -> Any:
    return (result[0], marked(result[1]), None) if with_lse else result


def _wants_weights(return_attn_probs: bool, dropout_p: float) -> bool:
    return return_attn_probs and dropout_p > 0 and not torch.compiler.is_compiling()


def _rows_of(table: Tensor, rows: Tensor) -> Tensor:
    """An index out of range gives pages out of range, where indexing would count from the end or stop the GPU."""
    table, rows = as_int32("page_table", table), as_int32("cache_batch_idx", rows)
    inside = rows.clamp(0, table.shape[0] - 1)
    return torch.where((inside == rows)[..., None], table[inside], -1)


def _require_room(length: int, new_k: Tensor | None, capacity: int) -> None:
    new = new_k.shape[1] if new_k is not None and new_k.dim() == 4 else 0
    if not 0 <= length <= capacity - new:
        raise InvalidError(f"cache_seqlens is {length}: with {new} new keys, it must fit the cache's {capacity} slots")


def cache_arguments(
    q: Tensor,
    k_cache: Tensor,
    batch: int,
    lengths: int | Tensor | None,
    new_k: Tensor | None,
    table: Tensor | None,
    rows: Tensor | None,
) -> dict[str, Any]:
    if lengths is None and new_k is not None:
        raise InvalidError("new keys need cache_seqlens, which says where they go")
    if table is not None and rows is not None:
        table, rows = _rows_of(table, rows), None
    if not isinstance(lengths, Tensor):
        capacity = k_cache.shape[1] * (1 if table is None else table.shape[1])
        length = capacity if lengths is None else whole("cache_seqlens", lengths)
        if not torch.compiler.is_compiling():  # there it would narrow the lengths that a graph serves
            _require_room(length, new_k, capacity)
        lengths = q.new_full((batch,), length, dtype=torch.int32)
    return {"cache_seqlens": lengths, "page_table": table, "cache_batch_idx": rows}


def forward_only(attend: Callable[[], Any], *arguments: object) -> Any:
    """The originals take a cache or FP8 with autograd on, so here it is the backward pass that is refused."""
    tracked = torch.is_grad_enabled() and [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    if not tracked:
        return attend()
    with torch.no_grad():
        result = attend()
    if isinstance(result, Tensor):
        return with_failing_backward(result, tracked)
    return tuple(with_failing_backward(part, tracked) for part in result)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attention on [batch, length, heads, dim]."""
    if _wants_weights(return_attn_probs, dropout_p):
        low = _low_level.options_of(dropout_p, softmax_scale, causal, window_size, softcap, deterministic=deterministic)
        return _low_level.attend(given(q=q, k=k, v=v, alibi_slopes=alibi_slopes), low, True)[:3]
    options: dict[str, Any] = {"window": window_size, "softcap": softcap, "alibi_slopes": alibi_slopes}
    options.update({"dropout": dropout_p, "deterministic": deterministic, "return_lse": return_attn_probs})
    return _finish(attention(q, k, v, causal, softmax_scale, **options), return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """kv is [batch, length, 2, kv_heads, dim]."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *tail)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """qkv is [batch, length, 3, heads, dim]."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *tail)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """Attention on [total, heads, dim]. With a block table, k and v are pages, and there is no gradient."""
    if block_table is None and _wants_weights(return_attn_probs, dropout_p):
        longest = max_seqlen_q, max_seqlen_k
        low = _low_level.options_of(dropout_p, softmax_scale, causal, window_size, softcap, longest, deterministic)
        tensors = given(q=q, k=k, v=v, alibi_slopes=alibi_slopes, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
        return _low_level.attend(tensors, low, True)[:3]
    options: dict[str, Any] = {"window": window_size, "softcap": softcap, "alibi_slopes": alibi_slopes}
    options.update({"causal": causal, "scale": softmax_scale, "return_lse": return_attn_probs})
    if block_table is None:
        options.update({"cu_seqlens": (cu_seqlens_q, cu_seqlens_k), "max_seqlen": (max_seqlen_q, max_seqlen_k)})
        result = attention(q, k, v, dropout=dropout_p, deterministic=deterministic, **options)
    elif dropout_p != 0:
        raise UnsupportedError("dropout does not go with a block table")
    else:
        options.update({"cu_seqlens": cu_seqlens_q, "max_seqlen": max_seqlen_q, "page_table": block_table})
        floats = q, k, v, softmax_scale, softcap, alibi_slopes
        result = forward_only(lambda: cached_attention(q, k, v, cu_seqlens_k.diff(), **options), *floats)
    return _finish(result, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """kv is [total, 2, kv_heads, dim]."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *tail)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """qkv is [total, 3, heads, dim]."""
    tail = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *tail)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Appends k and v to the cache, and attends to it. A backward pass through it is refused."""
    options = cache_arguments(q, k_cache, q.shape[0], cache_seqlens, k, block_table, cache_batch_idx)
    options.update({"k": k, "v": v, "cache_leftpad": cache_leftpad, "rotary_interleaved": rotary_interleaved})
    options.update({"rotary": None if rotary_cos is None and rotary_sin is None else (rotary_cos, rotary_sin)})
    options.update({"causal": causal, "scale": softmax_scale, "window": window_size, "softcap": softcap})
    options.update({"alibi_slopes": alibi_slopes, "splits": num_splits, "return_lse": return_softmax_lse})
    floats = q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, softmax_scale, softcap, alibi_slopes
    result = forward_only(lambda: cached_attention(q, k_cache, v_cache, **options), *floats)
    return (result[0], marked(result[1])) if return_softmax_lse else result
