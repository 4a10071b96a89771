"""Trains a small GPT on the bytes of a text, with FlashT and with PyTorch's attention, and prints both losses.

python examples/train_gpt.py [--steps 300] [--text FILE]
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import flasht

HEAD_DIM = 64
USUAL_TEXT = Path(__file__).resolve().parents[1] / "LICENSE"


class Layer(nn.Module):
    def __init__(self, attention: str, width: int) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        if self.attention == "flasht":
            out = flasht.attention(q, k, v, causal=True)
        else:
            q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
            out = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)
        x = x + self.project(out.flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, attention: str, length: int, layers: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.positions = nn.Parameter(torch.randn(length, width) / 2)
        self.body = nn.Sequential(
            *(Layer(attention, width) for _ in range(layers)), nn.LayerNorm(width), nn.Linear(width, 256)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        return self.body(self.tokens(tokens) + self.positions)


def train(
    attention: str,
    device: str,
    steps: int,
    length: int = 256,
    batch: int = 16,
    layers: int = 4,
    width: int = 256,
    text: Path = USUAL_TEXT,
) -> list[float]:
    """Returns each step's loss. Every run starts from the same weights and sees the same batches."""
    torch.manual_seed(0)
    windows = torch.tensor(list(text.read_bytes())).unfold(0, length + 1, 1)
    model = GPT(attention, length, layers, width).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.25 / width)
    losses = []
    for _ in range(steps):
        tokens = windows[torch.randint(len(windows), (batch,))].to(device)
        with torch.autocast(device, torch.bfloat16):
            loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("steps", 300), ("length", 256), ("batch", 16), ("layers", 4), ("width", 256)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--text", type=Path, default=USUAL_TEXT)
    parser.add_argument("--device", default="cuda")
    options = vars(parser.parse_args())
    ours, theirs = (train(attention, **options) for attention in ("flasht", "pytorch"))
    print("step  FlashT  PyTorch")
    for step in (*range(0, len(ours) - 1, max(len(ours) // 10, 1)), len(ours) - 1):
        print(f"{step + 1:4}  {ours[step]:6.3f}  {theirs[step]:7.3f}")


if __name__ == "__main__":
    main()
