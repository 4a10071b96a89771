"""How packs and the JIT follow a tuning table, and how FLASHT_PLAIN rolls back."""

import re

import pytest

from support import ROOT, SMALL_RUN

KEY = "arch=sm_90 dtype=bf16 head_dim=16 shape=short"
ROW = f"{KEY} ; family=hopper block_size=64x48"


def ran(program, *options):
    return re.search(r"block_n=(\d+) .*max=(\w+).*\nfrom +(\w+)", program(*SMALL_RUN, *options)).groups()


def test_the_jit_and_packs_follow_it_and_roll_back(emulated):
    (emulated.directory / "table.txt").write_text(ROW)
    assert ran(emulated) == ("64", "frozen", "jit")
    assert ran(emulated.using(FLASHT_TUNING="table.txt")) == ("48", "frozen", "jit")

    emulated("pack", "--head-dim", "16", "--no-causal", "--shape", "short", "--tuning", "table.txt", "-o", "a.pack")
    deployed = emulated.using(FLASHT_PACKS="a.pack", FLASHT_JIT=0, FLASHT_CACHE_DIR="none", FLASHT_RECORD="used.txt")
    assert ran(deployed) == ("48", "frozen", "pack")
    assert ran(deployed.using(FLASHT_PLAIN=1), "--set", "max=lazy") == ("64", "running", "pack")
    assert (emulated.directory / "used.txt").read_text() == f"{KEY}\n{KEY} ; max=lazy\n"
    assert "no pack has" in deployed(*SMALL_RUN, "--set", "block_n=64", status=1)
    assert "rolled back" in deployed.using(FLASHT_PLAIN="on")("doctor")
    assert "FLASHT_PLAIN is 'plain'" in deployed.using(FLASHT_PLAIN="plain")(*SMALL_RUN, status=1)


def test_a_row_serves_its_key_with_more_features_and_the_cache_knows(emulated):
    (emulated.directory / "table.txt").write_text(ROW)
    assert ran(emulated, "--sinks") == ("64", "frozen", "jit")
    tuned = emulated.using(FLASHT_TUNING="table.txt")
    assert ran(tuned, "--sinks") == ("48", "frozen", "jit")
    assert "derived" in tuned("emit", "--plan", "--head-dim", "16", "--shape", "short", "--e4m3=kv")


def plan(program, text, status=0):
    (program.directory / "table.txt").write_bytes(text.encode())
    return program("emit", "--plan", "--head-dim", "16", "--shape", "short", "--tuning", "table.txt", status=status)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_it_takes_what_editors_and_people_write(program, end):
    lines = [
        "\ufeff# mine",
        "",
        "\tShape=short, HEAD-DIM = 16 arch=9.0 dtype=bfloat16;block_n = 48,Family=Hopper # why",
    ]
    assert re.search(r"from table.txt, line 3\n(.*\n)+ +block_n=48", plan(program, end.join(lines)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (KEY, "names its family"),
        (f"{KEY} ; family=hoper", "family=hoper is not valid"),
        (f"{KEY} ; family=hopper colour=red", "not a schedule field"),
        (f"{KEY} ; family=hopper block_size=256x256", "registers"),
        (f"{KEY} family=hopper", "go after a ';'"),
        (f"{KEY} causal=1 ; family=hopper stages=2", "line 1 has the same key and family"),
    ],
)
def test_an_error_names_its_line(emulated, line, message):
    text = f"{KEY} causal=1 ; family=hopper\r\n\r\n{line}\r\n"
    for output in (plan(emulated, text, status=1), emulated("doctor", "--tuning", "table.txt", status=1)):
        assert re.search(f"table.txt, line 3: .*{message}", output)


def test_a_missing_table_is_an_error(program):
    assert "FLASHT_TUNING): cannot read gone.txt" in program.using(FLASHT_TUNING="gone.txt")("emit", status=1)


@pytest.mark.parametrize("name", ["generated/tuning.txt", "tests/packs/version-1.tuning.txt"])
def test_the_shipped_table_and_a_stored_one_read_whole(emulated, name):
    keys = [line.partition(" ;")[0] for line in (ROOT / name).read_text().splitlines() if not line.startswith("#")]
    assert keys == sorted(keys)
    assert f"{name}: {len(keys)} rows" in emulated("doctor", "--tuning", ROOT / name)
