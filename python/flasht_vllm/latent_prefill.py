"""A latent model's long prompts, whose keys and values vLLM has expanded to one for each head."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

import flasht

# Any that reach every shape class.
_PREPARED_ROWS = 8192


class LatentPrefill(MLAPrefillBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    def prepare(self, dtype: torch.dtype, device: torch.device) -> None:
        k = torch.empty(_PREPARED_ROWS, 1, self.qk_nope_head_dim + self.qk_rope_head_dim, dtype=dtype, device=device)
        v, offsets = k.new_empty(_PREPARED_ROWS, 1, self.v_head_dim), k.new_empty(2, dtype=torch.int32)
        for causal in (False, True):
            flasht.prepare(k, k, v, causal=causal, cu_seqlens=offsets)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        prompts = self._prefill_metadata
        options: dict[str, Any] = {"cu_seqlens": prompts.query_start_loc, "max_seqlen": prompts.max_query_len}
        options |= {"return_lse": return_softmax_lse, "out": out}
        return flasht.attention(q, k, v, True, self.scale, **options)

    def run_prefill_context_chunk(self, chunk_idx: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        prompts, context = self._prefill_metadata, self._prefill_metadata.chunked_context
        offsets = prompts.query_start_loc, context.cu_seq_lens[chunk_idx]
        longest = prompts.max_query_len, context.max_seq_lens[chunk_idx]
        return flasht.attention(q, k, v, False, self.scale, return_lse=True, cu_seqlens=offsets, max_seqlen=longest)
