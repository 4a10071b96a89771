"""The forward pass on arrays of any framework that speaks DLPack. It does not need PyTorch."""

import contextlib
import ctypes
import math
import os
import sys
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

from flasht import _library, _nvrtc, _problem
from flasht._library import FlashTError, InvalidError, UnsupportedError
from flasht._options import Options

_CPU, _CUDA, _CUDA_MANAGED = 1, 2, 13
_DEFAULT_STREAM = 1  # as DLPack numbers it
_KINDS, _OF_ONE_SIZE = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}, {6: "bool", 10: _problem.E4M3}


class _Description(ctypes.Structure):
    """DLTensor, with which a capsule's contents begin."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device", c_int32),
        ("axes", c_int32),
        ("kind", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(POINTER(_Description), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class _View:
    """Keeps an array's memory alive, and describes it as a torch.Tensor would."""

    def __init__(self, name: str, array: Any) -> None:
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"{name} is a {type(array).__name__}, not a torch.Tensor or a DLPack array")
        kind, self.device = array.__dlpack_device__()
        self.on_host = kind == _CPU and os.environ.get("FLASHT_HOST_TENSORS") == "1"  # for the emulator
        if kind not in (_CUDA, _CUDA_MANAGED) and not self.on_host:
            raise InvalidError(f"{name} is not on a CUDA device: move it to one")
        self._capsule = array.__dlpack__(stream=None if self.on_host else _DEFAULT_STREAM)
        found = _open_capsule(self._capsule, b"dltensor").contents
        self.dtype = _OF_ONE_SIZE.get(found.kind) or f"{_KINDS.get(found.kind, 'unknown')}{found.bits}"
        self.shape: tuple[int, ...] = tuple(found.shape[: found.axes])
        self._strides = tuple(found.strides[: found.axes]) if found.strides else _dense_strides(self.shape)
        self._address: int = (found.data or 0) + found.byte_offset
        if name in _problem.SCORES:
            missing = 4 - len(self.shape)
            self.shape, self._strides = (1,) * missing + self.shape, (0,) * missing + self._strides

    def stride(self) -> tuple[int, ...]:
        return self._strides

    def data_ptr(self) -> int:
        return self._address


def _check_readable(name: str, view: _View) -> None:
    """Nothing is converted or copied here, since that would take the framework's own kernels."""
    axes = list(zip(view.shape, view.stride(), _dense_strides(view.shape), strict=True))
    may_be_strided = name in _problem.ROWS or name in _problem.SCORES or name == "page_table"
    if any(size > 1 and found != dense for size, found, dense in (axes[-1:] if may_be_strided else axes)):
        raise InvalidError(f"{name} is not contiguous enough to be read in place: copy it")


def _allocate(like: Any, shape: Sequence[int], dtype: Any) -> Any:
    own = getattr(like, "__array_namespace__", None)
    namespace = own() if own else sys.modules[type(like).__module__.partition(".")[0]]
    dtype = getattr(namespace, dtype) if isinstance(dtype, str) else dtype
    if hasattr(like.device, "__enter__"):  # CuPy
        with like.device:
            return namespace.empty(tuple(shape), dtype=dtype)
    return namespace.empty(tuple(shape), dtype=dtype, device=like.device)


def _await_default_stream(device: int) -> None:
    """The framework does not know of our launch, and may read the result or reuse the workspace at once."""
    driver, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    with contextlib.ExitStack() as undo:
        status = driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
        if not status:
            undo.callback(driver.cuDevicePrimaryCtxRelease_v2, device)
            status = driver.cuCtxPushCurrent_v2(context)
        if not status:
            undo.callback(driver.cuCtxPopCurrent_v2, ctypes.byref(context))
            status = driver.cuStreamSynchronize(None)
    if status:
        raise FlashTError(f"the kernel failed, with CUDA error {status}")


def _result(name: str, given: Mapping[str, Any], q: Any, shape: tuple[int, ...], dtype: str) -> tuple[Any, _View]:
    own_dtype = q.dtype if dtype == _View("q", q).dtype else dtype
    array = given[name] if name in given else _allocate(q, shape, own_dtype)
    view = _View(name, array)
    if view.shape != shape or view.dtype != dtype:
        raise InvalidError(f"{name} is {view.shape}, {view.dtype}: it must be {shape}, {dtype}")
    _check_readable(name, view)
    return array, view


def attend(arrays: Mapping[str, Any], options: Options, with_lse: bool, given: Mapping[str, Any]) -> Sequence[Any]:
    if options.dropout > 0:
        raise UnsupportedError("dropout takes its seed from PyTorch: pass torch tensors, or use the C API")
    views = {name: _View(name, array) for name, array in arrays.items()}
    _problem.check_rows(views)
    for name, view in views.items():
        _check_readable(name, view)
    q = arrays["q"]
    out_dtype = _problem.out_dtype_name(views["q"], options)
    out_shape = (*views["q"].shape[:-1], views["v"].shape[-1])
    results = {}
    results["out"], views["out"] = _result("out", given, q, out_shape, out_dtype)
    if with_lse:
        results["lse"], views["lse"] = _result("lse", given, q, _problem.lse_shape(views["q"]), "float32")
    problem = _problem.describe(views, options)
    problem.device = views["q"].device
    _nvrtc.preload(None)
    size = _library.prepare(problem).workspace_bytes
    workspace = _View("workspace", _allocate(q, (size,), "uint8"))
    _library.launch(problem, workspace.data_ptr(), size, 0)
    if not workspace.on_host:
        _await_default_stream(problem.device)
    return tuple(results.values())
