"""Users' masks and score modifiers, against the same functions run on whole tensors in float64."""

import runpy
from types import SimpleNamespace

import pytest
import torch

import flasht
from accuracy import DEVICE, assert_accurate, assert_gradients_accurate, integers, normal, unfused
from flasht import _library
from support import ROOT

gallery = SimpleNamespace(**runpy.run_path(ROOT / "examples/gallery.py"))
LENGTH = 288
PLACES = torch.arange(LENGTH, device=DEVICE)


def causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx


def leaves(rows=LENGTH, keys=LENGTH, dtype=torch.bfloat16):
    return dict(
        q=normal(2, rows, 2, 64, dtype=dtype),
        k=normal(2, keys, 1, 64, dtype=dtype),
        v=normal(2, keys, 1, 64, dtype=dtype),
    )


def assert_right(inputs, options, family=None):
    asked = dict(schedule=f"family={family}", backward_schedule=f"family={family}") if family else {}
    assert_accurate(*flasht.attention(**inputs, **options, **asked, return_lse=True), **inputs, **options)
    assert_gradients_accurate(lambda **all: flasht.attention(**all, **asked, return_lse=True), inputs, **options)


MASKS = {
    "prefix": lambda: gallery.prefix_lm(integers(150, 7)),
    "documents": lambda: gallery.documents_with_window(PLACES // 140, 30),
    "2D": lambda: gallery.neighbourhood((24, 12), (2, 3)),
    "3D": lambda: gallery.neighbourhood((8, 6, 6), (1, 2, 1)),
    "diffusion": lambda: gallery.block_diffusion(LENGTH // 2, 16),
    "images": lambda: gallery.image_tokens(torch.where(integers([20], [60]) < PLACES % 100, PLACES // 100, -1).int()),
}


@pytest.mark.parametrize("name", MASKS)
def test_the_gallery_s_masks(name):
    assert_right(leaves(), MASKS[name]())


@pytest.mark.parametrize("family", [None, "ampere"])
def test_learned_tables_get_gradients(family):
    def mods(table, gains, by_key):
        biased = gallery.relative_positions(table)["score_mod"]
        return dict(
            score_mod=lambda s, b, h, i, j: biased(torch.tanh(s * gains[h]) * 3, b, h, i, j) + by_key[b, j],
            mask_mod=lambda b, h, i, j: (j <= i) | (j < 9),
        )

    def attend(function):
        return lambda q, k, v, bias, **tables: function(q, k, v, bias=bias, softcap=9.0, **mods(**tables))

    inputs = leaves(150, 170, torch.float16) | dict(bias=normal(1, 2, 150, 170, dtype=torch.float16))
    inputs |= dict(
        table=normal(2, 21, dtype=torch.float32), gains=normal(2), by_key=normal(2, 170, dtype=torch.float16)
    )
    asked = dict(schedule=f"family={family}", backward_schedule=f"family={family}") if family else {}
    ours = attend(lambda *tensors, **options: flasht.attention(*tensors, **options, **asked, return_lse=True))
    assert_gradients_accurate(ours, inputs, reference=attend(unfused))


def test_a_table_s_ends_get_the_gradients_of_whole_tiles():
    def attend(function):
        return lambda q, k, v, table: function(q, k, v, **gallery.relative_positions(table))

    inputs = leaves(400, 430) | dict(table=normal(2, 21, dtype=torch.float32))
    ours = attend(lambda *tensors, **options: flasht.attention(*tensors, **options, return_lse=True))
    assert_gradients_accurate(ours, inputs, reference=attend(unfused))


def test_every_operation_of_a_score():
    slopes, cap = normal(2, 1, 1, dtype=torch.float32), torch.tensor(5.0)

    def score_mod(score, b, h, q_idx, kv_idx):
        gap = kv_idx - q_idx
        bucket = (torch.log(gap.abs().clamp(min=1).float()) * 1.7).to(torch.int64)
        smooth = score.sigmoid() + torch.sin(score) * score.cos() - torch.log1p(score**2) + torch.exp(-score.abs())
        smooth = smooth + (1 + score.square()).rsqrt() + torch.log2(2 + torch.exp2(score.clamp(max=2))) + score.relu()
        shifted = (
            cap * smooth / 4 + slopes[h, 0, 0] * gap / 64 + 2 ** -(h + 1.0) * bucket + (gap % 3 - gap // -50) * 0.1
        )
        return torch.where((gap & 7) != 5, shifted, -float("inf"))

    assert_right(leaves(70, 150), dict(score_mod=score_mod))


def test_what_a_hidden_score_would_be_never_matters():
    def score_mod(score, b, h, q_idx, kv_idx):
        return score * (q_idx - kv_idx + 1).rsqrt() + (100 - q_idx).log()

    def safe(score, b, h, q_idx, kv_idx):
        return score_mod(score, b, h, q_idx, torch.minimum(q_idx, kv_idx))

    assert_gradients_accurate(
        lambda q, k, v, **_: flasht.attention(q, k, v, True, score_mod=score_mod, return_lse=True),
        leaves(100, 100),
        causal=True,
        score_mod=safe,
    )


def test_flex_attention_s_helpers_and_an_index_out_of_range():
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    short, wide = integers(1, 0, 1).bool(), (PLACES // 100) << 40

    def reads(limit):
        return lambda b, h, q_idx, kv_idx: short[limit(kv_idx - 2)] & (wide[q_idx] != wide[kv_idx]) & (h == b)

    inputs, mask_mod = leaves(), flex.or_masks(flex.and_masks(causal, flex.noop_mask), reads(lambda x: x * 2**20))
    expected = flex.or_masks(causal, reads(lambda x: (x * 2**20).clamp(-3, 2)))
    assert_accurate(*flasht.attention(**inputs, mask_mod=mask_mod, return_lse=True), **inputs, mask_mod=expected)


def test_hidden_tiles_are_never_loaded():
    order, inputs = torch.randperm(2, device=DEVICE), leaves(130, 640)
    options = dict(mask_mod=lambda b, h, q_idx, kv_idx: (order[(q_idx ^ kv_idx) & 1] >= 0) & ((kv_idx ^ q_idx) < 256))
    out = flasht.attention(**inputs, **options)
    inputs["v"][:, 384:] = torch.nan
    assert torch.equal(flasht.attention(**inputs, **options), out)


def test_new_numbers_and_tensors_need_no_new_kernel(monkeypatch):
    keys, prepare = set(), _library.prepare
    monkeypatch.setattr(_library, "prepare", lambda problem: keys.add((info := prepare(problem)).key) or info)
    inputs = leaves()
    for window, documents in (30, PLACES // 140), (200, PLACES // 77), (1, PLACES // 3):
        options = gallery.documents_with_window(documents, window)
        assert_accurate(flasht.attention(**inputs, **options), None, **inputs, **options)
    assert len(keys) == 1


def test_a_band_takes_the_kernel_of_a_window(monkeypatch):
    keys, prepare = set(), _library.prepare
    monkeypatch.setattr(_library, "prepare", lambda problem: keys.add((info := prepare(problem)).key) or info)
    inputs = leaves(200, LENGTH)
    flasht.attention(**inputs, window=(30, 0))
    for reach in 30, 150, 0:
        options = dict(mask_mod=lambda b, h, i, j, reach=reach: causal(b, h, i, j) & (j > i - reach))
        assert_accurate(flasht.attention(**inputs, **options), None, **inputs, **options)
    assert len(keys) == 1


def test_a_traced_mod_follows_its_tensors():
    lengths, inputs = integers(150, 7), leaves()
    options = gallery.prefix_lm(lengths)
    traced = flasht.mod(options["mask_mod"])
    for _ in range(2):
        lengths += 60
        assert_accurate(flasht.attention(**inputs, mask_mod=traced), None, **inputs, **options)


@pytest.mark.parametrize("limit", [{}, dict(max_seqlen=200), dict(mask=PLACES[:200].expand(200, -1) >= 0)])
def test_a_ragged_batch_counts_within_each_sequence(limit):
    (q, k, v), ends = normal(3, LENGTH, 2, 64), (0, 200, 200, 280)
    prefixes = integers(140, 0, 9)
    out = flasht.attention(q, k, v, cu_seqlens=integers(*ends), **limit, **gallery.prefix_lm(prefixes))
    for b in 0, 2:
        part = [x[None, ends[b] : ends[b + 1]] for x in (out, q, k, v)]
        assert_accurate(part[0], None, *part[1:], **gallery.prefix_lm(prefixes[b:]))


def test_a_sequence_longer_than_max_seqlen_is_a_mistake():
    (q, k, v), mods = normal(3, LENGTH, 2, 64), gallery.prefix_lm(integers(1, 1))
    out = flasht.attention(q, k, v, cu_seqlens=integers(0, 200, LENGTH), max_seqlen=100, **mods)
    assert out[:200].isnan().all()
    assert out[200:].isfinite().all()
    with pytest.raises(flasht.InvalidError, match="sequence 0"):
        flasht.check()


def test_decoding_from_pages_with_grouped_heads():
    q, (k, v), lengths, slopes = normal(2, 3, 4, 64), normal(2, 40, 16, 2, 64), integers(300, 41), normal(4).float()

    def mods(first):
        return dict(
            mask_mod=lambda b, h, i, j: (j <= i + lengths[b + first] - 3)
            & ((j < 4 * h) | (j > lengths[b + first] - 30)),
            score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i) / 100,
        )

    table = torch.arange(40, device=DEVICE).view(2, 20)
    out = flasht.cached_attention(q, k, v, lengths, page_table=table, splits=2, **mods(0))
    for b, length in enumerate(lengths.tolist()):
        assert_accurate(
            out[b, None], None, q[b, None], *(x.view(2, 320, 2, 64)[b, None, :length] for x in (k, v)), **mods(b)
        )


def test_quantized_scores_are_whole_when_they_reach_the_mod():
    inputs, options = leaves(), dict(score_mod=lambda score, *_: score.clamp(min=0))
    inputs["k"] += 1
    expected = unfused(*(x.double() for x in inputs.values()), **options)[0]
    assert (flasht.attention(**inputs, **options, quantize=True) - expected).norm() < 0.08 * expected.norm()


@pytest.mark.parametrize("is_traced", [False, True])
def test_under_the_compiler(is_traced):
    if not is_traced and torch.__version__ < "2.11":
        pytest.skip("an older compiler needs flasht.mod")
    inputs, table = leaves(), normal(2, 21, dtype=torch.float32).requires_grad_()
    options = MASKS["documents"]() | gallery.relative_positions(table)
    options = {name: flasht.mod(function) if is_traced else function for name, function in options.items()}

    def attend():
        return flasht.attention(**inputs, **options)

    torch.compiler.reset()
    found, expected = torch.compile(attend, fullgraph=True, backend="aot_eager")(), attend()
    assert torch.equal(found, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(out.float().square().sum(), table) for out in (found, expected)), atol=1e-3, rtol=1e-3
    )


@pytest.mark.skipif(torch.__version__ < "2.11", reason="an older compiler needs flasht.mod")
@pytest.mark.parametrize(
    "symbol", ["+", "-", "*", "/", "//", "%", "**", "<", "<=", ">", ">=", "==", "!=", "&", "|", "^"]
)
def test_a_tensor_may_stand_on_either_side(symbol):
    one, (q, k, v) = torch.tensor(3, device=DEVICE), normal(3, 1, 9, 1, 64)
    score_mod = eval(
        f"lambda s, b, h, i, j: s + ((j + 1) {symbol} one) / 4 - (one {symbol} (j % 3 + 1)) / 8", dict(one=one)
    )
    torch.compiler.reset()
    for attend in flasht.attention, torch.compile(flasht.attention, fullgraph=True, backend="eager"):
        assert_accurate(attend(q, k, v, score_mod=score_mod), None, q, k, v, score_mod=score_mod)


def test_vmap_keeps_the_number_of_the_batch_entry():
    inputs, options = leaves(), dict(mask_mod=lambda b, h, q_idx, kv_idx: kv_idx <= 9 * b)
    out = torch.vmap(lambda q: flasht.attention(q, inputs["k"], inputs["v"], **options))(
        inputs["q"].expand(2, -1, -1, -1, -1)
    )
    assert_accurate(out[1], None, **inputs, **options)


@pytest.mark.parametrize(
    ("mask_mod", "message"),
    [
        (lambda b, h, i, j: i > 0 and j > 0, "use &"),
        (lambda b, h, i, j: [True, False][h], "put the list into a tensor"),
        (lambda b, h, i, j: torch.erf(i) > 0, "cannot use erf"),
        (lambda b, h, i, j: i.cumsum(0) > 0, "cannot use cumsum"),
        (lambda b, h, i, j: i < PLACES, "give each axis an index"),
        (lambda b, h, i, j: PLACES[i / 2] > 0, "an index is a float"),
        (lambda b, h, i, j: PLACES[:0][i] > 0, "empty"),
        (lambda b, h, i, j: i == "0); evil(", "cannot use a str"),
        (lambda b, h, i, j: i - j, "not bool"),
        (lambda b, h, i, j: torch.add(i, j, alpha=2) > 0, "without keywords"),
        (lambda b, h, i, j: sum((i + j for _ in range(300)), i) > 0, "over 256 operations"),
    ],
)
def test_refusals_name_the_cause(mask_mod, message):
    with pytest.raises(flasht.FlashTError, match=message):
        flasht.attention(**leaves(1, 1), mask_mod=mask_mod)


def test_a_learned_table_cannot_be_deterministic():
    options = gallery.relative_positions(normal(2, 21, dtype=torch.float32).requires_grad_())
    with pytest.raises(flasht.UnsupportedError, match="cannot be deterministic"):
        flasht.attention(**leaves(), **options, deterministic=True)
