"""Describes arrays of any framework to the C library, and refuses shapes that do not fit."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from flasht import _library
from flasht._library import InvalidError, Problem, UnsupportedError
from flasht._options import Options, Origin


class Array(Protocol):
    """The part of a torch.Tensor that this module needs."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def device(self) -> Any: ...
    def stride(self) -> Sequence[int]: ...
    def data_ptr(self) -> int: ...


Arrays = Mapping[str, Array]  # by the name of the problem's field

ROWS = frozenset(("q", "qv", "k", "v", "out", "new_k", "new_v", "d_out", "d_q", "d_k", "d_v"))
SCORES = frozenset(("mask", "block_mask", "bias", "d_bias"))
INTEGERS = frozenset(
    (
        *("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"),
        *("cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table", "rotary_seqlens"),
    )
)
DESCALES = frozenset(("q_descale", "k_descale", "v_descale"))
CACHE = frozenset(("cache_seqlens", "cache_batch_idx", "cache_leftpad", "page_table"))
SCORE_TABLES = tuple(f"score_t{number}" for number in range(_library.MOD_TABLES))
TABLES = (*(f"mask_t{number}" for number in range(_library.MOD_TABLES)), *SCORE_TABLES)

E4M3 = "float8_e4m3fn"
_DTYPES = {"float16": _library.FP16, "bfloat16": _library.BF16, "float32": _library.FP32}
_FIXED_DTYPES = {
    **dict.fromkeys(INTEGERS, "int32"),
    **dict.fromkeys(("mask", "block_mask"), "bool"),
    **dict.fromkeys(("sinks", "alibi_slopes", "lse", "d_lse", *DESCALES), "float32"),
    "out_residual": "int8",
}
_DENSE, _RAGGED = "[batch, length, heads, dim]", "[length, heads, dim]"


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def require_half_dtype(array: Array) -> int:
    if dtype_name(array) not in ("float16", "bfloat16"):
        raise UnsupportedError(f"{array.dtype} is not supported: convert to float16 or bfloat16")
    return _DTYPES[dtype_name(array)]


def out_dtype_name(q: Array, options: Options) -> str:
    wanted = "float16" if options.out_dtype == _library.FP16 else "bfloat16"
    if dtype_name(q) == E4M3:
        return wanted
    if options.out_dtype and dtype_name(q) != wanted:
        raise InvalidError(f"out_dtype is {wanted}, and q is {q.dtype}: only an e4m3 q can differ from the output")
    return dtype_name(q)


def lse_shape(q: Array) -> tuple[int, ...]:
    *batch, length, heads, _ = q.shape
    return *batch, heads, length


def _require_axes(name: str, array: Array, ragged: bool) -> None:
    if len(array.shape) != (3 if ragged else 4):
        raise InvalidError(f"{name} has shape {tuple(array.shape)}: it must be {_RAGGED if ragged else _DENSE}")


def require_shape(name: str, array: Array, *shapes: tuple[int, ...]) -> None:
    if tuple(array.shape) not in shapes:
        raise InvalidError(f"{name} is {tuple(array.shape)}: it must be {' or '.join(map(str, shapes))}")


def _check_qv(arrays: Arrays) -> None:
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    require_shape("qv", arrays["qv"], (*q.shape[:-1], v.shape[-1]))
    if k.shape[-1] != v.shape[-1] + q.shape[-1]:
        raise InvalidError(
            f"k_cache has {k.shape[-1]} columns: it must have qv's {v.shape[-1]}, then q's {q.shape[-1]}"
        )
    if "rotary_cos" in arrays:
        raise UnsupportedError("qv goes with no rotary: turn the queries and new keys first")


def _begin_alike(first: Array | None, second: Array | None) -> bool:
    if first is None or second is None:
        return first is second
    if first.shape[:-1] != second.shape[:-1] or first.data_ptr() != second.data_ptr():
        return False
    return all(size == 1 or a == b for size, a, b in zip(first.shape, first.stride(), second.stride(), strict=True))


