"""The function that a model's attention layers call."""

import sys
from typing import Any

import torch
from torch import Tensor

from flasht import InvalidError, UnsupportedError, attention, cached_attention
from flasht._transformers.keywords import refuse_attention_weights, refuse_unknown
from flasht._transformers.patterns import DescribedMask, Pattern
from flasht._transformers.sequences import Sequences

_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_HEAD = 576


def _model_dtype(module: torch.nn.Module) -> object:
    return getattr(getattr(module, "config", None), "dtype", None)


def _as_kernel_inputs(module: torch.nn.Module, *tensors: Tensor) -> list[Tensor]:
    """Rotary tables and norms leave some inputs in float32, and learned queries may serve a whole batch."""
    if any(tensor.dtype == torch.float32 for tensor in tensors):
        dtypes = [*(tensor.dtype for tensor in tensors), _model_dtype(module)]
        if halves := [half for dtype in dtypes for half in _HALVES if dtype == half]:
            tensors = tuple(tensor.to(halves[0]) for tensor in tensors)
    if tensors[0].shape[0] == 1 and tensors[1].shape[0] != 1:
        tensors = (tensors[0].expand(tensors[1].shape[0], -1, -1, -1), *tensors[1:])
    return [tensor.transpose(1, 2) for tensor in tensors]


def _window(sliding_window: int | tuple[int, int] | None) -> tuple[int, int]:
    if isinstance(sliding_window, tuple):
        return sliding_window
    return (sliding_window - 1, sliding_window - 1) if sliding_window else (-1, -1)


def _selection(indices: Tensor, keys: int) -> Tensor:
    """The mask of a sparse model's [batch, queries, chosen] keys. One that is out of range fills an unused place."""
    indices = indices[:, None] if indices.dim() == 3 else indices
    indices = indices.long().masked_fill((indices < 0) | (indices >= keys), keys)
    return indices.new_zeros((*indices.shape[:3], keys + 1), dtype=torch.bool).scatter_(3, indices, True)[..., :keys]


def _keys_in_use(queries: int, keys: int, position_ids: Tensor | None) -> int:
    """transformers omits a causal mask if the call's tokens are the first keys, or a single one is the last.

    Keys after them are a static cache's empty slots. A layer may keep only the last queries, but gets all positions.
    """
    tokens = queries if position_ids is None or position_ids.shape[-1] > keys else max(queries, position_ids.shape[-1])
    return keys if tokens == 1 else min(tokens, keys)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, offsets: tuple[Tensor, Tensor] | None, row_sinks: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """With offsets, the batch's rows lie end to end.

    The kernels take one sink for each head. Row sinks are [batch, heads, queries, 1], or broadcast to that.
    """
    rows = q.shape[:2]
    if offsets is not None:
        options["cu_seqlens"] = offsets[0].to(q.device), offsets[1].to(q.device)
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    if row_sinks is None:
        out = attention(q, k, v, **options)
        return (out if offsets is None else out.unflatten(0, rows)).contiguous(), None
    out, lse = attention(q, k, v, return_lse=True, **options)
    if offsets is not None:
        out, lse = out.unflatten(0, rows), lse.unflatten(1, rows).transpose(0, 1)
    return (out * torch.sigmoid(lse[..., None] - row_sinks).transpose(1, 2)).to(out.dtype).contiguous(), None


def _usable_pattern(mask: Tensor | None, q: Tensor, k: Tensor, has_offsets: bool, by_score: bool) -> Pattern | None:
    """A layer may have changed its lengths since the mask was made, or may say more about single scores."""
    if not isinstance(mask, DescribedMask) or (pattern := mask.pattern) is None:
        return None
    if mask.shape != (q.shape[0], 1, q.shape[1], k.shape[1]) or (by_score and (has_offsets or pattern.offsets)):
        return None
    if pattern.mask_mod is not None and (has_offsets or any([x.device != q.device for x in pattern.mask_mod.tables])):
        return None
    return None if has_offsets and (pattern.key_mask is not None or q.shape[1] != k.shape[1]) else pattern


