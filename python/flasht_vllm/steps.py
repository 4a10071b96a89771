"""What both kinds of attention do with an engine's steps."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.logger import init_logger

import flasht

CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

_logger = init_logger("vllm.flasht")


class SharedPlan:
    """The plan of a group of layers."""

    def __init__(self) -> None:
        self._plan = flasht.Plan()
        self._users: set[int] = set()

    def begin_step(self) -> None:
        self._reset()
        try:
            flasht.check()
        except flasht.InvalidError as mistake:  # the other requests are sound, so the engine goes on
            _logger.error("FlashT: %s", mistake)

    def for_layer(self, layer: object) -> flasht.Plan:
        """A layer that comes again begins another pass, such as the capture after a warm-up."""
        if id(layer) in self._users:
            self._reset()
        self._users.add(id(layer))
        return self._plan

    def _reset(self) -> None:
        self._plan.reset()
        self._users.clear()


@dataclass
class Requests:
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    max_query_len: int

    def keywords(self) -> dict[str, Any]:
        return {
            "cache_seqlens": self.seq_lens,
            "page_table": self.block_table,
            "cu_seqlens": self.query_start_loc,
            "max_seqlen": self.max_query_len,
        }


def most_requests(config: VllmConfig, block_size: int, device: torch.device) -> Requests:
    """Only their sizes count."""
    batch, pages = config.scheduler_config.max_num_seqs, -(-config.model_config.max_model_len // block_size)
    offsets, lengths, table = (
        torch.empty(shape, dtype=torch.int32, device=device) for shape in ((batch + 1,), (batch,), (batch, pages))
    )
    return Requests(offsets, lengths, table, config.scheduler_config.max_num_batched_tokens)


def as_stored(kv_cache: Tensor) -> Tensor:
    """vLLM keeps an FP8 cache as bytes."""
    return kv_cache.view(torch.float8_e4m3fn) if kv_cache.dtype == torch.uint8 else kv_cache


def refuse_what_cannot_be_served(config: VllmConfig) -> None:
    """These are the things that vLLM does not ask a backend about."""
    model = config.model_config
    obstacles = {
        "decode context parallelism": config.parallel_config.decode_context_parallel_size > 1,
        "a window that keeps the prompt in view": model is not None and model.rswa_window is not None,
        "a diffusion model, whose requests are causal one by one": model is not None and model.is_diffusion,
    }
    for obstacle, is_there in obstacles.items():
        if is_there:
            raise ValueError(f"FlashT cannot serve {obstacle}: choose another --attention-backend")
