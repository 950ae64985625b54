"""The pointwise scheduler: elementwise ops, broadcasts, views, cat, pad, gather and small windows."""

import itertools
from dataclasses import dataclass

from torchfuser.compat.triton_layouts import THREADS_DEFAULT_TO_LAST_DIMENSION
from torchfuser.ir.expr import Load
from torchfuser.ir.fusion import Fusion, Refusal
from torchfuser.ir.index import ZERO, Axis, Lookup
from torchfuser.ir.nest import VECTOR_BYTES, WARP_THREADS, Binding, Store, Tiling
from torchfuser.ir.reasons import Code
from torchfuser.ir.sizes import ceil_div, divides, power_of_two_above, power_of_two_below, product
from torchfuser.nest.regrouping import MOST_SHARED_STEP, MOST_STEP
from torchfuser.schedulers.accesses import Access, Accesses
from torchfuser.schedulers.context import FEWEST_LANES, USUAL_WARPS, Context, fitting_block

MOST_LOADED = 256  # elements per thread, which is as many as it has registers
MOST_SHARING_ROWS = 4  # beyond which the indices are a small part of the work
LINE_BYTES = 128  # of the caches
# These were fitted on an H100.
SHORTEST_ROW_BYTES = 64  # of a 2-D tile: two sectors
LONG_RUN = 256  # rows, along which a value that is broadcast is worth hoisting
FEW_OPERANDS = 4
PROGRAMS_PER_SM = 4  # below which a tile shrinks


@dataclass(frozen=True)
class Shape:
    """One way to group a fusion's factors into the axes of a tile."""

    style: str
    accesses: Accesses
    groups: dict[str, list[Axis]]  # the factors of each tile axis, the fastest axis last


def can_schedule(fusion: Fusion, context: Context) -> Refusal | Shape:
    if fusion.reduced or fusion.scans:
        return Refusal("it has a reduction or a scan", Code.OTHER_SCHEDULERS_JOB)
    accesses = _channels_unrolled(Accesses(fusion, context))
    for shape in _shapes(accesses):
        # A result that is smaller than the domain must span whole tile axes, or lanes would write it twice.
        if all(_spans_whole(store, group) for store in accesses.fusion.stores for group in shape.groups.values()):
            return shape
    return Refusal("its results differ in shape in more ways than a tile has axes")


def _channels_unrolled(accesses: Accesses) -> Accesses:
    """A few interleaved channels that are stored as planes need no transposed tile: each becomes a store of its own."""
    fusion, context = accesses.fusion, accesses.context
    loads = [access for access in accesses.large if isinstance(access.node, Load) and access.fast]
    few = next(filter(None, (_interleaved(accesses, load) for load in loads)), None)
    if (
        few is None
        or accesses.nbytes < context.target.bytes_per_launch
        or any(s.tensor.body is None for s in fusion.stores)
    ):
        return accesses
    others = tuple(factor for factor in fusion.factors if factor not in few)
    places = itertools.product(*([ZERO + n for n in range(factor.extent)] for factor in few))
    stores = [store for place in places for store in fusion.substitute(others, dict(zip(few, place))).stores]
    return Accesses(Fusion(others, tuple(dict.fromkeys(stores))), context)


def _interleaved(accesses: Accesses, load: Access) -> list[Axis]:
    """The factors that a load has between two lanes of a tile's row, if they are few: a pixel's or a filter's."""
    col = accesses.order[-1]
    few = [load.fast] if load.fast and load.fast is not col else []
    for axis in reversed(accesses.order[:-1]):
        if few and load.continues(axis, few[-1]):
            few.append(axis)
    count = product(axis.extent for axis in few)
    if count in range(MOST_STEP + 1):
        return few
    is_copy = len(accesses.all) == 2 and load.itemsize == accesses.itemsize > 1 and count == load.strides.get(col)
    return few if is_copy and count in range(MOST_SHARED_STEP + 1) and divides(accesses.width, col.extent) else []


