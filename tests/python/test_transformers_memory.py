"""Under transformers nothing is as large as length x length, and ragged work takes one call."""

from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import flasht
from accuracy import DEVICE, assert_accurate, integers, normal

transformers = pytest.importorskip("transformers", "5")

from flasht._transformers import attention_forward, forward  # noqa: E402
from model_sweep import relative_error  # noqa: E402
from tiny_models import loaded, random_model, tiny_config  # noqa: E402

NAME, LENGTH = flasht.register_with_transformers(), 101
TOKENS = torch.randint(8, 120, (2, LENGTH), generator=torch.Generator().manual_seed(0)).to(DEVICE)
PLACES = torch.arange(LENGTH, device=DEVICE)
LAYOUTS = {
    "plain": {},
    "left": dict(attention_mask=PLACES.ge(integers([0], [37])).long()),
    "holes": dict(attention_mask=PLACES.remainder(integers([7], [200])).ne(5).long()),
    "packed": dict(position_ids=PLACES.remainder(integers([45], [70]))),
}


def models(kind, auto_class=transformers.AutoModelForCausalLM):
    eager = random_model(auto_class, tiny_config(kind))
    return eager, loaded(eager, NAME)


def is_square(tensor):
    return [str(size) for size in getattr(tensor, "shape", ())].count(str(LENGTH)) > 1 and 0 not in tensor.stride()[-2:]


