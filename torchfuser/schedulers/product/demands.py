"""What one program of a tile of products needs: registers, shared memory, loads, arithmetic and steps."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import ceil, inf, prod
from statistics import fmean

import torch

from torchfuser.algebra.masks import limits_of, sampled
from torchfuser.algebra.online import count_passes, is_pass
from torchfuser.ir.expr import Apply, Const, Expr, Load, cast, is_widened
from torchfuser.ir.index import Axis, Lookup
from torchfuser.ir.nest import WARP_THREADS
from torchfuser.ir.node import Node, postorder
from torchfuser.ir.sizes import ceil_div
from torchfuser.nest.cost import SECTOR_BYTES, instructions
from torchfuser.schedulers.product.axes import Axes

OTHER_REGISTERS = 40  # of a thread, for addresses and temporaries
OTHER_SHARED_BYTES = 4 << 10  # for reductions across warps
WARP_ROWS = 16  # of a left operand that one warp holds
WARPGROUP_ROWS = 64  # that the fastest instruction of sm_90 multiplies at once
SAMPLED_ROWS = 8
GATHER_INSTRUCTIONS = 4  # of a load in which each lane has an address of its own
LONG_ARITHMETIC = 32  # instructions for each element, from which their temporaries take registers too


@dataclass(frozen=True)
class Tile:
    blocks: Mapping[Axis, int]  # in the order of the dimensions
    looped: frozenset[Axis]
    warps: int
    stages: int = 1
    split: Axis | None = None
    parts: int = 1

    def lanes(self, axes: Iterable[Axis]) -> int:
        return prod([self.blocks[axis] for axis in axes])


@dataclass(frozen=True)
class Demands:
    programs: int
    registers: float  # of a thread
    shared_bytes: int
    loaded_bytes: float
    run_bytes: float  # that are neighbours in memory, in one step through the largest operand
    peak_us: float  # that its products would take at the peak rate of the whole GPU
    instructions: float
    steps: int
    partial_bytes: int  # of all programs


@dataclass(frozen=True)
class _Stream:
    """A load or a store."""

    axes: frozenset[Axis]
    lane_bytes: float  # less than an element's, if several lanes share one
    fast: Axis | None
    is_load: bool
    is_fed: bool  # a Dot waits for it


def _weight(node: Node) -> float:
    """In instructions for each element. nest/packed.py takes two or four at once, and a load a whole vector."""
    if isinstance(node, Load) and any(
        isinstance(atom, Lookup) and atom.axes == node.axes for atom, _ in node.offset.terms
    ):
        return GATHER_INSTRUCTIONS
    if isinstance(node, Load) or (isinstance(node, Apply) and (node.op == "cast" or node.dtype.itemsize == 1)):
        return 0.2
    if isinstance(node, Apply) and node.op in ("add", "sub", "mul"):
        return 0.5 if all(is_widened(arg) or isinstance(arg, Const) for arg in node.args) else 1
    return instructions(node) if isinstance(node, Expr) else 0


class Work:
    def __init__(self, axes: Axes, share: float = 1.0, company: int = 1) -> None:
        """It has a `share` of the GPU, in a launch of so many kernels. Triton may give each its own shared memory."""
        self.company = company
        self.axes, self.share, self.context = axes, share, axes.accesses.context
        target, terms = self.context.target, [term for dot in axes.dots for term in dot.terms]
        self.length = {axis: self.context.estimate(axis.extent) for axis in axes.fusion.factors}
        self.passes = {axis: self._passes(axis) for axis in axes.reduced}
        samples = {axis: self._unmasked_widths(axis) for axis in axes.reduced}
        self.widths = {axis: fmean(widths) for axis, widths in samples.items()}
        self.grows = any(widths[-1] > widths[0] for widths in samples.values())  # so later programs take longer
        self.uses_tensor_cores = target.has_tensor_cores and all(t.dtype != torch.float32 or t.is_tf32 for t in terms)
        self.instructions: dict[frozenset[Axis], float] = defaultdict(float)  # by the axes along which they repeat
        for node in axes.fusion.nodes:
            if node not in axes.within_products:
                self.instructions[node.axes] += _weight(node)
        self.peak_us: dict[frozenset[Axis], float] = defaultdict(float)
        for dot in axes.dots:
            for term in dot.terms:
                dtype = term.dtype if target.has_tensor_cores else torch.float32
                self.peak_us[dot.node.value.axes] += 2 / target.flops_per_us(dtype, term.is_tf32)

        self.operands = list(dict.fromkeys(cast(factor, term.dtype) for term in terms for factor in term.factors))
        self.fed = set(postorder(self.operands))
        self.streams = []  # the largest first
        for access in axes.accesses.all:
            node, lanes = access.node, prod(self.length[axis] for axis in access.node.axes)
            self.streams.append(
                _Stream(node.axes, max(access.nbytes, 1) / lanes, access.fast, isinstance(node, Load), node in self.fed)
            )

    def _passes(self, axis: Axis) -> int:
        stores = self.axes.fusion.stores
        passes = count_passes(stores, frozenset([axis]))
        return max(passes[store] + (axis in store.axes) for store in stores)

    def _unmasked_widths(self, axis: Axis) -> list[int]:
        """How many elements of the axis some rows need, if masks let its first pass skip the others."""
        stores, over, length = self.axes.fusion.stores, frozenset([axis]), self.length[axis]
        passes = count_passes(stores, over)
        first_pass = [node for node in passes if is_pass(node, over) and passes[node] == 1]
        if any(axis in store.axes for store in stores) or not (limits := limits_of(first_pass, axis)):
            return [length]
        widths = []
        for number in range(SAMPLED_ROWS):
            at = {other: (2 * number + 1) * size // (2 * SAMPLED_ROWS) for other, size in self.length.items()}
            firsts = [sampled(limit, at, self.context.example.estimate) for limit in limits.firsts]
            ends = [sampled(limit, at, self.context.example.estimate) for limit in limits.ends]
            first = max(value for value in (0, *firsts) if value is not None)
            widths.append(max(min(value for value in (length, *ends) if value is not None) - first, 0))
        return widths

    def programs_along(self, axis: Axis, tile: Tile) -> int:
        if axis in self.axes.reduced:
            return tile.parts if axis is tile.split else 1
        return ceil_div(self.length[axis], tile.blocks[axis])

    def demands(self, tile: Tile) -> Demands:
        blocks, threads = tile.blocks, WARP_THREADS * tile.warps
        trips = dict.fromkeys(blocks, 1)
        rows = next((block for block in blocks.values() if block > 1), 1)  # which widen what a mask leaves
        for axis in tile.looped:
            width = min(self.widths.get(axis, inf) + rows, self.length[axis])
            trips[axis] = ceil(width / (blocks[axis] * self.programs_along(axis, tile))) * self.passes[axis]
        visits = {axis: blocks[axis] * trips[axis] for axis in blocks}
        valid = {axis: min(blocks[axis], self.length[axis]) for axis in blocks}

        loaded, runs = 0.0, []
        for stream in self.streams:
            runs.append(valid[stream.fast] * stream.lane_bytes if stream.fast and len(stream.axes) > 1 else inf)
            wasted = min(max(2 * SECTOR_BYTES / runs[-1], 1), 4)
            loaded += prod([valid[axis] * trips[axis] for axis in stream.axes]) * stream.lane_bytes * wasted
        nestings = {tile.looped & stream.axes for stream in self.streams}
        innermost = [axes for axes in nestings if axes and not any(axes < other for other in nestings)]
        return Demands(
            programs=prod([self.programs_along(axis, tile) for axis in blocks]),
            registers=self._live_values(tile) / threads + OTHER_REGISTERS,
            shared_bytes=self._shared_bytes(tile),
            loaded_bytes=loaded,
            run_bytes=runs[0],
            peak_us=sum(us * prod([visits[axis] for axis in axes]) for axes, us in self.peak_us.items()),
            instructions=sum(
                n * max(prod([visits[a] for a in axes]) * self._copies(axes, tile), threads)
                for axes, n in self.instructions.items()
            ),
            steps=sum(prod([trips[axis] for axis in axes]) for axes in innermost),
            partial_bytes=self.partial_bytes(tile),
        )

    def _copies(self, axes: frozenset[Axis], tile: Tile) -> float:
        """Of a value with these axes. Warps that share rows of the first product's left operand each compute them."""
        if not self.axes.dots or not self.uses_tensor_cores:
            return 1
        dot = self.axes.dots[0]
        rows = next(axis for axis in tile.blocks if axis in dot.kept)
        is_operand = axes & self.axes.tiled == {rows, dot.summed}
        return max(WARP_ROWS * tile.warps / tile.blocks[rows], 1) if is_operand else 1

    def partial_bytes(self, tile: Tile) -> int:
        if tile.split is None:
            return 0
        count = sum(tile.split in node.over for node in self.axes.reductions)
        return 4 * count * tile.parts * prod(self.length[axis] for axis in self.axes.kept_by(tile.split))

    def _live_values(self, tile: Tile) -> float:
        """The 32-bit values that the threads hold together."""
        axes, lanes = self.axes, tile.lanes
        if not axes.dots:
            held = sum(lanes(stream.axes) * stream.lane_bytes / 4 for stream in self.streams)
            summed = [product for product in axes.products if product.summed in tile.looped]
            return (
                held
                + sum(lanes(product.node.value.axes) for product in summed)
                + 0.75 * max(map(lanes, self.instructions))
            )
        passing = [dot for dot in axes.dots if dot.node in self.fed or tile.looped & dot.node.axes]
        carried = sum(lanes(dot.kept) for dot in axes.dots if dot not in passing)
        between = sum(sorted(lanes(dot.kept) for dot in passing)[-2:])
        computed = sum(sorted(lanes(operand.axes) for operand in self.operands if not isinstance(operand, Load))[-2:])
        # Without tensor cores, a thread also holds its rows and columns of the operands.
        factors = 0 if self.uses_tensor_cores else 4 * max(lanes(operand.axes) for operand in self.operands)
        if max(self.instructions.values()) > LONG_ARITHMETIC:
            between += between // 2
        return carried + between + max(0.75 * computed, max(lanes(dot.kept) for dot in axes.dots) / 4) + factors

    def _shared_bytes(self, tile: Tile) -> int:
        staged = 0.0
        for stream in self.streams:
            if stream.is_load and not tile.looped.isdisjoint(stream.axes) and (stream.is_fed or tile.stages > 1):
                staged += tile.stages * tile.lanes(stream.axes) * stream.lane_bytes
        for operand in self.operands:
            itemsize = operand.dtype.itemsize if self.context.target.has_tensor_cores else 4
            if (
                not isinstance(operand, Load)
                or tile.looped.isdisjoint(operand.axes)
                or itemsize > operand.dtype.itemsize
            ):
                staged += tile.lanes(operand.axes) * itemsize
        converted = 4 * max(map(tile.lanes, self.instructions)) if self.axes.dots else 0  # to the layout of a store
        return int(max(staged * self.company, converted)) + OTHER_SHARED_BYTES
