"""Replays each rank's share of a long sequence on one GPU, with nothing sent, and projects from that to many GPUs."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import flasht
from flasht._library import CAUSAL_BOTTOM_RIGHT
from flasht._options import Options
from flasht.distributed._attention import Method, divide, run
from flasht.distributed._passes import Passes
from flasht.distributed._transfer import Link, Messages

HEADS, KV_HEADS, HEAD_DIM, RANKS = 32, 8, 128, 8
METHODS: tuple[Method | None, ...] = (None, "ring", "all_gather", "all_to_all")
DOCUMENT_SHARES = (0, 0.03, 0.31, 0.33, 0.45, 0.46, 0.5, 0.83, 0.9, 1)
IN_A_NODE, BYTES_A_SECOND = 8, {"within a node": 300e9, "between nodes": 40e9}  # assumed, for each GPU


@cache
def noise(device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.randn(1 << (27 - dtype.itemsize // 2), device=device, dtype=dtype)


class Alone(Link):
    """Random values stand for what would arrive. Zeros would take less power, and so run faster."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self.sent_bytes = rank, size, 0

    def start(self, sent: Messages, received: Messages) -> Sequence[Any]:
        self.sent_bytes += sum(tensor.nbytes for _, tensor in sent)
        for dtype in {tensor.dtype for _, tensor in received}:
            places = [tensor.view(-1) for _, tensor in received if tensor.dtype == dtype]
            torch._foreach_copy_(places, [noise(place.device, dtype)[: len(place)] for place in places])
        return []


def seconds_in_a_row(run: Callable[[], object], calls: int) -> float:
    """An untimed call goes first. The host then runs ahead of the GPU, as it does from layer to layer."""
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    run()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls


def inputs(tokens: int, device: str) -> list[Tensor]:
    shapes = ((1, tokens, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS))
    return [torch.randn(shape, device=device, dtype=torch.bfloat16).requires_grad_() for shape in shapes]


def replay(link: Alone, cuts: Sequence[int], method: Method | None, device: str) -> tuple[float, int]:
    """The seconds of both passes, and the bytes that they send."""
    options, share = Options(CAUSAL_BOTTOM_RIGHT), inputs(cuts[-1] // link.size, device)
    division = divide(link.size, cuts[-1], share[0], share[1], options, method, None)

    def both_passes() -> None:
        link.sent_bytes = 0
        torch.autograd.grad(run(Passes(link, division, cuts, {}, options), *share)[0], share, share[0].detach())

    return seconds_in_a_row(both_passes, 1 if link.size > RANKS else 2), link.sent_bytes


def whole_seconds(cuts: Sequence[int], device: str) -> float:
    is_packed = len(cuts) > 2
    q, k, v = whole = [x[0] if is_packed else x for x in inputs(cuts[-1], device)]
    attend = partial(
        flasht.attention, q, k, v, True, cu_seqlens=torch.tensor(cuts, device=device) if is_packed else None
    )
    return seconds_in_a_row(lambda: torch.autograd.grad(attend(), whole, q.detach()), 2)


def compare_ranks(length: int = 131072, device: str = "cuda") -> None:
    print(f"| Mask | Method | Slowest of {RANKS} ranks, over its share of one call | MiB sent |\n" + "| --- " * 4 + "|")
    for name, cuts in ("causal", [0, length]), ("documents", [int(length * share) for share in DOCUMENT_SHARES]):
        fair = whole_seconds(cuts, device) / RANKS
        for method in METHODS:
            times, sent = zip(*(replay(Alone(rank, RANKS), cuts, method, device) for rank in range(RANKS)), strict=True)
            print(f"| {name} | {method or 'default'} | {max(times) / fair:.3f} | {max(sent) / 2**20:.0f} |", flush=True)


def project_ranks(tokens: int = 16384, sizes: Sequence[int] = (8, 32, 128, 512), device: str = "cuda") -> None:
    """Each rank keeps as many tokens. Sending hides behind the kernels, unless it takes longer than they do."""
    print("| GPUs | Tokens | Kernels, s | Sending, s | Projected, s | Peak MiB |\n" + "| --- " * 6 + "|")
    for size in sizes:
        torch.cuda.reset_peak_memory_stats()
        kernels, sent = replay(Alone(size // 2, size), [0, tokens * size], "ring", device)
        sending = sent / BYTES_A_SECOND["within a node" if size <= IN_A_NODE else "between nodes"]
        figures = f"{kernels:.3f} | {sending:.3f} | {max(kernels, sending):.3f}"
        print(f"| {size} | {tokens * size} | {figures} | {torch.cuda.max_memory_allocated() / 2**20:.0f} |", flush=True)
