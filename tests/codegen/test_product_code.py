"""What generated products compile to."""

from math import prod

import pytest
import torch

from benchmarks.compiled_code import inspect, loop_instructions
from benchmarks.workloads import REGIONS
from tests.fusion.products.helpers import meta, planned
from torchfuser.codegen.triton.shared_memory import most_shared_bytes
from torchfuser.ir.target import GPUS

NAMES = [name for name in REGIONS if name.split("/")[0] in ("product", "chain", "attention")]


def cases(exhaustive):
    """Unless all are asked for, each region meets one GPU, and those that take long to compile are left out."""
    if exhaustive:
        return [(name, gpu) for name in NAMES for gpu in GPUS]
    return [(name, list(GPUS)[number % len(GPUS)]) for number, name in enumerate(NAMES) if "train" not in name]


def pytest_generate_tests(metafunc):
    if "gpu_name" in metafunc.fixturenames:
        metafunc.parametrize(("name", "gpu_name"), cases(metafunc.config.getoption("--exhaustive")))


def test_products_fit_their_gpu_without_spills(name, gpu_name):
    work, gpu = REGIONS[name].make("meta"), GPUS[gpu_name]
    report = planned(work.fn, *work.args, target=gpu, products="generated")
    assert report.products and all(product.generated for product in report.products)
    for kernel in report.kernels:
        resources = kernel.compiled()
        assert resources.spilled_bytes == 0
        assert resources.shared_bytes <= min(gpu.shared_bytes, max(map(most_shared_bytes, kernel.launch.nests)))


@pytest.mark.parametrize(("rows", "columns"), [(64, 512), (100, 4096), (4096, 64)])
def test_an_h100_multiplies_64_rows_by_warpgroups(rows, columns):
    report = planned(torch.mm, meta(rows, 1024), meta(1024, columns), products="generated")
    assert "HGMMA" in inspect(report.kernels[0].launch.kernel, disassemble=True).instructions


@pytest.mark.parametrize(("name", "most"), [("int4_1", 6), ("int8_1", 5), ("int4_16", 4)])
def test_instructions_for_each_quantised_weight(name, most):
    work = REGIONS[f"product/{name}"].make("meta")
    kernel = planned(work.fn, *work.args).kernels[0]
    tiling = kernel.launch.nests[0].tiling
    weights = prod(binding.block for binding in tiling.bindings if binding.axis.name != "row")
    weights_per_thread = weights * (2 if name.startswith("int4") else 1) / tiling.threads
    assert loop_instructions(kernel.launch.kernel) / weights_per_thread <= most
