"""Fusions whose reductions are all over one set of axes, as the reduction and normalization schedulers see them."""

from dataclasses import dataclass, replace

from torchfuser.algebra.moments import as_sums, is_moment
from torchfuser.algebra.online import count_passes, is_pass, make_online
from torchfuser.ir.expr import Expr
from torchfuser.ir.fusion import Fusion, Refusal
from torchfuser.ir.index import Axis
from torchfuser.ir.nest import Tiling
from torchfuser.ir.node import postorder
from torchfuser.ir.reasons import Code
from torchfuser.schedulers import few_rows, pointwise
from torchfuser.schedulers.accesses import Accesses
from torchfuser.schedulers.chunks import columns_in_chunks, in_chunks, without_reduction
from torchfuser.schedulers.context import Context
from torchfuser.schedulers.row_tile_sizes import TileChoice
from torchfuser.schedulers.row_tiles import merge, tiling


@dataclass(frozen=True)
class Rows:
    fusion: Fusion
    online: Fusion
    over: frozenset[Axis]
    context: Context

    @property
    def passes(self) -> int:
        """How often a row is walked if it is not held in registers."""
        passes = count_passes(self.online.stores, self.over)
        is_per_row = lambda store: self.over.isdisjoint(store.axes)  # any other store needs a pass of its own
        return max(passes[store] if is_per_row(store) else passes[store] + 1 for store in self.online.stores)


def as_rows(fusion: Fusion, context: Context) -> Refusal | Rows:
    if fusion.scans or not fusion.reduced:
        return Refusal("it has a scan" if fusion.scans else "it has no reduction", Code.OTHER_SCHEDULERS_JOB)
    if len(fusion.reduced) > 1:
        return Refusal("its reductions run over different axes", Code.DIFFERENT_REDUCED_AXES)
    (over,) = fusion.reduced
    if refusal := check_stores(fusion, over):
        return refusal
    return Rows(fusion, make_online(fusion, over), over, context)


def check_stores(fusion: Fusion, *reduced: frozenset[Axis]) -> Refusal | None:
    groups = [*reduced, frozenset(fusion.factors).difference(*reduced)]
    for store in fusion.stores:
        if not all(group <= store.offset.axes or group.isdisjoint(store.offset.axes) for group in groups):
            return Refusal(f"{store.tensor} spans only some of the axes that are reduced, or that are kept")
    return None


def schedule(name: str, rows: Rows) -> list[Tiling]:
    context, over = rows.context, rows.over
    accesses = Accesses(rows.fusion, context)
    unrolled = without_reduction(_with_sums(accesses), over)
    if unrolled and isinstance(shape := pointwise.can_schedule(unrolled, context), pointwise.Shape):
        return [replace(only, scheduler=name, style="unrolled") for only in pointwise.schedule(shape)]
    merged, style = merge(accesses, over), _style(accesses.order, over)
    inner, live = accesses.order[-1] in over, live_values(rows.fusion, over)
    if inner and rows.passes > 1 and (chunked := in_chunks(_with_sums(merged), live)):
        return [tiling(name, f"{style}, in registers by chunks", *chunked)]
    held = context.rules.held_elements // max(live, 1) if rows.passes > 1 else 0
    tile = TileChoice(merged, inner, held).tile
    scattered = tile.cols > context.rules.loop_elements and few_rows.short_runs(accesses, over)
    if (scattered or not tile.whole) and (tilings := few_rows.schedule(name, style, rows.online, accesses, tile.parts)):
        return tilings
    if tile.whole and held and not inner and (chunked := columns_in_chunks(_with_sums(merged), tile)):
        return [tiling(name, f"{style}, in registers by chunks", *chunked)]
    if tile.whole:
        return [tiling(name, f"{style}, in registers", merged, tile)]
    if rows.online != rows.fusion:
        merged = merge(Accesses(rows.online, context), over, accesses.order)
    return [tiling(name, f"{style}, looped", merged, tile)]


def _with_sums(accesses: Accesses) -> Accesses:
    """Unrolling can combine only plain reductions."""
    if not any(map(is_moment, accesses.fusion.nodes)):
        return accesses
    return Accesses(as_sums(accesses.fusion), accesses.context)


def _style(order: list[Axis], over: frozenset[Axis]) -> str:
    if over.issuperset(order):
        return "whole"
    if order[-1] in over:
        return "inner"
    return "outer" if order[0] in over else "middle"


def live_values(fusion: Fusion, over: frozenset[Axis]) -> int:
    """The most registers per element that hold values computed before a reduction and used after it."""
    passes = count_passes(fusion.stores, over)
    most = 0
    for number in range(1, max(passes.values()) + 1):
        before = set(postorder(n for n in passes if is_pass(n, over) and passes[n] <= number))
        used = {operand for node in passes if node not in before for operand in node.operands if operand in before}
        wide = [node for node in used if isinstance(node, Expr) and node.axes >= set(fusion.factors)]
        most = max(most, sum(_registers(node.dtype.itemsize) for node in wide))
    return most


def _registers(itemsize: int) -> int:
    """Masks and bytes are taken to cost none."""
    return {1: 0, 2: 1, 4: 1, 8: 2}[itemsize]
