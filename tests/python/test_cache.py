"""flasht.cached_attention."""

import pytest
import torch

import flasht
from accuracy import DEVICE, assert_accurate, integers, normal
from flasht.flash_attn.layers.rotary import apply_rotary_emb


def rotary_tables(positions, pairs):
    angles = torch.rand(positions, pairs, device=DEVICE) * 6
    return angles.cos(), angles.sin()


@pytest.mark.parametrize("interleaved", [False, True])
def test_decoding_from_pages_follows_full_attention(interleaved):
    (k, v), q, rotary = normal(2, 2, 40, 2, 64), normal(2, 40, 6, 64), rotary_tables(48, 16)
    k_pages, v_pages = torch.full((2, 7, 16, 2, 64), torch.nan, device=DEVICE).bfloat16()
    options = dict(
        page_table=integers([5, 0, 3], [1, 6, 2]), rotary=rotary, rotary_interleaved=interleaved, causal=True
    )
    outs = [
        flasht.cached_attention(
            q[:, rows], k_pages, v_pages, integers(*[rows.start] * 2), k=k[:, rows], v=v[:, rows], **options
        )
        for rows in (slice(0, 31), slice(31, 32), slice(32, 33), slice(33, 40))
    ]
    q, k = (apply_rotary_emb(x, *rotary, interleaved) for x in (q, k))
    assert_accurate(torch.cat(outs, 1), None, q, k, v, causal=True)
    assert k_pages[4].isnan().all()


def test_batch_index_padding_and_splits():
    q, (k, v) = normal(2, 1, 4, 64), normal(2, 3, 700, 2, 64)
    options = dict(cache_batch_idx=integers(2, 0), cache_leftpad=integers(0, 33), splits=3, return_lse=True)
    out, lse = flasht.cached_attention(q, k, v, integers(700, 40), **options)
    assert_accurate(out[:1], lse[:1], q[:1], k[2:], v[2:])
    assert_accurate(out[1:], lse[1:], q[1:], k[:1, 33:40], v[:1, 33:40])


def test_ragged_queries_and_new_keys():
    (q, k, v), (k_cache, v_cache) = normal(3, 31, 2, 64), normal(2, 2, 64, 2, 64)
    out = flasht.cached_attention(
        q, k_cache, v_cache, integers(0, 50), k=k, v=v, cu_seqlens=integers(0, 30, 31), causal=True
    )
    assert torch.equal(k_cache[0, :30], k[:30])
    assert torch.equal(v_cache[1, 50], v[30])
    assert_accurate(out[None, :30], None, q[None, :30], k[None, :30], v[None, :30], causal=True)
    assert_accurate(out[None, 30:], None, q[None, 30:], k_cache[1:, :51], v_cache[1:, :51])


@pytest.mark.parametrize("make_cache", [lambda: normal(1, 9, 2, 60), lambda: normal(1, 9, 64, 2).mT])
def test_a_cache_that_must_be_copied_is_still_appended_to(make_cache):
    k_cache, v_cache = make_cache(), make_cache()
    q, k, v = normal(3, 1, 1, 2, k_cache.shape[-1])
    out = flasht.cached_attention(q, k_cache, v_cache, integers(4), k=k, v=v)
    assert torch.equal(k_cache[:, 4:5], k)
    assert_accurate(out, None, q, k_cache[:, :5], v_cache[:, :5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: dict(k=x), "need new values"),
        (lambda x: dict(k=x[:, :, :1], v=x), "new_k is"),
        (lambda x: dict(k=x[:1], v=x[:1]), "new_k is"),
        (lambda x: dict(cache_seqlens=integers(1)), r"must be \(2,\)"),
        (lambda x: dict(page_table=integers(0, 1)), "page_table is"),
        (lambda x: dict(page_table=integers([0], [1]), cache_batch_idx=integers(0, 1)), "does not go with pages"),
        (lambda x: dict(rotary=rotary_tables(8, 8)), "there are none"),
        (lambda x: dict(k=x, v=x, rotary=rotary_tables(8, 40)), "rotary_dim is 80"),
        (lambda x: dict(k_cache=x[:1], v_cache=x[:1]), "set cache_batch_idx"),
    ],
)
def test_bad_arguments_name_the_cause(change, message):
    x = normal(2, 8, 2, 64)
    with pytest.raises(ValueError, match=message):
        flasht.cached_attention(**(dict(q=x, k_cache=x, v_cache=x, cache_seqlens=integers(1, 2)) | change(x)))
