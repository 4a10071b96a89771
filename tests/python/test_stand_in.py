"""FlashT in the place of flash-attn: how it is installed, and the names beyond the main functions."""

import subprocess
import sys
import sysconfig

import pytest
import torch

import flasht
from accuracy import DEVICE, assert_accurate, integers, normal, unfused
from flasht import flash_attn, flash_attn_3
from flasht.flash_attn import bert_padding, cute
from flasht.flash_attn import flash_attn_interface as second
from flasht.flash_attn.layers import rotary
from flasht.flash_attn.ops.triton.rotary import apply_rotary

IS_OURS = """
import importlib.metadata as metadata, flash_attn.cute, flash_attn.ops.triton.rotary, flash_attn_interface, flasht
from flash_attn_3.flash_attn_interface import _flash_attn_forward
assert flash_attn is flasht.flash_attn and flash_attn_interface is flasht.flash_attn_3
assert metadata.version("flash-attn") == flash_attn.__version__
assert metadata.version("flash-attn-4") == flash_attn.cute.__version__
assert metadata.packages_distributions()["flash_attn_interface"] == ["flash-attn-3"]
"""
COMMAND = "from flasht._aliases import main; main()"


@pytest.fixture
def python(tmp_path):
    """An environment of its own, which borrows this one's packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def run(script, *arguments):
        return subprocess.run([tmp_path / "bin/python", "-c", script, *arguments], capture_output=True, text=True)

    run.packages = packages
    return run


def test_one_command_serves_every_later_process(python):
    assert "now stands in" in python(COMMAND).stdout
    assert python(COMMAND).returncode == 0
    assert python(IS_OURS).stderr == ""
    python(COMMAND, "--remove")
    assert "No module named 'flash_attn'" in python("import flash_attn").stderr


def test_a_real_flash_attn_is_never_hidden(python):
    python(COMMAND)
    (python.packages / "flash_attn.py").write_text("real = True")
    assert python("from flash_attn import real").returncode == 0
    assert "a real flash_attn is installed" in python(COMMAND).stderr


def test_the_function_serves_child_processes(python):
    child = f"subprocess.run([sys.executable, '-c', {IS_OURS!r}], check=True)"
    assert python(f"import flasht, subprocess, sys; flasht.install_as_flash_attn(); {child}").stderr == ""


def test_a_window_may_be_a_tensor_and_a_result_may_be_viewed():
    q, k, v = normal(3, 1, 40, 2, 60)
    out = flash_attn.flash_attn_func(q, k, v, window_size=torch.tensor([5, 3]))
    assert_accurate(out.view(-1).view(q.shape), None, q, k, v, window=(5, 3))


@pytest.mark.parametrize("ragged", [False, True])
def test_the_passes_apart_repeat_autograd(ragged):
    qkv, d_out, offsets = normal(2, 40, 3, 2, 64), normal(2, 40, 2, 64), integers(0, 33, 80)
    qkv, d_out, sizes = (
        (qkv.flatten(0, 1), d_out.flatten(0, 1), (offsets, offsets, 47, 47)) if ragged else (qkv, d_out, ())
    )
    prefix, rows, d_qkv = "_flash_attn_varlen" if ragged else "_flash_attn", qkv.unbind(-3), torch.empty_like(qkv)
    options = 0.25, 0.2, True, 20, -1, 0.0, None
    torch.manual_seed(1)
    out, lse, _, state = getattr(second, f"{prefix}_forward")(*rows, *sizes, *options, False)
    getattr(second, f"{prefix}_backward")(d_out, *rows, out, lse, *d_qkv.unbind(-3), *sizes, *options, True, state)
    torch.manual_seed(1)
    whole = getattr(flash_attn, f"{prefix[1:]}_func")(
        *qkv.requires_grad_().unbind(-3), *sizes, 0.25, 0.2, True, (20, -1)
    )
    assert torch.equal(out, whole)
    torch.testing.assert_close(d_qkv, torch.autograd.grad(whole, qkv, d_out)[0], atol=0.06, rtol=0.02)


def test_s_dmask_gives_the_weights_and_what_was_dropped():
    q, (k, v) = normal(1, 20, 2, 64), normal(2, 1, 300, 2, 64)
    out, _, signed = flash_attn.flash_attn_func(q, k, v, 0.25, return_attn_probs=True)
    assert signed.shape == (1, 2, 128, 384)
    signed = signed[..., :20, :300].float()
    weights = signed.clamp(min=0) / signed.abs().sum(-1, keepdim=True) / 0.75
    assert abs((signed < 0).float().mean() - 0.25) < 0.02
    torch.testing.assert_close(torch.einsum("bhqk,bkhd->bqhd", weights, v.float()), out.float(), atol=0.01, rtol=0)


def test_the_third_version_s_passes():
    (q, k, v), sinks = normal(3, 1, 48, 2, 64), normal(2)
    out, lse, *_ = flash_attn_3._flash_attn_forward(q, k, v, causal=True, window_size_left=9)
    assert_accurate(out, lse, q, k, v, window=(9, 0))
    d_q = flash_attn_3._flash_attn_backward(out, q, k, v, out, lse, causal=True, window_size=(9, -1))[0]
    exact = q.double().requires_grad_()
    (expected,) = torch.autograd.grad(unfused(exact, k.double(), v.double(), window=(9, 0))[0], exact, out.double())
    torch.testing.assert_close(d_q.double(), expected, atol=0.05, rtol=0.02)
    pages = dict(page_table=integers([0, 1, 2]), seqused_k=integers(40), cu_seqlens_q=integers(0, 48))
    paged = flash_attn_3._flash_attn_forward(q[0], k.view(3, 16, 2, 64), v.view(3, 16, 2, 64), **pages)[0]
    assert_accurate(paged[None], None, q, k[:, :40], v[:, :40])
    out, lse, _, _ = flash_attn_3.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, sinks=sinks)
    assert_accurate(out, lse, q, k, v, sinks=sinks)


def test_the_fourth_version():
    (q, k, v), sinks, offsets = normal(3, 1, 48, 2, 64), normal(2), integers(0, 48)
    options = dict(window_size=(9, None), causal=True, learnable_sink=sinks)
    assert_accurate(*cute.flash_attn_func(q, k, v, return_lse=True, **options), q, k, v, window=(9, 0), sinks=sinks)
    ragged = cute.flash_attn_varlen_func(q[0], k[0], v[0], None, offsets, offsets, 48, 48, **options)
    pages = dict(cu_seqlens_q=offsets, seqused_k=integers(48), page_table=integers([0]))
    for out, _ in (ragged, cute.flash_attn_varlen_func(q[0], k, v, **pages, **options)):
        assert_accurate(out[None], None, q, k, v, window=(9, 0), sinks=sinks)
    with pytest.raises(flasht.UnsupportedError, match="score_mod"):
        cute.flash_attn_func(q, k, v, score_mod=print)


@pytest.mark.parametrize("causal", [False, True])
def test_rotary_with_e4m3_queries(causal):
    if DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("e4m3 queries need sm_90")
    (q, k, v), angles = normal(3, 2, 3, 2, 64).to(torch.float8_e4m3fn), torch.rand(50, 16, device=DEVICE) * 6
    caches = normal(2, 2, 50, 2, 64).to(q.dtype)
    wide = caches.bfloat16()
    options = dict(rotary_cos=angles.cos(), rotary_sin=angles.sin(), cache_seqlens=integers(40, 7), causal=causal)
    found = flash_attn_3.flash_attn_with_kvcache(q, *caches, k, v, **options).float()
    expected = flash_attn_3.flash_attn_with_kvcache(q.bfloat16(), *wide, k.bfloat16(), v.bfloat16(), **options).float()
    assert (found - expected).norm() < 0.07 * expected.norm()


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_forms_of_rotary_agree(interleaved):
    qkv, module = normal(2, 9, 3, 2, 16).float(), rotary.RotaryEmbedding(8, 100, interleaved, device=DEVICE)
    angles = torch.arange(3, 12, device=DEVICE)[:, None] * 100 ** -torch.linspace(0, 0.75, 4, device=DEVICE)
    q, k = (rotary.apply_rotary_emb_torch(qkv[:, :, i], angles.cos(), angles.sin(), interleaved) for i in range(2))
    expected = torch.stack([q, k, qkv[:, :, 2]], 2)
    torch.testing.assert_close(module(qkv.clone(), seqlen_offset=3), expected)
    torch.testing.assert_close(
        module(qkv.flatten(2, 3).clone(), None, integers(3, 3), num_heads_q=2), expected.flatten(2, 3)
    )
    torch.testing.assert_close(module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), 3), (q, expected[:, :, 1:]))
    back = apply_rotary(q, angles.cos(), angles.sin(), interleaved=interleaved, conjugate=True)
    torch.testing.assert_close(back, qkv[:, :, 0])


def test_sequences_that_share_a_row():
    tokens = torch.arange(8, device=DEVICE).view(2, 4)
    found = bert_padding.unpad_input_for_concatenated_sequences(tokens, integers([2, 1, 0, 0], [4, 0, 0, 0]))
    assert [found[0].tolist(), found[2].tolist(), found[3]] == [[0, 1, 2, 4, 5, 6, 7], [0, 2, 3, 7], 4]
