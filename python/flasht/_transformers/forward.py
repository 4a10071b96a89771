"""The function that a model's attention layers call."""

import sys
from typing import Any

import torch
from torch import Tensor

from flasht import InvalidError, attention
from flasht._transformers.keywords import refuse_attention_weights, refuse_unknown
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


def _attend_ragged(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, **options: Any) -> tuple[Tensor, Tensor]:
    offsets = (sequences.offsets_of_kept_queries().to(q.device), sequences.k_offsets.to(q.device))
    rows = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1))
    out, lse = attention(*rows, return_lse=True, cu_seqlens=offsets, **options)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _with_row_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """The kernels take one sink for each head. These are [batch, heads, queries, 1], or broadcast to that."""
    return (out * torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)).to(out.dtype)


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
    options: dict[str, Any] = {"scale": scaling, "dropout": dropout, "softcap": softcap or 0.0, "sinks": s_aux}
    options["deterministic"] = bool(deterministic)

    mask, bias = None if attention_mask is None else attention_mask[..., :keys], position_bias
    if mask is not None and mask.is_floating_point():
        bias = mask if bias is None else mask + bias
        mask = None
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        sequences = Sequences(cu_seq_lens_q, cu_seq_lens_k, (batch, queries, keys))
        if bias is not None or indices is not None:
            mask = sequences.narrow(mask, q.device)
        elif attention_mask is not None:
            mask = sequences.narrow_unless_implied(attention_mask, causal, window)
        if mask is None:
            options |= {"causal": causal, "window": window, "max_seqlen": (max_length_q, max_length_k)}
            out, lse = _attend_ragged(q, k, v, sequences, **options)
            return (out if sinks is None else _with_row_sinks(out, lse, sinks)).contiguous(), None
    if indices is not None:
        mask = _selection(indices, keys) if mask is None else mask & _selection(indices, keys)

    if attention_mask is None:  # otherwise it holds the causal mask and the window too
        options |= {"causal": causal, "window": window}
        if causal and (used := _keys_in_use(queries, keys, position_ids)) < keys:
            k, v = k[:, :used], v[:, :used]
            mask, bias = (None if scores is None else scores[..., :used] for scores in (mask, bias))
        elif causal and queries > keys:
            options["causal"] = "top_left"
    if sinks is None:
        return attention(q, k, v, mask=mask, bias=bias, **options).contiguous(), None
    return _with_row_sinks(
        *attention(q, k, v, return_lse=True, mask=mask, bias=bias, **options), sinks
    ).contiguous(), None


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
