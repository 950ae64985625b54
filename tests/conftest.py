import os

import pytest
import torch
import triton.language  # noqa: F401  (imported before the variable is set, so that kernels can still be compiled)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)
pytest.register_assert_rewrite("tests.harness")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail at once if there is no CUDA device")
    parser.addoption("--exhaustive", action="store_true", help="run every case of the sweeps, not a seeded slice")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu was given, but PyTorch sees no CUDA device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def offline(monkeypatch):
    """Kernels compile to cubins, even in a process that otherwise interprets them."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
