"""Where kernels come from: packs, the disk cache and the JIT. Each run is a new process, on the emulator."""

import os
import re
import shutil
import time

import pytest

from support import EMULATOR, ROOT, SMALL_RUN


def origin(program, *arguments):
    return re.search(r"^from +(\w+)", program(*SMALL_RUN, *arguments), re.MULTILINE)[1]


@pytest.fixture
def pack(emulated):
    emulated("pack", "--head-dim", "16", "--no-causal", "--shape", "long", "-o", "long.pack")
    return emulated.directory / "long.pack"


def test_jit_then_cache(emulated):
    assert [origin(emulated), origin(emulated)] == ["jit", "cache"]
    assert origin(emulated.using(FLASHT_JIT=0)) == "cache"
    assert origin(emulated, "--set", "max=lazy") == "jit"


def test_the_log_names_kernel_and_origin(emulated):
    assert "flasht:" not in emulated(*SMALL_RUN)
    (line,) = re.findall("^flasht: .*", emulated.using(FLASHT_LOG=1)(*SMALL_RUN), re.MULTILINE)
    assert re.search("head_dim=16 .*max=frozen.* from cache /", line)
    assert emulated.using(FLASHT_LOG=2)(*SMALL_RUN).count("flasht: ran arch=sm_90") >= 2


def test_the_default_cache_follows_xdg(emulated, tmp_path):
    origin(emulated.using(FLASHT_CACHE_DIR="", XDG_CACHE_HOME=tmp_path / "xdg"))
    origin(emulated.using(FLASHT_CACHE_DIR="", XDG_CACHE_HOME="", HOME=tmp_path))
    assert len([*tmp_path.glob("xdg/flasht/*.pack"), *tmp_path.glob(".cache/flasht/*.pack")]) == 2


def test_a_damaged_entry_is_rebuilt(emulated):
    origin(emulated)
    (entry,) = emulated.cache.glob("*.pack")
    whole = entry.read_bytes()
    for damaged in (whole[:100], whole[:-9] + bytes(9), b""):
        entry.write_bytes(damaged)
        assert origin(emulated) == "jit"
        assert entry.read_bytes() == whole


def test_an_unwritable_cache_is_only_slower(emulated):
    blocked = emulated.using(FLASHT_CACHE_DIR="/dev/null/cache")
    assert [origin(blocked), origin(blocked)] == ["jit", "jit"]
    assert "compiled again next time" in blocked.using(FLASHT_LOG=1)(*SMALL_RUN)


def test_processes_race_for_an_empty_cache(emulated):
    victim, *others = [emulated.using(TMPDIR=emulated.directory).start(*SMALL_RUN) for _ in range(8)]
    time.sleep(0.3)
    victim.kill()
    victim.communicate()
    for process in others:
        assert "correct" in process.communicate(timeout=120)[0]
    assert origin(emulated) == "cache"


