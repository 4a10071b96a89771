"""What users get from `cmake --install`, a pack-only build and `pip install .`."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

from support import BUILD, EMULATOR, ROOT, SMALL_RUN

EXAMPLE_OUTPUT = "row 0: 0\nrow 1: 0.5\nrow 2: 1\nrow 3: 1.5\n"


def shell(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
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


def test_pip_install_gives_a_working_package(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "FLASHT_LIBRARY"}
    shell(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", tmp_path, ROOT)
    environment |= {"PYTHONPATH": tmp_path, "FLASHT_HOST_TENSORS": "1", "FLASHT_CACHE_DIR": tmp_path, **EMULATOR}
    script = (
        "import flasht, torch; x = torch.ones(1, 2, 1, 8).half(); "
        "print(flasht.__file__, flasht.attention(x, x, 3 * x).unique().item())"
    )
    output = shell(sys.executable, "-c", script, env=environment, cwd=tmp_path)
    assert output.split() == [str(tmp_path / "flasht/__init__.py"), "3.0"]
    assert str(tmp_path / "flasht/liblua") in shell("ldd", tmp_path / "flasht/libflasht.so")
