"""Packed batches, keywords and loading under transformers, beside eager attention."""

import copy
import pickle
from functools import cache
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flasht
from accuracy import DEVICE, integers, normal, unfused

transformers = pytest.importorskip("transformers", "5")

from flasht._transformers import attention_forward, forward  # noqa: E402
from model_sweep import relative_error  # noqa: E402
from tiny_models import loaded, random_model, tiny_config  # noqa: E402

NAME = flasht.register_with_transformers()
TOKENS = torch.randint(8, 120, (1, 24), generator=torch.Generator().manual_seed(0)).to(DEVICE)
POSITIONS = integers([*range(10), *range(14)]).long()
OFFSETS = dict(cu_seq_lens_q=integers(0, 10, 24), cu_seq_lens_k=integers(0, 10, 24), max_length_q=14, max_length_k=14)
SHARED_KV = dict(num_hidden_layers=4, num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2)
GEMMA4_ROUNDING = 0.03  # its scores are not scaled down


def models(kind, auto_class=transformers.AutoModelForCausalLM, **changes):
    eager = random_model(auto_class, tiny_config(kind, **changes))
    return eager, loaded(eager, NAME)


@cache
def gemma4():
    return models("gemma4_text", **SHARED_KV)


def assert_close(found, exact, bound=0.01):
    assert relative_error(found.detach().float(), exact.detach()) < bound


def each_document_alone(eager):
    return torch.cat([eager(part).logits for part in TOKENS.split((10, 14), dim=1)], dim=1)


@pytest.fixture
def kernel_calls():
    with mock.patch.object(forward, "attention", wraps=flasht.attention) as attention:
        yield attention.call_args_list


@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize(
    "keywords",
    [
        dict(position_ids=POSITIONS),
        dict(position_ids=POSITIONS, use_cache=True),
        dict(position_ids=POSITIONS, attention_mask=torch.ones_like(TOKENS)),
        dict(position_ids=POSITIONS, **OFFSETS),
        OFFSETS,
    ],
    ids=["positions", "cache", "no padding", "both", "offsets"],
)
def test_packed_documents_stay_apart(kind, keywords):
    eager, ours = models(kind)
    assert_close(ours(TOKENS, **keywords).logits, each_document_alone(eager))


def test_documents_stay_apart_however_the_model_is_called():
    eager, ours = models("llama")
    exact = eager.model(TOKENS, position_ids=POSITIONS, use_cache=False)[0]
    ours(TOKENS)
    assert_close(ours.model.forward(TOKENS, position_ids=POSITIONS)[0], exact)
    assert_close(ours.model(TOKENS, None, POSITIONS)[0], exact)
    assert_close(ours.model(TOKENS.expand(2, -1), position_ids=POSITIONS)[0][1:], exact)
    assert_close(pickle.loads(pickle.dumps(ours.model))(TOKENS, position_ids=POSITIONS)[0], exact)


def test_other_implementations_are_left_as_they_were():
    eager, ours = models("llama")
    ours.set_attn_implementation("eager")
    joined = ours(TOKENS, position_ids=POSITIONS, output_attentions=True)
    assert len(joined.attentions) == 2
    assert relative_error(joined.logits.detach(), each_document_alone(eager).detach()) > 0.1


def test_a_jump_in_positions_starts_no_document():
    eager, ours = models("llama")
    positions = integers([*range(10), *range(50, 64)]).long()
    assert_close(ours(TOKENS, position_ids=positions).logits, eager(TOKENS, position_ids=positions).logits)


def test_documents_are_refused_after_earlier_tokens_or_in_a_static_cache():
    _, ours = models("llama")
    for kept in (ours(TOKENS).past_key_values, transformers.StaticCache(ours.config, max_cache_len=32)):
        with pytest.raises(flasht.UnsupportedError, match=r"'llama'.*pass no cache"):
            ours(TOKENS, position_ids=POSITIONS, past_key_values=kept)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_offsets_run_as_a_ragged_batch_when_the_mask_says_no_more(kind, kernel_calls):
    models(kind)[1](TOKENS, position_ids=POSITIONS, use_cache=False, **OFFSETS)
    assert [("cu_seqlens" in call.kwargs, call.kwargs.get("mask")) for call in kernel_calls] == [(True, None)] * 2


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_offsets_run_through_the_rows_of_a_batch(kind):
    eager, ours = models(kind)
    offsets = integers(0, 10, 24, 48)
    found = ours(TOKENS.expand(2, -1), cu_seq_lens_q=offsets, cu_seq_lens_k=offsets).logits
    assert_close(found, torch.cat([each_document_alone(eager), eager(TOKENS).logits]))


