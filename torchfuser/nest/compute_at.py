"""computeAt: decides where in the loop nest each value is computed.

A value goes into a loop only if it changes from one iteration to the next, so invariants are
hoisted, and one loop stands inside another only if its result changes there. A value that is needed
on both sides of a reduction stays in registers if the row is held, and is computed again, from
reloaded inputs, in each loop that needs it if the row is not.
"""

from collections.abc import Sequence
from functools import cache
from math import prod

from torchfuser.ir.expr import Load, Reduce
from torchfuser.ir.fusion import Refusal
from torchfuser.ir.index import Axis
from torchfuser.ir.nest import Carry, Dot, Fold, Loop, Predicates, Received, Statement, Store, Tiling, needs
from torchfuser.ir.node import Node, postorder

EARLY_LOAD_BUDGET = 8  # elements per thread, up to which all loads are issued before any reduction


def compute_at(tiling: Tiling, predicates: Predicates) -> list[Statement]:
    return _Placer(tiling, predicates).build()


class _Placer:
    def __init__(self, tiling: Tiling, predicates: Predicates) -> None:
        self.tiling = tiling
        self.needs = cache(lambda node: tuple(needs(node, tiling, predicates)))
        self.nodes = postorder(tiling.stores, operands=self.needs)
        # A product of a vector is bound by the latency of its loads, so none may wait for a norm.
        multiplies_vector = tiling.is_product and not any(isinstance(node, Dot) for node in self.nodes)
        self.loads_early = multiplies_vector or tiling.tile_elements // tiling.threads <= EARLY_LOAD_BUDGET
        self.changes_along: dict[Node, frozenset[Axis]] = {}  # the loops between whose iterations a node differs
        self.loops_before: dict[Node, int] = {}
        self.reductions_before: dict[Node, int] = {}
        starts: dict[Node, frozenset[Axis]] = {binding.lanes: frozenset([binding.axis]) for binding in tiling.looped}
        for node in self.nodes:
            operands = self.needs(node)
            along = starts.get(node, frozenset()).union(*[self.changes_along[operand] for operand in operands])
            if isinstance(node, Carry):
                along = frozenset([node.along]).union(*[starts.get(axis, ()) for axis in node.spans])
            elif isinstance(node, Fold):
                along -= {node.along}
            self.changes_along[node] = along
            self.loops_before[node] = _count_on_longest_path(Fold, node, operands, self.loops_before)
            self.reductions_before[node] = _count_on_longest_path(Reduce, node, operands, self.reductions_before)

    def build(self) -> list[Statement]:
        outermost = (node for node in self.nodes if isinstance(node, Fold) and not self.changes_along[node])
        passes: dict[tuple[int, Fold], list[Store]] = {(self.loops_before[fold], fold): [] for fold in outermost}
        looped = {store: self.loops_before[store] + 1 for store in self.tiling.stores if self.changes_along[store]}
        count = max([*(number for number, _ in passes), *looped.values()], default=0)
        for store, number in looped.items():
            if len(self.changes_along[store]) > 1:
                raise Refusal(f"{store.tensor} would be written inside two loops")
            (along,), number = self.changes_along[store], count if _overwrites_input(store) else number
            fold = next(
                (fold for at, fold in passes if at == number and fold.along is along), Fold(along, (), (), None, None)
            )
            self.changes_along[fold] = frozenset()
            passes.setdefault((number, fold), []).append(store)

        early = self._ordered(self._small_loads(), set())
        body: list[Statement] = [*early]
        placed = set(early)
        for (_, fold), stores in sorted(passes.items(), key=lambda item: item[0][0]):
            body += self._loop(fold, stores, placed, frozenset())
        return body + self._statements([s for s in self.tiling.stores if s not in looped], placed, frozenset())

    def _small_loads(self) -> list[Node]:
        """Of a product's epilogue. Issued before its loops, they have arrived when those end."""
        tiling = self.tiling
        is_small = lambda load: prod(tiling.tile_of(load.axes).values()) <= EARLY_LOAD_BUDGET * tiling.threads
        loads = [node for node in self.nodes if isinstance(node, Load)] if tiling.is_product and tiling.looped else []
        return [
            load for load in loads if not self.changes_along[load] and not self.loops_before[load] and is_small(load)
        ]

    def _statements(self, roots: Sequence[Node], placed: set[Node], around: frozenset[Axis]) -> list[Statement]:
        """All that some roots need and that is not yet placed, inside loops over the axes `around`."""
        body: list[Statement] = []
        for node in postorder(roots, placed, lambda node: () if isinstance(node, Fold) else self.needs(node)):
            if isinstance(node, Fold) and node not in placed:
                body += self._loop(node, (), placed, around)
        return [*body, *self._ordered(roots, placed)]

    def _loop(self, fold: Fold, stores: Sequence[Store], placed: set[Node], around: frozenset[Axis]) -> list[Statement]:
        """A loop, after what is hoisted out of it. Those statements are added to `placed`."""
        along = fold.along
        before = self._statements(fold.before, placed, around)
        node_of = lambda statement: statement.fold if isinstance(statement, Loop) else statement
        placed.update(map(node_of, before))
        inside = {node for node in placed if along not in self.changes_along[node]}
        statements = self._statements([*fold.updates, *stores], inside, around | {along})
        if along in around and self.changes_along[fold]:
            raise Refusal(f"a loop over {along.name} would stand inside another")
        hoisted = [statement for statement in statements if along not in self.changes_along[node_of(statement)]]
        body = [statement for statement in statements if along in self.changes_along[node_of(statement)]]
        placed.update(map(node_of, hoisted), [fold])
        return [*before, *hoisted, Loop(self.tiling.binding_of[along], fold, body)]

    def _ordered(self, roots: Sequence[Node], placed: set[Node]) -> list[Node]:
        """Stage by stage: a stage's loads together, then its arithmetic, its stores, and the reductions that end it."""
        cone = postorder(roots, placed, self.needs)
        last = [root for root in roots if _overwrites_input(root)]
        stages: dict[int, list[Node]] = {}
        for node in roots:
            if node not in last and not isinstance(node, Reduce):
                stages.setdefault(self.reductions_before[node], []).append(node)
        for node in [*roots, *cone]:
            if isinstance(node, Reduce):  # it counts itself, but ends the stage before
                stages.setdefault(self.reductions_before[node] - 1, []).append(node)

        early: Sequence[Node] = []
        if self.loads_early:
            early = [node for node in cone if isinstance(node, Load) and not self.reductions_before[node]]
        order: list[Node] = []
        seen = set(placed)
        for targets in [early, *(stages[number] for number in sorted(stages)), last]:
            pending = postorder(targets, seen, self.needs)
            loads = [node for node in pending if isinstance(node, Load)]
            if self.tiling.resident:  # all that a wait makes visible is fetched in one trip to the L2
                loads += [node for node in cone if isinstance(node, Received) and node.wait in pending]
            values = [node for node in pending if not isinstance(node, Store) and node not in targets]
            stage = postorder([*loads, *values, *targets], seen, self.needs)
            order += stage
            seen.update(stage)
        return order


def _count_on_longest_path(kind: type, node: Node, operands: Sequence[Node], counts: dict[Node, int]) -> int:
    """The most nodes of a kind on any path to a node, itself included, given those counts for its operands."""
    before = max([counts[operand] for operand in operands], default=0)
    return before + 1 if isinstance(node, kind) else before


def _overwrites_input(node: Node) -> bool:
    return isinstance(node, Store) and node.tensor.body is None
