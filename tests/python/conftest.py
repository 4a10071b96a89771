import os
import shutil
import sys

import pytest

from support import ROOT, Program, has_gpu

SKIPPED = 77


def pytest_configure():
    if os.environ.get("FLASHT_TEST_GPU") and not has_gpu():
        pytest.exit("skipped: there is no GPU with FlashT kernels", SKIPPED)


@pytest.fixture(autouse=True)
def seed():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture
def program(tmp_path):
    """The program, with the real NVRTC and an empty cache."""
    return Program(tmp_path)


@pytest.fixture
def emulated(tmp_path):
    """The program, on the emulator."""
    return Program(tmp_path).on_emulator()


@pytest.fixture
def templates(tmp_path):
    """A copy to edit."""
    return shutil.copytree(ROOT / "templates", tmp_path / "templates")
