"""Chooses, as a model loads or changes its implementation, the one under which it is right."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from flasht import UnsupportedError
from flasht._transformers import masks
from flasht._transformers.flash_paths import FIRST_TO_BATCH_CONTINUOUSLY, allow_ragged_tower
from flasht._transformers.keywords import refuse_attention_weights
from flasht._transformers.names import ADDITIVE, NAME, NAMES
from flasht._transformers.survey import survey


def _begin_call(model: PreTrainedModel, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    masks.begin_call(model.config, len(arguments) > 1 or keywords.get("position_ids") is not None)


def _begin_call_of_flasht(model: PreTrainedModel, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    if model.config._attn_implementation in NAMES:
        # Not every model hands this keyword on to its layers.
        refuse_attention_weights(keywords.get("output_attentions"), model)
        _begin_call(model, arguments, keywords)


def _end_call(model: PreTrainedModel, arguments: tuple[Any, ...], output: Any) -> None:
    masks.end_call()


def _watch_calls(model: PreTrainedModel, begin: Callable[..., None]) -> None:
    if _end_call not in model._forward_hooks.values():
        model.register_forward_pre_hook(begin, with_kwargs=True)
        model.register_forward_hook(_end_call, always_call=True)


def _make_parts_additive(config: PreTrainedConfig) -> None:
    """A part that is a model of its own then chooses again; plain layers cannot."""
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            if part._attn_implementation == NAME:
                part._attn_implementation_internal = ADDITIVE
            _make_parts_additive(part)


def _choose(model: PreTrainedModel, get_implementation: Callable[..., str]) -> str:
    config = model.config
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    sharers = [part for part in parts if part.config is config]
    config_type: type = type(config)
    found = survey(frozenset(map(type, sharers)), config_type)
    # A built model hands its choice down to its other parts, which may well call FlashT.
    if found.needs_builtin_name or (found.has_own_attention and not found.calls_interface and parts == sharers):
        default = "eager" if found.needs_builtin_name else get_implementation(model, None, is_init_check=True)
        warnings.warn(
            f"FlashT cannot replace the attention code of model type {config.model_type or type(model).__name__!r}, "
            f"which runs as it does with attn_implementation={default!r}",
            stacklevel=1,
        )
        _make_parts_additive(config)
        _watch_calls(model, _begin_call)
        return default
    if found.calls_interface:
        for part in sharers:
            _watch_calls(part, _begin_call_of_flasht)
    # Either flag promises that layers state is_causal truly, so that a plain causal mask need not be built.
    if (model._supports_sdpa or model._supports_flash_attn) and not (found.has_own_attention or found.rewrites_mask):
        for file in found.ragged_towers:
            allow_ragged_tower(file, config_type)
        return NAME
    _make_parts_additive(config)
    return ADDITIVE


def choosing_by_model(get_implementation: Callable[..., str]) -> Callable[..., str]:
    """Wraps PreTrainedModel.get_correct_attn_implementation."""

    @wraps(get_implementation)
    def wrapper(model: PreTrainedModel, requested_attention: str | None, *arguments: Any, **keywords: Any) -> str:
        if requested_attention in [f"paged|{name}" for name in NAMES]:
            raise UnsupportedError(
                f"continuous batching needs transformers {FIRST_TO_BATCH_CONTINUOUSLY} or later, and the name {NAME!r}"
            )
        name = get_implementation(model, requested_attention, *arguments, **keywords)
        return _choose(model, get_implementation) if name in NAMES else name

    return wrapper
