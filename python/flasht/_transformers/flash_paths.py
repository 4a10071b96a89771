"""Lets FlashT take two paths that transformers keeps for names with "flash" in them, and no others."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import transformers
from packaging.version import Version

from flasht._transformers.names import NAME
from flasht._transformers.survey import FLASH_QUESTION

_LOADER = "lazy_import_flash_attention"
FIRST_TO_BATCH_CONTINUOUSLY = "5.27"  # earlier releases call attention through another interface


def _count_us_in(file: object, config_type: type = object) -> None:
    is_requested: Callable[..., bool] = getattr(file, FLASH_QUESTION)

    @wraps(is_requested)
    def wrapper(config: Any = None, requested_attention_implementation: str | None = None, **others: Any) -> bool:
        name = requested_attention_implementation if config is None else config._attn_implementation
        is_ours = name == NAME and isinstance(config, config_type)
        return is_ours or is_requested(config, requested_attention_implementation, **others)

    setattr(file, FLASH_QUESTION, wrapper)


@cache
def allow_ragged_tower(file: str, config_type: type) -> None:
    _count_us_in(sys.modules[file], config_type)


def allow_continuous_batching() -> None:
    if Version(transformers.__version__).release < Version(FIRST_TO_BATCH_CONTINUOUSLY).release:
        return
    from transformers.generation.continuous_batching import continuous_api, initialization

    for file in (continuous_api, initialization):
        _count_us_in(file)
    load = getattr(initialization, _LOADER)

    def load_unless_ours(name: str, *arguments: Any, **keywords: Any) -> Any:
        """Its caller only asks whether the third function exists, which would read a block table."""
        return ((None, None, True), None) if name == NAME else load(name, *arguments, **keywords)

    setattr(initialization, _LOADER, load_unless_ours)
