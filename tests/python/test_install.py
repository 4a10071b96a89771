"""What users get from `cmake --install`, a pack-only build and pip."""

import os
import subprocess
import sys
import sysconfig
from dataclasses import replace

import pytest

from support import BUILD, ROOT, SMALL_RUN, Program

EXAMPLE_OUTPUT = "row 0: 0\nrow 1: 0.5\nrow 2: 1\nrow 3: 1.5\n"


def shell(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    path = tmp_path_factory.mktemp("prefix")
    shell("cmake", "--install", BUILD, "--prefix", path)
    return path


def test_the_example_builds_with_the_cmake_package(prefix, emulated, tmp_path):
    shell("cmake", "-S", ROOT / "examples", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={prefix}")
    shell("cmake", "--build", tmp_path)
    assert replace(emulated, path=tmp_path / "attention")().endswith(EXAMPLE_OUTPUT)
    layer = "layer {}: 512 2.5 0.5 1 1.5\n"
    assert replace(emulated, path=tmp_path / "serving")() == layer.format(0) + layer.format(1)


@pytest.mark.parametrize(("heading", "file"), [("# C", "attention.c"), ("## A mixed batch", "serving.c")])
def test_the_manual_quotes_the_examples(heading, file):
    quoted = (ROOT / "docs/c.md").read_text().partition(heading)[2].split("```")[1]
    example = [line.strip() for line in (ROOT / "examples" / file).read_text().splitlines()]
    assert [line for line in quoted.splitlines()[1:] if line.strip() not in example] == []


def test_the_example_builds_with_pkg_config(prefix, emulated, tmp_path):
    (description,) = prefix.rglob("flasht.pc")
    flags = shell("pkg-config", "--cflags", "--libs", description).split()
    shell("cc", "-std=c99", "-Wall", "-Werror", ROOT / "examples/attention.c", *flags, "-ldl", "-o", tmp_path / "a")
    example = replace(emulated, path=tmp_path / "a").using(LD_LIBRARY_PATH=description.parents[1])
    assert example().endswith(EXAMPLE_OUTPUT)
    shell("c++", "-Wall", "-Wpedantic", "-Werror", "-fsyntax-only", "-xc++", prefix / "include/flasht.h")


def test_the_library_exports_only_its_api_and_links_no_cuda(prefix, program):
    (library,) = prefix.rglob("libflasht.so")
    exported = [line.split()[-1] for line in shell("nm", "-D", "--defined-only", library).splitlines()]
    assert "flasht_forward" in exported
    assert all(name.startswith("flasht_") for name in exported)
    assert not any(name in shell("readelf", "-d", library) for name in ("cuda", "nvrtc", "torch"))
    assert "flasht_forward" in replace(program, path=prefix / "bin/flasht")("emit")


def test_a_pack_only_build_has_no_lua_and_runs_from_a_pack(emulated, tmp_path):
    build = tmp_path / "build"
    shell("cmake", "-S", ROOT, "-B", build, "-DFLASHT_JIT=OFF", "-DFLASHT_WERROR=ON", "-DCMAKE_BUILD_TYPE=Debug")
    shell("cmake", "--build", build, "-j2")
    assert "lua" not in shell("readelf", "-d", build / "libflasht.so")
    small = replace(emulated, path=build / "flasht")
    assert "pack-only" in small(*SMALL_RUN, status=1)
    emulated("pack", "--head-dim", "16", "--no-causal", "-o", "a.pack")
    assert "correct" in small.using(FLASHT_PACKS="a.pack")(*SMALL_RUN)


def assert_is_self_contained(package):
    """A Lua or zstd that it loaded or exported would take the place of another library's."""
    needed = shell("readelf", "-d", package / "libflasht.so", package / "flasht")
    assert not any(name in needed for name in ("lua", "zstd", "xxhash"))
    exported = shell("nm", "-D", "--defined-only", package / "libflasht.so").splitlines()
    assert [line for line in exported if " flasht_" not in line] == []


def clean_environment(path, *requirement):
    """A virtual environment with FlashT alone in it."""
    shell(sys.executable, "-m", "venv", path)
    shell(path / "bin/pip", "install", *requirement, cwd=path)
    return Program(path, path / "bin/flasht").using(PYTHONPATH="")


def test_the_wheel_works_in_a_clean_environment(tmp_path):
    shell("env", f"PATH={sysconfig.get_path('scripts')}:{os.environ['PATH']}", ROOT / "cmake/wheel.sh", tmp_path)
    (wheel,) = tmp_path.glob("flasht-*-py3-none-manylinux_2_28_*.whl")
    assert wheel.stat().st_size < 10_000_000
    command = clean_environment(tmp_path / "clean", "--no-index", wheel)
    assert "correct" in command.on_emulator()(*SMALL_RUN)
    (package,) = (tmp_path / "clean").glob("lib/*/site-packages/flasht")
    assert_is_self_contained(package)
    shell(tmp_path / "clean/bin/flasht-stand-in")
    assert "flash-attn-3" in shell(tmp_path / "clean/bin/pip", "list").replace("_", "-")

    # PyTorch and its NVRTC join it, as if they had been installed there.
    (package.parent / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert f"{sysconfig.get_path('purelib')}/nvidia" in command.using(FLASHT_NVRTC="").start("doctor").communicate()[0]
    script = "import flasht, torch; x = torch.ones(1, 2, 1, 8).half(); "
    script += "print(flasht.__file__, flasht.attention(x, x, 3 * x).max())"
    python = replace(command, path=tmp_path / "clean/bin/python").on_emulator().using(FLASHT_HOST_TENSORS=1)
    assert f"{package}/__init__.py tensor(3." in python("-c", script)


def test_pip_installs_from_a_git_url(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is no git checkout")
    command = clean_environment(tmp_path, f"git+{ROOT.as_uri()}")
    assert "flasht_forward" in command("emit")
    assert_is_self_contained(*tmp_path.glob("lib/*/site-packages/flasht"))
