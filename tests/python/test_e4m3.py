"""FP8 from Python: tensors, descales, the cache and the quantizer."""

import pytest
import torch

import flasht
from accuracy import assert_accurate, normal, unfused
from flasht import flash_attn_3

E4M3 = torch.float8_e4m3fn


def error(out, q, k, v, **options):
    exact = unfused(q.double(), k.double(), v.double(), **options)[0]
    return ((out.double() - exact).norm() / exact.norm()).item()


def descales_like(*shape):
    return 0.5 + normal(*shape, dtype=torch.float32).sigmoid()


def by_row(descales, length):
    return descales.repeat_interleave(128, 1)[:, :length, :, None]


def test_descales_for_the_tensor_each_head_and_each_block():
    q, (k, v) = normal(2, 200, 4, 64).to(E4M3), normal(2, 2, 300, 2, 64).to(E4M3)
    of_q, of_k, of_v = descales_like(2, 2, 4), descales_like(1)[0], descales_like(2, 3, 2)
    for _ in range(2):  # the second call is replayed
        out = flasht.attention(q, k, v, True, descales=(of_q, of_k, of_v), out_dtype=torch.float16)
        values = q.float() * by_row(of_q, 200), k.float() * of_k, v.float() * by_row(of_v, 300)
        assert out.dtype == torch.float16
        assert error(out, *values, causal=True) <= 0.03


def test_flash_attention_3_has_descales_for_each_kv_head():
    q, (k, v) = normal(2, 100, 4, 56).to(E4M3), normal(2, 2, 100, 2, 56).to(E4M3)
    of_q, of_k, of_v = descales_like(3, 2, 2)
    out = flash_attn_3.flash_attn_func(q, k, v, q_descale=of_q, k_descale=of_k, v_descale=of_v)
    pairs = ((q, of_q.repeat_interleave(2, 1)), (k, of_k), (v, of_v))
    assert out.dtype == torch.bfloat16
    assert error(out, *(x.float() * descale[:, None, :, None] for x, descale in pairs)) <= 0.03


def test_new_keys_are_divided_by_the_descales_as_they_enter_an_e4m3_cache():
    (q, k, v), (k_cache, v_cache) = normal(3, 1, 2, 2, 64), normal(2, 1, 100, 2, 64).to(E4M3)
    lengths, descale = torch.tensor([70], device=q.device), torch.tensor([0.5, 2.0], device=q.device)
    out = flasht.cached_attention(q, k_cache, v_cache, lengths, k=k, v=v, descales=(None, descale, descale))
    assert torch.equal(k_cache[:, 70:72].float(), (k / descale[:, None]).to(E4M3).float())
    assert_accurate(out, None, q, *((x[:, :72].float() * descale[:, None]).bfloat16() for x in (k_cache, v_cache)))


def test_the_quantizer_halves_the_error_of_outliers():
    torch.manual_seed(0)
    # The gain grows with the length, and the emulator has time only for short rows.
    length, share = (8192, 1 / 2) if normal(1).is_cuda else (1024, 2 / 3)
    inputs = normal(3, 1, length, 2, 128, dtype=torch.float32)
    inputs = (inputs + 10 * torch.randn_like(inputs) * (torch.rand_like(inputs) < 0.001)).bfloat16()
    descales = tuple(x.float().abs().max() / 448 for x in inputs)
    whole = flasht.attention(
        *((x / s).to(E4M3) for x, s in zip(inputs.float(), descales, strict=True)), descales=descales
    )
    ours, theirs = error(flasht.attention(*inputs, quantize=True), *inputs), error(whole, *inputs)
    print(f"quantizer {ours:.4f}, one descale for each tensor {theirs:.4f}")
    assert ours <= share * theirs


def test_the_compiler_knows_the_output_s_dtype():
    q, k, v = normal(3, 1, 100, 2, 64).to(E4M3)
    compiled = torch.compile(lambda *inputs: flasht.attention(*inputs) * 2, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, v), flasht.attention(q, k, v) * 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, y: flasht.attention(y, x, x), "must match"),
        (lambda x, y: flasht.attention(x, y, x), "must match"),
        (lambda x, y: flasht.attention(x, x, x, descales=(None, x[0, 0, 0, :1].float(), None)), "k is not e4m3"),
        (lambda x, y: flasht.attention(y, y, y, descales=(x[0, 0].float(), None, None)), "must broadcast"),
        (lambda x, y: flasht.attention(y, y, y, descales=(x[:, :3, :, 0].float(), None, None)), "1 blocks"),
        (lambda x, y: flasht.attention(y, y, y, quantize=True), "takes 16-bit"),
        (lambda x, y: flasht.attention(y, y, y, dropout=0.1), "dropout needs"),
        (lambda x, y: flasht.attention(y, y, y, out_dtype=torch.float32), "float16 or bfloat16"),
        (lambda x, y: flasht.attention(x, x, x, out_dtype=torch.float16), "only an e4m3 q"),
        (lambda x, y: flasht.attention(x.requires_grad_(), x, x, quantize=True), "in e4m3 has no gradient"),
    ],
)
def test_refusals(call, message):
    x = normal(1, 100, 2, 64)
    with pytest.raises(ValueError, match=message):
        call(x, x.to(E4M3))
