"""Describes or builds masks with transformers' functions, and keeps packed documents apart where it would not."""

import inspect
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, prepare_padding_mask, sdpa_mask

from flasht import UnsupportedError
from flasht._mods import Mod
from flasht._transformers import sequences
from flasht._transformers.names import NAMES
from flasht._transformers.patterns import DescribedMask, Pattern
from flasht._transformers.rules import Rule, rule_of


class _Call:
    """The call in progress of a model that asked for FlashT."""

    def __init__(self) -> None:
        self.config: object = None
        self.gave_positions = True


class _ThreadsCall(_Call, threading.local):
    pass


# The compiler does not follow writes to a thread-local object.
_threads_call, _compiled_call = _ThreadsCall(), _Call()


def _call() -> _Call:
    return _compiled_call if torch.compiler.is_compiling() else _threads_call


def begin_call(config: object, gave_positions: bool) -> None:
    """Positions that a model counts for itself are never packed, so reading them would be a needless wait."""
    _call().config, _call().gave_positions = config, gave_positions


def end_call() -> None:
    _call().config = _compiled_call.config = None


def _hides_causality(keywords: dict[str, Any]) -> bool:
    """Such a model's layers do not say that they are causal, even when it asks for a causal mask."""
    return getattr(keywords.get("config"), "use_bidirectional_attention", None) is True


def _built_mask(*arguments: Any, **keywords: Any) -> Tensor | None:
    if _hides_causality(keywords):
        keywords["allow_is_causal_skip"] = False
    mask = sdpa_mask(*arguments, **keywords)
    if mask is not None:
        sequences.share_between_layers(mask)
    return mask


def _window(rule: Rule) -> tuple[int, int]:
    if "window on both sides" in rule:
        return rule["window on both sides"] * 2
    return (rule["window"][0] - 1 if "window" in rule else -1), -1


def _groups(rule: Rule, first_key: int, keys: int) -> Tensor | None:
    """Numbers that are equal just where tokens share their document and their chunk."""
    documents = rule["documents"][0] if "documents" in rule else None
    if "chunks" not in rule:
        return documents
    size, left_padding = rule["chunks"]
    places = rule["positions"][0] if "positions" in rule else torch.arange(keys, device=left_padding.device) + first_key
    chunks = (places - left_padding[:, None]) // size
    return chunks if documents is None else chunks + (documents << 32)


def _pattern(rule: Rule, queries: int, keys: int, first_key: int, padding: Tensor | None) -> Pattern:
    if padding is not None:
        padding = padding[:, first_key : first_key + keys]
        padding = None if not sequences.is_tracing(padding) and padding.all() else padding
    pattern = Pattern(keys, "causal" in rule, _window(rule), padding)
    if (groups := _groups(rule, first_key, keys)) is not None:
        pattern.cut(groups, queries, min(rule["chunks"][0], keys) if "chunks" in rule else keys)
    return pattern


def _pattern_of_call(rule: Rule, sizes: dict[str, Any]) -> Pattern | None:
    """There is none if the queries are not the last of the keys in use."""
    queries, slots = sizes["q_length"], sizes["kv_length"]
    first_query, first_key = sizes.get("q_offset", 0), sizes.get("kv_offset", 0)
    if any([isinstance(first, Tensor) and sequences.is_tracing(first) for first in (first_query, first_key)]):
        return None
    first_query, first_key = (int(x) if isinstance(x, Tensor) else x for x in (first_query, first_key))
    keys = first_query - first_key + queries if rule else slots
    if rule and not (queries <= keys <= slots and ("causal" in rule or keys == slots)):
        return None
    return _pattern(rule, queries, keys, first_key, prepare_padding_mask(sizes.get("attention_mask"), slots, first_key))


