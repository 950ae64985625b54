"""Chooses the tensors of a group that may be stored. All others are recomputed wherever they are read."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

from torchfuser.ir.expr import Below, Load, Reduce
from torchfuser.ir.index import Axis, dense_strides
from torchfuser.ir.node import nodes_of
from torchfuser.ir.scan import Scan
from torchfuser.ir.sizes import Size, less, magnitude, nonnegative, product, tidy
from torchfuser.ir.tensor import Tensor, View, coordinates_of
from torchfuser.schedule.cost import is_costly
from torchfuser.schedule.domain import Seed
from torchfuser.schedule.inlining import Inliner
from torchfuser.schedule.partition import Group

MOST_INLINED = 96  # copies of tensors in one seed, which bounds a kernel's size
BROADCAST = 8  # readers per element, from which a costly value may be worth storing
LEAST_PIECE_BYTES = 32


def find_seeds(group: Group, extra: Collection[Tensor] = ()) -> list[Seed]:
    members = set(group.tensors)
    chosen = {*group.roots, *extra, *(tensor for tensor in group.tensors if isinstance(tensor.body, Reduce | Scan))}
    copies: dict[Tensor, set[int]] = {}  # what inlining a tensor brings along, each once per index map
    costly: set[Tensor] = set()
    for tensor in group.tensors:
        operands = [operand for operand in tensor.reads if operand in members]
        if tensor.destination and tensor.storage.body is None:
            chosen.update(operands)  # the staged value of a mutation
        volume = magnitude(product([*tensor.shape, *(axis.extent for axis in tensor.reduced_axes)]))
        chosen.update(t for t in operands if t in costly and BROADCAST * magnitude(product(t.shape)) <= volume)
        if is_costly(tensor) or any(t.reduced_axes or (t in costly and t not in chosen) for t in operands):
            costly.add(tensor)

        while len(inlined := _inlined_copies(tensor, copies, chosen)) > MOST_INLINED:
            largest = max((t for t in operands if t not in chosen), key=lambda t: len(copies[t]))
            if len(copies[largest]) < 4:
                break  # a wide cat, and not a deep chain
            chosen.add(largest)
        copies[tensor] = inlined

    inline = Inliner({t: t.body for t in group.tensors if t not in chosen and t.body is not None}, {})
    seed = lambda t: Seed(t, inline(t.body), inline((t.destination or t.view).own_offset))
    return [seed(tensor) for tensor in group.tensors if tensor in chosen and tensor.body is not None]


def _inlined_copies(tensor: Tensor, copies: dict[Tensor, set[int]], chosen: set[Tensor]) -> set[int]:
    inlined = {id(tensor)}
    for load in tensor.nodes:
        if isinstance(load, Load) and load.tensor in copies and load.tensor not in chosen:
            same = load.offset is load.tensor.view.own_offset
            inlined |= copies[load.tensor] if same else {hash((copy, load.offset)) for copy in copies[load.tensor]}
    return inlined


def in_pieces(group: Group, seeds: Sequence[Seed]) -> Group | None:
    """The group with each result of a cat or pad written piece by piece, or None if it has none.

    A piece needs no guard, and pieces of one size share a domain, so what they have in common is read once.
    """
    pieces = {seed.tensor: found for seed in seeds if seed.tensor in group.roots and (found := _pieces(seed))}
    if not pieces:
        return None
    tensors = [part for tensor in group.tensors for part in (tensor, *pieces.get(tensor, ()))]
    return Group(tensors, group.roots.difference(pieces).union(*pieces.values()))


def _pieces(seed: Seed) -> list[Tensor]:
    tensor = seed.tensor
    if seed.collective or tensor.destination:
        return []
    seams: dict[Axis, set[Size]] = {}
    for test in nodes_of(Below, [seed.body]):
        if isinstance(axis := test.index.atom, Axis):
            seams.setdefault(axis, set()).add(test.bound)
    if len(seams) != 1:
        return []
    ((axis, bounds),) = seams.items()
    dim = [index.atom for index in coordinates_of(tensor.shape)].index(axis)
    spans = list(pairwise([0, *sorted(bounds, key=magnitude), axis.extent]))
    run = lambda start, end: magnitude(tidy((end - start) * tensor.strides[dim])) * tensor.dtype.itemsize
    if not all(
        nonnegative(start) and less(start, end) and run(start, end) >= LEAST_PIECE_BYTES for start, end in spans
    ):
        return []

    pieces: list[Tensor] = []
    for start, end in spans:
        shape = (*tensor.shape[:dim], tidy(end - start), *tensor.shape[dim + 1 :])
        part = View(tensor, shape, tensor.strides, tidy(start * tensor.strides[dim]))
        name, strides = f"{tensor.name}__piece{len(pieces)}", dense_strides(shape, tensor.strides)
        body = part.at(coordinates_of(shape))
        pieces.append(replace(tensor, name=name, shape=shape, strides=strides, body=body, destination=part))
    return pieces