def _decode_from_pages(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, pages: list[Tensor], **options: Any
) -> Tensor:
    """Continuous batching counts the new keys in its offsets, and leaves them to be stored."""
    k_cache, v_cache, table = pages
    lengths = sequences.k_offsets.diff() - sequences.q_offsets.diff()
    options |= {"k": k[0], "v": v[0], "page_table": table, "cu_seqlens": sequences.q_offsets}
    return cached_attention(q[0], k_cache, v_cache, lengths, **options)[None]


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    position_ids: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    deterministic: bool | None = None,
    output_attentions: bool | None = None,
    block_table: Tensor | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, dim], and gives [batch, length, heads, dim]."""
    refuse_attention_weights(output_attentions, module)
    refuse_unknown(others, module)
    if (cu_seq_lens_q is None) != (cu_seq_lens_k is None):
        raise InvalidError("only one of cu_seq_lens_q and cu_seq_lens_k is given: pass both")
    q, k, v = _as_kernel_inputs(module, query, key, value)
    batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]
    causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    window = _window(sliding_window)
    if sinks is not None and sinks.dim() == 1:
        s_aux, sinks = sinks if s_aux is None else torch.logaddexp(s_aux, sinks), None
    options: dict[str, Any] = {"scale": scaling, "softcap": softcap or 0.0, "sinks": s_aux}
    sequences = None
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        sequences = Sequences(cu_seq_lens_q, cu_seq_lens_k, (batch, queries, keys))
    if sequences and block_table is not None and k_cache is not None and v_cache is not None and sinks is None:
        pages = [k_cache, v_cache, block_table]
        return _decode_from_pages(q, k, v, sequences, pages, causal=causal, window=window, **options), None
    if block_table is not None:
        raise UnsupportedError("a block table needs k_cache, v_cache and offsets, and goes with no sinks by row")
    options |= {"dropout": dropout, "deterministic": bool(deterministic)}

    pattern = _usable_pattern(
        attention_mask, q, k, sequences is not None, position_bias is not None or indices is not None
    )
    offsets = None if pattern is None else pattern.offsets_within(sequences) if sequences else pattern.offsets
    if pattern and indices is None and (offsets or not sequences):
        options |= {"causal": pattern.causal, "window": pattern.window, "mask_mod": pattern.mask_mod}
        options["mask"] = None if pattern.key_mask is None else pattern.key_mask.to(q.device)
        options["bias"] = None if position_bias is None else position_bias[..., : pattern.keys]
        options["max_seqlen"] = (max_length_q, max_length_k) if sequences else None
        if pattern.keys < keys:
            k, v = k[:, : pattern.keys], v[:, : pattern.keys]
        return _attend(q, k, v, offsets, sinks, **options)

    if isinstance(attention_mask, DescribedMask):
        attention_mask = attention_mask.built()
    mask, bias = None if attention_mask is None else attention_mask[..., :keys], position_bias
    if mask is not None and mask.is_floating_point():
        bias = mask if bias is None else mask + bias
        mask = None
    if sequences:
        if bias is not None or indices is not None:
            mask = sequences.narrow(mask, q.device)
        elif attention_mask is not None:
            mask = sequences.narrow_unless_implied(attention_mask, causal, window)
        if mask is None:
            options |= {"causal": causal, "window": window, "max_seqlen": (max_length_q, max_length_k)}
            return _attend(q, k, v, (sequences.offsets_of_kept_queries(), sequences.k_offsets), sinks, **options)
    if indices is not None:
        mask = _selection(indices, keys) if mask is None else mask & _selection(indices, keys)

    if attention_mask is None:  # otherwise it holds the causal mask and the window too
        options |= {"causal": causal, "window": window}
        if causal and (used := _keys_in_use(queries, keys, position_ids)) < keys:
            k, v = k[:, :used], v[:, :used]
            mask, bias = (None if scores is None else scores[..., :used] for scores in (mask, bias))
        elif causal and queries > keys:
            options["causal"] = "top_left"
    return _attend(q, k, v, None, sinks, mask=mask, bias=bias, **options)


def additive_attention_forward(
    module: torch.nn.Module, *arguments: Any, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    """For models that get eager attention's masks. There the mask says everything, and none means that all is seen."""
    query = arguments[0] if arguments else keywords["query"]
    # Some also mix whole hidden states through this function, which no kernel is wide enough for.
    if query.shape[-1] > _WIDEST_HEAD and hasattr(
        file := sys.modules[type(module).__module__], "eager_attention_forward"
    ):
        return file.eager_attention_forward(module, *arguments, **keywords)
    return attention_forward(module, *arguments, **keywords | {"is_causal": False, "sliding_window": None})
