"""The flasht program, as people use it."""

import re

import pytest

from support import SMALL_RUN


def test_emit_is_self_contained_and_repeats(program):
    source = program("emit", "--arch", "sm_90", "--head-dim", "128", "--dtype", "bf16", "--causal")
    assert "flasht_forward_bf16_d128_causal" in source
    assert "#include" not in source
    assert program("emit", "--arch=9.0", "--head_dim=128", "--DTYPE", "BFloat16", "--causal=bottom-right") == source


def test_a_feature_that_is_off_emits_nothing(program):
    source = program("emit", "--set", "max=running,row_sum=vector,turns=off")
    assert "MAY_FAIL = false" in source
    choices = ("polynomial_exp2", "ones_block", "barrier_sync", "flasht_prepare", "is_left", "mma_tf32")
    features = ("sequence.lower_diagonal", "chunk_start", "fast_tanh", "params.sinks", "params.alibi_slopes", "philox")
    for name in (*choices, *features, "span_of", "Mask{", "cache_place", "merge_columns"):
        assert name not in source


def test_plan_shows_overrides_and_budgets(program):
    plan = program("emit", "--plan", "--block-size", "128X64", "--set", "max=lazy", "--set", "Stages=3")
    for part in ("block_m=128", "block_n=64", "max=lazy", "stages=3", "of 240 registers", "of 232448 bytes"):
        assert part in plan
    assert "shape=decode" in program("run", "--plan", "--seqlen", "1")
    assert program("pack", "--plan", "--head-dim", "64,128", "--causal").count("launch record") == 6


@pytest.mark.parametrize(
    ("options", "family"),
    [("--latent", "latent"), ("--qv", "latent"), ("--qv --invariant", "hopper"), ("--qv --set stages=1", "hopper")],
)
def test_a_wide_latent_cache_gets_its_own_family(program, options, family):
    wide = "emit --plan --arch sm_90 --head-dim 576 --value-dim 512 --page-size 64 --shape decode"
    assert f"family={family}" in program(*wide.split(), *options.split())


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("emit --head-dim 256 --block-size 256x128", 1, "registers per consumer thread"),
        ("emit --head-dim 100", 1, "multiple of 8"),
        ("emit --arch sm_70", 1, "no kernels for sm_70"),
        ("emit --value-dim 520", 1, "value_dim is 520"),
        ("emit --head-dim 72 --e4m3", 1, "multiples of 16"),
        ("emit --arch 75 --dtype fp16 --head-dim 512 --pass backward", 1, "bytes of shared memory"),
        ("emit --arch sm_75", 1, "sm_75 has no bf16"),
        ("emit --arch sm_80 --set family=hopper", 1, "sm_80 runs ampere"),
        ("emit --window 5,", 2, "LEFT,RIGHT"),
        ("emit --window 1,2,3", 2, "LEFT,RIGHT"),
        ("emit --softcap -1", 2, "0 or more"),
        ("emit --cubin", 1, "-o FILE"),
        ("emit --set colour=red", 1, "not a schedule field"),
        ("emit --set lazy", 2, "name=value"),
        ("emit --dtype fp32", 2, "fp16, bf16 or e4m3"),
        ("emit --head-dim 64,128", 2, "only `flasht pack`"),
        ("emit --head-dim", 2, "needs a value"),
        ("emit --causal=no", 2, "--no-causal"),
        ("emit --batch 2", 2, "no option --batch"),
        ("pack --head-dim 64 128 -o x", 2, "lists take commas"),
        ("pack", 1, "-o FILE"),
        ("pack -o missing/x.pack", 1, "No such file"),
        ("run --seqlen -5", 2, "not a whole number"),
        ("run --heads 6 --kv-heads 4", 1, "multiple of kv_heads"),
        ("inspect", 1, "needs a pack"),
        ("inspect missing.pack", 1, "No such file"),
        ("frobnicate", 2, "no command"),
    ],
)
def test_bad_input_names_the_cause(program, arguments, status, message):
    assert message in program(*arguments.split(), status=status)


def test_pack_builds_every_combination_and_repeats(program):
    small = ("--block-size", "64x16", "--no-plain")
    progress = program("pack", "--head-dim", "16", *small, "--dtype", "fp16,bf16", "-o", "a.pack")
    assert "[8/8]" in progress
    program("pack", "-j1", "--head-dim=16", "--dtype", "bf16, half", *small, "-o", "b.pack")
    assert (program.directory / "a.pack").read_bytes() == (program.directory / "b.pack").read_bytes()
    listing = program("inspect", "a.pack")
    assert "12 kernels (8 distinct)" in listing
    assert "arch=sm_90 dtype=fp16 head_dim=16 causal=1 shape=short" in listing


def test_a_failed_pack_keeps_the_old_file(program):
    (program.directory / "a.pack").write_text("old")
    assert "NVRTC" in program.using(FLASHT_NVRTC="/missing.so")("pack", "-o", "a.pack", status=1)
    assert (program.directory / "a.pack").read_text() == "old"


