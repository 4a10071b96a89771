"""Lets the library find the NVRTC that PyTorch's wheels bring, so that no CUDA toolkit is needed."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path

_WHEEL_PATTERNS = ("nvidia/cu{major}/lib/libnvrtc.so.{major}", "nvidia/cuda_nvrtc/lib/libnvrtc.so.{major}")


def preload(cuda_version: str | None) -> None:
    """The library prefers an NVRTC that is in memory already. Finding none is no error: a pack may serve."""
    if cuda_version is None or os.environ.get("FLASHT_NVRTC"):
        return
    major = cuda_version.split(".")[0]
    for root in sys.path:
        for pattern in _WHEEL_PATTERNS:
            with contextlib.suppress(OSError):
                ctypes.CDLL(str(Path(root, pattern.format(major=major)).absolute()))
                return
