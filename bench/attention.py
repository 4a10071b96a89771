"""Times attention beside cuDNN, FlashAttention-2 and FlexAttention, and draws the chart."""

import argparse
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

import flasht
from adapter import compare_adapter
from backward import compare_backward
from chart import draw_chart
from decode import compare_decode, compare_paged_prefill
from e4m3 import compare_e4m3
from features import compare_features, compare_ragged
from model import compare_host_time, compare_model
from mods import compare_mods, report_first_calls
from ranks import compare_ranks, project_ranks
from serving import compare_serving
from sharing import compare_sharing
from timing import (
    BURST,
    DTYPES,
    LENGTHS,
    PEERS,
    SUSTAINED,
    Cell,
    Pace,
    Run,
    best_peer_over_cudnn,
    pytorch_attention,
    summarize,
    tflops,
)
from training import compare_memory, compare_training, compare_wide_heads
from workloads import compare_workloads

HERE = Path(__file__).parent
Rates = dict[Cell, dict[str, float]]


def contenders(inputs: list[torch.Tensor], causal: bool, schedule: str) -> dict[str, Run]:
    q, k, v = inputs
    runs = {name: pytorch_attention(backend, inputs, causal) for name, backend in PEERS.items()}
    return runs | {"FlashT": partial(flasht.attention, q, k, v, causal, schedule=schedule)}


def measure(cells: list[Cell], schedule: str, pace: Pace = BURST) -> Rates:
    print("| dtype | d | mask | length | FlashT | cuDNN | FlashAttention-2 | FlashT / cuDNN |\n" + "| --- " * 8 + "|")
    rates = {}
    for cell in cells:
        rate = rates[cell] = tflops(contenders(cell.inputs(), cell.causal, schedule), cell.flops, pace)
        print(
            f"| {cell.dtype} | {cell.head_dim} | {'causal' if cell.causal else 'none'} | {cell.length // 1024}k "
            f"| {rate['FlashT']:.0f} | {rate['cuDNN']:.0f} | {rate['FlashAttention-2']:.0f} "
            f"| {rate['FlashT'] / rate['cuDNN']:.2f} |",
            flush=True,
        )
    return rates


def grid(dtype: str, schedule: str, head_dims: tuple[int, ...] = (64, 128, 256)) -> Rates:
    rates = measure([Cell(dtype, *rest) for rest in itertools.product(head_dims, (False, True), LENGTHS)], schedule)
    for peer in PEERS:
        summarize(f"{peer}, {dtype}", [rate["FlashT"] / rate[peer] for rate in rates.values()])
    return rates


def headline(schedule: str, chart: Path) -> None:
    rates, lead = grid("bf16", schedule), best_peer_over_cudnn("forward")
    summarize("best peer, bf16", [rate["FlashT"] / rate["cuDNN"] / lead[cell] for cell, rate in rates.items()])
    draw_chart(rates, f"Attention forward, bf16, on {torch.cuda.get_device_name()}", chart)


def fallback_cost(schedule: str) -> None:
    """Key 3 is in the last tile visited, and scores 200 above the rest: every block with a frozen maximum fails."""
    for dtype, head_dim, causal in itertools.product(DTYPES, (64, 128, 256), (False, True)):
        cell = Cell(dtype, head_dim, causal, 4096)
        usual, tripping = cell.inputs(), cell.inputs()
        tripping[0][..., 0], tripping[1][..., 0] = head_dim**0.5, 0
        tripping[1][:, 3, :, 0] = 200
        usual_rate, tripping_rate = (
            tflops({"FlashT": contenders(inputs, causal, schedule)["FlashT"]}, cell.flops)["FlashT"]
            for inputs in (usual, tripping)
        )
        print(f"{dtype}, d {head_dim}, causal {causal}: falling back takes {usual_rate / tripping_rate:.2f} x the time")


def ampere_family(schedule: str) -> None:
    for dtype in DTYPES:
        grid(dtype, f"family=ampere {schedule}", (64, 128))


def other_dimensions(schedule: str) -> None:
    cells = itertools.product(DTYPES, (40, 72, 80, 96, 160, 192), (False, True))
    measure([Cell(*first, 4096) for first in cells], schedule)


def main() -> None:
    parts: dict[str, Callable[[str], object]] = {
        "bf16": lambda schedule: headline(schedule, options.chart),
        "fp16": partial(grid, "fp16"),
        "dims": other_dimensions,
        "workloads": compare_workloads,
        "sustained": lambda schedule: measure([Cell("bf16", 128, True, 8192)], schedule, SUSTAINED),
        "fallback": fallback_cost,
        "ampere": ampere_family,
        "features": compare_features,
        "first_calls": report_first_calls,
        "mods": compare_mods,
        "ragged": compare_ragged,
        "decode": compare_decode,
        "paged": compare_paged_prefill,
        "serve": compare_serving,
        "backward": compare_backward,
        "train": compare_training,
        "wide": compare_wide_heads,
        "memory": compare_memory,
        "sharing": compare_sharing,
        "ranks": lambda _: compare_ranks(),
        "projection": lambda _: project_ranks(),
        "e4m3": compare_e4m3,
        "host": lambda _: compare_host_time(),
        "model": lambda _: compare_model(),
        "adapter": lambda _: compare_adapter(),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--set", default="", metavar="NAME=VALUE,...", help="overrides, for the pass that is timed")
    parser.add_argument("--chart", type=Path, default=HERE.parent / "docs/forward.png")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark needs a GPU")
    torch.manual_seed(0)
    card = torch.cuda.get_device_name()
    print(f"{card}, PyTorch {torch.__version__}, CUDA {torch.version.cuda}; rates in TFLOP/s")
    for part in options.only:
        print(f"\n{part}")
        parts[part](options.set)


if __name__ == "__main__":
    main()
