"""Attention on PyTorch tensors."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from flasht import _call
from flasht._call import Causal, Schedule
from flasht._library import InvalidError, Problem


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: Causal = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    **options: Any,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: Causal = ...,
    scale: float | None = ...,
    *,
    return_lse: Literal[True],
    **options: Any,
) -> tuple[Tensor, Tensor]: ...


def attention(  # type: ignore[misc]  # the overloads leave the keywords to this signature
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: Causal = False,
    scale: float | None = None,
    return_lse: bool = False,
    *,
    window: tuple[int, int] = (-1, -1),
    chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seqlens: Tensor | tuple[Tensor, Tensor] | None = None,
    seqused: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
    schedule: Schedule = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """softmax(scale q k^T) v, on the current stream.

    Args:
        q: [batch, q_length, heads, dim], float16 or bfloat16. dim is a multiple of 8, up to 256.
        k: [batch, kv_length, kv_heads, dim], where kv_heads divides heads.
        v: [batch, kv_length, kv_heads, value_dim].
        causal: True aligns the mask bottom right, as FlashAttention does; "top_left" is PyTorch's is_causal.
        scale: any finite number; dim ** -0.5 by default.
        return_lse: also return each row's log-sum-exp, float32 [batch, heads, q_length].
        window: how many keys to keep (left, right) of a row's own position; a negative side is unbounded.
        chunk: if not 0, a row sees only the chunk of that many keys that holds its own position.
        softcap: if not 0, each scaled score s becomes softcap * tanh(s / softcap).
        alibi_slopes: [heads] or [batch, heads]; slope * distance is subtracted from each score.
        sinks: [heads] logits that join the softmax's denominator and have no value.
        cu_seqlens: [batch + 1] offsets that make the batch ragged, or a pair of them for queries and keys. Inputs and
            results then have no batch axis, and rows in no sequence give 0.
        seqused: [batch] rows that each sequence of a ragged batch uses, or a pair for queries and keys.
        schedule: overrides, such as {"block_size": "128x64", "max": "lazy"}, or the same as name=value text.

    Returns:
        [batch, q_length, heads, value_dim], or that and the log-sum-exp. A row that sees no key gives 0 and -inf.
    """
    problem = _call.describe(causal, scale, window, chunk, softcap, schedule)
    if cu_seqlens is not None:
        _call.check_inputs(q, k, v, ("length", "heads", "dim"))
        lengths = _describe_ragged(problem, q, k, cu_seqlens, seqused)
    elif seqused is not None:
        raise InvalidError("seqused needs a ragged batch: pass cu_seqlens too")
    else:
        _call.check_inputs(q, k, v, ("batch", "length", "heads", "dim"))
        problem.batch, problem.q_length, problem.kv_length = *q.shape[:2], k.shape[1]
        lengths = {}
    return _call.forward(problem, (q, k, v), lengths, alibi_slopes, sinks, return_lse)


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return value, value
    if len(value) != 2 or not all(side is None or isinstance(side, Tensor) for side in value):
        raise TypeError(f"{name} must be a torch.Tensor, or a pair of them for queries and keys")
    return value[0], value[1]


def _describe_ragged(problem: Problem, q: Tensor, k: Tensor, cu_seqlens: object, seqused: object) -> _call.Arrays:
    offsets, used = _pair("cu_seqlens", cu_seqlens), _pair("seqused", seqused)
    for side in offsets:
        _call.require_tensor("cu_seqlens", side)
    batch = problem.batch = max(offsets[0].numel() - 1, 0)
    problem.total_q, problem.total_k = len(q), len(k)
    # The true lengths are on the device. Their means are enough to choose a kernel.
    problem.q_length, problem.kv_length = len(q) // max(batch, 1), len(k) // max(batch, 1)
    arrays: _call.Arrays = {}
    for index, side in enumerate("qk"):
        arrays |= _call.small_array(f"cu_seqlens_{side}", offsets[index], torch.int32, q, (batch + 1,))
        arrays |= _call.small_array(f"seqused_{side}", used[index], torch.int32, q, (batch,))
    return arrays
