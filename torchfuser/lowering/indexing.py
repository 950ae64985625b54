"""Reads at positions that come from data, and the scatters that are only a selection."""

from collections.abc import Sequence
from typing import Any

import torch

from torchfuser.ir.expr import TRUE, Expr, below, cast, position, size_value, where
from torchfuser.ir.index import ZERO, Index, Lookup, guarded
from torchfuser.ir.sizes import Size
from torchfuser.ir.tensor import Coordinates, View
from torchfuser.lowering.registry import Op, Unsupported, aten, canonical_dim, lowers, replaced

MOST_SCATTERED = 8  # per row: each costs a comparison for every element of the result


def lookup(op: Op, indices: View, at: Coordinates, size: Size, *, wraps: bool = False) -> Index:
    if size == 0:
        raise Unsupported("it indexes a dimension with no elements")
    value = op.read(indices, at, torch.int64)
    return Lookup(where(value < 0, value + size_value(size), value) if wraps else value, size).index


@lowers(aten.embedding.default)
def embedding(op: Op, table: View, ids: View, *_gradient_options: Any) -> View:
    return op.result(lambda at: table.at([lookup(op, ids, at[:-1], table.shape[0]), at[-1]]))


@lowers(aten.gather.default)
def gather(op: Op, x: View, dim: int, indices: View, *, sparse_grad: bool = False) -> View:
    dim, x = canonical_dim(dim, len(x.shape)), _at_least_1d(x)
    return op.result(lambda at: x.at(replaced(at, dim, lookup(op, indices, at, x.shape[dim]))))


@lowers(aten.index_select.default)
def index_select(op: Op, x: View, dim: int, indices: View) -> View:
    dim, x = canonical_dim(dim, len(x.shape)), _at_least_1d(x)
    return op.result(lambda at: x.at(replaced(at, dim, lookup(op, indices, at[dim : dim + 1] or [ZERO], x.shape[dim]))))


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(op: Op, x: View, indices: Sequence[View | None]) -> View:
    chosen = {dim: view for dim, view in enumerate(indices) if view is not None}
    if any(view.dtype in (torch.bool, torch.uint8) for view in chosen.values()):
        raise Unsupported("the size of its result depends on data")
    rank = max(len(view.shape) for view in chosen.values())
    # As in NumPy, the indices' dimensions stand in place if the indices are adjacent, and else come first.
    first = min(chosen) if max(chosen) - min(chosen) + 1 == len(chosen) else 0

    def element(at: Coordinates) -> Expr:
        shared, others = at[first : first + rank], iter([*at[:first], *at[first + rank :]])
        return x.at(
            [
                lookup(op, chosen[dim], shared, size, wraps=True) if dim in chosen else next(others)
                for dim, size in enumerate(x.shape)
            ]
        )

    return op.result(element)


@lowers(aten.scatter.value, aten.scatter.src)
def scatter(op: Op, x: View, dim: int, indices: View, source: Any) -> View:
    """With few indices per row, as in a one-hot, each element can ask whether it is hit."""
    dim = canonical_dim(dim, len(x.shape))
    if not x.shape or len(indices.shape) != len(x.shape) or 0 in indices.shape:
        raise Unsupported("its operands differ in rank or have no elements")
    if type(indices.shape[dim]) is not int or indices.shape[dim] > MOST_SCATTERED:
        raise Unsupported(f"it scatters more than {MOST_SCATTERED} elements into a row")

    def element(at: Coordinates) -> Expr:
        covered = TRUE
        for other, size in enumerate(indices.shape):
            covered = covered if other == dim else covered & below(at[other], size)
        row, value = [guarded(i, size) for i, size in zip(at, indices.shape)], x.at(at)
        for number in range(indices.shape[dim]):
            source_at = replaced(row, dim, ZERO + number)
            hit = position(at[dim]).eq(position(lookup(op, indices, source_at, x.shape[dim])))
            value = where(covered & hit, cast(op.read(source, source_at), op.dtype), value)
        return value

    return op.result(element)


def _at_least_1d(x: View) -> View:
    return x if x.shape else View(x.tensor, (1,), (1,), x.offset)
