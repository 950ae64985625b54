"""A second copy of a block's statements, for the blocks that touch neither end of a long ragged axis.

There the edge's masks are known, and testing every lane would cost as much as the arithmetic.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from torchfuser.ir.expr import FALSE, Apply, Expr, Load, apply
from torchfuser.ir.index import ZERO
from torchfuser.ir.nest import Binding, Interior, Lanes, LoopNest, Store, needs
from torchfuser.ir.node import Node, postorder
from torchfuser.ir.target import Example

FEWEST_BLOCKS = 4  # along a shorter axis, the blocks at the ends are too large a share for a copy to pay


def interior_binding(nest: LoopNest, example: Example) -> Binding | None:
    """The axis whose inner blocks get a copy. Under a branch, loads could not be prefetched."""
    tiling = nest.tiling
    binding = next(
        (binding for binding in (*tiling.looped, *tiling.bindings) if binding.looped or binding.window), None
    )
    if binding is None or not binding.ragged or not binding.fast or tiling.stages > 1 or tiling.is_product:
        return None
    if tiling.resident:  # what it holds across a wait leaves no registers for a second copy's addresses
        return None
    if not binding.looped and tiling.tile_elements == binding.block:  # whole warps skip the edges of a single row
        return None
    masks_lanes = binding.window or any(isinstance(node, Lanes) for node in nest.predicates.conditions)
    return binding if masks_lanes and example.estimate(binding.axis.extent) >= FEWEST_BLOCKS * binding.block else None


def interior_of(nest: LoopNest, binding: Binding, body: Sequence[Node], results: Collection[Node]) -> Interior:
    """The copy of a body that makes its stores and `results`."""
    known = nest.predicates.inside[binding.axis]

    def settled(mask: Expr) -> Expr:
        if isinstance(mask, Apply) and mask.op in ("and", "or", "not"):
            return apply(mask.op, *map(settled, mask.args))
        return known.get(mask, mask)

    predicates = replace(
        nest.predicates,
        transfers={
            access: tuple(
                replace(transfer, mask=mask)
                for transfer in transfers
                if (mask := settled(transfer.mask)) is not FALSE or isinstance(access, Load)
            )
            for access, transfers in nest.predicates.transfers.items()
        },
        conditions={node: settled(condition) for node, condition in nest.predicates.conditions.items()},
    )
    operands = lambda node: needs(node, nest.tiling, predicates)
    own = set(body)
    outside = {operand for node in body for operand in needs(node, nest.tiling, nest.predicates)}.union(results) - own
    needed = set(postorder([*results, *(node for node in body if isinstance(node, Store))], outside, operands))
    statements = postorder([node for node in body if node in needed], outside, operands)

    window = binding.window
    margin_after = window.width if window else 0
    margin_before = window.width if window and window.shift is not ZERO else 0
    return Interior(binding, margin_before, margin_after, predicates, statements)
