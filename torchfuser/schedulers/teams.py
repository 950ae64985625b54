"""Grid broadcast in one launch: a team of programs holds some rows in registers, and waits for their partials.

The phases are those of phases.py, with a wait where a launch would end. All programs must be resident at once, or a
wait would never end. So there are only as many teams as fit, and each takes one batch of rows after another.

    batch   the rows that one team holds at a time
    row     those rows, if they are the fast axis in memory. Otherwise a batch is one row
    col     the reduced axis, of which each program holds one block
    share   the partials of a row, which are combined in a fixed order
    slot    the rows that one program combines for its team
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch

from torchfuser.algebra.online import count_passes
from torchfuser.ir.expr import Load, const
from torchfuser.ir.fusion import Fusion
from torchfuser.ir.index import Axis, Index, axis, dense_strides, guarded, unflatten
from torchfuser.ir.nest import WARP_THREADS, Binding, Received, Store, Tiling, Wait, Window, part_of
from torchfuser.ir.node import Node, Rewriter
from torchfuser.ir.sizes import Size, ceil_div, exact_quotient, power_of_two_above, power_of_two_below, product
from torchfuser.ir.target import REGISTERS
from torchfuser.ir.tensor import Tensor
from torchfuser.nest.cost import SECTOR_BYTES
from torchfuser.schedulers.accesses import Accesses
from torchfuser.schedulers.context import FEWEST_LANES, USUAL_WARPS, Context
from torchfuser.schedulers.few_rows import deferring
from torchfuser.schedulers.phases import Split
from torchfuser.schedulers.rows import Rows, live_values

PROGRAMS_PER_SM = 4  # so that one loads while another waits. Each thread then has 128 registers
FEWEST_HELD = 8  # elements of a thread, below which waits come too often
COUNTER_SPACING = 32  # words, so that each team polls a cache line of its own


@dataclass(frozen=True)
class _Team:
    width: int  # the rows of a batch
    rows: int  # of a tile
    cols: int
    parts: int  # along col

    @property
    def programs(self) -> int:
        return ceil_div(self.width, self.rows) * self.parts


def schedule(name: str, rows: Rows) -> Tiling | None:
    """None unless the rows' length is static, and the programs that hold one batch can all be resident."""
    context = rows.context
    held = context.most_held // max(live_values(rows.online, rows.over), 1)
    fusion, order, deferred = deferring(rows.online, Accesses(rows.fusion, context))
    (over,) = fusion.reduced
    kept = frozenset(order) - over
    # A result that is the same in all rows would have a writer in each batch.
    if held < FEWEST_HELD or not all(kept <= store.offset.axes for store in fusion.stores):
        return None
    lanes = held * USUAL_WARPS * WARP_THREADS * context.target.registers // REGISTERS
    planner = _Planner(fusion, order, deferred, context)
    team = planner.team(power_of_two_below(max(min(lanes, context.most_lanes), 1)))
    return planner.tiling(name, team) if team else None


def _spread(flat: Index, factors: Sequence[Axis]) -> dict[Axis, Index]:
    """Each factor as a digit of one index."""
    extents = tuple(factor.extent for factor in factors)
    return dict(zip(factors, unflatten(flat, extents, dense_strides(extents))))


def _extent(factors: Sequence[Axis]) -> Size:
    return product(factor.extent for factor in factors)


