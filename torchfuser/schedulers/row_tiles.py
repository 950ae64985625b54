"""Tiles for reductions along the axis `col`, with everything kept merged into the axis `row`.

Either may be the faster one in memory, which covers inner, outer, middle and whole reductions.
row_tile_sizes.py chooses a `Tile`, and this file binds the axes by it.
"""

from dataclasses import dataclass

from torchfuser.compat.triton_layouts import THREADS_DEFAULT_TO_LAST_DIMENSION
from torchfuser.ir.expr import Load
from torchfuser.ir.index import Axis
from torchfuser.ir.nest import WARP_THREADS, Binding, Tiling, Window
from torchfuser.ir.sizes import ceil_div, divides, product
from torchfuser.schedulers.accesses import Accesses
from torchfuser.schedulers.context import leaves_many_idle

FEWEST_PREFETCHED_STEPS = 4  # a shorter loop spends its time filling the pipeline
PREFETCH_BYTES = 64 << 10  # of shared memory for one program
PREFETCH_SHARE = 0.85  # of an SM's shared memory; reductions and changes of layout need the rest
MOST_PREFETCHING_WARPS = 24  # of an SM, which leaves each thread 80 registers
LONG_RUN_BYTES = 256  # a run of kept factors that is a multiple of this fills whole tiles by itself


@dataclass(frozen=True)
class Tile:
    rows: int
    cols: int
    warps: int
    whole: bool  # one block covers the reduced axis
    inner: bool  # the reduced axis is the fast one in memory
    window: Window | None = None
    parts: int = 1  # programs that share a row
    unaligned: bool = False  # rows, or their runs, start between vectors


def merge(accesses: Accesses, over: frozenset[Axis], order: list[Axis] | None = None) -> Accesses:
    order = order or accesses.order
    kept = [factor for factor in order if factor not in over]
    # A tile that stays within one long run of an outer reduction sees the other kept factors as scalars.
    run = next((run for run in accesses.runs(accesses.all) if order[-1] in run and set(run) <= set(kept)), kept)
    length = product(factor.extent for factor in run)
    is_long = divides(LONG_RUN_BYTES // accesses.itemsize, length)
    # Across a run's end, a number that weighs each step would be loaded for every lane.
    if type(length) is int and any(access.strides.keys() == set(order).difference(run) for access in accesses.all):
        rows = accesses.context.rules.column_bytes // accesses.itemsize
        is_long |= length % accesses.width == 0 and not leaves_many_idle(length, rows)
    if run != kept[-len(run) :] or not is_long:
        run = kept
    return accesses.merged({"batch": kept[: len(kept) - len(run)], "row": run, "col": [f for f in order if f in over]})


def stages_for(merged: Accesses, bindings: tuple[Binding, ...], resident: int = 1) -> int:
    """How many iterations of the loop should have their loads in flight, through shared memory."""
    serial = next(binding.axis for binding in bindings if binding.looped)
    streamed = [node for node in merged.fusion.nodes if isinstance(node, Load) and serial in node.axes]
    wide = [load for load in streamed if any(binding.fast and binding.axis in load.axes for binding in bindings)]
    step_bytes = product(binding.block for binding in bindings) * sum(load.dtype.itemsize for load in wide)
    room = min(PREFETCH_BYTES, int(PREFETCH_SHARE * merged.context.target.sm_shared_bytes) // resident)
    return min(merged.context.rules.loop_stages, 1 + room // max(step_bytes, 1))


def _weighs_steps(merged: Accesses, tile: Tile) -> bool:
    """Whether an outer reduction loads a number for each step too, as a masked mean does.

    The assembler then waits for half of a step's loads before it issues the others.
    """
    fusion, col = merged.fusion, merged.fusion.factors[-1]
    if tile.inner or not merged.has_runs_of(merged.width) or any(col in store.axes for store in fusion.stores):
        return False
    if tile.cols >= tile.warps * WARP_THREADS:  # they are loaded in the tile's shape, and would fill shared memory
        return False
    return any(col in access.strides and fusion.factors[-2] not in access.strides for access in merged.all)


def tiling(name: str, style: str, merged: Accesses, tile: Tile) -> Tiling:
    *row, col = merged.fusion.factors
    reach = tile.window.lane.extent if tile.window else col.extent
    looped = not tile.whole and not (type(reach) is int and ceil_div(reach, tile.cols) == tile.parts)
    bindings = [Binding(axis, block=1, dim=0, programs=axis.extent) for axis in row[:-1]]
    row_dim, col_dim = len(row) - 1, len(row)
    if row:
        # In runs of an odd length, Triton cannot see that rows are neighbours. Threads must still lie along them.
        if THREADS_DEFAULT_TO_LAST_DIMENSION and not tile.inner and not merged.has_runs_of(2):
            row_dim, col_dim = col_dim, row_dim
        programs = ceil_div(row[-1].extent, tile.rows)
        bindings.append(Binding(row[-1], tile.rows, row_dim, programs, fast=not tile.inner))
    bindings.append(Binding(col, tile.cols, col_dim, tile.parts, looped, tile.window, fast=tile.inner))

    # Where programs are many, they hide each other's latency, and prefetching only takes their registers.
    context, stages = merged.context, 1
    is_long = context.estimate(reach) >= FEWEST_PREFETCHED_STEPS * tile.parts * tile.cols
    per_sm = ceil_div(context.estimate(product(binding.programs for binding in bindings)), context.target.sms)
    if looped and (merged.fusion.scans or (is_long and tile.parts > 1 and not tile.unaligned)):
        stages = stages_for(merged, tuple(bindings), resident=min(per_sm, context.rules.programs_per_sm))
    elif looped and is_long and per_sm * tile.warps <= MOST_PREFETCHING_WARPS and _weighs_steps(merged, tile):
        stages = stages_for(merged, tuple(bindings), resident=per_sm)
    return Tiling(name, style, tuple(bindings), tile.warps, merged.fusion.stores, merged.width, stages)
