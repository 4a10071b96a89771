"""Runs a pretrained GPT-2 on real text: perplexity beside eager attention, and how often the frozen maximum fails.

Where the model cannot reach the GPU, `--save` records its q, k and v, and `--replay` checks attention on them there.
"""

import argparse
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import flasht
from flasht._transformers import attention_forward

# In log2 units, from templates/softmax/max_frozen.cu and max.cu.
LARGEST_SUM, LARGEST_SHIFT = 100, 4096
LEAST_TILE = 16


class Watcher:
    """Bounds what a frozen maximum meets at any tile size: it has always seen the 16 keys about a row's own."""

    def __init__(self) -> None:
        self.sums: list[Tensor] = []
        self.shifts: list[Tensor] = []
        self.inputs: list[Tensor] = []

    def __call__(self, module: torch.nn.Module, query: Tensor, key: Tensor, *others: Any, **options: Any) -> Any:
        self.inputs.append(torch.stack((query, key, others[0])))
        scores = query.float() @ key.float().mT * (options.get("scaling") or query.shape[-1] ** -0.5)
        keys = torch.arange(key.shape[2], device=key.device)
        scores = scores.masked_fill(keys > keys[:, None], -torch.inf)
        top = scores.masked_fill(keys < keys[:, None] // LEAST_TILE * LEAST_TILE, -torch.inf).amax(-1)
        self.sums.append((scores.logsumexp(-1) - top).flatten() / math.log(2))
        self.shifts.append(torch.maximum(top.abs(), scores.amax(-1).abs()).flatten() / math.log(2))
        return attention_forward(module, query, key, *others, **options)


def replay(path: Path, device: str) -> None:
    attend = partial(scaled_dot_product_attention, is_causal=True)
    for layer, inputs in enumerate(torch.load(path, device)):
        exact = attend(*inputs.double())
        q, k, v = inputs.transpose(2, 3)
        ours, theirs = flasht.attention(q, k, v, True).transpose(1, 2), attend(*inputs)
        errors = [float((out - exact).norm() / exact.norm()) for out in (ours, theirs)]
        print(f"layer {layer}: relative RMS error {errors[0]:.5f}, and PyTorch's {errors[1]:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__).resolve().parents[1] / "LICENSE")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--save", type=Path, metavar="FILE")
    parser.add_argument("--replay", type=Path, metavar="FILE")
    options = parser.parse_args()
    if options.replay:
        replay(options.replay, options.device)
        return
    import transformers

    text = " ".join(options.text.read_text().split())
    tokens = transformers.AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt").input_ids
    tokens, name, watcher = tokens[:, :1024].to(options.device), flasht.register_with_transformers(), Watcher()
    transformers.AttentionInterface.register(name, watcher)
    for implementation, dtype in (("eager", torch.float32), ("eager", torch.bfloat16), (name, torch.bfloat16)):
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, attn_implementation=implementation, dtype=dtype
        )
        with torch.no_grad():
            loss = model.to(options.device)(tokens, labels=tokens).loss
        print(f"{'FlashT' if implementation == name else implementation}, {dtype}: perplexity {loss.exp():.3f}")
    if options.save:
        torch.save(watcher.inputs, options.save)
    sums, shifts = torch.cat(watcher.sums), torch.cat(watcher.shifts)
    failing = int(((sums >= LARGEST_SUM) | (shifts > LARGEST_SHIFT)).sum())
    print(f"at most {failing} of {len(sums)} rows fall back")
    print(f"in log2 units, sums reach {sums.max():.1f} and shifts {shifts.max():.1f}")


if __name__ == "__main__":
    main()
