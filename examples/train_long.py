"""Trains a small Llama on one long sequence that the ranks share, and prints the losses.

torchrun --nproc-per-node 2 examples/train_long.py [--steps 20] [--length 8192]
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import flasht.distributed


def shared_attention(
    _: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **__: Any
) -> tuple[Any, None]:
    """transformers builds no mask for a function that it does not know, so this one says that it is causal."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return flasht.distributed.attention(q, k, v, causal=True, scale=scaling), None


def train(steps: int, length: int, device: torch.device) -> list[float]:
    torch.manual_seed(0)  # so that every rank starts with the same weights
    transformers.AttentionInterface.register("shared", shared_attention)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 256}
    config = transformers.AutoConfig.for_model("llama", **sizes, num_attention_heads=2, num_key_value_heads=1)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="shared").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

    text = torch.tensor(list((Path(__file__).resolve().parents[1] / "LICENSE").read_bytes()), device=device)
    whole = text[torch.arange(length + 1, device=device) % len(text)][None]
    # Shift the targets before cutting, since a share's last token does not come before its next one.
    tokens, targets = flasht.distributed.shard(whole[:, :-1]), flasht.distributed.shard(whole[:, 1:])
    positions = flasht.distributed.positions(length, device=device)[None]

    losses = []
    for _ in range(steps):
        with torch.autocast(device.type, torch.bfloat16):
            logits = model(tokens, position_ids=positions, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0].float(), targets[0], reduction="sum") / length
        loss.backward()
        for part in loss.detach(), *(weight.grad for weight in model.parameters()):
            dist.all_reduce(part)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--length", type=int, default=8192)
    options = parser.parse_args()
    device = torch.device("cpu" if os.environ.get("FLASHT_HOST_TENSORS") else f"cuda:{os.environ['LOCAL_RANK']}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    losses = train(options.steps, options.length, device)
    if dist.get_rank() == 0:
        print(losses)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
