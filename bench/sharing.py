"""Times both passes while another kernel holds some SMs, as one of NCCL's does."""

import itertools
import time
from functools import partial

import torch

import flasht
from timing import Cell, Run, capture_stream, seconds

HELD_SMS = 8


def compare_sharing(_: str) -> None:
    """The other kernel is attention too, confined to those SMs by its margin. It lasts longer than a replay."""
    side, long_inputs = torch.cuda.Stream(), Cell("bf16", 128, False, 16384).inputs()
    margin = torch.cuda.get_device_properties().multi_processor_count - HELD_SMS

    def hold(name: str) -> None:
        if name != "alone":
            with torch.cuda.stream(side):
                flasht.attention(long_inputs[0], long_inputs[1], long_inputs[2], sm_margin=margin)
            time.sleep(0.001)

    def backward(out: torch.Tensor, inputs: list[torch.Tensor]) -> torch.Tensor:
        return torch.autograd.grad(out, inputs, inputs[0].detach(), retain_graph=True)[0]

    print(f"| d | Mask | Length | Pass | Time with {HELD_SMS} SMs held | And with sm_margin |\n" + "| --- " * 6 + "|")
    for head_dim, causal, length in itertools.product((64, 128), (False, True), (1024, 8192)):
        cell = Cell("bf16", head_dim, causal, length)
        with torch.cuda.stream(capture_stream()):
            q, k, v = inputs = [x.requires_grad_() for x in cell.inputs()]
            forwards: dict[str, Run] = {
                name: partial(flasht.attention, q, k, v, causal, sm_margin=sms)
                for name, sms in {"alone": 0, "held": 0, "with a margin": HELD_SMS}.items()
            }
            backwards: dict[str, Run] = {name: partial(backward, run(), inputs) for name, run in forwards.items()}
            for label, runs, work in ("forward", forwards, 1), ("backward", backwards, 2.5):
                alone, held, with_margin = seconds(runs, work * cell.flops / 6e14, before=hold).values()
                figures = f"{held / alone:.2f} | {with_margin / alone:.2f}"
                print(f"| {head_dim} | {'causal' if causal else 'none'} | {length // 1024}k | {label} | {figures} |")
