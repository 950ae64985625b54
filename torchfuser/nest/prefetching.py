"""What the programs of a launch that starts early ask the L2 for, while they wait for the launches ahead of it.

A prefetch yields no value, and every write of this GPU passes through the L2. So a load after the wait sees the same
bits with it as without, whatever a kernel in flight writes. All that is decided here bears only on speed.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from math import ceil, prod

from torchfuser.ir.expr import Load
from torchfuser.ir.index import Axis, Digit, Index, axis, dense_strides, unflatten
from torchfuser.ir.nest import Binding, LoopNest, Overlap, Prefetch, Tiling
from torchfuser.ir.node import Node, Rewriter, postorder
from torchfuser.ir.sizes import ceil_div
from torchfuser.ir.target import Example, Target
from torchfuser.ir.tensor import Tensor
from torchfuser.nest.cost import elements_touched

L2_SHARE = 0.25  # for one launch, since several may be waiting behind one that streams its own operands
FETCHED_BYTES = 64  # that the L2 reads from memory for one request
MOST_REQUESTS = 16  # of a thread for one load, unless a single step of its loop takes more


def overlapped(
    nests: Sequence[LoopNest], cold: Container[Tensor], releases: bool, target: Target, example: Example
) -> list[LoopNest]:
    """The nests of one launch, with prefetches of what they first read of the `cold` tensors."""
    loads = [_foreseeable_loads(nest, cold) for nest in nests]
    nbytes = sum(elements_touched(load, example) * load.dtype.itemsize for own in loads for load in own)
    share = min(L2_SHARE * target.l2_bytes / max(nbytes, 1), 1.0)
    return [
        replace(nest, overlap=Overlap(releases, tuple(_prefetch(load, nest.tiling, share, example) for load in own)))
        for nest, own in zip(nests, loads)
    ]


def _foreseeable_loads(nest: LoopNest, cold: Container[Tensor]) -> list[Load]:
    if nest.tiling.backwards:  # it reads what the launch before has left in the L2
        return []
    loads = (node for node in dict.fromkeys(nest.nodes()) if isinstance(node, Load))
    return [load for load in loads if load.tensor in cold and _is_foreseeable(load)]


def _is_foreseeable(load: Load) -> bool:
    """Whether its addresses follow from the program's number and from constants, and so need no load themselves."""

    def is_plain(node: Node) -> bool:
        if isinstance(node, Index):
            return all(type(size) is int for size in (node.constant, *(scale for _, scale in node.terms)))
        if isinstance(node, Digit):
            return type(node.divisor) is int and (node.modulus is None or type(node.modulus) is int)
        return isinstance(node, Axis) and type(node.extent) is int and node.extent > 0

    is_static = all(type(size) is int for size in (*load.tensor.shape, *load.tensor.strides))
    return is_static and 0 not in load.tensor.shape and all(map(is_plain, postorder([load.offset])))


def _prefetch(load: Load, tiling: Tiling, share: float, example: Example) -> Prefetch:
    """A share of the load's bytes: the first steps of each program's loops, or else the first programs."""
    bindings = [binding for binding in tiling.bindings if binding.axis in load.axes]
    bindings.sort(key=lambda binding: _spacing(load, binding))  # neighbouring threads then ask for neighbours
    spacings = [_spacing(load, binding) for binding in bindings]
    lanes = [ceil_div(min(b.block, b.axis.extent), spacing) for b, spacing in zip(bindings, spacings)]
    room = MOST_REQUESTS * tiling.threads // prod(lanes)
    steps = []
    for binding in bindings:
        every = ceil_div(binding.axis.extent, example.estimate(binding.programs) * binding.block)
        steps.append(max(min(ceil(share * every), room), 1) if binding.looped else 1)
        room //= steps[-1]
        share = min(share * every / steps[-1], 1.0) if binding.looped else share

    counts = tuple(count for pair in zip(steps, lanes) for count in pair)
    request = Axis("request", prod(counts))
    places = unflatten(request.index, counts, dense_strides(counts))
    indices = {}
    for binding, spacing, step, lane in zip(bindings, spacings, places[::2], places[1::2]):
        part = axis(binding.part.name, binding.programs)
        indices[binding.axis] = (step * example.estimate(binding.programs) + part) * binding.block + lane * spacing
    programs = None if share == 1.0 else ceil(share * example.estimate(tiling.programs))
    return Prefetch(load.tensor, request, Rewriter(indices)(load.offset), programs)


def _spacing(load: Load, binding: Binding) -> int:
    """The lanes of an axis that one request serves."""
    for atom, scale in load.offset.terms:
        if abs(scale) == 1 and atom.axes == {binding.axis}:
            return FETCHED_BYTES // load.dtype.itemsize * (atom.divisor if isinstance(atom, Digit) else 1)
    return 1
