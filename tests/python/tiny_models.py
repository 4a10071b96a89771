"""Builds a tiny random model of any type in transformers, by shrinking its default config."""

import copy
import re

import torch
import transformers

from accuracy import DEVICE

VOCABULARY, LAYERS, WINDOW = 128, 2, 8
MOST_PARAMETERS = 30_000_000

# The first pattern that matches the whole name of an integer field gives its value. Every token goes to every expert,
# since rounding would otherwise change the routes.
SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|dim|embed_dim|embedding_size|embedding_dim|word_embed_proj_dim": 64,
    r"(input|output)_embedding_size|(attention|true|backbone)_hidden_size|lru_width|d_embed": 64,
    r"hidden_size_global|adapter_(in|out)(_dim|put_size)": 64,
    r".*(intermediate|ffn|mlp|feed_forward|ffn_hidden)_(size|dim)(_mlp)?|d_ff|dff|d_inner|n_inner|hidden_dim": 64,
    r"(swa_)?(num_key_value_heads|num_kv_heads|num_global_key_value_heads|kv_n_heads)": 1,
    r"(swa_|encoder_|decoder_)?(num_attention_heads|attention_heads|n_heads?|num_heads)": 2,
    r"num_(en|de)coder_attention_heads|index(er)?_n_heads|(swa|linear)_num_(key_|value_)?heads": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim|swa_qk_(rope|nope)_head_dim|hidden_size_per_layer_input": 16,
    r"(swa_|global_|v_|swa_v_|qk_|index_|indexer_|attention_|linear_|linear_key_|linear_value_)?head_dim": 32,
    r"d_head|dim_head|d_kv|kv_channels|attention_head_size|.*_lora_rank": 32,
    r"num_hidden_layers|n_layers?|num_layers|(num_)?(en|de)coder_layers|depth": LAYERS,
    r"(moe_)?(num_local_experts|num_experts|n_routed_experts)|num_experts_per_tok(en)?|moe_top_?k": 2,
    r"moe_k|top_k_experts|zero_expert_num|index_num_heads|n_shared_experts": 2,
    r"n_groups?|topk_group|o_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers|num_expert_groups?": 1,
    r"sliding_window(_size)?|attention_chunk_size|local_attention|attention_window(_size)?|window_size": WINDOW,
    r"index_topk|indexer_budget|local_attention_window_len": WINDOW,
    r"index_block_size": 4,
    r"index_topk_blocks": 3,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 4,
    r"mamba_d_head|mamba_head_dim": 32,
    r"mamba_d_ssm": 128,
    r"mamba_d_state|ssm_state_size|state_size|(mamba_)?chunk_size": 16,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
# What the patterns get wrong for one config, or cannot know.
ROPE = dict(rope_type="default", rope_theta=10000.0)
HYBRID = dict(layer_types=["linear_attention", "full_attention"], num_hidden_layers=2)
SPECIAL = {
    "bamba": dict(attn_layer_indices=[1]),
    "blt": dict(encoder_hash_byte_group_vocab=64, num_hidden_layers=2),
    "codegen": dict(n_head=4),
    "cohere_compass_text": dict(rope_parameters={"full_attention": ROPE | dict(mrope_section=[6, 5, 5])}),
    "dbrx": dict(
        attn_config=dict(kv_n_heads=1, rope_theta=10000.0, clip_qkv=8.0),
        ffn_config=dict(ffn_hidden_size=64, hidden_size=64),
    ),
    "deepseek_v4": dict(compress_rates=dict(compressed_sparse_attention=2, heavily_compressed_attention=4)),
    "dory": dict(layer_types=None, num_hidden_layers=4, n_input_layers=1, n_recurrent_layers=2, n_output_layers=1),
    "dots3_note_text": dict(per_layer_config={}),
    "esm": dict(pad_token_id=1, mask_token_id=3),
    "granitemoehybrid": HYBRID,
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "kolibri1_1": dict(
        num_hidden_layers=3,
        layer_types=["sliding_attention", "indexed_attention", "indexed_attention"],
        index_layers=[1],
        kv_source_layers=[0, 1, 1],
        index_compression=2,
        index_num_local_tokens=2,
        index_num_sink_tokens=2,
    ),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"]),
    "mamba2": dict(num_heads=4),
    "minimax_m3_vl_text": dict(layer_types=["full_attention", "minimax_m3_sparse"], index_n_heads=1),
    "mobilebert": dict(intra_bottleneck_size=64),
    "perceiver": dict(d_latents=64, num_latents=8, num_self_attends_per_block=2),
    "qwen4_exp_text": dict(
        indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=32, indexer_budget=8, indexer_compress_ratio=2
    ),
    "recurrent_gemma": dict(num_hidden_layers=3),
    "reformer": dict(axial_pos_embds_dim=[32, 32], attn_layers=["local", "local"]),
    "xlstm": dict(hidden_size=128, embedding_dim=128, num_blocks=2),
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(
        layers_block_type=["linear_attention", "hybrid", "hybrid"],
        num_hidden_layers=3,
        attention_hidden_size=128,
        attention_head_dim=64,
    ),
    "zamba2": dict(hybrid_layer_ids=[1], attention_hidden_size=128, attention_head_dim=64, kv_channels=32),
    "zaya": dict(num_experts_per_tok=1),
}
NEEDED_THOUGH_NONE = "num_key_value_heads|vocab_size|num_experts_per_tok|n_routed_experts|n_shared_experts|head_dim"