def _spans_whole(store: Store, group: list[Axis]) -> bool:
    return store.offset.axes.issuperset(group) or store.offset.axes.isdisjoint(group)


def _shapes(accesses: Accesses) -> list[Shape]:
    """Best first."""
    context, order = accesses.context, accesses.order
    flat = Shape("flat", accesses, {"index": order})
    runs = accesses.runs(accesses.all)
    if len(runs) < 2:
        return [flat]
    inner = runs[-1]
    for access in accesses.large:
        if access.fast not in (None, *inner) and access.strides.get(inner[-1]):
            across = next(run for run in accesses.runs(accesses.large) if access.fast in run)
            across = [factor for factor in across if factor not in inner]
            others = [factor for factor in order if factor not in across + inner]
            tiled = Shape("transposed tiles", accesses, {"batch": others, "row": across, "col": inner})
            area = context.estimate(product(factor.extent for factor in across + inner))
            is_tiny = others and area <= context.rules.transpose_elements // 8  # most of a tile would be idle
            return [flat, tiled] if is_tiny else [tiled, flat]

    # In a 2-D tile, an operand that is broadcast along one axis is loaded and computed once for it.
    # Rows that are short or unaligned are joined with the next, as long as the large tensors allow.
    contiguous = accesses.runs(accesses.large)
    longer = [order[order.index(run[0]) :] for run in reversed(runs[1:]) if run[0] in contiguous[-1]]
    col = next((factors for factors in longer if _tiles_well(accesses, factors)), None)
    length = context.estimate(product(factor.extent for factor in inner))
    gathered = any(access.strides.get(inner[-1], 0) is None for access in accesses.large)
    shortest = context.rules.row_elements // 2 if len(contiguous) == 1 else FEWEST_LANES
    if col is None and not gathered and length >= shortest:
        col = inner  # under an aligned window
    shapes = [flat, *_tiles(accesses, runs, inner)]
    return _tiles(accesses, runs, col) + shapes if col and not _only_cuts_lines(accesses, col) else shapes


def _only_cuts_lines(accesses: Accesses, col: list[Axis]) -> bool:
    """Whether 2-D tiles would hoist no load, and share out each cache line of a copy that flat tiles move whole."""
    extents = [factor.extent for factor in accesses.order]
    is_copied = lambda access: len(access.strides) == len(extents) and access.fast is col[-1]
    if any(type(extent) is not int for extent in extents) or not all(map(is_copied, accesses.all)):
        return False
    length = product(factor.extent for factor in col)
    block = fitting_block(length, LINE_BYTES)
    return length % accesses.width == 0 and block < length and block * accesses.itemsize < LINE_BYTES


def _tiles_well(accesses: Accesses, factors: list[Axis]) -> bool:
    context, length = accesses.context, product(factor.extent for factor in factors)
    block = fitting_block(context.estimate(length), SHORTEST_ROW_BYTES)
    return context.aligned(length, accesses.width) and block * accesses.itemsize >= SHORTEST_ROW_BYTES


def _tiles(accesses: Accesses, runs: list[list[Axis]], col: list[Axis]) -> list[Shape]:
    """With all other factors along the rows, or with only the next run there, which hoists more if it is long."""
    others, row = accesses.order[: -len(col)], next(run for run in reversed(runs) if run[0] not in col)
    merged = Shape("2-D tiles", accesses, {"row": others, "col": col})
    stacked = Shape("2-D tiles", accesses, {"batch": others[: -len(row)], "row": row, "col": col})
    long = accesses.context.estimate(product(factor.extent for factor in row)) >= LONG_RUN
    return [stacked, merged] if long else [merged, stacked]


