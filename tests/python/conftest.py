import os

import pytest

from support import Program, has_gpu

SKIPPED = 77


def pytest_collection_finish():
    if os.environ.get("FLASHT_TEST_GPU") and not has_gpu():
        pytest.exit("skipped: there is no GPU with FlashT kernels", SKIPPED)


@pytest.fixture
def program(tmp_path):
    """The program, with the real NVRTC and an empty cache."""
    return Program(tmp_path)


@pytest.fixture
def emulated(tmp_path):
    """The program, on the emulator."""
    return Program(tmp_path).on_emulator()
