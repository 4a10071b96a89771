"""The native API."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from flasht import _dlpack
from flasht._library import InvalidError, UnsupportedError
from flasht._options import (
    ALIGNMENTS,
    TENSOR,
    Causal,
    Mods,
    Options,
    Origin,
    Schedule,
    alignment,
    given_results,
    length_hint,
    origin_fields,
    out_dtype_code,
    pair,
    real,
    schedule_text,
    sides,
    whole,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from flasht._keywords import AttentionKeywords, CacheKeywords
    from flasht._mods import Mod
    from flasht._plan import Plan

    ModFunction = Callable[..., Any] | Mod

Array = TypeVar("Array")  # torch.Tensor, or a DLPack array's type
Descales = tuple[Array | None, Array | None, Array | None]

if TENSOR:
    from flasht import _buffers, _merge, _mods, _torch  # noqa: F401  (a saved program may need the merge's op)

_WINDOW, _BLOCK = "(left, right), with -1 for an unbounded side", "(rows, keys)"


# What `attention` compares its rarer options with, since converting them all costs a tenth of a call.
_USUAL = ((-1, -1), 0, 0.0, 0.0, (128, 128), 0, 0, False, False, False)
_USUAL_OPTIONS = {causal: Options(causal) for causal in ALIGNMENTS.values()}


def _attend(
    arrays: dict[str, Any], options: Options, cached: bool, return_lse: bool, out: Any, workspace: Any, plan: Any = None
) -> Any:
    results: Sequence[Any]
    if not isinstance(arrays["q"], TENSOR):
        if workspace is not None or plan is not None:
            raise UnsupportedError("workspace and plan take torch tensors: pass those, or use the C API")
        results = _dlpack.attend(arrays, options, return_lse, given_results(out, return_lse))
    elif out is None and workspace is None and plan is None and "qv" not in arrays:
        results = _torch.attend(arrays, options, cached, return_lse)
    else:
        buffers = _buffers.Buffers(given_results(out, return_lse), workspace, plan)
        results = _buffers.attend(arrays, options, cached, return_lse, buffers)
    return (results[0], results[1]) if return_lse else results[0]


def _add_mods(arrays: dict[str, Any], mask_mod: Any, score_mod: Any) -> Mods | None:
    if mask_mod is None and score_mod is None:
        return None
    if not isinstance(arrays["q"], TENSOR):
        raise UnsupportedError("mods take torch tensors: pass those, or use the C API")
    return _mods.add_mods(arrays, mask_mod, score_mod)


def _descales(descales: Descales[Any]) -> dict[str, Any]:
    if not isinstance(descales, (tuple, list)) or len(descales) != 3:
        raise TypeError("descales must be a tuple of those for q, k and v, with None where there is none")
    return _given(q_descale=descales[0], k_descale=descales[1], v_descale=descales[2])


def _given(**arrays: Any) -> dict[str, Any]:
    return {name: array for name, array in arrays.items() if array is not None}


@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: Causal = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    **options: "Unpack[AttentionKeywords]",
) -> Array: ...


@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: Causal = ...,
    scale: float | None = ...,
    *,
    return_lse: Literal[True],
    **options: "Unpack[AttentionKeywords]",
) -> tuple[Array, Array]: ...


def attention(
    q: Array,
    k: Array,
    v: Array,
    causal: Causal = False,
    scale: float | None = None,
    return_lse: bool = False,
    *,
    window: tuple[int, int] = (-1, -1),
    chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    block_mask: Array | None = None,
    block_mask_size: tuple[int, int] = (128, 128),
    mask_mod: "ModFunction | None" = None,
    score_mod: "ModFunction | None" = None,
    dropout: float = 0.0,
    cu_seqlens: Array | tuple[Array, Array] | None = None,
    seqused: Array | tuple[Array | None, Array | None] | None = None,
    max_seqlen: int | tuple[int, int] | None = None,
    splits: int = 0,
    sm_margin: int = 0,
    deterministic: bool = False,
    descales: Descales[Array] | None = None,
    out_dtype: object = None,
    quantize: bool = False,
    schedule: Schedule = None,
    backward_schedule: Schedule = None,
    origin: Origin | None = None,
    invariant: bool = False,
    out: Array | tuple[Array, Array] | None = None,
    workspace: Array | None = None,
) -> Array | tuple[Array, Array]:
    """softmax(scale q k^T) v, on the current stream. Gradients reach q, k, v, bias and sinks, from both results.

    Args:
        q: [batch, q_length, heads, dim], float16, bfloat16 or float8_e4m3fn. dim is up to 576.
        k: [batch, kv_length, kv_heads, dim], where kv_heads divides heads. k and v may be float8_e4m3fn under any q.
        v: [batch, kv_length, kv_heads, value_dim]. value_dim is up to 512.
        causal: True aligns the mask bottom right, as FlashAttention does; "top_left" is PyTorch's is_causal.
        scale: any finite number; dim ** -0.5 by default.
        return_lse: also return each row's log-sum-exp, float32 [batch, heads, q_length].
        window: how many keys to keep (left, right) of a row's own position; a negative side is unbounded.
        chunk: if not 0, a row sees only the chunk of that many keys that holds its own position.
        softcap: if not 0, each scaled score s becomes softcap * tanh(s / softcap).
        alibi_slopes: [heads] or [batch, heads]; slope * distance is subtracted from each score.
        sinks: [heads] logits that join the softmax's denominator and have no value.
        bias: added to the scores; broadcasts to [batch, heads, q_length, kv_length].
        mask: True keeps a score; broadcasts likewise. Tiles that it hides altogether cost nothing.
        block_mask: the same, with one element for each block of scores.
        block_mask_size: the (rows, keys) of such a block.
        mask_mod: a function of (b, h, q_idx, kv_idx) that says whether a score is kept, as in FlexAttention.
        score_mod: a function of (score, b, h, q_idx, kv_idx) that gives the new score. Its tensors get gradients.
        dropout: the share of weights to drop, by PyTorch's random generator.
        cu_seqlens: [batch + 1] offsets that make the batch ragged, or a pair of them for queries and keys. Inputs and
            results then have no batch axis, and rows in no sequence give 0.
        seqused: [batch] rows that each sequence of a ragged batch uses, or a pair for queries and keys.
        max_seqlen: a ragged batch's longest length, or a pair of them. It helps to choose a kernel.
        splits: how many blocks share each sequence's keys when decoding; 0 levels the work.
        sm_margin: how many SMs to leave to other work, such as communication.
        deterministic: make gradients repeat bit for bit, as torch.use_deterministic_algorithms also does.
        descales: for q, k and v, numbers by which float8_e4m3fn values are multiplied. Each is None, broadcasts to
            [batch, heads], or is [batch, blocks, heads] with a block for each 128 rows.
        out_dtype: for a float8_e4m3fn q: float16, or bfloat16 by default.
        quantize: turn q, k and v into float8_e4m3fn first. It is about 5% off, and faster on long rows of wide heads.
        schedule: overrides, such as {"block_size": "128x64", "max": "lazy"}, or the same as name=value text.
        backward_schedule: likewise, for the backward pass.
        origin: where these tensors lie in a larger attention, for masks by position, ALiBi, dropout and mods.
        invariant: make a row's bits depend neither on its batch nor on where its prompt was cut.
        out: where to write the output, or a pair for it and the log-sum-exp. There is then no gradient.
        workspace: scratch memory to use instead of allocating any; `prepare` gives its size.

    Returns:
        [batch, q_length, heads, value_dim], or that and the log-sum-exp. A row that sees no key gives 0 and -inf.
    """
    arrays = {"q": q, "k": k, "v": v}
    if not (alibi_slopes is sinks is bias is mask is block_mask is None):
        arrays.update(_given(alibi_slopes=alibi_slopes, sinks=sinks, bias=bias, mask=mask, block_mask=block_mask))
    if descales is not None:
        arrays.update(_descales(descales))
    if cu_seqlens is not None:
        offsets, used = pair("cu_seqlens", cu_seqlens), pair("seqused", seqused)
        arrays.update(_given(cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1], seqused_q=used[0], seqused_k=used[1]))
    elif seqused is not None:
        raise InvalidError("seqused needs a ragged batch: pass cu_seqlens too")
    common = alignment(causal), None if scale is None else real("scale", scale)
    rare = (window, chunk, softcap, dropout, block_mask_size, splits, sm_margin, deterministic, quantize, invariant)
    if (
        max_seqlen is None
        and schedule is backward_schedule is out_dtype is None
        and origin is None
        and mask_mod is None
        and score_mod is None
        and type(window) is tuple
        and rare == _USUAL
    ):
        options = _USUAL_OPTIONS[common[0]] if scale is None else Options(*common)
        return _attend(arrays, options, False, return_lse, out, workspace)
    longest_q, longest_kv = pair("max_seqlen", max_seqlen)
    options = Options(
        *common,
        *sides("window", window, _WINDOW),
        whole("chunk", chunk),
        real("softcap", softcap),
        real("dropout", dropout),
        length_hint(longest_q),
        length_hint(longest_kv),
        *sides("block_mask_size", block_mask_size, _BLOCK),
        whole("splits", splits),
        False,
        bool(deterministic),
        schedule_text(schedule),
        schedule_text(backward_schedule),
        bool(quantize),
        out_dtype_code(out_dtype),
        whole("sm_margin", sm_margin),
        bool(invariant),
        False,
        origin_fields(origin),
        mods=_add_mods(arrays, mask_mod, score_mod),
    )
    return _attend(arrays, options, False, return_lse, out, workspace)


@overload
def cached_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_seqlens: Array,
    *,
    return_lse: Literal[False] = ...,
    **options: "Unpack[CacheKeywords]",
) -> Array: ...


@overload
def cached_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_seqlens: Array,
    *,
    return_lse: Literal[True],
    **options: "Unpack[CacheKeywords]",
) -> tuple[Array, Array]: ...


def cached_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_seqlens: Array,
    *,
    k: Array | None = None,
    v: Array | None = None,
    page_table: Array | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    rotary: tuple[Array, Array] | None = None,
    rotary_interleaved: bool = False,
    rotary_seqlens: Array | None = None,
    cu_seqlens: Array | tuple[Array | None, Array | None] | None = None,
    max_seqlen: int | None = None,
    causal: Causal = False,
    scale: float | None = None,
    return_lse: bool = False,
    window: tuple[int, int] = (-1, -1),
    chunk: int = 0,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    block_mask: Array | None = None,
    block_mask_size: tuple[int, int] = (128, 128),
    mask_mod: "ModFunction | None" = None,
    score_mod: "ModFunction | None" = None,
    splits: int = 0,
    sm_margin: int = 0,
    descales: Descales[Array] | None = None,
    out_dtype: object = None,
    schedule: Schedule = None,
    qv: Array | None = None,
    draft_mask: Array | None = None,
    invariant: bool = False,
    out: Array | tuple[Array, Array] | None = None,
    workspace: Array | None = None,
    plan: "Plan | None" = None,
) -> Array | tuple[Array, Array]:
    """Attention over a KV cache, after writing any new keys and values into it. It has no gradient.

    Lengths and indices are read on the device, so one captured graph serves every step.

    Args:
        q: [batch, q_length, heads, dim].
        k_cache: [entries, capacity, kv_heads, dim], or [pages, page_size, kv_heads, dim] with a page table.
        v_cache: likewise, with value_dim. For latent attention (MLA), a view of k_cache's first columns.
        cache_seqlens: [batch] slots in use before this call, padding included. It is not changed.
        k: new keys, [batch, new_length, kv_heads, dim]. A sequence whose keys do not all fit gets NaN.
        v: their values.
        page_table: [batch, pages for each sequence].
        cache_batch_idx: [batch] entries of a cache without pages; by default each sequence's own number.
        cache_leftpad: [batch] first slots.
        rotary: (cos, sin), each [positions, rotary_dim / 2]. They turn q and the new keys.
        rotary_interleaved: pairs of columns are neighbours, and not rotary_dim / 2 apart.
        rotary_seqlens: [batch] positions of the first new keys; cache_seqlens by default.
        cu_seqlens: [batch + 1] offsets that make q and the new keys ragged, or a pair of them.
        max_seqlen: the most queries that a ragged sequence has. It helps to choose a kernel.
        qv: the first value_dim columns of the queries, if they lie apart. q then has only the others.
        draft_mask: a mask over each sequence's last keys alone, one for each query; broadcasts to
            [batch, heads, q_length, q_length]. It takes the place of `mask`.
        plan: lets a step's layers share the division of their work.

    The other arguments and the result are those of `attention`, with the capacity as a mask's kv_length.
    """
    if cache_seqlens is None:
        raise TypeError("cache_seqlens is None: give each sequence's length, or use `attention`")
    arrays = {"q": q, "k": k_cache, "v": v_cache, "cache_seqlens": cache_seqlens}
    arrays.update(
        _given(new_k=k, new_v=v, page_table=page_table, cache_batch_idx=cache_batch_idx, cache_leftpad=cache_leftpad)
    )
    if qv is not None:
        arrays["qv"] = qv
    if draft_mask is not None:
        if mask is not None:
            raise UnsupportedError("draft_mask goes with no other mask: put it into the last columns of `mask`")
        mask = draft_mask
    if not (alibi_slopes is sinks is bias is mask is block_mask is None):
        arrays.update(_given(alibi_slopes=alibi_slopes, sinks=sinks, bias=bias, mask=mask, block_mask=block_mask))
    if cu_seqlens is not None:
        offsets, new_offsets = pair("cu_seqlens", cu_seqlens)
        arrays.update(_given(cu_seqlens_q=offsets, cu_seqlens_k=None if k is None else new_offsets))
    if descales is not None:
        arrays.update(_descales(descales))
    if rotary is not None:
        if not isinstance(rotary, (tuple, list)) or len(rotary) != 2:
            raise TypeError("rotary must be the pair (cos, sin)")
        arrays.update(_given(rotary_cos=rotary[0], rotary_sin=rotary[1], rotary_seqlens=rotary_seqlens))
    options = Options(
        alignment(causal),
        None if scale is None else real("scale", scale),
        *sides("window", window, _WINDOW),
        whole("chunk", chunk),
        real("softcap", softcap),
        0.0,
        length_hint(max_seqlen),
        -1,
        *sides("block_mask_size", block_mask_size, _BLOCK),
        whole("splits", splits),
        bool(rotary_interleaved),
        False,
        schedule_text(schedule),
        out_dtype=out_dtype_code(out_dtype),
        sm_margin=whole("sm_margin", sm_margin),
        invariant=bool(invariant),
        draft_mask=draft_mask is not None,
        mods=_add_mods(arrays, mask_mod, score_mod),
    )
    return _attend(arrays, options, True, return_lse, out, workspace, plan)


def prepare(q: Array, k: Array, v: Array, cache_seqlens: Array | None = None, **options: Any) -> int:
    """Loads or compiles every kernel that such a forward call can need, at these sizes or smaller ones. It runs none.

    It takes the arguments of `cached_attention`, or without cache_seqlens those of `attention`. Give it the most
    tokens, sequences and pages that will come; the tensors' contents are not read.

    Returns:
        The bytes of a `workspace` that serves all those calls.
    """
    if not isinstance(q, TENSOR):
        raise UnsupportedError("prepare takes torch tensors: pass those, or use the C API")
    sizing = options["workspace"] = _buffers.Sizing()
    if cache_seqlens is None:
        attention(q, k, v, **options)
    else:
        cached_attention(q, k, v, cache_seqlens, **options)
    return sizing.workspace_bytes
