"""The `flasht` command: the C program, with the NVRTC from this environment's wheels."""

import os
import sys
from pathlib import Path

from flasht import _nvrtc


def main() -> None:
    program, nvrtc = Path(__file__).with_name("flasht"), _nvrtc.find(None)
    if nvrtc and not os.environ.get("FLASHT_NVRTC"):
        os.environ["FLASHT_NVRTC"] = str(nvrtc)
    try:
        os.execv(program, ["flasht", *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"flasht: cannot run {program}: {error.strerror}; in a checkout, use build/flasht")


if __name__ == "__main__":
    main()
