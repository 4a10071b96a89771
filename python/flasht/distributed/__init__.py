"""Attention on a sequence that is shared among the ranks of a torch.distributed process group."""

from flasht.distributed._attention import attention
from flasht.distributed._shards import positions, shard, unshard

__all__ = ["attention", "positions", "shard", "unshard"]
