"""Latent attention (MLA), for the requests that read the cache as it is. latent_prefill.py has the long prompts."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

import flasht
from flasht_vllm.latent_prefill import LatentPrefill
from flasht_vllm.steps import CACHE_DTYPES, Requests, SharedPlan, as_stored, most_requests, refuse_what_cannot_be_served


class LatentBackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = CACHE_DTYPES

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["LatentImpl"]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type["LatentBuilder"]:
        return LatentBuilder


@dataclass
class Decoding(MLACommonDecodeMetadata):
    requests: Requests
    plan: SharedPlan


class LatentImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        config = get_current_vllm_config()
        refuse_what_cannot_be_served(config)
        self.supports_quant_query_input = False
        # The layer chooses its backend for prompts next, so one flag chooses both.
        prefill = MLAPrefillBackendEnum.CUSTOM
        if config.attention_config.mla_prefill_backend is None and prefill.get_class() is LatentPrefill:
            config.attention_config.mla_prefill_backend = prefill

    def cache_call(
        self, layer: Any, q: tuple[Tensor, Tensor], kv_cache: Tensor, requests: Requests
    ) -> tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any]]:
        rows = as_stored(kv_cache).unsqueeze(2)
        descales = (None, layer._k_scale, layer._k_scale) if rows.element_size() == 1 else None
        keywords = {**requests.keywords(), "qv": q[0], "causal": True, "scale": self.scale, "descales": descales}
        return (q[1], rows, rows[..., : self.kv_lora_rank]), keywords

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], kv_c_and_k_pe_cache: Tensor, attn_metadata: MLACommonMetadata, layer: Any
    ) -> tuple[Tensor, None]:
        decoding = attn_metadata.decode
        rows, keywords = self.cache_call(layer, q, kv_c_and_k_pe_cache, decoding.requests)
        return flasht.cached_attention(*rows, plan=decoding.plan.for_layer(layer), **keywords), None


class LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = 128  # tokens; a longer prompt costs less with its keys and values expanded

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        """vLLM's warm-up runs few shapes of attention, so every kernel is prepared here."""
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._plan = SharedPlan()
        requests = most_requests(vllm_config, kv_cache_spec.block_size, device)
        requests.max_query_len = self.reorder_batch_threshold
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        shape = (self.reorder_batch_threshold, layer.num_heads, layer.head_size)
        q = torch.empty(shape, dtype=vllm_config.model_config.dtype, device=device)
        kv_cache = q.new_empty(1, kv_cache_spec.block_size, layer.head_size, dtype=kv_cache_spec.dtype)
        parts = q[..., : layer.kv_lora_rank], q[..., layer.kv_lora_rank :]
        rows, keywords = layer.impl.cache_call(layer, parts, kv_cache, requests)
        flasht.prepare(*rows, **keywords)
        if isinstance(layer.prefill_backend, LatentPrefill):
            layer.prefill_backend.prepare(q.dtype, device)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        max_seq_len: int,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        num_decode_tokens: int,
        dcp_tot_seq_lens_device: Tensor | None,
    ) -> Decoding:
        self._plan.begin_step()
        longest = int(query_start_loc_cpu.diff().max())
        requests = Requests(query_start_loc_device, seq_lens_device, block_table_tensor, longest)
        return Decoding(block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, requests, self._plan)
