"""PyTorch's scaled_dot_product_attention: a function with its arguments, and an implementation behind its own."""

from typing import Any

import torch
from torch import Tensor

from flasht import _launch, _library
from flasht._attention import attention
from flasht._convert import PLAIN_TYPES, require_tensors
from flasht._library import InvalidError, UnsupportedError
from flasht._options import Causal, Options

NAME = "FLASHT"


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


def _like(tensor: Tensor) -> Tensor:
    """Compiled graphs count on the layout that PyTorch's own kernel gives a result."""
    return torch.empty_like(tensor.transpose(1, 2))


def _run(inputs: dict[str, Tensor], results: dict[str, Tensor], seed: Tensor, options: Options) -> None:
    if options.dropout > 0:
        inputs["dropout_seed_pointer"] = seed
    _launch.run(inputs, results, options)


def _options(dropout: float, is_causal: bool, scale: float | None) -> Options:
    causal = _library.CAUSAL_BOTTOM_RIGHT if is_causal else _library.CAUSAL_NONE
    return Options(causal, scale, dropout=dropout, deterministic=torch.are_deterministic_algorithms_enabled())


def flash_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if return_debug_mask:
        raise UnsupportedError("FlashT has no debug mask")
    inputs = {"q": query.transpose(1, 2), "k": key.transpose(1, 2), "v": value.transpose(1, 2)}
    out, lse = _like(query), _launch.new_lse(inputs["q"])
    seed = query.new_empty(2, dtype=torch.int64)
    if dropout_p > 0:
        seed.random_()
    results = {"out": out, "lse": lse}
    if query.requires_grad or key.requires_grad:
        results["out_residual"] = _launch.new_residual(out)
    _run(inputs, results, seed, _options(dropout_p, is_causal, scale))
    random_state = seed.view(torch.uint64), query.new_empty((), dtype=torch.uint64)
    # Autograd saves the offsets, which a dense batch does not have, so the residual takes their place.
    offsets = results.get("out_residual"), None
    return out.transpose(1, 2), lse, *offsets, query.shape[2], key.shape[2], *random_state, query.new_empty(0)


def flash_backward(d_out: Tensor, *saved: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    query, key, value, out, lse, residual, *_, dropout_p, is_causal, seed, _ = saved
    rows = {"q": query, "k": key, "v": value, "out": out, "d_out": d_out}
    inputs = {name: tensor.transpose(1, 2) for name, tensor in rows.items()} | {"lse": lse}
    if residual is not None and residual.dtype == torch.int8:
        inputs["out_residual"] = residual
    gradients = {"d_q": _like(query), "d_k": _like(key), "d_v": _like(value)}
    _run(inputs, gradients, seed, _options(dropout_p, is_causal, scale))
    return tuple(gradient.transpose(1, 2) for gradient in gradients.values())


class Override:
    """Stands behind PyTorch's flash attention until it is removed."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library: Any = torch.library.Library("aten", "IMPL", dispatch_key)
        self._library.impl("_scaled_dot_product_flash_attention", flash_forward)
        self._library.impl("_scaled_dot_product_flash_attention_backward", flash_backward)

    def remove(self) -> None:
        self._library = None


def register_with_pytorch() -> str:
    """Returns the name to give torch.nn.attention.activate_flash_attention_impl.

    PyTorch sends no explicit mask that way, and may prefer cuDNN unless sdpa_kernel(FLASH_ATTENTION) is in force.
    """
    if not hasattr(torch.nn.attention, "register_flash_attention_impl"):
        raise UnsupportedError(
            f"PyTorch {torch.__version__} takes no flash attention of ours: upgrade it, "
            "or call flasht.scaled_dot_product_attention"
        )
    torch.nn.attention.register_flash_attention_impl(NAME, register_fn=Override)
    return NAME