class _Planner:
    def __init__(self, fusion: Fusion, order: list[Axis], deferred: frozenset[Axis], context: Context) -> None:
        self.fusion, self.order, self.context = fusion, order, context
        (self.over,) = fusion.reduced
        self.deferred = [factor for factor in order if factor in deferred]
        self.reduced = [factor for factor in order if factor in self.over - deferred]  # within a tile
        self.others = [factor for factor in order if factor not in self.reduced]
        self.run = _extent(list(takewhile(self.others.__contains__, reversed(order))))  # of rows that are neighbours
        self.resident = PROGRAMS_PER_SM * context.target.sms

        self.col = Axis("col", _extent(self.reduced))
        self.accesses = Accesses(fusion, context)
        self.window: Window | None = None
        if self.run == 1:
            rows = _spread(axis("batch", _extent(self.others)), self.others)
            merged = fusion.substitute([self.col], rows | _spread(self.col.index, self.reduced))
            self.window = Accesses(merged, context).window(self.col)

    def team(self, lanes: int) -> _Team | None:
        """With the largest tile, unless all batches can be held at once by more programs."""
        if type(self.col.extent) is not int or type(self.run) is not int or lanes < FEWEST_LANES:
            return None
        team = self._team_of(lanes)
        while lanes > self.context.rules.row_elements and (smaller := self._team_of(lanes := lanes // 2)):
            if self.context.estimate(self._batches(smaller)) * smaller.programs > self.resident:
                break
            team = smaller
        return team

    def _team_of(self, lanes: int) -> _Team | None:
        """The widest that fits. Narrower tiles are longer, and so fewer of them hold a batch."""
        itemsize, reach = self.accesses.itemsize, (self.window.lane if self.window else self.col).extent
        rows = min(self.context.rules.column_bytes // itemsize, power_of_two_above(self.run), lanes // 2)
        while True:
            cols = min(lanes // rows, power_of_two_above(reach) // 2)
            width = self.run if self.deferred or self.run % rows else rows
            team = _Team(width, rows, cols, ceil_div(reach, max(cols, 1)))
            if cols > 1 and team.programs <= self.resident:
                return team
            if rows * itemsize <= SECTOR_BYTES:
                return None
            rows //= 2

    def _batches(self, team: _Team) -> Size:
        return exact_quotient(_extent(self.others), team.width)

    def tiling(self, name: str, team: _Team) -> Tiling:
        batches, teams = self._batches(team), self.resident // team.programs
        if type(batches) is int:
            teams = ceil_div(batches, ceil_div(batches, teams))  # no more than it takes for as few rounds
        batch, row = Axis("batch", batches), Axis("row", team.width)
        bindings = [
            Binding(batch, 1, 0, teams, looped=teams != batches),
            Binding(row, team.rows, 1, ceil_div(team.width, team.rows), fast=True),
            Binding(self.col, team.cols, 2, team.parts, window=self.window, fast=self.run == 1),
        ]
        # Lone rows have so few partials that each program can combine them for itself, which saves a wait.
        alone = self.run == 1 and max(count_passes(self.fusion.stores, self.over).values()) == 1
        part, example = part_of("col", team.parts), self.context.example
        split = Split(self.fusion, self.order, self.over, part, example, frozenset(self.deferred), alone, holds=True)
        phases = split.phases()

        index = lambda own: axis(own.name, own.extent)
        results = team.width // _extent(self.deferred)  # of a batch
        slot = Axis("slot", power_of_two_above(ceil_div(results, team.programs)))
        share = Axis("share", team.parts * _extent(self.deferred))
        bindings += [Binding(slot, slot.extent, 1), Binding(share, power_of_two_above(share.extent), 2)]
        member = index(bindings[1].part) * team.parts + part.index
        result = index(batch) * results + guarded(member * slot.extent + index(slot), results)
        shares = _spread(share.index, [split.read_part, *self.deferred])
        combining = _spread(result, [factor for factor in self.others if factor not in self.over]) | shares
        holding = _spread(index(batch) * team.width + index(row), self.others) | _spread(self.col.index, self.reduced)

        steps = [step for both in phases.passes for step in zip(both, (holding, combining))]
        steps.append((phases.apply, shares | holding))
        stores = self._joined(steps, bindings[0], team)
        used = tuple(binding for binding in bindings if binding.axis.extent != 1)
        style = f"held by teams of {team.programs}"
        return Tiling(name, style, used, USUAL_WARPS, stores, self.accesses.width, resident=PROGRAMS_PER_SM)

    def _joined(
        self, steps: Sequence[tuple[Fusion | None, dict[Axis, Index]]], batch: Binding, team: _Team
    ) -> tuple[Store, ...]:
        """The stores of all phases. Each phase loads the scratch tensors of an earlier one after a wait for them."""
        like, results = self.fusion.stores[0].tensor, {store.tensor for store in self.fusion.stores}
        shape, zero = (batch.programs * COUNTER_SPACING,), const(0, torch.int32)
        counters = Tensor("counters", torch.int32, like.device, shape, (1,), zero, like.origin)
        counter = axis(batch.part.name, batch.programs) * COUNTER_SPACING
        waits: dict[Tensor, Wait] = {}

        def receive(node: Node) -> Node:
            if isinstance(node, Load) and node.tensor in waits:
                return Received(node.tensor, node.offset, waits[node.tensor])
            return node

        stores: list[Store] = []
        for phase, indices in steps:
            own = [*map(Rewriter(indices, receive), phase.stores)] if phase else []
            published = tuple(store for store in own if store.tensor not in results)
            waits |= {store.tensor: Wait(published, counters, counter, team.programs) for store in published}
            stores += own
        return tuple(stores)
