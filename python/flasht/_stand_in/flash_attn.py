"""FlashT, in the place of FlashAttention-2 and -4."""

from flasht._aliases import alias

alias(__name__, "flasht.flash_attn")
