"""Times the forward pass beside cuDNN and FlashAttention-2, and draws the chart."""

import argparse
import csv
import itertools
import statistics
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend

import flasht
from chart import draw_chart
from features import compare_features, compare_ragged
from timing import BURST, DTYPES, SUSTAINED, Cell, Pace, Run, pytorch_attention, tflops

HERE = Path(__file__).parent
LENGTHS = (1024, 2048, 4096, 8192, 16384)
PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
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


def summarize(label: str, ratios: list[float]) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"FlashT / {label}: geometric mean {mean:.3f}, lowest {min(ratios):.3f}, highest {max(ratios):.3f}")


def best_peer_over_cudnn() -> dict[Cell, float]:
    """The faster of cuDNN and FlashAttention-3, from another run on an H100."""
    with (HERE / "peers.csv").open() as file:
        return {
            Cell("bf16", int(row["head_dim"]), row["causal"] == "1", int(row["length"])): float(
                row["best_peer_over_cudnn"]
            )
            for row in csv.DictReader(file)
        }


def grid(dtype: str, schedule: str, head_dims: tuple[int, ...] = (64, 128, 256)) -> Rates:
    rates = measure([Cell(dtype, *rest) for rest in itertools.product(head_dims, (False, True), LENGTHS)], schedule)
    for peer in PEERS:
        summarize(f"{peer}, {dtype}", [rate["FlashT"] / rate[peer] for rate in rates.values()])
    return rates


def headline(schedule: str, chart: Path) -> None:
    rates, lead = grid("bf16", schedule), best_peer_over_cudnn()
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


def main() -> None:
    parts = ("bf16", "fp16", "dims", "sustained", "fallback", "ampere", "features", "ragged")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--set", default="", metavar="NAME=VALUE,...", help="schedule overrides")
    parser.add_argument("--chart", type=Path, default=HERE.parent / "docs/forward.png")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("the benchmark needs a GPU")
    torch.manual_seed(0)
    card = torch.cuda.get_device_name()
    print(f"{card}, PyTorch {torch.__version__}, CUDA {torch.version.cuda}; rates in TFLOP/s")
    for part in options.only:
        print(f"\n{part}")
        if part == "bf16":
            headline(options.set, options.chart)
        elif part == "ampere":
            for dtype in DTYPES:
                grid(dtype, f"family=ampere {options.set}", (64, 128))
        elif part == "features":
            compare_features(options.set)
        elif part == "ragged":
            compare_ragged(options.set)
        elif part == "fp16":
            grid(part, options.set)
        elif part == "dims":
            others = itertools.product(DTYPES, (40, 72, 80, 96, 160, 192), (False, True))
            measure([Cell(*first, 4096) for first in others], options.set)
        elif part == "sustained":
            measure([Cell("bf16", 128, True, 8192)], options.set, SUSTAINED)
        else:
            fallback_cost(options.set)


if __name__ == "__main__":
    main()
