"""Spreads reductions over several programs, as a sequence of launches.

Each pass writes one partial result per program, and a small launch combines them. Whatever the
results are broadcast back into runs last. Partials are combined in a fixed order, so every run
gives the same bits. No program waits for another, unless teams.py joins the phases into one launch.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from torchfuser.algebra import moments
from torchfuser.algebra.magnitudes import finite_or_zero
from torchfuser.algebra.moments import Moments, is_moment
from torchfuser.algebra.online import count_passes, rebase
from torchfuser.ir.expr import Apply, Expr, Load, Reduce, apply, reduce
from torchfuser.ir.fusion import Fusion
from torchfuser.ir.index import Axis, dense_strides, linear
from torchfuser.ir.nest import Store
from torchfuser.ir.node import Node, Rewriter, postorder
from torchfuser.ir.sizes import product
from torchfuser.ir.target import Example
from torchfuser.ir.tensor import Tensor
from torchfuser.nest.cost import elements_touched

MOST_CANDIDATES = 16  # values, nearest to the reductions, that are tried for a hand-over
WORTH_HANDING_OVER = 0.9  # the share of the last phase's bytes, below which a hand-over is made


@dataclass
class Phases:
    passes: list[tuple[Fusion, Fusion | None]] = field(default_factory=list)  # partials, and their combination
    apply: Fusion | None = None


@dataclass
class Split:
    fusion: Fusion
    order: Sequence[Axis]  # the factors, slowest first
    over: frozenset[Axis]
    part: Axis  # the program's coordinate along the reduced axes
    example: Example
    deferred: frozenset[Axis] = frozenset()  # reduced factors that only the combination reduces
    apply_combines: bool = False  # each program of the last phase combines the partials, which saves a launch
    holds: bool = False  # the phases are one launch, whose programs keep their values and see only their own rows

    def phases(self) -> Phases:
        self.read_part = Axis("share", self.part.extent)  # `part`, as the combination sees it
        self.passes = count_passes(self.fusion.stores, self.over)
        self.partials: dict[Node, Expr] = {}
        self.combined: dict[Node, Expr] = {}
        self.saved: dict[Expr, Store] = {}
        reductions = [node for node in self.passes if isinstance(node, Reduce) and node.over == self.over]
        count = max(self.passes[reduction] for reduction in reductions)
        wide = [store for store in self.fusion.stores if self._is_wide(store)]
        narrow = [store for store in self.fusion.stores if not self._is_wide(store)]
        last = [store for store in wide if self.passes[store] == count]
        # A write to an input waits for the last phase that might read it.
        waits = lambda store: bool(last) and store.tensor.body is None

        early = [[store for store in wide if self.passes[store] == n and not waits(store)] for n in range(count)]
        last += [store for store in wide if self.passes[store] < count and waits(store)]
        first = [reduction for reduction in reductions if self.passes[reduction] == 1]
        self.reloads = self._hand_over(last, early[0], first) if last and not self.holds else {}
        partials = [
            self._partial_phase(number, [r for r in reductions if self.passes[r] == number], stores)
            for number, stores in enumerate(early, 1)
        ]

        if self.apply_combines and last:
            stores = tuple(map(Rewriter(self.combined | self.reloads), last + narrow))
            return Phases([(partials[0], None)], Fusion((*self.order, self.read_part), stores))
        phases = Phases(apply=Fusion(tuple(self.order), self._after(count + 1, last, self.reloads)) if last else None)
        factors = (self.read_part, *(factor for factor in self.order if factor not in self.over - self.deferred))
        for number, partial_phase in enumerate(partials, 1):
            finished = [store for value, store in self.saved.items() if self.passes[value] == number]
            if number == count:
                finished += narrow
            combination = Fusion(factors, tuple(map(Rewriter(self.combined), finished))) if finished else None
            phases.passes.append((partial_phase, combination))
        return phases

    def _is_wide(self, node: Node) -> bool:
        return not self.over.isdisjoint(node.axes)

    def _hand_over(self, last: list[Store], stores: list[Store], reductions: list[Reduce]) -> dict[Node, Expr]:
        """A value that the last phase reads more cheaply than it recomputes. If need be, `stores` gets its store."""
        everywhere = frozenset(self.order)
        plain = lambda store: {atom for atom, _ in store.offset.terms} == everywhere and store.tensor.body is not None
        stored: dict[Node, Store] = {store.value: store for store in stores if plain(store)}
        rounded = lambda node: isinstance(node, Apply) and node.op == "cast" and node.dtype.itemsize < 4
        cone = [node for node in postorder([*stores, *reductions]) if isinstance(node, Apply) and not self.passes[node]]
        candidates = [node for node in cone if node.axes == everywhere and (node in stored or rounded(node))]
        elements = product(self.example.estimate(factor.extent) for factor in self.order)

        def traffic(kept: Expr | None) -> int:
            read = postorder(
                last, operands=lambda node: node.operands if self._is_wide(node) and node is not kept else ()
            )
            nbytes = sum(elements_touched(n, self.example) * n.dtype.itemsize for n in read if isinstance(n, Load))
            return nbytes + (elements * kept.dtype.itemsize * (1 if kept in stored else 2) if kept else 0)

        best = min(candidates[-MOST_CANDIDATES:], key=traffic, default=None)
        if best is None or traffic(best) > WORTH_HANDING_OVER * traffic(None):
            return {}
        if best not in stored:
            stores.append(stored.setdefault(best, self._scratch("kept", best, list(self.order))))
        return {best: Load(stored[best].tensor, stored[best].offset)}

    def _partial_phase(self, number: int, reductions: list[Reduce], stores: list[Store]) -> Fusion:
        for reduction in reductions:
            if is_moment(reduction):
                continue
            self.partials[reduction] = self._stored_by_parts(reduction, stores)
            own, merged = ([table[anchor] for anchor in reduction.anchors] for table in (self.partials, self.combined))
            value = rebase(reduction, self.partials[reduction], own, merged)
            self.combined[reduction] = reduce(reduction.op, self.deferred | {self.read_part}, value)
        for x in dict.fromkeys(reduction.value for reduction in reductions if is_moment(reduction)):
            self._split_moments(x, stores)

        def narrow_down(node: Node) -> Node:
            if isinstance(node, Reduce) and node.over == self.over:
                return Reduce(node.op, self.over - self.deferred, node.value, node.anchors, node.rule)
            return node

        return Fusion(tuple(self.order), tuple(map(Rewriter({}, narrow_down), self._after(number, stores, {}))))

    def _stored_by_parts(self, value: Expr, stores: list[Store], same_in_all_rows: bool = False) -> Expr:
        """Add the store of each part's value. Returns its load, for the combination."""
        kept = [factor for factor in self.order if factor not in self.over - self.deferred]
        if self.order[-1] not in kept:
            axes = [*kept, self.part]  # a window divides each row in its own way, so even counts differ
        else:
            axes = [self.part] if same_in_all_rows else [self.part, *kept]
        stores.append(store := self._scratch("partials", value, axes))
        return Load(store.tensor, Rewriter({self.part: self.read_part.index})(store.offset))

    def _split_moments(self, x: Expr, stores: list[Store]) -> None:
        own = Moments(**{op: reduce(op, self.over, x) for op in moments.tracked(x)})
        count = self._stored_by_parts(own.count, stores, same_in_all_rows=not self.holds)
        squares = self._stored_by_parts(own.squares, stores)
        total = reduce("sum", self.over, x)
        if own.lost is None:
            mean, lost = self._stored_by_parts(own.mean, stores), None
        elif total in self.partials:
            # The sum that is stored anyway gives the mean's first digits, which saves a partial.
            rough = lambda total, count: finite_or_zero(total / apply("maximum", count, 1.0))
            rest = self._stored_by_parts(own.mean - rough(total, own.count) + own.lost, stores)
            mean, lost = moments.add_exactly(rough(self.partials[total], count), rest)
        else:
            mean, lost = self._stored_by_parts(own.mean, stores), self._stored_by_parts(own.lost, stores)
        length = product(axis.extent for axis in self.over)
        over_parts = partial(reduce, "sum", self.deferred | {self.read_part})
        whole = moments.of_parts(x, Moments(count, mean, squares, lost), length, over_parts)
        self.combined |= {own.mean: whole.mean, own.squares: whole.squares}

    def _after(self, number: int, stores: Iterable[Store], reloads: Mapping[Node, Expr]) -> tuple[Store, ...]:
        """Stores for one phase, loading each per-row value that an earlier combination can compute."""
        stores = list(stores)
        known = lambda node: (
            isinstance(node, Expr) and not self._is_wide(node) and 0 < self.passes.get(node, 0) < number
        )
        loads = dict(reloads)
        for node in postorder(stores, operands=lambda node: () if known(node) else node.operands):
            if isinstance(node, Expr) and known(node):
                if node not in self.saved:
                    # One for each row, like the partials that it comes from, even if all rows are known to be equal.
                    self.saved[node] = self._scratch("combined", node, [a for a in self.order if a not in self.over])
                loads[node] = Load(self.saved[node].tensor, self.saved[node].offset)
        return tuple(map(Rewriter(loads), stores))

    def _scratch(self, name: str, value: Expr, axes: list[Axis]) -> Store:
        shape = tuple(axis.extent for axis in axes)
        like = self.fusion.stores[0].tensor
        tensor = Tensor(name, value.dtype, like.device, shape, dense_strides(shape), value, like.origin)
        return Store(tensor, linear(zip(axes, tensor.strides)), value)
