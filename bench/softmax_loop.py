"""Counts the instructions in the steady softmax loop of FlashAttention-4 and of the Blackwell family. It needs no GPU.

Install flash-attn-4==4.0.0b43 and nvidia-cutlass-dsl[cu13]==4.9.1 first.
"""

import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

ROOT = Path(__file__).resolve().parents[1]


def compile_theirs(folder: str) -> Path:
    os.environ |= {"FLASH_ATTENTION_ARCH": "sm_100a", "CUTE_DSL_ARCH": "sm_100a", "FLASH_ATTENTION_NUM_SMS": "148"}
    os.environ |= {"CUTE_DSL_KEEP": "cubin", "CUTE_DSL_DUMP_DIR": folder}
    forward = importlib.import_module("flash_attn.cute.interface")._flash_attn_fwd
    with FakeTensorMode(), contextlib.suppress(RuntimeError):  # it looks for a driver once it has compiled
        q = torch.empty(2, 8192, 16, 128, device="cuda", dtype=torch.bfloat16)
        forward(q, q, q, causal=True)
    return next(Path(folder).glob("*.cubin"))


def main() -> None:
    sys.path.append(str(ROOT / "tests/python"))
    softmax_loop = importlib.import_module("machine_code").softmax_loop
    with tempfile.TemporaryDirectory() as folder:
        theirs = len(softmax_loop(compile_theirs(folder), "kernel"))
        options = "--arch 100 --head-dim 128 --dtype bf16 --causal --set family=blackwell --cubin -o ours"
        subprocess.run([ROOT / "build/flasht", "emit", *options.split()], cwd=folder, check=True)
        ours = len(softmax_loop(Path(folder, "ours")))
    print(f"FlashT {ours}, FlashAttention-4 {theirs}, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
