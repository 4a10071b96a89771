"""What engines use: their own memory, shared plans, latent caches, draft masks and invariance."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flasht
from accuracy import DEVICE, assert_accurate, integers, normal
from flasht import _library, flash_attn_3
from support import ROOT


class Step:
    def __init__(self):
        self.q, (self.k, self.v) = normal(5, 4, 64), normal(2, 240, 16, 2, 64)
        self.table = torch.randperm(280, device=DEVICE).remainder(240).int().view(4, 70)[:, 5:65]
        self.lengths, self.offsets = integers(900, 40, 0, 17), integers(0, 1, 4, 4, 5)

    def attend(self, **options):
        options |= dict(page_table=self.table, cu_seqlens=self.offsets, causal=True)
        return flasht.cached_attention(self.q, self.k, self.v, self.lengths, **options)

    def check(self, out, lse=None, **options):
        for pages, length, start, end in zip(self.table, self.lengths, self.offsets, self.offsets[1:], strict=False):
            if end > start:
                k, v = (cache[pages.long()].flatten(0, 1)[None, :length] for cache in (self.k, self.v))
                own_lse = None if lse is None else lse[None, :, start:end]
                assert_accurate(out[None, start:end], own_lse, self.q[None, start:end], k, v, causal=True, **options)


def allocations_of(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        call()
    return [event.name for event in profile.events() if "empty" in event.name or "copy" in event.name]


@pytest.fixture
def plans_made(monkeypatch):
    made, real = [], _library.plan
    monkeypatch.setattr(_library, "plan", lambda *arguments: made.append(real(*arguments)))
    return made


def test_a_warm_call_allocates_and_copies_nothing():
    step, plan = Step(), flasht.Plan()
    size = flasht.prepare(
        normal(64, 4, 64), step.k, step.v, step.lengths, page_table=step.table, cu_seqlens=step.offsets, causal=True
    )
    results = normal(5, 6, 64)[:, 1:5], torch.empty(4, 5, device=DEVICE)
    options = dict(
        out=results, return_lse=True, workspace=torch.empty(size, dtype=torch.uint8, device=DEVICE), plan=plan
    )
    out, lse = step.attend(**options)
    assert out is results[0]
    assert lse is results[1]
    step.lengths[0] = 700
    plan.reset()
    assert allocations_of(lambda: step.attend(**options)) == []
    assert allocations_of(step.attend) != [] or DEVICE == "cuda"  # there it goes round the profiler
    step.check(*results)


def test_the_manual_s_example():
    step, example = Step(), (ROOT / "docs/serving.md").read_text().split("```python")[2].partition("```")[0]
    names = dict(flasht=flasht, torch=torch, table=step.table, offsets=step.offsets, lengths=step.lengths, layers=1)
    names |= dict(
        largest_q=normal(64, 4, 64), q=[step.q], k_pages=[step.k], v_pages=[step.v], most_tokens_of_a_request=3
    )
    exec(example, names | dict(out=[out := torch.empty_like(step.q)]))
    step.check(out)


def test_layers_of_each_kind_share_one_plan(plans_made):
    step, plan = Step(), flasht.Plan()
    for window in [(-1, -1), (100, -1)] * 2:
        step.q, (step.k, step.v) = normal(5, 4, 64), normal(2, 240, 16, 2, 64)
        step.check(step.attend(plan=plan, window=window), window=window)
    assert len(plans_made) == 2


def test_a_plan_that_was_not_reset_gives_nan():
    step, plan = Step(), flasht.Plan()
    step.attend(plan=plan)
    step.lengths[1] += 1
    assert step.attend(plan=plan).isnan().all()
    with pytest.raises(flasht.InvalidError, match="plan again"):
        flasht.check()
    plan.reset()
    step.check(step.attend(plan=plan))


def test_prepare_loads_every_kernel_that_a_step_can_need():
    script = """
import sys, torch, flasht
from accuracy import integers, normal
k, table = normal(4, 16, 1, 16), integers([0] * 600, [1] * 600)
def arguments(first, second):
    return (normal(first + second, 2, 16), k, k, integers(first, second)), dict(
        page_table=table, cu_seqlens=integers(0, first, first + second), max_seqlen=max(first, second))
rows, options = arguments(20000, 1)
workspace = k.new_empty(flasht.prepare(*rows, **options), dtype=torch.uint8)
print("prepared", file=sys.stderr, flush=True)
for tokens in ((1, 1), (100, 1), (70, 0)):
    rows, options = arguments(*tokens)
    assert flasht.cached_attention(*rows, workspace=workspace, **options).isfinite().all()
