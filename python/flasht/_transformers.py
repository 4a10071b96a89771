"""An attention implementation for transformers 5."""

from typing import Any

import torch
from torch import Tensor

from flasht._attention import attention
from flasht._options import Causal

# A name that contains "flash" would send transformers down paths that assume the flash-attn package.
NAME = "ft"


def _explicit_masks(mask: Tensor | None, bias: Tensor | None, keys: int) -> dict[str, Tensor | None]:
    mask = None if mask is None else mask[..., :keys]
    if mask is None or not mask.is_floating_point():
        return {"mask": mask, "bias": bias}
    return {"bias": mask if bias is None else mask + bias}


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, dim], and gives [batch, length, heads, dim]."""
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    causal: Causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    window = (sliding_window - 1, sliding_window - 1) if sliding_window else (-1, -1)
    options: dict[str, Any] = {"scale": scaling, "dropout": dropout, "softcap": softcap or 0.0, "sinks": s_aux}

    if cu_seq_lens_q is not None and cu_seq_lens_k is not None and q.shape[0] == 1 and position_bias is None:
        lengths = (others.get("max_length_q"), others.get("max_length_k"))
        options |= {"cu_seqlens": (cu_seq_lens_q, cu_seq_lens_k), "max_seqlen": lengths}
        return attention(q[0], k[0], v[0], causal, window=window, **options)[None], None

    options |= _explicit_masks(attention_mask, position_bias, k.shape[1])
    if attention_mask is not None:  # it holds the causal mask and the window too
        return attention(q, k, v, **options), None
    # With no mask, several queries are the first ones, perhaps in an empty static cache, and a single one is the last.
    if causal and q.shape[1] > 1:
        causal = "top_left"
    return attention(q, k, v, causal, window=window, **options), None


def register_with_transformers() -> str:
    """Returns the name to pass as attn_implementation."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, sdpa_mask)
    return NAME
