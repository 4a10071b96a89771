"""Finds the NVRTC that PyTorch's wheels bring, so that no CUDA toolkit is needed."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path

_WHEEL_PATTERNS = ("nvidia/cu{major}/lib/libnvrtc.so.{major}", "nvidia/cuda_nvrtc/lib/libnvrtc.so.{major}")


def _majors_by_preference() -> tuple[str, ...]:
    version = ctypes.c_int(13000)
    with contextlib.suppress(OSError, AttributeError):  # packs are built on machines with no driver
        ctypes.CDLL(os.environ.get("FLASHT_DRIVER") or "libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return ("13", "12") if version.value >= 13000 else ("12", "13")


def find(cuda_version: str | None) -> Path | None:
    """Of that version, or else the latest whose output the driver can load."""
    majors = (cuda_version.split(".")[0],) if cuda_version else _majors_by_preference()
    paths = (Path(root, form.format(major=major)) for major in majors for root in sys.path for form in _WHEEL_PATTERNS)
    return next((path.absolute() for path in paths if os.path.exists(path)), None)


@functools.cache
def preload(cuda_version: str | None) -> None:
    """The library prefers an NVRTC that is in memory already. Finding none is no error: a pack may serve."""
    path = None if os.environ.get("FLASHT_NVRTC") else find(cuda_version)
    if path:
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path))
