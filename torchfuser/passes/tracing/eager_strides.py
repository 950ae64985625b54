"""Gives traced tensors the strides that they have in eager.

Strides decide whether a later `reshape` or `contiguous` is a view or a copy, and so what a later write changes. They
are therefore corrected as each op is traced, and not on the finished graph. The copies that this adds are inlined.

Tracing goes wrong in two ways. An op's fake implementation may lay its result out unlike its kernel. And a tensor
that is written in place takes the strides of the op's result out of place.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._prims_common import is_contiguous_or_false, suggest_memory_format
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._pytree import tree_leaves

from torchfuser.compat.tracing.functionalization import (
    apply_pending_writes,
    graph_value,
    override_dispatch,
    replace_graph_value,
)
from torchfuser.lowering.registry import aten
from torchfuser.lowering.symbols import overlaps_as_traced
from torchfuser.passes.layouts import has_strides_of, known_equal
from torchfuser.passes.nodes import arguments_by_name
from torchfuser.passes.tracing.table import RuleTable

# From an op's first result and its positional arguments, a tensor with the shape and strides of eager's result.
Layout: TypeAlias = Callable[..., Tensor]

LAYOUTS = RuleTable()  # each assumes that contiguous operands are traced rightly
lays_out = LAYOUTS.rule_for


def install_overrides(layouts: dict[Any, Layout]) -> None:
    override_dispatch(partial(_dispatch, layouts))


@lays_out(aten.copysign.Tensor, aten.div.Tensor_mode, aten.floor_divide.default, aten.heaviside.default)
@lays_out(aten.logical_and.default, aten.logical_or.default, aten.logical_xor.default)
@lays_out(aten.logaddexp.default, aten.logaddexp2.default, aten.xlogy.Tensor, aten.special_xlog1py.default)
@lays_out(aten.complex.default, aten.polar.default)
def _like_a_product(_result: Tensor, left: Tensor, right: Any) -> Tensor:
    """Eager's elementwise kernels share one rule, which a product is traced with."""
    return left * right


@lays_out(aten.ldexp.Tensor)
def _ldexp(result: Tensor, x: Tensor, exponent: Tensor) -> Tensor:
    """Eager multiplies by the powers of a float exponent, which are contiguous."""
    return x * exponent.contiguous() if exponent.is_floating_point() else result


@lays_out(aten.pow.Scalar, aten.bernoulli.p, aten.rrelu_with_noise.default)
@lays_out(aten.normal.Tensor_Tensor, aten.nll_loss2d_forward.default)
def _contiguous(result: Tensor, *_: Any) -> Tensor:
    return result.contiguous()


@lays_out(aten.binary_cross_entropy.default, aten.huber_loss.default)
@lays_out(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def _like_the_first_operand(result: Tensor, x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x) if known_equal(x.shape, result.shape) else result


@lays_out(aten.channel_shuffle.default)
def in_the_operands_format(result: Tensor, x: Tensor, *_: Any) -> Tensor:
    """Channels-last if the operand is nearest to that, and else contiguous."""
    return result.contiguous(memory_format=suggest_memory_format(x))


@lays_out(aten.log_sigmoid_forward.default)
def _log_sigmoid(result: Tensor, x: Tensor) -> Tensor:
    return result.contiguous() if x.is_cpu else result


@lays_out(aten.roll.default)
def _roll(result: Tensor, x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """The CPU concatenates two slices, and an empty one makes that contiguous."""
    if not x.is_cpu or not dims or any(statically_known_true(n % x.size(dim) == 0) for n, dim in zip(shifts, dims)):
        return result.contiguous()
    return in_the_operands_format(result, x)


def _is_strided(value: Any) -> bool:
    return isinstance(value, FunctionalTensor) and value.layout == torch.strided and not value.is_nested


def _laid_out(layout: Layout, results: Any, args: Sequence[Any]) -> Any:
    result, *others = tree_leaves(results)
    tensors = [value for value in (result, *args) if isinstance(value, Tensor)]
    if not all(map(_is_strided, tensors)) or all(map(is_contiguous_or_false, tensors)):
        return results
    if has_free_unbacked_symbols(result.shape):  # strides cannot be put in order
        return results
    like = layout(result, *args)
    if has_strides_of(result, like):
        return results
    result = aten.copy(torch.empty_like(like, dtype=result.dtype), result)
    return (result, *others) if others else result


def _written_operands(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[FunctionalTensor]:
    """Those whose elements an ATen op overwrites, and whose strides could be lost."""
    if op.namespace != "aten" or not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return []
    given = arguments_by_name(op, args, kwargs)
    written = tree_leaves([given[argument.name] for argument in op._schema.arguments if argument.is_write])
    return list(filter(_is_strided, written))


def _keep_strides(tensor: FunctionalTensor, before: Tensor) -> None:
    after = graph_value(tensor)
    resized = not known_equal(before.shape, after.shape)
    if not (resized or has_strides_of(after, before) or overlaps_as_traced(before)):
        replace_graph_value(tensor, aten.copy(before, after))


def _dispatch(
    layouts: dict[Any, Layout], pytorchs: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
) -> Any:
    written = _written_operands(op, args, kwargs or {})
    before = []
    for tensor in written:
        apply_pending_writes(tensor)
        before.append(graph_value(tensor))
    results = pytorchs(mode, op, types, args, kwargs)
    if results is NotImplemented:
        return results
    for tensor, value in zip(written, before):
        _keep_strides(tensor, value)
    if op not in layouts:
        return results
    with mode:
        return _laid_out(layouts[op], results, args)
