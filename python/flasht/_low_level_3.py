"""FlashAttention-3's passes one by one. Autograd does not follow these."""

from typing import Any

import torch
from torch import Tensor

from flasht import _passes
from flasht._library import UnsupportedError
from flasht.flash_attn._low_level import options_of


def _window(pair: tuple[int, int], left: int | None, right: int | None) -> tuple[int, int]:
    """Its releases differ in which form they take."""
    return pair[0] if left is None else left, pair[1] if right is None else right


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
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
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, Tensor, None, None]:
    """The last two results would be the original's own scratch memory."""
    from flasht import flash_attn_3  # which imports this file

    options: dict[str, Any] = {"qv": qv, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    options.update({"softmax_scale": softmax_scale, "causal": causal, "attention_chunk": attention_chunk})
    options.update({"window_size": _window(window_size, window_size_left, window_size_right), "softcap": softcap})
    options.update({"num_splits": num_splits, "sm_margin": sm_margin})
    of_a_cache = (k_new, page_table, kv_batch_idx, leftpad_k, rotary_cos)
    found: Any
    with torch.no_grad():
        if any([x is not None for x in of_a_cache]):
            if seqused_q is not None or cu_seqlens_k is not None:
                raise UnsupportedError(
                    "a cache goes with neither seqused_q nor cu_seqlens_k: give lengths as seqused_k"
                )
            options.update({"cache_seqlens": seqused_k, "cache_batch_idx": kv_batch_idx, "cache_leftpad": leftpad_k})
            options.update({"page_table": page_table, "cu_seqlens_q": cu_seqlens_q, "max_seqlen_q": max_seqlen_q})
            options.update({"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "rotary_seqlens": seqlens_rotary})
            options.update({"cu_seqlens_k_new": cu_seqlens_k_new, "rotary_interleaved": rotary_interleaved})
            found = flash_attn_3.flash_attn_with_kvcache(q, k, v, k_new, v_new, return_softmax_lse=True, **options)
        elif all([x is None for x in (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)]):
            found = flash_attn_3.flash_attn_func(q, k, v, return_attn_probs=True, **options)
        else:
            sizes = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k
            found = flash_attn_3.flash_attn_varlen_func(q, k, v, *sizes, return_attn_probs=True, **options)
        return found[0] if out is None else out.copy_(found[0]), found[1], None, None


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # spelled as the original spells it
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
    *,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, None]:
    window, longest = _window(window_size, window_size_left, window_size_right), (max_seqlen_q, max_seqlen_k)
    options = options_of(0.0, softmax_scale, causal, window, softcap, longest, deterministic)
    tensors = _passes.given(q=q, k=k, v=v, out=out, lse=softmax_lse, d_out=dout, seqused_q=sequed_q, seqused_k=sequed_k)
    tensors |= _passes.given(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    targets = _passes.given(d_q=dq, d_k=dk, d_v=dv)
    d_q, d_k, d_v = _passes.backward(tensors, targets, options._replace(sm_margin=max(sm_margin, 0)), None)
    return d_q, d_k, d_v, None
