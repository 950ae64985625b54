import os
from functools import partialmethod
from unittest import mock

import pytest
import torch

if not torch.cuda.is_available():
    # Triton can still compile only if it is imported with this unset, and xdist's workers inherit it.
    os.environ.pop("TRITON_INTERPRET", None)
    import triton.compiler.code_generator  # noqa: F401

    os.environ["TRITON_INTERPRET"] = "1"
torch.set_num_threads(1)
pytest.register_assert_rewrite("tests.accuracy", "tests.harness", "tests.fuzzing")

# These hold plans to their text or their shape, which an option is meant to change. So --option spares them.
ABOUT_DEFAULT_PLANS = (
    "tests/algebra/test_hostile_rows.py::test_what_no_rule_can_keep_finite_takes_another_pass",
    "tests/codegen/test_gpus.py",
    "tests/codegen/test_snapshots.py",
    "tests/nest/",
    "tests/schedulers/test_schedules.py::test_a_second_pass_starts_where_the_first_ended",
    "tests/test_docs.py",
)


def _switch_on(names, set_attribute):
    from torchfuser.frontend.options import Options

    set_attribute(Options, "__init__", partialmethod(Options.__init__, **dict.fromkeys(names, True)))


if inherited := os.environ.get("TESTED_OPTIONS"):  # in a process that a test has started, which shares its cache
    _switch_on(inherited.split(), setattr)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail at once if there is no CUDA device")
    parser.addoption("--exhaustive", action="store_true", help="run every case of the sweeps, not a seeded slice")
    parser.addoption("--option", action="append", default=[], help="switch this option of the backend on by default")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu was given, but PyTorch sees no CUDA device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch, tmp_path, request):
    if (names := request.config.getoption("--option")) and not request.node.nodeid.startswith(ABOUT_DEFAULT_PLANS):
        _switch_on(names, monkeypatch.setattr)
        monkeypatch.setenv("TESTED_OPTIONS", " ".join(names))
    monkeypatch.setenv("TORCHFUSER_CACHE_DIR", str(tmp_path / "cache"))
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def library_products(monkeypatch):
    """For tests of what happens around a library call, which take a small matrix product as their example."""
    from torchfuser.frontend import options

    monkeypatch.setattr(options.Options, "__init__", partialmethod(options.Options.__init__, products="library"))


@pytest.fixture
def offline(monkeypatch):
    """Kernels compile to cubins, even in a process that otherwise interprets them."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def own_registries():
    """Lowerings and schedulers that a test registers are gone after it."""
    from torchfuser import extend

    with (
        mock.patch.dict(extend.LOWERINGS),
        mock.patch.dict(extend.SCHEDULERS),
        mock.patch.object(extend, "_registered", []),
    ):
        yield
