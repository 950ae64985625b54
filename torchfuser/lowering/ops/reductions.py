"""Reductions. The IR has sum, prod, max and min, and for variances mean and squares. An arg reduction is a pair."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node

from torchfuser.ir.expr import Expr, apply, cast, compute_dtype, identity, position, size_value, where, widen
from torchfuser.ir.index import ZERO, flatten
from torchfuser.ir.sizes import Size, product
from torchfuser.ir.tensor import Coordinates, View
from torchfuser.lowering.fx_views import is_view
from torchfuser.lowering.ops.pointwise import absolute, is_nan
from torchfuser.lowering.products import MOST_WRITTEN_OUT
from torchfuser.lowering.registry import Element, Op, aten, canonical_dim, lowers, static

Dims: TypeAlias = Sequence[int] | int | None

MOST_TINY_ELEMENTS = 1 << 16
MOST_FOLLOWED = 16  # ops after a tiny sum


class Reduction:
    """The dimensions of one op's input that it reduces, and the way from its result to theirs."""

    def __init__(self, op: Op, x: View, dims: Dims, *, empty_means_all: bool = True) -> None:
        rank = len(x.shape)
        listed = [dims] if isinstance(dims, int) else dims
        if listed is None or (not listed and empty_means_all):
            listed = range(rank)
        self.op, self.x = op, x
        self.dims = sorted({canonical_dim(dim, rank) for dim in listed}) if rank else []
        self.count: Size = product(x.shape[dim] for dim in self.dims)

    def of(self, kind: str, element: Element) -> Element:
        """The reduced value, at the input's coordinates."""
        if self.count == 0:
            return lambda at: identity(kind, element(at).dtype)
        return self.op.reduce(kind, self.x, self.dims, element).at

    def is_tiny(self) -> bool:
        """Of few terms, in a tensor so small that a kernel of its own would cost only its launch."""
        elements = product(self.x.shape)
        is_short = type(self.count) is int and 1 < self.count <= MOST_WRITTEN_OUT
        return is_short and type(elements) is int and 0 < elements <= MOST_TINY_ELEMENTS

    def written_out(self, element: Element) -> Element:
        """Their sum as a formula, which the kernel of a norm can then take in."""

        def total(at: Coordinates) -> Expr:
            sizes = enumerate(self.x.shape)
            ranges = [[ZERO + n for n in range(size)] if dim in self.dims else [at[dim]] for dim, size in sizes]
            return sum(map(element, itertools.product(*ranges)), identity("sum", element(at).dtype))

        return total

    def result(self, element: Element, which: int = 0) -> View:
        def at_input(at: Coordinates) -> Expr:
            if len(at) == len(self.x.shape):
                return element(at)
            kept = iter(at)
            return element([ZERO if dim in self.dims else next(kept) for dim in range(len(self.x.shape))])

        return self.op.result(at_input, which)

    def mean_of(self, element: Element) -> Element:
        total = self.of("sum", element)
        return lambda at: total(at) / cast(size_value(self.count), total(at).dtype)


def _goes_into_norm(node: Node) -> bool:
    """Through a few elementwise ops. Any other sum may share the kernel of the reductions before it or beside it."""
    reached = [node]
    for each in itertools.islice(reached, MOST_FOLLOWED):
        for user in each.users:
            if user.target in (aten.mean.dim, aten.var_mean.correction):
                return True
            keeps_elements = torch.Tag.pointwise in getattr(user.target, "tags", ()) or is_view(user)
            if (keeps_elements or user.target is aten._to_copy.default) and _numel(user) == _numel(node):
                reached.append(user)
    return False


def _numel(node: Node) -> int | None:
    value = node.meta.get("val")
    return value.numel() if isinstance(value, torch.Tensor) and type(value.numel()) is int else None


def accumulated(value: Expr) -> Expr:
    """Triton reduces nothing narrower than 32 bits."""
    return widen(value) if value.dtype.is_floating_point or value.dtype.itemsize >= 4 else cast(value, torch.int32)


def _register(kind: str, *ops: Any, logical: bool = False) -> None:
    @lowers(*ops)
    def lower(op: Op, x: View, dim: Dims = None, keepdim: bool = False, **_dtype: Any) -> View:
        reduction = Reduction(op, x, dim, empty_means_all=not logical)
        if not logical and op.dtype != torch.bool:
            element = lambda at: accumulated(op.read(x, at))
            is_formula = kind == "sum" and reduction.is_tiny() and _goes_into_norm(op.node)
            return reduction.result(reduction.written_out(element) if is_formula else reduction.of(kind, element))
        any_or_all = "max" if kind in ("sum", "max") else "min"  # a count could wrap around to false
        extreme = reduction.of(any_or_all, lambda at: accumulated(op.read(x, at, torch.bool)))
        return reduction.result(lambda at: extreme(at) > 0)


_register("sum", aten.sum.default, aten.sum.dim_IntList)
_register("prod", aten.prod.default, aten.prod.dim_int)
_register("max", aten.amax.default, aten.max.default)
_register("min", aten.amin.default, aten.min.default)
_register("max", aten.any.default, aten.any.dim, aten.any.dims, logical=True)
_register("min", aten.all.default, aten.all.dim, aten.all.dims, logical=True)


