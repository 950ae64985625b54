"""Chooses the rows, columns, warps and parts of a reduction's tile.

The sizes start from tile_rules.json. The thresholds here were fitted on an H100, with benchmarks/race.py.
"""

import sys

from torchfuser.algebra.online import count_passes
from torchfuser.ir.expr import Load, Reduce
from torchfuser.ir.fusion import Fusion
from torchfuser.ir.index import Axis
from torchfuser.ir.nest import WARP_THREADS, Window
from torchfuser.ir.node import postorder
from torchfuser.ir.scan import Collective
from torchfuser.ir.sizes import ceil_div, power_of_two_above, power_of_two_below, product
from torchfuser.nest.cost import SECTOR_BYTES, instructions
from torchfuser.schedulers.accesses import Accesses
from torchfuser.schedulers.context import FEWEST_LANES, MOST_WARPS, USUAL_WARPS, Context, fitting_block
from torchfuser.schedulers.row_tiles import Tile

L2_SHARE = 0.7  # that can be counted on to keep what was just read
REGISTER_SHARE = 0.75  # that a step of a loop can fill without spilling; addresses and temporaries need the rest
MANY_WARPS = 8  # from which reducing across them costs more than giving each thread more elements
WARPS_PER_SM = 32  # that keep its memory accesses in flight
HELD_WARPS_PER_SM = 16  # the same, when each holds a tile of columns in its registers

# A loop keeps a register in each lane for every operand and accumulator. Its step is halved once or twice if they
# are many. Long arithmetic needs registers too, and counts as a few more.
FEW_VALUES = 4
LONG_ARITHMETIC = 64  # instructions per element
# The longest held row takes half of a thread's 64 registers. With a second operand, more arithmetic than this spills.
HELD_ARITHMETIC = 32

UNALIGNED_WAVES = 4  # times the usual programs, for split rows whose addresses take much work
ENOUGH_PROGRAMS_PER_SM = 2  # from which rows are not split
SMALL_SPLIT_LAUNCHES = 3  # how many launches long a small reduction's program must be, before a second launch pays


def whole_block(context: Context, axis: Axis) -> int | None:
    """The block that covers an axis, or None if a plan may not bound its length."""
    if not context.example.assumable(axis.extent):
        return None
    block = power_of_two_above(context.estimate(axis.extent))
    return block if type(axis.extent) is int else max(block, FEWEST_LANES)  # so that short dynamic rows share one plan


def warps_for(context: Context, elements: int, holds_nothing: bool) -> int:
    """Threads take twice the elements each if they keep none, or once there are many warps to reduce across."""
    warps = elements // (WARP_THREADS * context.rules.thread_elements)
    if holds_nothing or warps > MANY_WARPS:
        warps //= 2
    return min(max(warps, USUAL_WARPS), MOST_WARPS)


def _accumulators(fusion: Fusion, inner: bool) -> int:
    """Along the fast axis, reductions that wait for others are merged by blocks, and share their temporaries."""
    found = [node for node in fusion.nodes if isinstance(node, Collective)]
    passes = count_passes(found, frozenset(fusion.factors[-1:]))
    later = sum(passes[node] > 1 or bool(getattr(node, "anchors", ())) for node in found)
    return len(found) - (max(later - 1, 0) if inner else 0)


def _first_reductions(fusion: Fusion) -> list[Reduce]:
    """Those that wait for no other."""
    found = [node for node in fusion.nodes if isinstance(node, Reduce)]
    passes = count_passes(found, frozenset(fusion.factors[-1:]))
    return [node for node in found if passes[node] == 1 and not node.anchors]


def _step_divisor(values: int) -> int:
    if values <= FEW_VALUES:
        return 1
    return 2 if values <= 2 * FEW_VALUES else 4


