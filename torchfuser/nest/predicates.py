"""Thread-predicate analysis. Triton owns the threads of a program, so its subjects are lanes and programs.

For each value it finds on which lanes it is valid (tile edges, the guards of cat and pad, checked
indices), along which grid axes it is the same, and along which it is still partial. The masks of
loads, stores and reductions all follow from that, and from nothing else.
"""

from collections.abc import Iterable
from functools import reduce

from torchfuser.ir.expr import FALSE, TRUE, Apply, Below, Expr, Load, Reduce, size_value, where, within
from torchfuser.ir.fusion import Refusal
from torchfuser.ir.index import ZERO, Axis, Guarded, Index, Lookup
from torchfuser.ir.nest import (
    VECTOR_BYTES,
    Binding,
    Dot,
    Final,
    Lanes,
    LoopNest,
    Predicates,
    Store,
    Stretch,
    Tiling,
    Transfer,
    Wait,
)
from torchfuser.ir.node import Node, nodes_of, postorder
from torchfuser.ir.ranged import Step
from torchfuser.ir.scan import Collective
from torchfuser.ir.sizes import less, memoized, tidy
from torchfuser.nest.computed_indices import is_in_range
from torchfuser.nest.regrouping import regrouping


def analyse(tiling: Tiling) -> Predicates:
    return _Analysis(tiling).run()


def check_writers_exist(nest: LoopNest) -> None:
    """A result that lacks an axis is written by the first program along it, and an empty axis has no program."""
    for store, bindings in nest.predicates.shared.items():
        for binding in bindings:
            if type(binding.programs) is not int and not less(0, binding.axis.extent):
                raise Refusal(f"{store.tensor} would not be written when an axis of {binding.axis.extent} is empty")


def _all(conditions: Iterable[Expr]) -> Expr:
    return reduce(Expr.__and__, dict.fromkeys(conditions), TRUE)


def _edge(binding: Binding) -> Expr:
    """The lanes that lie on an axis. Built directly, since ranges would call the test always true."""
    if not binding.ragged:
        return TRUE
    before_end = Below(binding.axis.index, binding.axis.extent)
    shifted = binding.window is not None and binding.window.shift is not ZERO
    return ~Below(binding.axis.index, 0) & before_end if shifted else before_end


def _in_range(lookup: Lookup) -> Expr:
    if lookup.is_trusted or is_in_range(lookup):
        return TRUE
    return (lookup.value >= 0) & (lookup.value < size_value(lookup.extent))


def _is_wanted(lookup: Lookup) -> Expr:
    """A value that was not loaded may be anything. In a loop it would cause traffic, and unchecked a stray access."""
    wanted = lookup.wanted or TRUE
    return wanted & _defined(lookup.value) if lookup.is_trusted or nodes_of(Step, [lookup.value]) else wanted


def _guards(index: Node) -> Expr:
    atoms = postorder([index], operands=lambda node: () if isinstance(node, Lookup) else node.operands)
    return _all(
        within(atom.base, atom.extent) if isinstance(atom, Guarded) else _in_range(atom) & _is_wanted(atom)
        for atom in atoms
        if isinstance(atom, Guarded | Lookup)
    )