def is_latent(arrays: Arrays) -> bool:
    """Whether V is a view of the first columns of a cache's K."""
    k, v = arrays["k"], arrays["v"]
    if k.data_ptr() != v.data_ptr() or tuple(v.shape[-1:]) >= tuple(k.shape[-1:]) or "rotary_cos" in arrays:
        return False
    if "k_descale" in arrays and "v_descale" in arrays and arrays["k_descale"].shape != arrays["v_descale"].shape:
        return False
    pairs = ("k", "v"), ("new_k", "new_v"), ("k_descale", "v_descale")
    return all(_begin_alike(arrays.get(of_keys), arrays.get(of_values)) for of_keys, of_values in pairs)


def check_rows(arrays: Arrays) -> None:
    """That q, k, v and any new keys fit together."""
    q, k, v = arrays["q"], arrays["k"], arrays["v"]
    # Compilers trace this and `covered`, and PyTorch 2.6 to 2.8 fail at the methods of a frozenset.
    ragged, cached = "cu_seqlens_q" in arrays, any([name in CACHE for name in arrays])
    _require_axes("q", q, ragged)
    _require_axes("k", k, ragged and not cached)
    _require_axes("v", v, ragged and not cached)
    exempt = ("out", "k", "v") if dtype_name(k) == dtype_name(v) == E4M3 else ()
    for name, array in arrays.items():
        if array.device != q.device or (name in ROWS and array.dtype != q.dtype and name not in exempt):
            raise InvalidError(
                f"{name} is {array.dtype} on {array.device}, and q is {q.dtype} on {q.device}: they must match"
            )
    if dtype_name(q) != E4M3:
        require_half_dtype(q)
    if "qv" in arrays:
        _check_qv(arrays)
    same_dim = "qv" in arrays or k.shape[-1] == q.shape[-1]
    if k.shape[:-1] != v.shape[:-1] or not same_dim or not (cached or k.shape[:-3] == q.shape[:-3]):
        raise InvalidError(
            f"q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)} do not fit: in "
            f"{_RAGGED if ragged else _DENSE}, k may differ from q only in length and heads, and v from k only in dim"
        )
    if ("new_k" in arrays) != ("new_v" in arrays):
        raise InvalidError("new keys need new values, and the other way round")
    if "new_k" in arrays:
        _require_axes("new_k", arrays["new_k"], "cu_seqlens_k" in arrays)
        require_shape("new_k", arrays["new_k"], (*arrays["new_k"].shape[:-2], *k.shape[-2:]))
        require_shape("new_v", arrays["new_v"], (*arrays["new_k"].shape[:-2], *v.shape[-2:]))


def covered(arrays: Arrays, axis: int, cell: int) -> tuple[str, int] | None:
    """The mask, bias or block descales that bound a ragged batch's rows (axis 2) or keys (axis 3), and that bound."""
    for name in ("mask", "bias", "block_mask"):
        if name in arrays and arrays[name].shape[axis] != 1:
            return name, arrays[name].shape[axis] * (cell if name == "block_mask" else 1)
    for name in ("q_descale",) if axis == 2 else ("k_descale", "v_descale"):
        if name in arrays and len(arrays[name].shape) == 3:
            return name, arrays[name].shape[1] * _library.DESCALE_ROWS
    return None


def _longest(arrays: Arrays, options: Options, axis: int, total: int, batch: int) -> int:
    """A ragged batch's q_length or kv_length. It is the size of masks or block descales, or else picks a kernel."""
    hint, cell = (
        (options.longest_q, options.block_mask_rows) if axis == 2 else (options.longest_kv, options.block_mask_keys)
    )
    if bound := covered(arrays, axis, cell):
        name, size = bound
        if min(hint, total) > size:
            raise InvalidError(f"max_seqlen is {hint}, and {name} covers {size} {'rows' if axis == 2 else 'keys'}")
        return size
    if axis == 3 and not SCORES.isdisjoint(arrays):
        return total  # they were spread over every key
    if options.mods and options.mods.mask_mod:  # it then sizes the lists of tiles, so no guess will do
        return min(hint, total) if hint >= 0 else total
    return hint if hint >= 0 else total // max(batch, 1)


