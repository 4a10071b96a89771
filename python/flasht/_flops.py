"""What PyTorch's FlopCounterMode counts for the custom ops. As for its own attention, masks save nothing."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack
from torch.utils.flop_counter import flop_registry

Tensors = Mapping[str, Tensor]


def _is_readable(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def _lengths(tensors: Tensors, offsets: str, used: str, rows: Tensor) -> list[int]:
    """Where a tensor is fake, its sequences count as equal."""
    if offsets not in tensors:
        return [rows.shape[1]] * rows.shape[0]
    if not _is_readable(tensors[offsets]):
        batch = max(tensors[offsets].shape[0] - 1, 1)
        return [rows.shape[0] // batch] * batch
    return (tensors[used] if used in tensors else tensors[offsets].diff()).tolist()


def _key_counts(tensors: Tensors) -> list[int]:
    k, cached = tensors["k"], tensors.get("cache_seqlens")
    if cached is None:
        return _lengths(tensors, "cu_seqlens_k", "seqused_k", k)
    if not _is_readable(cached):
        return [k.shape[1] * (tensors["page_table"].shape[1] if "page_table" in tensors else 1)] * cached.shape[0]
    new = _lengths(tensors, "cu_seqlens_k", "", tensors["new_k"]) if "new_k" in tensors else [0] * cached.shape[0]
    return [old + added for old, added in zip(cached.tolist(), new, strict=True)]


def _count(tensors: Tensors) -> int:
    q, v = tensors["q"], tensors["v"]
    lengths = zip(_lengths(tensors, "cu_seqlens_q", "seqused_q", q), _key_counts(tensors), strict=True)
    scores = q.shape[-2] * sum(rows * keys for rows, keys in lengths)
    of_keys, of_values = (3, 2) if "d_out" in tensors else (1, 1)  # products over each one's columns
    return 2 * scores * (of_keys * q.shape[-1] + of_values * v.shape[-1])


def register(op: Any, tensors_of: Callable[[Any], Tensors]) -> None:
    packet = op._opoverload.overloadpacket
    # register_flop_formula would file it where PyTorch 2.4 does not look.
    flop_registry[packet] = lambda *arguments, **_: _count(tensors_of(arguments))
    # The ops load at their first use, and a counter that is open by then has its own copy of the formulas.
    for mode in _get_current_dispatch_mode_stack():
        getattr(getattr(mode, "counter", mode), "flop_registry", {})[packet] = flop_registry[packet]
