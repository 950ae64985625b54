"""Runs a function compiled and eagerly, and holds the two together, on a GPU or in the interpreter.

Every buffer that a host program allocates is poisoned and surrounded by guard bands. In the
interpreter, every access is also checked against the tensors of its launch, no element may be
written twice or be touched both by an atomic and otherwise, and programs run in a shuffled order.
Only a scatter, whose indices may repeat, may write an element twice, and then with the same bits.
A kernel that starts early may touch nothing before it has waited, and one whose programs wait for each
other is held to the memory model (team_audit.py).
"""

import random
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

import numpy
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.accuracy import assert_accurate
from tests.team_audit import TeamAudit
from torchfuser.compat import triton_interpreter
from torchfuser.frontend import pipeline
from torchfuser.ir import target as targets
from torchfuser.ir.index import Lookup
from torchfuser.ir.node import nodes_of
from torchfuser.ir.tensor import Call, CallKind
from torchfuser.runtime import interpreter, memory, program

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BAND, POISON = 256, 0xFF  # all ones is NaN in every float, and -1 in every signed integer

# So small that tensors of a few thousand elements take the split, looped and windowed schedules.
SMALL_GPU = targets.Target(
    "a small GPU",
    targets.target_for(torch.device(DEVICE)).capability,
    4,
    registers=2048,
    l2_bytes=1 << 16,
    bytes_per_us=2e3,
)


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, device=DEVICE).to(dtype).requires_grad_(grad)


def randint(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, device=DEVICE, dtype=dtype)


@dataclass
class Record:
    """What the backend planned and launched."""

    plans: list = field(default_factory=list)
    launched: list = field(default_factory=list)  # kernels, in order
    planning_seconds: float = 0.0  # of CPU time
    traffic: list = field(default_factory=list)  # per launch: the addresses that each load and store touched
    prefetched: list = field(default_factory=list)  # batches of addresses

    @property
    def launches(self):
        return [launch for plan in self.plans for launch in plan.launches]

    @property
    def nests(self):
        return [nest for launch in self.launches for nest in launch.nests]

    @property
    def styles(self):
        return [f"{nest.tiling.scheduler}: {nest.tiling.style}" for nest in self.nests]

    @property
    def calls(self):
        return [step for plan in self.plans for step in plan.steps if isinstance(step, Call)]

    @property
    def fallbacks(self):
        return [call.op for call in self.calls if call.kind is CallKind.FALLBACK]

    def may_scatter(self, kernel):
        """Of a kernel from the cache, no plan tells."""
        if not self.plans:
            return "index out of range" in kernel.code
        nests = [nest for launch in self.launches if launch.kernel == kernel for nest in launch.nests]
        return bool(nodes_of(Lookup, [store.offset for nest in nests for store in nest.tiling.stores]))


def _span_bytes(shape, strides, itemsize):
    return memory.span(shape, strides) * itemsize


