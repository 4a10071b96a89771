"""Compares vLLM's tokens and throughput under FlashT and under its FlashAttention backend, with CUDA graphs."""

import argparse
import json
import math
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from vllm import LLM, SamplingParams

BACKENDS = ("CUSTOM", "FLASH_ATTN")
LLAMA_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 32768,
}

Result = TypeVar("Result")
Choices = list[tuple[int, dict[int, float]]]  # each token, and the logits of the likeliest


def continuations(backend: str, model: str) -> list[Choices]:
    words = (Path(__file__).parents[1] / "LICENSE").read_text().split()
    prompts = [" ".join(words[:count]) for count in range(20, 660, 20)]  # GPT-2 takes 1,024 tokens
    engine = LLM(model, dtype="bfloat16", attention_backend=backend, logprobs_mode="raw_logits")
    sampling = SamplingParams(temperature=0, max_tokens=64, logprobs=5)
    answers = [result.outputs[0] for result in engine.generate(prompts, sampling, use_tqdm=False)]
    return [
        [
            (token, {other: entry.logprob for other, entry in likeliest.items()})
            for token, likeliest in zip(answer.token_ids, answer.logprobs, strict=True)
        ]
        for answer in answers
    ]


def tokens_per_second(backend: str, model: str) -> float:
    draw = random.Random(0)
    lengths = [min(int(draw.lognormvariate(7.3, 1.2)) + 1, 30000) for _ in range(256)]
    prompts = [{"prompt_token_ids": draw.choices(range(100000), k=length)} for length in lengths]
    options: dict[str, Any] = {"load_format": "dummy", "skip_tokenizer_init": True, "enable_prefix_caching": False}
    engine = LLM(model, dtype="bfloat16", attention_backend=backend, **options)
    sampling = SamplingParams(temperature=0, max_tokens=128, ignore_eos=True, detokenize=False)
    engine.generate(prompts[:8], sampling, use_tqdm=False)
    start = time.perf_counter()
    engine.generate(prompts, sampling, use_tqdm=False)
    return (sum(lengths) + 128 * len(prompts)) / (time.perf_counter() - start)


def under_each_backend(measure: Callable[[str, str], Result], model: str) -> list[Result]:
    """Each in a process of its own, since an engine keeps its memory."""
    results = []
    for backend in BACKENDS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results.append(pool.submit(measure, backend, model).result())
    return results


def bf16_step(value: float) -> float:
    return 2.0 ** (math.frexp(value)[1] - 8)


def verdict(ours: Choices, theirs: Choices) -> str:
    """Logits are in bf16, so a near tie is between equal or neighbouring values of that type."""
    for (token, _), (their_token, likeliest) in zip(ours, theirs, strict=False):
        if token != their_token:
            second = likeliest.get(token, -math.inf)
            is_tie = likeliest[their_token] - second <= bf16_step(second)
            return "part at a near tie" if is_tie else "differ"
    return "agree"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a small pretrained model's name or folder")
    verdicts = list(map(verdict, *under_each_backend(continuations, parser.parse_args().model)))
    print(", ".join(f"{verdicts.count(kind)} continuations {kind}" for kind in sorted(set(verdicts))))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        ours, theirs = under_each_backend(tokens_per_second, folder)
    print(f"Tokens a second: FlashT {ours:.0f}, FlashAttention {theirs:.0f}, ratio {ours / theirs:.3f}")


if __name__ == "__main__":
    main()
