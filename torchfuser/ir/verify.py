"""Checks the invariants of a loop nest, so that a faulty pass is an error and not a wrong kernel."""

from collections.abc import Collection, Sequence

import torch

from torchfuser.errors import CompilerBug
from torchfuser.ir.expr import PACKED_OPS, Apply, Load, Reduce, compute_dtype
from torchfuser.ir.index import Axis
from torchfuser.ir.nest import (
    Carry,
    Dot,
    Final,
    Interior,
    Lanes,
    Loop,
    LoopNest,
    Policy,
    Received,
    Statement,
    Store,
    Wait,
    needs,
    nodes_in,
)
from torchfuser.ir.node import Node, nodes_of
from torchfuser.ir.scan import Scan, Sort
from torchfuser.ir.sizes import product


def verify(nest: LoopNest) -> None:
    _verify_body(nest, nest.body, set(), ())
    stores = [node for node in nest.nodes() if isinstance(node, Store)]
    _require(sorted(map(id, stores)) == sorted(map(id, nest.tiling.stores)), nest, "a store is lost or repeated")
    for prefetch in nest.overlap.prefetches if nest.overlap else ():
        known = {prefetch.request, *(binding.part for binding in nest.tiling.bindings)}
        is_known = prefetch.offset.axes <= known and not nodes_of(Load, [prefetch.offset])
        _require(is_known, nest, "a prefetch needs a value that is known only after the wait")
    if nest.interior:
        _require(not nest.loops, nest, "a loop is missing from the interior copy")
        _verify_interior(nest, nest.interior, list(nest.nodes()), (), set())


def _require(condition: object, nest: LoopNest, problem: str) -> None:
    if not condition:
        raise CompilerBug(f"invalid {nest.tiling.scheduler} loop nest for {nest.writes}: {problem}")


def _verify_body(nest: LoopNest, body: Sequence[Statement], defined: set[Node], loops: Sequence[Loop]) -> None:
    """`loops` are those around it."""
    for statement in body:
        if isinstance(statement, Loop):
            _verify_loop(nest, statement, defined, loops)
            defined.add(statement.fold)
        else:
            _verify_node(nest, statement, defined, loops)


def _verify_loop(nest: LoopNest, loop: Loop, outside: set[Node], around: Sequence[Loop]) -> None:
    require = lambda condition, problem: _require(condition, nest, problem)
    require(all(other.binding is not loop.binding for other in around), "a loop is inside one over the same axis")
    require(outside.issuperset(loop.fold.before), "a loop comes before its bounds")
    defined = set(outside)
    _verify_body(nest, loop.body, defined, [*around, loop])
    for carry, update in loop.updates.items():
        require(update in defined, f"the update of {carry.name} is not computed")
        require((update.dtype, update.axes) == (carry.dtype, carry.axes), f"{carry.name} changes its type")
    if loop.backwards:
        require(not any(isinstance(node, Scan) for node in loop.body), "the loop of a scan runs backwards")
        require(loop.binding.programs == 1, "a loop that programs share runs backwards")
    if loop.interior:
        _verify_interior(nest, loop.interior, list(nodes_in(loop.body)), loop.updates.values(), outside)


def _verify_interior(
    nest: LoopNest, interior: Interior, body: Sequence[Node], updates: Collection[Node], outside: set[Node]
) -> None:
    require = lambda condition, problem: _require(condition, nest, f"in the interior copy, {problem}")
    defined = set(outside)
    for node in interior.body:
        operands = needs(node, nest.tiling, interior.predicates)
        require(defined.issuperset(operands), f"a {type(node).__name__} comes before its operands")
        defined.add(node)
    stores = [node for node in body if isinstance(node, Store)]
    require(defined.issuperset([*stores, *updates]), "a store or an update is lost")


