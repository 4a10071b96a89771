"""FlashAttention-3's interface.

`pack_gqa` and `scheduler_metadata` are tuning hints that change no result. `sinks` is as in SGLang's build.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flasht import _low_level_3
from flasht._attention import attention, cached_attention
from flasht._convert import as_int32, converted, require_tensors
from flasht._library import InvalidError, UnsupportedError
from flasht._offsets import sequences_ended
from flasht._ops import is_plain
from flasht.flash_attn.flash_attn_interface import cache_arguments, forward_only
from flasht.flash_attn.layers.rotary import apply_rotary_emb

Result = Tensor | tuple[Tensor, Tensor]
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]

_flash_attn_forward, _flash_attn_backward = _low_level_3._flash_attn_forward, _low_level_3._flash_attn_backward


def _options(
    window: tuple[int, int],
    chunk: int | None,
    softcap: float,
    splits: int,
    sm_margin: int,
    return_lse: bool,
) -> dict[str, Any]:
    return {
        "window": window,
        "chunk": 0 if chunk is None else chunk,
        "softcap": softcap,
        "splits": max(splits, 0),
        "sm_margin": max(sm_margin, 0),
        "return_lse": return_lse,
    }


def _for_each_head(descale: Tensor, heads: int) -> Tensor:
    """There q's descales are for each KV head too."""
    grouped = descale.dim() in (1, 2) and 1 < descale.shape[-1] < heads
    return descale.repeat_interleave(heads // descale.shape[-1], -1) if grouped else descale


def _row_factors(name: str, descale: Tensor, q: Tensor, k: Tensor, offsets: Tensor | None) -> Tensor:
    """A descale, as float32 numbers that broadcast to q and to the output."""
    require_tensors({name: descale})
    batch, heads, kv_heads = q.shape[0] if offsets is None else offsets.shape[0] - 1, q.shape[-2], k.shape[-2]
    entries, columns = (1, 1, *descale.shape)[-2:]
    fits = columns == 1 or columns == kv_heads or (name == "q_descale" and columns == heads)
    if descale.dim() > 2 or not fits or (entries != 1 and entries != batch):
        raise InvalidError(f"{name} is {tuple(descale.shape)}: it must broadcast to {(batch, kv_heads)}")
    factors = _for_each_head(converted(name, descale, q.dtype).reshape(entries, columns), heads)[..., None]
    if offsets is None:
        return factors[:, None]
    rows = torch.arange(q.shape[0], dtype=torch.int32, device=q.device)
    ends = as_int32("cu_seqlens_q", offsets)[1:-1]
    return factors if entries == 1 else factors[sequences_ended(rows, ends)]


def _descaled(
    attend: Callable[..., Any], q: Tensor, k: Tensor, v: Tensor, descales: Descales, options: dict[str, Any]
) -> Any:
    """The kernels descale only e4m3. Of the others, k's goes into q and v's into the output, so no cache is copied."""
    of_q, of_k, of_v = descales
    if isinstance(q, Tensor) and q.dtype == torch.float8_e4m3fn:
        fitted = None if of_q is None else _for_each_head(of_q, q.shape[-2]), of_k, of_v
        return forward_only(lambda: attend(q, k, v, descales=fitted, **options), q, k, v, *descales, *options.values())
    if of_q is None and of_k is None and of_v is None:
        return attend(q, k, v, **options)
    if k.dtype == torch.float8_e4m3fn:
        options, of_k, of_v = {**options, "descales": (None, of_k, of_v)}, None, None
    offsets, scaled = options.get("cu_seqlens", (None, None))[0], q
    for name, descale in (("q_descale", of_q), ("k_descale", of_k)):
        scaled = scaled if descale is None else scaled * _row_factors(name, descale, q, k, offsets)
    of_out = None if of_v is None else _row_factors("v_descale", of_v, q, k, offsets)
    result = attend(scaled.to(q.dtype), k, v, **options)
    if of_out is None:
        return result
    out = result if isinstance(result, Tensor) else result[0]
    out = (out * of_out).to(out.dtype)
    return out if isinstance(result, Tensor) else (out, result[1])


def _joined(qv: Tensor | None, q: Tensor, k: Tensor, v: Tensor, descales: Descales) -> tuple[Tensor, Tensor]:
    """There a score is q k + qv v, which is the product of the joined rows."""
    if qv is None:
        return q, k
    _refuse_descales(descales)
    if qv.shape != (*q.shape[:-1], v.shape[-1]):
        raise InvalidError(f"qv is {tuple(qv.shape)}: it must be {(*q.shape[:-1], v.shape[-1])}")
    return torch.cat([qv, q], -1), torch.cat([v, k], -1)


def _refuse_descales(descales: Descales) -> None:
    if any(descale is not None for descale in descales):
        raise UnsupportedError("qv goes with no descales here: use flasht.cached_attention")


def _latent_cache(k_cache: Tensor, v_cache: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Whole rows and their values. Engines keep each key right after its value, and only other caches are copied."""
    columns = v_cache.shape[-1]
    is_alike = k_cache.stride() == v_cache.stride() and k_cache.shape[:-1] == v_cache.shape[:-1]
    is_one = is_alike and is_plain(k_cache, v_cache) and k_cache.untyped_storage() is v_cache.untyped_storage()
    if is_one and k_cache.stride(-1) == 1 and k_cache.storage_offset() == v_cache.storage_offset() + columns:
        rows = v_cache.as_strided((*v_cache.shape[:-1], columns + k_cache.shape[-1]), v_cache.stride())
    elif options["k"] is None:
        rows = torch.cat([v_cache, k_cache], -1)
    else:
        raise UnsupportedError("to append with qv, the caches must be views of one tensor whose rows are v, then k")
    if options["k"] is not None and options["v"] is not None:
        options["k"] = torch.cat([options["v"], options["k"]], -1)
        options["v"] = options["k"][..., :columns]
    return rows, rows[..., :columns]


def _turn_e4m3(q: Tensor, k: Tensor, options: dict[str, Any]) -> Tensor:
    """The kernels turn only 16-bit rows. This returns the turned q, and puts the turned keys into the options."""
    cos, sin = options.pop("rotary")
    starts = options["cache_seqlens"] if options["rotary_seqlens"] is None else options["rotary_seqlens"]
    q_offsets, k_offsets = options["cu_seqlens"]

    def turned(rows: Tensor, firsts: Tensor, offsets: Tensor | None) -> Tensor:
        wide = apply_rotary_emb(rows.float(), cos, sin, options["rotary_interleaved"], False, firsts, offsets)
        return wide.clamp(-448, 448).to(rows.dtype)

    options["k"] = turned(k, starts, k_offsets)
    if options["causal"] or options["chunk"] or max(options["window"]) >= 0:
        return turned(q, starts, q_offsets)
    tokens = torch.arange(q.shape[:-2].numel(), device=q.device)
    sequences = tokens // q.shape[1] if q_offsets is None else sequences_ended(tokens, q_offsets[1:-1])
    return turned(q.reshape(-1, 1, *q.shape[-2:]), starts[sequences], None).view(q.shape)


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
    *,
    sinks: Tensor | None = None,
) -> Result:
    """Attention on [batch, length, heads, dim]."""
    q, k = _joined(qv, q, k, v, (q_descale, k_descale, v_descale))
    options = _options(window_size, attention_chunk, softcap, num_splits, sm_margin, return_attn_probs)
    options.update({"causal": causal, "scale": softmax_scale, "deterministic": deterministic, "sinks": sinks})
    return _descaled(attention, q, k, v, (q_descale, k_descale, v_descale), options)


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
        if num_heads_q is not None and num_heads_q != q.shape[2]:
            raise InvalidError(f"num_heads_q is {num_heads_q}, and qkv {tuple(qkv.shape)} has {q.shape[2]} heads")
    elif num_heads_q is None:
        raise InvalidError(f"qkv is {tuple(qkv.shape)}: give it an axis of 3, or pass num_heads_q")
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, 2)
    options = _options(window_size, attention_chunk, softcap, 1, sm_margin, return_attn_probs)
    options.update({"causal": causal, "scale": softmax_scale, "deterministic": deterministic})
    return _descaled(attention, q, k, v, (q_descale, k_descale, v_descale), options)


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
    *,
    sinks: Tensor | None = None,
) -> Result:
    """Attention on [total, heads, dim]. Queries or keys whose offsets are None are [batch, length, heads, dim]."""
    q, k = _joined(qv, q, k, v, (q_descale, k_descale, v_descale))
    q_offsets, q_rows = _as_ragged("cu_seqlens_q", cu_seqlens_q, q)
    k_offsets, k_rows, v_rows = _as_ragged("cu_seqlens_k", cu_seqlens_k, k, v)
    longest_q = q.shape[1] if cu_seqlens_q is None else max_seqlen_q
    longest_k = k.shape[1] if cu_seqlens_k is None else max_seqlen_k
    options = _options(window_size, attention_chunk, softcap, num_splits, sm_margin, return_attn_probs)
    options.update({"causal": causal, "scale": softmax_scale, "sinks": sinks})
    options.update({"cu_seqlens": (q_offsets, k_offsets), "seqused": (seqused_q, seqused_k)})
    options.update({"max_seqlen": (longest_q, longest_k), "deterministic": deterministic})
    result: Result = _descaled(attention, q_rows, k_rows, v_rows, (q_descale, k_descale, v_descale), options)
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
    *,
    sinks: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, None, None]:
    """Appends k and v to the cache, and attends to it. A backward pass through it is refused.

    After the LSE come two results that would be the original's own scratch memory.
    """
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    options = _options(window_size, attention_chunk, softcap, num_splits, sm_margin, return_softmax_lse)
    options.update(cache_arguments(q, k_cache, batch, cache_seqlens, k, page_table, cache_batch_idx))
    options.update({"k": k, "v": v, "cache_leftpad": cache_leftpad, "causal": causal, "scale": softmax_scale})
    options.update({"cu_seqlens": (cu_seqlens_q, cu_seqlens_k_new), "max_seqlen": max_seqlen_q})
    options.update({"rotary": None if rotary_cos is None and rotary_sin is None else (rotary_cos, rotary_sin)})
    options.update({"rotary_interleaved": rotary_interleaved, "rotary_seqlens": rotary_seqlens, "sinks": sinks})
    if q.dtype == torch.float8_e4m3fn and k is not None and rotary_cos is not None and rotary_sin is not None:
        q = _turn_e4m3(q, k, options)
    descales = q_descale, k_descale, v_descale
    if qv is not None:
        _refuse_descales(descales)
        k_cache, v_cache = _latent_cache(k_cache, v_cache, options)
        options["qv"] = qv
    floats = q, qv, k_cache, v_cache, k, v, rotary_cos, rotary_sin, softmax_scale, softcap, *descales
    result = forward_only(lambda: _descaled(cached_attention, q, k_cache, v_cache, descales, options), *floats, sinks)
    return (result[0], result[1], None, None) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Joins float32 parts, [parts, batch, length, heads, dim], by LSEs that lack the last axis."""
    if out is not None and out_dtype is not None and out_dtype != out.dtype:
        raise InvalidError(f"out_dtype is {out_dtype}, and out is {out.dtype}: they must match")
    lse, keyless = lse_partial.logsumexp(0), (lse_partial == -torch.inf)[..., None]
    joined = torch.where(keyless, 0, (lse_partial - lse).exp()[..., None] * out_partial).sum(0)
    return joined.to(out_dtype or out_partial.dtype) if out is None else out.copy_(joined), lse


def get_scheduler_metadata(*arguments: object, **options: object) -> None:
    """Work is dealt on the device, so there is nothing to prepare."""
