"""Times an engine's steps on a paged cache, beside FlashAttention-3 and FlashMLA."""

import csv
import itertools
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import flasht
from timing import Run, seconds, summarize
from training import installed

CARRIED = {"FlashAttention-3": "fa3_us", "FlashMLA": "flashmla_us"}
VARIANTS = ("shared plan", "pages of 1", "invariant")


def read_lengths(text: str) -> list[int]:
    """31x512 stands for 31 requests of 512."""
    parts = [word.rpartition("x") for word in text.split()]
    return [int(length) for count, _, length in parts for _ in range(int(count or 1))]


def integers(values: list[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@dataclass(frozen=True)
class Step:
    """A line of serving.csv, with its pages in a random order."""

    q: Tensor
    k: Tensor
    v: Tensor
    table: Tensor
    tokens: list[int]
    lengths: Tensor
    offsets: Tensor

    @staticmethod
    def of(line: dict[str, str]) -> "Step":
        tokens, lengths = read_lengths(line["queries"]), read_lengths(line["keys"])
        heads, kv_heads, head_dim, value_dim, page = (
            int(line[name]) for name in ("heads", "kv_heads", "head_dim", "v_head_dim", "page")
        )
        counts = [-(-length // page) for length in lengths]
        pages = torch.randperm(sum(counts), device="cuda", dtype=torch.int32).split(counts)
        table = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
        q = torch.randn(sum(tokens), heads, head_dim, device="cuda", dtype=torch.bfloat16)
        k = q.new_empty(sum(counts), page, kv_heads, head_dim).normal_()
        v = k[..., :value_dim] if value_dim < head_dim else torch.randn_like(k)
        return Step(q, k, v, table, tokens, integers(lengths), integers([0, *itertools.accumulate(tokens)]))

    @property
    def is_latent(self) -> bool:
        return self.v.shape[-1] < self.k.shape[-1]

    def with_pages_of_one(self) -> "Step":
        page = self.k.shape[1]
        table = (self.table[..., None] * page + torch.arange(page, device="cuda", dtype=torch.int32)).flatten(1)
        k, v = (cache.flatten(0, 1)[:, None] for cache in (self.k, self.v))
        return Step(self.q, k, v, table, self.tokens, self.lengths, self.offsets)

    def ours(self, **options: Any) -> Run:
        options |= {"page_table": self.table, "cu_seqlens": self.offsets, "max_seqlen": max(self.tokens)}
        return partial(flasht.cached_attention, self.q, self.k, self.v, self.lengths, causal=True, **options)

    def flash_attention(self, module: ModuleType) -> Run:
        options = {"page_table": self.table, "cu_seqlens_q": self.offsets, "max_seqlen_q": max(self.tokens)}
        first = self.v.shape[-1] * self.is_latent
        options |= {"cache_seqlens": self.lengths, "qv": self.q[..., :first] if first else None}
        rows = self.q[..., first:], self.k[..., first:], self.v
        return partial(module.flash_attn_with_kvcache, *rows, causal=True, **options)


def contenders(step: Step, schedule: str) -> dict[str, Run]:
    """The shared plan is made in the call that checks agreement, so its time is that of a layer after the first."""
    runs = {
        "FlashT": step.ours(schedule=schedule),
        "shared plan": step.ours(schedule=schedule, plan=flasht.Plan()),
        "pages of 1": step.with_pages_of_one().ours(schedule=schedule),
        "invariant": step.ours(invariant=True),
    }
    if module := installed("flash_attn_interface"):
        runs["FlashAttention-3"] = step.flash_attention(module)
    return runs


def compare_serving(schedule: str) -> None:
    """A peer that is not installed keeps its time from another run on an H100."""
    with Path(__file__).with_name("serving.csv").open() as file:
        lines = list(csv.DictReader(file))
    print(f"| Step | FlashT, us | {' | '.join(VARIANTS)} | Best peer | Ratio |\n" + "| --- " * 7 + "|")
    ratios = []
    for line in lines:
        carried = {peer: float(line[column]) / 1e6 for peer, column in CARRIED.items() if line[column]}
        times = seconds(contenders(Step.of(line), schedule), min(carried.values()))
        best, peer = min((times.get(peer, elapsed), peer) for peer, elapsed in carried.items())
        ratios.append(best / times["FlashT"])
        figures = " | ".join(f"{1e6 * times[name]:.1f}" if name in times else "" for name in ("FlashT", *VARIANTS))
        source = peer if peer in times else f"{peer}, carried"
        print(f"| {line['name']} | {figures} | {1e6 * best:.1f} ({source}) | {ratios[-1]:.2f} |", flush=True)
    summarize("best peer", ratios)
