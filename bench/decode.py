"""Times decoding from a KV cache beside cuDNN, and prefill from pages beside dense prefill."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import flasht
from timing import Cell, Run, pytorch_attention, seconds, tflops

HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 32, 8, 128, 16


def cached(q: Tensor, k: Tensor, v: Tensor, schedule: str) -> dict[str, Run]:
    """Over k and v as they are, and over their pages in a random order."""
    batch, length = k.shape[:2]
    order = torch.randperm(batch * length // PAGE_SIZE, device=q.device)
    k_pages, v_pages = (
        x.view(torch.uint8).unflatten(1, (-1, PAGE_SIZE)).flatten(0, 1)[order].view(x.dtype) for x in (k, v)
    )
    table, lengths = order.argsort().view(batch, -1).int(), torch.full((batch,), length, device=q.device).int()
    attend = partial(flasht.cached_attention, causal=True, schedule=schedule)
    return {
        "cache": partial(attend, q, k, v, lengths),
        "pages": partial(attend, q, k_pages, v_pages, lengths, page_table=table),
    }


def compare_decode(schedule: str) -> None:
    print("| Batch | Length | Dense cache, TB/s | Pages of 16 | cuDNN | e4m3 cache: speed-up |\n" + "| --- " * 6 + "|")
    for batch, length in ((1, 131072), (16, 8192), (128, 1024)):
        q = torch.randn(batch, 1, HEADS, HEAD_DIM, device="cuda", dtype=torch.bfloat16)
        narrow = torch.randn(2, batch, length, KV_HEADS, HEAD_DIM, device="cuda").to(torch.float8_e4m3fn)
        k, v = narrow.bfloat16()
        runs = cached(q, k, v, schedule) | {"cuDNN": pytorch_attention(SDPBackend.CUDNN_ATTENTION, [q, k, v], False)}
        runs["e4m3"] = cached(q, narrow[0], narrow[1], schedule)["cache"]
        terabytes = (k.nbytes + v.nbytes) / 1e12
        times = seconds(runs, terabytes / 3)
        figures = " | ".join(f"{terabytes / times[name]:.2f}" for name in ("cache", "pages", "cuDNN"))
        print(f"| {batch} | {length // 1024}k | {figures} | {times['cache'] / times['e4m3']:.2f} |", flush=True)


def compare_paged_prefill(schedule: str) -> None:
    print("| Length | Dense cache | Pages of 16 | No cache |\n" + "| --- " * 4 + "|")
    for length in (1024, 4096, 16384):
        cell = Cell("bf16", HEAD_DIM, True, length)
        q, k, v = cell.inputs()
        runs = cached(q, k, v, schedule) | {"dense": partial(flasht.attention, q, k, v, True, schedule=schedule)}
        print(f"| {length // 1024}k | {' | '.join(f'{rate:.0f}' for rate in tflops(runs, cell.flops).values())} |")
