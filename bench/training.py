"""Times both passes together on real models' shapes, beside cuDNN and FlashAttention-3 and -4."""

import csv
import importlib
import itertools
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

import flasht
from timing import PEERS, Run, both_passes, capture_stream, pytorch_attention, seconds, summarize
from workloads import Workload

FLASH_ATTENTION = {"FlashAttention-3": "flash_attn_interface", "FlashAttention-4": "flash_attn.cute"}
CARRIED = {"cuDNN": "cudnn_us", "FlashAttention-3": "fa3_us", "FlashAttention-4": "fa4_us"}


@dataclass(frozen=True)
class Row:
    """A line of training.csv."""

    work: Workload
    lengths: list[int]  # of packed sequences, or else empty
    window: int | None
    softcap: float
    carried: dict[str, float]  # the peers' seconds, in another run on an H100

    @staticmethod
    def of(line: dict[str, str]) -> "Row":
        lengths = [int(length) for length in line["queries"].split()]
        packed, rows = len(lengths) > 1, sum(lengths)
        heads, kv_heads, head_dim, value_dim = (
            int(line[name]) for name in ("heads", "kv_heads", "head_dim", "v_head_dim")
        )
        batch, keys, causal = 1 if packed else int(line["batch"]), int(line["keys"] or rows), line["causal"] == "1"
        return Row(
            Workload(line["name"], batch, rows, keys, heads, kv_heads, head_dim, value_dim, causal),
            lengths if packed else [],
            int(line["window_left"]) if line["window_left"] else None,
            float(line["softcap"] or 0),
            {peer: float(line[column]) / 1e6 for peer, column in CARRIED.items() if line[column]},
        )

    def offsets(self) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(self.lengths)], dtype=torch.int32, device="cuda")


def installed(name: str) -> ModuleType | None:
    try:
        module = importlib.import_module(name)
    except ImportError:
        return None
    return None if module.__name__.startswith("flasht") else module


def flash_attention(module: ModuleType, row: Row, inputs: list[Tensor]) -> Run:
    options: dict[str, Any] = {"causal": row.work.causal, "softcap": row.softcap}
    if row.window is not None:
        options["window_size"] = (row.window, 0)
    if row.lengths:
        offsets, longest = row.offsets(), max(row.lengths)
        options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
    attend = module.flash_attn_varlen_func if row.lengths else module.flash_attn_func

    def run() -> Tensor:
        result = attend(*inputs, **options)
        return result if isinstance(result, Tensor) else result[0]

    return run


def trainable(work: Workload, packed: bool = False) -> tuple[list[Tensor], Tensor]:
    """q, k and v, and the output's gradient."""
    q, k, v = (x[0] if packed else x for x in work.inputs())
    return [x.requires_grad_() for x in (q, k, v)], q.new_empty(*q.shape[:-1], work.value_dim).normal_()


def time_row(row: Row, schedule: str) -> dict[str, float]:
    inputs, d_out = trainable(row.work, bool(row.lengths))
    options: dict[str, Any] = {"causal": row.work.causal, "softcap": row.softcap, "backward_schedule": schedule}
    if row.window is not None:
        options["window"] = (row.window, 0)
    if row.lengths:
        options |= {"cu_seqlens": row.offsets(), "max_seqlen": max(row.lengths)}
    ours = partial(flasht.attention, inputs[0], inputs[1], inputs[2], **options)
    forwards: dict[str, Run] = {"FlashT": ours, "deterministic": partial(ours, deterministic=True)}
    if "cuDNN" in row.carried:
        forwards["cuDNN"] = pytorch_attention(PEERS["cuDNN"], inputs, row.work.causal)
    for peer, name in FLASH_ATTENTION.items():
        if peer in row.carried and (module := installed(name)):
            forwards[peer] = flash_attention(module, row, inputs)
    runs = {name: both_passes(forward, inputs, d_out) for name, forward in forwards.items()}
    return seconds(runs, min(row.carried.values()))


def compare_training(schedule: str) -> None:
    """A peer that is not installed keeps its carried time, in proportion to cuDNN's where that runs."""
    with Path(__file__).with_name("training.csv").open() as file:
        rows = [Row.of(line) for line in csv.DictReader(file)]
    print("| Workload | FlashT, us | Deterministic | cuDNN | Best peer | Ratio |\n" + "| --- " * 6 + "|")
    ratios = []
    for row in rows:
        with torch.cuda.stream(capture_stream()):
            times = time_row(row, schedule)
        pace = times["cuDNN"] / row.carried["cuDNN"] if "cuDNN" in times else 1
        best, peer = min((times.get(peer, carried * pace), peer) for peer, carried in row.carried.items())
        ratios.append(best / times["FlashT"])
        figures = [f"{1e6 * times[name]:.0f}" if name in times else "" for name in ("FlashT", "deterministic", "cuDNN")]
        source = peer if peer in times else f"{peer}, carried"
        print(
            f"| {row.work.name} | {' | '.join(figures)} | {1e6 * best:.0f} ({source}) | {ratios[-1]:.2f} |", flush=True
        )
    summarize("best peer", ratios)


def compare_wide_heads(schedule: str) -> None:
    """Beside each of PyTorch's backends that takes them."""
    for causal in (False, True):
        work = Workload("d 512", 1, 4096, 4096, 8, 8, 512, 512, causal)
        with torch.cuda.stream(capture_stream()):
            (q, k, v), d_out = trainable(work)
            ours: Run = partial(flasht.attention, q, k, v, causal, backward_schedule=schedule)
            runs = {"FlashT": both_passes(ours, [q, k, v], d_out)}
            for backend in (*PEERS.values(), SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH):
                run = both_passes(pytorch_attention(backend, [q, k, v], causal), [q, k, v], d_out)
                try:
                    run()
                    runs[backend.name] = run
                except RuntimeError:
                    print(f"{backend.name} does not take d 512")
            times = seconds(runs, 0.005)
        print(f"causal {causal}: " + ", ".join(f"{name} {1e3 * elapsed:.2f} ms" for name, elapsed in times.items()))


def peak_bytes(run: Run) -> int:
    """With the inputs, which exist already."""
    run()
    torch.cuda.reset_peak_memory_stats()
    run()
    return torch.cuda.max_memory_allocated()


def compare_memory(schedule: str) -> None:
    print("| Workload | FlashT, MiB | cuDNN | Ratio |\n" + "| --- " * 4 + "|")
    for work in (
        Workload("1 x 16k, 16 heads", 1, 16384, 16384, 16, 16, 128, 128, False),
        Workload("1 x 8k, 32 heads on 8", 1, 8192, 8192, 32, 8, 128, 128, True),
        Workload("1 x 4k, 16 heads on 2", 1, 4096, 4096, 16, 2, 128, 128, True),
        Workload("32,768 x 8, 8 heads", 32768, 8, 8, 8, 8, 64, 64, True),
    ):
        others = torch.cuda.memory_allocated()
        (q, k, v), d_out = trainable(work)
        forwards: list[Run] = [
            partial(flasht.attention, q, k, v, work.causal, backward_schedule=schedule),
            pytorch_attention(PEERS["cuDNN"], [q, k, v], work.causal),
        ]
        ours, theirs = [peak_bytes(both_passes(forward, [q, k, v], d_out)) - others for forward in forwards]
        print(f"| {work.name} | {ours / 2**20:.0f} | {theirs / 2**20:.0f} | {ours / theirs:.2f} |", flush=True)
        del q, k, v, d_out, forwards
