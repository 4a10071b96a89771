"""Times a step's attention under transformers, masks included, beside the native call that does the same work."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flasht
from model import median_seconds

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "head_dim": 128,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
BATCH, LAYERS = 4, 32


def compare_adapter(length: int = 8192, device: str = "cuda") -> None:
    """The model is thin, and its time with no attention at all is taken from both sides."""
    import transformers

    places, rows = torch.arange(length, device=device), torch.arange(BATCH, device=device)[:, None]
    real = places < length - rows * length // 8
    starts = torch.arange(BATCH + 1, dtype=torch.int32, device=device) * length
    used = starts.diff(), real.sum(1).int()  # as under eager attention, the padding's own rows see the real keys
    documents = torch.arange(4 * BATCH + 1, dtype=torch.int32, device=device) * (length // 4)
    layouts: dict[str, tuple[int | None, dict[str, Tensor], dict[str, Any]]] = {
        "plain": (None, {}, {}),
        "window": (length // 8, {}, {"window": (length // 8 - 1, 0)}),
        "padded": (
            None,
            {"attention_mask": real.long()},
            {"cu_seqlens": starts, "seqused": used, "causal": "top_left"},
        ),
        "packed": (None, {"position_ids": (places % (length // 4)).expand(BATCH, -1)}, {"cu_seqlens": documents}),
    }

    def native(options: dict[str, Any], _: object, *inputs: Tensor, **__: object) -> tuple[Tensor, None]:
        q, k, v = (x.transpose(1, 2).flatten(0, int("cu_seqlens" in options)) for x in inputs[:3])
        return flasht.attention(q, k, v, **{"causal": True, **options}).view(BATCH, length, *q.shape[-2:]), None

    def step(model: Any, name: str, keywords: dict[str, Tensor]) -> None:
        model.config._attn_implementation = name
        with torch.no_grad():
            model(places.expand(BATCH, -1) % 8, use_cache=False, **keywords)

    transformers.AttentionInterface.register("none", lambda _, q, *__, **___: (q.transpose(1, 2), None))
    print("| Batch | Time under transformers, over the native call's |\n| --- | --- |")
    for label, (window, keywords, options) in layouts.items():
        transformers.AttentionInterface.register("native", partial(native, options))
        config = transformers.AutoConfig.for_model("mistral", **SIZES, num_hidden_layers=LAYERS, sliding_window=window)
        names = flasht.register_with_transformers(), "native", "none"
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation=names[0])
        runs: dict[str, Callable[[], object]] = {
            name: partial(step, model.to(device), name, keywords) for name in names
        }
        ours, bare, rest = median_seconds(runs, 1, with_gpu_time=True).values()
        print(f"| {label} | {(ours - rest) / (bare - rest):.3f} |")
