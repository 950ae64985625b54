"""Searches the tiles that a fusion of products could have, by stepping to any neighbour that is estimated faster."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from math import log2, prod

from torchfuser.algebra.online import count_passes
from torchfuser.ir.expr import Reduce
from torchfuser.ir.index import Axis
from torchfuser.ir.nest import WARP_THREADS
from torchfuser.ir.node import postorder
from torchfuser.ir.sizes import ceil_div, power_of_two_above, power_of_two_below
from torchfuser.schedulers.context import USUAL_WARPS
from torchfuser.schedulers.product.demands import WARPGROUP_ROWS, Demands, Tile, Work
from torchfuser.schedulers.product.times import combination_us, work_us

FEWEST_DOT_LANES = 16  # of each axis of a Dot
MOST_DOT_LANES = 256
MOST_SCALAR_TERMS = 32  # in a step of a Dot without tensor cores, whose threads hold all their factors at once
HELD_LANES = 128  # a summed axis up to this long is not looped over inside another loop
LONGEST_VECTOR = 16384
MOST_VECTOR_ROWS = 128
NORM_LANES = 8192  # of a step of a reduction that has its own loop
MOST_REGISTERS = 232  # of a thread's 255. Their estimate is rough, so planning looks at the binaries near it
SHARED_MARGIN = 0.9
MOST_PARTS = 256
MOST_PARTIAL_SHARE = 0.07  # of a large kernel's bytes, that the parts of a split sum may add
WARPGROUP_CAPABILITY = 90
PROGRAMS_PER_SM = (0, 1, 2, 4)  # that a split aims for, or 0 for none

Point = tuple[int, ...]  # a place in the list of choices for each axis's block, the warps, the stages and the split


@dataclass(frozen=True)
class Priced:
    tile: Tile
    demands: Demands
    work_us: float  # of its own launch
    time_us: float  # with the launch that adds up its parts
    excess: float  # by which it is too large for the GPU

    @property
    def cost(self) -> tuple[float, float]:
        return self.excess, self.time_us


def ranked(work: Work, warps: int | None = None) -> list[Priced]:
    """Those that were tried and fit the GPU, the fastest first. Kernels that share a launch must agree on `warps`."""
    search = _Search(work, warps)
    for share in (0.3, 0.7):
        search.descend_from(tuple(int(share * len(choices)) for choices in search.choices))
    return sorted((priced for priced in search.tried.values() if not priced.excess), key=lambda priced: priced.time_us)


def _powers(least: int, most: int) -> list[int]:
    return [1 << n for n in range(least.bit_length() - 1, max(most, least).bit_length())]


class _Search:
    def __init__(self, work: Work, warps: int | None) -> None:
        self.work, self.axes, self.context = work, work.axes, work.context
        axes, target = work.axes, work.context.target
        self.in_dots = frozenset().union(*(dot.kept | {dot.summed} for dot in axes.dots))
        self.in_products = frozenset().union(*(product.kept | {product.summed} for product in axes.products))
        # Programs that divide one of these among them would each compute the same product.
        self.repeating = {axis for axis in axes.tiled for p in axes.products if axis not in p.node.value.axes}
        self.splittable = [axis for axis in axes.fusion.factors if self._may_split(axis)]
        self.most_registers = min(MOST_REGISTERS, self.context.most_registers)
        self.most_shared = min(SHARED_MARGIN * target.shared_bytes, self.context.most_shared_bytes)

        warp_counts = [warps] if warps else [USUAL_WARPS, 8] if axes.dots else [1, 2, USUAL_WARPS, 8]
        stages = [1] if not target.prefetches else [2, 3, 4, 6] if axes.dots else [1, 3]
        self.choices = [*map(self._blocks, axes.fusion.factors), warp_counts, stages, list(PROGRAMS_PER_SM)]
        self.visited: dict[Point, Priced] = {}
        self.tried: dict[Hashable, Priced] = {}

    def descend_from(self, point: Point | None) -> None:
        while point:
            cost = self._priced(point).cost
            point = next((other for other in self._neighbours(point) if self._priced(other).cost < cost), None)

    def _neighbours(self, point: Point) -> Iterator[Point]:
        """One choice away. Then two: one grows at another's expense, or grows with the warps or with the split."""
        places = range(len(point))
        warps, _stages, split = places[-3:]
        moves = [{place: step} for place in places for step in (-1, 1)]
        for first, second in itertools.combinations(places, 2):
            moves += [{first: step, second: step if second in (warps, split) else -step} for step in (-1, 1)]
        for move in moves:
            if all(0 <= point[place] + step < len(self.choices[place]) for place, step in move.items()):
                yield tuple(at + move.get(place, 0) for place, at in enumerate(point))

    def _priced(self, point: Point) -> Priced:
        if point not in self.visited:
            tile = self._tile(*(choices[at] for choices, at in zip(self.choices, point)))
            key = *tile.blocks.items(), tile.warps, tile.stages, tile.parts  # which many points have in common
            if key not in self.tried:
                self.tried[key] = self._with_price(tile)
            self.visited[point] = self.tried[key]
        return self.visited[point]

    def _with_price(self, tile: Tile) -> Priced:
        demands = self.work.demands(tile)
        excess = max(demands.registers / self.most_registers, demands.shared_bytes / self.most_shared, 1) - 1
        own_us = work_us(self.work, tile, demands)
        time_us = own_us + combination_us(demands, self.context.target)
        return Priced(tile, demands, own_us, time_us, excess + self._missing_rows(tile))

    def _tile(self, *numbers: int) -> Tile:
        *sizes, warps, stages, per_sm = numbers
        blocks = self._with_norms(dict(zip(self.axes.fusion.factors, sizes)))
        looped = frozenset(axis for axis in self.axes.reduced if not self._covers(axis, blocks[axis]))
        blocks = {axis: blocks[axis] for axis in sorted(blocks, key=lambda axis: self._place(axis, blocks))}
        multiplies_in_loop = any(looped & product.node.value.axes for product in self.axes.products)
        return self._split(Tile(blocks, looped, warps, stages if multiplies_in_loop else 1), per_sm)

    def _missing_rows(self, tile: Tile) -> float:
        """In doublings. Large matrices need the newest instructions, and a chain no more warps than it can use."""
        if not self.axes.dots or not self.work.uses_tensor_cores:
            return 0
        dot, needed = self.axes.dots[0], 1
        is_large = all(self.work.length[axis] >= WARPGROUP_ROWS for axis in dot.kept) and len(self.axes.dots) <= 2
        if tile.warps > USUAL_WARPS and any(other.node in self.work.fed for other in self.axes.dots):
            needed = 2 * WARPGROUP_ROWS
        elif self.context.target.capability == WARPGROUP_CAPABILITY and is_large:
            needed = WARPGROUP_ROWS
        return max(log2(needed / next(tile.blocks[axis] for axis in tile.blocks if axis in dot.kept)), 0)

    def _whole(self, axis: Axis) -> int:
        return power_of_two_above(self.work.length[axis])

    def _covers(self, axis: Axis, block: int) -> bool:
        return block >= self.work.length[axis] and self.context.example.assumable(axis.extent)

    def _blocks(self, axis: Axis) -> list[int]:
        axes, whole = self.axes, self._whole(axis)
        if axis not in self.in_products:
            return [1]
        is_held = axis in axes.reduced or axis in self.repeating
        if axis not in self.in_dots:
            if not is_held:
                return _powers(1, min(whole, MOST_VECTOR_ROWS))
            return _powers(min(max(whole, 2), WARP_THREADS), min(whole, LONGEST_VECTOR))
        is_summed = any(dot.summed is axis for dot in axes.dots)
        is_longest = all(self.work.length[axis] >= self.work.length[other] for other in axes.reduced)
        if (axis in self.repeating or (is_summed and not is_longest)) and whole <= HELD_LANES:
            return [max(whole, FEWEST_DOT_LANES)]
        # A head's axis in the backward pass. A loop over it would have to stand both inside and outside another.
        if is_summed and any(axis in dot.kept and dot.node not in self.work.fed for dot in axes.dots):
            return [max(whole, FEWEST_DOT_LANES)]
        if not self.work.uses_tensor_cores:
            most = MOST_SCALAR_TERMS if axis in axes.reduced else HELD_LANES
            return _powers(FEWEST_DOT_LANES, min(whole, most))
        return _powers(
            min(max(whole, FEWEST_DOT_LANES), 32 if is_held else FEWEST_DOT_LANES), min(whole, MOST_DOT_LANES)
        )

    def _with_norms(self, blocks: dict[Axis, int]) -> dict[Axis, int]:
        """A reduction that no product sums takes as many lanes as the rows beside it leave."""
        for axis in self.axes.tiled - self.in_products:
            beside = [blocks[other] for axes in self.work.instructions if axis in axes for other in axes - {axis}]
            blocks[axis] = max(min(self._whole(axis), NORM_LANES // max(beside, default=1)), 2)
        return blocks

    def _place(self, axis: Axis, blocks: dict[Axis, int]) -> tuple[int, ...]:
        """Dimensions go from what programs divide to what they hold. Tensor cores want a long first one."""
        if axis not in self.axes.reduced and axis not in self.repeating:
            return 0, blocks[axis] < WARPGROUP_ROWS, not axis.name.startswith("row")
        is_inner = not any(axis in product.kept for product in self.axes.products)
        return 1, is_inner or axis not in self.axes.reduced, self._covers(axis, blocks[axis]), axis in self.axes.reduced

    def _may_split(self, axis: Axis) -> bool:
        """Whether a small launch can finish the reductions along it, with all that follows them."""
        if axis not in self.axes.reduced or self.work.passes[axis] > 1:
            return False
        stores, over = self.axes.fusion.stores, frozenset([axis])
        passes = count_passes(stores, over)
        is_split = lambda node: isinstance(node, Reduce) and node.over == over
        finishing = postorder(stores, operands=lambda node: () if is_split(node) else node.operands)
        if any(isinstance(node, Reduce) and not is_split(node) for node in finishing):
            return False
        return all(store.offset.axes == self.axes.kept_by(axis) for store in stores if passes[store])

    def _split(self, tile: Tile, per_sm: int) -> Tile:
        looped = (axis for axis in self.splittable if axis in tile.looped)
        axis = next((axis for axis in looped if tile.looped.isdisjoint(self.axes.kept_by(axis))), None)
        if axis is None:
            return tile
        programs = prod(self.work.programs_along(other, tile) for other in tile.blocks)
        steps = ceil_div(self.work.length[axis], tile.blocks[axis])
        wanted = int(per_sm * self.context.target.sms * self.work.share / programs)
        count = min(wanted, MOST_PARTS, power_of_two_below(steps))
        if (nbytes := self.axes.accesses.nbytes / self.work.share) > self.context.target.bytes_per_launch:
            one_part = 2 * self.work.partial_bytes(replace(tile, split=axis)) / self.work.share  # written, and read
            half_full = int(self.context.target.sms * self.work.share / (2 * programs))  # which matters more than bytes
            count = min(count, max(int(MOST_PARTIAL_SHARE * nbytes / one_part), half_full))
        return replace(tile, split=axis, parts=ceil_div(steps, ceil_div(steps, count))) if count > 1 else tile
