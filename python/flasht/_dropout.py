"""Draws dropout's seed on the device, so that graph replays differ and checkpointing repeats it."""

import torch
from torch import Tensor
from torch._functorch import config
from torch.compiler import is_dynamo_compiling
from torch.utils.checkpoint import checkpoint

_SEEDS = 2**62


def _draw(device: torch.device) -> Tensor:
    return torch.randint(_SEEDS, (1,), device=device)


def _draw_repeatably(device: torch.device) -> Tensor:
    """A compiled backward pass rewinds the generator only for a draw within a checkpoint.

    Inductor moves randint's out of it, so `random` gives the value. The compiler would merge two `random`s of equal
    tensors, so randint gives it one that is its own.
    """
    return checkpoint(lambda: torch.ops.aten.random.to(_draw(device), _SEEDS), use_reentrant=False)


def new_seed(device: torch.device) -> Tensor:
    if is_dynamo_compiling() and (config.activation_memory_budget < 1 or config.aggressive_recomputation):
        return _draw_repeatably(device)  # these settings let the compiler draw again, where it would save the seed
    return _draw(device)
