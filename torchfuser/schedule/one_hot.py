"""Sums that need no loop, since all terms but one are equal: the row sums of a one-hot gradient."""

from torchfuser.ir.expr import FALSE, TRUE, Apply, Const, Expr, Reduce, position, size_value, where
from torchfuser.ir.node import Node, Rewriter, nodes_of


def closed_form(node: Node) -> Node:
    """Of a sum whose terms depend on their place only through `place == target`. Any other node is kept."""
    if not isinstance(node, Reduce) or node.op != "sum" or len(node.over) != 1:
        return node
    (axis,) = node.over
    place = position(axis.index)
    tests = [test for test in nodes_of(Apply, [node.value]) if test.op == "eq" and place in test.args]
    if len(tests) != 1:
        return node
    target: Expr = tests[0].args[tests[0].args[0] is place]
    hit, miss = (Rewriter({tests[0]: outcome})(node.value) for outcome in (TRUE, FALSE))
    if axis in target.axes | hit.axes | miss.axes:
        return node
    one = where((target >= 0) & (target < size_value(axis.extent)), hit, miss)
    if isinstance(miss, Const) and miss.value == 0:
        return one + 0  # a sum is never -0.0
    return one + miss * (axis.extent - 1) if type(axis.extent) is int else node
