"""The mask of models such as Gemma 3 and PaliGemma, in which an image's tokens also see its later ones."""

import torch
from torch import Tensor
from vllm.v1.attention.backend import CommonAttentionMetadata

import flasht
from flasht._mods import Mod
from flasht_vllm.steps import Requests


def seeing_up_to(last_keys: Tensor, requests: Requests) -> Mod:
    """Causal, but each token also sees the keys up to its entry of `last_keys`."""
    starts, lengths = requests.query_start_loc, requests.seq_lens

    def keeps(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        token = starts[b] + q_idx
        return kv_idx <= torch.maximum(lengths[b] - (starts[b + 1] - token), last_keys[token])

    return flasht.mod(keeps)


def image_mask(step: CommonAttentionMetadata, requests: Requests) -> Mod | None:
    """None if a causal mask serves the step. vLLM leaves out an image that a window must not cut short."""
    if not step.mm_req_doc_ranges or step.max_query_len == 1:
        return None
    starts, lengths = step.query_start_loc_cpu.tolist(), step.seq_lens_cpu_upper_bound.tolist()  # exact for prompts
    last_keys = torch.zeros(starts[-1], dtype=torch.int32)
    for request, images in step.mm_req_doc_ranges.items():
        tokens = last_keys[starts[request] : starts[request + 1]]
        cached = lengths[request] - len(tokens)
        for first, last in images:
            tokens[max(first - cached, 0) : max(last - cached, 0)].clamp_(min=last)
    return seeing_up_to(last_keys.to(requests.seq_lens.device), requests) if last_keys.any() else None
