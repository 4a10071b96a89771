"""S_dmask, by which FlashAttention-2's tests learn what dropout has dropped. It is as slow as it is large."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from flasht import _passes
from flasht._launch import Tensors
from flasht._offsets import sequences_ended
from flasht._options import Options

_KEYS_AT_ONCE, _ROUNDING = 256, 128


def _get_block_size_n(device: object, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share the maximum that S_dmask is relative to. Here all of a row's do."""
    return 2**30


def _weights(tensors: Tensors, options: Options, state: Tensor, places: Tensor, keys: int) -> Tensor:
    """Under values that are one-hot by their key, the output is the weights."""
    k, parts = tensors["k"], []
    for first in range(0, keys, _KEYS_AT_ONCE):
        one_hot = places[:, None, None] == torch.arange(first, first + _KEYS_AT_ONCE, device=k.device)
        v = one_hot.to(k.dtype).expand(*k.shape[:-1], _KEYS_AT_ONCE)
        parts.append(_passes.repeat(tensors | {"v": v}, options, state)[0])
    return torch.cat(parts, -1)[..., :keys].float()


def signed_weights(tensors: Tensors, options: Options, state: Tensor) -> Tensor:
    """[batch, heads, rows, keys], both rounded up to 128: exp(score - the row's top), and negative where dropped."""
    with torch.no_grad():
        k, offsets = tensors["k"], tensors.get("cu_seqlens_k")
        places = torch.arange(k.shape[-3], device=k.device)
        if offsets is not None:
            places = places - offsets[sequences_ended(places, offsets[1:-1])]
        keys = k.shape[1] if offsets is None else max(int(offsets.diff().max()), options.longest_kv)
        keys = max(-(-keys // _ROUNDING), 1) * _ROUNDING
        whole, thinned = (_weights(tensors, x, state, places, keys) for x in (options._replace(dropout=0.0), options))
        signed = torch.where(thinned > 0, whole, -whole) / whole.amax(-1, keepdim=True).clamp(min=1e-30)
        if offsets is not None:
            ends = tensors["cu_seqlens_q"].tolist()
            signed = pad_sequence([signed[start:end] for start, end in pairwise(ends)], True)
        rows = -(-max(signed.shape[1], options.longest_q) // _ROUNDING) * _ROUNDING
        return pad(signed.transpose(1, 2), (0, 0, 0, rows - signed.shape[1])).to(k.dtype)
