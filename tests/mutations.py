"""Breaks the templates in known ways, and fails unless the kernel tests catch each. Run it with `./dev mutate`."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SUITES = (
    ("cases", "family=hopper"),
    ("cases", "family=ampere"),
    ("features", ""),
    ("ragged", ""),
    ("masks", ""),
    ("cache", ""),
    ("mistakes", ""),
    ("workspace", ""),
    ("backward", ""),
    ("backward", "family=ampere"),
    ("e4m3", ""),
    ("softmax", ""),
    ("tensorized", ""),
    ("properties", ""),
    ("backward_properties", ""),
)

# name: (file, text, replacement)
MUTATIONS = {
    "mask-off-by-one": ("forward/mask.cu", ">= visible[half_of(i)]", "> visible[half_of(i)]"),
    "edge-tile-taken-as-steady": (
        "forward/mask.cu",
        "rows.row) - origin - 1, 0)",
        "rows.row) - origin + 15, 0)",
    ),
    "window-off-by-one": ("forward/mask.cu", "< hidden[half_of(i)]", "<= hidden[half_of(i)]"),
    "window-edge-taken-as-steady": ("forward/walk.cu", "worker, tile, tiles.last_steady", "worker, tile, 0"),
    "alibi-ignores-the-lower-row": ("features/modifiers.cu", "8 * half_of(i)", "0"),
    "offsets-trusted": ("work/spans.cu", "start > end || end > total", "start > end"),
    "falling-offsets-trusted": ("work/spans.cu", "if (!cta_any(found)) return batch;", "return batch;"),
    "padding-rows-not-cleared": ("work/check.cu", "holds(row)) continue;", "start >= 0) continue;"),
    "scale-sign-ignored": ("forward/mask.cu", "= -scores.at[i]", "= scores.at[i]"),
    "wrong-swizzle": ("tile/fragments.cu", "piece ^ row % 8", "piece ^ row % 4"),
    "wrong-gqa-head": ("work/sequences.cu", "head / ((u32)params.heads / params.kv_heads)", "head % params.kv_heads"),
    "dropped-rescale": ("softmax/softmax.cu", "if (decay.needed) scale_rows(output, decay.factor);", ""),
    "huge-logits-unhandled": ("softmax/softmax.cu", "fabsf(shift) > HUGE_SHIFT", "false"),
    "fp16-thaw-skips-output": ("softmax/max_frozen.cu", "scale_rows(output, factor);", ""),
    "stale-maximum-sums-unrounded": (
        "softmax/softmax.cu",
        'schedule.max == "surrogate", schedule.max == "running"',
        'schedule.max == "surrogate", true',
    ),
    "output-overflow-unchecked": ("tile/store.cu", "probe = fmaf(low, high, probe);", ""),
    "fallback-disabled": ("forward/hopper/consumer.cu", "!trusted && !exact", "false"),
    "fallback-races-first-attempt": ("forward/hopper/consumer.cu", "if (exact) tma_await_stores();", ""),
    "dropped-wait-for-v": ("forward/hopper/consumer.cu", "    v.await_full();", ""),
    "dropped-wait-for-scores": ("forward/hopper/consumer.cu", "wgmma_wait<1>();", "wgmma_wait<2>();"),
    "dropped-wait-for-free-buffer": (
        "pipeline/hopper/rings.cu",
        "more_bytes = 0) {\n    this->await_free();",
        "more_bytes = 0) {",
    ),
    "dropped-proxy-fence": ("forward/hopper/writer.cu", "fence_async_proxy();", ""),
    "dropped-wait-for-staging": ("forward/hopper/writer.cu", "tma_await_buffers(), ", ""),
    "stops-before-last-kind": ("forward/hopper/producers.cu", "pauses < QUEUE_SLOTS - 1", "pauses < 1"),
    "dropped-wait-for-copies": ("pipeline/ampere/tiles.cu", "await_copies();", ""),
    "dropped-cta-barrier": ("pipeline/ampere/tiles.cu", "barrier_sync(0, THREADS);", ""),
    "rows-past-the-end-not-zeroed": ("pipeline/ampere/tiles.cu", "exists && column", "column"),
    "ampere-fallback-disabled": ("forward/ampere/kernel.cu", "cta_any(!trusted)", "cta_any(false)"),
    "surrogate-underflow-unchecked": ("softmax/max_surrogate.cu", "row_sum >= LEAST_SUM", "true"),
    "tensor-addend-of-the-wrong-row": ("softmax/tensorized.cu", "register < 2 and", "result <= 2 and"),
    "bad-page-unnoticed": ("work/check.cu", "highest >= params.cache_entries", "false"),
    "mistaken-sequence-appends": (
        "features/cache/append.cu",
        "if (mistake_of(block)) return",
        "if (mistake_of(block))",
    ),
    "freed-pages-loaded": ("features/cache/cache.cu", " || down + count <= keys.unseen", ""),
    "unused-slots-loaded": ("pipeline/hopper/rings.cu", "min(from.left, rows)", "rows"),
    "first-rows-not-copied-in-strips": ("pipeline/hopper/clipping.cu", "if (whole.batch >= 0) return", "return"),
    "sink-in-every-split": ("forward/epilogue.cu", "if (split_count(params) == 1) inverse", "inverse"),
    "hidden-tiles-listed": ("work/explicit_masks.cu", "all = {one.keeps_some,", "all = {true,"),
    "rotary-turns-backwards": ("features/cache/append.cu", "second ? other : -other", "second ? -other : other"),
    "dq-added-out-of-turn": ("backward/ampere/kernel.cu", "held_counter, visits.rank(params)", "held_counter, 0"),
    "dq-added-before-the-first-store": ("backward/hopper/queries.cu", "if (turn > 0)", "if (false)"),
    "turn-passed-before-dq-lands": ("backward/hopper/queries.cu", "tma_await_stores(), ", ""),
    "softcap-derivative-dropped": ("backward/scores.cu", "gradients.at[i] *= derivatives.at[i];", ""),
    "huge-lse-trusted": ("backward/prepare.cu", "warp_any(huge)", "warp_any(false)"),
    "dq-piece-overwritten": ("backward/hopper/queries.cu", "pieces.await_free();", ""),
    "e4m3-never-banks": ("forward/hopper/promotion.cu", "!= BANK_PERIOD - 1) return;", "< BANK_PERIOD) return;"),
    "e4m3-saturation-unchecked": ("softmax/thaw_e4m3.cu", "(too_large & CARRIES) != 0", "false"),
    "e4m3-flat-rows-lose-small-weights": ("softmax/thaw_e4m3.cu", "+ 0x78787878", "+ CARRIES"),
    "keys-not-centered": ("features/fp8/center.cu", "means[1] > 0 || means[6] < 0", "false"),
    "fp16-dk-keeps-its-old-gain": ("backward/scores.cu", "warp_any(from != to)", "false"),
    "v-descale-ignored-between-blocks": ("features/fp8/descales.cu", "output.at[i] *= ratio;", "output.at[i] *= 1.f;"),
    "gathered-queries-not-awaited": ("forward/hopper/producers.cu", "await_copies();", ""),
    "gathered-queries-overwritten": ("forward/hopper/producers.cu", "q.await_free();", ""),
    "shared-workspace-unnoticed": (
        "work/mistakes.cu",
        "const bool owns = !params.call ||",
        "const bool owns = true ||",
    ),
}


def first_failure(templates):
    """What the first failing test printed, or None."""
    environment = os.environ | {
        "FLASHT_TEMPLATES": str(templates),
        "FLASHT_CACHE_DIR": str(templates.parent / "cache"),
        "CMOCKA_TEST_ABORT": "1",
    }
    for suite, schedule in SUITES:
        environment["FLASHT_TEST_SCHEDULE"] = schedule
        program = ROOT / f"build/tests/kernels_{suite}"
        result = subprocess.run([program], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if result.returncode:
            test, *details = result.stdout.rpartition("[ RUN      ] ")[2].splitlines()
            return f"{suite}.{test}: {' '.join(details)}"
    return None


def is_caught(name):
    file, text, replacement = MUTATIONS[name]
    with tempfile.TemporaryDirectory() as directory:
        templates = shutil.copytree(ROOT / "templates", Path(directory, "templates"))
        source = (templates / file).read_text()
        assert source.count(text) == 1, f"{name}: {file} must hold {text!r} once"
        (templates / file).write_text(source.replace(text, replacement))
        failure = first_failure(templates)
    assert not re.search("template error|nvrtc-.* failed", failure or ""), f"{name} does not compile: {failure}"
    print(f"{name}: caught by {failure:.170}" if failure else f"{name}: SURVIVED", flush=True)
    return failure is not None


def main():
    names = sys.argv[1:] or list(MUTATIONS)
    if unknown := set(names) - set(MUTATIONS):
        sys.exit(f"there is no mutation {', '.join(unknown)}; they are {', '.join(MUTATIONS)}")
    with tempfile.TemporaryDirectory() as directory:
        if failure := first_failure(shutil.copytree(ROOT / "templates", Path(directory, "templates"))):
            sys.exit(f"the tests fail with no mutation: {failure}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        caught = sum(pool.map(is_caught, names))
    print(f"{caught} of {len(names)} mutations caught")
    sys.exit(caught != len(names))


if __name__ == "__main__":
    main()
