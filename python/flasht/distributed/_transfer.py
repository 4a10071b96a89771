"""Moves tensors from the regions that ranks hold to those that they want."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, cycle
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from flasht._library import FlashTError, InvalidError
from flasht.distributed._layout import Region

Messages = list[tuple[int, Tensor]]  # each with the other rank
Found = TypeVar("Found")


class Link:
    """A process group. The benchmark puts another in its place, to replay one rank alone."""

    def __init__(self, group: Any) -> None:
        if not dist.is_initialized():
            raise InvalidError("there is no process group: start with torchrun, and call init_process_group first")
        self.group: Any = dist.group.WORLD if group is None else group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise InvalidError("this rank is not in the group")

    def start(self, sent: Messages, received: Messages) -> Sequence[Any]:
        operations = [
            dist.P2POp(operation, tensor, dist.get_global_rank(self.group, rank), self.group)
            for operation, messages in ((dist.isend, sent), (dist.irecv, received))
            for rank, tensor in messages
        ]
        return dist.batch_isend_irecv(operations) if operations else []

    def agree(self, look: Callable[[], tuple[Mapping[str, object], Found]]) -> list[Found]:
        """`look` gives facts that all ranks must share, and something of its own. Returns each rank's own.

        If it fails on any rank, or a fact differs, every rank raises an error. This waits for the other ranks.
        """
        failure: Exception | None = None
        reports: list[Any] = [None] * self.size
        try:
            report: Any = look()
        except Exception as error:
            failure, report = error, f"{type(error).__name__}: {error}"
        dist.all_gather_object(reports, report, self.group)
        if failure:
            raise failure
        for rank, report in enumerate(reports):
            if isinstance(report, str):
                raise FlashTError(f"rank {rank} cannot make this call: {report}")
        first = reports[0][0]
        for rank, (facts, _) in enumerate(reports):
            for name in {**first, **facts}:
                if facts.get(name) != first.get(name):
                    values = f"{first.get(name)!s:.200} on rank 0, and {facts.get(name)!s:.200} on rank {rank}"
                    raise InvalidError(f"the ranks disagree: {name} is {values}")
        return [own for _, own in reports]


def _copy(to: Tensor, source: Tensor) -> Tensor:
    """PyTorch copies a strided tensor one element at a time, so this gives it elements of 16 bytes if it can."""
    bounds = ((x.storage_offset(), x.shape[-1], *x.stride()[:-1]) for x in (to, source))
    if to.stride(-1) == source.stride(-1) == 1 and math.gcd(*chain(*bounds)) * to.element_size() % 16 == 0:
        to.view(torch.complex128).copy_(source.view(torch.complex128))
        return to
    return to.copy_(source)


class Transfer:
    """It starts at once, and `finish` puts what has arrived into the targets. All ranks start theirs in one order.

    `wanted` has the region of each rank that this one may send to, and `held` of each that it may receive from.
    """

    def __init__(
        self,
        link: Link,
        sources: tuple[Region, Sequence[Tensor]],
        wanted: Mapping[int, Region],
        targets: tuple[Region, Sequence[Tensor]],
        held: Mapping[int, Region],
        adds: bool = False,
    ) -> None:
        def parts(own: Region, tensors: Sequence[Tensor], others: Mapping[int, Region]) -> Messages:
            shared = ((rank, block) for rank, region in others.items() for block in own.shared_with(region))
            return [(rank, tensor[own.index_of(*block)]) for rank, block in shared for tensor in tensors]

        def dense(part: Tensor) -> Tensor:
            return part if part.is_contiguous() else _copy(part.new_empty(part.shape), part)

        def landing(rank: int, place: Tensor, dtype: torch.dtype) -> Tensor:
            if rank == link.rank:
                return next(kept)
            return place if place.is_contiguous() and not adds else place.new_empty(place.shape, dtype=dtype)

        outgoing, dtypes = parts(*sources, wanted), cycle(tensor.dtype for tensor in sources[1])
        kept = (part for rank, part in outgoing if rank == link.rank)
        self.targets, self._adds = targets[1], adds
        self._sent = [(rank, dense(part)) for rank, part in outgoing if rank != link.rank]
        self._arrivals = [(rank, place, landing(rank, place, next(dtypes))) for rank, place in parts(*targets, held)]
        self._requests = link.start(self._sent, [(rank, x) for rank, _, x in self._arrivals if rank != link.rank])

    def finish(self) -> Sequence[Tensor]:
        for request in self._requests:
            request.wait()
        for _, place, part in self._arrivals:
            if self._adds:
                place.add_(part)
            elif part is not place:
                _copy(place, part)
        self._sent, self._arrivals, self._requests = [], [], []
        return self.targets