def schedule(shape: Shape) -> list[Tiling]:
    accesses = shape.accesses.merged(shape.groups)
    context, axes = accesses.context, accesses.fusion.factors
    if not axes:
        return [Tiling("pointwise", "scalar", (), USUAL_WARPS, accesses.fusion.stores)]
    transposed = shape.style == "transposed tiles"
    window = None if transposed else accesses.window(axes[-1])
    extents = [axis.extent for axis in axes[:-1]] + [window.lane.extent if window else axes[-1].extent]
    lengths = list(map(context.estimate, extents))

    area = _tile_area(accesses, transposed, product(lengths))
    blocks = [1] * len(axes)
    if len(axes) == 1:
        blocks[0] = min(area, power_of_two_above(lengths[0]))
    else:
        side = _longest_side(accesses, transposed, area)
        side = min(max(side, area // power_of_two_above(lengths[-2]), accesses.width), area)
        blocks[-1] = max(fitting_block(lengths[-1], side), min(power_of_two_above(lengths[-1]), FEWEST_LANES, side))
        blocks[-2] = min(area // blocks[-1], power_of_two_above(lengths[-2]))
        if blocks[-2] == 1 and not transposed and THREADS_DEFAULT_TO_LAST_DIMENSION:  # or gathers would cross rows
            blocks[-2] = _rows_sharing_indices(accesses, area, product(lengths))

    bindings = []
    for dim, (axis, block, extent) in enumerate(zip(axes, blocks, extents)):
        if axis is axes[-1]:
            bindings.append(Binding(axis, block, dim, ceil_div(extent, block), window=window, fast=True))
        else:
            bindings.append(Binding(axis, block, dim, ceil_div(extent, block), fast=transposed))
    return [Tiling("pointwise", shape.style, tuple(bindings), USUAL_WARPS, accesses.fusion.stores, accesses.width)]


def _rows_sharing_indices(accesses: Accesses, area: int, elements: int) -> int:
    """Indices that are the same in each row, as in resampling, are computed once for all the rows of a thread."""
    context, (*_, row, col) = accesses.context, accesses.fusion.factors
    lookups = [node for node in accesses.fusion.nodes if isinstance(node, Lookup) and col in node.axes]
    if len(lookups) < 2 or any(row in lookup.axes for lookup in lookups):
        return 1
    most_loaded = MOST_LOADED * WARP_THREADS * USUAL_WARPS // (len(accesses.large) * area)
    most = MOST_SHARING_ROWS if divides(area, col.extent) else MOST_SHARING_ROWS // 2  # masked loads hold registers
    most = min(most, most_loaded, elements // (PROGRAMS_PER_SM * context.target.sms * area))
    return fitting_block(context.estimate(row.extent), power_of_two_below(max(most, 1)))


def _longest_side(accesses: Accesses, transposed: bool, area: int) -> int:
    """How many lanes a 2-D tile should have along its last axis."""
    if transposed:
        return 1 << area.bit_length() // 2  # a square, or two side by side
    *_, row, col = accesses.fusion.factors
    shared = [access for access in accesses.all if row not in access.strides and col in access.strides]
    if not shared:  # with no operand for rows to share, one long run spreads each row's own values the widest
        return area
    side = accesses.context.rules.pointwise_row_bytes // accesses.itemsize
    # A shared operand that is gathered along the row would set the tile's layout, if it had a lane per thread.
    if any(access.strides[col] is None for access in shared):
        return min(side, WARP_THREADS * USUAL_WARPS // 2)
    return side


def _tile_area(accesses: Accesses, transposed: bool, elements: int) -> int:
    context = accesses.context
    least = (
        min(WARP_THREADS * USUAL_WARPS * VECTOR_BYTES, context.rules.pointwise_bytes) // accesses.itemsize
    )  # a vector each
    area = context.rules.transpose_elements if transposed else context.rules.pointwise_bytes // accesses.itemsize
    # Many operands already keep enough loads in flight, and a larger tile would only cost registers.
    if len(accesses.large) > FEW_OPERANDS and not transposed:
        area = least
    while area > least and len(accesses.large) * area > MOST_LOADED * WARP_THREADS * USUAL_WARPS:
        area //= 2
    # A launch too small to fill the GPU takes as long as one thread does.
    while area > least and elements < PROGRAMS_PER_SM * context.target.sms * area:
        area //= 2
    if accesses.itemsize == 2 and area == least and elements < context.target.sms * area:
        area //= 2
    return area
