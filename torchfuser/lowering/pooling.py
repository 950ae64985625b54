"""Pooling, with its small windows unrolled into guarded loads."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from torchfuser.ir.expr import TRUE, Expr, apply, below, cast, const, identity, position, size_value, where, within
from torchfuser.ir.index import Index, flatten, guarded
from torchfuser.ir.sizes import Size, divides, exact_quotient, product, tidy
from torchfuser.ir.tensor import Coordinates, View
from torchfuser.lowering.pointwise import is_nan
from torchfuser.lowering.registry import Op, Unsupported, aten, lowers, static

MOST_TAPS = 49


@dataclass(frozen=True)
class Slide:
    """How a window moves along one dimension."""

    width: int
    stride: int
    padding: int
    dilation: int = 1

    def inputs_of(self, output: Index, size: Size) -> Iterator[tuple[Expr, Index]]:
        for tap in range(self.width):
            index = output * self.stride + (tap * self.dilation - self.padding)
            yield within(index, size), guarded(index, size)

    def outputs_of(self, index: Index, outputs: Size) -> Iterator[tuple[Expr, Index]]:
        """The windows whose span holds an input, in rising order."""
        span, padded = (self.width - 1) * self.dilation + 1, index + self.padding
        for back in reversed(range(-(-span // self.stride))):
            output = padded // self.stride - back
            reaches = below(padded % self.stride + back * self.stride, span)
            yield reaches & within(output, outputs), guarded(output, outputs)

    def count(self, output: Index, size: Size, with_padding: bool) -> Expr:
        margin = self.padding if with_padding else 0
        start = output * self.stride + (margin - self.padding)
        end, limit = start + self.width, tidy(size + 2 * margin)
        if start.within(limit) and (end - 1).within(limit):
            return size_value(self.width)
        return apply("minimum", position(end), size_value(limit)) - apply("maximum", position(start), 0)


def _slides(rank: int, widths: Any, strides: Any, padding: Any, dilation: Any = 1) -> list[Slide]:
    def each(setting: Any) -> list[int]:
        values = [static(value, "window") for value in (setting if isinstance(setting, Sequence) else [setting])]
        return values * rank if len(values) == 1 else values

    if product(each(widths)) > MOST_TAPS:
        raise Unsupported(f"its window has more than {MOST_TAPS} elements")
    return list(map(Slide, each(widths), each(strides or widths), each(padding), each(dilation)))


def _taps(at: Coordinates, per_dim: Sequence[Iterator[tuple[Expr, Index]]]) -> Iterator[tuple[Expr, list[Index]]]:
    for choice in itertools.product(*per_dim):
        exists = reduce(Expr.__and__, [exists for exists, _ in choice], TRUE)
        yield exists, [*at[: -len(per_dim)], *(index for _, index in choice)]


def _window(slides: list[Slide], at: Coordinates, x: View) -> Iterator[tuple[Expr, list[Index]]]:
    rank = len(slides)
    return _taps(at, list(map(Slide.inputs_of, slides, at[-rank:], x.shape[-rank:])))


def _covering(slides: list[Slide], at: Coordinates, pooled: View) -> Iterator[tuple[Expr, list[Index]]]:
    rank = len(slides)
    return _taps(at, list(map(Slide.outputs_of, slides, at[-rank:], pooled.shape[-rank:])))


def _divisor(op: Op, slides: list[Slide], at: Coordinates, x: View, with_padding: bool, override: Any) -> Expr:
    rank = len(slides)
    counts = [slide.count(i, size, with_padding) for slide, i, size in zip(slides, at[-rank:], x.shape[-rank:])]
    dtype = op.read(0, at).dtype
    return op.read(override, at, dtype) if override else cast(reduce(Expr.__mul__, counts), dtype)


def _register(rank: int) -> None:
    @lowers(getattr(aten, f"max_pool{rank}d_with_indices").default)
    def max_pool(op: Op, x: View, widths: Any, strides: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any) -> Any:
        slides = _slides(rank, widths, strides, padding, dilation)
        place_dtype = torch.int32 if type(area := product(x.shape[-rank:])) is int and area < 2**31 else torch.int64

        def best(at: Coordinates) -> tuple[Expr, Expr]:
            top: Expr = identity("max", op.read(0, at).dtype)
            place: Expr = const(-1, place_dtype)
            for exists, tap in _window(slides, at, x):
                value = op.read(x, tap)
                wins = exists & ((value > top) | is_nan(value) | (place < 0))
                here = cast(position(flatten(tap[-rank:], x.shape[-rank:])), place_dtype)
                top, place = apply("maximum", top, where(exists, value, top)), where(wins, here, place)
            return top, place

        return op.result(lambda at: best(at)[0]), op.result(lambda at: best(at)[1], 1)

    @lowers(getattr(aten, f"max_pool{rank}d_with_indices_backward").default)
    def max_pool_backward(
        op: Op, grad: View, x: View, widths: Any, strides: Any, padding: Any, dilation: Any, _ceil: bool, places: View
    ) -> View:
        slides = _slides(rank, widths, strides, padding, dilation)
        if any(slide.dilation != 1 for slide in slides):
            raise Unsupported("its windows are dilated")

        def element(at: Coordinates) -> Expr:
            here, total = position(flatten(at[-rank:], x.shape[-rank:])), op.read(0, at)
            for exists, tap in _covering(slides, at, grad):
                total = total + where(exists & places.at(tap).eq(here), op.read(grad, tap), 0)
            return total

        return op.result(element)

    @lowers(getattr(aten, f"avg_pool{rank}d").default)
    def avg_pool(
        op: Op,
        x: View,
        widths: Any,
        strides: Any = (),
        padding: Any = 0,
        _ceil: bool = False,
        with_padding: bool = True,
        override: Any = None,
    ) -> View:
        slides = _slides(rank, widths, strides, padding)
        if not op.dtype.is_floating_point:
            raise Unsupported("it averages integers")

        def element(at: Coordinates) -> Expr:
            total = reduce(Expr.__add__, [where(exists, op.read(x, tap), 0) for exists, tap in _window(slides, at, x)])
            return total / _divisor(op, slides, at, x, with_padding, override)

        return op.result(element)

    @lowers(getattr(aten, f"avg_pool{rank}d_backward").default)
    def avg_pool_backward(
        op: Op,
        grad: View,
        x: View,
        widths: Any,
        strides: Any,
        padding: Any,
        _ceil: bool,
        with_padding: bool,
        override: Any,
    ) -> View:
        slides = _slides(rank, widths, strides, padding)

        def element(at: Coordinates) -> Expr:
            shares = [
                where(exists, op.read(grad, tap) / _divisor(op, slides, tap, x, with_padding, override), 0)
                for exists, tap in _covering(slides, at, grad)
            ]
            return reduce(Expr.__add__, shares)

        return op.result(element)

    def even_windows(x: View, pooled: Sequence[Size]) -> list[Size]:
        pairs = list(zip(x.shape[-rank:], pooled[-rank:]))
        if not all(divides(outputs, size) for size, outputs in pairs):
            raise Unsupported("its windows differ in size")
        return [exact_quotient(size, outputs) for size, outputs in pairs]

    @lowers(getattr(aten, f"_adaptive_avg_pool{rank}d").default)
    def adaptive_avg_pool(op: Op, x: View, _size: Any) -> View:
        return avg_pool(op, x, even_windows(x, op.shape))

    @lowers(getattr(aten, f"_adaptive_avg_pool{rank}d_backward").default)
    def adaptive_avg_pool_backward(op: Op, grad: View, x: View) -> View:
        return avg_pool_backward(op, grad, x, even_windows(x, grad.shape), (), 0, False, True, None)


_register(2)
_register(3)
