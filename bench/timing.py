"""How contenders are timed: in alternation, in one process, each replaying a CUDA graph."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Run = Callable[[], torch.Tensor]
TOKENS, HIDDEN = 16384, 2048
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Cell:
    """One problem: 16,384 tokens and a hidden size of about 2,048, as in the FlashAttention papers."""

    dtype: str
    head_dim: int
    causal: bool
    length: int

    @property
    def heads(self) -> int:
        return HIDDEN // self.head_dim

    @property
    def flops(self) -> float:
        return 4 * TOKENS * self.length * self.heads * self.head_dim / (2 if self.causal else 1)

    def inputs(self) -> list[torch.Tensor]:
        shape = (TOKENS // self.length, self.length, self.heads, self.head_dim)
        return [torch.randn(shape, device="cuda", dtype=DTYPES[self.dtype]) for _ in "qkv"]


@dataclass(frozen=True)
class Pace:
    graph_seconds: float
    rest_seconds: float
    rounds: int


BURST = Pace(0.006, 0.03, 5)
SUSTAINED = Pace(0.5, 0.0, 3)  # long enough for the power limit to lower the clock


def pytorch_attention(backend: SDPBackend, inputs: list[torch.Tensor], causal: bool) -> Run:
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)

    def run() -> torch.Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)

    return run


def _capture(run: Run, calls: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
        graph.capture_begin()
        for _ in range(calls):
            run()
        graph.capture_end()
    return graph


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


def require_agreement(runs: dict[str, Run]) -> None:
    """A fast wrong answer must not become a figure."""
    expected = next(iter(runs.values()))().float()
    for name, run in runs.items():
        if not (run().float() - expected).norm() <= 0.01 * expected.norm():
            raise SystemExit(f"{name} disagrees with {next(iter(runs))}")


def tflops(runs: dict[str, Run], flops: float, pace: Pace = BURST) -> dict[str, float]:
    """Each contender's median rate."""
    require_agreement(runs)
    calls = max(2, int(pace.graph_seconds * 6e14 / flops))
    graphs = {name: _capture(run, calls) for name, run in runs.items()}
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(pace.rounds):
        for name, graph in graphs.items():
            time.sleep(pace.rest_seconds)
            seconds[name].append(_replay_seconds(graph))
    del graphs, graph
    torch.cuda.empty_cache()
    return {name: flops * calls / statistics.median(times) / 1e12 for name, times in seconds.items()}
