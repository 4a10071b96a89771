"""FlashT, in the place of FlashAttention-3."""

from flasht._aliases import alias

alias(__name__, "flasht.flash_attn_3")
