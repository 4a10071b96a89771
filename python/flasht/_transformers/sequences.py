"""Reconciles cu_seq_lens_q and cu_seq_lens_k with a mask, which may say more than they do."""

from typing import NamedTuple

import torch
from torch import Tensor

from flasht._offsets import sequences_ended

_VERDICTS = "_flasht_verdicts"


def is_tracing(tensor: Tensor) -> bool:
    """Whether the tensor's values cannot be read now."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or type(tensor) is not Tensor or tensor.is_meta:
        return True
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def share_between_layers(mask: Tensor) -> None:
    """Marks a mask as made for one forward pass, so that what one layer learns of it holds for the next."""
    if not is_tracing(mask):
        setattr(mask, _VERDICTS, {})


class Sequences(NamedTuple):
    """Offsets into the batch's rows laid end to end, and the shape [batch, queries, keys] of its scores."""

    q_offsets: Tensor
    k_offsets: Tensor
    shape: tuple[int, int, int]

    def offsets_of_kept_queries(self) -> Tensor:
        """A layer may keep only the last queries, and still be given the offsets of all."""
        batch, queries, keys = self.shape
        if batch > 1 or queries >= keys:
            return self.q_offsets
        return (self.q_offsets - (self.q_offsets[-1] - queries).clamp(min=0)).clamp(min=0)

    def as_mask(self, device: torch.device) -> Tensor:
        batch, queries, keys = self.shape
        q_ends, k_ends = self.offsets_of_kept_queries()[1:].to(device), self.k_offsets[1:].to(device)
        rows = torch.arange(batch * queries, device=device).view(batch, 1, queries, 1)
        columns = torch.arange(batch * keys, device=device).view(batch, 1, 1, keys)
        together = sequences_ended(rows, q_ends) == sequences_ended(columns, k_ends)
        # The mask alone rules keys that a model adds after the sequences, and a batch whose offsets skip its padding.
        unclaimed = columns >= k_ends[-1] if batch == 1 else k_ends[-1] != batch * keys
        return together.logical_or_(unclaimed)

    def narrow(self, mask: Tensor | None, device: torch.device) -> Tensor:
        return self.as_mask(device) if mask is None else mask & self.as_mask(device)

    def narrow_unless_implied(self, mask: Tensor, causal: bool, window: tuple[int, int]) -> Tensor | None:
        """Gives None if a ragged call needs no mask. Finding that out waits for the GPU, once in a forward pass."""
        batch, queries, keys = self.shape
        if is_tracing(mask) or not hasattr(mask, _VERDICTS) or queries != keys:
            return self.narrow(mask, mask.device)
        verdicts, key = getattr(mask, _VERDICTS), (id(self.q_offsets), id(self.k_offsets), causal, window)
        if key not in verdicts:
            implied = self.as_mask(mask.device)
            narrowed = mask & implied
            if causal or window[1] >= 0:
                implied.tril_(0 if causal else window[1])
            if window[0] >= 0:
                implied.triu_(-window[0])
            covers_all = int(self.q_offsets[-1]) == batch * queries and torch.equal(self.q_offsets, self.k_offsets)
            # Holding the offsets keeps their ids from being used again.
            verdicts[key] = None if covers_all and torch.equal(narrowed, implied) else narrowed, self
        return verdicts[key][0]
