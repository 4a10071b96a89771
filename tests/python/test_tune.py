"""`flasht tune`, on the emulator. Its times mean nothing there, so faults and delays are planted in the templates."""

import re
import shutil

from support import SMALL_RUN

PROBLEM = (*SMALL_RUN[1:], "--no-causal")
KEY = "arch=sm_90 dtype=bf16 head_dim=16 shape=short"
START = "  init_shared_memory();\n"


def plant(templates, **code_by_condition):
    file = templates / "forward/hopper/kernel.cu"
    planted = "".join(f"@if {condition} then\n  {code}\n@end\n" for condition, code in code_by_condition.values())
    file.write_text(file.read_text().replace(START, START + planted))


def rows(path):
    return [line for line in path.read_text().splitlines() if line and not line.startswith("#")]


def test_the_fastest_that_is_right_wins_and_the_rest_are_dropped(emulated, templates):
    plant(
        templates,
        fault=('schedule.turns == "off"', "global_store_word(8, 0);"),
        hang=("schedule.stages == 7", "for (volatile int i = 0; i == 0;) {}"),
        broken=("schedule.exp2_poly == 1", "not CUDA"),
        wrong=("schedule.q_registers == 0", "return;"),
        slow=('schedule.rounding == "between"', "for (volatile int i = 0; i < 20000; i = i + 1) {}"),
    )
    edited, table = emulated.using(FLASHT_TEMPLATES=templates), emulated.directory / "table.txt"
    command = ("tune", *PROBLEM, "--candidates", "7", "--timeout", "2s", "-o", table)
    output = edited(*command)
    for planted, reason in (
        ("turns=off", "finish the kernel|launch the kernel"),
        ("stages=7", "it hung"),
        ("exp2_poly=1", "CUDA"),
        ("q_registers=0", "unwritten"),
    ):
        assert re.search(f"dropped [^\n]*{planted}.*?({reason})", output, re.DOTALL), output
    (row,) = rows(table)
    assert re.match(f"{KEY} ; family=hopper .*turns=both .*rounding=after .*# .* x plain, .* x derived", row)
    assert "rounding=after" in edited(*SMALL_RUN, "--tuning", table)

    table.unlink()
    assert "checking" not in edited.using(FLASHT_NVRTC="/missing.so")(*command)
    assert rows(table) == [row]


def test_a_slow_tensorized_softmax_loses_to_the_plain_one(emulated, templates):
    plant(templates, slow=('schedule.row_sum ~= "vector"', "for (volatile int i = 0; i < 20000; i = i + 1) {}"))
    emulated.using(FLASHT_TEMPLATES=templates)("tune", *PROBLEM, "--candidates", "3", "-o", "table.txt")
    assert "max=running row_sum=vector" in rows(emulated.directory / "table.txt")[0]


def test_one_machine_compiles_in_instalments_and_another_measures(emulated, tmp_path):
    (tmp_path / "list.txt").write_text(f"{KEY} pass=backward ; family=ampere\n{KEY} pass=merge\n")
    command = ("tune", "--list", "list.txt", *SMALL_RUN[3:], "--candidates", "3", "-j1", "-o", "table.txt")
    no_gpu = emulated.using(FLASHT_DRIVER="/missing.so")
    assert "--compile-only" in no_gpu(*command, status=1)
    assert "0 of 1 keys compiled\nThe budget" in no_gpu(*command, "--compile-only", "--budget", "0.3")
    done_before = len(list(tmp_path.glob("table.txt.work/*.kernel")))
    assert f"[1/{4 - done_before}]" in no_gpu(*command, "--compile-only")

    shutil.move(tmp_path / "table.txt.work", tmp_path / "carried")
    later = f"{KEY.replace('dim=16', 'dim=64')} ; family=hopper  # mine"
    (tmp_path / "table.txt").write_bytes(f"\ufeff{later}\r\n# last words".encode())
    assert "1 of 1 keys tuned" in emulated.using(FLASHT_NVRTC="/missing.so")(*command, "--work", "carried")
    first, second, third = (tmp_path / "table.txt").read_bytes().decode().split("\r\n")
    assert first.startswith("\ufeffarch=sm_90 dtype=bf16 head_dim=16 pass=backward ; family=ampere block_m=")
    assert (second, third) == (later, "# last words")


def test_candidates_that_spill_are_dropped_before_any_gpu(program):
    options = ("--arch", "80", "--head-dim", "64", "--causal", "--shape", "long", "--candidates", "4")
    output = program("tune", *options, "--compile-only", "--work", "work")
    (pack,) = program.directory.glob("work/*.pack")
    assert "spills" in output
    assert set(re.findall(r"spill_bytes=(\d+)", program("inspect", pack))) == {"0"}


def test_every_feature_has_a_problem_to_be_timed_on(program):
    keys = [
        f"{KEY} causal=1 window=1 chunk=1 softcap=1 alibi=1 sinks=1 ragged=1 dropout=1 mask=1 block_mask=1 bias=1",
        f"{KEY} pass=backward bias_gradient=1 deterministic=1",
        "arch=sm_90 dtype=bf16 head_dim=16 paged=1 e4m3_kv=1 block_descales=1 shape=decode",
        f"{KEY} quantize=1",
        "arch=sm_90 dtype=bf16 head_dim=576 value_dim=512 shape=decode",
    ]
    (program.directory / "list.txt").write_text("\n".join(keys))
    assert program("tune", "--list", "list.txt", "--plan").count("\nplain family=hopper") == len(keys)


def test_a_recorded_call_s_overrides_do_not_take_the_row_of_the_default_call(program):
    overrides = ("max=lazy", "", "family=ampere", "family=ampere softmax=paper")
    (program.directory / "list.txt").write_text("\n".join(f"{KEY} ; {text}" for text in overrides))
    output = program("tune", "--list", "list.txt", "--plan")
    assert re.findall("^left out .* ; (.*)'", output, re.MULTILINE) == ["family=ampere softmax=paper", "max=lazy"]
    assert re.findall(r"^derived family=(\w+) .* max=frozen", output, re.MULTILINE) == ["hopper", "ampere"]


def test_mistakes_are_refused_before_any_work(emulated):
    (emulated.directory / "notes.txt").write_text("precious")
    for options, status, message in (
        ("", 1, "needs -o FILE"),
        ("-o notes.txt", 1, "notes.txt, line 1"),
        ("-o missing/t.txt", 1, "No such file"),
        ("-o t.txt --arch 80", 1, "not for this GPU"),
        ("-o t.txt --head-dim 64,100", 1, "multiple of 8"),
        ("-o t.txt --head-dim 0 --seqlen 1k", 1, "multiple of 8"),
        ("-o t.txt --seqlen 0", 1, "empty problem"),
        ("-o t.txt --pass merge", 1, "no schedule to tune"),
        ("-o t.txt --set family=ampere,softmax=paper", 1, "inexact"),
        ("-o t.txt --budget soon", 2, "not a time"),
        ("-o t.txt --candidates 2", 2, "at least 3"),
    ):
        assert message in emulated("tune", *options.split(), status=status)
    assert [path.name for path in emulated.directory.iterdir()] == ["notes.txt"]
