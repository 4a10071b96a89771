"""How contenders are timed: in alternation, in one process, each replaying a CUDA graph."""

import csv
import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Run = Callable[[], torch.Tensor]
TOKENS, HIDDEN = 16384, 2048
LENGTHS = (1024, 2048, 4096, 8192, 16384)
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}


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
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
            ).transpose(1, 2)

    return run


def both_passes(forward: Run, inputs: list[torch.Tensor], d_out: torch.Tensor) -> Run:
    """It returns dQ. Time it on capture_stream()."""
    return lambda: torch.autograd.grad(forward(), inputs, d_out)[0]


@functools.cache
def capture_stream() -> torch.cuda.Stream:
    """A backward pass runs on the stream of its forward pass, which must therefore be this one too."""
    return torch.cuda.Stream()


def _capture(run: Run, calls: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(capture_stream()):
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


def require_agreement(runs: dict[str, Run], tolerance: float) -> None:
    """A fast wrong answer must not become a figure."""
    expected = next(iter(runs.values()))().float()
    for name, run in runs.items():
        found = run().detach()
        error = (found.float() - expected).norm()
        found.fill_(torch.nan)  # the next result may get the same memory
        if not error <= tolerance * expected.norm():
            raise SystemExit(f"{name} disagrees with {next(iter(runs))}")


def seconds(
    runs: dict[str, Run],
    estimate: float,
    pace: Pace = BURST,
    tolerance: float = 0.01,
    before: Callable[[str], object] = lambda name: None,
) -> dict[str, float]:
    """Each contender's median time for a call. `estimate` only sizes the graphs, and `before` precedes each replay."""
    require_agreement(runs, tolerance)
    calls = max(2, int(pace.graph_seconds / estimate))
    graphs = {name: _capture(run, calls) for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(pace.rounds):
        for name, graph in graphs.items():
            time.sleep(pace.rest_seconds)
            before(name)
            times[name].append(_replay_seconds(graph))
            torch.cuda.synchronize()
    del graphs, graph
    torch.cuda.empty_cache()
    return {name: statistics.median(replays) / calls for name, replays in times.items()}


def tflops(runs: dict[str, Run], flops: float, pace: Pace = BURST, tolerance: float = 0.01) -> dict[str, float]:
    return {name: flops / elapsed / 1e12 for name, elapsed in seconds(runs, flops / 6e14, pace, tolerance).items()}


def summarize(label: str, ratios: list[float]) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"FlashT / {label}: geometric mean {mean:.3f}, lowest {min(ratios):.3f}, highest {max(ratios):.3f}")


def best_peer_over_cudnn(direction: str) -> dict[Cell, float]:
    """The fastest of cuDNN and FlashAttention-3 and -4, from another run on an H100."""
    with Path(__file__).with_name("peers.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["pass"] == direction]
    return {
        Cell("bf16", int(row["head_dim"]), row["causal"] == "1", int(row["length"])): float(row["best_peer_over_cudnn"])
        for row in rows
    }