"""
    environment = os.environ | {"FLASHT_LOG": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=Path(__file__).parent, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    before, after = done.stderr.split("prepared")
    assert all(f"shape={shape}" in before for shape in ("decode", "mixed", "short"))
    assert "flasht:" not in after


@pytest.mark.parametrize(
    "make_out", [lambda: normal(2, 9, 2, 64), lambda: normal(2, 9, 64, 2).mT, lambda: normal(2, 9, 2, 60)]
)
def test_out_takes_any_layout(make_out):
    out = make_out()
    q, k, v = normal(3, 2, 9, 2, out.shape[-1])
    version = out._version
    assert flasht.attention(q, k, v, out=out) is out
    assert out._version > version
    assert_accurate(out, None, q, k, v)


def test_out_and_a_plan_under_the_compiler():
    step, plan, out = Step(), flasht.Plan(), normal(5, 4, 64)

    def attend(q, k, v, lengths, table, offsets):
        flasht.cached_attention(q, k, v, lengths, page_table=table, cu_seqlens=offsets, causal=True, out=out, plan=plan)

    torch.compile(attend, backend="aot_eager", fullgraph=True)(
        step.q, step.k, step.v, step.lengths, step.table, step.offsets
    )
    step.check(out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q: dict(out=q[:, :3].clone()), r"out is \(1, 3, 2, 64\)"),
        (lambda q: dict(out=q.half()), "it must be .* torch.bfloat16"),
        (lambda q: dict(out=q), "same memory as q"),
        (lambda q: dict(out=q[:, :1].clone().expand(q.shape)), "overlap itself"),
        (lambda q: dict(out=(q.clone(), q[0, 0].float()), return_lse=True), r"lse is \(2, 64\)"),
        (lambda q: dict(out=(q.clone(), None)), "with return_lse"),
        (lambda q: dict(out=q.clone(), v=q.clone().requires_grad_()), "no gradient"),
        (lambda q: dict(out=[1.0]), "one array"),
        (lambda q: dict(splits=2, workspace=q.new_empty(8)), "has 16 bytes and needs"),
        (lambda q: dict(workspace=q.mT), "contiguous tensor"),
        (lambda q: dict(invariant=True, splits=2), "splits no keys"),
    ],
)
def test_bad_buffers_name_the_cause(change, message):
    q, k, v = normal(3, 1, 8, 2, 64)
    with pytest.raises((ValueError, TypeError), match=message):
        flasht.attention(**(dict(q=q, k=k, v=v) | change(q)))


def test_merge_writes_where_it_is_told():
    q, k, v = normal(3, 1, 40, 2, 64)
    outs, lses = zip(
        *(flasht.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(9), slice(9, 40))),
        strict=True,
    )
    results = torch.empty_like(outs[0]), torch.empty_like(lses[0])
    assert allocations_of(lambda: flasht.merge(outs, lses, out=results)) == []
    assert_accurate(*results, q, k, v)
    assert flasht.merge(outs, lses, out=outs[0])[0] is outs[0]
    assert torch.equal(outs[0], results[0])
    with pytest.raises(flasht.InvalidError, match="out is"):
        flasht.merge(outs, lses, out=q[:, 1:])


def test_invariant_decoding_repeats_the_prompt_s_bits():
    q, (k, v) = normal(1, 300, 4, 64), normal(2, 1, 300, 2, 64)
    whole = flasht.attention(q, k, v, causal=True, invariant=True)
    for first, end in ((299, 300), (100, 233)):
        piece = flasht.cached_attention(q[:, first:end], k, v, integers(end), causal=True, invariant=True)
        assert torch.equal(piece, whole[:, first:end])


@pytest.mark.parametrize("ragged", [False, True])
def test_a_draft_mask_is_the_last_columns_of_a_mask(ragged):
    q, (k, v) = normal(1, 5, 4, 64), normal(2, 1, 300, 2, 64)
    tree = torch.eye(5, dtype=torch.bool, device=DEVICE)
    tree[:, 0] = tree[4, 2] = True
    rows, offsets = (q[0], integers(0, 5)) if ragged else (q, None)
    out = flasht.cached_attention(rows, k, v, integers(259), cu_seqlens=offsets, draft_mask=tree)
    whole = torch.cat([tree.new_ones(5, 254), tree], 1)
    assert_accurate(out.view(q.shape), None, q, k[:, :259], v[:, :259], mask=whole)
    with pytest.raises(flasht.InvalidError, match="draft_mask is"):
        flasht.cached_attention(rows, k, v, integers(259), cu_seqlens=offsets, draft_mask=tree[:4])


def test_a_view_of_the_keys_is_told_from_other_values():
    q, cache, other = normal(1, 1, 8, 192), normal(1, 100, 1, 192), normal(1, 100, 1, 192)
    for options in ({}, dict(qv=q[..., :128])):
        for v in (cache[..., :128], other[..., :128], cache[..., :128]):
            out = flasht.cached_attention(q[..., 128:] if options else q, cache, v, integers(90), **options)
            assert_accurate(out, None, q, cache[:, :90], v[:, :90])


def test_the_strides_of_single_keys_do_not_hide_a_latent_cache():
    q, keys = normal(1, 1, 8, 192), normal(100, 1, 192)
    k, v, table = keys[:, None], keys.as_strided((100, 1, 1, 128), (192, 8, 8, 1)), integers(list(range(100)))
    out = flasht.cached_attention(q, k, v, integers(90), page_table=table, schedule="family=latent")
    assert_accurate(out, None, q, keys[None, :90], keys[None, :90, :, :128])


def test_the_third_version_takes_qv():
    q, cache, new = normal(1, 2, 8, 192), normal(1, 100, 1, 192), normal(1, 2, 1, 192)
    (qv, q_rest), (v, k) = q.split(128, -1), cache.split(128, -1)
    options = dict(qv=qv, cache_seqlens=integers(98), causal=True)
    appended = flash_attn_3.flash_attn_with_kvcache(q_rest, k, v, new[..., 128:], new[..., :128], **options)
    assert torch.equal(cache[:, 98:], new)
    apart = flash_attn_3.flash_attn_with_kvcache(q_rest, k.clone(), v.clone(), qv=qv, causal=True)
    for out in (appended, apart, flash_attn_3.flash_attn_func(q_rest, k, v, qv=qv, causal=True)):
        assert_accurate(out, None, q, cache, v, causal=True)
    with pytest.raises(flasht.UnsupportedError, match="views of one tensor"):
        flash_attn_3.flash_attn_with_kvcache(q_rest, k.clone(), v, new[..., 128:], new[..., :128], **options)