def _pattern_as_mod(function: Callable[..., Any], sizes: dict[str, Any]) -> Pattern | None:
    """There is none if the function does something that a mod cannot."""
    if torch.compiler.is_compiling():
        return None
    slots, first_query, first_key = sizes["kv_length"], sizes.get("q_offset", 0), sizes.get("kv_offset", 0)
    padding = prepare_padding_mask(sizes.get("attention_mask"), slots, first_key)
    if any(isinstance(x, Tensor) and sequences.is_tracing(x) for x in (first_query, first_key, padding)):
        return None
    pattern = _pattern({}, sizes["q_length"], slots, int(first_key), padding)
    try:
        # transformers asks the function of head 0 alone.
        pattern.mask_mod = Mod(
            lambda b, _, i, j: function(b, b.new_zeros(()), i + int(first_query), j + int(first_key)).bool(), "mask"
        )
    except (UnsupportedError, TypeError, AttributeError):
        return None
    return pattern


def _layers_know_it_all(pattern: Pattern, keywords: dict[str, Any]) -> bool:
    if (
        pattern.key_mask is not None
        or pattern.offsets
        or pattern.mask_mod is not None
        or 0 <= pattern.window[0] < pattern.keys
    ):
        return False
    if not pattern.causal:
        return keywords.get("allow_is_bidirectional_skip", False)
    may_skip = keywords.get("allow_is_causal_skip", True) and not _hides_causality(keywords)
    return may_skip and keywords["q_length"] == keywords["kv_length"]


def boolean_mask(*arguments: Any, **keywords: Any) -> Tensor | None:
    """A single query's mask is as small as any description of it."""
    if arguments or keywords["q_length"] == 1:
        return _built_mask(*arguments, **keywords)
    function = keywords.get("mask_function", causal_mask_function)
    rule = rule_of(function)
    if rule is None or ("positions" in rule and "documents" not in rule):
        pattern = _pattern_as_mod(function, keywords)
    else:
        pattern = _pattern_of_call(rule, keywords)
    if pattern is None:
        return _built_mask(**keywords)
    if _layers_know_it_all(pattern, keywords):
        return None
    shape = keywords["batch_size"], 1, keywords["q_length"], keywords["kv_length"]
    never_none = {**keywords, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    return DescribedMask.of(pattern, shape, keywords.get("device", "cpu"), lambda: _built_mask(**never_none))


def _documents(position_ids: Tensor, padding_mask: Tensor | None) -> Tensor | None:
    """Numbers each token's document, or gives None if no row is known to hold two.

    As under flash_attention_2, one starts at each lowest position, unless the batch has padding, whose positions are
    arbitrary.
    """
    starts = position_ids == position_ids.amin(-1, keepdim=True)
    if padding_mask is not None:
        starts = starts & padding_mask.all().to(starts.device)
    return starts.cumsum(-1) if sequences.is_tracing(starts) or starts[:, 1:].any() else None


def separating_documents(preprocess: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Wraps masking_utils._preprocess_mask_arguments, which looks for documents only without a cache or a mask."""
    parameters = list(inspect.signature(preprocess).parameters)
    cache_name = "cache" if "cache" in parameters else "past_key_values"

    @wraps(preprocess)
    def wrapper(*arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        given = dict(zip(parameters, arguments, strict=False)) | keywords
        config, position_ids = given["config"], given.get("position_ids")
        if config is _call().config and not _call().gave_positions:
            return preprocess(**given | {"position_ids": None})  # it would wait for the GPU to find no documents
        result = preprocess(*arguments, **keywords)
        mask_is_finished, padding_mask, _, *sizes = result
        ours = config._attn_implementation in NAMES or config is _call().config
        if not ours or mask_is_finished or position_ids is None:
            return result
        if given[cache_name] is None and padding_mask is None:
            return result
        batch, length = given[parameters[1]].shape[:2]
        if length == 1 or position_ids.dim() != 2 or position_ids.shape[1] != length:
            return result
        documents = _documents(position_ids.expand(batch, -1), padding_mask)
        if documents is None:
            return result
        uncached = preprocess(**given | {cache_name: None, "attention_mask": None, "position_ids": None})
        if all(not torch.is_tensor(size) and size == plain for size, plain in zip(sizes, uncached[3:], strict=True)):
            return mask_is_finished, padding_mask, documents, *sizes
        if sequences.is_tracing(documents):
            return result
        raise UnsupportedError(
            f"position_ids pack several documents into a row of model type {config.model_type!r}, but the cache is "
            "static or holds earlier tokens: pass no cache, or give each document its own row"
        )

    return wrapper
