"""Builds masks with transformers' functions, and keeps packed documents apart where it would not."""

import inspect
import threading
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from flasht import UnsupportedError
from flasht._transformers import sequences
from flasht._transformers.names import NAMES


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


def boolean_mask(*arguments: Any, **keywords: Any) -> Tensor | None:
    # Such a model's layers do not say that they are causal, even when it asks for a causal mask.
    if getattr(keywords.get("config"), "use_bidirectional_attention", None) is True:
        keywords["allow_is_causal_skip"] = False
    mask = sdpa_mask(*arguments, **keywords)
    if mask is not None:
        sequences.share_between_layers(mask)
    return mask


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
        result = preprocess(*arguments, **keywords)
        given = dict(zip(parameters, arguments, strict=False)) | keywords
        config, position_ids = given["config"], given.get("position_ids")
        mask_is_finished, padding_mask, _, *sizes = result
        ours = config._attn_implementation in NAMES or config is _call().config
        if not ours or mask_is_finished or position_ids is None:
            return result
        if (config is _call().config and not _call().gave_positions) or (
            given[cache_name] is None and padding_mask is None
        ):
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
