"""Each softmax technique's speed, vector interval and error, at equal tiles: bf16, d 128, length 4k, no mask."""

import argparse
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend

import flasht
from timing import DTYPES, Cell, Run, pytorch_attention, tflops

CELL = Cell("bf16", 128, False, 4096)
TENSOR_ACTIVITY = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_active"
TILES = {
    "hopper": "family=hopper block_size=128x128 stages=2 q_registers=128",
    "ampere": "family=ampere block_size=128x48 warp_rows=32 ctas=2 stages=2 q_registers=0",
}
SHARED_ROWS = ["max=running row_sum=ones", "max=lazy", "row_sum=vector", "softmax=default", "exp2_poly=1"]
ROWS = {
    "hopper": ["softmax=vector", "softmax=paper", *SHARED_ROWS],
    "ampere": [
        "softmax=vector",
        "softmax=paper",
        "softmax=paper tensor_share=4",
        "softmax=paper tensor_share=4 split=vertical",
        "softmax=vector tensor_share=2",
        "max=surrogate",
        *SHARED_ROWS,
    ],
}


def profile(program: Path, schedule: str, under_nsight: bool) -> str:
    problem = f"--head-dim {CELL.head_dim} --seqlen {CELL.length} --batch 4 --heads {CELL.heads}".split()
    # The program launches the whole kernel four times and then the bare one: take one of each.
    nsight = f"ncu --clock-control none --cache-control none -k regex:forward -s 3 -c 2 --metrics {TENSOR_ACTIVITY}"
    command = [*(nsight.split() if under_nsight else []), str(program), "profile", *problem, "--set", schedule]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def profile_columns(program: Path, schedule: str) -> str:
    report = profile(program, schedule, under_nsight=True)
    (cycles,), (interval,) = re.findall(r"(\d+) per iteration", report), re.findall(r"interval +(\S+)", report)
    whole, bare = map(float, re.findall(rf"{TENSOR_ACTIVITY} +% +(\S+)", report))
    return f"{cycles} | {interval} | {100 - whole:.1f}% | {100 * (1 - whole / bare):.1f}%"


def error_over_peer(schedule: str, dtype: str, gain: float, length: int = 4096, v_mean: float = 0) -> float:
    """RMS error against float64, as a multiple of FlashAttention-2's."""
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, length, 2, CELL.head_dim, device="cuda")
    inputs = [x.to(DTYPES[dtype]) for x in (q[:, :1024] * gain, k, v + v_mean)]
    exact = pytorch_attention(SDPBackend.MATH, [x.double() for x in inputs], False)()
    peer = pytorch_attention(SDPBackend.FLASH_ATTENTION, inputs, False)()
    ours = flasht.attention(inputs[0], inputs[1], inputs[2], schedule=schedule)
    return float((ours - exact).norm() / (peer - exact).norm())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path(__file__).parents[1] / "build/flasht")
    program = parser.parse_args().program
    schedules = {(family, row): f"start=derived {TILES[family]} {row}" for family, rows in ROWS.items() for row in rows}
    q, k, v = CELL.inputs()
    runs: dict[str, Run] = {text: partial(flasht.attention, q, k, v, schedule=text) for text in schedules.values()}
    with ThreadPoolExecutor() as pool:  # fills the disk cache
        list(pool.map(partial(profile, program, under_nsight=False), runs))
    rates = tflops(runs, CELL.flops)

    print("| Family | Overrides | TFLOP/s | Cycles | Interval | Nsight: idle | Nsight: interval | Error | Peaked |")
    print("| --- " * 9 + "|")
    for (family, row), schedule in schedules.items():
        errors = " | ".join(f"{error_over_peer(schedule, 'bf16', gain):.2f}" for gain in (1, 6))
        print(f"| {family} | `{row}` | {rates[schedule]:.0f} | {profile_columns(program, schedule)} | {errors} |")

    print("\n| `softmax=paper` on ampere | Plain | Q x 6 | Q x 20 | 16k keys, V's mean 3 |\n" + "| --- " * 5 + "|")
    for dtype in DTYPES:
        error = partial(error_over_peer, schedules["ampere", "softmax=paper"], dtype)
        print(f"| {dtype} | {error(1):.2f} | {error(6):.2f} | {error(20):.2f} | {error(1, 16384, 3):.2f} |")


if __name__ == "__main__":
    main()
