"""Libraries that import flash-attn, with FlashT in its place. `./dev integrations` runs this."""

import ast
import importlib
import importlib.util
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import flasht
from accuracy import DEVICE, integers, normal, unfused
from flasht import _launch

flasht.install_as_flash_attn()

import diffusers  # noqa: E402
import transformers  # noqa: E402
from diffusers.models import attention_dispatch  # noqa: E402

from model_sweep import relative_error  # noqa: E402
from tiny_models import loaded, random_model, tiny_config  # noqa: E402

ABSENT = ("flash_attn.ops.triton.cross_entropy",)  # it is no attention, and verl does without it


attention_dispatch._wrapped_flash_attn_3.register_kernel("cpu")(attention_dispatch._wrapped_flash_attn_3._init_fn)


@pytest.fixture
def launches(monkeypatch):
    passes, real = [], _launch.run

    def run(inputs, results, options):
        passes.append("backward" if "d_out" in inputs else "forward")
        real(inputs, results, options)  # returns nothing to remember it by

    monkeypatch.setattr(_launch, "run", run)
    return passes


@pytest.mark.parametrize("package", ["diffusers", "megatron", "ring_flash_attn", "transformers", "verl"])
def test_every_name_that_a_library_imports_exists(package):
    (folder,) = importlib.util.find_spec(package).submodule_search_locations
    texts = (text for file in Path(folder).rglob("*.py") if "from flash_attn" in (text := file.read_text()))
    lines = [node for text in texts for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    wanted = {(line.module, name.name) for line in lines if not line.level for name in line.names}
    wanted = {(module, name) for module, name in wanted if module.startswith("flash_attn") and module not in ABSENT}
    assert wanted
    assert [pair for pair in wanted if not hasattr(importlib.import_module(pair[0]), pair[1])] == []


def flux():
    sizes = dict(num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2, in_channels=4)
    model = diffusers.FluxTransformer2DModel(
        **sizes, joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8)
    )
    inputs = dict(
        hidden_states=normal(2, 30, 4), encoder_hidden_states=normal(2, 7, 8), pooled_projections=normal(2, 8)
    )
    return model, inputs | dict(timestep=normal(2).abs(), img_ids=normal(30, 3), txt_ids=normal(7, 3))


def wan():
    sizes = dict(num_layers=1, num_attention_heads=2, attention_head_dim=24, in_channels=4, out_channels=4)
    model = diffusers.WanTransformer3DModel(**sizes, text_dim=8, freq_dim=8, ffn_dim=16, rope_max_seq_len=16)
    return model, dict(
        hidden_states=normal(2, 4, 2, 8, 8), encoder_hidden_states=normal(2, 7, 8), timestep=integers(3, 9)
    )


@pytest.mark.parametrize("backend", ["flash", "flash_varlen", "_flash_varlen_3", "_flash_3"])
@pytest.mark.parametrize("make", [flux, wan])
def test_diffusers_agrees_with_its_default(make, backend, launches):
    model, inputs = make()
    model.to(DEVICE, torch.float16)
    inputs = {name: x.half() if x.is_floating_point() else x for name, x in inputs.items()}
    has_gradients = backend != "_flash_3"  # diffusers wraps that one in an op that has none

    def results(name):
        with diffusers.attention_backend(name), torch.set_grad_enabled(has_gradients):
            out = model(**inputs).sample.float()
        gradients = torch.autograd.grad(out.square().sum(), list(model.parameters())) if has_gradients else [out]
        return out.detach(), torch.cat([gradient.flatten().float() for gradient in gradients])

    for expected, found in zip(results("native"), results(backend), strict=True):
        assert relative_error(found, expected) < 0.01
    assert launches.count("forward") == 2
    assert launches.count("backward") == 2 * has_gradients


def test_diffusers_drives_the_passes_apart():
    class Context:
        def save_for_backward(self, *tensors):
            self.saved_tensors = tensors

    context, (q, k, v, d_out) = Context(), normal(4, 2, 30, 2, 64)
    attention_dispatch._flash_attention_forward_op(context, q, k, v)
    found = attention_dispatch._flash_attention_backward_op(context, d_out)[0]
    exact = q.double().requires_grad_()
    (expected,) = torch.autograd.grad(unfused(exact, k.double(), v.double())[0], exact, d_out.double())
    assert relative_error(found.double(), expected) < 0.01


def run_ring(rank, folder):
    sys.modules["ring_flash_attn.adapters"] = mock.Mock()  # they are written for transformers 4
    import ring_flash_attn

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    qkv, d_out = normal(1, 80, 3, 2, 64), normal(1, 80, 2, 64)
    exact = qkv.double().requires_grad_()
    expected = unfused(*exact.unbind(2), causal=True)[0]
    expected.backward(d_out.double())
    places = torch.arange(80).view(4, 20)
    in_order, zigzag = places[2 * rank : 2 * rank + 2].flatten(), places[[rank, 3 - rank]].flatten()
    for rows, attend in (
        (in_order, lambda x: ring_flash_attn.ring_flash_attn_qkvpacked_func(x, causal=True)),
        (zigzag, lambda x: ring_flash_attn.zigzag_ring_flash_attn_qkvpacked_func(x, causal=True)),
        (
            in_order,
            lambda x: ring_flash_attn.ring_flash_attn_varlen_qkvpacked_func(x[0], integers(0, 40), 40, causal=True)[
                None
            ],
        ),
    ):
        share = qkv[:, rows].requires_grad_()
        out = attend(share)
        out.backward(d_out[:, rows])
        assert relative_error(out.detach().double(), expected[:, rows].detach()) < 0.01
        assert relative_error(share.grad.double(), exact.grad[:, rows]) < 0.01


@pytest.mark.skipif(DEVICE != "cpu", reason="gloo sends host memory")
def test_ring_attention_over_two_processes(tmp_path):
    torch.multiprocessing.spawn(run_ring, (tmp_path,), 2)


@pytest.mark.parametrize("version", [2, 3, 4])
def test_transformers_own_flash_paths(version, launches, monkeypatch):
    monkeypatch.setattr(transformers.utils.import_utils, "is_torch_cuda_available", lambda: True)
    for each in 2, 3, 4:  # earlier tests asked, and saw no GPU
        getattr(transformers.utils, f"is_flash_attn_{each}_available").cache_clear()
    assert getattr(transformers.utils, f"is_flash_attn_{version}_available")()
    eager = random_model(transformers.AutoModelForCausalLM, tiny_config("mistral"))
    ours = loaded(eager, "eager")
    ours.config._attn_implementation = f"flash_attention_{version}"  # loading would ask the GPU for its capability
    tokens, kept = integers(*range(8, 56)).view(2, 24).long(), torch.arange(24, device=DEVICE) >= integers([0], [5])
    found, exact = (model(tokens, attention_mask=kept.long()).logits[kept].detach().float() for model in (ours, eager))
    assert relative_error(found, exact) < 0.01
    assert launches
