"""Times the backward pass, with its small kernels, beside cuDNN and FlashAttention-2."""

import itertools
from functools import partial

import torch

import flasht
from timing import PEERS, Cell, Run, best_peer_over_cudnn, capture_stream, pytorch_attention, summarize, tflops

WORK_OVER_FORWARD = 2.5
COLUMNS = ("FlashT", "deterministic", "ampere", *PEERS)


def contenders(tensors: list[torch.Tensor], causal: bool, schedule: str) -> dict[str, Run]:
    q, k, v = inputs = [tensor.requires_grad_() for tensor in tensors]
    ours = partial(flasht.attention, q, k, v, causal)
    forwards = {name: pytorch_attention(backend, inputs, causal) for name, backend in PEERS.items()}
    forwards["FlashT"] = partial(ours, backward_schedule=schedule)
    forwards["deterministic"] = partial(ours, backward_schedule=schedule, deterministic=True)
    forwards["ampere"] = partial(ours, backward_schedule="family=ampere")
    d_out = torch.randn_like(q)

    def backward(out: torch.Tensor) -> torch.Tensor:
        return torch.autograd.grad(out, inputs, d_out, retain_graph=True)[0]

    return {name: partial(backward, forward()) for name, forward in forwards.items()}


def measure(cell: Cell, schedule: str) -> dict[str, float]:
    with torch.cuda.stream(capture_stream()):
        rate = tflops(contenders(cell.inputs(), cell.causal, schedule), WORK_OVER_FORWARD * cell.flops)
    figures = " | ".join(f"{rate[name]:.0f}" for name in COLUMNS)
    print(
        f"| {cell.head_dim} | {'causal' if cell.causal else 'none'} | {cell.length // 1024}k | {figures} |", flush=True
    )
    return rate


def compare_backward(schedule: str) -> None:
    print(f"| d | mask | length | {' | '.join(COLUMNS)} |\n" + "| --- " * (3 + len(COLUMNS)) + "|")
    cells = [Cell("bf16", *sizes) for sizes in itertools.product((64, 128, 256), (False, True), (1024, 4096, 16384))]
    rates = {cell: measure(cell, schedule) for cell in cells}
    lead = best_peer_over_cudnn("backward")
    summarize("cuDNN", [rate["FlashT"] / rate["cuDNN"] for rate in rates.values()])
    summarize("best peer", [rate["FlashT"] / rate["cuDNN"] / lead[cell] for cell, rate in rates.items()])
    summarize("deterministic", [rate["FlashT"] / rate["deterministic"] for rate in rates.values()])
    summarize("FlashAttention-2, ampere family", [rate["ampere"] / rate["FlashAttention-2"] for rate in rates.values()])