def _shrunk_fields(default):
    fields = {}
    for name, value in default.to_dict().items():
        if type(value) is int or (value is None and re.fullmatch(NEEDED_THOUGH_NONE, name)):
            if name.endswith(("_token_id", "_token_index")) and value >= VOCABULARY:
                fields[name] = 2
            elif sizes := [size for pattern, size in SIZES.items() if re.fullmatch(pattern, name)]:
                fields[name] = sizes[0]
        elif name == "eos_token_id" and value:
            fields[name] = 2
    if "qk_rope_head_dim" in fields and getattr(default, "head_dim", None) == default.qk_rope_head_dim:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    return fields


def _one_layer_of_each_kind(default, fields):
    count = getattr(default, "num_hidden_layers", None)
    lists = {name: v for name, v in default.to_dict().items() if isinstance(v, list) and count and len(v) == count}
    kinds = [str(kind) for kind in zip(*lists.values(), strict=True)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:6]
    if not kept:
        return fields
    kept = kept if len(kept) > 1 else kept * LAYERS
    counts = {name: len(kept) for name in fields if re.fullmatch("num_hidden_layers|n_layers?|num_layers", name)}
    return fields | counts | {name: [values[index] for index in kept] for name, values in lists.items()}


def _shrunk(default, grouped, changes):
    fields = _one_layer_of_each_kind(default, _shrunk_fields(default))
    if not grouped:
        fields |= {name: 2 for name in fields if re.fullmatch(".*num_(key_value|kv)_heads", name)}
    parts = {name: getattr(default, name, None) for name in default.sub_configs}
    for name, part in parts.items():
        if isinstance(part, transformers.PreTrainedConfig):
            fields[name] = _shrunk(part, grouped, changes if name == "text_config" else {})
    fields |= SPECIAL.get(default.model_type, {}) | ({} if "text_config" in parts else changes)
    return type(default)(**copy.deepcopy(fields))


def tiny_config(kind, grouped=True, **changes):
    """`grouped` shares one KV head between the two heads. `changes` go to the text model's config."""
    return _shrunk(transformers.CONFIG_MAPPING[kind](), grouped, changes)


def _randomize(model):
    """Default weights are so small, or even zero, that attention would hardly show in the logits."""
    for name, parameter in model.named_parameters():
        if not parameter.is_floating_point():
            continue
        if parameter.dim() > 1 and "conv" not in name:
            parameter.normal_(std=max(parameter.shape[-1], 64) ** -0.5)
        else:
            parameter.nan_to_num_().clamp_(-8, 8).add_(0.1 * torch.randn_like(parameter))
        parameter.copy_(parameter.half())


def random_model(auto_class, config, seed=0):
    """In float32, with weights that fp16 holds exactly."""
    with torch.device("meta"):
        size = auto_class.from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(seed)
    model = auto_class.from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)
    with torch.no_grad():
        _randomize(model)
    return model.to(DEVICE).eval()


def loaded(original, implementation, dtype=torch.float16, whole=False):
    """A copy, made as from a checkpoint. Layers that transformers keeps in float32 are converted too if `whole`."""
    options = dict(config=copy.deepcopy(original.config), attn_implementation=implementation, dtype=dtype)
    weights = {name: weight.clone() for name, weight in original.state_dict().items()}
    model = type(original).from_pretrained(None, state_dict=weights, **options).to(DEVICE)
    return model.to(dtype) if whole else model
