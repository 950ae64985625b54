"""The benchmarks' workloads, planned for an H100 and compiled offline. Nothing here is timed."""

import statistics

import pytest

from benchmarks import compiled_code, more_workloads, plans, workloads
from torchfuser.frontend.explain import plan_call
from torchfuser.ir.target import H100

WORKLOADS = workloads.WORKLOADS | more_workloads.WORKLOADS

NARROW_ACCESSES = {
    "language/dropout_add_norm_train",  # a mask of bytes beside 16-bit tensors, eight elements of each per thread
    "softmax/rows_197",  # short odd rows are faster without a window
    "vision/window_attention",
}


def planned(name, monkeypatch):
    monkeypatch.setattr(workloads, "DEVICE", "meta")
    work = WORKLOADS[name]()
    return work, plan_call(work.fn, work.args, dynamic=work.dynamic, target=H100)


@pytest.mark.parametrize("name", WORKLOADS)
def test_workload_compiles_well(name, monkeypatch, offline):
    _, report = planned(name, monkeypatch)
    assert not report.fallbacks
    code = plans.code_summary(report)
    assert code["spilled"] == 0
    assert code["narrowest"] == 16 or name in NARROW_ACCESSES
    for launch, example in plans.launches_of(report):
        assert launch.bytes_moved <= plans.LARGE or example.estimate(launch.invocation.programs) >= H100.sms
        for capability in (80, 100):
            assert compiled_code.compile_kernel(launch.kernel, capability).cubin


@pytest.mark.parametrize("suite", [workloads, more_workloads])
def test_planned_bytes_are_near_the_floor(suite, monkeypatch):
    reports = [planned(name, monkeypatch) for name in suite.WORKLOADS]
    assert statistics.geometric_mean(max(r.bytes_moved / plans.floor_bytes(work), 1) for work, r in reports) <= 1.08
