"""A seeded sample of the sweep over model types. `./dev models` runs them all."""

import os
import random

import pytest

pytest.importorskip("transformers", "5")

from model_sweep import CASES, NOT_BUILT, OWN_CODE, RIGHT, WRONG, check

SEED = int(os.environ.get("FLASHT_TEST_SEED", "0"))
# One for each way in which a model treats its mask.
ALWAYS = {
    ("causal", "llama"): RIGHT,
    ("causal", "gpt_oss"): RIGHT,  # its mask is boolean, though it refuses PyTorch's attention
    ("causal", "llama4_text"): RIGHT,  # counts chunks from each document's start
    ("causal", "deepseek_v32"): RIGHT,  # selects keys
    ("causal", "deepseek_v4"): RIGHT,  # adds columns of minus infinity
    ("causal", "doge"): RIGHT,  # makes a mask of its own
    ("causal", "bigbird_pegasus"): RIGHT,  # its causal layers do not say that they are
    ("causal", "minimax_m3_vl_text"): OWN_CODE,  # withholds its mask from other implementations
    ("causal", "bloom"): OWN_CODE,
    ("causal", "mpt"): OWN_CODE,
    ("causal", "gpt_neo"): OWN_CODE,  # looks its layer's class up by the implementation's name
    ("masked", "longformer"): OWN_CODE,
    ("masked", "modernbert"): RIGHT,
}


@pytest.mark.parametrize(("task", "kind"), ALWAYS)
def test_a_hard_type_agrees_in_every_layout(task, kind):
    outcome = check(task, kind, SEED)
    assert outcome.verdict == ALWAYS[task, kind], outcome.details
    assert "skipped" not in outcome.details


@pytest.mark.parametrize(
    ("task", "kind"), random.Random(SEED).sample([case for case in CASES if case not in ALWAYS], 24)
)
def test_a_drawn_type_agrees(task, kind):
    outcome = check(task, kind, SEED)
    if outcome.verdict == NOT_BUILT:
        pytest.skip(f"{kind} was not built: {outcome.details}")
    assert outcome.verdict != WRONG, outcome.details
