"""Turns a reduction that waits for another into one that runs beside it.

Each rule rests on one identity. A part of a row is reduced against that part's own anchors (its
maximum, or its mean), and its result is corrected when parts are merged:

    exp       sum(w * exp(x - r))       = exp(M - r) * sum(w * exp(x - M))          M = max(x)
    moment    sum(w * exp(x - r) * (x - c))  is the same sum about M, plus (M - c) times the one above
    linear    sum(w * (x - c))          = sum(w * (x - M)) + (M - c) * sum(w)
    variance  sum((x - c)^2)            = sum((x - m)^2) + n * (m - c)^2            m = mean(x)
    place     the first index of max(x) = the least among the parts whose maximum it is

The rules match structure, so softmax, logsumexp, entropy and hand-written forms all qualify. Loops
(accumulate.py) and split reductions (phases.py) merge parts with the same `rebase`.
"""

import functools
from collections.abc import Iterable, Sequence
from math import inf
from typing import TypeGuard

import torch

from torchfuser.ir.expr import Apply, Expr, Reduce, apply, const, identity, reduce, where
from torchfuser.ir.index import Axis
from torchfuser.ir.nest import Lanes
from torchfuser.ir.node import Node, Rewriter, postorder
from torchfuser.schedule.domain import Fusion


def is_pass(node: Node, over: frozenset[Axis]) -> TypeGuard[Reduce]:
    """Whether a node reduces all of the axes, and not just the lanes of one tile."""
    return isinstance(node, Reduce) and node.over == over and not isinstance(node.value, Lanes)


def count_passes(roots: Iterable[Node], over: frozenset[Axis]) -> dict[Node, int]:
    """For each node, how many passes along the axes must be complete before it is known."""
    passes: dict[Node, int] = {}
    for node in postorder(roots):
        waits = is_pass(node, over) and not node.anchors
        passes[node] = max([passes[operand] for operand in node.operands], default=0) + waits
    return passes


def make_online(fusion: Fusion, over: frozenset[Axis]) -> Fusion:
    def rule(node: Node) -> Node:
        if not isinstance(node, Reduce) or node.over != over or node.anchors:
            return node
        passes = count_passes([node.value], over)
        if passes[node.value] == 0:
            return node
        matcher = _Matcher(over, passes, passes[node.value])
        if node.op == "min":
            return matcher.place(node) or node
        return (node.op == "sum" and (matcher.variance(node.value) or matcher.about_maximum(node.value))) or node

    return Fusion(fusion.factors, tuple(map(Rewriter({}, rule), fusion.stores)))


def rebase(reduction: Reduce, value: Expr, own: Sequence[Expr], merged: Sequence[Expr]) -> Expr:
    """A part's result, taken with its own anchors, as it would be with the merged ones."""
    match reduction.rule:
        case "exp":
            return value * apply("exp", own[0] - _finite(merged[0]))
        case "linear" | "moment":
            moved = value + own[1] * (_finite(own[0]) - _finite(merged[0]))
            return moved if reduction.rule == "linear" else moved * apply("exp", own[0] - _finite(merged[0]))
        case "variance":
            distance = _mean(*own) - _mean(*merged)
            return apply("fma", own[0] * distance, distance, value)
        case "place":
            return where(own[0].eq(merged[0]) | own[0].ne(own[0]), value, identity("min", value.dtype))
    return value


def welford(squares: Expr, count: Expr, total: Expr, counts: Expr, x: Expr) -> Expr:
    """The variance rule for a part of one element, which `counts` as 1 or 0."""
    distance, weight = x - _mean(count, total), _mean(count + counts, count * counts)
    return apply("fma", weight * distance, distance, squares)


def _finite(maximum: Expr) -> Expr:
    """A part may be all -inf. It is then measured from 0, and not by -inf - -inf."""
    return where(apply("abs", maximum).eq(inf), 0.0, maximum)


def _mean(count: Expr, total: Expr) -> Expr:
    count = apply("maximum", count, 1.0)
    return total * (apply("fast_reciprocal", count) if count.dtype == torch.float32 else 1 / count)


def _args(node: Node, *ops: str) -> tuple[Expr, ...]:
    """The operands of a node that is one of some ops, looking through roundings to 16 bits."""
    while isinstance(node, Apply) and node.op == "cast" and isinstance(narrow := node.args[0], Apply):
        if narrow.op != "cast" or not narrow.dtype.is_floating_point or narrow.args[0].dtype != node.dtype:
            break
        node = narrow.args[0]
    return node.args if isinstance(node, Apply) and node.op in ops else ()