@contextmanager
def _checked_accesses(kernel, tensors, sites, record):
    ranges, stored, scatters = [], defaultdict(list), record.may_scatter(kernel)
    for number, tensor in enumerate(tensors):
        start, nbytes = tensor.data_ptr(), _span_bytes(tensor.shape, tensor.stride(), tensor.element_size())
        if tensor.untyped_storage().nbytes() > nbytes:  # as_strided may reach all of it
            start, nbytes = tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
        ranges.append((start, start + nbytes + (15 if number in kernel.overread else 0)))
    builder, waited, team = triton_interpreter.builder, set(), TeamAudit()
    is_inside = lambda addresses: any(start <= addresses.min() and addresses.max() < end for start, end in ranges)

    def overlap_step(name, *pointers):
        if name == "wait_for_launches":
            waited.add(builder.grid_idx[0])
        elif name == "prefetch_to_l2":
            record.prefetched.append(addresses := pointers[0].handle.data.reshape(-1))
            assert is_inside(addresses), f"a stray prefetch in\n{kernel.code}"

    def watched(kind, original, mask_at):
        def access(*args):
            mask = numpy.broadcast_to(args[mask_at].data, args[0].data.shape)
            addresses = args[0].data[mask]
            if addresses.size:
                assert is_inside(addresses), f"a stray {kind} in\n{kernel.code}"
                assert not kernel.overlaps or builder.grid_idx[0] in waited, f"an early {kind} in\n{kernel.code}"
                lines, frame = [], sys._getframe()
                while frame:
                    lines += [frame.f_lineno] * frame.f_code.co_filename.startswith("<torchfuser")
                    frame = frame.f_back
                site = kind, args[0].get_element_ty().primitive_bitwidth, *lines
                sites[site].append(addresses)
                if kernel.cooperation:
                    team.access(builder.grid_idx[0], kind, addresses)
                if kind == "store" and scatters:
                    values = numpy.broadcast_to(args[1].data, mask.shape)[mask]
                    stored[site].append(values.view(f"u{values.itemsize}").astype(addresses.dtype))
            return original(*args)

        return access

    def audited_atomic(atomic):
        def update(op, pointers, values, mask, *order):
            is_float = values.dtype.scalar.is_floating()
            assert not (is_float and torch.are_deterministic_algorithms_enabled()), f"any order in\n{kernel.code}"
            if kernel.cooperation:
                team.atomic(builder.grid_idx[0], int(pointers.data.flat[0]), *(setting.name for setting in order))
            return watched("atomic", lambda *args: atomic(op, *args, *order), 2)(pointers, values, mask)

        return update

    patches = [
        (owner, name, audited_atomic(value) if name == "create_atomic_rmw" else value)
        for owner, name, value in triton_interpreter._patches()
    ]
    with (
        mock.patch.object(triton_interpreter, "_patches", lambda: patches),
        mock.patch.object(interpreter, "overlap_step", overlap_step),
        mock.patch.object(builder, "create_barrier", lambda *_: team.barrier(builder.grid_idx[0])),
        mock.patch.object(builder, "create_masked_load", watched("load", builder.create_masked_load, 1)),
        mock.patch.object(builder, "create_masked_store", watched("store", builder.create_masked_store, 2)),
    ):
        yield
    assert not team.races(), f"a load races with another program's store in\n{kernel.code}"
    for site, batches in sites.items():
        if site[0] == "store":
            written = numpy.concatenate(batches)
            if scatters and len(numpy.unique(written)) < len(written):
                written = numpy.unique(numpy.stack([written, numpy.concatenate(stored[site])]), axis=1)[0]
            assert len(numpy.unique(written)) == len(written), f"an element has several writers in\n{kernel.code}"
    touched = lambda *kinds: [batch for (kind, *_), batches in sites.items() if kind in kinds for batch in batches]
    if atomics := touched("atomic"):
        others = numpy.concatenate([atomics[0][:0], *touched("load", "store")])
        assert not numpy.isin(numpy.concatenate(atomics), others).any(), f"an atomic races in\n{kernel.code}"


@contextmanager
def recording(target=None, audit=True):
    """Compile under this to see what ran. `audit=False` drops the slower checks, for large models."""
    record, banded = Record(), {}
    real_launcher, real_plan = program._launcher, pipeline.Planner.plan

    def allocate(device):
        def empty(shape, strides, dtype):
            nbytes = _span_bytes(shape, strides, dtype.itemsize)
            raw = torch.full((nbytes + 2 * BAND,), POISON, dtype=torch.uint8, device=device)
            tensor = torch.empty(0, dtype=dtype, device=device).set_(
                raw.untyped_storage()[BAND : BAND + nbytes], 0, shape, strides
            )
            banded[tensor.data_ptr()] = raw
            return tensor

        return empty

    def launcher(kernel, *settings):
        launch = real_launcher(kernel, *settings)

        def watched(stream, programs, tensors, numbers):
            sites = defaultdict(list)
            capturing = DEVICE == "cuda" and torch.cuda.is_current_stream_capturing()
            raws = [] if capturing else [banded[t.data_ptr()] for t in tensors if t.data_ptr() in banded]
            for raw in raws if DEVICE == "cuda" else ():  # ATen's atomics on 16 bits add zero to a neighbour
                raw[:BAND] = raw[-BAND:] = POISON
            with ExitStack() as stack:
                if audit and DEVICE == "cpu":
                    stack.enter_context(_checked_accesses(kernel, tensors, sites, record))
                launch(stream, programs, tensors, numbers)
            record.launched.append(kernel)
            record.traffic.append(sites)
            for raw in raws:
                assert (raw[:BAND] == POISON).all() and (raw[-BAND:] == POISON).all(), (
                    f"a guard band changed:\n{kernel.code}"
                )

        return watched

    def plan(self, example):
        began = time.thread_time()
        made = real_plan(self, example)
        record.planning_seconds += time.thread_time() - began
        record.plans.append(made[0])
        return made

    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(program, "_launcher", launcher))
        stack.enter_context(mock.patch.object(pipeline.Planner, "plan", plan))
        stack.enter_context(
            mock.patch.object(interpreter, "program_order", lambda n: random.Random(n).sample(range(n), n))
        )
        if audit:
            stack.enter_context(mock.patch.object(memory, "allocator", allocate))
        if target:
            stack.enter_context(mock.patch.object(targets, "target_for", lambda device: target))
        yield record


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def copy_of(args):
    """Equal tensors with the same strides, offsets and shared storages."""
    storages = {}

    def copy(tensor):
        storage = storages.setdefault(tensor.untyped_storage()._cdata, tensor.untyped_storage().clone())
        fresh = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return fresh.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride()).requires_grad_(
            tensor.requires_grad
        )

    return tree_map_only(torch.Tensor, copy, args)


