"""FlashAttention-4's interface. Its functions return the output, and the LSE or None."""

from typing import Any

from torch import Tensor

from flasht import flash_attn_3
from flasht._library import UnsupportedError

__version__ = "4.0.0"  # the release whose interface this is

Window = tuple[int | None, int | None]
Results = tuple[Tensor, Tensor | None]

_HINTS = ("min_seqlen_k", "scheduler_metadata", "seqlen_k_per_split", "disable_scheduler_metadata", "config")


def _shared(window: Window, sinks: Tensor | None, softcap: float | None, others: dict[str, Any]) -> dict[str, Any]:
    for name, value in others.items():
        if not (value is None or value is False or name in _HINTS):
            raise UnsupportedError(
                f"FlashT does not take FlashAttention-4's {name}: leave it out, or use flasht.attention"
            )
    left, right = (-1 if side is None else side for side in window)
    if (left, right) != (-1, -1) and any(side is not None and side < 0 for side in window):
        raise UnsupportedError(f"window_size is {window}: FlashT takes no negative side here, so use None for no bound")
    return {"window_size": (left, right), "sinks": sinks, "softcap": softcap or 0.0}


def _results(result: Any) -> Results:
    return (result, None) if isinstance(result, Tensor) else (result[0], result[1])


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float | None = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    *,
    return_lse: bool = False,
    **others: Any,
) -> Results:
    """Attention on [batch, length, heads, dim]."""
    options = _shared(window_size, learnable_sink, softcap, {**others, "gather_kv_indices": gather_kv_indices})
    options.update({"num_splits": num_splits, "deterministic": deterministic, "return_attn_probs": return_lse})
    return _results(flash_attn_3.flash_attn_func(q, k, v, softmax_scale, causal, qv, **options))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    min_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    page_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (None, None),
    learnable_sink: Tensor | None = None,
    softcap: float | None = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    *,
    return_lse: bool = False,
    **others: Any,
) -> Results:
    """Attention on [total, heads, dim]. With a page table, k and v are pages, and there is no gradient."""
    others = {**others, "gather_kv_indices": gather_kv_indices, "seqused_q": None if page_table is None else seqused_q}
    options = _shared(window_size, learnable_sink, softcap, others)
    options.update({"qv": qv, "softmax_scale": softmax_scale, "causal": causal, "num_splits": num_splits})
    if page_table is not None:
        lengths = cu_seqlens_k.diff() if seqused_k is None and cu_seqlens_k is not None else seqused_k
        options.update({"cache_seqlens": lengths, "page_table": page_table, "return_softmax_lse": return_lse})
        options.update({"cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q})
        return _results(flash_attn_3.flash_attn_with_kvcache(q, k, v, **options))
    options.update({"deterministic": deterministic, "return_attn_probs": return_lse})
    sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k
    return _results(flash_attn_3.flash_attn_varlen_func(q, k, v, *sizes, **options))
