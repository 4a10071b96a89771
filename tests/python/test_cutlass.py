"""The Blackwell family's descriptors agree with those of CUTLASS's headers. `./dev integrations` installs those."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import EMULATOR, ROOT

FOLDERS = ("cutlass_library/source/include", "nvidia/cu13/include", "nvidia/cu13/include/cccl")
INCLUDES = [path for root in sys.path for folder in FOLDERS if (path := Path(root, folder)).is_dir()]
PRELUDE = "#define DEVICE inline\nusing u32 = uint32_t;\nusing u64 = uint64_t;\n"

pytestmark = pytest.mark.skipif(not any("cutlass" in str(path) for path in INCLUDES), reason="needs CUTLASS's headers")


@pytest.mark.parametrize("dtype", ["--dtype=bf16", "--e4m3"])
def test_descriptors_and_layouts(program, dtype):
    kernel = program("emit", "--arch=100", dtype, "--set", "family=blackwell")
    products = kernel[kernel.index("// An operand in shared memory") : kernel.index("struct InTensorMemory")]
    enums = "\n".join(re.findall(r"^enum (?:Format|Major) .*", kernel, re.MULTILINE))
    (program.directory / "products.hpp").write_text(f"{PRELUDE}{enums}\n{products}")
    includes = [f"-I{path}" for path in (ROOT, program.directory, *INCLUDES)]
    command = ["c++", "-std=c++17", "-w", *includes, ROOT / "tests/isa/cutlass.cpp", EMULATOR["FLASHT_DRIVER"]]
    subprocess.run(command, cwd=program.directory, check=True)
    libraries = {"LD_LIBRARY_PATH": EMULATOR["FLASHT_DRIVER"].parent}
    report = subprocess.run(["./a.out"], cwd=program.directory, env=libraries, capture_output=True, text=True).stdout
    assert re.search(r"^\d{5,} compared, 0 differ$", report, re.MULTILINE), re.findall("DIFFERENT.*", report)
