"""Holds a row as several equal chunks, each a tile of its own, unrolled.

Tiles are powers of two, so a row of 768 would idle a quarter of 1024 lanes, where three chunks of
256 idle none. And a cat of equal parts needs no guards when each part is a chunk.
"""

from dataclasses import replace
from functools import partial, reduce
from math import gcd

from torchfuser.ir.expr import Below, Load, Reduce, combine
from torchfuser.ir.fusion import Fusion
from torchfuser.ir.index import ZERO, Axis
from torchfuser.ir.nest import VECTOR_BYTES, WARP_THREADS
from torchfuser.ir.node import Rewriter
from torchfuser.ir.sizes import product
from torchfuser.ir.target import H100
from torchfuser.schedulers.accesses import Accesses
from torchfuser.schedulers.context import USUAL_WARPS
from torchfuser.schedulers.row_tiles import Tile

MOST_LIVE = 64  # registers per thread that hold a row's values
OTHER_REGISTERS = 24  # per thread, for addresses and temporaries
MOST_THREADS = 512  # of a program. With 1,024, each would have only 64 registers
FEWEST_VECTORS = 4  # in a chunk, so that a row's accesses still cover 64 bytes at a time
MOST_UNROLLED = 8  # values that one thread combines
MOST_UNROLLED_NODES = 600  # in all their copies, which keeps the kernel quick to compile


def in_chunks(merged: Accesses, live: int) -> tuple[Accesses, Tile] | None:
    """The fusion over one chunk's axis, and its tile, if chunks are better than one padded block."""
    fusion, context, col = merged.fusion, merged.context, merged.fusion.factors[-1]
    if type(col.extent) is not int or merged.nbytes < context.target.bytes_per_launch:
        return None
    if any(access.strides.get(col, 1) != 1 for access in merged.large):
        return None
    seams = [n.bound for n in fusion.nodes if isinstance(n, Below) and n.index.atom is col and type(n.bound) is int]
    common = gcd(col.extent, *seams)
    length = common & -common  # its largest factor that is a power of two
    count, vector = col.extent // length, VECTOR_BYTES // merged.itemsize
    usual_threads = USUAL_WARPS * WARP_THREADS * context.target.registers // H100.registers
    threads = max(length // vector, usual_threads, 1)
    room = min(MOST_LIVE, context.target.registers // threads - OTHER_REGISTERS)
    if count == 1 or length < FEWEST_VECTORS * vector or threads > MOST_THREADS:
        return None
    if count * vector * max(live, 1) > room or _overwrites_input(fusion):
        return None
    warps = max(threads // WARP_THREADS, USUAL_WARPS)
    tile = Tile(max(threads * vector // length, 1), length, warps, whole=True, inner=True)
    rows = context.estimate(product(factor.extent for factor in fusion.factors[:-1]))
    leaves_sms_idle = tile.rows > 1 and rows < tile.rows * context.target.sms
    if leaves_sms_idle or tile.rows * tile.cols > context.most_lanes:
        return None
    return Accesses(unrolled(fusion, col, length), context), tile


def columns_in_chunks(merged: Accesses, tile: Tile) -> tuple[Accesses, Tile] | None:
    """The same for a held tile whose reduced axis is the slow one, as that of a norm over the channels of images is.

    An operand along that axis alone is contiguous the other way. With a lane for each thread, Triton would move the
    whole tile through shared memory to meet it, and back. So a chunk has fewer lanes than that.
    """
    fusion, threads = merged.fusion, tile.warps * WARP_THREADS
    *_, row, col = fusion.factors
    if type(col.extent) is not int or merged.nbytes < merged.context.target.bytes_per_launch:
        return None
    is_along_col = lambda node: isinstance(node, Load) and col in node.axes and row not in node.axes
    if tile.cols < threads or not any(map(is_along_col, fusion.nodes)):
        return None
    if not merged.has_runs_of(2):  # each chunk would hold an address for each of its elements, and spill
        return None
    length = min(col.extent & -col.extent, threads // 2)
    count = col.extent // length
    if not 1 < count <= MOST_UNROLLED or tile.rows * length < threads * merged.width:  # a vector for each thread
        return None
    if count * len(fusion.nodes) > MOST_UNROLLED_NODES or _overwrites_input(fusion):
        return None
    return Accesses(unrolled(fusion, col, length), merged.context), replace(tile, cols=length)


def without_reduction(accesses: Accesses, over: frozenset[Axis]) -> Fusion | None:
    """A few values that are not neighbours in memory are best combined by one thread, as a pointwise fusion does."""
    count, fusion = product(axis.extent for axis in over), accesses.fusion
    if count not in range(MOST_UNROLLED + 1) or accesses.order[-1] in over or _overwrites_input(fusion):
        return None
    if count * len(fusion.nodes) > MOST_UNROLLED_NODES or accesses.nbytes < accesses.context.target.bytes_per_launch:
        return None
    kept = {f"kept{number}": [axis] for number, axis in enumerate(accesses.order) if axis not in over}
    fusion = accesses.merged({**kept, "col": [axis for axis in accesses.order if axis in over]}).fusion
    return unrolled(fusion, fusion.factors[-1], 1)


def _overwrites_input(fusion: Fusion) -> bool:
    return any(store.tensor.body is None for store in fusion.stores)


def unrolled(fusion: Fusion, axis: Axis, length: int) -> Fusion:
    """With a copy of each store, and of each reduction's operand, for every `length` elements of an axis."""
    lanes = [Axis(axis.name, length)] if length > 1 else []
    chunks = [Rewriter({axis: (lanes[0].index if lanes else ZERO) + start}) for start in range(0, axis.extent, length)]
    for node in fusion.nodes:
        if isinstance(node, Reduce) and axis in node.over:
            value = reduce(partial(combine, node.op), [chunk(node.value) for chunk in chunks])
            over = node.over.difference([axis]).union(lanes)
            for chunk in chunks:
                chunk.done[node] = Reduce(node.op, over, value, (), "") if over else value
    stores = dict.fromkeys(chunk(store) for store in fusion.stores for chunk in chunks)
    factors = [kept for factor in fusion.factors for kept in (lanes if factor is axis else [factor])]
    return Fusion(tuple(factors), tuple(stores))