@pytest.mark.parametrize("kind", ["llama4_text", "deepseek_v32"])
def test_offsets_keep_a_models_chunks_and_selection(kind):
    eager, ours = models(kind, num_key_value_heads=2)
    inputs = dict(position_ids=POSITIONS, use_cache=False, **OFFSETS)
    assert_close(ours(TOKENS, **inputs).logits, eager(TOKENS, **inputs).logits)


def test_offsets_keep_an_image_visible_to_itself():
    eager, ours = models("gemma3")
    image = torch.zeros_like(TOKENS)
    image[:, 12:18] = 1
    inputs = dict(token_type_ids=image, position_ids=POSITIONS, **OFFSETS)
    exact = eager(TOKENS, use_cache=False, **inputs).logits
    assert_close(ours(TOKENS, **inputs).logits, exact)
    assert relative_error(each_document_alone(eager).detach(), exact.detach()) > 0.05


@pytest.mark.parametrize("additive", [False, True])
def test_offsets_keep_the_callers_mask(additive):
    eager, ours = models("llama")
    seen = (torch.rand(24, 24) < 0.5) | torch.eye(24, dtype=torch.bool)
    seen = (seen & torch.block_diag(torch.ones(10, 10), torch.ones(14, 14)).bool())[None, None].to(DEVICE)
    bias = torch.zeros(seen.shape, device=DEVICE).masked_fill(~seen, -torch.inf)
    found = ours(TOKENS, attention_mask=bias.half() if additive else seen, **OFFSETS).logits
    assert_close(found, eager(TOKENS, attention_mask=bias).logits)


@pytest.mark.parametrize("kept", [1, 4, 16])
@pytest.mark.parametrize("layout", ["plain", "static", "offsets"])
def test_layers_that_keep_only_the_last_queries(layout, kept):
    eager, ours = gemma4()
    keywords = OFFSETS if layout == "offsets" else {}
    if layout == "static":
        keywords = dict(past_key_values=transformers.StaticCache(ours.config, max_cache_len=32))
    exact = each_document_alone(eager) if layout == "offsets" else eager(TOKENS).logits
    with torch.no_grad():
        assert_close(ours(TOKENS, logits_to_keep=kept, **keywords).logits, exact[:, -kept:], GEMMA4_ROUNDING)


def test_a_causal_mask_holds_in_layers_that_do_not_call_themselves_causal():
    eager, ours = models("gemma", use_bidirectional_attention=True)
    assert_close(ours(TOKENS).logits, eager(TOKENS).logits)


def test_prompt_lookup():
    options = dict(max_new_tokens=6, do_sample=False, output_logits=True, return_dict_in_generate=True)
    exact, found = (
        model.generate(TOKENS[:, :8].repeat(1, 3), prompt_lookup_num_tokens=3, **options) for model in gemma4()
    )
    assert torch.equal(found.sequences, exact.sequences)
    assert_close(torch.cat(found.logits), torch.cat(exact.logits), GEMMA4_ROUNDING)


