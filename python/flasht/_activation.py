"""Stands behind PyTorch's own flash attention ops."""

from typing import Any

import torch
from torch import Tensor

from flasht import _launch, _library, _passes
from flasht._library import UnsupportedError
from flasht._options import Options
from flasht.flash_attn._low_level import marked, options_of

NAME = "FLASHT"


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


def _kernel_options(dropout: float, is_causal: bool, keywords: dict[str, Any], longest: tuple[int, int]) -> Options:
    left, right = (
        -1 if keywords.get(name) is None else keywords[name] for name in ("window_size_left", "window_size_right")
    )
    return options_of(dropout, keywords.get("scale"), is_causal, (left, right), 0.0, longest)


def kernel_forward(query: Tensor, key: Tensor, value: Tensor, *given: Any, **keywords: Any) -> tuple[Tensor, ...]:
    """aten::_flash_attention_forward, which jagged tensors and varlen_attn reach. Its rows are laid out as ours."""
    q_offsets, k_offsets, longest_q, longest_k, dropout_p, is_causal, return_debug_mask = given
    if return_debug_mask:
        raise UnsupportedError("FlashT has no debug mask")
    tensors = _passes.given(q=query, k=key, v=value, cu_seqlens_q=q_offsets, cu_seqlens_k=k_offsets)
    tensors |= _passes.given(seqused_k=keywords.get("seqused_k"), alibi_slopes=keywords.get("alibi_slopes"))
    with torch.no_grad():
        out, lse, state = _passes.forward(
            tensors, _kernel_options(dropout_p, is_causal, keywords, (longest_q, longest_k))
        )
    laid_out = torch.empty_like(query) if out.shape == query.shape and not query.is_contiguous() else out
    out = out if laid_out.stride() == out.stride() else laid_out.copy_(out)
    return out, marked(lse), state.view(torch.uint64), query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def kernel_backward(d_out: Tensor, *saved: Any, **keywords: Any) -> tuple[Tensor, ...]:
    q, k, v, out, lse, q_offsets, k_offsets, longest_q, longest_k, dropout_p, is_causal, state, _ = saved
    tensors = _passes.given(q=q, k=k, v=v, out=out, lse=lse, d_out=d_out)
    tensors |= _passes.given(cu_seqlens_q=q_offsets, cu_seqlens_k=k_offsets) if q.dim() == 3 else {}
    targets = {"d_q": torch.empty_like(q), "d_k": torch.empty_like(k), "d_v": torch.empty_like(v)}
    options = _kernel_options(dropout_p, is_causal, keywords, (longest_q, longest_k))
    return tuple(_passes.backward(tensors, targets, options, state))


class Override:
    """Stands behind PyTorch's flash attention until it is removed."""

    def __init__(self, dispatch_key: str = "CUDA") -> None:
        self._library: Any = torch.library.Library("aten", "IMPL", dispatch_key)
        self._library.impl("_scaled_dot_product_flash_attention", flash_forward)
        self._library.impl("_scaled_dot_product_flash_attention_backward", flash_backward)
        self._library.impl("_flash_attention_forward", kernel_forward)
        self._library.impl("_flash_attention_backward", kernel_backward)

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
