"""Every option has its effect or is refused, and values may be typed as people type them."""

import re

import pytest

from support import SMALL_RUN

PLAN = ("pack", "--plan", "--head-dim", "16", "--no-causal", "--shape", "long")


def planned(output):
    return re.findall(r"^key +(.*)", output, re.MULTILINE)


@pytest.mark.parametrize(
    "arguments",
    [
        "emit -o a --output b",
        "emit --tuning a --tuning b",
        "emit --causal --causal=top-left",
        "emit --bias=fp32 --bias",
        "emit --e4m3 --e4m3=kv",
        "emit --window 5,0 --window 5",
        "pack -j1 -j2",
        "tune --work a --work b",
        *(f"tune --{name} 4 --{name} 5" for name in ("budget", "timeout", "candidates")),
        *(f"run --{name} 1 --{name} 2" for name in ("batch", "heads", "kv-heads", "seqlen", "kv-seqlen", "seed")),
        *(f"run --{name} 1 --{name} 2" for name in ("scale", "chunk", "softcap", "page-size", "splits")),
        "run --dropout 0.1 --dropout 0",
    ],
)
def test_two_values_for_one_option_are_refused(program, arguments):
    assert "given twice" in program(*arguments.split(), status=2)
    assert not list(program.directory.iterdir())


def test_repeats_that_agree_or_add_up_are_taken(program):
    repeats = "--causal --causal=bottom-right --chunk 4k --chunk 4096 --set max=lazy --set MAX=lazy -o a -o a"
    program("emit", *repeats.split())
    assert (program.directory / "a").read_text() == program("emit", "--causal", "--chunk", "1", "--set", "max=lazy")
    assert len(planned(program(*PLAN, "--head-dim", "32", "--arch", "80", "--arch", "90", "--causal"))) == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("emit --set max=lazy --set max=running", "max is given as both lazy and running"),
        ("emit --block-size 64x64 --block-size 128x64", "both 64x64 and 128x64"),
        ("emit --causal --no-causal", "both --causal and --no-causal"),
        ("emit --params-header --head-dim 64", "--head-dim would have no effect"),
        ("emit --params-header --cubin -o a", "--cubin would have no effect"),
        ("emit --cubin --plan -o a", "--cubin would have no effect"),
        ("emit --pass merge --set max=lazy", "--set would have no effect"),
        ("emit --pass backward --shape decode", "--shape would have no effect"),
        ("emit --block-descales", "--block-descales would have no effect"),
        ("emit --dtype e4m3 --e4m3=kv", "--e4m3 would have no effect"),
        ("emit --quantize --e4m3=kv", "--e4m3 would have no effect"),
        ("pack --deterministic -o a", "--pass backward"),
        ("run --bias-gradient", "--pass backward"),
        ("run --pass backward --splits 2", "--splits would have no effect"),
        ("run --dropout 0.1 --splits 2", "--splits would have no effect"),
        ("run --causal --window 9,3", "--window would have no effect"),
        ("pack -o --plan", "-o needs a value"),
        ("pack --list - --tuning - -o a", "only once"),
        ("pack --list a b -o c", "--list before each file"),
        ("emit --tuning=", "the name is empty"),
        ("inspect a b", "one pack"),
        ("--version pack", "too many"),
    ],
)
def test_an_option_that_would_be_dropped_is_refused(program, arguments, message):
    assert message in program(*arguments.split(), status=2)
    assert not list(program.directory.iterdir())


def test_a_plan_names_the_options_that_it_puts_off(program):
    output = program(*PLAN, "-o", "a.pack", "-j2")
    assert re.findall(r"--(\w+) is not used under --plan", output) == ["output", "jobs"]
    assert not list(program.directory.iterdir())
    assert program("tune", *PLAN[1:], "--candidates", "4").count("family=") == 4
    assert program("help", "pack") == program("pack", "--help")


def test_a_bad_table_is_refused_though_a_pack_has_the_kernel(emulated):
    emulated("pack", *PLAN[2:-1], "short", "--no-plain", "-o", "a.pack")
    assert "cannot read gone" in emulated.using(FLASHT_PACKS="a.pack")(*SMALL_RUN, "--tuning", "gone", status=1)


@pytest.mark.parametrize("length", ["1536", "1.5k", "1.5 K", "1_536", "+1536", " 1536 ", "1536.0", "1.536e3"])
def test_spellings_of_a_count(emulated, length):
    assert "length 70 x 1536" in emulated(*SMALL_RUN, "--kv-seqlen", length)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        *(("--window", text, "thousands separator") for text in ("4,096", "8,191", "32,768", "262,144", "4.096")),
        *(("--seqlen", text, "thousands separator") for text in ("4,096", "4.000", "128,256")),
        ("--seqlen", "1.5", "not a whole number"),
        ("--seqlen", "4096M", "too large"),
        ("--dropout", "0,1", "decimal point"),
        ("--softcap", "inf", "not a number"),
        ("--scale", "nan", "not a number"),
        ("--block-size", "64,128", "ROWSxKEYS"),
        ("--set", "bank_keys=1,024", "no comma"),
    ],
)
def test_a_doubtful_number_is_refused(program, option, value, message):
    assert message in program("run", "--plan", option, value, status=2)


@pytest.mark.parametrize("window", ["128,128", "256,128", "4095,0", "4:96", "4, 096", "0,128"])
def test_a_window_with_two_sides(program, window):
    assert "causal=1 window=1" in program("emit", "--plan", "--window", window)


def test_other_tools_words(emulated):
    assert planned(emulated(*PLAN, "--arch", "8.0;9.0+PTX", "--pass", "fwd,BWD", "--block-size", "64 x 128")) == [
        f"arch=sm_{arch} dtype=bf16 head_dim=16{rest}" for arch in (80, 90) for rest in ("", " pass=backward")
    ]
    assert planned(emulated.using(FLASHT_EMULATOR_ARCH=86)(*PLAN, "--arch", "native,80")) == [
        f"arch=sm_{arch} dtype=bf16 head_dim=16" for arch in (80, 86)
    ]
    assert "correct" in emulated(*SMALL_RUN, "--arch", "native")
    assert "native needs a GPU" in emulated.using(FLASHT_DRIVER="/missing.so")(*PLAN, "--arch", "native", status=1)


def test_an_impossible_combination_is_left_out_and_named(emulated):
    output = emulated("pack", *PLAN[2:], "--arch", "75,80", "--dtype", "fp16,bf16", "--no-plain", "-o", "a.pack")
    assert "left out 'arch=sm_75 dtype=bf16 head_dim=16': sm_75 has no bf16" in output
    assert re.findall(r"arch=sm_(\d+) dtype=(\w+)", emulated("inspect", "a.pack")) == [
        ("75", "fp16"),
        ("80", "bf16"),
        ("80", "fp16"),
    ]
    output = emulated(*PLAN, "--causal", "--dtype", "bf16,e4m3", "--pass", "forward,backward")
    assert len(planned(output)) == 6
    assert "e4m3 has no backward pass" in output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--arch 75,80", "sm_75 has no bf16"),
        ("--arch 70,80 --dtype fp16,bf16", "no kernels for sm_70"),
        ("--head-dim 100 --dtype fp16,bf16", "multiple of 8"),
        ("--arch 80,90 --set family=hopper", "sm_80 runs ampere"),
    ],
)
def test_a_value_that_makes_no_kernel_is_an_error(program, options, message):
    assert message in program(*PLAN, *options.split(), status=1)
