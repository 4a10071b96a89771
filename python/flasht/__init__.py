"""Exact attention on NVIDIA GPUs, from generated kernels."""

import importlib
from typing import TYPE_CHECKING

from flasht._library import FlashTError, InvalidError, UnsupportedError, add_pack, check, version

if TYPE_CHECKING:
    from flasht._activation import register_with_pytorch
    from flasht._aliases import install_as_flash_attn
    from flasht._attention import attention, cached_attention, prepare
    from flasht._merge import merge
    from flasht._mods import mod
    from flasht._options import Origin
    from flasht._plan import Plan
    from flasht._sdpa import scaled_dot_product_attention
    from flasht._shares import accumulate, attention_backward
    from flasht._transformers import register_with_transformers

__version__ = version()
__all__ = [
    "FlashTError",
    "InvalidError",
    "Origin",
    "Plan",
    "UnsupportedError",
    "__version__",
    "accumulate",
    "add_pack",
    "attention",
    "attention_backward",
    "cached_attention",
    "check",
    "install_as_flash_attn",
    "merge",
    "mod",
    "prepare",
    "register_with_pytorch",
    "register_with_transformers",
    "scaled_dot_product_attention",
]

# Loaded at first use, so that the `flasht` command does not wait for PyTorch.
_MODULES = {
    "Origin": "_options",
    "Plan": "_plan",
    "accumulate": "_shares",
    "attention": "_attention",
    "attention_backward": "_shares",
    "cached_attention": "_attention",
    "install_as_flash_attn": "_aliases",
    "merge": "_merge",
    "mod": "_mods",
    "prepare": "_attention",
    "register_with_pytorch": "_activation",
    "register_with_transformers": "_transformers",
    "scaled_dot_product_attention": "_sdpa",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name in ("distributed", "flash_attn", "flash_attn_3"):
            return importlib.import_module(f"flasht.{name}")
        if name not in _MODULES:
            raise AttributeError(f"module 'flasht' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"flasht.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return __all__
