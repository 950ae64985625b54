"""Rewrites each reduction into what a program executes: a reduction within the tile, or a loop's carries."""

import itertools
from dataclasses import replace

from torchfuser.ir.expr import Const, Expr, Reduce, combine, const, identity, reduce
from torchfuser.ir.nest import Binding, Carry, Final, Fold, Lanes, Running, Tiling
from torchfuser.ir.node import Node, Rewriter
from torchfuser.ir.scan import Scan
from torchfuser.schedule.online import count_passes, is_pass, rebase, welford


def accumulate(tiling: Tiling) -> Tiling:
    serial, scans = tiling.serial, itertools.count()

    def within_tile(node: Node) -> Node:
        if isinstance(node, Scan):
            return _scan(node, tiling, f"scanned_{node.op}{next(scans)}")
        if not isinstance(node, Reduce):
            return node
        (axis,) = node.over
        binding = tiling.binding_of[axis]
        return node if binding is serial else _in_tile(node.op, node.value, binding)

    stores = tuple(map(Rewriter({}, within_tile), tiling.stores))
    if serial is not None:
        over = frozenset([serial.axis])
        passes = count_passes(stores, over)
        reductions = [node for node in passes if is_pass(node, over)]
        results: dict[Node, Expr] = {}
        for number in sorted({passes[reduction] for reduction in reductions}):
            _one_pass([reduction for reduction in reductions if passes[reduction] == number], tiling, results)
        stores = tuple(map(Rewriter(results), stores))
    return replace(tiling, stores=stores)


def _lanes(op: str, value: Expr, binding: Binding) -> Lanes:
    shifted_by = sorted(binding.window.shift.axes, key=lambda axis: axis.name) if binding.window else []
    return Lanes(value, (binding.axis, *shifted_by), identity(op, value.dtype))


def _in_tile(op: str, value: Expr, binding: Binding) -> Expr:
    if op == "sum" and isinstance(value, Const) and value.value == 1 and not binding.ragged:
        return const(binding.block, value.dtype)
    return reduce(op, frozenset([binding.axis]), _lanes(op, value, binding))


def _scan(scan: Scan, tiling: Tiling, name: str) -> Expr:
    (axis,) = scan.over
    op, binding = scan.op, tiling.binding_of[axis]
    in_tile = Scan(op, scan.position, _lanes(op, scan.value, binding))
    if not binding.looped:
        return in_tile
    total = _in_tile(op, scan.value, binding)
    before = Carry(name, identity(op, scan.dtype), total.axes)
    return combine(op, Running(before, combine(op, before, total)), in_tile)


def _one_pass(reductions: list[Reduce], tiling: Tiling, results: dict[Node, Expr]) -> None:
    """Add the result of each reduction of one loop. Anchors come before what they anchor."""
    serial = tiling.serial
    assert serial is not None
    # A plain reduction accumulates in every lane, and crosses lanes once, after the loop. An online
    # merge costs more, so where it is cheap to cross lanes, it is done once per block instead.
    online = [r for r in reductions if r.anchors and (serial.fast or r.rule not in ("variance", "place"))]
    by_block = {member for reduction in online for member in (reduction, *reduction.anchors)}
    by_block |= {r for r in reductions if not by_block.isdisjoint(r.anchors)}
    by_block |= {anchor for reduction in by_block for anchor in reduction.anchors}

    step: dict[Node, Expr] = {}
    carries: dict[Node, Carry] = {}
    merged: dict[Node, Expr] = {}
    for reduction in reductions:
        op, anchors = reduction.op, reduction.anchors
        value = Rewriter(results | step)(reduction.value)
        step[reduction] = (_in_tile if reduction in by_block else _lanes)(op, value, serial)
        spans = step[reduction].axes.union(*(carries[anchor].axes for anchor in anchors))
        carries[reduction] = Carry(f"running_{op}{len(results) + len(carries)}", identity(op, value.dtype), spans)
        before, added, after = ([table[anchor] for anchor in anchors] for table in (carries, step, merged))
        if reduction.rule == "variance" and reduction not in by_block:
            merged[reduction] = welford(carries[reduction], *before, *added)
        else:
            so_far = rebase(reduction, carries[reduction], before, after)
            merged[reduction] = combine(op, so_far, rebase(reduction, step[reduction], added, after))

    fold = Fold(tuple(carries.values()), tuple(merged.values()))
    for reduction in reductions:
        result: Expr = Final(fold, carries[reduction])
        if reduction not in by_block:
            own = [Final(fold, carries[anchor]) for anchor in reduction.anchors]
            result = rebase(reduction, result, own, [results[anchor] for anchor in reduction.anchors])
            result = reduce(reduction.op, reduction.over, result)
        results[reduction] = result
