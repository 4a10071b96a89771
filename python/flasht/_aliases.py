"""Makes `import flash_attn` resolve to FlashT."""

import importlib
import importlib.metadata
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flasht._library import FlashTError

_SUBMODULES = ("", ".flash_attn_interface", ".bert_padding", ".layers", ".layers.rotary")
_ALIASES = {f"flash_attn{name}": f"flasht.flash_attn{name}" for name in _SUBMODULES} | {
    "flash_attn_interface": "flasht.flash_attn_3"
}


class _Distribution(importlib.metadata.Distribution):
    """For libraries that ask which version is installed before they import it."""

    def read_text(self, filename: str) -> str | None:
        version = sys.modules["flash_attn"].__version__
        return {"METADATA": f"Name: flash_attn\nVersion: {version}\n", "top_level.txt": "flash_attn\n"}.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parent / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, *_: object, **__: object) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        name = getattr(context, "name", None)
        if name is None or name.lower().replace("-", "_") == "flash_attn":
            yield _Distribution()


def install_as_flash_attn() -> None:
    """From now on, `flash_attn` and FlashAttention-3's `flash_attn_interface` are FlashT's, in this process."""
    modules = {alias: importlib.import_module(name) for alias, name in _ALIASES.items()}
    for alias, module in modules.items():
        if sys.modules.get(alias) not in (None, module):
            raise FlashTError(f"{alias} is already imported: call install_as_flash_attn() before anything imports it")
    sys.modules.update(modules)
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
