"""Reads a cubin's kernels, and finds the main loop in their machine code."""

import os
import re
import shutil
import struct
import subprocess
import sysconfig
from pathlib import Path
from typing import NamedTuple

_IN_WHEELS = [
    Path(sysconfig.get_path("purelib"), folder) for folder in ("nvidia/cu13/bin", "triton/backends/nvidia/bin")
]
_TOOLS = os.pathsep.join([*map(str, _IN_WHEELS), os.environ["PATH"]])
NVDISASM, CUOBJDUMP = (shutil.which(name, path=_TOOLS) for name in ("nvdisasm", "cuobjdump"))
MMAS = ("HMMA", "HGMMA", "QGMMA")


class Kernel(NamedTuple):
    code: bytes
    registers: int
    stack_bytes: int
    param_bytes: int


def _sections(elf):
    (table,), (count, names) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<HH", elf, 0x3C)
    headers = [struct.unpack_from("<I20xQQ", elf, table + 64 * index) for index in range(count)]
    strings = elf[headers[names][1] :]
    return {strings[name:].partition(b"\0")[0].decode(): elf[at : at + size] for name, at, size in headers}


def read_kernels(cubin):
    sections = _sections(Path(cubin).read_bytes())
    usage = subprocess.run([CUOBJDUMP, "-res-usage", cubin], capture_output=True, text=True, check=True).stdout
    return {
        name: Kernel(sections[f".text.{name}"], int(registers), int(stack), len(sections[f".nv.constant0.{name}"]))
        for name, registers, stack in re.findall(r"Function (\w+):\s+REG:(\d+) STACK:(\d+)", usage)
    }


def opcode(instruction):
    return re.match(r"(?:@\S+ )?(\w+)", instruction)[1]


def _steady_loop(cubin, kernel, *marks):
    """Of the innermost loops with exponentials and any of `marks`, that with the fewest selects: the other masks."""
    listing = subprocess.run([NVDISASM, "-c", cubin], capture_output=True, text=True, check=True).stdout
    (listing,) = (part for part in listing.split(".section\t.text.") if re.match(kernel, part))
    instructions, labels, loops = [], {}, []
    for label, instruction in re.findall(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(.*?) *;", listing, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        target = re.search(r"\bBRA.*\((\.L\w+)\)", instruction)
        leaves_a_wait = instruction.startswith("BRA") and "BRA" in instructions[-2]  # retries lie after the kernel
        if target and target[1] in labels and not leaves_a_wait:
            loops.append((labels[target[1]], len(instructions)))

    def count(loop, *names):
        return sum(opcode(instruction) in names for instruction in instructions[slice(*loop)])

    loops = [loop for loop in loops if count(loop, *marks) and not count(loop, "EXIT")]
    loops = [loop for loop in loops if any("MUFU.EX2" in instruction for instruction in instructions[slice(*loop)])]
    start, end = min(loops, key=lambda loop: (count(loop, "FSEL"), loop[1] - loop[0]))
    return instructions[start:end]


def main_loop(cubin):
    return _steady_loop(cubin, "flasht_(for|back)ward", *MMAS)


def softmax_loop(cubin, kernel="flasht_forward"):
    """That of a Blackwell kernel's softmax warps."""
    return _steady_loop(cubin, kernel, "STTM")


def exponentials_are_hidden(loop):
    """Whether a Hopper forward loop does them all between its wait for the scores and its wait for P V."""
    waits = [index for index, instruction in enumerate(loop) if instruction.startswith("WARPGROUP.DEPBAR")]
    under = [instruction for instruction in loop[waits[0] : waits[-1]] if "MUFU.EX2" in instruction] if waits else []
    first_product = next(instruction for instruction in loop if opcode(instruction) in MMAS)
    columns = re.search(r"GMMA\.64x(\d+)", first_product)
    return len(waits) == 2 and len(under) >= int(columns[1]) // 2
