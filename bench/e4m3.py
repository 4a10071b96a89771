"""Times FP8 attention beside cuDNN in bf16, and measures its error."""

import itertools
from functools import partial

import torch
from torch import Tensor

import flasht
from timing import LENGTHS, PEERS, Cell, Run, best_peer_over_cudnn, pytorch_attention, summarize, tflops

E4M3 = torch.float8_e4m3fn


def relative_error(out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> float:
    """Of the first batch entry, against float64."""
    out, q, k, v = (x[0].double().transpose(0, 1) for x in (out, q, k, v))
    exact = torch.softmax(q @ k.mT / q.shape[2] ** 0.5, -1) @ v
    return float((out - exact).norm() / exact.norm())


def report_errors() -> None:
    for length, mean in itertools.product((1024, 131072), (0, 8)):
        q, k, v = (torch.randn(1, rows, 1, 128, device="cuda") for rows in (256, length, length))
        inputs = q.to(E4M3), k.to(E4M3), (v + mean).to(E4M3)
        print(f"{length} keys, V's mean {mean}: {relative_error(flasht.attention(*inputs), *inputs):.2%}")
    for length in (1024, 2048, 4096, 8192):
        plain = torch.randn(3, 1, length, 16, 128, device="cuda")  # one head has too few outliers to repeat
        q, k, v = (plain + 10 * torch.randn_like(plain) * (torch.rand_like(plain) < 0.001)).bfloat16()
        of_q, of_k, of_v = (x.float().abs().max() / 448 for x in (q, k, v))
        whole = flasht.attention(
            (q / of_q).to(E4M3), (k / of_k).to(E4M3), (v / of_v).to(E4M3), descales=(of_q, of_k, of_v)
        )
        ours, theirs = (relative_error(out, q, k, v) for out in (flasht.attention(q, k, v, quantize=True), whole))
        print(f"outliers, length {length}: quantizer {ours:.2%}, one descale for each tensor {theirs:.2%}")


def compare_e4m3(schedule: str) -> None:
    print("| d | mask | length | FlashT | quantizing | cuDNN, bf16 |\n" + "| --- " * 6 + "|")
    ratios, lead = {}, best_peer_over_cudnn("e4m3")
    for sizes in itertools.product((64, 128, 256), (False, True), LENGTHS):
        cell = Cell("bf16", *sizes)
        # Values that e4m3 can hold have many zero bits, which would speed the 16-bit contenders up by 2% to 3%.
        wide = cell.inputs()
        q, k, v = (x.to(E4M3) for x in wide)
        runs: dict[str, Run] = {
            "cuDNN": pytorch_attention(PEERS["cuDNN"], wide, cell.causal),
            "FlashT": partial(flasht.attention, q, k, v, cell.causal, schedule=schedule),
            "quantizing": partial(flasht.attention, *wide, cell.causal, quantize=True, schedule=schedule),
        }
        rate = tflops(runs, cell.flops, tolerance=0.07)  # cuDNN's inputs are not rounded to e4m3
        ratios[cell] = rate["FlashT"] / rate["cuDNN"]
        figures = " | ".join(f"{rate[name]:.0f}" for name in ("FlashT", "quantizing", "cuDNN"))
        print(f"| {cell.head_dim} | {'causal' if cell.causal else 'none'} | {cell.length // 1024}k | {figures} |")
    summarize("cuDNN in bf16", list(ratios.values()))
    summarize("FlashAttention-3 in FP8", [ratio / lead[cell] for cell, ratio in ratios.items()])
    report_errors()