def test_a_template_edit_that_keeps_size_and_time_is_noticed(emulated, pack, templates):
    edited = emulated.using(FLASHT_TEMPLATES=templates, FLASHT_PACKS=pack)
    assert origin(edited, "--kv-seqlen", "5k") == "pack"
    file = templates / "softmax/softmax.cu"
    before = file.stat()
    file.write_text(file.read_text().replace("0.69314718f", "1.69314718f"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "WRONG RESULT: the LSE" in edited(*SMALL_RUN, "--kv-seqlen", "5k", status=1)


def test_the_cache_outlives_its_compiler_but_not_a_change_of_it(emulated, tmp_path):
    copy = shutil.copytree(EMULATOR["FLASHT_NVRTC"].parent, tmp_path / "emulator") / EMULATOR["FLASHT_NVRTC"].name
    moved = emulated.using(FLASHT_NVRTC=copy)
    assert origin(moved) == "jit"
    copy.unlink()
    assert origin(moved) == "cache"
    assert "from      cache" not in emulated.using(FLASHT_NVRTC="", FLASHT_JIT=0)(*SMALL_RUN, status=1)


def test_a_locked_down_host_needs_only_the_pack(emulated, pack):
    locked = emulated.using(FLASHT_PACKS=f":{pack.parent}:", FLASHT_NVRTC="/missing.so")
    before = sorted(emulated.directory.rglob("*"))
    for rows, keys in ((1, 1), (70, 70), (70, "5k")):  # other shape classes fall back to the one that it has
        assert "from      pack" in locked(*SMALL_RUN[:-1], rows, "--kv-seqlen", keys)
    assert sorted(emulated.directory.rglob("*")) == before


def test_overrides_bypass_entries_that_disagree(emulated, pack):
    frozen = emulated.using(FLASHT_PACKS=pack, FLASHT_JIT="off")
    assert origin(frozen, "--set", "max=frozen") == "pack"
    message = frozen(*SMALL_RUN, "--set", "max=lazy", status=1)
    assert re.search("no pack has .*head_dim=16.* with max=lazy, and FLASHT_JIT=0 .*`flasht pack`", message)
    assert "set it to 0 or 1" in emulated.using(FLASHT_JIT="never")(*SMALL_RUN, status=1)


@pytest.mark.parametrize(
    ("arch", "made_by", "asking", "not_asking"),
    [
        (90, "--set family=ampere,softmax=paper", "family=ampere softmax=paper", "softmax=paper"),
        (80, "--set softmax=paper", "softmax=paper", "max=surrogate"),
        (80, "--tuning table.txt", "tensor_share=2", "family=ampere"),
    ],
)
def test_an_inexact_kernel_serves_only_who_asks_for_it(emulated, arch, made_by, asking, not_asking):
    row = "arch=sm_80 dtype=bf16 head_dim=16 shape=short ; family=ampere softmax=paper"
    (emulated.directory / "table.txt").write_text(row)
    emulated("pack", "--arch", arch, *f"--head-dim 16 --no-causal --shape short --no-plain {made_by} -o a.pack".split())
    packed = emulated.using(FLASHT_PACKS="a.pack", FLASHT_EMULATOR_ARCH=arch)
    for overrides in ("", not_asking):
        assert "an inexact one" in packed.using(FLASHT_JIT=0)(*SMALL_RUN, "--set", overrides, status=1)
    assert re.search(r"tensor_share=2 .*\nfrom +pack", packed.start(*SMALL_RUN, "--set", asking).communicate()[0])
    assert origin(packed) == "jit"


def test_bad_packs_are_errors_and_not_skipped(emulated, pack):
    whole = pack.read_bytes()
    for contents, message in (
        (whole[:-1], "is truncated"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "fails its checksum"),
        (b"PK\x03\x04" * 20, "not a FlashT pack"),
    ):
        pack.write_bytes(contents)
        assert message in emulated.using(FLASHT_PACKS=pack)(*SMALL_RUN, status=1)
        assert message in emulated("inspect", pack, status=1)
        assert message in emulated.using(FLASHT_PACKS=pack)("doctor", status=1)


def test_a_pack_that_the_driver_rejects_is_named(program, emulated):
    program("pack", "--head-dim", "16", "--no-causal", "--shape", "short", "-o", "real.pack")
    assert "from pack real.pack, built by nvrtc-" in emulated.using(FLASHT_PACKS="real.pack")(*SMALL_RUN, status=1)


def test_missing_driver_or_compiler(emulated):
    assert "cannot load the NVIDIA driver" in emulated.using(FLASHT_DRIVER="/missing.so")(*SMALL_RUN, status=1)
    assert "cannot load NVRTC" in emulated.using(FLASHT_NVRTC="/missing.so")(*SMALL_RUN, status=1)
    assert "has no nvrtcVersion" in emulated.using(FLASHT_NVRTC="libm.so.6")(*SMALL_RUN, status=1)


def test_packs_of_every_format_version_open(program):
    assert "2 kernels (2 distinct)" in program("inspect", ROOT / "tests/packs/version-1.pack")


def test_a_released_kernel_with_a_known_fault_is_the_last_resort(emulated):
    old = emulated.using(FLASHT_PACKS=ROOT / "tests/packs/version-1-sequences.pack")
    ragged = ("run", "--head-dim", "64", "--ragged", "--causal", "--batch", "1", "--heads", "1", "--seqlen", "70")
    assert "version-1-sequences.pack" in old.using(FLASHT_JIT=0)(*ragged, status=1)  # the emulator runs no cubin
    assert re.search(r"^from +jit", old(*ragged), re.MULTILINE)


def test_pack_and_run_agree_on_the_features(emulated):
    features = ("--window", "20, 3", "--chunk", "32", "--softcap", "30", "--alibi", "--sinks", "--ragged")
    assert "3 kernels" in emulated("pack", "--head-dim", "16", *features, "--no-plain", "-o", "a.pack")
    assert origin(emulated.using(FLASHT_PACKS="a.pack", FLASHT_JIT=0), *features) == "pack"
