"""Learns what one of transformers' mask functions means, by marking each as its factory makes it."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from transformers import masking_utils

# Each condition that a visible score must meet, by name, with its arguments.
Rule = dict[str, tuple[Any, ...]]
MaskFunction = Callable[..., Any]

_CONDITIONS = {
    "sliding_window_overlay": "window",
    "sliding_window_bidirectional_overlay": "window on both sides",
    "chunked_overlay": "chunks",
    "packed_sequence_mask_function": "documents",
}


def rule_of(function: MaskFunction) -> Rule | None:
    """There is none for a function that has any other part."""
    if function is masking_utils.causal_mask_function:
        return {"causal": ()}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    return getattr(function, "flasht_rule", None)


def _of_all(*functions: MaskFunction) -> Rule | None:
    joined: Rule = {}
    for function in functions:
        rule = rule_of(function)
        if rule is None or any([name in joined for name in rule]):
            return None
        joined.update(rule)
    return joined


def _by_position(function: MaskFunction, position_ids: Any) -> Rule | None:
    rule = rule_of(function)
    return None if rule is None or "documents" in rule else {**rule, "positions": (position_ids,)}


def _marking(factory: Callable[..., MaskFunction], describe: Callable[..., Rule | None]) -> Callable[..., MaskFunction]:
    @wraps(factory)
    def wrapper(*arguments: Any, **keywords: Any) -> MaskFunction:
        function: Any = factory(*arguments, **keywords)
        function.flasht_rule = None if keywords else describe(*arguments)
        return function

    return wrapper


def _condition(name: str) -> Callable[..., Rule]:
    return lambda *arguments: {name: arguments}


def mark_mask_functions() -> None:
    """The functions themselves stay as they are, for every implementation."""
    describers: dict[str, Callable[..., Rule | None]] = {name: _condition(word) for name, word in _CONDITIONS.items()}
    describers |= {"and_masks": _of_all, "remap_positions_for_packed_sequence": _by_position}
    for name in describers.keys() & vars(masking_utils):
        setattr(masking_utils, name, _marking(getattr(masking_utils, name), describers[name]))
