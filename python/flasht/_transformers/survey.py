"""Finds out how a model computes attention from its classes, since its layers are not built when it must choose."""

import re
from collections.abc import Iterable
from functools import cache
from types import FunctionType
from typing import NamedTuple

from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from flasht._transformers import bytecode

FLASH_QUESTION = "is_flash_attention_requested"

_FRAMEWORK = {*PreTrainedModel.__mro__, *GenerationMixin.__mro__}
_SOFTMAXES = {"softmax", "Softmax", "scaled_dot_product_attention"}


class Survey(NamedTuple):
    calls_interface: bool  # some layer calls the registered attention function
    has_own_attention: bool  # some layer does the work itself
    rewrites_mask: bool  # a calling layer makes its own mask from the one that it gets
    needs_builtin_name: bool  # its code works only under transformers' own implementations
    ragged_towers: frozenset[str]  # files that ask FLASH_QUESTION only to learn whether they may make one ragged call


def _methods(owner: type) -> list[FunctionType]:
    # _init_weights names the layers of every model in its file.
    return [method for method in bytecode.methods(owner) if method.__name__ != "_init_weights"]


def _is_layer(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _reachable_code(roots: Iterable[type], config_type: type) -> dict[object, list[FunctionType]]:
    """The functions of each class and helper that the roots name, short of models with a config of their own."""
    found: dict[object, list[FunctionType]] = {}
    pending: list[object] = [base for root in roots for base in root.__mro__]
    while pending:
        owner = pending.pop()
        if owner in found or owner in _FRAMEWORK or not isinstance(owner, (type, FunctionType)):
            continue
        found[owner] = _methods(owner) if isinstance(owner, type) else [owner]
        named: list[object] = list(filter(_is_layer, vars(owner).values()))
        for function in found[owner]:
            for value in bytecode.used_globals(function):
                named += value.values() if type(value) is dict else [value]
        for value in named:
            if isinstance(value, FunctionType) and value.__module__ == owner.__module__:
                pending.append(value)
            elif isinstance(value, type) and _is_layer(value):
                config_class = getattr(value, "config_class", None) or object
                pending += value.__mro__ if issubclass(config_type, config_class) else ()
    return found


def _needs_builtin_name(function: FunctionType) -> bool:
    if "_attn_implementation" not in bytecode.names(function):
        return False
    if any(type(value) is dict and _is_layer(value.get("eager")) for value in bytecode.used_globals(function)):
        return True  # it looks its layer's class up by name
    # A sparse model masks for these two only, and takes any other name for its own kernel. Of what such kernels are
    # given, only `indices` comes with the rest of the mask.
    groups = (set(group) for group in bytecode.constants(function) if isinstance(group, (tuple, frozenset)))
    return {"eager", "sdpa"} in groups and "indices" not in bytecode.strings(function)


def _ragged_towers(functions: list[FunctionType]) -> frozenset[str]:
    askers = [
        function for function in functions if FLASH_QUESTION in bytecode.names(function) & function.__globals__.keys()
    ]
    are_ragged = all("cu_seqlens" in function.__code__.co_varnames for function in askers)
    return frozenset(function.__module__ for function in askers if are_ragged)


@cache
def survey(models: frozenset[type], config_type: type) -> Survey:
    code = _reachable_code(models, config_type)
    callers = {owner for owner, functions in code.items() if any(map(bytecode.calls_attention_interface, functions))}
    others = [
        owner
        for owner in code.keys() - callers
        if isinstance(owner, type) and _is_layer(owner) and re.search("Attention|Attn", owner.__name__)
    ]
    if callers:  # then such a class may only wrap a caller, or be linear attention, which takes another mask
        others = [owner for owner in others if any(_SOFTMAXES & bytecode.names(method) for method in code[owner])]
    needs_builtin_name = any(_needs_builtin_name(function) for functions in code.values() for function in functions)
    rewrites_mask = any("mask" in name for owner in callers if _is_layer(owner) for name in vars(owner))
    towers = _ragged_towers([function for functions in code.values() for function in functions])
    return Survey(bool(callers), bool(others), rewrites_mask, needs_builtin_name, towers)
