"""PyTorch's scaled_dot_product_attention, as a function with its arguments."""

from typing import Any

import torch
from torch import Tensor

from flasht import _launch
from flasht._attention import attention
from flasht._convert import PLAIN_TYPES, require_tensors
from flasht._library import InvalidError
from flasht._options import Causal


def _four_axes(tensor: Tensor, batch: torch.Size) -> Tensor:
    if tensor.dim() == 4 and len(batch) == 1 and tensor.shape[0] == batch[0]:
        return tensor
    tensor = tensor[(None,) * (len(batch) + 3 - tensor.dim())]
    return tensor.expand(*batch, -1, -1, -1).flatten(0, len(batch) - 1)


def _alignment_of(mask: Any, rows: int, keys: int) -> Causal:
    """That for which one of PyTorch's causal mask objects stands. It is False for any other mask."""
    if mask is None or type(mask) in PLAIN_TYPES:
        return False
    from torch.nn.attention.bias import CausalBias, CausalVariant  # which loads the compiler, and so is slow

    if not isinstance(mask, CausalBias) or not hasattr(mask, "variant"):  # an op on one gives an empty shell
        return False
    if mask.variant == CausalVariant.UPPER_LEFT:
        return "top_left"
    if mask.seq_len_kv - mask.seq_len_q != keys - rows:
        raise InvalidError(
            f"attn_mask is causal_lower_right({mask.seq_len_q}, {mask.seq_len_kv}), "
            f"and there are {rows} queries and {keys} keys"
        )
    return "bottom_right"


def _mask_keyword(mask: Tensor, batch: torch.Size) -> dict[str, Tensor]:
    require_tensors({"mask": mask})
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise InvalidError(f"attn_mask is {mask.dtype}: it must be boolean, where true keeps, or floating point to add")
    if len(batch) > 1:
        # Joining the batch axes may copy it. A gradient has a value for each repeat, so they stay where it is wanted.
        stored = mask if mask.requires_grad and torch.is_grad_enabled() else _launch.unexpanded(mask, mask.dim())
        mask = _four_axes(stored, batch).expand(-1, *(1, 1, 1, *mask.shape)[-3:])
    return {"bias" if mask.is_floating_point() else "mask": mask}


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch.nn.functional.scaled_dot_product_attention, in float16 or bfloat16. A mask may go with is_causal."""
    inputs = (query, key, value)
    require_tensors({"query": query, "key": key, "value": value})
    if min(tensor.dim() for tensor in inputs) < 2:
        raise InvalidError("query, key and value must be [..., length, dim]")
    axes = max(tensor.dim() for tensor in inputs)
    batch = torch.broadcast_shapes((1,), *(tensor.shape[:-3] for tensor in inputs))
    q, k, v = (_four_axes(tensor, batch) for tensor in inputs)
    if not enable_gqa and q.shape[1] != k.shape[1] and q.shape[1] != 1 and k.shape[1] != 1:
        raise InvalidError(f"query has {q.shape[1]} heads and key has {k.shape[1]}: pass enable_gqa=True")
    kv_heads = max(k.shape[1], v.shape[1])
    q, k, v = (x.expand(-1, kv_heads, -1, -1) if x.shape[1] == 1 else x for x in (q, k, v))
    options: dict[str, Any] = {"causal": "top_left" if is_causal else False, "scale": scale, "dropout": dropout_p}
    if causal := _alignment_of(attn_mask, q.shape[2], k.shape[2]):
        if is_causal:
            raise InvalidError("attn_mask is a causal mask already, with an alignment of its own: leave out is_causal")
        options["causal"] = causal
    elif attn_mask is not None:
        options.update(_mask_keyword(attn_mask, batch))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out: Tensor = attention(q, k, v, **options).transpose(1, 2)
    return out.reshape((*batch, *out.shape[1:])[-axes:])
