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
# Each suite, perhaps with a family, and the mutations that it is tried on first. name: (file, text, replacement)
SUITES = {
    "cases hopper": {
        "mask-off-by-one": ("work/mask.cu", "column >= end[r]", "column > end[r]"),
        "wrong-swizzle": ("tile/fragment.cu", "piece ^ row % 8", "piece ^ row % 4"),
        "wrong-gqa-head": (
            "work/sequences.cu",
            "head / ((u32)params.heads / params.kv_heads)",
            "head % params.kv_heads",
        ),
        "dropped-rescale": ("forward/weights.cu", "output.decay(decay);", ""),
        "huge-logits-unhandled": ("softmax/max.cu", "fabsf(shift) > HUGE_SHIFT", "false"),
        "fallback-disabled": ("forward/hopper/consumer.cu", "!trusted && !exact", "false"),
        "fallback-races-first-attempt": ("forward/hopper/consumer.cu", "if (exact) tma_await_stores();", ""),
        "dropped-wait-for-v": ("forward/hopper/consumer.cu", "v.await_full(), fence", "fence"),
        "dropped-wait-for-scores": ("forward/hopper/consumer.cu", "wgmma_wait<1>()", "wgmma_wait<2>()"),
        "dropped-wait-for-free-buffer": (
            "pipeline/hopper/rings.cu",
            "more_bytes = 0) {\n    this->await_free();",
            "more_bytes = 0) {",
        ),
        "dropped-proxy-fence": ("forward/hopper/writer.cu", "fence_async_proxy();", ""),
        "dropped-wait-for-staging": ("forward/hopper/writer.cu", "tma_await_buffers(), ", ""),
        "stops-before-a-late-failure": ("forward/hopper/poster.cu", "pauses < QUEUE_SLOTS - 1", "pauses < 1"),
        "gathered-queries-not-awaited": ("forward/hopper/poster.cu", "await_copies();", ""),
        "gathered-queries-overwritten": ("forward/hopper/poster.cu", "q.await_free();", ""),
    },
    "mods hopper": {
        "mod-bounds-too-narrow": (
            "mods/bounds.cu",
            "{float(a.high < b.low), float(a.low < b.high)}",
            "point(a.low < b.low)",
        ),
        "mod-bounds-ignore-overflow": ("mods/bounds.cu", "a.is_within(0x1p24f) ? a : unknown()", "a"),
        "mod-bits-of-another-tile": ("work/lister.cu", "(number + 1) << NUMBER_SHIFT", "1 << NUMBER_SHIFT"),
        "mod-bits-cut-at-a-word": ("features/mask_mod.cu", "32 % Tile::SIZE != 0", "false"),
        "mod-cells-always-even": ("features/score_mod.cu", "varies |= !one.is_point()", "varies |= !one.is_known()"),
        "mod-index-not-clamped": ("mods/operations.cu", "T(size - 1))", "T(size))"),
        "mod-derivative-dropped": ("features/score_mod.cu", "derivatives.at[i] *= fminf", "fminf"),
    },
    "cases ampere": {
        "dropped-wait-for-copies": ("pipeline/ampere/tiles.cu", "await_copies();", ""),
        "dropped-cta-barrier": ("pipeline/ampere/tiles.cu", "barrier_sync(0, THREADS);", ""),
        "rows-past-the-end-not-zeroed": ("pipeline/ampere/tiles.cu", "exists && column", "column"),
        "ampere-fallback-disabled": ("forward/ampere/kernel.cu", "cta_any(!trusted)", "cta_any(false)"),
    },
    "features": {
        "window-off-by-one": ("work/mask.cu", "column < first[r]", "column <= first[r]"),
        "window-edge-taken-as-steady": ("forward/walk.cu", "worker, tile, tiles.last_steady", "worker, tile, 0"),
        "alibi-ignores-the-lower-row": ("forward/places.cu", "Scores::row_of(i) - base_row(Scores::row_of(i))", "0"),
    },
    "ragged": {
        "offsets-trusted": ("work/spans.cu", "start > end || end > total", "start > end"),
        "padding-rows-not-cleared": ("work/check.cu", "holds(row)) continue;", "start >= 0) continue;"),
        "unused-slots-loaded": ("pipeline/hopper/rings.cu", "min(from.left, rows)", "rows"),
        "first-rows-not-copied-in-strips": ("pipeline/hopper/clipping.cu", "if (whole.batch >= 0) return", "return"),
        "store-begins-before-its-map": ("forward/hopper/writer.cu", "if (at.row < 0) return;", ""),
    },
    "masks": {
        "hidden-tiles-listed": ("work/byte_masks.cu", "all = {one.keeps_some,", "all = {true,"),
    },
    "cache": {
        "freed-pages-loaded": ("features/cache/cache.cu", " || down + count <= keys.unseen", ""),
        "sink-in-every-split": (
            "forward/splits.cu",
            "    Features().on_result(params, row);\n",
            "    for (int i = 0; i < params.splits; i++) Features().on_result(params, row);\n",
        ),
        "rotary-turns-backwards": ("features/cache/append.cu", "second ? other : -other", "second ? -other : other"),
    },
    "mistakes": {
        "falling-offsets-trusted": ("work/spans.cu", "if (!cta_any(found)) return batch;", "return batch;"),
        "late-check-spoils-nothing": ("work/check.cu", "is_bad && params.checks_late", "false"),
        "bad-page-unnoticed": ("work/check.cu", "highest >= params.cache_entries", "false"),
        "mistaken-sequence-appends": (
            "features/cache/append.cu",
            "if (mistake_of(block)) return",
            "if (mistake_of(block))",
        ),
    },
    "workspace": {
        "shared-workspace-unnoticed": (
            "work/mistakes.cu",
            "const bool owns = !params.call ||",
            "const bool owns = true ||",
        ),
    },
    "backward": {
        "both-halves-sit-out": ("forward/last_wave.cu", "block.half == 2 - group % 2", "block.half != 0"),
        "dq-added-before-the-first-store": ("backward/hopper/senders.cu", "if (rank > 0)", "if (false)"),
        "next-rank-admitted-before-dq-lands": ("backward/hopper/senders.cu", "tma_await_stores(), ", ""),
        "unvisited-dq-left-unwritten": ("backward/finish.cu", "if (!were_written)", "if (false)"),
        "parts-add-out-of-order": ("backward/results.cu", "slice), tile.part.turn)", "slice), 0)"),
        "window-does-not-go-round": ("backward/visits.cu", "if (rows.row < part.first_row)", "if (false)"),
        "residual-ignored": ("backward/dots.cu", "params.out_residual &&", "false &&"),
        "huge-lse-trusted": ("backward/prepare.cu", "warp_any(huge)", "warp_any(false)"),
        "dq-piece-overwritten": ("backward/hopper/queries.cu", "pieces.await_free();", ""),
        "fp16-dk-keeps-its-old-gain": ("backward/gradients.cu", "warp_any(from != to)", "false"),
    },
    "backward ampere": {
        "dq-added-out-of-order": ("backward/ampere/warp.cu", "held_counter, visits.rank(params)", "held_counter, 0"),
        "softcap-derivative-dropped": ("backward/gradients.cu", "gradients.at[i] *= derivatives.at[i];", ""),
    },
    "e4m3": {
        "e4m3-never-promotes": ("forward/hopper/promotion.cu", "!= PERIOD - 1) return;", "< PERIOD) return;"),
        "e4m3-saturation-unchecked": ("softmax/range_e4m3.cu", "(too_large & CARRIES) != 0", "false"),
        "e4m3-flat-rows-lose-small-weights": ("softmax/range_e4m3.cu", "weights.at[i] + 0x78787878", "CARRIES"),
        "keys-not-centered": ("features/fp8/center.cu", "means[1] > 0 || means[6] < 0", "false"),
        "v-descale-ignored-between-blocks": ("features/fp8/descales.cu", "output.unit / values", "1.f"),
    },
    "plans": {
        "pieces-overlap": ("forward/line/scheduler.cu", "tiles * from + WHOLE_UNIT / 2", "tiles * from"),
        "stale-plan-unchecked": ("forward/line/merge.cu", "return cta_any(differs);", "return false;"),
    },
    "serving": {
        "drafts-taken-as-steady": ("features/draft_mask.lua", " - sequence.q_length", ""),
        "huge-rows-change-their-neighbours": ("features/invariant.lua", "isolates_rows = true,", ""),
    },
    "latent": {
        "second-warpgroup-keeps-its-sum": ("forward/latent/consumer.cu", "softmax.sum.scale(decay.factor);", ""),
        "gathered-tile-not-awaited": ("pipeline/hopper/gatherer.cu", "mbarrier_await_copies(tiles.landed());", ""),
        "gathered-tile-not-fenced": (
            "pipeline/hopper/rings.cu",
            "proxy_if(has_small_pages(params))",
            "proxy_if(false)",
        ),
        "weights-overwritten-in-handoff": ("forward/latent/pipeline.cu", "    await_free();", ""),
    },
    "softmax": {
        "output-overflow-unchecked": ("tile/store.cu", "probe = fmaf(low, high, probe);", ""),
        "fp16-thaw-flushes-to-zero": ("softmax/range_fp16.cu", "growth < 0x1p120f ? growth : infinity()", "growth"),
        "fp16-thaw-skips-output": ("forward/weights.cu", "{true, softmax.thaw", "{false, softmax.thaw"),
        "stale-maximum-sums-unrounded": ("softmax/softmax.cu", 'or "rounded"', 'or "unrounded"'),
        "surrogate-underflow-unchecked": ("softmax/max_surrogate.cu", "row_sum >= LEAST_SUM", "true"),
    },
    "tensorized": {
        "tensor-addend-of-the-wrong-row": ("softmax/tensorized.cu", "register < 2 and", "result <= 2 and"),
    },
    "properties": {
        "scale-sign-ignored": ("work/mask.cu", "= -scores.at[i]", "= scores.at[i]"),
        "edge-tile-taken-as-steady": ("forward/tiles.cu", "plain_end - origin - 1, 0)", "plain_end - origin + 15, 0)"),
    },
    "backward_properties": {},
}
MUTATIONS = {name: mutation for mutations in SUITES.values() for name, mutation in mutations.items()}