def _set_lengths(problem: Problem, arrays: Arrays, options: Options) -> None:
    q, k = arrays["q"], arrays["k"]
    if "cu_seqlens_q" in arrays:
        batch = max(sum(arrays["cu_seqlens_q"].shape) - 1, 0)
        problem.batch, problem.total_q = batch, q.shape[0]
        problem.q_length = _longest(arrays, options, 2, q.shape[0], batch)
        if options.draft_mask:
            problem.q_length = arrays["mask"].shape[-1]
    else:
        problem.batch, problem.q_length = q.shape[0], q.shape[1]
    if len(k.shape) == 3:
        problem.total_k = k.shape[0]
        problem.kv_length = _longest(arrays, options, 3, k.shape[0], problem.batch)
    else:
        problem.kv_length, problem.cache_entries = k.shape[1], k.shape[0]


def _set_cache(problem: Problem, arrays: Arrays) -> None:
    if "page_table" in arrays:
        table = arrays["page_table"]
        require_shape("page_table", table, (problem.batch, table.shape[-1] if table.shape else 0))
        problem.page_size, problem.kv_length = problem.kv_length, problem.kv_length * table.shape[1]
        problem.page_table_stride = table.stride()[0] if problem.batch > 1 else 0
    problem.latent = is_latent(arrays)
    if "cu_seqlens_k" in arrays:
        problem.total_k = arrays["new_k"].shape[0] if "new_k" in arrays else 0
    elif "new_k" in arrays:
        require_shape("new_k", arrays["new_k"], (problem.batch, *arrays["new_k"].shape[1:]))
        problem.new_length = arrays["new_k"].shape[1]
    if "rotary_cos" in arrays and "rotary_sin" in arrays:
        cos, sin = arrays["rotary_cos"], arrays["rotary_sin"]
        if len(cos.shape) != 2 or sin.shape != cos.shape or sin.dtype != cos.dtype:
            raise InvalidError("the rotary tables must both be [positions, rotary_dim / 2], and of one dtype")
        problem.rotary_length, problem.rotary_dim = cos.shape[0], 2 * cos.shape[1]
        problem.rotary_dtype = _DTYPES.get(dtype_name(cos), -1)


