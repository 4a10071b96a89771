"""Exact attention on NVIDIA GPUs, from generated kernels."""

from flasht._attention import attention
from flasht._library import FlashTError, InvalidError, UnsupportedError, add_pack, version

__version__ = version()
__all__ = ["FlashTError", "InvalidError", "UnsupportedError", "__version__", "add_pack", "attention"]
