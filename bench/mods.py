"""Times both passes under mods: the gallery beside compiled FlexAttention, and built-in options beside their mods."""

import importlib
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import flasht
from timing import Cell, Run, both_passes, capture_stream, seconds, summarize

LENGTH = 16384
Keywords = dict[str, Any]


def gallery(heads: int, length: int = LENGTH, device: str = "cuda", learns: bool = False) -> dict[str, Keywords]:
    sys.path.append(str(Path(__file__).parents[1] / "examples"))  # torch.compile imports a mod's module
    make = vars(importlib.import_module("gallery"))
    places = torch.arange(length, device=device)
    table = torch.linspace(-1, 1, 257, device=device).repeat(heads, 1).requires_grad_(learns)
    return {
        "prefix-LM": make["prefix_lm"](places[length // 4, None]),
        "documents with a window": make["documents_with_window"](places // 3000, 1024),
        "2D neighbourhood": make["neighbourhood"]((128, length // 128), (6, 6)),
        "3D neighbourhood": make["neighbourhood"]((32, 32, length // 1024), (3, 3, 2)),
        "relative positions": make["relative_positions"](table),
        "block diffusion": make["block_diffusion"](length // 2, 32),
        "image tokens": make["image_tokens"](torch.where(places % 2048 < 576, places // 2048, -1)[None]),
    }


def twins(heads: int) -> dict[str, tuple[Keywords, Keywords]]:
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    causal, window = {"causal": True}, {"window": (1023, 0)}
    return {
        "causal": (causal, {"mask_mod": lambda b, h, i, j: j <= i}),
        "window": (window, {"mask_mod": lambda b, h, i, j: (j <= i) & (i - j < 1024)}),
        # With one more condition these are no longer bands, and show what a list of tiles costs.
        "causal, listed": (causal, {"mask_mod": lambda b, h, i, j: (j <= i) & (j >= 0)}),
        "window, listed": (window, {"mask_mod": lambda b, h, i, j: (j <= i) & (i - j < 1024) & (j >= 0)}),
        "ALiBi": (
            causal | {"alibi_slopes": slopes},
            causal | {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i)},
        ),
        "softcap": (causal | {"softcap": 50.0}, causal | {"score_mod": lambda s, *_: 50 * torch.tanh(s / 50)}),
    }


def flex(inputs: list[Tensor], mods: Keywords) -> Run:
    mask = create_block_mask(mods["mask_mod"], None, None, LENGTH, LENGTH, "cuda") if "mask_mod" in mods else None
    torch.compiler.reset()
    compiled: Any = torch.compile(flex_attention, dynamic=False)
    options = {"fwd_num_stages": 2, "bwd_num_stages": 2} if "score_mod" in mods else None  # with more it does not fit
    attend = partial(compiled, score_mod=mods.get("score_mod"), block_mask=mask, kernel_options=options)
    return lambda: attend(*(x.transpose(1, 2) for x in inputs)).transpose(1, 2)


def time_ratio(runs: dict[str, Run], inputs: list[Tensor]) -> float:
    """Of the first to the second."""
    d_out = torch.randn_like(inputs[0])
    first, second = seconds(
        {name: both_passes(run, inputs, d_out) for name, run in runs.items()}, 5e-3, tolerance=0.02
    ).values()
    return first / second


def report_first_calls(_: str) -> None:
    """Run it with an empty FLASHT_CACHE_DIR."""
    q = torch.randn(1, 8 * LENGTH, 8, 128, device="cuda", dtype=torch.bfloat16)
    for name, mods in gallery(8, 8 * LENGTH).items():
        with torch.no_grad():
            start = time.perf_counter()
            flasht.attention(q[:, :8192], q[:, :8192], q[:, :8192], **mods)
            elapsed = time.perf_counter() - start
            torch.cuda.reset_peak_memory_stats()
            flasht.attention(q, q, q, **mods)
            extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() - q.nbytes
        print(f"{name}: a first kernel in {elapsed:.1f} s, and {extra / 2**20:.1f} MiB beyond the tensors at 128k")


def compare_mods(_: str) -> None:
    """The table has no gradient here, since FlexAttention would add to it once for every score."""
    leads = []
    for cell in (Cell("bf16", head_dim, False, LENGTH) for head_dim in (64, 128)):
        with torch.cuda.stream(capture_stream()):
            inputs = [x.requires_grad_() for x in cell.inputs()]
            ours = partial(flasht.attention, inputs[0], inputs[1], inputs[2])
            for name, mods in gallery(cell.heads).items():
                leads.append(time_ratio({"flex": flex(inputs, mods), "ours": partial(ours, **mods)}, inputs))
                print(f"d {cell.head_dim}, {name}: {leads[-1]:.2f} times FlexAttention's speed", flush=True)
            learned, fixed = (gallery(cell.heads, learns=learns)["relative positions"] for learns in (True, False))
            cost = time_ratio({"learned": partial(ours, **learned), "fixed": partial(ours, **fixed)}, inputs)
            print(f"d {cell.head_dim}, a table's gradient: {cost:.2f} times the time", flush=True)
            for name, (built_in, mods) in twins(cell.heads).items():
                cost = time_ratio({"mod": partial(ours, **mods), "built in": partial(ours, **built_in)}, inputs)
                print(f"d {cell.head_dim}, {name} as a mod: {cost:.3f} times the built-in option's time", flush=True)
    summarize("FlexAttention", leads)
