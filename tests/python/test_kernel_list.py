"""From a recorded list of kernels to a pack."""

import pytest

from support import ROOT, SMALL_RUN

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


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_it_takes_what_editors_and_people_write(program, end):
    lines = [
        "\ufeff# kernels",
        "",
        f"  {LINE}  # why",
        "\t",
        "HEAD-DIM = 16, Arch=9.0 dtype=bfloat16 causal=no ;",
        f"\ufeff{LINE} paged=true",
    ]
    assert planned_keys(program, end.join(lines)) == [LINE, f"{LINE} cache=1 paged=1"]


def test_it_moves_to_other_architectures(program):
    assert planned_keys(program, LINE, "--arch", "80,89") == [LINE.replace("90", "80"), LINE.replace("90", "89")]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dtype=bf16 head_dim=16", "needs arch, dtype and head_dim"),
        (f"{LINE} max=lazy", "go after a ';'"),
        (f"{LINE} window=1024", "neither 0 nor 1"),
        (f"{LINE} causal", "name=value"),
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
