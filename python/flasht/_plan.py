"""The division of a step's work, which its layers share."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

_SMALLEST_BYTES = 1 << 16  # enough for 4,000 sequences
_MOST_KINDS = 256


class Plan:
    """Pass one as `plan` to every layer's `cached_attention`, and call `reset` before each step.

    The first layer then reads the lengths, checks the pages and divides the work, and the others only follow. Layers
    of different kinds may share it. Using it after the lengths have changed gives NaN, which `flasht.check` explains.
    It serves one stream at a time, and must live as long as any CUDA graph that has captured it.
    """

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []  # never freed, since a graph may hold their addresses
        self._made: dict[Hashable, Tensor] = {}

    def reset(self) -> None:
        """Makes the next call plan anew. In a CUDA graph, that call plans at every replay."""
        self._made.clear()

    def _for_kind(self, kind: Hashable, size: int, like: Tensor, make: Callable[[Tensor], None]) -> Tensor:
        if kind not in self._made:
            if len(self._made) == _MOST_KINDS:  # a caller that never resets must not run out of memory
                self.reset()
            buffer = self._spare_buffer(size, like)
            make(buffer)
            self._made[kind] = buffer
        return self._made[kind]

    def _spare_buffer(self, size: int, like: Tensor) -> Tensor:
        taken = {id(buffer) for buffer in self._made.values()}
        for buffer in self._buffers:
            if id(buffer) not in taken and buffer.numel() >= size and buffer.device == like.device:
                return buffer
        self._buffers.append(like.new_empty(max(2 * size, _SMALLEST_BYTES), dtype=torch.uint8))
        return self._buffers[-1]