def observe(fn, args):
    """Values (outputs, inputs afterwards, gradients), the inputs that each output aliases, and output strides."""
    returned = fn(*args)
    outputs, inputs = tensors(returned), tensors(args)
    aliases = [[torch._C._is_alias_of(o, i) for i in inputs] for o in outputs]
    layouts = [[s for s, n in zip(o.stride(), o.shape) if n > 1] if o.numel() else [] for o in outputs]
    ends, grads = [o for o in outputs if o.requires_grad], ()
    if ends and (trained := [i for i in inputs if i.requires_grad]):
        seeds = [torch.linspace(-1, 2, o.numel(), device=o.device).to(o.dtype).view(o.shape) for o in ends]
        grads = torch.autograd.grad(ends, trained, seeds, allow_unused=True)
    numbers = [leaf for leaf in tree_leaves(returned) if not isinstance(leaf, torch.Tensor)]
    return [t.detach().clone() for t in tensors((outputs, inputs, grads))], (aliases, layouts, numbers)


def assert_same(got, want, exact=False, rtol=None, atol=None):
    (values, structure), (wanted_values, wanted_structure) = got, want
    for number, (a, b) in enumerate(zip(values, wanted_values, strict=True)):
        loose = b.is_floating_point() or b.is_complex()
        tolerance = {"rtol": 0, "atol": 0} if exact or not loose else {"rtol": rtol, "atol": atol}
        torch.testing.assert_close(a, b, **tolerance, equal_nan=True, msg=lambda text, n=number: f"value {n}: {text}")
        if exact and b.is_floating_point():
            assert torch.equal(a.signbit() & (a == 0), b.signbit() & (b == 0)), "a zero has the wrong sign"
    assert structure == wanted_structure


def check(
    fn,
    *args,
    more=(),
    target=None,
    dynamic=None,
    fallbacks=(),
    launches=True,
    fullgraph=True,
    options=None,
    **tolerance,
):
    """Compare with eager on `args`, then on each tuple in `more`, gradients included. Returns the Record.

    Unless told otherwise, it also asserts that generated kernels ran and that nothing fell back.
    """
    with recording(target) as record:
        compiled = torch.compile(fn, backend="torchfuser", fullgraph=fullgraph, dynamic=dynamic, options=options)
        for call in (args, *more):
            assert_same(observe(compiled, copy_of(call)), observe(fn, copy_of(call)), **tolerance)
    assert not launches or record.launched, "no generated kernel ran"
    assert fallbacks is None or sorted(set(record.fallbacks)) == sorted(fallbacks)
    return record


def check_accuracy(fn, *args, target=None, dynamic=None, more=(), options=None):
    """For sums and composite ops: the error against float64 must be comparable to eager's. Returns the Record."""
    widen = lambda t: t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t
    torch.compiler.reset()
    with recording(target) as record:
        compiled = torch.compile(fn, backend="torchfuser", fullgraph=True, dynamic=dynamic, options=options)
        for call in (args, *more):
            (got, structure), (eager, wanted_structure) = observe(compiled, copy_of(call)), observe(fn, copy_of(call))
            truth, _ = observe(fn, tree_map_only(torch.Tensor, widen, copy_of(call)))
            assert structure == wanted_structure
            for number, (a, b, c) in enumerate(zip(got, eager, truth, strict=True)):
                assert_accurate(a, b, c, f"value {number}")
    assert record.launched and not record.fallbacks
    return record
