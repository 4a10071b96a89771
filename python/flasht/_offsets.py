"""Looks rows up among a ragged batch's offsets, in PyTorch's own ops."""

import torch
from torch import Tensor


def sequences_ended(rows: Tensor, ends: Tensor) -> Tensor:
    """How many sequences end before each row, which is the number of its own."""
    # Inductor's search on a GPU ignores where a view starts, so it gets a new tensor: each sequence's last row.
    return torch.bucketize(rows, ends - 1)
