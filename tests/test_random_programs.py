"""Random programs against eager. A seeded few by default, and 5,000 with --exhaustive."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, Phase, assume, given, seed, settings

from tests.harness import SMALL_GPU, assert_same, copy_of, observe, recording
from tests.random_programs import programs
from torchfuser.frontend.explain import plan_call
from torchfuser.ir.expr import TRUE
from torchfuser.ir.nest import Lanes
from torchfuser.runtime.compiler import compile_kernel
from torchfuser.schedule import compute_at, predicates, registry, segmenter

SHARDS = 20


def assert_close(got, want):
    for a, b in zip(got, want, strict=True):
        scale = 1 + (b.double().abs().max().item() if b.is_floating_point() else 0)
        assert_same(([a], None), ([b], None), rtol=1e-4, atol=1e-4 * scale)


def check_program(program, backend="torchfuser"):
    torch.compiler.reset()
    fn = program.function()
    with recording(SMALL_GPU if program.small_gpu else None) as record:
        compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=len(program.sizes) > 1)
        for args in program.calls():
            (got, structure), (want, wanted_structure) = observe(compiled, copy_of(args)), observe(fn, copy_of(args))
            assert structure == wanted_structure
            assert_close(got, want)
    return len(record.launched)


def traces_faithfully(program):
    """PyTorch's own tracing gets a few aliased outputs wrong, before any backend sees a graph."""
    try:
        check_program(program, "aot_eager")
    except (AssertionError, RuntimeError):
        return False
    return True


def is_well_conditioned(program):
    """A sum of inexact values may cancel, so that eager's own result is only its rounding errors."""
    in_float64 = replace(program, lines=[line.replace(".float()", ".double()") for line in program.lines])
    try:
        for args in program.calls():
            eager, truth = (observe(p.function(), copy_of(args))[0] for p in (program, in_float64))
            assert_close(eager, [exact.to(value.dtype) for value, exact in zip(eager, truth)])
    except AssertionError:
        return False
    return True


def each_program(test, number, examples):
    quiet = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    seed(number)(settings(max_examples=examples, phases=[Phase.generate], **quiet)(given(programs)(test)))()


def fuzz(number, examples):
    launches = []

    def run(program):
        try:
            launches.append(check_program(program))
        except (AssertionError, RuntimeError):
            assume(traces_faithfully(program) and is_well_conditioned(program))
            raise

    each_program(run, number, examples)
    return launches


def compile_program(program):
    target = SMALL_GPU if program.small_gpu else None
    report = plan_call(program.function(), program.calls()[0], dynamic=len(program.sizes) > 1, target=target)
    return [compile_kernel(kernel.launch.kernel, 90) for kernel in report.kernels]


@pytest.mark.quick
def test_random_programs_compile_for_a_gpu(request, offline):
    """The interpreter accepts some text that Triton's compiler does not."""
    compiled = []
    examples = 500 if request.config.getoption("--exhaustive") else 20
    each_program(lambda program: compiled.extend(compile_program(program)), 0, examples)
    assert len(compiled) >= examples and all(kernel.cubin for kernel in compiled)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_random_programs(shard, request):
    launches = fuzz(shard, 5000 // SHARDS if request.config.getoption("--exhaustive") else 5)
    assert sum(launches) >= len(launches) // 2


# The generator is only worth running if it finds faults. Each of these is one that the verifier cannot see.


def invalid_lanes_are_reduced(monkeypatch):
    def analyse(tiling):
        found = predicates.analyse(tiling)
        found.conditions |= {node: TRUE for node in found.conditions if isinstance(node, Lanes)}
        return found

    monkeypatch.setattr(registry, "analyse", analyse)


def guards_mask_no_load(monkeypatch):
    monkeypatch.setattr(predicates, "_guards", lambda index: TRUE)


def loops_skip_their_last_block(monkeypatch):
    def place(tiling, found):
        body = compute_at.compute_at(tiling, found)
        for loop in (statement for statement in body if isinstance(statement, compute_at.Loop)):
            loop.binding = replace(loop.binding, programs=loop.binding.programs + 1)
        return body

    monkeypatch.setattr(registry, "compute_at", place)


def segments_run_in_reverse(monkeypatch):
    run = segmenter._Segmenter.run

    def reversed_run(self):
        found = run(self)
        found.segments.reverse()
        return found

    monkeypatch.setattr(segmenter._Segmenter, "run", reversed_run)


def inputs_are_overwritten_while_read(monkeypatch):
    monkeypatch.setattr(registry, "check_writes_to_inputs", lambda nests: None)


FAULTS = [
    invalid_lanes_are_reduced,
    guards_mask_no_load,
    loops_skip_their_last_block,
    segments_run_in_reverse,
    inputs_are_overwritten_while_read,
]


@pytest.mark.skipif(torch.cuda.is_available(), reason="a stray access would end the CUDA context")
@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(AssertionError):
        fuzz(0, 300)