class _Analysis:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.found = tiling, Predicates()
        self.edges = {binding.axis: _edge(binding) for binding in tiling.bindings}
        for axis in self.edges:
            self.found.inside[axis] = {Below(axis.index, axis.extent): TRUE, Below(axis.index, 0): FALSE}
        self.written = {store.tensor for store in tiling.stores}
        self.windowed = next((binding for binding in tiling.bindings if binding.window), None)

    def run(self) -> Predicates:
        found = self.found
        for node in postorder(self.tiling.stores):
            self._track_partial(node)
            if isinstance(node, Load):
                found.transfers[node] = self._load(node)
            elif isinstance(node, Store):
                found.transfers[node] = self._store(node)
            elif isinstance(node, Lanes):
                found.conditions[node] = self.edges[node.spread[0]]
            elif isinstance(node, Lookup):  # only an index that eager would use may fail the check
                is_used = self._on_tile(node.axes) & _defined(node.value) & (node.wanted or TRUE)
                found.conditions[node] = _in_range(node) | ~is_used
        return found

    def _on_tile(self, axes: Iterable[Axis]) -> Expr:
        axes = set(axes)
        return _all(edge for axis, edge in self.edges.items() if axis in axes)

    def _track_partial(self, node: Node) -> None:
        partial = self.found.partial
        if isinstance(node, Stretch):  # it is meant to hold for the program's own lanes only
            return
        if isinstance(node, Wait):  # after it, the partials of all programs are at hand
            return
        axes = frozenset().union(*[partial[operand] for operand in node.operands if operand in partial])
        reduced: Iterable[Axis] = ()
        if isinstance(node, Reduce | Dot):
            reduced = node.over
        elif isinstance(node, Final):
            reduced = [node.fold.along]
        if axes := axes | {axis for axis in reduced if self.tiling.binding_of[axis].programs != 1}:
            partial[node] = axes

    def _aligned(self, access: Load | Store) -> tuple[Binding, Index, Index, int] | None:
        """For an access that follows the window: its offset by lane, the row's end by lane, and its vector width."""
        binding = self.windowed
        if binding is None or binding.window is None or (binding.axis, 1) not in access.offset.terms:
            return None
        window, start = binding.window, access.offset - binding.axis.index
        if binding.axis in start.axes or start % window.width is not window.shift or _guards(start) is not TRUE:
            return None
        offset = start // window.width * window.width + window.lane.index
        width = min(window.width, VECTOR_BYTES // access.tensor.dtype.itemsize)
        return binding, offset, window.shift + binding.axis.extent, width

    def _before_end(self, binding: Binding, end: Index) -> Expr:
        test = _before(binding.lanes, end)
        self.found.inside[binding.axis][test] = TRUE
        return test

    def _load(self, load: Load) -> tuple[Transfer, ...]:
        if load.tensor not in self.written and (aligned := self._aligned(load)):
            # Reading to the next boundary keeps the mask constant over a vector. It cannot leave the page.
            binding, offset, end, width = aligned
            self.found.overread.append(load.tensor)
            inside = self._before_end(binding, (end + (width - 1)) // width * width)
            return (Transfer(offset, self._on_tile(load.axes - {binding.axis}) & inside),)
        if load.tensor not in self.written and (regrouped := regrouping(load, self.tiling)):
            offset, found = regrouped
            if found.overreads:
                self.found.overread.append(load.tensor)
            return (Transfer(offset, self._on_tile(load.axes) & _guards(offset), found),)
        return (Transfer(load.offset, self._on_tile(load.axes) & _guards(load.offset)),)

    def _store(self, store: Store) -> tuple[Transfer, ...]:
        covered = store.offset.axes
        shared = tuple(b for b in self.tiling.bindings if b.programs != 1 and covered.isdisjoint((b.axis, b.part)))
        if shared:
            self.found.shared[store] = shared
        writer = _all(Below(binding.part.index, 1) for binding in shared)
        mask = self._on_tile(covered) & _guards(store.offset) & writer
        if not (aligned := self._aligned(store)):
            return (Transfer(store.offset, mask),)
        # Whole vectors first, and then the few elements at the row's ends, one by one.
        binding, offset, end, width = aligned
        shift = end - binding.axis.extent
        whole = self._before_end(binding, end // width * width)
        if shift is not ZERO:
            early = _before(binding.lanes, (shift + (width - 1)) // width * width)
            self.found.inside[binding.axis][early] = FALSE
            whole = ~early & whole
        rows = self._on_tile(covered - {binding.axis}) & writer
        return Transfer(offset, rows & whole), Transfer(offset, mask & ~whole)


def _before(lane: Axis, limit: Index) -> Expr:
    return Below(lane.index - limit + limit.constant, tidy(limit.constant))


@memoized  # or a chain of lookups takes exponential time
def _defined(value: Expr) -> Expr:
    """The lanes on which no guard has failed on the way to a value."""
    defined: dict[Node, Expr] = {}
    stops = (Index, Collective, Dot, Final, Wait)
    for node in postorder([value], operands=lambda node: () if isinstance(node, stops) else node.operands):
        if isinstance(node, stops):
            defined[node] = _guards(node) if isinstance(node, Index) else TRUE
        elif isinstance(node, Apply) and node.op == "where":
            condition, if_true, if_false = node.args
            defined[node] = defined[condition] & where(condition, defined[if_true], defined[if_false])
        else:
            defined[node] = _all(defined[operand] for operand in node.operands)
    return defined[value]
