"""From a recorded list of kernels to a pack."""

import sys
from dataclasses import replace

import pytest

from support import BUILD, ROOT, SMALL_RUN

LINE = "arch=sm_90 dtype=bf16 head_dim=16"


def planned_keys(program, text, *options):
    (program.directory / "list.txt").write_bytes(text.encode())
    lines = program("pack", "--list", "list.txt", "--plan", *options).splitlines()
    return [line.removeprefix("key").strip() for line in lines if line.startswith("key ")]


def test_a_recorded_workload_runs_with_no_compiler(emulated):
    path, runs = (
        emulated.directory / "list.txt",
        [("--pass", "backward"), ("--set", "max=lazy"), ("--pass", "backward")],
    )
    path.write_text("# no line end")
    for options in runs:
        emulated.using(FLASHT_RECORD=path)(*SMALL_RUN, *options)
    assert (
        path.read_text() == f"# no line end\n{LINE} pass=backward\n{LINE} shape=short\n{LINE} shape=short ; max=lazy\n"
    )
    emulated("pack", "--list", path, "-o", "a.pack")
    deployed = emulated.using(FLASHT_PACKS="a.pack", FLASHT_JIT=0, FLASHT_CACHE_DIR="nowhere")
    for options in runs:
        assert "from      pack" in deployed(*SMALL_RUN, *options)
    assert "FLASHT_RECORD: cannot write" in emulated.using(FLASHT_RECORD="no/such/list")(*SMALL_RUN, status=1)


CALLS_BEFORE_AND_AFTER_MKDIR = """
import os, flasht, torch
x = torch.ones(1, 70, 1, 16).bfloat16()
for call in range(4):
    if call == 3:
        os.mkdir("later")
        os.chdir("/")
    try:
        print(flasht.attention(x, x, x).max().item())
    except Exception as error:
        print(error)
"""


def test_every_call_fails_alike_until_it_is_recorded(emulated, tmp_path):
    recording = emulated.using(FLASHT_RECORD="later/list.txt")
    assert "PROBLEM: cannot write" in recording("doctor", status=1)
    python = replace(recording, path=sys.executable).using(
        FLASHT_HOST_TENSORS=1, FLASHT_LIBRARY=BUILD / "libflasht.so", PYTHONPATH=ROOT / "python"
    )
    refusal = f"FLASHT_RECORD: cannot write {tmp_path}/later/list.txt: No such file or directory"
    assert python("-c", CALLS_BEFORE_AND_AFTER_MKDIR).splitlines()[-4:] == [refusal] * 3 + ["1.0"]
    assert (tmp_path / "later/list.txt").read_text() == f"{LINE} shape=short\n"


def test_recording_spoils_no_pack_and_no_table(emulated, tmp_path):
    for name in ("version-1.pack", "version-1.tuning.txt"):
        whole = (ROOT / "tests/packs" / name).read_bytes()
        (tmp_path / name).write_bytes(whole)
        recording = emulated.using(FLASHT_RECORD=name, FLASHT_TUNING=name if "tuning" in name else "")
        assert "record into another file" in recording(*SMALL_RUN, status=1)
        assert (tmp_path / name).read_bytes() == whole


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_it_takes_what_editors_and_people_write(program, end):
    lines = [
        "\ufeff# kernels",
        "",
        f"  {LINE}  # why",
        "\t",
        ";",
        "HEAD-DIM = 16, Arch=9.0 dtype=bfloat16 causal=no ;",
        f"\ufeff{LINE} paged=true",
    ]
    assert planned_keys(program, end.join(lines)) == [LINE, f"{LINE} cache=1 paged=1"]


def test_several_lists_add_up(program):
    (program.directory / "other.txt").write_text(f"{LINE}\n{LINE} causal=1")
    assert planned_keys(program, f"{LINE} sinks=1\n{LINE}", "--list", "other.txt") == [
        LINE,
        f"{LINE} causal=1",
        f"{LINE} sinks=1",
    ]
    (program.directory / "other.txt").write_text(f"\n{LINE} ; max=fastest")
    assert "other.txt, line 2: " in program("pack", "--list", "other.txt", "--list", "list.txt", "--plan", status=1)


def test_a_line_is_left_out_only_where_another_architecture_takes_it(program):
    half = LINE.replace("bf16", "fp16")
    assert planned_keys(program, f"{LINE}\n{half}", "--arch", "75,90") == [half.replace("90", "75"), LINE, half]
    assert "line 1: sm_75 has no bf16" in program("pack", "--list", "list.txt", "--arch", "75", "--plan", status=1)


def test_it_moves_to_other_architectures(program):
    assert planned_keys(program, LINE, "--arch", "80,89") == [LINE.replace("90", "80"), LINE.replace("90", "89")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dtype=bf16 head_dim=16", "needs arch, dtype and head_dim"),
        (f"{LINE} max=lazy", "go after a ';'"),
        (f"{LINE} window=1024", "neither 0 nor 1"),
        (f"{LINE} causal", "name=value"),
        (f"{LINE} {LINE.replace('dim=16', 'dim=32')}", "head_dim is given as both 16 and 32"),
        (LINE.replace(" ", "\u00a0"), "no-break space"),
        (f"{LINE} ; max=fastest", "one of running"),
        (f"{LINE} value_dim=12", "multiple of 8"),
    ],
)
def test_an_error_names_its_line(program, line, message):
    (program.directory / "list.txt").write_bytes(f"{LINE}\r\n\r\n{line}\r\n".encode())
    output = program("pack", "--list", "list.txt", "-o", "a.pack", status=1)
    assert "list.txt, line 3: " in output
    assert message in output


@pytest.mark.parametrize(("contents", "message"), [(LINE.encode("utf-16"), "UTF-8"), (b"# nothing", "names no kernel")])
def test_unusable_files(program, contents, message):
    (program.directory / "list.txt").write_bytes(contents)
    assert message in program("pack", "--list", "list.txt", "-o", "a.pack", status=1)
    assert "only --arch" in program("pack", "--list", "list.txt", "--causal", status=2)


def test_a_stored_list_still_reads_whole(program):
    text = (ROOT / "tests/packs/version-1.txt").read_text()
    assert planned_keys(program, text) == sorted(line.partition(" ;")[0] for line in text.splitlines())
