"""Between padded batches and ragged ones."""

import importlib

import torch
from torch import Tensor


def index_first_axis(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_copy(0, indices, values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Takes the tokens of [batch, length, ...] that either mask marks. It waits for the GPU.

    Returns the tokens, their flat indices, cu_seqlens, the longest length, and the lengths under attention_mask alone.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    indices, lengths = kept.flatten().nonzero()[:, 0], kept.sum(1)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, offsets, int(lengths.max()) if len(lengths) else 0, used.sum(1).int()


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Puts tokens back into [batch, seqlen, ...], with zeros between."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """A row of the second argument lists the lengths of the sequences in that row, and then zeros."""
    places = torch.arange(hidden_states.shape[1], device=hidden_states.device)
    tokens, indices, *_ = unpad_input(hidden_states, places < attention_mask_in_length.sum(1, keepdim=True))
    lengths = attention_mask_in_length[attention_mask_in_length > 0]
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    return tokens, indices, offsets, int(lengths.max()) if len(lengths) else 0


def __getattr__(name: str) -> object:
    """Callers import these from here because the original does. FlashT itself does not need einops."""
    if name in ("rearrange", "repeat"):
        return getattr(importlib.import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
