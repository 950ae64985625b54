"""Tiles for reductions over one set of axes, shared by the reduction and normalization schedulers.

The kept factors merge into the axis `row` and the reduced ones into `col`, whichever is the faster
in memory. That one choice covers inner, outer, middle and whole reductions.
"""

from dataclasses import dataclass, replace
from math import gcd

from torchfuser.ir.expr import Expr, Reduce
from torchfuser.ir.index import Axis, flatten
from torchfuser.ir.nest import Binding, Tiling, Window, part_of
from torchfuser.ir.node import postorder
from torchfuser.ir.scan import Scan
from torchfuser.ir.sizes import ceil_div, divides, exact_quotient, power_of_two_above, power_of_two_below, product
from torchfuser.schedule import pointwise
from torchfuser.schedule.accesses import Accesses
from torchfuser.schedule.context import Context
from torchfuser.schedule.domain import Fusion
from torchfuser.schedule.inlining import Refusal
from torchfuser.schedule.online import count_passes, make_online
from torchfuser.schedule.phases import Split

MOST_PARTS = 1024
SECTOR = 32  # bytes: the least that is read from memory at a time


@dataclass(frozen=True)
class Rows:
    """A fusion whose reductions are all over the same factors."""

    fusion: Fusion
    online: Fusion
    over: frozenset[Axis]
    context: Context

    @property
    def passes(self) -> int:
        """How often a row is walked if it is not held in registers."""
        passes = count_passes(self.online.stores, self.over)
        return max(passes[store] + (not self.over.isdisjoint(store.axes)) for store in self.online.stores)


def as_rows(fusion: Fusion, context: Context) -> Refusal | Rows:
    if fusion.scans or not fusion.reduced:
        return Refusal("it has a scan" if fusion.scans else "it has no reduction")
    if len(fusion.reduced) > 1:
        return Refusal("its reductions run over different axes")
    (over,) = fusion.reduced
    if refusal := check_stores(fusion, over):
        return refusal
    return Rows(fusion, make_online(fusion, over), over, context)


def check_stores(fusion: Fusion, over: frozenset[Axis]) -> Refusal | None:
    for store in fusion.stores:
        for group in (over, frozenset(fusion.factors) - over):
            if not (group <= store.offset.axes or group.isdisjoint(store.offset.axes)):
                return Refusal(f"{store.tensor} spans only some of the axes that are reduced, or that are kept")
    return None


@dataclass(frozen=True)
class Tile:
    rows: int
    cols: int
    whole: bool  # one block covers the reduced axis
    inner: bool  # the reduced axis is the fast one in memory
    window: Window | None = None
    parts: int = 1


def schedule(name: str, rows: Rows, may_split: bool = True) -> list[Tiling]:
    context, over = rows.context, rows.over
    accesses = Accesses(rows.fusion, context)
    inner = accesses.order[-1] in over
    merged = merge(accesses, over)
    held = context.rules.held_elements // max(live_values(rows.fusion, over), 1) if rows.passes > 1 else 0
    tile = choose_tile(merged, inner, held, may_split)
    style = _style(accesses.order, over)
    if tile.whole:
        return [tiling(name, f"{style}, in registers", merged, tile)]
    if may_split and (tilings := _split(name, style, rows, accesses, _parts(merged, tile))):
        return tilings
    if rows.online != rows.fusion:
        merged = merge(Accesses(rows.online, context), over, accesses.order)
    return [tiling(name, f"{style}, looped", merged, tile)]


def combine(name: str, fusion: Fusion, context: Context) -> list[Tiling]:
    """The small launch that finishes a split reduction."""
    if not fusion.reduced:
        return apply(name, fusion, context)
    (only,) = schedule(name, Rows(fusion, fusion, fusion.reduced[0], context), may_split=False)
    return [replace(only, style="combining partials")]


def apply(name: str, fusion: Fusion, context: Context) -> list[Tiling]:
    shape = pointwise.can_schedule(fusion, context)
    if isinstance(shape, Refusal):
        raise shape
    return [replace(only, scheduler=name, style="grid broadcast") for only in pointwise.schedule(shape)]


def merge(accesses: Accesses, over: frozenset[Axis], order: list[Axis] | None = None) -> Accesses:
    order = order or accesses.order
    return accesses.merged({"row": [f for f in order if f not in over], "col": [f for f in order if f in over]})


