"""The native API's keyword arguments, for type checkers: an overload can name them only this way."""

from typing import Any, TypedDict

from flasht._options import Causal, Origin, Schedule


class _Shared(TypedDict, total=False):
    window: tuple[int, int]
    chunk: int
    softcap: float
    alibi_slopes: Any
    sinks: Any
    bias: Any
    mask: Any
    block_mask: Any
    block_mask_size: tuple[int, int]
    mask_mod: Any
    score_mod: Any
    cu_seqlens: Any
    splits: int
    invariant: bool
    out: Any
    workspace: Any
    sm_margin: int
    descales: tuple[Any, Any, Any] | None
    out_dtype: Any
    schedule: Schedule


class AttentionKeywords(_Shared, total=False):
    dropout: float
    seqused: Any
    max_seqlen: int | tuple[int, int] | None
    deterministic: bool
    quantize: bool
    origin: Origin | None
    backward_schedule: Schedule


class CacheKeywords(_Shared, total=False):
    qv: Any
    draft_mask: Any
    plan: Any
    k: Any
    v: Any
    page_table: Any
    cache_batch_idx: Any
    cache_leftpad: Any
    rotary: tuple[Any, Any] | None
    rotary_interleaved: bool
    rotary_seqlens: Any
    max_seqlen: int | None
    causal: Causal
    scale: float | None
