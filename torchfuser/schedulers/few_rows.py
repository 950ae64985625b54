"""Tiles each phase of a reduction whose rows are spread over several programs."""

from dataclasses import replace
from itertools import takewhile
from math import gcd

from torchfuser.algebra.online import count_passes
from torchfuser.ir.fusion import Fusion, Refusal
from torchfuser.ir.index import Axis, flatten
from torchfuser.ir.nest import Binding, Tiling, part_of
from torchfuser.ir.sizes import ceil_div, divides, exact_quotient, power_of_two_above, product
from torchfuser.schedulers import pointwise
from torchfuser.schedulers.accesses import Accesses
from torchfuser.schedulers.context import Context, leaves_many_idle
from torchfuser.schedulers.phases import Split
from torchfuser.schedulers.row_tile_sizes import TileChoice, warps_for
from torchfuser.schedulers.row_tiles import merge, tiling

MOST_COMBINED_IN_APPLY = 256  # partials that every program of the last phase may combine for itself
DEFERRED_BYTES = 16  # that each deferred row adds to a result: two parts in float32, written and read
MOST_DEFERRED_SHARE = 0.5  # of the bytes that are reduced. Narrow accesses cost no more than that
MOST_LANES_IN_APPLY = 8192  # times its large operands, each of which takes a register in every lane


def schedule(name: str, style: str, online: Fusion, accesses: Accesses, parts: int) -> list[Tiling]:
    """The launches of a split reduction, or none if it is better unsplit."""
    context = accesses.context
    fusion, order, deferred = deferring(online, accesses)
    if parts == 1 and not deferred:
        return []
    (over,) = fusion.reduced
    inner = order[-1] in over - deferred
    tile = TileChoice(merge(Accesses(fusion, context), over - deferred, order), inner).tile
    tile = replace(tile, parts=max(tile.parts, 2), whole=False)

    one_pass = max(count_passes(fusion.stores, over).values()) == 1
    apply_combines = inner and one_pass and tile.rows == 1 and tile.parts <= MOST_COMBINED_IN_APPLY
    phases = Split(fusion, order, over, part_of("col", tile.parts), context.example, deferred, apply_combines).phases()
    tilings = []
    for partials, combination in phases.passes:
        merged = merge(Accesses(partials, context), over - deferred, order)
        tilings.append(tiling(name, f"{style}, split in {tile.parts}", merged, tile))
        if combination:
            tilings.append(combine(name, combination, context))
    if phases.apply and apply_combines:
        tilings.append(_combining_apply(name, phases.apply, over, context))
    elif phases.apply:
        tilings.append(_apply(name, phases.apply, context))
    return tilings


def combine(name: str, fusion: Fusion, context: Context) -> Tiling:
    """The small launch that finishes a split reduction."""
    (over,) = fusion.reduced
    accesses = Accesses(fusion, context)
    merged = merge(accesses, over)
    tile = TileChoice(merged, accesses.order[-1] in over, context.rules.loop_elements, may_split=False).tile
    return tiling(name, "combining partials", merged, tile)


def _apply(name: str, fusion: Fusion, context: Context) -> Tiling:
    shape = pointwise.can_schedule(fusion, context)
    if isinstance(shape, Refusal):
        raise shape
    (only,) = pointwise.schedule(shape)
    return replace(only, scheduler=name, style="grid broadcast", backwards=True)


def _combining_apply(name: str, fusion: Fusion, over: frozenset[Axis], context: Context) -> Tiling:
    *order, share = fusion.factors
    merged = merge(Accesses(fusion, context), over, order)
    *row, col = merged.fusion.factors
    window, block = merged.window(col), context.rules.loop_elements
    elements = context.estimate(product(factor.extent for factor in order))
    while block > context.rules.row_elements // 2 and (
        len(merged.large) * block > MOST_LANES_IN_APPLY or elements < 2 * context.target.sms * block
    ):
        block //= 2
    programs = ceil_div(window.lane.extent if window else col.extent, block)
    bindings = (
        *(Binding(axis, 1, dim, axis.extent) for dim, axis in enumerate(row)),
        Binding(col, block, len(row), programs, window=window, fast=True),
        Binding(share, power_of_two_above(share.extent), len(row)),
    )
    warps = warps_for(context, block, holds_nothing=True)
    return Tiling(name, "grid broadcast", bindings, warps, merged.fusion.stores, merged.width, backwards=True)


def short_runs(accesses: Accesses, over: frozenset[Axis]) -> frozenset[Axis]:
    """The fastest reduced factors, if they are few bytes long: in channels-last group norm, a group's channels."""
    context, tail = accesses.context, list(takewhile(over.__contains__, reversed(accesses.order)))
    short = context.estimate(product(f.extent for f in tail)) * accesses.itemsize < context.rules.column_bytes
    return frozenset(tail if short and len(tail) < len(over) else ())


def deferring(fusion: Fusion, accesses: Accesses) -> tuple[Fusion, list[Axis], frozenset[Axis]]:
    """Reduced factors to leave for the combination, so that tiles read long aligned runs with the kept axis."""
    order, context, (over,) = accesses.order, accesses.context, fusion.reduced
    unchanged = fusion, order, frozenset[Axis]()
    kept = [factor for factor in order if factor not in over]
    if not kept or accesses.nbytes < context.target.bytes_per_launch:
        return unchanged
    # Deferred factors join the kept ones in a tile axis, whose lanes would repeat a store that spans only the former.
    if any(not over.isdisjoint(store.axes) and not store.axes.issuperset(kept) for store in fusion.stores):
        return unchanged
    if order[-1] in over:
        return fusion, order, short_runs(accesses, over)

    # A few or an odd number of columns: several rows together make one that is wide and aligned.
    last = max(over, key=order.index)
    faster = order[order.index(last) + 1 :]
    columns = product(factor.extent for factor in faster)
    if type(columns) is not int or not accesses.large[0].continues(last, faster[0]):
        return unchanged
    tile = context.rules.column_bytes // accesses.itemsize
    unit = tile if leaves_many_idle(columns, tile) else accesses.width  # narrow rows should fill whole tiles
    together = unit // gcd(columns, unit)
    row_bytes = context.estimate(product(factor.extent for factor in over)) * accesses.itemsize
    fits = lambda count: divides(count, last.extent) and count * DEFERRED_BYTES <= MOST_DEFERRED_SHARE * row_bytes
    while together > 1 and not fits(together) and (columns * together // 2) % accesses.width == 0:
        together //= 2
    if together == 1 or not fits(together) or last.extent == together:
        return unchanged
    high, low = Axis(f"{last.name}_high", exact_quotient(last.extent, together)), Axis(f"{last.name}_low", together)
    order = [part for factor in order for part in ((high, low) if factor is last else (factor,))]
    halves = flatten([high.index, low.index], [high.extent, together])
    return fusion.substitute(order, {last: halves}), order, frozenset([low])
