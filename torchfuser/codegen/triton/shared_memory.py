"""The most shared memory that Triton can give a kernel, and how to plan one that takes less.

Only a binary shows what it takes, since that follows from the layouts that Triton picks. The bound
says which few kernels must be compiled before their plan is settled.
"""

from dataclasses import replace
from math import prod

from torchfuser.errors import CompilerBug
from torchfuser.ir.expr import Load
from torchfuser.ir.nest import Binding, LoopNest
from torchfuser.schedulers.context import FEWEST_LANES, Context

WIDEST_LANE = 8  # bytes of a float64, an int64 or a pointer
PRODUCT_MARGIN = 1.25  # over the scheduler's estimate, for the changes of layout that Triton may add
FEWEST_PRODUCT_BYTES = 8 << 10
ALIGNMENT = 128  # of each buffer, at most


def most_shared_bytes(nest: LoopNest) -> int:
    """For any alignment of the pointers. A launch of several nests takes the most that one of them does.

    Triton has two uses for shared memory. A change of layout, a reduction or a scan passes one value
    through it, and frees it again. A loop with stages keeps a buffer for each load and each step ahead.
    """
    tiling = nest.tiling
    if tiling.price:
        return int(PRODUCT_MARGIN * tiling.price.shared_bytes)
    threads, tile = tiling.threads, _lanes(tiling.bindings)
    total = max(tile, threads) * WIDEST_LANE
    if tiling.stages == 1:
        return total
    for load in (node for loop in nest.loops for node in loop.body if isinstance(node, Load)):
        own = _lanes(tuple(binding for binding in tiling.bindings if {binding.axis, binding.lanes} & load.axes))
        lanes = tile if own >= threads else own  # a large broadcast operand is loaded in the tile's shape
        (transfer,) = nest.predicates.transfers[load]
        step = transfer.regrouping.step if transfer.regrouping else 1
        total += (tiling.stages - 1) * step * (lanes * load.dtype.itemsize + ALIGNMENT)
    return total


def _lanes(bindings: tuple[Binding, ...]) -> int:
    dims = {binding.dim for binding in bindings}
    return prod(max(binding.block for binding in bindings if binding.dim == dim) for dim in dims)


def with_smaller_tiles(context: Context, nest: LoopNest, needed: int) -> Context:
    """The context to plan in after a nest took too much. Prefetching goes first, since it moves no more bytes."""
    tiling = nest.tiling
    if tiling.waits:
        return replace(context, most_held=context.most_held // 2)
    if tiling.price and tiling.price.shared_bytes > FEWEST_PRODUCT_BYTES:
        return replace(context, most_shared_bytes=min(tiling.price.shared_bytes, context.most_shared_bytes) * 3 // 4)
    if 1 < tiling.stages <= context.most_stages:
        return replace(context, most_stages=tiling.stages - 1)
    most_lanes = min(_lanes(tiling.bindings), context.most_lanes) // 2
    if most_lanes < FEWEST_LANES:
        raise CompilerBug(
            f"a kernel of the {tiling.scheduler} scheduler needs {needed} bytes of shared memory, and the "
            f"{context.target.name} has {context.target.shared_bytes}. Its tile must follow `context.most_lanes`, "
            "and its stages `context.most_stages`"
        )
    return replace(context, most_lanes=most_lanes)
