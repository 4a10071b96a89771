"""Decides what becomes of the keywords that the attention function does not name.

A model hands every keyword that it does not consume down to its attention function, so most are only passing by.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from types import FunctionType

import torch

from flasht import UnsupportedError
from flasht._transformers import bytecode

# Inputs of the loss, the cache and other kinds of layer, and those that tokenizers add for any model.
_FOR_OTHERS = (
    *("num_items_in_batch", "shift_labels", "cache_position", "use_cache", "seq_idx"),
    *("token_type_ids", "mm_token_type_ids"),
    *("read_index", "write_index", "logits_indices", "logits_processor_args"),  # of continuous batching
)
_REMEDY = 'use attn_implementation="eager"'


def _describe(module: torch.nn.Module) -> str:
    model_type = getattr(getattr(module, "config", None), "model_type", None)
    return f"model type {model_type!r}" if model_type else type(module).__name__


def refuse_attention_weights(output_attentions: object, module: torch.nn.Module) -> None:
    if output_attentions:
        raise UnsupportedError(
            f"output_attentions is set for {_describe(module)}, but FlashT never stores attention weights: {_REMEDY}"
        )


def _functions_in(file: str) -> list[FunctionType]:
    members = list(getattr(sys.modules.get(file), "__dict__", {}).values())
    classes = (member for member in members if isinstance(member, type) and member.__module__ == file)
    functions = (member for member in members if isinstance(member, FunctionType) and member.__module__ == file)
    return [*functions, *(method for owner in classes for method in bytecode.methods(owner))]


def _subclasses(base: type) -> Iterator[type]:
    for subclass in base.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


@cache
def _meant_for_attention(file: str) -> frozenset[str]:
    """What the file's layers pass to an attention function by name, and what its eager one takes."""
    found: set[str] = set()
    for function in _functions_in(file):
        if bytecode.calls_attention_interface(function):
            found |= bytecode.strings(function) - bytecode.parameters(function)
        elif function.__name__.endswith("eager_attention_forward"):
            found |= bytecode.parameters(function)
    return frozenset(found)


@cache
def _meant_for_a_model(file: str, name: str) -> bool:
    """Whether the file uses the name, or a model that may wrap its layers takes it."""
    from transformers import PreTrainedModel

    if any(name in bytecode.parameters(function) | bytecode.strings(function) for function in _functions_in(file)):
        return True
    forwards = (
        inspect.unwrap(vars(model)["forward"]) for model in _subclasses(PreTrainedModel) if "forward" in vars(model)
    )
    return any(isinstance(forward, FunctionType) and name in bytecode.parameters(forward) for forward in forwards)


@torch.compiler.assume_constant_result  # type: ignore[misc]
def _is_passing_by(file: str, name: str, is_tensor: bool) -> bool:
    return name not in _meant_for_attention(file) and (not is_tensor or _meant_for_a_model(file, name))


def refuse_unknown(keywords: Mapping[str, object], module: torch.nn.Module) -> None:
    for name, value in keywords.items():
        if value is None or value is False or name in _FOR_OTHERS:
            continue
        items = value if isinstance(value, (tuple, list)) else (value,)
        if not _is_passing_by(type(module).__module__, name, any(torch.is_tensor(item) for item in items)):
            raise UnsupportedError(
                f"the attention of {_describe(module)} was given {name!r}, which FlashT does not know: "
                f"leave it out, or {_REMEDY}"
            )
