"""The program reads from pipes, writes where -o leads, and loses no file."""

import os
import re
import signal
import stat
import subprocess
import time
from dataclasses import replace

import pytest

from support import ROOT, SMALL_RUN

KEY = "arch=sm_90 dtype=bf16 head_dim=16 shape=short"
ROW = f"{KEY} ; family=hopper block_size=64x48\n"
ONE = "--head-dim 16 --no-causal --shape short"
WRITERS = [f"emit {ONE}", f"emit {ONE} --cubin", f"pack {ONE} --no-plain"]
TUNE = f"tune {' '.join(SMALL_RUN[1:])} --no-causal --candidates 3"
MANY = "pack --arch 80,86,89,90,120 --dtype fp16,bf16 --head-dim 32,64,80,96,128,160,192,256"


@pytest.fixture
def shell(emulated):
    """Runs a line of bash, with the program on its path."""
    bash = replace(emulated, path="bash").using(PATH=f"{emulated.path.parent}:{os.environ['PATH']}")
    return lambda line, status=0: bash("-o", "pipefail", "-ec", line, status=status)


@pytest.fixture
def unprivileged():
    """What to put before a command so that file permissions bind it."""
    prefix = "" if os.geteuid() else "setpriv --bounding-set -dac_override --inh-caps -dac_override"
    if subprocess.run(f"{prefix} true", shell=True).returncode:
        pytest.skip("root cannot give up its right to write everywhere")
    return prefix


@pytest.mark.parametrize("name", ["input", "./sub/../input", "soft", "hard", "- >>input"])
@pytest.mark.parametrize(
    "command",
    [
        "flasht pack --list input",
        "flasht pack --list /dev/null --list soft",
        "<input flasht pack --list -",
        "flasht tune --list input",
        "flasht pack --tuning input",
        "FLASHT_TUNING=input flasht emit",
    ],
)
def test_an_output_that_is_an_input_is_refused(shell, tmp_path, command, name):
    (tmp_path / "input").write_text("# nothing yet\n")
    assert "will not overwrite" in shell(f"mkdir sub; ln -s input soft; ln input hard; {command} -o {name}", status=1)
    assert (tmp_path / "input").read_text() == "# nothing yet\n"


def test_lists_and_templates_are_never_overwritten(shell, tmp_path, templates):
    (tmp_path / "list").write_text(KEY)
    assert "a list of kernels" in shell("flasht pack --list <(sort list) -o list", status=1)
    assert (tmp_path / "list").read_text() == KEY
    assert "FLASHT_TEMPLATES" in shell("FLASHT_TEMPLATES=templates flasht emit -o templates/kernel.cu", status=1)
    assert (templates / "kernel.cu").read_bytes() == (ROOT / "templates/kernel.cu").read_bytes()


@pytest.mark.parametrize("command", WRITERS)
def test_links_pipes_and_descriptors_get_the_same_bytes(shell, tmp_path, command):
    shell(
        f"""write() {{ flasht {command} "$@"; }}
        write -o plain
        mkdir sub; echo old >sub/real; chmod 640 sub/real; ln -s real sub/near; ln -s sub/near far; write -o far
        ln -s sub/new dangling; write -o=dangling
        mkfifo fifo; cat fifo >from_fifo & write -o fifo; wait $!
        write -o - | cat >from_dash
        write -o /dev/stdout >from_stdout
        echo kept >log; write -o /dev/fd/3 3>>log
        write -o /dev/null
        write -o {"n" * 255}"""
    )
    plain = (tmp_path / "plain").read_bytes()
    for name in ("sub/real", "sub/new", "from_fifo", "from_dash", "from_stdout", "n" * 255):
        assert (tmp_path / name).read_bytes() == plain, name
    assert (tmp_path / "log").read_bytes() == b"kept\n" + plain
    assert all((tmp_path / name).is_symlink() for name in ("far", "sub/near", "dangling"))
    assert (tmp_path / "fifo").is_fifo()
    assert stat.S_IMODE((tmp_path / "sub/real").stat().st_mode) == 0o640


