"""Attention on DTensors that are sharded by batch or by head. Each rank computes its own part, and sends nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from flasht._launch import Tensors
from flasht._library import UnsupportedError
from flasht._options import Options

# Where each argument has its batch and its heads, counted from its last axis.
_AXES: dict[str, tuple[int | None, int | None]] = {
    **dict.fromkeys(("q", "k", "v"), (-4, -2)),
    **dict.fromkeys(("bias", "mask", "block_mask"), (-4, -3)),
    **dict.fromkeys(("alibi_slopes", "sinks"), (-2, -1)),
}


def _kinds_of_mesh_axes(q: Any) -> list[int | None]:
    """0 for one that divides the batch, 1 for the heads, and None for one that divides nothing."""
    kinds = {q.dim() + axis: kind for kind, axis in enumerate(_AXES["q"]) if axis is not None}
    for placement in q.placements:
        if not placement.is_replicate() and not (placement.is_shard() and placement.dim in kinds):
            raise UnsupportedError(
                f"q is a DTensor placed as {placement}: shard it by batch or by head, or for a sharded length use "
                "flasht.distributed.attention"
            )
    return [kinds[placement.dim] if placement.is_shard() else None for placement in q.placements]


def attend(
    tensors: Tensors, options: Options, attend_locally: Callable[[Tensors, Options], Sequence[Tensor]]
) -> Sequence[Tensor]:
    """Other tensors follow q's placements. A plain one counts as replicated."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    q: Any = tensors["q"]
    mesh, kinds = q.device_mesh, _kinds_of_mesh_axes(q)
    if "cache_seqlens" in tensors or any(name.endswith("descale") for name in tensors):
        raise UnsupportedError("DTensors go with no cache and no descales: pass each rank's to_local()")
    parts, places = [1, 1], [0, 0]
    for axis, kind in enumerate(kinds):
        if kind is not None:
            parts[kind], places[kind] = (
                parts[kind] * mesh.size(axis),
                places[kind] * mesh.size(axis) + mesh.get_local_rank(axis),
            )

    def local(name: str, tensor: Any) -> Tensor:
        placements: list[Any] = []
        for kind in kinds:
            axis = None if kind is None else _AXES.get(name, (None, None))[kind]
            if kind is None or axis is None or axis < -tensor.dim() or (tensor.shape[axis] == 1 and name != "q"):
                placements.append(Replicate())
            elif tensor.shape[axis] % parts[kind]:
                what = ("batch entries", "heads")[kind]
                raise UnsupportedError(
                    f"{name} has {tensor.shape[axis]} {what}, which {parts[kind]} ranks cannot share equally"
                )
            else:
                placements.append(Shard(tensor.dim() + axis))
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
        pairs = zip(placements, kinds, strict=True)
        of_gradient = [Partial() if kind is not None and placed.is_replicate() else placed for placed, kind in pairs]
        found: Tensor = tensor.redistribute(mesh, placements).to_local(grad_placements=of_gradient)
        return found

    own = {name: local(name, tensor) for name, tensor in tensors.items()}
    row, key, batch, head, heads = options.origin or (-1, 0, 0, 0, 0)
    batch, head = batch + places[0] * own["q"].shape[0], head + places[1] * own["q"].shape[-2]
    placed = options._replace(origin=(row, key, batch, head, heads or q.shape[-2]))
    of_lse = [Replicate() if kind is None else Shard(kind * (q.dim() - 3)) for kind in kinds]
    results = zip(attend_locally(own, placed), (q.placements, of_lse), strict=False)
    return [DTensor.from_local(x, mesh, placements, run_check=False) for x, placements in results]
