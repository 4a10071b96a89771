"""The Blackwell family is chosen only on request or by tuning, and the emulator catches faults planted in it."""

import re

import pytest

from support import SMALL_RUN

ASKED = ("--set", "family=blackwell")
KEY = "arch=sm_100 dtype=bf16 head_dim=16 shape=short"
TUNE = ("tune", *SMALL_RUN[1:], "--no-causal", "--candidates", "4", "--timeout", "2s", "-o", "table.txt")


@pytest.fixture
def b200(emulated):
    return emulated.using(FLASHT_EMULATOR_ARCH=100)


def family(program, *options):
    return re.search(r"^  family=(\w+)", program("emit", "--plan", *options), re.MULTILINE)[1]


def plant(templates, file, text, replacement):
    source = (templates / file).read_text()
    assert source.count(text) == 1
    (templates / file).write_text(source.replace(text, replacement))


@pytest.mark.parametrize("arch", [100, 103])
@pytest.mark.parametrize("way", ["forward", "backward"])
def test_it_is_no_default(program, arch, way):
    assert family(program, "--arch", arch, "--pass", way) == "ampere"
    assert family(program, "--arch", arch, "--pass", way, *ASKED) == "blackwell"
    assert f"for sm_{arch}a." in program("emit", "--arch", arch, "--pass", way, *ASKED)
    assert "sm_120 runs ampere" in program("emit", "--arch", 120, "--pass", way, *ASKED, status=1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--head-dim 512", "at most 256 columns"),
        ("--head-dim 256 --pass backward", "dK of at most 192 columns"),
        ("--e4m3=kv", "widen e4m3 K and V"),
    ],
)
def test_what_it_cannot_take_falls_to_ampere_with_a_reason(program, options, reason):
    plan = program("emit", "--plan", "--arch=100", *options.split(), *ASKED)
    assert re.search(f"^family +ampere, and not blackwell: .*{reason}", plan, re.MULTILINE)
    assert "family=ampere" in plan


def test_doctor_says_how_to_turn_it_on(emulated, b200):
    assert re.search("blackwell family.*flasht tune", b200("doctor"))
    assert "blackwell" not in emulated.using(FLASHT_EMULATOR_ARCH=120)("doctor")


def test_tuning_turns_it_on_for_one_key_and_off_again_if_it_fails(b200, templates):
    edited, table = b200.using(FLASHT_TEMPLATES=templates), b200.directory / "table.txt"
    plant(
        templates,
        "forward/ampere/kernel.cu",
        "params) {\n",
        "params) {\nfor (volatile int i = 0; i < 999999; i = i + 1) {}\n",
    )
    edited(*TUNE)
    assert f"{KEY} ; family=blackwell " in table.read_text()
    assert "family=blackwell" in edited(*SMALL_RUN, "--tuning", table)
    tuned, key = edited.using(FLASHT_TUNING=table), ("--arch=100", "--head-dim=16", "--shape=short")
    assert family(tuned, *key) == "blackwell"
    assert family(tuned, *key, "--softcap=9") == family(tuned, *key, "--set", "start=plain") == "ampere"

    plant(templates, "forward/blackwell/kernel.cu", "  init_shared_memory();", "  for (volatile int i = 0; i == 0;) {}")
    assert re.search("dropped family=blackwell.*it hung", tuned(*TUNE))
    assert "blackwell" not in table.read_text()
    assert family(tuned, *key) == "ampere"


UNORDERED = "nothing orders"
FORWARD_FAULTS = {
    "no wait for the scores": (
        "softmax",
        "await_cells(score_ring.full(), score_ring.lap), ",
        "",
        f"{UNORDERED}|deadlock",
    ),
    "no wait for the load": ("softmax", "tensor_await_loads(), ", "", UNORDERED),
    "no wait for the store": ("softmax", "    tensor_await_stores();\n", "", UNORDERED),
    "no wait for the other's scores": ("issuer", "await_cells(taken.free(), taken.lap ^ 1), ", "", UNORDERED),
    "no wait for the output": (
        "correction",
        "await_cells(group.weights.free(), group.weights.lap ^ 1);",
        "",
        UNORDERED,
    ),
    "no wait for V": ("issuer", "v.await_full(), ", "", "being written|never waited"),
    "a wrong lane": ("softmax", "lane(32 * quarter)", "lane(32 * (quarter ^ 1))", "cannot reach"),
    "weights in the scores' place": ("issuer", "{weights_column(group)}", "{scores_column(group)}", UNORDERED),
    "no dealloc": ("kernel", "thread_index() / 32 == 4", "false", "still allocated"),
}
BACKWARD_FAULTS = {
    "no wait for dQ's readers": (
        "issuer",
        "if (queries.COLUMN == gradients.COLUMN) queries.await_readers();",
        "",
        UNORDERED,
    ),
    "no wait for the results": ("keys", "results.await_product(), ", "", UNORDERED),
    "no proxy fence": ("keys", "    fence_async_proxy();\n", "", "no proxy fence"),
}
SHARED_FAULTS = {
    "no fence before": ("tensor_memory", "  tensor_fence_before_sync();\n  warp_sync();", "  warp_sync();", UNORDERED),
    "no fence after": ("tensor_memory", "parity);\n  tensor_fence_after_sync();", "parity);", UNORDERED),
    "a swapped offset": (
        "products",
        "Operand::at(address, gap).descriptor(",
        "Operand::at(address, 1024).descriptor(",
        "error",
    ),
    "swapped majors": ("products", "<< 15 | (b != K_MAJOR) << 16", "<< 16 | (b != K_MAJOR) << 15", "K-major"),
}
FAULTS = {
    f"{folder}: {name}": (folder, *fault)
    for folder, faults in (("forward", FORWARD_FAULTS), ("backward", BACKWARD_FAULTS), ("pipeline", SHARED_FAULTS))
    for name, fault in faults.items()
}
RUN = ("run", "--head-dim=128", "--batch=1", "--heads=1", "--seqlen=400", "--causal", *ASKED)


@pytest.mark.parametrize("way", ["forward", "backward"])
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_other_interleavings_find_no_fault(b200, way, seed):
    assert "family=blackwell" in b200.using(FLASHT_EMULATOR_SEED=seed)(*RUN, "--pass", way)


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(b200, templates, name):
    folder, file, text, replacement, complaint = FAULTS[name]
    plant(templates, f"{folder}/blackwell/{file}.cu", text, replacement)
    way = "backward" if folder == "backward" else "forward"
    output = b200.using(FLASHT_TEMPLATES=templates)(*RUN, "--pass", way, status=1)
    assert "nvrtc" not in output
    assert re.search(complaint, output), output
