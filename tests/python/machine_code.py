"""Finds a kernel's main loop in its machine code."""

import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

NVDISASM = shutil.which("nvdisasm", path=Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")) or shutil.which(
    "nvdisasm"
)


def opcode(instruction):
    return re.match(r"(?:@\S+ )?(\w+)", instruction)[1]


def main_loop(cubin):
    """Of the main kernel's innermost loops with MMAs, the one with the fewest selects: the other masks its tiles."""
    listing = subprocess.run([NVDISASM, "-c", cubin], capture_output=True, text=True, check=True).stdout
    (listing,) = (part for part in listing.split(".section\t.text.") if re.match("flasht_(for|back)ward", part))
    instructions, labels, loops = [], {}, []
    for label, instruction in re.findall(r"^(\.L\w+):|^\s+/\*\w+\*/\s+(.*?) *;", listing, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        target = re.search(r"\bBRA.*\((\.L\w+)\)", instruction)
        if target and target[1] in labels:
            loops.append((labels[target[1]], len(instructions)))

    def count(loop, *names):
        return sum(opcode(instruction) in names for instruction in instructions[slice(*loop)])

    loops = [loop for loop in loops if count(loop, "HMMA", "HGMMA") and count(loop, "MUFU") and not count(loop, "EXIT")]
    start, end = min(loops, key=lambda loop: (count(loop, "FSEL"), loop[1] - loop[0]))
    return instructions[start:end]
