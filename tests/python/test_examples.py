"""The examples that open the manual's pages give right results."""

from types import SimpleNamespace

import torch

from accuracy import DEVICE, assert_accurate, unfused
from support import ROOT


def run_first_example(page):
    code, names = (ROOT / page).read_text().split("```python")[1].partition("```")[0], {}
    exec(code.replace('"cuda"', repr(DEVICE)), names)
    return SimpleNamespace(**names)


def test_training():
    example = run_first_example("docs/training.md")
    q, k, v = (x.detach()[None, 100:120].double().requires_grad_() for x in (example.q, example.k, example.v))
    assert_accurate(example.out.detach()[None, 100:120], None, *(x.detach().bfloat16() for x in (q, k, v)), causal=True)
    unfused(q, k, v, causal=True)[0].sum().backward()
    for found, expected in (example.q, q), (example.k, k), (example.v, v):
        assert (found.grad[100:120] - expected.grad[0]).norm() < 0.01 * expected.grad.norm()


def test_mods():
    example = run_first_example("docs/mods.md")
    assert_accurate(
        example.out.detach(), None, example.q, example.k, example.v, causal=True, mask_mod=example.same_document
    )
    assert example.table.grad.ne(0).all()


def test_serving():
    example = run_first_example("docs/serving.md")
    assert example.lengths.tolist() == [41, 20]
    assert torch.equal(example.k_pages[2, 8], example.k[0])
    k, v = (pages[:3].flatten(0, 1)[None, :41] for pages in (example.k_pages, example.v_pages))
    assert_accurate(example.out[None, :1], None, example.q[None, :1], k, v)
    assert_accurate(
        *(x if x is None else x[None, 1:] for x in (example.out, None, example.q, example.k, example.v)), causal=True
    )
