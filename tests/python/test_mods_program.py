"""Mods in the program: as text and as Lua, in lists and packs, and as pictures."""

import re
from xml.etree import ElementTree

import pytest

from support import ROOT, SMALL_RUN

TEXT = "int32 t0; (t0[q_idx] == t0[kv_idx]) & (q_idx - kv_idx < 20)"
LUA = (ROOT / "docs/mods.md").read_text().split("```lua\n")[1].partition("```")[0]


def test_a_recorded_mod_is_served_with_no_compiler(emulated):
    run = (*SMALL_RUN, "--mask-mod", TEXT, "--score-mod", "score * 2")
    for options in (), ("--causal",):
        assert "correct" in emulated.using(FLASHT_RECORD="list.txt")(*run, *options)
    assert (emulated.directory / "list.txt").read_text().count("define") == 2
    emulated("pack", "--list", "list.txt", "--no-plain", "-o", "a.pack")
    assert "score_mod  (score * float(2))" in emulated("inspect", "a.pack")
    served = emulated.using(FLASHT_PACKS="a.pack", FLASHT_JIT=0, FLASHT_CACHE_DIR="empty")
    assert "from      pack" in served(*run)
    assert "no pack has the kernel" in served(*run[:-1], "score * 3", status=1)


def test_a_band_is_packed_as_a_window(program):
    band = "(kv_idx <= q_idx) & (q_idx - kv_idx < i0)"
    assert program("emit", "--mask-mod", band) == program("emit", "--window", "5:0")
    assert "mask_mod" not in program("pack", "--mask-mod", band, "--plan")
    assert "mask_mod" in program("pack", "--mask-mod", band, "--ragged", "--plan")


def test_a_list_with_a_missing_or_changed_definition_is_refused(program):
    *definitions, key = (ROOT / "tests/packs/version-1-mods.txt").read_text().splitlines()
    for lines, message in (
        ([key], "has no text"),
        ([definitions[0].replace("i0", "i1"), key], "this text has the digest"),
    ):
        (program.directory / "list.txt").write_text("\n".join(lines))
        assert re.search(f"line 1: .*{message}", program("pack", "--list", "list.txt", "--plan", status=1))


@pytest.mark.parametrize("save", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
def test_lua_gives_the_same_kernel_as_text(program, save):
    (program.directory / "mask.LUA").write_bytes(save(LUA))
    text = "int32 t0; (t0[q_idx] == t0[kv_idx]) & (kv_idx <= q_idx) & (q_idx - kv_idx < 256)"
    assert program("emit", "--mask-mod", "mask.LUA") == program("emit", "--mask-mod", text)
    assert "an input" in program("emit", "--mask-mod", "mask.LUA", "-o", "mask.LUA", status=1)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return j <= i", "mask.lua:1: .*use lt, le"),
        ("return h == 0", "use eq"),
        ("return le(j, i) and gt(j, 5)", "drops a value"),
        ("return le(j, 'i); evil(')", "cannot use a string"),
        ("while true do end", "must end"),
        ("local all = {} for n = 1, 1e9 do all[n] = {} end", "not enough memory"),
        ("return load('return 1')()", "global 'load'"),
        ("return io.open('x')", "global 'io'"),
        ("return i +", "mask.lua:1:"),
    ],
)
def test_mistakes_in_lua_are_named(program, body, message):
    (program.directory / "mask.lua").write_text(f"return function(b, h, i, j) {body} end")
    assert re.search(message, program("emit", "--mask-mod", "mask.lua", status=2))


def test_no_name_of_the_user_s_reaches_the_source(program):
    assert "marker" not in program("emit", "--score-mod", "marker = score * 2; marker + marker")


def test_a_picture_counts_its_tiles(program):
    options = ("--causal", "--mask-mod", "q_idx - kv_idx < 256", "--seqlen", "512", "--block-size", "128x128")
    assert re.search(r"7 skipped.* 6 tested.* 3 whole", program("draw", *options, "-o", "mask.svg"))
    *tiles, scores = ElementTree.parse(program.directory / "mask.svg").getroot()
    assert [tile.get("fill") for tile in tiles[12:]] == ["white", "gold", "lightskyblue", "gold"]
    assert "M245 500H501v1H245z" in scores.get("d")