def _scores_view(name: str, array: Array, problem: Problem) -> _library.Tensor:
    rows, keys = (problem.block_mask_rows, problem.block_mask_keys) if name == "block_mask" else (1, 1)
    name, length = (
        ("draft_mask", problem.q_length) if name == "mask" and problem.draft_mask else (name, problem.kv_length)
    )
    whole = (problem.batch, problem.heads, -(-problem.q_length // max(rows, 1)), -(-length // max(keys, 1)))
    shape, strides = tuple(array.shape), array.stride()
    if (
        len(shape) != 4
        or shape[3] != whole[3]
        or any(size not in (1, want) for size, want in zip(shape, whole, strict=True))
    ):
        raise InvalidError(f"{name} is {shape}: it must broadcast to {whole}")
    if shape[3] > 1 and strides[3] != 1:
        raise InvalidError(f"{name}'s last axis must be contiguous")
    batch, head, row = (stride if size > 1 else 0 for size, stride in zip(shape[:3], strides, strict=False))
    return _library.Tensor(array.data_ptr(), batch, row, head)


def _descale_view(name: str, array: Array, problem: Problem) -> _library.Tensor:
    heads, rows = (problem.heads, problem.q_length) if name == "q_descale" else (problem.kv_heads, problem.kv_length)
    blocks = -(-rows // _library.DESCALE_ROWS)
    shape, strides = tuple(array.shape), tuple(array.stride())
    by_block = len(shape) == 3
    if not by_block:
        shape, strides = (1, 1, *shape)[-2:], (0, 0, *strides)[-2:]
    if len(array.shape) > 3 or shape[0] not in (1, problem.batch) or shape[-1] not in (1, heads):
        raise InvalidError(f"{name} is {tuple(array.shape)}: it must broadcast to {(problem.batch, heads)}")
    if by_block and shape[1] != blocks:
        raise InvalidError(f"{name} is {shape}: for {rows} rows it must have {blocks} blocks on its middle axis")
    row = (strides[1] if blocks > 1 else 1) if by_block else 0
    return _library.Tensor(array.data_ptr(), strides[0] * (shape[0] > 1), row, strides[-1] * (shape[-1] > 1))


def rows_view(array: Array) -> _library.Tensor:
    return _library.Tensor(array.data_ptr(), *(0, *array.stride())[-4:-1])


def _check_small_array(name: str, array: Array, problem: Problem) -> None:
    if name.startswith("cu_seqlens"):
        require_shape(name, array, (problem.batch + 1,))
    elif name in INTEGERS and name != "page_table":
        require_shape(name, array, (problem.batch,))
    elif name == "out_residual":
        rows = (problem.total_q,) if len(array.shape) == 3 else (problem.batch, problem.q_length)
        require_shape(name, array, (*rows, problem.heads, problem.value_dim))
    elif name == "sinks":
        require_shape(name, array, (problem.heads,))
    elif name == "alibi_slopes":
        require_shape(name, array, (problem.heads,), (problem.batch, problem.heads))
        problem.alibi_batch_stride = problem.heads if len(array.shape) == 2 else 0


def _fitted(size: int, most: int = 2**62) -> int:
    """ctypes would wrap a larger integer round silently."""
    return size if -1 <= size <= most else -1 if size < 0 else most


def _set_options(problem: Problem, options: Options) -> None:
    problem.causal, problem.softcap, problem.dropout = options.causal, options.softcap, options.dropout
    problem.window_left, problem.window_right = _fitted(options.window_left), _fitted(options.window_right)
    problem.chunk, problem.splits = _fitted(options.chunk), _fitted(options.splits, 2**31 - 1)
    problem.block_mask_rows = _fitted(options.block_mask_rows)
    problem.block_mask_keys = _fitted(options.block_mask_keys)
    problem.rotary_interleaved, problem.deterministic = options.rotary_interleaved, options.deterministic
    problem.quantize, problem.sm_margin = options.quantize, _fitted(options.sm_margin, 2**20)
    problem.invariant, problem.draft_mask = options.invariant, options.draft_mask
    for name, value in zip(Origin._fields, options.origin, strict=False):
        if value >= 0 or name != "row":
            setattr(problem, f"origin_{name}", _fitted(value))
    for name, value in options.mods._asdict().items() if options.mods else ():
        if isinstance(value, str):
            setattr(problem, name, value.encode() or None)
        else:
            getattr(problem, name)[: len(value)] = value
    if options.scale is not None:
        problem.scale = options.scale
    schedule = options.backward_schedule if problem.pass_ == _library.BACKWARD else options.schedule
    if schedule:
        problem.schedule = schedule.encode()


def describe(arrays: Arrays, options: Options) -> Problem:
    """Takes arrays whose columns or keys are contiguous, and small arrays that are dense."""
    check_rows(arrays)
    q, v, problem = arrays["q"], arrays["v"], _library.new_problem()
    problem.pass_ = _library.BACKWARD if "d_out" in arrays else _library.FORWARD
    problem.dtype = _DTYPES[out_dtype_name(q, options)]
    problem.q_dtype, problem.kv_dtype = (_library.E4M3 * (dtype_name(x) == E4M3) for x in (q, v))
    problem.heads, problem.head_dim = q.shape[-2], arrays["k"].shape[-1]
    problem.kv_heads, problem.value_dim = v.shape[-2], v.shape[-1]
    _set_options(problem, options)
    _set_lengths(problem, arrays, options)
    if not CACHE.isdisjoint(arrays):
        _set_cache(problem, arrays)
    if "bias" in arrays:
        problem.bias_dtype = _DTYPES.get(dtype_name(arrays["bias"]), -1)
    for name, array in arrays.items():
        if name in _FIXED_DTYPES and dtype_name(array) != _FIXED_DTYPES[name]:
            raise InvalidError(f"{name} is {dtype_name(array)}: convert it to {_FIXED_DTYPES[name]}")
        if name in ROWS:
            setattr(problem, name, rows_view(array))
        elif name in DESCALES:
            setattr(problem, name, _descale_view(name, array, problem))
        elif name in SCORES:
            setattr(problem, name, _scores_view(name, array, problem))
        elif name in TABLES:
            setattr(problem, name, _library.Table(array.data_ptr(), tuple(_fitted(x, 2**31 - 1) for x in array.shape)))
        else:
            _check_small_array(name, array, problem)
            setattr(problem, name, array.data_ptr())
    return problem
