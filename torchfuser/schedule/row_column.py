"""The row-and-column scheduler: both directions over one input, as in a norm's backward pass.

Programs stride over the rows, holding each whole, and keep column partials that a small launch finishes.
"""

from dataclasses import dataclass

from torchfuser.ir.expr import Reduce
from torchfuser.ir.index import Axis
from torchfuser.ir.nest import Binding, Tiling, part_of
from torchfuser.ir.sizes import ceil_div, power_of_two_above, product
from torchfuser.schedule import rows
from torchfuser.schedule.accesses import Accesses
from torchfuser.schedule.context import Context
from torchfuser.schedule.domain import Fusion
from torchfuser.schedule.inlining import Refusal
from torchfuser.schedule.online import count_passes, make_online
from torchfuser.schedule.phases import Split

NAME = "row_column"


@dataclass(frozen=True)
class Strided:
    accesses: Accesses
    along: frozenset[Axis]  # the factors of one row
    down: frozenset[Axis]
    block: int
    values: int  # registers per element: live values, accumulators and operands that the loop keeps


def can_schedule(fusion: Fusion, context: Context) -> Refusal | Strided:
    if fusion.scans or len(fusion.reduced) != 2 or fusion.reduced[0] ^ fusion.reduced[1] != set(fusion.factors):
        return Refusal("its reductions are not over rows and over columns of one matrix")
    accesses = Accesses(fusion, context)
    along, down = sorted(fusion.reduced, key=lambda over: accesses.order[-1] not in over)
    if not along.isdisjoint(down):
        return Refusal("the axes of its reductions overlap")
    if refusal := rows.check_stores(fusion, along):
        return refusal
    online = make_online(fusion, down)
    if rows.Rows(fusion, online, down, context).passes > 1:
        return Refusal("a column's result is broadcast back down the column, but a program sees only some rows")
    passes = count_passes(online.stores, down)
    if any(isinstance(node, Reduce) and node.over == along and passes[node] for node in passes):
        return Refusal("a reduction along the rows waits for one down the columns")

    length = product(factor.extent for factor in along)
    block = rows.whole_block(context, Axis("col", length))
    accumulators = sum(isinstance(node, Reduce) and node.over == down for node in passes)
    values = max(rows.live_values(fusion, along), 1) + accumulators + 1
    if block is None or block * values > 1.25 * context.rules.held_elements:
        return Refusal(f"a row of {length} elements and its column partials do not fit in registers")
    return Strided(Accesses(online, context), along, down, block, values)


def schedule(found: Strided) -> list[Tiling]:
    accesses, context = found.accesses, found.accesses.context
    count = product(factor.extent for factor in found.down)
    height = min(max(context.rules.row_elements // 2 // found.block, 1), power_of_two_above(context.estimate(count)))
    per_thread = context.rules.thread_elements if found.values <= 5 else context.rules.thread_elements // 2
    warps = min(max(height * found.block // (32 * per_thread), 4), 16)
    resident = context.target.sms * max(
        context.rules.striding_warps_per_sm * (2 if height * found.block < 512 * warps else 1) // warps, 1
    )
    # Each program should read several times as much as the partials that it writes.
    parts = min(resident, ceil_div(context.estimate(count), max(height, 4)))

    def strided(fusion: Fusion) -> Tiling:
        merged = rows.merge(Accesses(fusion, context), found.along, accesses.order)
        row, col = merged.fusion.factors
        bindings = Binding(row, height, 0, parts, looped=True), Binding(col, found.block, 1, fast=True)
        return Tiling(NAME, f"rows strided by {parts}", bindings, warps, merged.fusion.stores, merged.width)

    if parts == 1:
        return [strided(accesses.fusion)]
    ((partials, combination),) = (
        Split(accesses.fusion, accesses.order, found.down, part_of("row", parts)).phases().passes
    )
    assert combination is not None
    return [strided(partials), *rows.combine(NAME, combination, context)]
