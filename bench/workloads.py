"""Times shapes from real models, off the grid, beside cuDNN."""

from dataclasses import dataclass
from functools import partial

import torch

import flasht
from timing import PEERS, Run, pytorch_attention, seconds


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    q_length: int
    kv_length: int
    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    causal: bool

    def inputs(self) -> list[torch.Tensor]:
        keys = (self.kv_length, self.kv_heads)
        shapes = ((self.q_length, self.heads, self.head_dim), (*keys, self.head_dim), (*keys, self.value_dim))
        return [torch.randn(self.batch, *shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]

    @property
    def flops(self) -> float:
        scores = self.batch * self.heads * self.q_length * self.kv_length
        return scores * (self.head_dim + self.value_dim) * (1 if self.causal else 2)


WORKLOADS = [
    *(
        Workload(f"One sequence of {length}", 1, length, length, 32, 8, 128, 128, causal)
        for length in (512, 2048, 65536)
        for causal in (True, False)
    ),
    Workload("ViT", 256, 197, 197, 12, 12, 64, 64, False),
    Workload("Diffusion transformer", 1, 4608, 4608, 24, 24, 128, 128, False),
    Workload("Cross-attention", 2, 4096, 77, 8, 8, 40, 40, False),
    Workload("Cross-attention, batch 16", 16, 4096, 77, 8, 8, 40, 40, False),
    Workload("DeepSeek prefill, 4k", 1, 4096, 4096, 128, 128, 192, 128, True),
    Workload("DeepSeek prefill, 16k", 1, 16384, 16384, 16, 16, 192, 128, True),
]


def compare_workloads(schedule: str) -> None:
    print("| Workload | Mask | FlashT, us | cuDNN, us | Ratio |\n" + "| --- " * 5 + "|")
    for work in WORKLOADS:
        q, k, v = inputs = work.inputs()
        runs: dict[str, Run] = {
            "cuDNN": pytorch_attention(PEERS["cuDNN"], inputs, work.causal),
            "FlashT": partial(flasht.attention, q, k, v, work.causal, schedule=schedule),
        }
        theirs, ours = seconds(runs, max(work.flops / 6e14, q.nbytes / 5e11, 2e-5)).values()
        figures = f"{1e6 * ours:.1f} | {1e6 * theirs:.1f} | {theirs / ours:.2f}"
        print(f"| {work.name} | {'causal' if work.causal else 'none'} | {figures} |", flush=True)
