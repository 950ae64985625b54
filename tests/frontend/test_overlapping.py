"""Dependent launch: what a kernel does before it waits, in the interpreter and in its machine code."""

import re
from dataclasses import replace

import numpy
import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, SMALL_GPU, check, check_accuracy, randn
from torchfuser.codegen.plan import Launch
from torchfuser.codegen.triton.writer import TritonWriter
from torchfuser.compat.triton_stages import cuobjdump
from torchfuser.ir.printer import print_nest
from torchfuser.ir.target import GPUS, H100
from torchfuser.nest.prefetching import FETCHED_BYTES, L2_SHARE, overlapped
from torchfuser.runtime.compiler import compile_kernel
from torchfuser.tools.explain import plan_call

pytestmark = pytest.mark.skipif(SMALL_GPU.capability < 90, reason="dependent launch needs sm_90")
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="only the interpreter shows addresses")

OPTIONS = {"overlap_launches": True}


def planned(fn, *shapes, target=H100):
    args = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    (plan,) = plan_call(fn, args, target=target, options=OPTIONS).plans
    return plan


def layer(x, norm, gate, up, down, head):
    h = F.rms_norm(x, norm.shape, norm)
    return F.linear(x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down), head)


LAYER = (1, 2048), (2048,), (8192, 2048), (8192, 2048), (2048, 8192), (2048, 2048)


def prefetched(launch):
    """The names of the tensors."""
    parameters = re.search(rf"def {launch.kernel.name}\((.*)\)", launch.kernel.code)[1].split(", ")
    tensors = dict(zip(parameters, launch.invocation.tensors))
    return {tensors[name].name for name in re.findall(r"  prefetch_to_l2\((\w+)", launch.kernel.code)}


@pytest.mark.quick
def test_the_machine_code_releases_then_prefetches_then_waits_and_only_then_touches_memory(offline):
    *_, looped, whole = planned(layer, *LAYER).launches
    assert looped.nests[0].loops and not whole.nests[0].loops
    for launch, releases in ((looped, ["PREEXIT"]), (whole, [])):
        listings = {}
        sass = cuobjdump(compile_kernel(launch.kernel, 90, listings=listings), "-sass")
        before, after = sass.split("ACQBULK")
        memory = r"\b(PREEXIT|CCTL\.E\.PF2|LDG|STG|ATOM|RED\b|UTMA|EXIT)"
        assert list(dict.fromkeys(re.findall(memory, before))) == [*releases, "CCTL.E.PF2"]
        assert "LDG" in after and ".CONSTANT" not in after  # such a load may be served from before the wait
        before, _ = listings["ptx"].split("griddepcontrol.wait")
        assert set(re.findall(r"(\w+)(?:\.\w+)*\.global", before)) == {"prefetch"}


def test_weights_are_prefetched_and_results_of_the_graph_are_not():
    plan = planned(layer, *LAYER)
    given = {tensor.name for tensor in plan.graph.inputs}
    assert all(prefetched(launch) == given & {t.name for t in launch.reads} for launch in plan.launches)
    assert len(plan.launches) == 3 and all(launch.kernel.overlaps for launch in plan.launches)


def test_layers_that_share_a_plan_prefetch_only_their_own_inputs(library_products):
    plan = planned(lambda x, b, w: (((x + b) @ w + b) @ w + b) @ w, (64, 64), (64, 64), (64, 64))
    assert any(getattr(stage, "renamed", None) for stage in plan.stages)
    assert [len(prefetched(launch)) for launch in plan.launches] == [2, 1, 1]


def test_only_our_own_kernels_are_released(library_products):
    plan = planned(lambda x, w: (x.softmax(0).softmax(1) @ w).softmax(0).softmax(1), (512, 512), (512, 512))
    releases = ["  release_dependents()" in s.kernel.code if isinstance(s, Launch) else None for s in plan.steps]
    assert releases == [True, False, None, True, False]


def test_an_older_gpu_launches_as_usual():
    (launch,) = planned(torch.relu, (64,), target=GPUS["A100"]).launches
    assert not launch.kernel.overlaps and "wait" not in launch.kernel.code


def test_the_nest_prints_what_comes_before_the_wait():
    plan = planned(lambda x: x + 1, (4096,))
    (nest,) = overlapped(plan.launches[0].nests, plan.graph.inputs, True, H100, plan.context.example)
    assert re.search(r"release_dependents\(\)\nprefetch_to_l2\(.* request < \d+\)\nwait_for_l", print_nest(nest))


@interpreted
@pytest.mark.parametrize("l2_bytes", [1 << 20, 1 << 17])
def test_prefetches_cover_what_is_loaded_up_to_a_share_of_the_l2(l2_bytes):
    target = replace(SMALL_GPU, l2_bytes=l2_bytes)
    record = check_accuracy(F.linear, randn(1, 1024), randn(32, 1024), target=target, options=OPTIONS)
    loads = [batch for (kind, *_), batches in record.traffic[0].items() if kind == "load" for batch in batches]
    loaded, fetched = (numpy.unique(numpy.concatenate(b) // FETCHED_BYTES) for b in (loads, record.prefetched))
    wanted = min(len(loaded), L2_SHARE * l2_bytes / FETCHED_BYTES)
    assert numpy.isin(fetched, loaded).all() and 0.9 * wanted <= len(fetched) <= 1.3 * wanted


def updates_a_weight_first(x, w):
    w.mul_(w.sum(0))
    return F.linear(x, w)


def writes_an_alias_first(x, w):
    w[:5].add_(w.amax(0))
    return F.linear(x, w.flip(0))


def overwrites_what_was_read(x, w):
    y = F.linear(x, w)
    w.copy_(y.t()[:, :1])
    return y.softmax(0).softmax(1)


def chooses_weights_by_data(x, w):
    return (w[x.argmax(1) % len(w)] * x).sum(1), F.pad(w, (1, 2)).sum(1)


@pytest.mark.parametrize(
    "fn", [updates_a_weight_first, writes_an_alias_first, overwrites_what_was_read, chooses_weights_by_data]
)
def test_no_value_is_loaded_early_whatever_is_written_ahead(fn):
    """The harness rejects an access before the wait. The sizes are ragged, so prefetches must be clamped too."""
    record = check_accuracy(fn, randn(2, 70), randn(13, 70), target=SMALL_GPU, options=OPTIONS)
    assert all(kernel.overlaps for kernel in record.launched)


def test_dynamic_sizes_keep_the_prefetches_of_static_weights():
    w = torch.nn.Parameter(randn(40, 64), requires_grad=False)
    options = OPTIONS | {"products": "generated"}
    record = check(lambda x: F.linear(x, w), randn(3, 64), more=[(randn(5, 64),)], dynamic=True, options=options)
    assert all(len(prefetched(launch)) == 1 for launch in record.launches)


@interpreted
def test_the_harness_rejects_a_load_before_the_wait(monkeypatch):
    monkeypatch.setattr(TritonWriter, "command", lambda *_: None)
    with pytest.raises(AssertionError, match="an early load"):
        check(torch.relu, randn(8), options=OPTIONS)
