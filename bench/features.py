"""Times a window and the score modifiers beside compiled FlexAttention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flasht
from timing import Cell, Run, tflops

CELL = Cell("bf16", 128, True, 16384)
WINDOW, SOFTCAP = 1024, 50.0


def flex(inputs: list[Tensor], left: int, modifier: Callable[..., Tensor] | None) -> Run:
    def keeps(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (key <= row) & (key >= row - left) if left < CELL.length else key <= row

    mask = create_block_mask(keeps, None, None, CELL.length, CELL.length, device="cuda")
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    return lambda: compiled(q, k, v, score_mod=modifier, block_mask=mask).transpose(1, 2)


def compare_features(schedule: str) -> None:
    q, k, v = inputs = CELL.inputs()
    slopes = torch.exp2(-8 * torch.arange(1, CELL.heads + 1, device="cuda") / CELL.heads)
    cases: dict[str, tuple[dict[str, Any], int, Callable[..., Tensor] | None]] = {
        f"window {WINDOW}": ({"window": (WINDOW - 1, 0)}, WINDOW - 1, None),
        f"softcap {SOFTCAP:.0f}": ({"softcap": SOFTCAP}, CELL.length, lambda s, *_: SOFTCAP * torch.tanh(s / SOFTCAP)),
        "ALiBi": ({"alibi_slopes": slopes}, CELL.length, lambda s, _, head, row, key: s - slopes[head] * (row - key)),
    }
    print("| Feature | FlashT | FlexAttention | Ratio |\n" + "| --- " * 4 + "|")
    for name, (options, left, modifier) in cases.items():
        scores = sum(min(row, left) + 1 for row in range(CELL.length))
        runs: dict[str, Run] = {
            "flex": flex(inputs, left, modifier),
            "ours": partial(flasht.attention, q, k, v, True, schedule=schedule, **options),
        }
        rate = tflops(runs, 4 * scores * CELL.heads * CELL.head_dim)
        print(f"| {name} | {rate['ours']:.0f} | {rate['flex']:.0f} | {rate['ours'] / rate['flex']:.2f} |", flush=True)
