"""FlashAttention-2's passes one by one, as context-parallel libraries call them. Autograd does not follow these."""

import torch
from torch import Tensor

from flasht import _passes
from flasht._launch import Tensors
from flasht._library import UnsupportedError
from flasht._options import Options, alignment, length_hint, real, whole
from flasht.flash_attn._weights import signed_weights

Results = tuple[Tensor, Tensor, Tensor, Tensor]  # out, softmax_lse, S_dmask and rng_state


def marked(lse: Tensor) -> Tensor:
    """This interface gives a row with no keys an LSE of plus infinity."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def options_of(
    dropout: float,
    scale: float | None,
    causal: bool,
    window: tuple[int, int],
    softcap: float,
    longest: tuple[int | None, int | None] = (None, None),
    deterministic: bool = False,
) -> Options:
    return Options(
        alignment(causal),
        None if scale is None else real("softmax_scale", scale),
        whole("window_size", window[0]),
        whole("window_size", window[1]),
        softcap=real("softcap", softcap),
        dropout=real("dropout_p", dropout),
        longest_q=length_hint(longest[0]),
        longest_kv=length_hint(longest[1]),
        deterministic=bool(deterministic),
    )


def attend(tensors: Tensors, options: Options, with_weights: bool) -> Results:
    out, lse, state = _passes.forward(tensors, options)
    wanted = with_weights and options.dropout > 0
    return out, marked(lse), signed_weights(tensors, options, state) if wanted else out.new_empty(0), state


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> Results:
    options = options_of(dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap)
    with torch.no_grad():
        return attend(_passes.given(q=q, k=k, v=v, alibi_slopes=alibi_slopes), options, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> Results:
    """Rows in no sequence always give 0, whatever zero_tensors says."""
    window, longest = (window_size_left, window_size_right), (max_seqlen_q, max_seqlen_k)
    tensors = _passes.given(q=q, k=k, v=v, cu_seqlens_q=cu_seqlens_q, alibi_slopes=alibi_slopes)
    if leftpad_k is not None and block_table is None:
        raise UnsupportedError("leftpad_k needs a block table here: put the padding between the offsets instead")
    if block_table is None:
        tensors |= _passes.given(cu_seqlens_k=cu_seqlens_k, seqused_k=seqused_k)
    elif dropout_p != 0:
        raise UnsupportedError("dropout does not go with a block table")
    else:
        lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
        tensors |= _passes.given(cache_seqlens=lengths, page_table=block_table, cache_leftpad=leftpad_k)
    with torch.no_grad():
        return attend(tensors, options_of(dropout_p, softmax_scale, causal, window, softcap, longest), return_softmax)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    window = window_size_left, window_size_right
    options = options_of(dropout_p, softmax_scale, causal, window, softcap, deterministic=deterministic)
    tensors = _passes.given(q=q, k=k, v=v, out=out, lse=softmax_lse, d_out=dout, alibi_slopes=alibi_slopes)
    _passes.backward(tensors, _passes.given(d_q=dq, d_k=dk, d_v=dv), options, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    window, longest = (window_size_left, window_size_right), (max_seqlen_q, max_seqlen_k)
    options = options_of(dropout_p, softmax_scale, causal, window, softcap, longest, deterministic)
    tensors = _passes.given(q=q, k=k, v=v, out=out, lse=softmax_lse, d_out=dout, alibi_slopes=alibi_slopes)
    tensors |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    _passes.backward(tensors, _passes.given(d_q=dq, d_k=dk, d_v=dv), options, rng_state)
