"""Attention whose cache holds keys and values."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import _custom_ops, envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.utils import get_kv_cache_layout

import flasht
from flasht._mods import Mod
from flasht_vllm.images import image_mask, seeing_up_to
from flasht_vllm.steps import CACHE_DTYPES, Requests, SharedPlan, as_stored, most_requests, refuse_what_cannot_be_served


class Backend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["Impl"]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type["Builder"]:
        return Builder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, cache_dtype_str: str = "auto"
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, 2 * head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        """Any order serves the kernels. These are the ones that vLLM's cache connectors expect."""
        axes = ["layer"] * include_num_layers_dimension + ["block", "head", "row", "column"]
        in_memory = {"NHD": "block layer row head column", "HND": "block head layer row column"}[get_kv_cache_layout()]
        return tuple(axes.index(axis) for axis in in_memory.split() if axis in axes)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= 512

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (AttentionType.DECODER, AttentionType.ENCODER_ONLY)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    supports_sliding_window = supports_non_causal = supports_sink
    supports_batch_invariance = supports_per_head_quant_scales = supports_sink

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return not envs.VLLM_BATCH_INVARIANT


@dataclass
class Metadata:
    num_actual_tokens: int
    requests: Requests
    causal: bool
    images: Mod | None
    plan: SharedPlan
    slot_mapping: Tensor


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        refuse_what_cannot_be_served(get_current_vllm_config())
        if kv_cache_dtype.startswith("fp8") and head_size % 16:
            raise ValueError(
                f"FlashT cannot serve an FP8 cache with heads of {head_size}: they must be a multiple of 16"
            )
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, float(scale)
        self.kv_cache_dtype, self.attn_type = kv_cache_dtype, attn_type
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self._reach = -1 if sliding_window is None else sliding_window - 1
        self._loaded_sinks = sinks
        self._options: dict[str, Any] = {
            "scale": self.scale,
            "softcap": float(logits_soft_cap or 0),
            "invariant": bool(envs.VLLM_BATCH_INVARIANT),
            "alibi_slopes": None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32),
            "sinks": None if sinks is None else torch.empty_like(sinks, dtype=torch.float32),
        }

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """The copy keeps its address when weights are loaded again, since graphs hold that."""
        if self._loaded_sinks is not None:
            self._options["sinks"].copy_(self._loaded_sinks.detach())

    def _keys_and_values(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        rows = kv_cache.transpose(1, 2)
        return rows[..., : self.head_size], rows[..., self.head_size :]

    def _mask(self, causal: bool) -> dict[str, Any]:
        return {"causal": causal, "window": (self._reach, -1 if causal else self._reach)}

    def _cache_call(
        self, layer: Any, kv_cache: Tensor, requests: Requests, causal: bool, images: Mod | None
    ) -> tuple[tuple[Tensor, Tensor], dict[str, Any]]:
        cache = self._keys_and_values(as_stored(kv_cache))
        descales = (None, layer._k_scale, layer._v_scale) if kv_cache.element_size() == 1 else None
        mask = {"window": (self._reach, -1), "mask_mod": images} if images and causal else self._mask(causal)
        return cache, {**requests.keywords(), **mask, **self._options, "descales": descales}

    def prepare(
        self, layer: Any, query: Tensor, kv_cache: Tensor, requests: Requests, causal: bool, images: Mod | None
    ) -> None:
        if self._options["alibi_slopes"] is not None:
            self._options["alibi_slopes"] = self._options["alibi_slopes"].to(query.device)
        if self.attn_type == AttentionType.ENCODER_ONLY:
            key = query[:, : self.num_kv_heads]
            flasht.prepare(query, key, key, cu_seqlens=requests.query_start_loc, **self._mask(False), **self._options)
        else:
            cache, keywords = self._cache_call(layer, kv_cache, requests, causal, images)
            flasht.prepare(query, *cache, **keywords)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:  # vLLM is measuring its memory
            return output.zero_()
        tokens, requests = attn_metadata.num_actual_tokens, attn_metadata.requests
        if self.attn_type == AttentionType.ENCODER_ONLY:
            keywords = {"cu_seqlens": requests.query_start_loc, "max_seqlen": requests.max_query_len, **self._options}
            keywords |= self._mask(False)
            flasht.attention(query[:tokens], key[:tokens], value[:tokens], out=output[:tokens], **keywords)
        else:
            cache, keywords = self._cache_call(layer, kv_cache, requests, attn_metadata.causal, attn_metadata.images)
            plan = attn_metadata.plan.for_layer(layer)
            flasht.cached_attention(query[:tokens], *cache, out=output[:tokens], plan=plan, **keywords)
        return output

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.attn_type != AttentionType.ENCODER_ONLY:
            cache, scales = self._keys_and_values(kv_cache), (layer._k_scale, layer._v_scale)
            _custom_ops.reshape_and_cache_flash(key, value, *cache, slot_mapping, self.kv_cache_dtype, *scales)


class Builder(AttentionMetadataBuilder):
    @classmethod
    def get_cudagraph_support(cls, vllm_config: VllmConfig, kv_cache_spec: Any) -> AttentionCGSupport:
        """A step with images takes other kernels than the captured ones."""
        has_images = vllm_config.model_config.is_mm_prefix_lm
        return AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE if has_images else AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        """vLLM's warm-up runs few shapes of attention, so every kernel is prepared here."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._plan, self._block_size = SharedPlan(), kv_cache_spec.block_size
        requests = most_requests(vllm_config, kv_cache_spec.block_size, device)
        for name in layer_names:
            layer = vllm_config.compilation_config.static_forward_context[name]
            heads, kv_heads, columns = layer.impl.num_heads, layer.impl.num_kv_heads, layer.impl.head_size
            query = torch.empty(requests.max_query_len, heads, columns, dtype=layer.dtype, device=device)
            block = Backend.get_kv_cache_shape(1, kv_cache_spec.block_size, kv_heads, columns)
            kv_cache = query.new_empty(block, dtype=layer.kv_cache_torch_dtype)
            for causal in {True, not vllm_config.attention_config.use_non_causal}:
                layer.impl.prepare(layer, query, kv_cache, requests, causal, None)
            if vllm_config.model_config.is_mm_prefix_lm:
                images = seeing_up_to(torch.empty_like(requests.seq_lens), requests)
                layer.impl.prepare(layer, query, kv_cache, requests, True, images)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Metadata:
        step = common_attn_metadata
        if isinstance(step.causal, Tensor):
            raise ValueError("FlashT cannot serve requests that are causal one by one")
        self._plan.begin_step()
        batch = step.query_start_loc.shape[0] - 1
        requests = Requests(
            step.query_start_loc, step.seq_lens[:batch], step.block_table_tensor[:batch], step.max_query_len
        )
        if images := image_mask(step, requests):  # its lists of tiles are as long as the table is wide
            requests.block_table = requests.block_table[:, : -(-step.max_seq_len // self._block_size)]
        return Metadata(step.num_actual_tokens, requests, bool(step.causal), images, self._plan, step.slot_mapping)