def _verify_node(nest: LoopNest, node: Node, defined: set[Node], loops: Sequence[Loop]) -> None:
    tiling, predicates = nest.tiling, nest.predicates
    require = lambda condition, problem: _require(condition, nest, problem)
    require(defined.issuperset(needs(node, tiling, predicates)), f"a {type(node).__name__} comes before its operands")
    defined.add(node)
    match node:
        case Axis():
            binding = tiling.binding_of.get(node)
            require(binding or any(node is b.part for b in tiling.bindings), f"the axis {node.name} is not bound")
            if binding and binding.looped:
                require(any(loop.binding is binding for loop in loops), f"{node.name} is used outside its loop")
        case Carry():
            require(any(node in loop.updates for loop in loops), f"{node.name} is used outside its loop")
        case Apply(op="where"):
            require([arg.dtype for arg in node.args] == [torch.bool, node.dtype, node.dtype], "where mixes dtypes")
        case Apply() if node.op not in ("cast", "bitcast", "random_word", *PACKED_OPS):
            dtype = node.args[0].dtype
            require(all(arg.dtype == dtype for arg in node.args), f"{node.op} mixes dtypes")
            require(compute_dtype(dtype) == dtype, f"{node.op} computes in {dtype}")
        case Reduce():
            masked = isinstance(node.value, Lanes) or _from_carries(node.value, node.over)
            require(masked and len(node.over) == 1, "a reduction may see invalid lanes")
        case Dot():
            left, right = (tiling.tile_of(operand.axes) for operand in (node.left, node.right))
            require(len(left) == len(right) == 2 and len(left | right) == 3, "a product's operand is no matrix")
            require(node.left.dtype == node.right.dtype, "a product mixes dtypes")
        case Scan():
            require(all(isinstance(value, Lanes) for value in node.values), "a scan may see invalid lanes")
            require(not node.backwards, "a scan runs backwards")
        case Sort():
            bindings = [tiling.binding_of[axis] for axis in node.over | node.position.axes]
            whole = all(binding.programs == 1 and not binding.looped for binding in bindings)
            require(isinstance(node.key, Lanes) and whole, "a sort may see invalid lanes, or only part of its row")
        case Wait():
            _verify_wait(nest, node, loops)
        case Received():
            require(any(s.tensor is node.tensor for s in node.wait.stores), f"{node.tensor} follows another's wait")
        case Load():
            published = (store.tensor for wait in tiling.waits for store in wait.stores)
            require(node.tensor not in published, f"{node.tensor} is loaded with no wait for its writers")
            require(node.offset not in predicates.partial, "an offset depends on a partial result")
        case Store():
            covered, shared = node.offset.axes, predicates.shared.get(node, ())
            require(node.value.dtype == node.tensor.dtype, f"{node.tensor} is given another dtype")
            implied = {binding.part for binding in tiling.bindings if binding.axis in covered}
            require(
                node.value.axes <= covered | implied, f"lanes write different values to one element of {node.tensor}"
            )
            if node.tensor in nest.reads:
                policy = (loops[-1] if loops else nest).policies.get(node, Policy())
                require(policy.after_barrier, f"{node.tensor} is overwritten with no barrier after its loads")
            for binding in tiling.bindings:
                if binding.axis in predicates.partial.get(node, ()):
                    require(binding.part in covered, f"a partial result is stored in {node.tensor} as if complete")
                own = binding.programs == 1 or binding.axis in covered or binding.part in covered
                require(own or binding in shared, f"several programs write one element of {node.tensor}")


def _verify_wait(nest: LoopNest, wait: Wait, loops: Sequence[Loop]) -> None:
    require = lambda condition, problem: _require(condition, nest, problem)
    tiling = nest.tiling
    require(tiling.resident and type(tiling.programs) is int, "programs wait that may not all be resident")
    require(not nest.overlap, "programs wait for each other in a launch that starts early")
    team = [binding for binding in tiling.bindings if binding.programs != 1 and binding.part not in wait.offset.axes]
    require(product(binding.programs for binding in team) == wait.team, "a wait is for more or fewer than arrive")
    for loop in loops:
        is_even = loop.binding not in team and not loop.binding.open_ended and not loop.fold.stretch
        require(is_even, "the programs of a team may wait a different number of times")
    for store in wait.stores:
        shared = nest.predicates.shared.get(store, ())
        require(all(binding in team for binding in shared), f"{store.tensor} is written by another team")


def _from_carries(node: Node, over: frozenset[Axis]) -> bool:
    """Whether a value has lanes along some axes only through carries, which hold the identity where invalid."""
    if isinstance(node, Final) or over.isdisjoint(node.axes):
        return True
    return isinstance(node, Apply) and all(_from_carries(arg, over) for arg in node.args)
