"""Grid broadcast in one launch, whose programs wait for each other."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from benchmarks import plans
from benchmarks.workloads.floors import floor_bytes
from tests import graph_stand_in
from tests.harness import DEVICE, SMALL_GPU, check, check_accuracy, randn, recording
from torchfuser.codegen.triton import spelling
from torchfuser.compat.triton_stages import cuobjdump
from torchfuser.errors import CompilerBug, IndexOutOfRange
from torchfuser.frontend.pipeline import Planner
from torchfuser.ir.expr import Load
from torchfuser.ir.nest import Received, Wait
from torchfuser.ir.node import Rewriter
from torchfuser.ir.printer import print_nest
from torchfuser.ir.target import GPUS, H100
from torchfuser.ir.verify import verify
from torchfuser.nest.compute_at import compute_at
from torchfuser.nest.predicates import analyse
from torchfuser.runtime import interpreter
from torchfuser.runtime.compiler import compile_kernel
from torchfuser.tools.explain import plan_call

interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="it would race or hang on a GPU")

OPTIONS = {"grid_waits": True}
ON_SMALL_GPU = {"target": SMALL_GPU, "options": OPTIONS}


def softmax(x):
    return x.softmax(-1)


def batch_norm(x, weight, bias):
    return F.batch_norm(x, None, None, weight, bias, training=True)


def group_norm(x, weight, bias):
    return F.silu(F.group_norm(x, 4, weight, bias))


def in_three_passes(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / centred.abs().sum(-1, keepdim=True)


def image(*shape, nhwc=False, dtype=torch.float32, grad=False):
    x = (randn(*shape) + 3).to(dtype).contiguous(memory_format=torch.channels_last if nhwc else torch.contiguous_format)
    return x.requires_grad_(grad), randn(shape[1], dtype=dtype, grad=grad), randn(shape[1], dtype=dtype, grad=grad)


def waiting(record):
    return [nest for nest in record.nests if nest.tiling.waits]


def planned(fn, *shape, target=H100, **options):
    (plan,) = plan_call(fn, [torch.empty(shape, device="meta")], target=target, options=OPTIONS | options).plans
    return plan


# Each with the number of waits in each of its launches.
CASES = {
    "one row": (softmax, lambda: [randn(3000)], [1]),
    "ragged rows in rounds": (softmax, lambda: [randn(5, 1300)], [1]),
    "unaligned rows": (softmax, lambda: [randn(3, 1537, dtype=torch.bfloat16)], [1]),
    "three passes": (in_three_passes, lambda: [randn(3, 2000)], [4]),
    "batch norm": (batch_norm, lambda: image(6, 3, 16, 16, grad=True), [1, 1]),
    "channels-last batch norm": (batch_norm, lambda: image(2, 16, 10, 10, nhwc=True), [2]),
    "its backward pass": (batch_norm, lambda: image(2, 16, 8, 8, nhwc=True, grad=True), [0, 2]),
    "a few odd columns": (lambda x: x.softmax(0), lambda: [randn(400, 6)], [2]),
    "group norm": (group_norm, lambda: image(1, 12, 20, 20, dtype=torch.float16), [1]),
    "channels-last group norm": (group_norm, lambda: image(2, 12, 12, 12, nhwc=True), [2]),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", CASES)
def test_one_launch_reads_its_input_once(name):
    fn, make, waits = CASES[name]
    record = check_accuracy(fn, *make(), **ON_SMALL_GPU)
    assert [len(nest.tiling.waits) for nest in record.nests] == waits
    assert all(nest.tiling.programs <= nest.tiling.resident * SMALL_GPU.sms for nest in waiting(record))
    for nest in record.nests:
        wide = [node for node in nest.nodes() if type(node) is Load and any(a.name == "col" for a in node.axes)]
        assert len(wide) == len({load.tensor for load in wide})


def test_running_statistics_are_updated_once():
    fn = lambda x, weight, bias, mean, var: F.batch_norm(x, mean, var, weight, bias, training=True)
    for args in (image(6, 3, 16, 16), image(2, 16, 10, 10, nhwc=True)):
        assert waiting(check_accuracy(fn, *args, randn(len(args[1])), randn(len(args[1])).abs(), **ON_SMALL_GPU))


def test_a_row_is_overwritten_in_place():
    assert waiting(check_accuracy(lambda x: x.copy_(x.softmax(-1)), randn(3, 2000), **ON_SMALL_GPU))


def test_parts_that_are_wholly_masked_or_not_finite():
    x = randn(4, 2000)
    x[0, :1500], x[1], x[2, 1999], x[3, 700] = -torch.inf, -torch.inf, torch.nan, torch.inf
    assert waiting(check(softmax, x, **ON_SMALL_GPU))


def test_every_call_gives_the_same_bits_in_any_order_of_programs():
    x = randn(3, 2000)
    with recording(SMALL_GPU) as record:
        compiled = torch.compile(softmax, backend="torchfuser", options=OPTIONS)
        first = compiled(x)
        with mock.patch.object(interpreter, "program_order", range):
            assert torch.equal(compiled(x), first) and waiting(record)


def test_the_number_of_rows_may_change_without_a_new_plan():
    x = randn(3, 2000)
    torch._dynamo.mark_dynamic(x, 0)
    with recording(SMALL_GPU) as record:
        compiled = torch.compile(softmax, backend="torchfuser", options=OPTIONS)
        for rows in (x, randn(2, 2000), randn(7, 2000)):
            torch.testing.assert_close(compiled(rows), softmax(rows))
    assert len(record.plans) == len(waiting(record)) == 1


def test_rows_that_do_not_fit_or_whose_length_may_change_are_not_held():
    assert not waiting(check_accuracy(softmax, randn(1, 5000), **ON_SMALL_GPU))
    assert not waiting(check_accuracy(softmax, randn(2, 2000), dynamic=True, **ON_SMALL_GPU))


def test_a_launch_that_waits_is_neither_packed_nor_overlapped():
    fn = lambda x: ((x + 1).flip(0).cumsum(0)[:2].softmax(-1), x[1:, :80000].softmax(-1), x[0, :9] + 1)
    launches = planned(fn, 4, 100000, overlap_launches=True).launches
    assert sum(bool(launch.kernel.cooperation) for launch in launches) == 2
    for launch, following in zip(launches, [*launches[1:], None]):
        kernel = launch.kernel
        assert not kernel.cooperation or (len(launch.nests) == 1 and not kernel.overlaps and "gdc" not in kernel.code)
        assert "gdc_launch" not in kernel.code or not following.kernel.cooperation


@pytest.mark.parametrize("resource", ["spilled_bytes", "shared_bytes"])
def test_a_binary_that_would_not_be_resident_is_planned_again(resource, monkeypatch):
    """First with less in each thread, and in the end with no wait."""
    monkeypatch.setattr(Planner, "spilled_bytes", lambda self, kernels: [0] * len(kernels))
    for most_lanes, blocks in ((4096, [4096]), (0, [])):
        is_large = lambda k, most=most_lanes: k.cooperation and max(map(int, re.findall(r"\(0, (\d+)", k.code))) > most
        monkeypatch.setattr(Planner, "shared_bytes", lambda self, kernels: [0] * len(kernels))
        monkeypatch.setattr(Planner, resource, lambda self, kernels, f=is_large: [bool(f(k)) << 16 for k in kernels])
        torch.compiler.reset()
        plan = planned(softmax, 64, 1 << 17, target=replace(H100, sm_shared_bytes=8192))
        nests = [nest for launch in plan.launches for nest in launch.nests]
        assert [nest.tiling.bindings[1].block for nest in nests if nest.tiling.waits] == blocks


@pytest.mark.quick
def test_the_machine_code_releases_its_stores_and_acquires_before_its_loads(offline):
    (launch,) = planned(softmax, 8, 128256).launches
    listings = {}
    sass = cuobjdump(compile_kernel(launch.kernel, 90, frozenset([0]), listings), "-sass")
    assert ".maxnreg 128" in listings["ptx"]
    order = " ".join(re.findall(r"\b(BAR|MEMBAR[\w.]*|ATOMG[\w.]*|CCTL[\w.]*|LDG[\w.]*|STG)\b", sass))
    release = r"STG BAR (BAR )*MEMBAR\.\w+\.GPU ATOMG\.E\.ADD\.STRONG\.GPU (BAR )+"
    acquire = r"LDG\.E\.STRONG\.GPU CCTL\.IVALL (BAR )+(LDG\.E\.STRONG\.SYS ){2}(BAR )*STG"
    assert re.search(release + acquire, order) and "CONSTANT" not in order


@pytest.mark.parametrize("gpu", GPUS)
def test_the_norms_that_fit_are_read_once_with_no_spills(gpu, offline, request):
    if not request.config.getoption("--exhaustive"):
        pytest.skip("needs --exhaustive")
    names = ["softmax/few_rows", "norm/batch_norm_train"]
    if gpu in ("A100", "H100"):
        names += ["norm/group_norm", "norm/group_norm_nhwc", "norm/batch_norm_nhwc_train"]
    for name in names:
        work, report = plans.planned(name, GPUS[gpu], options=OPTIONS)
        assert report.bytes_moved < 1.1 * floor_bytes(work)
        assert not any(used.spilled_bytes for used in plans.resources_of(report).values())


def test_the_nest_prints_its_wait():
    (launch,) = planned(softmax, 8, 128256).launches
    assert "\nwait_for_team(counters[batch_part * 32], 63)\n" in print_nest(launch.nests[0])


def is_first(load):
    return load.tensor is load.wait.stores[0].tensor


def changed(kind, change):
    rewrite = Rewriter({}, lambda node: change(node) if type(node) is kind else node)
    return lambda tiling: replace(tiling, stores=tuple(map(rewrite, tiling.stores)))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda tiling: replace(tiling, resident=0), "may not all be resident"),
        (changed(Wait, lambda w: Wait(w.stores, w.counters, w.offset, w.team + 1)), "more or fewer than arrive"),
        (changed(Wait, lambda w: Wait(w.stores[:1], w.counters, w.offset, w.team)), "another's wait"),
        (changed(Received, lambda r: Load(r.tensor, r.offset) if is_first(r) else r), "no wait"),
    ],
)
def test_the_verifier_rejects_a_faulty_wait(fault, message):
    (nest,) = planned(softmax, 8, 128256).launches[0].nests
    tiling = fault(nest.tiling)
    predicates = analyse(tiling)
    with pytest.raises(CompilerBug, match=message):
        verify(replace(nest, tiling=tiling, predicates=predicates, body=compute_at(tiling, predicates)))


@interpreted
@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("tl.debug_barrier()\n    arrived", "arrived", "a load races"),
        ('"gpu")\n    tl.debug_barrier()', '"gpu")', "a load races"),
        ('"release"', '"relaxed"', "a load races"),
        ('"acquire", scope="gpu"', '"acquire", scope="cta"', "a load races"),
        ("+ 1) * TEAM", "+ 1) * TEAM - 1", "a load races"),
        ("+ 1) * TEAM", "+ 1) * TEAM + 1", "would hang a GPU"),
    ],
)
def test_the_harness_rejects_a_faulty_wait(right, wrong, message, monkeypatch):
    assert right in spelling.HELPERS["wait_for_team"]
    monkeypatch.setitem(spelling.HELPERS, "wait_for_team", spelling.HELPERS["wait_for_team"].replace(right, wrong))
    with pytest.raises((AssertionError, CompilerBug), match=message):
        check(softmax, randn(2000), **ON_SMALL_GPU)


@interpreted
def test_an_error_in_one_program_ends_those_that_wait():
    index, threads = torch.arange(2000), threading.active_count()
    index[900] = 2000
    with pytest.raises(IndexOutOfRange), recording(SMALL_GPU) as record:
        torch.compile(lambda x, i: x[i].softmax(0), backend="torchfuser", options=OPTIONS)(randn(2000), index)
    assert waiting(record) and threading.active_count() == threads


def four_softmaxes(x, library):
    """A graph with a library call is captured, and one without is built node by node."""
    results = [(x[:, start:] * 2).softmax(-1) for start in (0, 16, 32, 48)]
    return [*results, x[:, :2] @ x[:, :2]] if library else results


@pytest.mark.parametrize("library", [False, True])
def test_a_replayed_graph_waits_anew_each_time(library, monkeypatch, library_products):
    x = randn(2, 1400)
    with graph_stand_in.watching(monkeypatch) as graphs, recording(SMALL_GPU, audit=False) as record:
        compiled = torch.compile(four_softmaxes, backend="torchfuser", options=OPTIONS | {"overlap_launches": False})
        for _ in range(6):
            torch.testing.assert_close(compiled(x.normal_(), library), four_softmaxes(x, library))
    assert len(waiting(record)) == 4 and graphs.replayed > 1 and bool(graphs.built) != library


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("library", [False, True])
def test_launches_that_each_want_the_whole_gpu_run_on_concurrent_streams(overlap, library, library_products):
    fn = lambda x: [*four_softmaxes(x, library), x[0, :9] + 1]
    inputs = [randn(8, 128256) for _ in range(4)]
    with recording(audit=False) as record:
        compiled = torch.compile(fn, backend="torchfuser", options=OPTIONS | {"overlap_launches": overlap})
        wanted = [compiled(x) for x in inputs]
    assert waiting(record)
    torch.testing.assert_close(wanted[0], fn(inputs[0]))
    torch.cuda.synchronize()

    def differences(x, want):
        with torch.cuda.stream(torch.cuda.Stream()):
            return int(sum((a != b).sum() for _ in range(200) for a, b in zip(compiled(x), want)))

    with ThreadPoolExecutor(len(inputs)) as pool:
        assert not any(pool.map(differences, inputs, wanted))
