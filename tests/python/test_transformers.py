"""Small models beside their own eager attention."""

import pytest
import torch

import flasht
from accuracy import DEVICE, integers
from flasht._transformers import attention_forward

transformers = pytest.importorskip("transformers", "5")

SIZES = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.1)
DECODER = SIZES | dict(
    vocab_size=100, num_key_value_heads=1, head_dim=32, pad_token_id=0, bos_token_id=1, eos_token_id=2
)
CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER | dict(sliding_window=8, attn_logit_softcapping=2.0, query_pre_attn_scalar=16),
    "gpt_oss": DECODER | dict(sliding_window=8, num_local_experts=2, num_experts_per_tok=2),
    "bert": SIZES | dict(vocab_size=100, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
    "vit": SIZES | dict(image_size=32, patch_size=8),
}
DECODERS = ("llama", "gemma2", "gpt_oss")


def build(kind, implementation, dtype):
    torch.manual_seed(0)
    auto = {"bert": transformers.AutoModelForMaskedLM, "vit": transformers.AutoModelForImageClassification}
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    model = auto.get(kind, transformers.AutoModelForCausalLM).from_config(config, attn_implementation=implementation)
    return model.half().to(DEVICE, dtype)


def make_inputs(kind, layout):
    if kind == "vit":
        return dict(pixel_values=torch.randn(2, 3, 32, 32, device=DEVICE).half())
    tokens, kept = torch.randint(3, 100, (2, 24), device=DEVICE), torch.ones(2, 24, device=DEVICE, dtype=torch.long)
    if layout == "packed":
        return dict(input_ids=tokens[:1], position_ids=integers([*range(10), *range(14)]).long(), use_cache=False)
    kept[0, {"left": slice(7), "right": slice(17, 24), "full": slice(0)}[layout]] = 0
    return dict(input_ids=tokens, attention_mask=kept)


def logits_and_gradients(model, inputs):
    logits = model(**inputs).logits.float()
    logits = logits[inputs["attention_mask"].bool()] if "attention_mask" in inputs else logits
    logits.logsumexp(-1).sum().backward()
    return logits.detach(), torch.cat([p.grad.float().flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize(
    ("kind", "layout"),
    [(kind, layout) for kind in DECODERS for layout in ("full", "left", "right", "packed")]
    + [("bert", "full"), ("bert", "left"), ("bert", "right"), ("vit", "full")],
)
def test_logits_and_gradients_agree(kind, layout):
    inputs, name = make_inputs(kind, layout), flasht.register_with_transformers()
    runs = (("eager", torch.float32), ("eager", torch.float16), (name, torch.float16))
    for exact, eager, ours in zip(*(logits_and_gradients(build(kind, *run), inputs) for run in runs), strict=True):
        assert (ours - exact).norm() <= 2 * (eager - exact).norm() <= 0.02 * exact.norm()


@pytest.mark.parametrize("kind", DECODERS)
@pytest.mark.parametrize(("layout", "cache"), [("left", None), ("full", "static")])
def test_greedy_generation_agrees(kind, layout, cache):
    options = make_inputs(kind, layout) | dict(
        max_new_tokens=6, do_sample=False, cache_implementation=cache, disable_compile=True
    )
    models = (build(kind, name, torch.float16) for name in ("eager", flasht.register_with_transformers()))
    assert torch.equal(*(model.generate(**options) for model in models))


def test_the_window_and_packed_lengths():
    zeros, offsets = torch.zeros(1, 1, 4, 32, device=DEVICE).half(), integers(0, 1, 4)
    counting = zeros + torch.arange(4, device=DEVICE)[:, None]

    def first_column(**options):
        return attention_forward(torch.nn.Module(), zeros, zeros, counting, None, **options)[0][0, :, 0, 0].tolist()

    assert first_column(sliding_window=2) == [0, 0.5, 1.5, 2.5]
    assert first_column(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets) == [0, 1, 1.5, 2]
