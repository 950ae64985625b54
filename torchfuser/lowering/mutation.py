"""Writes into the memory of a graph's input.

Each is a staged value and a store. They share a kernel when no other program reads what is overwritten.
"""

from dataclasses import replace
from typing import Any

from torchfuser.ir.expr import cast
from torchfuser.ir.index import dense_strides, strides_nest
from torchfuser.ir.sizes import product
from torchfuser.ir.tensor import View, coordinates_of
from torchfuser.lowering.registry import Layout, Op, Unsupported, aten, lowers

# The scatters that ATen computes by cloning their first operand, each with the form that does not.
IN_PLACE: dict[Any, Any] = {
    getattr(getattr(aten, name), overload): getattr(getattr(aten, f"{name}_"), overload)
    for name, overloads in {
        "index_put": ["default"],
        "index_copy": ["default"],
        "index_add": ["default"],
        "index_reduce": ["default"],
        "index_fill": ["int_Scalar", "int_Tensor"],
        "scatter": ["src", "value", "reduce", "value_reduce"],
        "scatter_add": ["default"],
        "scatter_reduce": ["two"],
        "masked_scatter": ["default"],
        "put": ["default"],
    }.items()
    for overload in overloads
}
WRITES = frozenset([aten.copy_.default, *IN_PLACE.values()])  # each returns the operand that it has changed


def same_memory(tensor: Any) -> Any:
    """Stands in a graph where a scatter stood whose elements have been written in place."""
    return tensor


@lowers(aten.copy_.default)
def copy_into(op: Op, target: View, source: Any, non_blocking: bool = False) -> View:
    return _write(op, target, target, source)


def _write(op: Op, operand: View, target: View, source: Any) -> View:
    if operand.tensor.body is not None or not strides_nest(operand.tensor.shape, operand.tensor.strides):
        raise Unsupported("the elements that it writes may overlap in memory")
    if product(target.shape) != 0:
        op.layouts = [Layout(target.dtype, target.shape, dense_strides(target.shape, target.strides))]
        staged = op.result(lambda at: cast(op.read(source, at), op.dtype))
        body = staged.at(coordinates_of(target.shape))
        op.tensors.append(replace(staged.tensor, name=f"{op.node.name}__write", body=body, destination=target))
    return operand
