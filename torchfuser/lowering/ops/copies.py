"""Ops that move elements without computing: casts, cat, pad, and writes into part of a copy."""

import sys
from collections.abc import Sequence
from typing import Any

from torchfuser.ir.expr import TRUE, Expr, below, cast, where, within
from torchfuser.ir.index import Index, dense_strides, guarded, strides_nest
from torchfuser.ir.reasons import Code
from torchfuser.ir.sizes import Size, last_offset, less, magnitude, nonnegative, product, tidy
from torchfuser.ir.tensor import Coordinates, View
from torchfuser.lowering.registry import (
    Op,
    Unsupported,
    at_most_rank,
    aten,
    canonical_dim,
    lowers,
    prims,
    replaced,
    static,
)

MOST_CAT_INPUTS = 256  # each is a pointer of 8 bytes, and all of a kernel's arguments must fit in 4 KB


def _moved(op: Op, source: Any, at: Coordinates) -> Expr:
    """An element in the result's dtype. One that already has it is never widened, and keeps its bits."""
    return cast(op.read(source, at), op.dtype)


@lowers(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default, prims.convert_element_type.default)
def clone(op: Op, x: View, *_dtype: Any, **_options: Any) -> View:
    return op.result(lambda at: _moved(op, x, at))


@lowers(aten.copy.default)
def copy(op: Op, _overwritten: View, source: Any, non_blocking: bool = False) -> View:
    if isinstance(source, View):
        source = at_most_rank(source, len(op.shape))
    return op.result(lambda at: _moved(op, source, at))


@lowers(aten.flip.default)
def flip(op: Op, x: View, dims: Sequence[int]) -> View:
    flipped = {canonical_dim(dim, len(x.shape)) for dim in dims}
    return op.result(lambda at: x.at([i * -1 + (x.shape[d] - 1) if d in flipped else i for d, i in enumerate(at)]))


@lowers(aten.roll.default)
def roll(op: Op, x: View, shifts: Sequence[int], dims: Sequence[int] = ()) -> View:
    """Tracing leaves only the rolls by fixed shifts along fixed sizes."""

    def element(at: Coordinates) -> Expr:
        for shift, dim in zip(shifts, dims):
            dim = canonical_dim(dim, len(x.shape))
            size = static(x.shape[dim], "size")
            at = replaced(at, dim, (at[dim] + -static(shift, "shift") % size) % size)
        return x.at(at)

    if len(shifts) != len(dims) or not x.shape or product(x.shape) == 0:
        raise Unsupported("it is empty, or rolls all its elements as one row")
    return op.result(element)


@lowers(aten.repeat.default)
def repeat(op: Op, x: View, _repeats: Sequence[Size]) -> View:
    return op.result(lambda at: x.at([i % size for i, size in zip(at[len(at) - len(x.shape) :], x.shape)]))