class HostReads(TorchDispatchMode):
    """Counts the operations that wait for the GPU."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += any(name in str(function) for name in ("_local_scalar_dense", "nonzero", "aten.equal"))
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_ordinary_call_builds_no_mask_and_never_waits(kind, kernel_calls):
    eager, ours = models(kind)
    reads = {}
    for name, model in (("ours", ours), ("sdpa", loaded(eager, "sdpa"))):
        with HostReads() as reads[name], torch.no_grad():
            model(TOKENS[:, :1], past_key_values=model(TOKENS).past_key_values)
    assert reads["ours"].count == reads["sdpa"].count == 0
    assert [(call.kwargs["mask"], call.kwargs["bias"]) for call in kernel_calls] == [(None, None)] * 4


@pytest.mark.parametrize("kind", ["llama", "xglm"])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.filterwarnings("ignore:FlashT cannot replace")
def test_a_model_compiles_whole(kind, packed):
    eager, ours = models(kind)
    keywords = dict(position_ids=POSITIONS, **OFFSETS if kind == "llama" else {}) if packed else {}
    torch.compiler.reset()
    with torch.no_grad():
        found = torch.compile(ours, fullgraph=True, backend="eager")(TOKENS, **keywords).logits
        assert_close(found, eager(TOKENS, use_cache=False, **keywords).logits)


def test_checkpointed_gradients_of_a_packed_batch():
    gradients = []
    for model in models("mistral"):
        model.train().gradient_checkpointing_enable()
        model(TOKENS, labels=TOKENS, position_ids=POSITIONS, use_cache=False, **OFFSETS).loss.backward()
        gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))
    assert_close(gradients[1], gradients[0])


def heads_first(*tensors):
    return [tensor.transpose(1, 2) for tensor in tensors]


@pytest.mark.parametrize("shape", [(2,), (1, 2, 8, 1)], ids=["by head", "by row"])
def test_sinks_join_the_softmax(shape):
    inputs = [normal(1, 2, 8, 32, dtype=torch.float16) for _ in range(3)] + [normal(*shape, dtype=torch.float32) + 2]
    q, k, v, sinks = (tensor.requires_grad_() for tensor in inputs)
    found = attention_forward(torch.nn.Module(), q, k, v, None, is_causal=False, sinks=sinks)[0]
    scores = torch.cat([q.float() @ k.float().mT / 32**0.5, sinks.view(1, 2, -1, 1).expand(1, 2, 8, 1)], -1)
    exact = (scores.softmax(-1)[..., :-1] @ v.float()).transpose(1, 2)
    assert_close(found, exact)
    for pair in zip(*(torch.autograd.grad(out.square().sum(), inputs) for out in (found, exact)), strict=True):
        assert_close(*pair)


def test_indices_select_keys():
    q, k, v = (normal(1, 3, 2, 32, dtype=torch.float16) for _ in range(3))
    found = attention_forward(
        torch.nn.Module(), *heads_first(q, k, v), None, indices=integers([[0, 1], [1, -1], [0, 2]])
    )
    seen = integers([1, 0, 0], [0, 1, 0], [1, 0, 1]).bool()
    assert_close(found[0], unfused(q.float(), k.float(), v.float(), mask=seen)[0])


def test_inputs_of_mixed_dtypes_and_a_query_for_the_whole_batch():
    q, k, v = normal(1, 4, 2, 20, dtype=torch.float32), *(normal(2, 8, 2, 20, dtype=torch.float16) for _ in range(2))
    found = attention_forward(torch.nn.Module(), *heads_first(q, k, v), None, is_causal=False)[0]
    assert found.is_contiguous()
    assert_close(found, unfused(q.expand(2, -1, -1, -1), k.float(), v.float())[0])


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_reaches_the_kernel(deterministic, kernel_calls):
    models("modernbert", transformers.AutoModelForMaskedLM, deterministic_flash_attn=deterministic)[1](TOKENS)
    assert {call.kwargs["deterministic"] for call in kernel_calls} == {deterministic}


@pytest.mark.parametrize(
    "keywords",
    [dict(output_attentions=True), dict(block_indices=TOKENS), dict(mystery=TOKENS), dict(mysteries=(TOKENS, TOKENS))],
    ids=lambda keywords: next(iter(keywords)),
)
def test_a_keyword_that_cannot_be_honoured_is_refused(keywords):
    with pytest.raises(flasht.UnsupportedError, match=next(iter(keywords))) as refusal:
        models("llama")[1](TOKENS, **keywords)
    assert "'llama'" in str(refusal.value)
    assert 'attn_implementation="eager"' in str(refusal.value)


def test_half_a_pair_of_offsets_is_refused():
    with pytest.raises(flasht.InvalidError, match="pass both"):
        models("llama")[1](TOKENS, cu_seq_lens_q=OFFSETS["cu_seq_lens_q"])


def test_the_keywords_of_training_pass():
    inputs = dict(labels=TOKENS, shift_labels=TOKENS, num_items_in_batch=torch.tensor(24), token_type_ids=0 * TOKENS)
    exact, found = (
        model(TOKENS, output_hidden_states=True, output_attentions=False, **inputs) for model in models("llama")
    )
    assert_close(found.logits, exact.logits)


def test_a_model_with_its_own_attention_is_named_at_load():
    with pytest.warns(UserWarning, match="'bloom'.*'eager'"):
        eager, ours = models("bloom")
    assert ours.config._attn_implementation == "eager"
    assert_close(copy.deepcopy(ours)(TOKENS).logits, eager(TOKENS).logits)


def test_switching_a_built_model_chooses_as_loading_does(kernel_calls):
    eager = random_model(transformers.AutoModelForCausalLM, tiny_config("deepseek_v4"))
    ours = loaded(eager, "eager", whole=True)
    ours.set_attn_implementation(NAME)
    assert_close(ours(TOKENS).logits, eager(TOKENS).logits)
    assert kernel_calls


class ThirdPartyAttention(torch.nn.Module):
    def forward(self, states, mask):
        return (states @ states.mT + mask[:, 0]).softmax(-1) @ states


class ThirdPartyModel(transformers.LlamaPreTrainedModel):
    """It inherits Llama's config, and uses neither its layers nor the attention interface."""

    _supports_sdpa = False

    def __init__(self, config):
        super().__init__(config)
        self.attention = ThirdPartyAttention()

    def forward(self, states):
        return self.attention(states, transformers.masking_utils.create_causal_mask(self.config, states, None, None))


def test_code_from_outside_transformers_is_judged_alike():
    config = tiny_config("llama")
    with pytest.warns(UserWarning, match="cannot replace"):
        model = ThirdPartyModel._from_config(config, attn_implementation=NAME)
    states = torch.randn(1, 4, 8)
    assert torch.equal(model(states)[0, 0], states[0, 0])
