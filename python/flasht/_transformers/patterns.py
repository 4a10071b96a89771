"""A mask as the kernels' own options, so that nothing of length x length is built."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from flasht._mods import Mod
from flasht._transformers.sequences import Sequences, is_tracing

Offsets = tuple[Tensor, Tensor]  # of queries and keys, with the batch's rows laid end to end


class Pattern:
    """Queries stand for the last of the first `keys` keys. Any later ones are a static cache's empty slots."""

    def __init__(self, keys: int, causal: bool, window: tuple[int, int], padding: Tensor | None) -> None:
        self.keys, self.causal, self.window = keys, causal, window
        self.key_mask = None if padding is None else padding[:, None, None, :]
        self.offsets: Offsets | None = None
        self.mask_mod: Mod | None = None
        self._narrowed: tuple[Sequences, Offsets | None] | None = None

    def cut(self, groups: Tensor, queries: int, longest: int) -> None:
        """A token then sees only its own run of equal numbers in [batch, keys]. This waits for the GPU."""
        batch, keys = groups.shape
        starts = pad(groups[:, 1:] != groups[:, :-1], (1, 0), value=True).flatten().nonzero()[:, 0]
        q_offsets = k_offsets = pad(starts.int(), (0, 1), value=batch * keys)
        if queries != keys:
            q_offsets = k_offsets // keys * queries + (k_offsets % keys - (keys - queries)).clamp(min=0)
        self.offsets = q_offsets, k_offsets
        if self.key_mask is not None:
            places = starts[:, None] + torch.arange(longest, device=groups.device)
            self.key_mask = self.key_mask.flatten()[places.clamp(max=batch * keys - 1)][:, None, None, :]

    def offsets_within(self, sequences: Sequences) -> Offsets | None:
        """Cuts wherever either the caller's offsets or its own do. There are none if the caller's leave tokens out.

        It takes as many queries as keys. The layers of a forward pass share one wait for the GPU.
        """
        given, (batch, _, keys) = sequences.q_offsets, sequences.shape
        if (
            self._narrowed
            and self._narrowed[0].q_offsets is given
            and self._narrowed[0].k_offsets is sequences.k_offsets
        ):
            return self._narrowed[1]
        own = self.offsets[1] if self.offsets else torch.arange(batch + 1, device=given.device) * keys
        of_queries, of_keys = (torch.cat([own.to(x.device), x]).int().sort().values for x in sequences[:2])
        if is_tracing(given):
            is_usable = batch == 1
        else:
            is_usable = int(given[-1]) == batch * keys and torch.equal(given, sequences.k_offsets)
            of_queries = of_keys = of_keys.unique_consecutive()
        self._narrowed = sequences, (of_queries, of_keys) if is_usable else None
        return self._narrowed[1]


class DescribedMask(Tensor):
    """Stands for a boolean mask. The attention function reads its pattern, and any other use builds the real one."""

    pattern: Pattern | None
    _build: Callable[[], Any]
    _built: Tensor | None

    @staticmethod
    def of(pattern: Pattern, shape: tuple[int, ...], device: Any, build: Callable[[], Any]) -> "DescribedMask":
        mask = torch.ones((), dtype=torch.bool, device=device).expand(shape).as_subclass(DescribedMask)
        mask.pattern, mask._build, mask._built = pattern, build, None
        return mask

    def built(self) -> Tensor:
        """The pattern goes, since the caller may change what it gets."""
        if self._built is None:
            self._built, self.pattern = self._build(), None
        return self._built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        if func in _OF_THE_SHAPE or _stays_where_it_is(func, args, keywords):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **keywords)
        return func(*_real(args), **{name: _real(value) for name, value in keywords.items()})


# What models ask of a mask without reading it, and what the compiler asks of a layer's input.
_ATTRIBUTES = """shape ndim dtype device layout requires_grad grad grad_fn is_leaf _base _version
    is_cuda is_meta is_nested is_sparse is_quantized is_mkldnn"""
_METHODS = "dim size numel is_floating_point stride storage_offset untyped_storage is_conj is_neg _is_view"
_OF_THE_SHAPE = (
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_floating_point,
)


def _stays_where_it_is(func: Any, args: Any, keywords: dict[str, Any]) -> bool:
    """Hooks move each input of a layer to its device."""
    return func is Tensor.to and len(args) == 2 and args[1] == args[0].device and keywords.keys() <= {"non_blocking"}


def _real(value: Any) -> Any:
    if isinstance(value, (tuple, list)) and type(value) in (tuple, list):
        return type(value)([_real(item) for item in value])
    return value.built() if isinstance(value, DescribedMask) else value
