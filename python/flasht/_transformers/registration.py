"""Connects FlashT to transformers.

Its two registries give no say when a model loads, and hide position_ids from a mask, so some of its functions are
wrapped as well. No wrapper changes another implementation.
"""

from functools import cache

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from flasht._transformers.flash_paths import allow_continuous_batching
from flasht._transformers.forward import additive_attention_forward, attention_forward
from flasht._transformers.loading import choosing_by_model
from flasht._transformers.masks import boolean_mask, separating_documents
from flasht._transformers.names import ADDITIVE, NAME
from flasht._transformers.rules import mark_mask_functions


@cache
def _wrap_once() -> None:
    for owner, name, wrapper in (
        (PreTrainedModel, "get_correct_attn_implementation", choosing_by_model),
        (masking_utils, "_preprocess_mask_arguments", separating_documents),
    ):
        setattr(owner, name, wrapper(getattr(owner, name)))
    mark_mask_functions()
    allow_continuous_batching()


def register() -> str:
    _wrap_once()
    AttentionInterface.register(NAME, attention_forward)
    AttentionMaskInterface.register(NAME, boolean_mask)
    AttentionInterface.register(ADDITIVE, additive_attention_forward)
    AttentionMaskInterface.register(ADDITIVE, masking_utils.eager_mask)
    return NAME