@lowers(aten.cat.default)
def cat(op: Op, inputs: Sequence[View], dim: int = 0) -> View:
    dim = canonical_dim(dim, len(op.shape))
    pieces = [x for x in inputs if product(x.shape) != 0]
    if len(pieces) > MOST_CAT_INPUTS:
        raise Unsupported(f"it has more than {MOST_CAT_INPUTS} inputs")

    def choose(at: Coordinates, start: Size, among: Sequence[View]) -> Expr:
        if len(among) == 1:
            return _moved(op, among[0], replaced(at, dim, guarded(at[dim] - start, among[0].shape[dim])))
        first, second = among[: len(among) // 2], among[len(among) // 2 :]
        middle = tidy(start + sum(x.shape[dim] for x in first))
        return where(below(at[dim], middle), choose(at, start, first), choose(at, middle, second))

    return op.result(lambda at: choose(at, 0, pieces))


def _inset(op: Op, inner: View, starts: Sequence[Size], at: Coordinates, around: Expr) -> Expr:
    """The element of `inner` if it has one at these coordinates, when placed at `starts`; else `around`."""
    if product(inner.shape) == 0:
        return around
    inside = TRUE
    for index, start, size in zip(at, starts, inner.shape):
        inside = inside & within(index - start, size)
    coordinates = [guarded(index - start, size) for index, start, size in zip(at, starts, inner.shape)]
    return where(inside, _moved(op, inner, coordinates), around)


@lowers(aten.constant_pad_nd.default)
def constant_pad(op: Op, x: View, padding: Sequence[Size], value: Any = 0) -> View:
    starts = [0] * (len(x.shape) - len(padding) // 2) + list(reversed(padding[::2]))
    return op.result(lambda at: _inset(op, x, starts, at, _moved(op, value, at)))


@lowers(aten.slice_scatter.default)
def slice_scatter(
    op: Op, x: View, source: View, dim: int = 0, start: Any = None, end: Any = None, step: Size = 1
) -> View:
    dim = canonical_dim(dim, len(x.shape))
    first = _slice_start(start or 0, end, step, x.shape[dim], source.shape[dim])
    span = tidy((source.shape[dim] - 1) * step + 1)

    def element(at: Coordinates) -> Expr:
        if product(source.shape) == 0:
            return x.at(at)
        distance = guarded(at[dim] - first, span)
        written = within(at[dim] - first, span) & below(distance % step, 1)
        return where(written, _moved(op, source, replaced(at, dim, distance // step)), x.at(at))

    if x.shape != op.shape or source.shape != tuple(replaced(x.shape, dim, source.shape[dim])):
        raise Unsupported("it broadcasts its source")
    return op.result(element)


@lowers(aten.select_scatter.default)
def select_scatter(op: Op, x: View, source: View, dim: int, index: Size) -> View:
    dim = canonical_dim(dim, len(x.shape))
    chosen = _from_front(index, x.shape[dim])
    return op.result(lambda at: where(within(at[dim] - chosen, 1), _moved(op, source, replaced(at, dim)), x.at(at)))


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(op: Op, x: View, source: View, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    offset = static(offset, "offset")
    row, column = canonical_dim(dim1, len(x.shape)), canonical_dim(dim2, len(x.shape))

    def element(at: Coordinates) -> Expr:
        if product(source.shape) == 0:
            return x.at(at)
        others = [index for dim, index in enumerate(at) if dim not in (row, column)]
        along = guarded(at[row] if offset >= 0 else at[column], source.shape[-1])
        return where(within(at[column] - at[row] - offset, 1), _moved(op, source, [*others, along]), x.at(at))

    return op.result(element)


def _from_front(index: Size, size: Size) -> Size:
    if not nonnegative(index) and not less(index, 0):
        raise Unsupported("the sign of its index depends on a dynamic size")
    return index if nonnegative(index) else tidy(index + size)


def _slice_start(start: Size, end: Size | None, step: Size, size: Size, length: Size) -> Size:
    """A negative start is clamped to the front. Where sizes do not say whether it is, the slice's end places it."""
    if nonnegative(start) or (less(start, 0) and nonnegative(tidy(start + size))):
        return _from_front(start, size)
    if less(start + size, 0):
        return 0
    if step == 1 and (end is None or end == sys.maxsize or less(end, 0)):
        return tidy((size if end in (None, sys.maxsize) else size + end) - length)
    raise Unsupported("where its slice starts depends on a dynamic size")


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(op: Op, x: View, source: View, shape: Any, strides: Any, offset: Size | None = None) -> View:
    layout = op.layouts[0]
    whole_storage = x.tensor.body is not None and x.offset == 0 and product(x.shape) == product(x.tensor.shape)
    if not whole_storage or layout.strides != x.strides or op.node.meta["val"].storage_offset() != 0:
        raise Unsupported("it addresses storage that may lie outside its operand")
    if not strides_nest(shape, strides) or product(shape) == 0 or x.strides != dense_strides(x.shape, x.strides):
        raise Unsupported("the elements that it writes may overlap in memory", Code.OVERLAPPING_WRITE)
    span = tidy(1 + last_offset(shape, strides))

    def element(at: Coordinates) -> Expr:
        distance = x.offset_at(at) - (offset or 0)
        written, rest = within(distance, span), guarded(distance, span)
        coordinates: list[Index] = [rest * 0] * len(shape)
        for dim in sorted(range(len(shape)), key=lambda dim: -magnitude(strides[dim])):
            if shape[dim] != 1:
                index, rest = rest // strides[dim], rest % strides[dim]
                written, coordinates[dim] = written & below(index, shape[dim]), guarded(index, shape[dim])
        return where(written & below(rest, 1), _moved(op, source, coordinates), x.at(at))

    return op.result(element)
