"""Holds a row as several equal chunks, each a tile of its own, unrolled.

Tiles are powers of two, so a row of 768 would idle a quarter of 1024 lanes, where three chunks of
256 idle none. And a cat of equal parts needs no guards when each part is a chunk.
"""

from functools import partial, reduce
from math import gcd

from torchfuser.ir.expr import Below, Reduce, combine
from torchfuser.ir.index import Axis
from torchfuser.ir.node import Rewriter
from torchfuser.schedule.accesses import Accesses
from torchfuser.schedule.domain import Fusion
from torchfuser.schedule.row_tiles import Tile

MOST_LIVE = 64  # registers per thread that hold a row's values


def in_chunks(merged: Accesses, live: int) -> tuple[Accesses, Tile] | None:
    """The fusion over one chunk's axis, and its tile, if chunks are better than one padded block."""
    fusion, context, col = merged.fusion, merged.context, merged.fusion.factors[-1]
    if type(col.extent) is not int or merged.nbytes < context.target.bytes_per_launch:
        return None
    if any(access.strides.get(col, 1) != 1 for access in merged.large):
        return None
    seams = [n.bound for n in fusion.nodes if isinstance(n, Below) and n.index.atom is col and type(n.bound) is int]
    common = gcd(col.extent, *seams)
    length = common & -common
    count, vector = col.extent // length, 16 // merged.itemsize
    threads = max(length // vector, 128 * context.target.registers >> 16, 1)
    fits = count * vector * max(live, 1) <= min(MOST_LIVE, context.target.registers // threads - 24)
    overwrites_input = any(store.tensor.body is None for store in fusion.stores)
    if count == 1 or length < 4 * vector or threads > 512 or not fits or overwrites_input:
        return None
    tile = Tile(max(threads * vector // length, 1), length, max(threads // 32, 4), whole=True, inner=True)
    return Accesses(_unrolled(fusion, col, length), context), tile


def _unrolled(fusion: Fusion, col: Axis, length: int) -> Fusion:
    lane = Axis(col.name, length)
    chunks = [Rewriter({col: lane.index + start}) for start in range(0, col.extent, length)]
    for node in fusion.nodes:
        if isinstance(node, Reduce):
            value = reduce(partial(combine, node.op), [chunk(node.value) for chunk in chunks])
            for chunk in chunks:
                chunk.done[node] = Reduce(node.op, frozenset([lane]), value, (), "")
    stores = dict.fromkeys(chunk(store) for store in fusion.stores for chunk in chunks)
    return Fusion((*fusion.factors[:-1], lane), tuple(stores))
