"""Kinds of attention, written as mods. Each function returns keywords for flasht.attention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Keywords = dict[str, Callable[..., Any]]


def prefix_lm(prefix_lengths: Tensor) -> Keywords:
    """Every token sees its batch entry's whole prefix, and the rest is causal."""
    return {"mask_mod": lambda b, h, q_idx, kv_idx: (kv_idx < prefix_lengths[b]) | (kv_idx <= q_idx)}


def documents_with_window(documents: Tensor, window: int) -> Keywords:
    """`documents` gives each token's document. A token sees the last `window` tokens of its own."""

    def keeps(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (documents[q_idx] == documents[kv_idx]) & (kv_idx <= q_idx) & (q_idx - kv_idx < window)

    return {"mask_mod": keeps}


def neighbourhood(sizes: Sequence[int], reach: Sequence[int]) -> Keywords:
    """Tokens fill a 2D or 3D grid, row by row. Each sees a box around it, which shifts to stay inside the grid."""

    def keeps(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Any:
        kept: Any = True
        for size, radius in reversed(list(zip(sizes, reach, strict=True))):
            centre = (q_idx % size).clamp(radius, size - 1 - radius)
            kept = ((centre - kv_idx % size).abs() <= radius) & kept
            q_idx, kv_idx = q_idx // size, kv_idx // size
        return kept

    return {"mask_mod": keeps}


def relative_positions(table: Tensor) -> Keywords:
    """A learned bias [heads, 2 * reach + 1] by distance. Keys farther than the reach share its ends."""
    reach = table.shape[1] // 2

    def biased(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + table[h, (kv_idx - q_idx).clamp(-reach, reach) + reach]

    return {"score_mod": biased}


def block_diffusion(length: int, block: int) -> Keywords:
    """`length` noised tokens, and then their clean copies.

    A noised token sees its own noised block, and the clean blocks before that.
    A clean token sees the clean blocks up to its own.
    """

    def keeps(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        row_is_clean, key_is_clean = q_idx >= length, kv_idx >= length
        row_block, key_block = q_idx % length // block, kv_idx % length // block
        return ((row_block == key_block) & (row_is_clean == key_is_clean)) | (key_is_clean & (key_block < row_block))

    return {"mask_mod": keeps}


def image_tokens(images: Tensor) -> Keywords:
    """Causal, except that an image's tokens see each other. `images` is [batch, length], with -1 for text."""

    def keeps(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        image = images[b, q_idx]
        return (kv_idx <= q_idx) | torch.logical_and(image >= 0, image == images[b, kv_idx])

    return {"mask_mod": keeps}
