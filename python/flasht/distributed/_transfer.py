"""Moves tensors from the regions that ranks hold to those that they want."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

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
    ) -> None:
        def parts(own: Region, tensors: Sequence[Tensor], others: Mapping[int, Region]) -> Messages:
            shared = ((rank, block) for rank, region in others.items() for block in own.shared_with(region))
            return [(rank, tensor[own.index_of(*block)]) for rank, block in shared for tensor in tensors]

        outgoing, incoming = parts(*sources, wanted), parts(*targets, held)
        kept = iter([part for rank, part in outgoing if rank == link.rank])
        dtypes = [tensor.dtype for tensor in sources[1]]
        self.targets, self._sent = targets[1], [(rank, x.contiguous()) for rank, x in outgoing if rank != link.rank]
        self._arrivals = [
            (
                rank,
                place,
                next(kept) if rank == link.rank else place.new_empty(place.shape, dtype=dtypes[i % len(dtypes)]),
            )
            for i, (rank, place) in enumerate(incoming)
        ]
        self._requests = link.start(self._sent, [(rank, x) for rank, _, x in self._arrivals if rank != link.rank])

    def finish(self, adds: bool = False) -> Sequence[Tensor]:
        for request in self._requests:
            request.wait()
        for _, place, part in self._arrivals:
            (place.add_ if adds else place.copy_)(part)
        self._sent, self._arrivals, self._requests = [], [], []
        return self.targets