class NoSquares(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        assert not any(map(is_square, tree_leaves(result))), function
        return result


def compiled_without_squares(model):
    def backend(graph, _):
        graph.graph.eliminate_dead_code()
        values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
        assert not any(is_square(value) for value in values if isinstance(value, torch.Tensor))
        return graph

    torch.compiler.reset()
    return torch.compile(model, backend=backend, fullgraph=True)


def assert_agrees(found, eager, keywords):
    kept = keywords.get("attention_mask", torch.ones_like(TOKENS)).bool()
    assert relative_error(found.detach().float()[kept], eager(TOKENS, **keywords).logits.detach()[kept]) < 0.01


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4_text"])
def test_padding_windows_chunks_and_packing(kind, layout):
    (eager, ours), keywords = models(kind), LAYOUTS[layout] | dict(use_cache=False)
    with NoSquares():
        found = ours(TOKENS, **keywords).logits
    assert_agrees(found, eager, keywords)


@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_encoders(kind):
    eager, ours = models(kind, transformers.AutoModelForMaskedLM)
    with NoSquares():
        found = ours(TOKENS, **LAYOUTS["holes"]).logits
    assert_agrees(found, eager, LAYOUTS["holes"])


@pytest.mark.parametrize(("kind", "layout"), [("llama", "plain"), ("mistral", "left"), ("mistral", "packed")])
def test_under_the_compiler(kind, layout):
    (eager, ours), keywords = models(kind), LAYOUTS[layout] | dict(use_cache=False)
    assert_agrees(compiled_without_squares(ours)(TOKENS, **keywords).logits, eager, keywords)


@pytest.mark.parametrize("layout", ["left", "packed"])
def test_layers_that_are_compiled_one_by_one(layout):
    (eager, ours), keywords = models("mistral"), LAYOUTS[layout] | dict(use_cache=False)
    for index, layer in enumerate(ours.model.layers):
        ours.model.layers[index] = compiled_without_squares(layer)
    assert_agrees(ours(TOKENS, **keywords).logits, eager, keywords)


@pytest.mark.parametrize("kind", ["mistral", "llama4_text"])
def test_a_prompt_that_continues_from_the_cache(kind):
    (eager, ours), mask = models(kind), LAYOUTS["left"]["attention_mask"]
    first = ours(TOKENS[:, :50], attention_mask=mask[:, :50], use_cache=True)
    second = ours(TOKENS[:, 50:], attention_mask=mask, past_key_values=first.past_key_values)
    assert_agrees(torch.cat([first.logits, second.logits], 1), eager, LAYOUTS["left"])


def test_any_other_use_of_a_described_mask_gets_the_real_one():
    _, ours = models("mistral")
    arguments = normal(2, LENGTH, 8), LAYOUTS["left"]["attention_mask"], None
    mask = transformers.masking_utils.create_sliding_window_causal_mask(ours.config, *arguments)
    distances = PLACES[:, None] - PLACES
    expected = (distances >= 0) & (distances < ours.config.sliding_window) & arguments[1].bool()[:, None, None]
    assert torch.equal(mask, expected)
    mask[..., 0] = True
    q, k, v = normal(3, 2, 2, LENGTH, 16)
    found = attention_forward(torch.nn.Module(), q, k, v, mask)[0]
    assert torch.equal(found, flasht.attention(*(x.transpose(1, 2) for x in (q, k, v)), mask=expected | (PLACES == 0)))


def test_image_tokens_that_see_each_other_become_a_mod():
    _, ours = models("llama")
    images = torch.where(integers([10], [30]) < PLACES % 50, PLACES // 50, -1)
    arguments = ours.config, normal(2, LENGTH, 8), LAYOUTS["left"]["attention_mask"], None
    q, k, v = normal(3, 2, 2, LENGTH, 16)

    def attend(**overlay):
        mask = transformers.masking_utils.create_causal_mask(*arguments, **overlay)
        return attention_forward(torch.nn.Module(), q, k, v, mask)[0], mask

    with NoSquares():
        found, mask = attend(block_sequence_ids=images)
    assert mask[0, 0, 11, 49] and not mask[0, 0, 10, 49]
    assert_accurate(found, None, *(x.transpose(1, 2) for x in (q, k, v)), mask=mask.clone())
    found, mask = attend(or_mask_function=lambda b, h, i, j: j.erf() < 0.9)
    assert type(mask) is torch.Tensor
    assert_accurate(found, None, *(x.transpose(1, 2) for x in (q, k, v)), mask=mask)


def test_a_vision_tower_makes_one_ragged_call_in_a_layer():
    from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

    sizes = dict(depth=2, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=32, patch_size=2)
    config = qwen.Qwen2_5_VLVisionConfig(**sizes, window_size=8, fullatt_block_indexes=[1])
    tower = qwen.Qwen2_5_VisionTransformerPretrainedModel._from_config(config, attn_implementation="eager").to(DEVICE)
    pixels, grids = normal(80, 24).float(), integers([1, 8, 8], [1, 4, 4]).long()
    exact = tower(pixels, grids).last_hidden_state
    tower.half().set_attn_implementation(NAME)
    with mock.patch.object(forward, "attention", wraps=flasht.attention) as attention:
        found = tower(pixels.half(), grids).last_hidden_state
    assert attention.call_count == 2
    assert relative_error(found.detach().float(), exact.detach()) < 0.01


IS_EARLY = int(transformers.__version__.split(".")[1]) < 27


@pytest.mark.skipif(not IS_EARLY, reason="this transformers has continuous batching under FlashT")
def test_continuous_batching_names_the_release_that_it_needs():
    options = transformers.GenerationConfig(max_new_tokens=4, eos_token_id=-1, pad_token_id=0)
    with pytest.raises(flasht.UnsupportedError, match=r"needs transformers 5\.27"):
        models("llama")[1].generate_batch([[1, 2]], options, progress_bar=False)


@pytest.mark.skipif(IS_EARLY, reason="continuous batching needs transformers 5.27")
@pytest.mark.parametrize("kind", ["llama", "mistral"])
@pytest.mark.parametrize("block_table", [False, True])
def test_continuous_batching_follows_generate(kind, block_table):
    _, ours = models(kind)
    prompts = [TOKENS[0, :40].tolist(), TOKENS[1, :3].tolist(), TOKENS[1, 10:28].tolist()]
    options = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    batching = transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=32, use_cuda_graph=False)
    initialization = transformers.generation.continuous_batching.initialization
    with (
        mock.patch.object(initialization, "torch", wraps=torch) as its_torch,
        mock.patch.object(forward, "cached_attention", wraps=flasht.cached_attention) as from_pages,
    ):
        its_torch.cuda.is_available.return_value = block_table
        results = ours.generate_batch(prompts, options, batching, progress_bar=False)
    assert ours.config._attn_implementation == NAME
    assert from_pages.called == (block_table and kind == "llama")
    assert len(results) == len(prompts)
    for result in results.values():
        tokens = integers([*result.prompt_ids, *result.generated_tokens]).long()
        logits = ours(tokens).logits[0, -5:-1].float()
        assert len(result.generated_tokens) == 4
        assert (logits.amax(-1) - logits.gather(1, tokens[0, -4:, None])[:, 0] < 0.02).all()