def test_tune_adds_to_the_table_that_it_follows_through_a_link(shell, tmp_path):
    other = ROW.replace("dim=16", "dim=64")
    (tmp_path / "table").write_text(other)
    shell(f"ln -s table link; flasht {TUNE} --tuning table -o link")
    assert (tmp_path / "link").is_symlink()
    assert re.fullmatch(f"{KEY} ; .*\n{other}", (tmp_path / "table").read_text())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o fifo", "regular file"),
        ("-o -", "regular file"),
        ("-o /dev/null --compile-only", "regular file"),
        ("-o table --work table", "another place"),
        ("-o table --work /proc", "cannot write in /proc"),
    ],
)
def test_tune_needs_a_file_and_a_directory(shell, options, message):
    assert message in shell(f"mkfifo fifo; flasht {TUNE} {options}", status=1)


@pytest.mark.parametrize("command", [MANY, "emit --cubin", "tune"])
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sub", "is a directory"),
        ("gone/", "No such file"),
        ("astray", "No such file"),
        ("loop", "symbolic links"),
        ("read_only", "Permission denied"),
        ("sub/new", "Permission denied"),
        ("sub/old", "Permission denied"),
        ("/proc/new", "cannot write"),
    ],
)
def test_an_unwritable_output_is_refused_before_any_work(shell, unprivileged, command, name, message):
    shell("mkdir sub; touch sub/old read_only; chmod a-w sub read_only; ln -s loop loop; ln -s gone/x astray")
    (line,) = shell(f"FLASHT_NVRTC=/missing.so {unprivileged} flasht {command} -o {name}", status=1).splitlines()
    assert message in line


def test_a_long_job_speaks_at_once_and_may_be_interrupted(emulated, tmp_path):
    (tmp_path / "a.pack").write_text("old")
    started = time.monotonic()
    with emulated.start(*MANY.split(), "-o", "a.pack") as process:
        first, waited = process.stdout.readline(), time.monotonic() - started
        second = process.stdout.readline()
        process.send_signal(signal.SIGTERM)
    assert first == "planning 480 kernels\n"
    assert waited < 10
    assert re.match(r"(planned|generated) \d+ of", second)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.pack", "old")]


def test_a_write_that_fails_halfway_keeps_the_old_file(shell, tmp_path):
    assert "File too large" in shell("echo old >a.cu; ulimit -f 1; flasht emit -o a.cu", status=1)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.cu", "old\n")]
    assert "No space left" in shell("flasht emit -o /dev/full", status=1)
    assert "No space left" in shell("flasht emit >/dev/full", status=1)


@pytest.mark.parametrize(
    "way",
    [
        "flasht {before}<(cat input) {after}",
        "cat input | flasht {before}- {after}",
        "cat input | flasht {before}/dev/stdin {after}",
        "mkfifo fifo; (sleep 0.2; cat input >fifo) & flasht {before}fifo {after}",
    ],
)
def test_every_input_may_be_a_pipe(shell, tmp_path, way):
    def piped(contents, before, after=""):
        (tmp_path / "input").write_bytes(contents)
        return shell("rm -f fifo; " + way.format(before=before, after=after))

    longer_than_a_pipe = "# padding\n" * 20000 + KEY
    assert piped(longer_than_a_pipe.encode(), "pack --list ", "--arch 80,90 --plan").count("launch record") == 2
    assert "block_n=48" in piped(ROW.encode(), "emit --tuning ", f"{ONE} --plan")
    assert "2 kernels (2 distinct)" in piped((ROOT / "tests/packs/version-1.pack").read_bytes(), "inspect ")


def test_packs_may_come_through_a_pipe_but_nothing_endless_may(shell):
    run = " ".join(SMALL_RUN)
    assert "from      pack" in shell(f"FLASHT_PACKS=<(flasht {WRITERS[2]} -o -) flasht {run}")
    assert "over the limit" in shell("flasht pack --plan --list <(yes)", status=1)
    assert "not a regular file or a pipe" in shell("flasht inspect /dev/zero", status=1)
    assert "is a directory" in shell("flasht pack --plan --list .", status=1)