@lowers(aten.mean.default, aten.mean.dim)
def mean(op: Op, x: View, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> View:
    reduction = Reduction(op, x, dim)
    element = lambda at: op.read(x, at, compute_dtype(op.dtype))
    count = reduction.count
    if op.device.type == "cuda" and type(count) is int and count:  # as eager's kernel does
        total = reduction.of("sum", element)
        return reduction.result(lambda at: total(at) * (1 / count))
    return reduction.result(reduction.mean_of(element))


def _moments(op: Op, x: View, dim: Dims, correction: float | None) -> tuple[Reduction, Element, Element]:
    """The variance and the mean. How a row is walked for them is up to its schedule (see algebra/moments.py)."""
    reduction = Reduction(op, x, dim)
    element = lambda at: op.read(x, at)
    if reduction.count in (0, 1):
        average = reduction.mean_of(element)
        squares = reduction.of("sum", lambda at: element(at) - element(at))  # NaN unless it is finite
    else:
        average, squares = reduction.of("mean", element), reduction.of("squares", element)
    if type(reduction.count) is not int:
        average = _nan_if_empty(average, reduction.count)
    dtype = compute_dtype(op.dtype)
    lost = 1 if correction is None else correction  # degrees of freedom
    if type(reduction.count) is int and isinstance(lost, int | float):
        freedom = op.read(max(reduction.count - lost, 0), (), dtype)
    else:
        freedom = apply("maximum", op.read(reduction.count, (), dtype) - op.read(lost, (), dtype), 0.0)
    return reduction, lambda at: squares(at) / freedom, average


def _nan_if_empty(element: Element, count: Size) -> Element:
    return lambda at: where(size_value(count) > 0, element(at), torch.nan)


@lowers(aten.var.correction)
def var(op: Op, x: View, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> View:
    reduction, variance, _ = _moments(op, x, dim, correction)
    return reduction.result(variance)


@lowers(aten.std.correction)
def std(op: Op, x: View, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> View:
    reduction, variance, _ = _moments(op, x, dim, correction)
    return reduction.result(lambda at: apply("sqrt", variance(at)))


@lowers(aten.var_mean.correction)
def var_mean(op: Op, x: View, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    reduction, variance, average = _moments(op, x, dim, correction)
    return reduction.result(variance), reduction.result(average, 1)


@lowers(aten.std_mean.correction)
def std_mean(op: Op, x: View, dim: Dims = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    reduction, variance, average = _moments(op, x, dim, correction)
    return reduction.result(lambda at: apply("sqrt", variance(at))), reduction.result(average, 1)


@lowers(aten.linalg_vector_norm.default)
def vector_norm(
    op: Op, x: View, order: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> View:
    reduction, order = Reduction(op, x, dim), static(order, "order")

    def term(at: Coordinates) -> Expr:
        value = op.read(x, at)
        if order == 0:
            return cast(value.ne(0), value.dtype)
        if order in (1, torch.inf, -torch.inf) or reduction.count == 1:
            return absolute(value)
        return value * value if order == 2 else apply("pow", absolute(value), float(order))

    total = reduction.of({torch.inf: "max", -torch.inf: "min"}.get(order, "sum"), term)
    if order in (0, 1, torch.inf, -torch.inf) or reduction.count == 1:
        return reduction.result(total)
    return reduction.result(lambda at: apply("sqrt", total(at)) if order == 2 else apply("pow", total(at), 1 / order))


def attains(value: Expr, extreme: Expr) -> Expr:
    """Whether an element is the extreme of its row. If any is NaN, the extreme is NaN too."""
    return value.eq(extreme) | is_nan(value)


def place_dtype(count: Size) -> torch.dtype:
    """For a position among so many elements."""
    return torch.int32 if type(count) is int and count < 2**31 else torch.int64


def extreme_and_place(kind: str, op: Op, x: View, dim: int | None) -> tuple[Reduction, Element, Element]:
    reduction = Reduction(op, x, dim)
    extreme = reduction.of(kind, lambda at: accumulated(x.at(at)))
    dtype = place_dtype(reduction.count)

    def candidate(at: Coordinates) -> Expr:
        place = position(flatten([at[d] for d in reduction.dims], [x.shape[d] for d in reduction.dims]))
        return where(attains(accumulated(x.at(at)), extreme(at)), cast(place, dtype), identity("min", dtype))

    return reduction, extreme, reduction.of("min", candidate)


def _register_arg_reductions(kind: str, place_only: Any, with_value: Any) -> None:
    @lowers(place_only)
    def place(op: Op, x: View, dim: int | None = None, keepdim: bool = False) -> View:
        reduction, _, first = extreme_and_place(kind, op, x, dim)
        return reduction.result(first)

    @lowers(with_value)
    def value_and_place(op: Op, x: View, dim: int, keepdim: bool = False) -> Any:
        reduction, extreme, first = extreme_and_place(kind, op, x, dim)
        return reduction.result(extreme), reduction.result(first, 1)


_register_arg_reductions("max", aten.argmax.default, aten.max.dim)
_register_arg_reductions("min", aten.argmin.default, aten.min.dim)
