"""Real NVRTC compiles the Blackwell family's variants with no spill, and its softmax loop is short."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from machine_code import NVDISASM, read_kernels, softmax_loop

FLASH_ATTENTION_4 = 515  # instructions in its steady loop: bench/softmax_loop.py
FEATURES = (
    *(
        "--window 9 --chunk 99",
        "--softcap 9",
        "--alibi",
        "--bias",
        "--mask",
        "--block-mask",
        "--dropout 0.1",
        "--ragged",
    ),
    *("--mask-mod abs(q_idx//i0-kv_idx//i0)<i1", "--score-mod f0*tanh(score/f0)+f1*(kv_idx-q_idx)"),
)
OF_BOTH = (
    *(
        f"--head-dim {dim} --dtype {('bf16', 'fp16')[i % 2]}"
        for i, dim in enumerate((8, 40, 64, 64, 96, 120, 128, 128))
    ),
    *("--head-dim 192 --value-dim 128 --causal", "--head-dim 72 --causal --arch 103"),
    *(f"--causal {feature}" for feature in FEATURES),
)
FORWARD = (
    *(
        "--head-dim 256",
        "--head-dim 160 --dtype fp16 --causal",
        "--e4m3",
        "--e4m3 --head-dim 64 --causal --block-descales",
    ),
    *("--e4m3 --head-dim 256", "--quantize --causal", "--causal --sinks --cache", "--causal --page-size 16"),
    *(f"--causal --page-size 16 --ragged --shape {shape}" for shape in ("decode", "mixed")),
    *(f"--set {fields}" for fields in ("max=lazy", "softmax=vector", "softmax=paper", "row_sum=vector", "exp2_poly=3")),
    "--dtype fp16 --set max=frozen",
)
BACKWARD = ("--causal --deterministic", "--softcap 9 --bias-gradient", "--dtype fp16 --causal --ragged")
VARIANTS = (*OF_BOTH, *FORWARD, *(f"--pass backward {options}" for options in OF_BOTH + BACKWARD))

pytestmark = pytest.mark.skipif(NVDISASM is None, reason="needs nvdisasm")


def compiled(program, options, name="kernel"):
    arch = () if "--arch" in options else ("--arch", 100)
    program("emit", *arch, *options.split(), "--set", "family=blackwell", "--cubin", "-o", f"{name}.cubin")
    return program.directory / f"{name}.cubin"


def test_no_variant_spills(program):
    def spilled_bytes(number):
        kernels = read_kernels(compiled(program, VARIANTS[number], number))
        return next(kernel.stack_bytes for name, kernel in kernels.items() if "ward_" in name)

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        spills = dict(zip(VARIANTS, pool.map(spilled_bytes, range(len(VARIANTS))), strict=True))
    assert {options: count for options, count in spills.items() if count} == {}


def test_the_softmax_loop_is_shorter_than_flash_attention_4_s(program):
    options = "--head-dim 128 --dtype bf16 --causal"
    plan = program("emit", "--plan", "--arch", 100, *options.split(), "--set", "family=blackwell")
    assert all(field in plan for field in ("block_m=256", "block_n=128", "exp2_poly=1"))  # as in its kernel
    assert 128 < len(softmax_loop(compiled(program, options))) <= 0.85 * FLASH_ATTENTION_4
