"""The benchmarks' workloads, planned for an H100 and compiled offline. Nothing here is timed."""

import statistics

import pytest

from benchmarks import compiled_code, plans, workloads
from torchfuser.frontend.explain import plan_call
from torchfuser.ir.target import H100

# Three interleaved channels of bytes: no power-of-two tile has them in one 16-byte vector.
NARROW_ACCESSES = {"pointwise/image_normalize"}


def planned(name, monkeypatch):
    monkeypatch.setattr(workloads, "DEVICE", "meta")
    work = workloads.WORKLOADS[name]()
    return work, plan_call(work.fn, work.args, dynamic=work.dynamic, target=H100)


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_workload_compiles_well(name, monkeypatch, offline):
    _, report = planned(name, monkeypatch)
    assert not report.fallbacks
    code = plans.code_summary(report)
    assert code["spilled"] == 0
    assert code["narrowest"] == 16 or name in NARROW_ACCESSES
    for launch, example in plans.launches_of(report):
        assert launch.bytes_moved <= plans.LARGE or example.estimate(launch.invocation.programs) >= H100.sms
        for capability in (80, 100):
            assert compiled_code.compile_kernel(launch.kernel, capability).asm["cubin"]


def test_planned_bytes_are_near_the_floor(monkeypatch):
    reports = [planned(name, monkeypatch) for name in workloads.WORKLOADS]
    assert statistics.geometric_mean(max(r.bytes_moved / plans.floor_bytes(work), 1) for work, r in reports) <= 1.08