def first_failure(templates, suites):
    """What the first failing test printed, or None."""
    environment = os.environ | {
        "FLASHT_TEMPLATES": str(templates),
        "FLASHT_CACHE_DIR": str(templates.parent / "cache"),
        "CMOCKA_TEST_ABORT": "1",
    }
    for suite, *family in map(str.split, suites):
        environment["FLASHT_TEST_SCHEDULE"] = f"family={family[0]}" if family else ""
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
        failure = first_failure(templates, sorted(SUITES, key=lambda suite: name not in SUITES[suite]))
    assert not re.search("template error|nvrtc-.* failed", failure or ""), f"{name} does not compile: {failure}"
    print(f"{name}: caught by {failure:.170}" if failure else f"{name}: SURVIVED", flush=True)
    return failure is not None


def main():
    names = sys.argv[1:] or list(MUTATIONS)
    if unknown := set(names) - set(MUTATIONS):
        sys.exit(f"there is no mutation {', '.join(unknown)}; they are {', '.join(MUTATIONS)}")
    with tempfile.TemporaryDirectory() as directory:
        if failure := first_failure(shutil.copytree(ROOT / "templates", Path(directory, "templates")), SUITES):
            sys.exit(f"the tests fail with no mutation: {failure}")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        caught = sum(pool.map(is_caught, names))
    print(f"{caught} of {len(names)} mutations caught")
    sys.exit(caught != len(names))


if __name__ == "__main__":
    main()
