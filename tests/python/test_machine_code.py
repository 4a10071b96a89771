"""Every architecture's default kernels compile, and their main loops do not spill."""

import re

import pytest

from machine_code import NVDISASM, exponentials_are_hidden, main_loop, opcode

ARCHITECTURES = (75, 80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
SAMPLE = [
    (arch, family, head_dim, "fp16" if arch == 75 or (arch + index) % 2 else "bf16", (arch // 2 + index) % 2)
    for arch, family in [(arch, "ampere") for arch in ARCHITECTURES] + [(90, "hopper")]
    for index, head_dim in enumerate((64, 128, 256, (40, 80, 96, 160, 192)[arch % 5]))
]

pytestmark = pytest.mark.skipif(NVDISASM is None, reason="needs nvdisasm")


def compile_main_loop(program, *options):
    program("emit", *options, "--cubin", "-o", "kernel.cubin")
    return main_loop(program.directory / "kernel.cubin")


def spills(loop):
    return [instruction for instruction in loop if opcode(instruction) in ("LDL", "STL")]


@pytest.mark.parametrize(("arch", "family", "head_dim", "dtype", "causal"), SAMPLE)
def test_the_main_loop_does_not_spill(program, arch, family, head_dim, dtype, causal):
    options = f"--arch {arch} --head-dim {head_dim} --dtype {dtype} --set family={family}".split()
    assert not spills(compile_main_loop(program, *options, "--causal" if causal else "--no-causal"))


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize(
    "features",
    [
        "--ragged --window 1000 --sinks",
        "--page-size 16",
        "--mask-mod abs(q_idx//i0-kv_idx//i0)<i1",
        "--score-mod f0*tanh(score/f0)+f1*(kv_idx-q_idx)",
        "--page-size 16 --shape decode",
        "--page-size 16 --ragged --shape mixed",
        "--block-mask",
        "--bias",
    ],
)
def test_features_do_not_make_it_spill(program, arch, features):
    assert not spills(compile_main_loop(program, "--arch", arch, "--head-dim", "128", "--causal", *features.split()))


def test_a_spill_would_be_seen(program, templates):
    layout = templates / "forward/ampere/layout.lua"
    layout.write_text(layout.read_text().replace("budget:enforce(", "assert(", 1))
    tight = ("--set", "family=ampere,block_size=128x64,warp_rows=32,q_registers=128")
    assert spills(compile_main_loop(program.using(FLASHT_TEMPLATES=templates), *tight))


@pytest.mark.parametrize("head_dim", [96, 128, 256])
def test_hopper_runs_the_exponentials_under_the_second_product(program, head_dim):
    assert exponentials_are_hidden(compile_main_loop(program, "--head-dim", head_dim, "--set", "start=derived"))


@pytest.mark.parametrize(("head_dim", "mask"), [(64, "--no-causal"), (128, "--causal"), (256, "--causal")])
def test_hopper_s_backward_pass_does_not_serialize_and_hardly_spills(program, head_dim, mask):
    """ptxas starts dP under the exponentials at the price of a few words, which is faster than an order with none."""
    program("pack", "--pass", "backward", "--head-dim", head_dim, mask, "-o", "a.pack")
    spilled, serialized = re.search(r"spill_bytes=(\d+) serialized=(\d+)", program("inspect", "a.pack")).groups()
    assert int(spilled) <= 16
    assert serialized == "0"


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_e4m3_neither_spills_nor_serializes(program, head_dim):
    program("pack", "--e4m3", "--shape", "short,long", "--head-dim", head_dim, "--no-plain", "-o", "a.pack")
    assert re.findall(r"spill_bytes=(\d+) serialized=(\d+)", program("inspect", "a.pack")) == [("0", "0")] * 4


@pytest.mark.parametrize("cache", [(), ("--e4m3=kv",)])
def test_the_latent_family_neither_spills_nor_serializes(program, cache):
    latent = "--head-dim 576 --value-dim 512 --qv --page-size 64 --ragged --causal --shape decode --set family=latent"
    program("pack", *latent.split(), *cache, "--no-plain", "-o", "a.pack")
    assert "spill_bytes=0 serialized=0" in program("inspect", "a.pack")


def test_quantizing_does_not_serialize(program):
    program("pack", "--quantize", "--shape", "long", "--causal", "--head-dim", "128", "--no-plain", "-o", "a.pack")
    assert "serialized=0" in program("inspect", "a.pack")


@pytest.mark.parametrize("arch", [75, 80, 90])
def test_the_other_kernels_compile(program, arch):
    every = "--causal --window 9 --softcap 9 --alibi --sinks --ragged --mask --block-mask --bias"
    rest = (
        ("--pass", "backward", "--dropout", "0.1", "--bias-gradient", "--deterministic")
        if arch % 20
        else ("--page-size", "16", "--shape", "decode", "--e4m3=kv")
    )
    program(
        "emit", "--arch", arch, "--dtype", "fp16", "--head-dim", "32", *every.split(), *rest, "--cubin", "-o", "a.cubin"
    )
    assert (program.directory / "a.cubin").read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(("arch", "start", "target"), [(122, b"\x7fELF", b"sm_120"), (190, b"//", b".target sm_1")])
def test_a_chip_that_nvrtc_does_not_know_gets_compatible_code(program, arch, start, target):
    program("emit", "--arch", arch, "--head-dim", "16", "--cubin", "-o", "code")
    code = (program.directory / "code").read_bytes()
    assert code.startswith(start)
    assert target in code
