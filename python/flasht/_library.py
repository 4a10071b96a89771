"""flasht.h, through ctypes."""

import ctypes
import os
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

FP16, BF16 = 1, 2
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
    )


class KernelInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("workspace_bytes", c_size_t),
        ("key", c_char_p),
        ("schedule", c_char_p),
        ("origin", c_char_p),
    )


def _load() -> ctypes.CDLL:
    path = os.environ.get("FLASHT_LIBRARY") or str(Path(__file__).with_name("libflasht.so"))
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise ImportError(f"{error}; run `pip install .`, or set FLASHT_LIBRARY to a built libflasht.so") from error
    library.flasht_problem_init_sized.argtypes = (POINTER(Problem), c_size_t)
    library.flasht_problem_init_sized.restype = None
    library.flasht_prepare.argtypes = (POINTER(Problem), POINTER(KernelInfo))
    library.flasht_forward.argtypes = (POINTER(Problem), c_void_p, c_size_t, c_void_p)
    library.flasht_add_pack.argtypes = (c_char_p,)
    library.flasht_last_error.restype = c_char_p
    library.flasht_version.restype = c_char_p
    return library


_library = _load()


def _check(status: int) -> None:
    if status:
        raise _ERROR_BY_STATUS.get(status, FlashTError)(_library.flasht_last_error().decode(errors="replace"))


def new_problem() -> Problem:
    problem = Problem()
    _library.flasht_problem_init_sized(problem, ctypes.sizeof(Problem))
    return problem


def prepare(problem: Problem) -> KernelInfo:
    info = KernelInfo(ctypes.sizeof(KernelInfo))
    _check(_library.flasht_prepare(problem, info))
    return info


def forward(problem: Problem, workspace: int, workspace_bytes: int, stream: int) -> None:
    _check(_library.flasht_forward(problem, workspace, workspace_bytes, stream))


def add_pack(path: str | os.PathLike[str]) -> None:
    """Verifies a pack, or every *.pack in a directory, and takes kernels from it before compiling any."""
    _check(_library.flasht_add_pack(os.fsencode(path)))


def version() -> str:
    return str(_library.flasht_version().decode())
