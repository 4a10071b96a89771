"""The worked example of docs/architecture.md is right in both passes and both families."""

import os
import re
import subprocess
import sys

import pytest
import torch

import flasht
from accuracy import DEVICE, assert_accurate, assert_gradients_accurate, normal
from support import ROOT


def check_later_half(family):
    rows, keys = 400, 530
    position = torch.arange(rows, device=DEVICE)[:, None] + keys - rows
    seen = torch.arange(keys, device=DEVICE) >= position // 2
    options = dict(causal=True, schedule=f"family={family}", backward_schedule=f"family={family}", return_lse=True)
    leaves = dict(q=normal(1, rows, 2, 64), k=normal(1, keys, 1, 64), v=normal(1, keys, 1, 64))
    assert_accurate(*flasht.attention(**leaves, **options), **leaves, causal=True, mask=seen)
    assert_gradients_accurate(lambda q, k, v, **_: flasht.attention(q, k, v, **options), leaves, causal=True, mask=seen)


@pytest.mark.parametrize("family", ["hopper", "ampere"])
def test_one_file_adds_a_range_mask(templates, family):
    if family == "hopper" and DEVICE != "cpu" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the hopper family needs sm_90")
    page = (ROOT / "docs/architecture.md").read_text()
    code, path = re.search(r"```lua\n(-- templates/(\S+).*?)```", page, re.DOTALL).groups()
    (templates / path).write_text(code)
    environment = os.environ | {"FLASHT_TEMPLATES": str(templates)}
    result = subprocess.run([sys.executable, __file__, family], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_a_misspelt_field_is_named(program, templates):
    (templates / "features/mine.lua").write_text('return function() return { frist_key = "0" } end')
    refusal = program.using(FLASHT_TEMPLATES=templates)("emit", status=1)
    assert "features/mine.lua: 'frist_key' is no field" in refusal


if __name__ == "__main__":
    torch.manual_seed(0)
    check_later_half(sys.argv[1])
