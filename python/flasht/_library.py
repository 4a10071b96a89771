"""flasht.h, through ctypes."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_double, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

FP16, BF16, FP32, E4M3 = 1, 2, 3, 4
FORWARD, BACKWARD, MERGE = 0, 1, 2
MAX_PARTS, DESCALE_ROWS = 16, 128
MOD_TABLES, MOD_AXES, MOD_INTEGERS, MOD_FLOATS = 6, 4, 24, 12
CAUSAL_NONE, CAUSAL_BOTTOM_RIGHT, CAUSAL_TOP_LEFT = 0, 1, 2


class FlashTError(RuntimeError):
    """A call failed. The message gives the cause and the remedy."""


class InvalidError(FlashTError, ValueError):
    """The arguments contradict each other, or break a stated rule."""


class UnsupportedError(FlashTError, ValueError):
    """There is no kernel for this problem, schedule or GPU."""


_ERROR_BY_STATUS: dict[int, type[FlashTError]] = {1: InvalidError, 2: UnsupportedError}


class Tensor(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("batch_stride", c_int64), ("row_stride", c_int64), ("head_stride", c_int64))


class Table(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("sizes", c_int32 * MOD_AXES))


def _mod_fields(kind: str) -> tuple[tuple[str, Any], ...]:
    """Those of a flasht_mod, spread out so that each table has a name."""
    tables = ((f"{kind}_t{number}", Table) for number in range(MOD_TABLES))
    numbers = (f"{kind}_integers", c_int32 * MOD_INTEGERS), (f"{kind}_floats", c_float * MOD_FLOATS)
    return (f"{kind}_mod", c_char_p), *tables, *numbers


class Problem(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("dtype", c_int32),
        ("causal", c_int32),
        ("batch", c_int64),
        ("heads", c_int64),
        ("kv_heads", c_int64),
        ("q_length", c_int64),
        ("kv_length", c_int64),
        ("head_dim", c_int64),
        ("value_dim", c_int64),
        ("scale", c_double),
        ("q", Tensor),
        ("k", Tensor),
        ("v", Tensor),
        ("out", Tensor),
        ("lse", c_void_p),
        ("device", c_int64),
        ("schedule", c_char_p),
        ("window_left", c_int64),
        ("window_right", c_int64),
        ("chunk", c_int64),
        ("softcap", c_double),
        ("alibi_slopes", c_void_p),
        ("alibi_batch_stride", c_int64),
        ("sinks", c_void_p),
        ("cu_seqlens_q", c_void_p),
        ("cu_seqlens_k", c_void_p),
        ("seqused_q", c_void_p),
        ("seqused_k", c_void_p),
        ("total_q", c_int64),
        ("total_k", c_int64),
        ("pass_", c_int32),
        ("splits", c_int32),
        ("mask", Tensor),
        ("block_mask", Tensor),
        ("bias", Tensor),
        ("block_mask_rows", c_int64),
        ("block_mask_keys", c_int64),
        ("bias_dtype", c_int64),
        ("dropout", c_double),
        ("dropout_seed", c_uint64),
        ("dropout_offset", c_uint64),
        ("dropout_seed_pointer", c_void_p),
        ("dropout_offset_pointer", c_void_p),
        ("cache_seqlens", c_void_p),
        ("cache_batch_idx", c_void_p),
        ("cache_leftpad", c_void_p),
        ("page_table", c_void_p),
        ("page_table_stride", c_int64),
        ("page_size", c_int64),
        ("cache_entries", c_int64),
        ("new_k", Tensor),
        ("new_v", Tensor),
        ("new_length", c_int64),
        ("rotary_cos", c_void_p),
        ("rotary_sin", c_void_p),
        ("rotary_seqlens", c_void_p),
        ("rotary_dim", c_int64),
        ("rotary_length", c_int64),
        ("rotary_dtype", c_int32),
        ("rotary_interleaved", c_int32),
        ("d_out", Tensor),
        ("d_lse", c_void_p),
        ("d_q", Tensor),
        ("d_k", Tensor),
        ("d_v", Tensor),
        ("d_bias", Tensor),
        ("d_sinks", c_void_p),
        ("deterministic", c_int64),
        ("q_dtype", c_int32),
        ("kv_dtype", c_int32),
        ("q_descale", Tensor),
        ("k_descale", Tensor),
        ("v_descale", Tensor),
        ("quantize", c_int64),
        ("out_residual", c_void_p),
        ("sm_margin", c_int64),
        ("plan", c_void_p),
        ("plan_bytes", c_size_t),
        ("invariant", c_int64),
        ("draft_mask", c_int64),
        ("latent", c_int64),
        ("qv", Tensor),
        *_mod_fields("mask"),
        *_mod_fields("score"),
        *((f"d_score_t{number}", c_void_p) for number in range(MOD_TABLES)),
        *((f"origin_{name}", c_int64) for name in ("row", "key", "batch", "head", "heads")),
        ("running_out", Tensor),
        ("running_lse", c_void_p),
    )


class KernelInfo(ctypes.Structure):
    workspace_bytes: int
    plan_bytes: int
    _fields_ = (
        ("size", c_size_t),
        ("workspace_bytes", c_size_t),
        ("key", c_char_p),
        ("schedule", c_char_p),
        ("origin", c_char_p),
        ("plan_bytes", c_size_t),
    )


def _load() -> ctypes.CDLL:
    path = os.environ.get("FLASHT_LIBRARY") or str(Path(__file__).with_name("libflasht.so"))
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(f"{error}; run `pip install .`, or set FLASHT_LIBRARY to a built libflasht.so") from error
    library.flasht_problem_init_sized.argtypes = (POINTER(Problem), c_size_t)
    library.flasht_problem_init_sized.restype = None
    library.flasht_supported.argtypes = (POINTER(Problem),)
    library.flasht_prepare.argtypes = (POINTER(Problem), POINTER(KernelInfo))
    library.flasht_prepare_up_to.argtypes = library.flasht_prepare.argtypes
    library.flasht_plan.argtypes = (c_void_p, c_void_p)
    library.flasht_forward.argtypes = (c_void_p, c_void_p, c_size_t, c_void_p)
    library.flasht_backward.argtypes = library.flasht_forward.argtypes
    library.flasht_merge.argtypes = (POINTER(Problem), POINTER(c_void_p), POINTER(c_void_p), c_size_t, c_void_p)
    library.flasht_accumulate.argtypes = (POINTER(Problem), c_void_p)
    library.flasht_check.argtypes = (c_void_p,)
    library.flasht_add_pack.argtypes = (c_char_p,)
    library.flasht_last_error.restype = c_char_p
    library.flasht_version.restype = c_char_p
    return library


_library = _load()


def _check(status: int) -> None:
    if status:
        raise _ERROR_BY_STATUS.get(status, FlashTError)(_library.flasht_last_error().decode(errors="replace"))


_DEFAULTS = Problem()
_library.flasht_problem_init_sized(_DEFAULTS, ctypes.sizeof(Problem))


def new_problem() -> Problem:
    return Problem.from_buffer_copy(_DEFAULTS)


def require_support(problem: Problem) -> None:
    """Compiles nothing."""
    _check(_library.flasht_supported(problem))


def prepare(problem: Problem) -> KernelInfo:
    """Finds or compiles the kernel."""
    info = KernelInfo(ctypes.sizeof(KernelInfo))
    _check(_library.flasht_prepare(problem, info))
    return info


def prepare_up_to(problem: Problem) -> KernelInfo:
    info = KernelInfo(ctypes.sizeof(KernelInfo))
    _check(_library.flasht_prepare_up_to(problem, info))
    return info


def plan(problem: "ctypes.Array[c_uint64]", stream: int) -> None:
    _check(_library.flasht_plan(problem, stream))


def launch(problem: Problem, workspace: int, size: int, stream: int) -> None:
    call = _library.flasht_backward if problem.pass_ == BACKWARD else _library.flasht_forward
    _check(call(ctypes.byref(problem), workspace, size, stream))


def forward(problem: "ctypes.Array[c_uint64]", workspace: int, size: int, stream: int) -> None:
    """Takes the problem as words, which are quicker to set than fields."""
    if status := _library.flasht_forward(problem, workspace, size, stream):
        _check(status)


def merge(problem: Problem, outs: Sequence[int], lses: Sequence[int], stream: int) -> None:
    addresses = c_void_p * len(outs)
    _check(_library.flasht_merge(problem, addresses(*outs), addresses(*lses), len(outs), stream))


def accumulate(problem: Problem, stream: int) -> None:
    _check(_library.flasht_accumulate(problem, stream))


def check() -> None:
    """Raises InvalidError if kernels have found mistakes in lengths, offsets, indices or pages since the last check.

    Those sequences gave NaN. It never waits for the GPU, so it knows only of the calls that have finished.
    """
    causes = []
    while _library.flasht_check(None):
        causes.append(_library.flasht_last_error().decode())
    if causes:
        raise InvalidError("\n".join(causes))


def add_pack(path: str | os.PathLike[str]) -> None:
    """Verifies a pack, or every *.pack in a directory, and takes kernels from it before compiling any."""
    _check(_library.flasht_add_pack(os.fsencode(path)))


def version() -> str:
    return str(_library.flasht_version().decode())
