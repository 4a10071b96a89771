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
    k_pages, v_pages = (tensor.view(-1, PAGE_SIZE, *tensor.shape[2:])[order] for tensor in (k, v))
    table, lengths = order.argsort().view(batch, -1).int(), torch.full((batch,), length, device=q.device).int()
    attend = partial(flasht.cached_attention, causal=True, schedule=schedule)
    return {
        "cache": partial(attend, q, k, v, lengths),
        "pages": partial(attend, q, k_pages, v_pages, lengths, page_table=table),
    }


def compare_decode(schedule: str) -> None:
    print("| Batch | Length | Dense cache, TB/s | Pages of 16 | cuDNN |\n" + "| --- " * 5 + "|")
    for batch, length in ((1, 131072), (16, 8192), (128, 1024)):
        q = torch.randn(batch, 1, HEADS, HEAD_DIM, device="cuda", dtype=torch.bfloat16)
        k, v = torch.randn(2, batch, length, KV_HEADS, HEAD_DIM, device="cuda", dtype=torch.bfloat16)
        runs = cached(q, k, v, schedule) | {"cuDNN": pytorch_attention(SDPBackend.CUDNN_ATTENTION, [q, k, v], False)}
        terabytes = (k.nbytes + v.nbytes) / 1e12
        figures = " | ".join(f"{terabytes / elapsed:.2f}" for elapsed in seconds(runs, terabytes / 3).values())
        print(f"| {batch} | {length // 1024}k | {figures} |", flush=True)


def compare_paged_prefill(schedule: str) -> None:
    print("| Length | Dense cache | Pages of 16 | No cache |\n" + "| --- " * 4 + "|")
    for length in (1024, 4096, 16384):
        cell = Cell("bf16", HEAD_DIM, True, length)
        q, k, v = cell.inputs()
        runs = cached(q, k, v, schedule) | {"dense": partial(flasht.attention, q, k, v, True, schedule=schedule)}
        print(f"| {length // 1024}k | {' | '.join(f'{rate:.0f}' for rate in tflops(runs, cell.flops).values())} |")
