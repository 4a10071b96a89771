"""What is derived from the templates, or quotes them, is current."""

import re
import runpy

import pytest

from support import ROOT

GENERATED = ROOT / "generated"
SAMPLES = {name: options for name, *options in map(str.split, (GENERATED / "samples.txt").read_text().splitlines())}


@pytest.mark.parametrize("name", SAMPLES)
def test_it_is_current(program, name):
    assert program("emit", *SAMPLES[name]) == (GENERATED / name).read_text(), "stale: run ./dev generate"


def test_nothing_else_is_there():
    assert {path.name for path in GENERATED.iterdir()} == {*SAMPLES, "samples.txt", "tuning.txt"}


def test_no_conditional_has_a_braced_list_as_its_result():
    """NVRTC 13.0 leaves the members that `c ? T{first} : other` omits undefined, where the emulator zeroes them."""
    result = re.compile(r"\s[?:] [A-Z]\w*(<[^<>]*>)?\{[^}]")
    assert result.search("c ? T{first} : other")
    assert [path.name for path in (ROOT / "templates").rglob("*.cu") if result.search(path.read_text())] == []


def test_every_mutation_still_applies():
    for name, (file, text, _) in runpy.run_path(ROOT / "tests/mutations.py")["MUTATIONS"].items():
        assert (ROOT / "templates" / file).read_text().count(text) == 1, f"update {name} in tests/mutations.py"
