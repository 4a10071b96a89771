"""Compares FlashT with eager attention in a tiny random model of each causal and masked language model type."""

import argparse
import itertools
import sys
import warnings
from collections import Counter
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto

import flasht
from accuracy import DEVICE
from flasht._transformers import forward
from tiny_models import VOCABULARY, loaded, random_model, tiny_config

TASKS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
}
CASES = [(task, kind) for task, (_, kinds) in TASKS.items() for kind in sorted(kinds)]
LENGTH, DOCUMENTS = 24, (10, 14)
LAYOUTS = ("plain", "padded", "packed", "continued")
# A lost mask gives 0.06 or more. Where eager attention in fp16 is itself further off than this, nothing can be told.
ROUNDING, NOISIEST = 0.005, 0.015
DRAWS = 6
# Where eager attention itself sees future tokens, transformers' sdpa is the reference.
EAGER_SEES_THE_FUTURE = {
    "blt": ("padded",),  # a row of left padding has no key, so it sees all, and real tokens pool it
    "moshi": ("plain", "packed", "continued"),  # transformers 5.17 builds it no causal mask unless there is padding
}

RIGHT, OWN_CODE, WRONG, NOT_BUILT = "right", "right without FlashT", "WRONG", "not built"


class Outcome(NamedTuple):
    verdict: str
    details: str


def relative_error(found, exact):
    return float((found - exact).norm() / exact.norm())


@torch.no_grad()
def logits(model, layout, draw=0, **keywords):
    generator = torch.Generator().manual_seed(draw)
    tokens = torch.randint(8, VOCABULARY - 8, (2, LENGTH), generator=generator).to(DEVICE)
    torch.manual_seed(0)  # some models hash with random numbers
    if layout == "plain":
        return model(input_ids=tokens).logits.float()
    if layout == "padded":
        kept = torch.ones_like(tokens)
        kept[0, :7] = kept[1, 17:] = 0
        return model(input_ids=tokens, attention_mask=kept).logits[kept.bool()].float()
    if layout == "packed":
        positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None].to(DEVICE)
        return model(input_ids=tokens[:1], position_ids=positions, **keywords).logits.float()
    cache, steps = {}, []
    for step in tokens.split((LENGTH - 4, 3, 1), dim=1):
        output = model(input_ids=step, use_cache=True, **cache)
        name = "cache" if output.get("cache") is not None else "past_key_values"
        cache = {name: output[name]}
        steps.append(output.logits.float())
    return torch.cat(steps, dim=1)


def _reason(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"


def _eager_models(task, kind, seed):
    """Gives the float32 and fp16 models, and the way to load them. Not every type runs in the first way tried."""
    for grouped, whole in itertools.product((True, False), (False, True)):
        try:
            config = tiny_config(kind, grouped)
            if task == "causal" and getattr(config, "is_decoder", None) is False:
                config.is_decoder = True
            exact = random_model(TASKS[task][0], config, seed)
            models = exact, loaded(exact, "eager", whole=whole)
            for model in models:
                logits(model, "plain")
            return models, whole
        except Exception as error:
            failure = error
    raise failure


def _compare(model, eager_models, layout, keywords):
    """Gives whether the model agrees, or None if that cannot be told, and a note.

    In a sparse model, rounding now and then changes which keys are chosen. A lost mask shows with any tokens, so a few
    draws are tried.
    """
    result = None
    for draw in range(DRAWS):
        try:
            exact, rounded = (logits(eager, layout, draw, **keywords) for eager in eager_models)
        except Exception as error:
            return None, f"skipped (eager raises {type(error).__name__})"
        if not (noise := relative_error(rounded, exact)) <= NOISIEST:
            continue
        try:
            difference = relative_error(logits(model, layout, draw), exact)
        except Exception as error:
            return False, f"raises {_reason(error)}"
        result = difference <= 2 * noise + ROUNDING, f"{difference:.3f}"
        if result[0]:
            break
    return result or (None, f"skipped (eager in fp16 is off by {noise:.3f})")


def _ran_a_kernel(model):
    with mock.patch.object(forward, "attention", wraps=flasht.attention) as attention:
        logits(model, "plain")
    return attention.called


def _check(task, kind, seed):
    try:
        eager_models, whole = _eager_models(task, kind, seed)
    except Exception as error:
        return Outcome(NOT_BUILT, _reason(error))
    try:
        model = loaded(eager_models[0], flasht.register_with_transformers(), whole=whole)
    except Exception as error:
        return Outcome(WRONG, f"at load, {_reason(error)}")
    results = {}
    for layout in LAYOUTS if task == "causal" else LAYOUTS[:3]:
        # Eager attention keeps documents apart only without a cache.
        keywords = {"use_cache": False} if layout == "packed" and task == "causal" else {}
        if layout in EAGER_SEES_THE_FUTURE.get(kind, ()):
            sdpa_models = [loaded(eager_models[0], "sdpa", dtype) for dtype in (torch.float32, torch.float16)]
            results[f"{layout} (beside sdpa)"] = _compare(model, sdpa_models, layout, keywords)
        else:
            results[layout] = _compare(model, eager_models, layout, keywords)
    details = ", ".join(f"{layout} {note}" for layout, (_, note) in results.items())
    agreements = {agrees for agrees, _ in results.values()}
    if False in agreements:
        return Outcome(WRONG, details)
    return Outcome(NOT_BUILT if True not in agreements else RIGHT if _ran_a_kernel(model) else OWN_CODE, details)


def check(task, kind, seed=0):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return _check(task, kind, seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", metavar="TYPE", help="model types, such as llama; all by default")
    parser.add_argument("--seed", type=int, default=0, help="draws other weights")
    options = parser.parse_args()
    if unknown := set(options.kinds) - {kind for _, kind in CASES}:
        parser.error(f"not a causal or masked language model type: {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    verdicts = Counter()
    for task, kind in CASES:
        if kind in options.kinds or not options.kinds:
            outcome = check(task, kind, options.seed)
            verdicts[outcome.verdict] += 1
            print(f"{outcome.verdict:20}  {task} {kind}: {outcome.details}", flush=True)
    print(f"transformers {transformers.__version__}:", ", ".join(f"{n} {verdict}" for verdict, n in verdicts.items()))
    return 1 if verdicts[WRONG] else 0


if __name__ == "__main__":
    sys.exit(main())
