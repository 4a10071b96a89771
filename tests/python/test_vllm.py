"""vLLM's own attention layers, with FlashT as their backend. `./dev integrations` runs this.

Without a GPU there is no engine, so the tests build each step's metadata, and stand in for vLLM's CUDA helpers.
"""

import importlib.metadata
import json
from itertools import accumulate

import pytest
import tomllib
import torch
from vllm import _custom_ops
from vllm.config import (
    AttentionConfig,
    CacheConfig,
    DeviceConfig,
    ModelConfig,
    SchedulerConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention, MLAAttention, mla_attention
from vllm.model_executor.models import ModelRegistry
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import utils as backend_utils

import flasht
from accuracy import DEVICE, assert_accurate, integers, normal
from flasht import _library
from support import ROOT

BLOCK, BLOCKS_FOR_A_REQUEST = 16, 32
IMAGES = {0: [(5, 40), (60, 70)], 1: [(2, 10), (30, 150)], 2: []}
LLAMA = dict(model_type="llama", hidden_size=256, num_attention_heads=4)
DEEPSEEK = dict(
    model_type="deepseek_v2",
    hidden_size=256,
    num_attention_heads=4,
    kv_lora_rank=256,
    qk_rope_head_dim=64,
    qk_nope_head_dim=32,
    v_head_dim=32,
    q_lora_rank=None,
)


class Layers(torch.nn.Module):
    """What vLLM asks of a model's class. Its own would each need more packages."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


ModelRegistry.register_model("Layers", Layers)


def choose_as_on_cuda(selected, attn_selector_config, num_heads=None):
    backend = selected.get_class()
    if reasons := backend.validate_configuration(
        device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
    ):
        raise ValueError(reasons)
    return ".".join(backend.full_cls_name())


def store(cache, slots, rows, scale):
    if cache.element_size() == 1:
        rows = (rows.float() / scale[..., None]).to(torch.float8_e4m3fn).view(cache.dtype)
    used = slots >= 0
    cache[slots[used] // BLOCK, slots[used] % BLOCK] = rows[used]


def reshape_and_cache_flash(key, value, key_cache, value_cache, slots, _, k_scale, v_scale):
    store(key_cache, slots, key, k_scale)
    store(value_cache, slots, value, v_scale)


def concat_and_cache_mla(latent, rotated, cache, slots, kv_cache_dtype, scale):
    store(cache, slots, torch.cat([latent, rotated], -1), scale)


def gather_and_maybe_dequant_cache(src_cache, dst, block_table, cu_seq_lens, seq_starts, scale, **_):
    for blocks, start, first, end in zip(block_table, seq_starts, cu_seq_lens, cu_seq_lens[1:], strict=False):
        dst[first:end] = src_cache.float()[blocks.long()].flatten(0, 1)[start : start + end - first] * scale


def merge_attn_states(output, prefix_output, prefix_lse, suffix_output, suffix_lse, **_):
    flasht.merge([prefix_output, suffix_output], [prefix_lse, suffix_lse], out=output)


class Unpinned(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        return function(*arguments, **{name: x for name, x in (keywords or {}).items() if name != "pin_memory"})


@pytest.fixture(autouse=True)
def plugged_in(monkeypatch):
    entry_points = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    importlib.metadata.EntryPoint("flasht", entry_points["vllm.general_plugins"]["flasht"], "").load()()
    selector._cached_get_attn_backend.cache_clear()
    monkeypatch.setattr(mla_attention, "get_dcp_group", lambda: type("Group", (), {"world_size": 1}))
    if DEVICE == "cpu":
        monkeypatch.setattr(current_platform, "get_attn_backend_cls", choose_as_on_cuda)
        monkeypatch.setattr(current_platform, "get_device_capability", lambda: DeviceCapability(9, 0))
        monkeypatch.setattr(mla_attention, "merge_attn_states", merge_attn_states)
        for helper in (reshape_and_cache_flash, concat_and_cache_mla, gather_and_maybe_dequant_cache):
            monkeypatch.setattr(_custom_ops, helper.__name__, helper)
    with set_default_torch_dtype(torch.bfloat16), torch.inference_mode(), Unpinned():
        yield
    flasht.check()


def configure(folder, model, cache_dtype="auto"):
    (folder / "config.json").write_text(
        json.dumps(model | dict(architectures=["Layers"], num_hidden_layers=2, vocab_size=64))
    )
    longest = BLOCK * BLOCKS_FOR_A_REQUEST
    return VllmConfig(
        model_config=ModelConfig(str(folder), skip_tokenizer_init=True, dtype="bfloat16", max_model_len=longest),
        cache_config=CacheConfig(block_size=BLOCK, cache_dtype=cache_dtype),
        scheduler_config=SchedulerConfig(
            max_num_seqs=4, max_num_batched_tokens=longest, max_model_len=longest, is_encoder_decoder=False
        ),
        attention_config=AttentionConfig(backend="CUSTOM"),
        device_config=DeviceConfig(DEVICE),
    )


class Engine:
    """Three requests, a padding request and two padding tokens, on layers that form one group."""

    def __init__(self, config, layers):
        self.config, self.layers, self.lengths = config, layers, [0, 0, 0]
        spec, backend = layers[0].get_kv_cache_spec(config), layers[0].get_attn_backend()
        self.table = torch.randperm(4 * BLOCKS_FOR_A_REQUEST, device=DEVICE).int().view(4, -1)
        for layer in layers if spec else ():
            shape = backend.get_kv_cache_shape(self.table.numel(), BLOCK, spec.num_kv_heads, spec.head_size)
            order = backend.get_kv_cache_stride_order()
            stored = torch.full([shape[axis] for axis in order], 127, dtype=spec.dtype, device=DEVICE)
            layer.kv_cache = stored.permute([order.index(axis) for axis in range(len(order))])
        names = [layer.layer_name for layer in layers]
        self.builder = backend.get_builder_cls()(spec or config.cache_config, names, config, torch.device(DEVICE))

    def step(self, tokens, padding=2):
        """Returns a context for the layers to run in."""
        self.spans = [slice(length, length + count) for length, count in zip(self.lengths, tokens, strict=True)]
        self.lengths = [span.stop for span in self.spans]
        slots = [
            self.table[request, key // BLOCK] * BLOCK + key % BLOCK
            for request, span in enumerate(self.spans)
            for key in range(span.start, span.stop)
        ]
        slots = integers(*slots, *[-1] * padding).long()
        padded = [0] * (padding > 0)
        offsets, lengths = integers(0, *accumulate([*tokens, *padded])), integers(*self.lengths, *padded)
        common = CommonAttentionMetadata(
            offsets,
            offsets.cpu(),
            lengths,
            len(lengths),
            len(slots),
            max(tokens),
            max(self.lengths),
            self.table[: len(lengths)],
            slots,
            seq_lens_cpu_upper_bound=lengths.cpu(),
            mm_req_doc_ranges=IMAGES if self.config.model_config.is_mm_prefix_lm else None,
        )
        names = [layer.layer_name for layer in self.layers]
        return set_forward_context(
            dict.fromkeys(names, self.builder.build(0, common)), self.config, slot_mapping=dict.fromkeys(names, slots)
        )

    def rows(self, histories, padding=2):
        own = [history[span] for history, span in zip(histories, self.spans, strict=True)]
        return torch.cat([*own, histories[0][:padding]])


STEPS = ((150, 20, 1), (1, 140, 3), (1, 1, 1))


def check_ordinary_layers(config, make_layer, stored=lambda x: x, mask=None, **options):
    with set_current_vllm_config(config):
        layers = [make_layer(f"model.layers.{index}.attn").to(DEVICE) for index in range(2)]
        for layer in layers:
            layer.impl.process_weights_after_loading(torch.bfloat16)
        engine = Engine(config, layers)
    histories = [(normal(3, 200, 4, 64), *normal(2, 3, 200, 2, 64)) for _ in layers]
    for tokens in STEPS:
        with engine.step(tokens):
            for layer, (q, k, v) in zip(layers, histories, strict=True):
                fused = torch.cat([engine.rows(x).flatten(1) for x in (q, k, v)], 1)
                outs = layer(*fused.split([256, 128, 128], 1)).view(-1, 4, 64).split([*tokens, 2])
                assert not outs[-1].any()
                for request, span in enumerate(engine.spans):
                    keys = slice(span.start * (layer.attn_type == "encoder_only"), span.stop)
                    rows = q[None, request, span], *(stored(x[None, request, keys]) for x in (k, v))
                    own = dict(mask=mask(request)[span, keys]) if mask else {}
                    assert_accurate(outs[request][None], None, *rows, **options, **own)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_prompts_and_decoding_share_a_plan(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(backend_utils, "_KV_CACHE_LAYOUT_OVERRIDE", layout)
    backend_utils.get_kv_cache_layout.cache_clear()
    plans, real = [], _library.plan
    monkeypatch.setattr(_library, "plan", lambda *arguments: plans.append(real(*arguments)))
    config = configure(tmp_path, LLAMA)
    check_ordinary_layers(
        config, lambda name: Attention(4, 64, 0.125, 2, cache_config=config.cache_config, prefix=name), causal=True
    )
    assert len(plans) == len(STEPS)


def test_a_window_a_softcap_slopes_and_sinks(tmp_path):
    config, sinks, slopes = configure(tmp_path, LLAMA), normal(4), [0.5, 0.1, 0.02, 0.0]
    features = dict(alibi_slopes=slopes, logits_soft_cap=5, per_layer_sliding_window=33, sinks=sinks)
    options = dict(
        alibi_slopes=torch.tensor(slopes, dtype=torch.float32, device=DEVICE), softcap=5, window=(32, 0), sinks=sinks
    )
    check_ordinary_layers(
        config,
        lambda name: Attention(4, 64, 0.125, 2, cache_config=config.cache_config, prefix=name, **features),
        **options,
    )


def test_an_fp8_cache(tmp_path):
    config = configure(tmp_path, LLAMA, "fp8")

    def make_layer(name):
        layer = Attention(4, 64, 0.125, 2, cache_config=config.cache_config, prefix=name)
        layer._k_scale.fill_(0.25), layer._v_scale.fill_(0.25)
        return layer

    check_ordinary_layers(config, make_layer, lambda x: (4 * x).to(torch.float8_e4m3fn).bfloat16() / 4, causal=True)


@pytest.mark.parametrize("window", [None, 33])
def test_an_image_s_tokens_see_each_other(tmp_path, window):
    config = configure(tmp_path, LLAMA | dict(is_mm_prefix_lm=True))

    def mask(request):
        kept = torch.ones(200, 200, dtype=torch.bool, device=DEVICE).tril()
        for first, last in IMAGES[request]:
            kept[first : last + 1, first : last + 1] = True
        return kept.triu(1 - (window or 200))

    options = dict(cache_config=config.cache_config, per_layer_sliding_window=window)
    check_ordinary_layers(config, lambda name: Attention(4, 64, 0.125, 2, prefix=name, **options), mask=mask)


def test_an_encoder(tmp_path):
    check_ordinary_layers(
        configure(tmp_path, LLAMA), lambda name: Attention(4, 64, 0.125, 2, prefix=name, attn_type="encoder_only")
    )


class Expansion(torch.nn.Linear):
    quant_method = None

    def forward(self, latent):
        return super().forward(latent), None


def test_latent_attention_follows_the_expanded_form(tmp_path):
    config, expansion = configure(tmp_path, DEEPSEEK), Expansion(256, 4 * 64, bias=False, device=DEVICE)
    with set_current_vllm_config(config):
        layer = MLAAttention(
            4, 96**-0.5, 32, 64, 32, None, 256, expansion, config.cache_config, prefix="model.layers.0.attn"
        )
        layer.to(DEVICE).process_weights_after_loading(torch.bfloat16)
        engine = Engine(config, [layer])
    assert type(layer.prefill_backend).__module__ == "flasht_vllm.latent_prefill"
    q, latent, rotated = normal(3, 200, 4, 96), normal(3, 200, 256), normal(3, 200, 1, 64)
    k, v = expansion(latent)[0].view(3, 200, 4, 64).split(32, -1)
    k = torch.cat([k, rotated.expand(-1, -1, 4, -1)], -1)
    for tokens in ((1, 20, 150), (3, 140, 0), (1, 1, 1)):
        with engine.step(tokens, padding=0):
            outs = layer(*(engine.rows(x, 0) for x in (q, latent, rotated)), output_shape=(sum(tokens), 4 * 32))
        for request, (out, span) in enumerate(zip(outs.split(tokens), engine.spans, strict=True)):
            if len(out):
                rows = q[None, request, span], k[None, request, : span.stop], v[None, request, : span.stop]
                exact = flasht.attention(*rows, causal=True).flatten(2)[0].float()
                assert (out - exact).norm() < 0.02 * exact.norm()


def test_what_cannot_be_served_is_refused_at_start_up(tmp_path):
    config = configure(tmp_path, LLAMA, "fp8_e5m2")
    with set_current_vllm_config(config):
        with pytest.raises(ValueError, match="kv_cache_dtype not supported"):
            Attention(4, 64, 0.125, cache_config=config.cache_config, prefix="a")
        with pytest.raises(ValueError, match="head_size not supported"):
            Attention(4, 60, 0.125, prefix="b")
        with pytest.raises(ValueError, match="attention type encoder_decoder"):
            Attention(4, 64, 0.125, prefix="c", attn_type="encoder_decoder")
        config.parallel_config.decode_context_parallel_size = 2
        with pytest.raises(ValueError, match="decode context parallelism"):
            Attention(4, 64, 0.125, prefix="d")
