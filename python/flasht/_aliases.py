"""Makes `import flash_attn` resolve to FlashT, by putting the folder _stand_in on Python's path."""

import argparse
import importlib
import importlib.util
import os
import pkgutil
import sys
import sysconfig
from pathlib import Path
from types import ModuleType

from flasht._library import FlashTError

_FOLDER = Path(__file__).with_name("_stand_in")
_NAMES = ("flash_attn", "flash_attn_3", "flash_attn_interface")


def alias(name: str, target: str) -> ModuleType:
    """With every module below the target, so that none is loaded twice."""
    module = sys.modules[name] = importlib.import_module(target)
    for below in pkgutil.walk_packages(getattr(module, "__path__", ()), f"{target}."):
        sys.modules[name + below.name.removeprefix(target)] = importlib.import_module(below.name)
    return module


def _is_ours(file: str | None) -> bool:
    return file is not None and Path(file).is_relative_to(_FOLDER.parent)


def install_as_flash_attn() -> None:
    """From now on, flash-attn's modules are FlashT's, in this process and in those that it starts."""
    for name in _NAMES:
        if sys.modules.get(name) and not _is_ours(getattr(sys.modules[name], "__file__", None)):
            raise FlashTError(f"{name} is already imported: call install_as_flash_attn() before anything imports it")
    folder = str(_FOLDER)
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    inherited = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", folder)]
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *inherited])


def main() -> None:
    """The command `flasht-stand-in`. A .pth file puts the folder last, so it hides no package that comes later."""
    parser = argparse.ArgumentParser(description="Makes flash-attn's modules FlashT's, in this Python environment.")
    parser.add_argument("--remove", action="store_true", help="undo that")
    file, removes = Path(sysconfig.get_path("purelib"), "flasht-stand-in.pth"), parser.parse_args().remove
    for spec in () if removes else map(importlib.util.find_spec, _NAMES):
        if spec and not _is_ours(spec.origin):
            place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
            sys.exit(f"flasht-stand-in: a real {spec.name} is installed, at {place}: uninstall it first")
    try:
        if removes:
            file.unlink(missing_ok=True)
        else:
            file.write_text(f"{_FOLDER}\n")
    except OSError as error:
        sys.exit(f"flasht-stand-in: cannot write {file}: {error.strerror}; use a virtual environment")
    print(f"FlashT {'no longer stands' if removes else 'now stands'} in for {', '.join(_NAMES)}")