def test_profile_reports_cycles_and_the_interval(emulated):
    problem = ("profile", "--head-dim", "16", "--batch", "1", "--heads", "1", "--seqlen", "200")
    for schedule in ("family=hopper,deal=dynamic", "family=ampere,softmax=paper"):
        report = emulated(*problem, "--set", schedule)
        whole, bare = map(int, re.search(r"(\d+) per iteration; (\d+) without", report).groups())
        assert float(re.search(r"interval +(\S+)%", report)[1]) == pytest.approx(100 * (1 - bare / whole), abs=2)
    assert "several key tiles" in emulated(*problem, "--kv-seqlen", "16", status=1)


def test_run_checks_and_times(emulated):
    sizes = ("--batch", 1, "--seqlen", 70, "--kv-seqlen", "1k", "--heads", 4, "--kv-heads", 2)
    output = emulated("run", "--head-dim", 16, *sizes, "--causal=top-left")
    assert "TFLOP/s" in output
    assert "correct, against float64 on 280 of 280 rows" in output


@pytest.mark.parametrize(
    "options",
    [
        "--batch 2 --ragged --page-size 3 --rotary --causal --splits 2",
        "--batch 1 --cache --mask --block-mask --bias=fp32 --kv-seqlen 300",
        "--batch 1 --pass backward --dropout 0.1 --bias-gradient --deterministic --sinks",
    ],
)
def test_run_takes_every_feature(emulated, options):
    assert "correct" in emulated(*f"run --head-dim 16 --heads 1 --seqlen 70 {options}".split())


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--dropout 2", 2, "not from 0 to 1"),
        ("--page-size 0", 2, "at least one key"),
        ("--bias=int8", 2, "not fp32"),
        ("--pass sideways", 2, "forward, backward or merge"),
        ("--pass merge", 1, "is for `flasht emit`"),
        ("--pass backward --cache", 1, "no backward pass"),
        ("--splits 999", 1, "splits is 999"),
    ],
)
def test_bad_features_name_the_cause(emulated, options, status, message):
    assert message in emulated(*SMALL_RUN, *options.split(), status=status)


def test_run_fails_on_a_wrong_result(emulated, templates):
    mask = templates / "features/causal.lua"
    mask.write_text(mask.read_text().replace("row + 1 + sequence.diagonal", "row + 2 + sequence.diagonal"))
    assert "WRONG RESULT" in emulated.using(FLASHT_TEMPLATES=templates)(*SMALL_RUN, "--causal", status=1)


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("work/mask.cu", "${nothing}", "work/mask.cu:1: 'nothing' is not declared"),
        ("work/mask.cu", "@os.exit()", "'os' is not declared"),
        ("work/mask.cu", "not CUDA", "kernel.cu("),
        ("plan/chips.lua", "io.open('x')", "chips.lua:1: 'io' is not declared"),
        ("plan/chips.lua", "leak = 1", "'leak' is not declared"),
    ],
)
def test_faults_in_edited_templates_are_cited(program, templates, file, line, message):
    (templates / file).write_text(line + "\n" + (templates / file).read_text())
    edited = program.using(FLASHT_TEMPLATES=templates)
    assert message in edited("pack", "--causal", "--shape", "long", "-o", "x", status=1)


def test_templates_saved_on_windows_give_the_same_source(program, templates):
    for file in filter(lambda path: path.is_file(), templates.rglob("*")):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert program.using(FLASHT_TEMPLATES=f"{templates}/")("emit") == program("emit")
    assert "no init.lua" in program.using(FLASHT_TEMPLATES=templates / "ptx")("emit", status=1)


def test_doctor_says_what_to_do(emulated):
    assert "Ready." in emulated("doctor")
    assert "unset FLASHT_DRIVER" in emulated.using(FLASHT_DRIVER="/missing.so")("doctor", status=1)
    assert "upgrade it" in emulated.using(FLASHT_DRIVER="libm.so.6")("doctor", status=1)
    assert "nvidia-cuda-nvrtc" in emulated.using(FLASHT_NVRTC="/missing.so")("doctor", status=1)
    assert "no kernels for sm_70" in emulated.using(FLASHT_EMULATOR_ARCH=70)("doctor", status=1)
    assert "runs the ampere family" in emulated.using(FLASHT_EMULATOR_ARCH=100)("doctor")
    assert "writable directory" in emulated.using(FLASHT_CACHE_DIR="/dev/null/cache")("doctor")


def test_ctas_share_the_blocks_out_by_themselves_if_their_counter_is_spoiled(emulated, templates):
    counter = templates / "work/counter.cu"
    opening = "global_store_wide(address, params.call)"
    assert opening in counter.read_text()
    counter.write_text(counter.read_text().replace(opening, "global_store_wide(address, params.call + 1)"))
    many_blocks = ("--head-dim", "16", "--batch", "7", "--heads", "1", "--seqlen", "70", "--set", "deal=dynamic")
    assert "correct" in emulated.using(FLASHT_TEMPLATES=templates)("run", *many_blocks)