def _style(order: list[Axis], over: frozenset[Axis]) -> str:
    if over.issuperset(order):
        return "whole"
    return "inner" if order[-1] in over else "outer" if order[0] in over else "middle"


def live_values(fusion: Fusion, over: frozenset[Axis]) -> int:
    """The most registers per element that hold values computed before a reduction and used after it."""
    passes = count_passes(fusion.stores, over)
    most = 0
    for number in range(1, max(passes.values()) + 1):
        before = set(postorder(n for n in passes if isinstance(n, Reduce) and n.over == over and passes[n] <= number))
        used = {operand for node in passes if node not in before for operand in node.operands if operand in before}
        wide = [node for node in used if isinstance(node, Expr) and node.axes >= set(fusion.factors)]
        most = max(most, sum((node.dtype.itemsize + 2) // 4 for node in wide))
    return most


def whole_block(context: Context, axis: Axis) -> int | None:
    """The block that covers an axis, or None if a plan may not bound its length."""
    if not context.example.assumable(axis.extent):
        return None
    block = power_of_two_above(context.estimate(axis.extent))
    return block if type(axis.extent) is int else max(block, 32)  # so that short dynamic rows share one plan


def choose_tile(merged: Accesses, inner: bool, held: int, may_split: bool = True) -> Tile:
    context, rules = merged.context, merged.context.rules
    row, col = merged.axis("row"), merged.axis("col")
    assert col is not None
    count = context.estimate(row.extent) if row else 1
    most_rows = power_of_two_above(count)
    covering = whole_block(context, col)
    # Each operand and each accumulator of a loop takes registers for the whole tile.
    pressure = len(merged.large) + sum(isinstance(node, Reduce | Scan) for node in merged.fusion.nodes)
    step = rules.loop_elements // (1 if pressure <= 3 else 2 if pressure <= 8 else 4)
    limit = max(held, step)

    if inner:
        window = merged.window(col)
        whole = covering is not None and covering <= limit
        if window and whole and whole_block(context, window.lane) != covering:
            window = None
        cols = covering if covering and whole else min(step, power_of_two_above(context.estimate(col.extent)))
        if not whole:
            cols = max(cols, 32)
        rows, least = max(min(rules.row_elements, step) // cols, 1), max(rules.row_elements // 8 // cols, 1)
    else:
        window, least = None, min(SECTOR // merged.itemsize, most_rows)
        rows = min(rules.column_bytes // merged.itemsize, most_rows, max(step // 2, 1))
        whole = covering is not None and covering * (least if held else rows) <= limit
        cols = covering if covering and whole else step // rows
        rows = max(min(rows, power_of_two_below(limit // cols)), step // cols) if whole else rows
        if not whole and may_split and _parts(merged, Tile(rows, cols, whole, inner)) > 1:
            return Tile(rows, cols, whole, inner)

    rows = min(rows, most_rows)
    while rows > least and count < rows * context.target.sms:
        rows //= 2
        cols = cols if whole or inner else min(2 * cols, covering or 2 * cols)
    return Tile(rows, cols, whole, inner, window)


def _parts(merged: Accesses, tile: Tile) -> int:
    """Split when rows are too few to fill the GPU, and a program would run for longer than a launch takes."""
    context, target = merged.context, merged.context.target
    row, col = merged.axis("row"), merged.axis("col")
    assert col is not None
    programs = ceil_div(context.estimate(row.extent), tile.rows) if row else 1
    launches_long = merged.nbytes / programs / (target.bytes_per_launch / target.sms)
    if programs >= 2 * target.sms or launches_long < (1 if merged.nbytes > target.bytes_per_launch else 3):
        return 1
    steps = ceil_div(context.estimate(col.extent), tile.cols)
    wanted = min(max(context.rules.programs_per_sm * target.sms // programs, 1), MOST_PARTS)
    return ceil_div(steps, ceil_div(steps, wanted))


def _split(name: str, style: str, rows: Rows, accesses: Accesses, parts: int) -> list[Tiling]:
    context = rows.context
    fusion, order, over, spread = _spread(rows, accesses)
    if parts == 1 and not spread:
        return []
    inner = order[-1] in over - spread
    probe = merge(Accesses(fusion, context), over - spread, order)  # only its sizes are looked at
    tile = choose_tile(probe, inner, 0)
    tile = replace(tile, parts=max(_parts(probe, tile), 2), whole=False)

    single_pass = max(count_passes(fusion.stores, over).values()) == 1
    fold = inner and single_pass and tile.rows == 1 and tile.parts <= 256
    phases = Split(fusion, order, over, part_of("col", tile.parts), spread, fold).phases()
    tilings = []
    for partials, combination in phases.passes:
        merged = merge(Accesses(partials, context), over - spread, order)
        tilings.append(tiling(name, f"{style}, split in {tile.parts}", merged, tile))
        tilings += combine(name, combination, context) if combination else []
    if phases.apply and fold:
        tilings.append(_folded_apply(name, phases.apply, order, over, context))
    elif phases.apply:
        tilings += apply(name, phases.apply, context)
    return tilings


def _spread(rows: Rows, accesses: Accesses) -> tuple[Fusion, list[Axis], frozenset[Axis], frozenset[Axis]]:
    """Leave short reduced runs next to the kept axis for the combination, so that tiles read long aligned runs."""
    fusion, order, over, context = rows.online, accesses.order, rows.over, rows.context
    kept = [factor for factor in order if factor not in over]
    if not kept or accesses.nbytes < context.target.bytes_per_launch:
        return fusion, order, over, frozenset()
    tail = order[order.index(kept[-1]) + 1 :]
    if tail:  # channels-last group norm: a few channels of one group, then the next group
        short = context.estimate(product(f.extent for f in tail)) * accesses.itemsize < context.rules.column_bytes
        return fusion, order, over, frozenset(tail if short and len(tail) < len(over) else ())

    # A few or an odd number of columns: several rows together make one that is wide and aligned.
    last = max((factor for factor in order if factor in over), key=order.index)
    columns = product(factor.extent for factor in order[order.index(last) + 1 :])
    if type(columns) is not int:
        return fusion, order, over, frozenset()
    together = accesses.width // gcd(columns, accesses.width)
    while columns * together * accesses.itemsize < context.rules.column_bytes:
        together *= 2
    flat = accesses.large[0].continues(last, order[order.index(last) + 1])
    if together == 1 or not flat or not divides(together, last.extent) or last.extent == together:
        return fusion, order, over, frozenset()
    high, low = Axis(f"{last.name}_high", exact_quotient(last.extent, together)), Axis(f"{last.name}_low", together)
    order = [part for factor in order for part in ((high, low) if factor is last else (factor,))]
    fusion = fusion.substitute(order, {last: flatten([high.index, low.index], [high.extent, together])})
    return fusion, order, over - {last} | {high, low}, frozenset([low])


def _folded_apply(name: str, fusion: Fusion, order: list[Axis], over: frozenset[Axis], context: Context) -> Tiling:
    merged, share = merge(Accesses(fusion, context), over, order), fusion.factors[-1]
    *row, col = merged.fusion.factors
    window, block = merged.window(col), context.rules.loop_elements
    while (
        block > context.rules.row_elements // 2
        and merged.all[0].nbytes < 2 * context.target.sms * block * merged.itemsize
    ):
        block //= 2
    bindings = (
        *(Binding(axis, 1, 0, axis.extent) for axis in row),
        Binding(
            col, block, len(row), ceil_div(window.lane.extent if window else col.extent, block), False, window, True
        ),
        Binding(share, power_of_two_above(share.extent), len(row)),
    )
    return Tiling(name, "grid broadcast", bindings, warps_for(context, block), merged.fusion.stores, merged.width)


def warps_for(context: Context, elements: int) -> int:
    """Past eight warps, threads take twice the elements each: a reduction across more warps costs more."""
    warps = elements // (32 * context.rules.thread_elements)
    return min(max(warps if warps <= 8 else warps // 2, 4), 32)


def tiling(name: str, style: str, merged: Accesses, tile: Tile) -> Tiling:
    *row, col = merged.fusion.factors
    reach = tile.window.lane.extent if tile.window else col.extent
    covered = tile.whole or (
        type(reach) is int and reach <= tile.parts * tile.cols and reach > (tile.parts - 1) * tile.cols
    )
    bindings = (
        *(Binding(axis, tile.rows, 0, ceil_div(axis.extent, tile.rows), fast=not tile.inner) for axis in row),
        Binding(col, tile.cols, len(row), tile.parts, not covered, tile.window, tile.inner),
    )
    warps = warps_for(merged.context, tile.rows * tile.cols)
    if (not tile.whole or name == "reduction") and tile.rows * tile.cols <= merged.context.rules.loop_elements:
        warps = 4
    return Tiling(name, style, bindings, warps, merged.fusion.stores, merged.width)