class _Matcher:
    def __init__(self, over: frozenset[Axis], passes: dict[Node, int], latest: int) -> None:
        self.over, self.passes, self.latest = over, passes, latest

    def _ready(self, value: Expr) -> bool:
        """Whether a value is known before the pass that the reduction now waits for."""
        return self.passes[value] < self.latest

    def _uniform(self, value: Expr) -> bool:
        return self.over.isdisjoint(value.axes)

    def _centred(self, value: Expr) -> tuple[Expr, Expr] | None:
        """x and c, for a value that is x - c (or x - c1 - c2) with c the same all along the row."""
        args = _args(value, "sub")
        if not args or not self._uniform(args[1]) or self._uniform(args[0]):
            return None
        if self._ready(args[0]):
            return args[0], args[1]
        inner = self._centred(args[0])
        return inner and (inner[0], inner[1] + args[1])

    def _anchor(self, op: str, x: Expr, under: Expr) -> Reduce | None:
        """The reduction of x that a value waits for. Without one, nothing bounds the value by the anchor."""
        anchor = reduce(op, self.over, x)
        return anchor if self.passes.get(anchor) == self.latest and anchor in postorder([under]) else None

    def place(self, node: Reduce) -> Reduce | None:
        choice = _args(node.value, "where")
        if not choice or choice[2] is not identity("min", node.dtype) or not self._ready(choice[1]):
            return None
        test = _args((_args(choice[0], "or") or choice)[0], "eq")
        if not test or not isinstance(extreme := test[1], Reduce) or extreme.op not in ("max", "min"):
            return None
        x = test[0]
        attained = x.eq(extreme) | x.ne(x) if x.dtype.is_floating_point else x.eq(extreme)
        if choice[0] is not attained or extreme is not reduce(extreme.op, self.over, x):
            return None
        return Reduce("min", self.over, node.value, (extreme,), "place")

    def variance(self, value: Expr) -> Expr | None:
        pair = _args(value, "mul")
        centred = self._centred(pair[0]) if pair and pair[0] is pair[1] else None
        if not centred or not (total := self._anchor("sum", *centred)) or not value.dtype.is_floating_point:
            return None
        x, centre = centred
        count = reduce("sum", self.over, const(1, x.dtype))
        deviation, distance = x - _mean(count, total), _mean(count, total) - centre
        if self.latest > 1:
            return None  # the count would belong to an earlier pass than the total
        return Reduce("sum", self.over, deviation * deviation, (count, total), "variance") + count * distance * distance

    def about_maximum(self, value: Expr) -> Expr | None:
        scales: list[tuple[str, Expr]] = []
        weights, waiting, pending = [], [], [value]
        while pending:
            factor = pending.pop()
            if self._uniform(factor):
                scales.append(("mul", factor))
            elif self._ready(factor):
                weights.append(factor)
            elif args := _args(factor, "mul"):
                pending += args
            elif (args := _args(factor, "div")) and self._uniform(args[1]):
                scales.append(("div", args[1]))
                pending.append(args[0])
            else:
                waiting.append(factor)

        exponents = [args[0] for factor in waiting if (args := _args(factor, "exp", "fast_exp"))]
        others = [factor for factor in waiting if not _args(factor, "exp", "fast_exp")]
        centred = [found for factor in exponents + others if (found := self._centred(factor))]
        if len(exponents) > 1 or len(others) > 1 or len(centred) != len(waiting) or len({x for x, _ in centred}) != 1:
            return None
        if not value.dtype.is_floating_point or not (top := self._anchor("max", *centred[0])):
            return None
        if not exponents and self.latest > 1:
            return None  # the sum of the weights would belong to an earlier pass than the maximum

        shifted = centred[0][0] - _finite(top)
        exp = "fast_exp" if any(_args(factor, "fast_exp") for factor in waiting) else "exp"
        factors = [apply(exp, shifted)] * len(exponents) + weights
        term = functools.reduce(Expr.__mul__, factors) if factors else const(1, value.dtype)
        total = Reduce("sum", self.over, term, (top,), "exp") if exponents else reduce("sum", self.over, term)
        result: Expr = total
        if others:
            about_top = Reduce("sum", self.over, term * shifted, (top, total), "moment" if exponents else "linear")
            result = about_top + total * (_finite(top) - centred[-1][1])
        if exponents:
            result = result * apply("exp", top - centred[0][1])
        for op, scale in scales:
            result = apply(op, result, scale)
        return result
