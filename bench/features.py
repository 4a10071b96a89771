"""Times masks and score modifiers beside compiled FlexAttention, and a ragged batch beside a dense one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flasht
from timing import Cell, Run, tflops

CELL = Cell("bf16", 128, True, 16384)
WINDOW, SOFTCAP, DOCUMENT = 1024, 50.0, 1024
Keeps = Callable[[Tensor, Tensor], Tensor]


def flex(inputs: list[Tensor], keeps: Keeps, modifier: Callable[..., Tensor] | None) -> Run:
    mask = create_block_mask(
        lambda batch, head, row, key: keeps(row, key), None, None, CELL.length, CELL.length, "cuda"
    )
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    return lambda: compiled(q, k, v, score_mod=modifier, block_mask=mask).transpose(1, 2)


def compare_features(schedule: str) -> None:
    q, k, v = inputs = CELL.inputs()
    slopes = torch.exp2(-8 * torch.arange(1, CELL.heads + 1, device="cuda") / CELL.heads)
    positions = torch.arange(CELL.length, device="cuda")
    documents = positions[::128] // DOCUMENT

    def causal(row: Tensor, key: Tensor) -> Tensor:
        return key <= row

    cases: dict[str, tuple[dict[str, Any], Keeps, Callable[..., Tensor] | None]] = {
        f"window {WINDOW}": ({"window": (WINDOW - 1, 0)}, lambda row, key: (key <= row) & (key > row - WINDOW), None),
        f"softcap {SOFTCAP:.0f}": ({"softcap": SOFTCAP}, causal, lambda s, *_: SOFTCAP * torch.tanh(s / SOFTCAP)),
        "ALiBi": ({"alibi_slopes": slopes}, causal, lambda s, _, head, row, key: s - slopes[head] * (row - key)),
        f"{CELL.length // DOCUMENT} documents": (
            {"block_mask": documents[:, None] == documents},
            lambda row, key: (key <= row) & (key // DOCUMENT == row // DOCUMENT),
            None,
        ),
    }
    print("| Feature | FlashT | FlexAttention | Ratio |\n" + "| --- " * 4 + "|")
    for name, (options, keeps, modifier) in cases.items():
        scores = int(keeps(positions[:, None], positions).sum())
        runs: dict[str, Run] = {
            "flex": flex(inputs, keeps, modifier),
            "ours": partial(flasht.attention, q, k, v, True, schedule=schedule, **options),
        }
        rate = tflops(runs, 4 * scores * CELL.heads * CELL.head_dim)
        print(f"| {name} | {rate['ours']:.0f} | {rate['flex']:.0f} | {rate['ours'] / rate['flex']:.2f} |", flush=True)


def compare_ragged(schedule: str) -> None:
    """Lengths from 128 to 8k in random order, beside a dense batch of their work-weighted mean length."""
    lengths = (128 * 64 ** torch.rand(32, generator=torch.Generator().manual_seed(0))).long()
    lengths[:2] = torch.tensor([128, 8192])
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int().cuda()
    total, squares = int(lengths.sum()), int((lengths**2).sum())
    mean = round(int((lengths**3).sum()) / squares / 128) * 128
    batch = round(squares / mean**2)
    print(f"{len(lengths)} sequences, {total} tokens, beside {batch} of length {mean}")
    ragged, dense = (
        torch.randn(3, *rows, CELL.heads, CELL.head_dim, device="cuda", dtype=torch.bfloat16)
        for rows in ((total,), (batch, mean))
    )
    for causal in (False, True):
        rates = []
        for (q, k, v), cu_seqlens, scores in ((ragged, offsets, squares), (dense, None, batch * mean**2)):
            run: Run = partial(flasht.attention, q, k, v, causal, cu_seqlens=cu_seqlens, schedule=schedule)
            rates.append(tflops({"ours": run}, (2 if causal else 4) * scores * CELL.heads * CELL.head_dim)["ours"])
        print(f"causal {causal}: ragged {rates[0]:.0f}, dense {rates[1]:.0f}, ratio {rates[0] / rates[1]:.2f}")
