"""Times what a PyTorch program sees: the host's share of an eager call, and a whole Llama-shaped model."""

import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import flasht

LENGTH, ROUNDS = 8192, 5
LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
LAYERS, VOCABULARY = 4, 32000


def median_seconds(runs: dict[str, Callable[[], object]], calls: int, with_gpu_time: bool) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(1 + ROUNDS):
        for name, run in runs.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                run()
            if with_gpu_time:
                torch.cuda.synchronize()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def compare_host_time() -> None:
    """The larger batch has more blocks than SMs, which takes a workspace."""
    for batch, tracked in itertools.product((1, 24), (False, True)):
        q, k, v = (
            torch.randn(batch, 128, 8, 128, device="cuda", dtype=torch.bfloat16).requires_grad_(tracked) for _ in "qkv"
        )
        runs: dict[str, Callable[[], object]] = {
            "FlashT": partial(flasht.attention, q, k, v, True),
            "cuDNN": partial(
                scaled_dot_product_attention, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True
            ),
        }
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            found = median_seconds(runs, 200, with_gpu_time=False)
        print(
            f"batch {batch}, gradients {tracked}: "
            + ", ".join(f"{name} {1e6 * elapsed:.1f} us" for name, elapsed in found.items())
        )


def compare_model() -> None:
    import transformers

    config = transformers.AutoConfig.for_model("llama", **LLAMA, num_hidden_layers=LAYERS, vocab_size=VOCABULARY)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(VOCABULARY, (1, LENGTH), device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)

    def prefill(implementation: str) -> None:
        model.set_attn_implementation(implementation)
        with torch.no_grad():
            model(tokens, logits_to_keep=1)

    def training_step(implementation: str) -> None:
        model.set_attn_implementation(implementation)
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    names = {"FlashT": flasht.register_with_transformers(), "cuDNN": "sdpa"}
    for task in (prefill, training_step):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            found = median_seconds({label: partial(task, name) for label, name in names.items()}, 2, with_gpu_time=True)
        print(f"{task.__name__}: " + ", ".join(f"{name} {1e3 * elapsed:.1f} ms" for name, elapsed in found.items()))