class TileChoice:
    """`held` is how many elements may stay in registers, or 0 if the rows are walked only once."""

    def __init__(self, merged: Accesses, inner: bool, held: int = 0, may_split: bool = True) -> None:
        self.merged, self.context, self.held, self.may_split = merged, merged.context, held, may_split
        *row, self.col = merged.fusion.factors
        self.row_count = self.context.estimate(product(axis.extent for axis in row))
        self.most_rows = sys.maxsize  # of a tile, which does not reach from one matrix of a batch into the next
        if len(row) > 1:
            self.most_rows = fitting_block(self.context.estimate(row[-1].extent), sys.maxsize)
        self.length = self.context.estimate(self.col.extent)
        self.covering = whole_block(self.context, self.col)
        self.loads = [access for access in merged.large if isinstance(access.node, Load)]

        arithmetic = sum(instructions(node) for node in merged.fusion.nodes if self.col in node.axes)
        values = len(self.loads) + _accumulators(merged.fusion, inner)
        if arithmetic > LONG_ARITHMETIC:
            values += FEW_VALUES
        self.step_divisor = _step_divisor(values)
        self.step = self.context.rules.loop_elements // self.step_divisor
        self.most_held = min(max(held, self.step), self.context.most_lanes)
        if held and arithmetic > HELD_ARITHMETIC and self._loads_late():
            self.most_held = min(self.most_held, max(self.context.rules.held_elements // 2, self.step))
        self.tile = self._inner() if inner else self._outer()

    def _loads_late(self) -> bool:
        """Whether a large operand is first needed after a reduction, and so joins the row that is held."""
        early = set(postorder(_first_reductions(self.merged.fusion)))
        return any(load.node not in early for load in self.loads)

    def _holds(self, rows: int) -> int | None:
        return self.covering if self.covering and self.covering * rows <= self.most_held else None

    def _inner(self) -> Tile:
        window = self.merged.window(self.col)
        if cols := self._holds(1):
            return self._held_rows(cols, window)
        cols = max(min(self.step, power_of_two_above(self.length)), FEWEST_LANES)
        rows = self._enough_programs(max(self.step // cols, 1), least=1)
        parts = self._parts(rows, cols)
        if parts > 1 and (window or self._has_odd_runs()):
            if self.step_divisor == 1:
                cols = max(cols // 2, FEWEST_LANES)
            parts = self._parts(rows, cols, UNALIGNED_WAVES)
            return Tile(rows, cols, USUAL_WARPS, whole=False, inner=True, window=window, parts=parts, unaligned=True)
        if parts == 1 and rows == 1:
            cols = max(cols, min(self._long_step(), power_of_two_below(self.length)))
        is_alone = self.row_count * parts == 1  # a lone program has only its own threads to hide latency
        warps = warps_for(self.context, rows * cols, holds_nothing=not is_alone)
        return Tile(rows, cols, warps, whole=False, inner=True, window=window, parts=parts)

    def _has_odd_runs(self) -> bool:
        """Whether a row is made of runs that start between 16-byte boundaries, as a channel of 35 x 35 images is."""
        return not self.merged.has_runs_of(self.merged.width)

    def _held_rows(self, cols: int, window: Window | None) -> Tile:
        context, area = self.context, self.context.rules.row_elements
        # Peeling both ends of each short row costs more than narrow accesses do, if no other warp shares the row.
        if window and 2 * cols <= area and any(self.col in store.offset.axes for store in self.merged.fusion.stores):
            return Tile(self._enough_programs(area // 2 // cols, least=1), cols, warps=1, whole=True, inner=True)
        most = min(area, self.step) if self.held or window else self.step
        least = area // 8  # for the sake of more programs, a tile shrinks to an eighth
        rows = self._enough_programs(max(most // cols, 1), max(least // cols, 1))
        warps = warps_for(context, rows * cols, holds_nothing=not self.held)
        quarter_is_idle = 4 * self.length <= 3 * cols
        programs_are_many = self.row_count >= 8 * rows * context.target.sms
        if self.held and quarter_is_idle and programs_are_many:
            warps //= 2  # idle lanes hold nothing, and there are fewer warps to reduce across
        if window and whole_block(context, window.lane) != cols:
            window = None
        return Tile(rows, cols, warps, whole=True, inner=True, window=window)

    def _long_step(self) -> int:
        """Few programs need long steps to keep memory busy. Those also leave few rows in progress, for the L2."""
        target, longest = self.context.target, self.context.rules.long_loop_elements
        at_once = self.row_count
        if self.merged.fusion.scans:  # a scan joins its warps at each step, so it stays with smaller programs
            at_once = max(at_once, 4 * target.sms)
        if self.held:
            row_bytes = sum(access.nbytes for access in self.loads) // self.row_count
            at_once = min(at_once, int(L2_SHARE * target.l2_bytes) // max(row_bytes, 1))
        step = longest // power_of_two_above(max(at_once // target.sms, 1)) // self.step_divisor
        sums = len(_first_reductions(self.merged.fusion))
        if sums > 1:  # each takes a register in every lane, as each operand does
            lanes = int(REGISTER_SHARE * target.registers) // (sums + len(self.loads))
            step = min(step, power_of_two_below(max(lanes, 1)))
        return step

    def _outer(self) -> Tile:
        context, itemsize = self.context, self.merged.itemsize
        least = SECTOR_BYTES // itemsize
        if not self.may_split:  # then narrower tiles are the only way to more programs
            least //= 2
        least = min(least, power_of_two_above(self.row_count))
        rows = min(context.rules.column_bytes // itemsize, power_of_two_above(self.row_count), max(self.step // 2, 1))
        if cols := self._holds(least if self.held else rows):
            most = power_of_two_below(self.most_held // cols)
            rows = self._enough_programs(max(min(rows, most), self.step // cols), least)
            return self._held_columns(rows, cols, least)

        parts = self._parts(rows, self.step // rows)
        if parts == 1:
            rows = self._enough_programs(rows, least)
        cols = min(max(self.step // rows, 2), max(power_of_two_above(self.length), 2))
        if parts > 1:
            return Tile(rows, cols, USUAL_WARPS, whole=False, inner=False, parts=parts)
        # No more warps than fill the GPU, since they join their results through shared memory.
        filling = WARPS_PER_SM * context.target.sms * rows // self.row_count
        warps = min(power_of_two_below(max(filling, 1)), MANY_WARPS)
        if warps < USUAL_WARPS:
            cols = max(cols * warps // USUAL_WARPS, 2)
        return Tile(rows, cols, warps, whole=False, inner=False)

    def _held_columns(self, rows: int, cols: int, least: int) -> Tile:
        """Reducing many columns across warps is slow, so where there are programs enough, each has few warps."""
        context, rules = self.context, self.context.rules
        warp_area = rules.row_elements * (self.held or rules.held_elements) // rules.held_elements
        warp_area = power_of_two_below(max(warp_area, 1))
        for warps in (1, 2, USUAL_WARPS, MANY_WARPS):
            narrow = min(warps * warp_area // cols, context.most_lanes // cols, self.most_rows)
            wide_enough = narrow >= (2 * least if warps < USUAL_WARPS else least)
            if wide_enough and warps * self.row_count >= HELD_WARPS_PER_SM * narrow * context.target.sms:
                if self.held and not self.merged.has_runs_of(2):  # each element then holds an address too
                    warps = max(warps, warps_for(context, narrow * cols, holds_nothing=False))
                return Tile(narrow, cols, warps, whole=True, inner=False)
        return Tile(rows, cols, warps_for(context, rows * cols, holds_nothing=not self.held), whole=True, inner=False)

    def _enough_programs(self, rows: int, least: int) -> int:
        """Fewer rows to a tile, until each SM has a program."""
        rows = min(rows, power_of_two_above(self.row_count), self.most_rows)
        while rows > least and self.row_count < rows * self.context.target.sms:
            rows //= 2
        return rows

    def _parts(self, rows: int, cols: int, waves: int = 1) -> int:
        """Split when rows are too few to fill the GPU, and a program would run for longer than a launch takes."""
        target, nbytes, programs = self.context.target, self.merged.nbytes, ceil_div(self.row_count, rows)
        if not self.may_split or programs >= ENOUGH_PROGRAMS_PER_SM * target.sms:
            return 1
        launches_long = nbytes / programs / (target.bytes_per_launch / target.sms)
        if launches_long < (1 if nbytes > target.bytes_per_launch else SMALL_SPLIT_LAUNCHES):
            return 1
        steps = ceil_div(self.length, cols)
        wanted = max(waves * self.context.rules.programs_per_sm * target.sms // programs, 1)
        return ceil_div(steps, ceil_div(steps, wanted))
