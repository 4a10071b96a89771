"""Compares the machine code of the templates with that of another revision. Run it with `./dev same-code REV`."""

import argparse
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).with_name("python")))
from machine_code import exponentials_are_hidden, main_loop, opcode, read_kernels

ROOT = Path(__file__).resolve().parents[1]
CUBINS = ROOT / "build/same-code"

FEATURES = (
    *("", "--causal", "--causal --window 9", "--chunk 9", "--causal --softcap 9", "--causal --alibi", "--ragged"),
    *("--causal --ragged", "--dropout 0.1", "--mask", "--causal --block-mask", "--bias"),
    "--dtype fp16 --head-dim 64 --causal --window 9 --softcap 9 --alibi --bias=fp32 --mask --block-mask --ragged",
)
OF_ONE_PASS = {
    "forward": (
        *("--causal --sinks", "--causal --cache", "--causal --page-size 16", "--head-dim 576 --value-dim 512"),
        *("--shape decode --causal --page-size 16 --window 9 --alibi --sinks", "--shape decode --cache --e4m3=kv"),
        *("--e4m3=kv --block-descales", "--set softmax=paper", "--set softmax=vector", "--set max=lazy,exp2_poly=1"),
    ),
    "backward": (
        *("--causal --deterministic", "--softcap 9 --bias-gradient", "--causal --dtype fp16"),
        *("--causal --head-dim 64", "--causal --head-dim 256"),
    ),
}
OTHERS = (
    *("--quantize --causal", "--quantize --softcap 9", "--e4m3 --causal --window 9", "--e4m3 --set max=lazy"),
    *("--e4m3 --shape decode --page-size 16", "--pass merge", "--dtype fp16 --set family=ampere,max=surrogate"),
    *(f"--arch {arch} --dtype fp16 --causal --pass {way}" for arch in (75, 80, 120) for way in OF_ONE_PASS),
)
COSTLY = ("HMMA", "HGMMA", "QGMMA", "MUFU", "LDG", "LDS", "LDSM", "STS", "LDL", "STL", "SHFL", "BAR", "WARPGROUP")


def tuned_kernels():
    for key, family in re.findall(r"^(arch=.*) ; (family=\w+)", (ROOT / "generated/tuning.txt").read_text(), re.M):
        key = key.replace("e4m3_kv=1", "e4m3=kv").replace("_dim", "-dim")
        yield " ".join("--" + re.sub("=1$", "", word) for word in key.split()) + f" --set {family}"


def kernels():
    yield from tuned_kernels()
    for way, own in OF_ONE_PASS.items():
        for family in ("hopper", "ampere"):
            yield from (f"--pass {way} --set family={family} {options}".strip() for options in FEATURES + own)
    yield from OTHERS


class Build(NamedTuple):
    plan: str
    cubin: Path

    @property
    def schedule(self):
        return set(re.findall(r"^  (\w+=\S+)", self.plan, re.M))

    @property
    def record(self):
        """Without the size of all the parameters, since each kernel's own is compared."""
        return re.sub(r"params bytes=\d+", "", self.plan.partition("launch record")[2])


def build(tree, options):
    environment = os.environ | {
        "FLASHT_TEMPLATES": f"{tree}/templates",
        "FLASHT_TUNING": f"{tree}/generated/tuning.txt",
    }

    def emit(*more):
        command = [ROOT / "build/flasht", "emit", *options.split(), *more]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(result.stderr.strip())
        return result.stdout

    cubin = CUBINS / f"{hashlib.sha256(emit().encode()).hexdigest()[:32]}.cubin"
    if not cubin.exists():
        emit("--cubin", "-o", cubin)
    return Build(emit("--plan"), cubin)


def costs(cubin):
    """Figures of which less is better."""
    loop = main_loop(cubin)
    found = Counter(opcode(instruction) for instruction in loop)
    figures = {"instructions": len(loop), **{name: found[name] for name in COSTLY}}
    return figures | {"exposed exponentials": int(not exponentials_are_hidden(loop))}


def judge(old, new):
    """Returns the verdict and its reasons."""
    before, after = read_kernels(old.cubin), read_kernels(new.cubin)
    if changed := sorted(new.schedule - old.schedule):
        return "rescheduled", " ".join(changed)
    if old.record != new.record:
        return "WORSE", "its launch record differs"
    differing = [name for name in after if before[name] != after[name]]
    if not differing:
        return "identical", ""
    figures = {f"{name}'s stack": (before[name].stack_bytes, after[name].stack_bytes) for name in differing}
    figures |= {f"{name}'s parameters": (before[name].param_bytes, after[name].param_bytes) for name in differing}
    if any(re.match("flasht_(for|back)ward", name) for name in differing):
        old_costs, new_costs = costs(old.cubin), costs(new.cubin)
        figures |= {f"the loop's {name}": (old_costs[name], new_costs[name]) for name in new_costs}
    reasons = [f"{name} {was} -> {now}" for name, (was, now) in figures.items() if was != now]
    for name in differing:
        was, now = before[name], after[name]
        reasons.append(f"{name} {len(now.code) // 16 - len(was.code) // 16:+} instructions")
        reasons += [f"registers {was.registers} -> {now.registers}"] * (was.registers != now.registers)
    worse = any(now > was for was, now in figures.values())
    return "WORSE" if worse else "no worse", re.sub(r"flasht_((for|back)ward)\w*", r"\1", ", ".join(reasons))


def main():
    parser = argparse.ArgumentParser(prog="./dev same-code", description=__doc__)
    parser.add_argument("revision")
    parser.add_argument(
        "pattern", nargs="?", default="", help="a regular expression that picks kernels by their options"
    )
    given = parser.parse_args()
    chosen = [options for options in kernels() if re.search(given.pattern, options)]
    if not chosen:
        sys.exit(f"no kernel's options match '{given.pattern}'")
    archive = subprocess.run(
        ["git", "archive", given.revision, "templates", "generated"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        sys.exit(archive.stderr.decode().strip())
    CUBINS.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as old_tree, ThreadPoolExecutor(os.cpu_count()) as pool:
        subprocess.run(["tar", "-xC", old_tree], input=archive.stdout, check=True)

        def compare(options):
            try:
                verdict, reasons = judge(build(old_tree, options), build(ROOT, options))
            except RuntimeError as error:
                verdict, reasons = "FAILED", str(error)
            if verdict != "identical":
                print(f"{verdict}: {options}\n    {reasons}", flush=True)
            return verdict

        verdicts = Counter(pool.map(compare, chosen))
    print(", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()))
    sys.exit(verdicts["WORSE"] + verdicts["FAILED"] > 0)


if __name__ == "__main__":
    main()
