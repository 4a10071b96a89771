"""FlashT, in the place of FlashAttention-3's package."""

from flasht._aliases import alias

__version__ = "3.0.0"
__path__: list[str] = []
flash_attn_interface = alias(f"{__name__}.flash_attn_interface", "flasht.flash_attn_3")
