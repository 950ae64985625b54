"""Which ops are decomposed while tracing. PyTorch's own rules serve, except where they are slow or unfaithful."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._decomp.decompositions import Reduction
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torchfuser.compat.tracing.ops import existing_aten_ops
from torchfuser.lowering.registry import aten, lowering_of
from torchfuser.passes.tracing.table import RuleTable
from torchfuser.passes.tracing.tensors import wide_dtype, widened

_BEYOND_CORE = """
    _softmax _log_softmax native_layer_norm batch_norm_backward miopen_batch_norm
    elu hardtanh relu6 log_sigmoid_forward softshrink_backward hardshrink_backward glu rrelu_with_noise_backward
    special_ndtr frac erfc nan_to_num permute_copy slice_copy select_copy unbind_copy narrow_copy
    as_strided_copy masked_scatter_backward tril_indices triu_indices logit trace
    leaky_relu dist ldexp grid_sampler_2d
""".split()

_KEPT_WHOLE = """
    _scaled_dot_product_flash_attention_for_cpu baddbmm mv dot vdot _euclidean_dist
    embedding_dense_backward index_add max_unpool2d max_unpool3d
    _unsafe_masked_index_put_accumulate
""".split()
# The first would decompose only forward, and its gradients come out wrong. The matrix products are the
# libraries' own. The scatters would become slower scatters.

MOST_COMPARED = 64  # by isin, for each element. The work grows with their product, so more are left to ATen

DECOMPOSITIONS = RuleTable()
decomposes = DECOMPOSITIONS.rule_for


def pytorchs_rules() -> dict[Any, Callable[..., Any]]:
    """Its core set and a few more, less those of ops that have a lowering or are kept whole."""
    rules = {**core_aten_decompositions(), **get_decompositions(existing_aten_ops(_BEYOND_CORE))}
    whole = lambda op: lowering_of(op) is not None or op.overloadpacket.__name__ in _KEPT_WHOLE
    return {op: rule for op, rule in rules.items() if not whole(op) or _is_constructor_like(op)}


def _is_constructor_like(op: Any) -> bool:
    """These read only their operand's shape. As `full` they no longer make the backward pass save it."""
    return op.overloadpacket in (aten.zeros_like, aten.ones_like, aten.new_zeros, aten.new_ones, aten.zero)


@decomposes(aten.full_like.default)
def full_like(x: Tensor, value: Any, *, memory_format: Any = None, **options: Any) -> Any:
    """Without the operand, which the backward pass would otherwise keep just for its shape."""
    if x.layout != torch.strided or options.get("layout") not in (None, torch.strided):
        return NotImplemented
    options = {"dtype": options.get("dtype") or x.dtype, "device": options.get("device") or x.device}
    like = torch.empty_like(x, memory_format=memory_format or torch.preserve_format)
    if like.is_contiguous():
        return torch.full(x.shape, value, **options)
    order = like.dim_order()
    return torch.full([x.shape[dim] for dim in order], value, **options).permute(*map(order.index, range(x.dim())))


@decomposes(aten.split_with_sizes.default)
def split_with_sizes(x: Tensor, sizes: Sequence[int], dim: int = 0) -> Any:
    """Slices are views that the partitioner recomputes, where it would save each result of a split."""
    if not all(isinstance(size, int) or size.node.has_hint() for size in sizes):
        return NotImplemented
    starts = [sum(sizes[:number]) for number in range(len(sizes))]
    return [aten.slice(x, dim, start, start + size) for start, size in zip(starts, sizes)]


@decomposes(aten.roll.default)
def roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """PyTorch's rule gathers, and so checks each index. Fixed shifts along fixed sizes are index arithmetic."""
    is_plain = len(shifts) == len(dims) > 0 and x.dim() > 0 and not statically_known_true(x.numel() == 0)
    if is_plain and all(type(number) is int for number in [*shifts, *map(x.size, dims)]):
        return NotImplemented
    return get_decompositions([aten.roll.default])[aten.roll.default](x, shifts, dims)


@decomposes(aten.view_copy.default)
def view_copy(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format).view(shape)


@decomposes(aten.floor_divide.default)
def floor_divide(a: Tensor, b: Any) -> Tensor:
    return torch.div(a, b, rounding_mode="floor")


def _spaced(target: Any) -> Callable[..., Any]:
    """Eager first rounds the ends to a narrow dtype, and steps in a way that depends on the device."""
    rule = get_decompositions([target])[target]

    def if_wide(*args: Any, **options: Any) -> Any:
        wide = (options.get("dtype") or torch.get_default_dtype()) in (torch.float32, torch.float64)
        return rule(*args, **options) if wide else NotImplemented

    return if_wide


DECOMPOSITIONS.update({op: _spaced(op) for op in get_decompositions([aten.linspace, aten.logspace])})


def _keep_mask(x: Tensor, probability: Any) -> Tensor:
    """Drawn in float32: a bfloat16 draw has too few values to give a small probability."""
    return torch.rand_like(x, dtype=wide_dtype(x.dtype)) < probability


@decomposes(aten.native_dropout.default)
def native_dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or p == 0:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not x.is_floating_point():
        return NotImplemented
    keep = _keep_mask(x, 1 - p)
    return (x * keep) * (1 / (1 - p) if p < 1 else 0.0), keep


@decomposes(aten.bernoulli.p, aten.bernoulli.Tensor)
def bernoulli_with_probability(x: Tensor, p: float | Tensor = 0.5, *, generator: Any = None) -> Any:
    return NotImplemented if generator is not None else _keep_mask(x, p).to(x.dtype)


@decomposes(aten.bernoulli.default)
def bernoulli(p: Tensor, *, generator: Any = None) -> Any:
    return NotImplemented if generator is not None else _keep_mask(p, p).to(p.dtype).contiguous()


@decomposes(aten.rrelu_with_noise_functional.default)
def rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None
) -> Any:
    if generator is not None:
        return NotImplemented
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2), noise.clone()
    slopes = torch.where(x <= 0, aten.uniform(x, lower, upper), 1)
    return x * slopes, slopes


@decomposes(aten.index_put.default)
def put_by_mask(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number` is a selection. ATen may wait for the device to count the mask."""
    *whole, mask = indices
    if mask is None or mask.dtype != torch.bool or mask.device != x.device or any(i is not None for i in whole):
        return NotImplemented
    if accumulate or values.dim() > 0:
        return NotImplemented
    mask = mask.view([*mask.shape, *[1] * (x.dim() - len(whole) - mask.dim())])
    return aten.copy(x.clone(), torch.where(mask, values, x))


@decomposes(aten.isin.Tensor_Tensor, aten.isin.Tensor_Scalar, aten.isin.Scalar_Tensor)
def isin(x: Any, members: Any, *, assume_unique: bool = False, invert: bool = False) -> Any:
    if not isinstance(x, Tensor):
        found = (members == x).any()
    elif not isinstance(members, Tensor):
        found = x == members
    elif statically_known_true(members.numel() <= MOST_COMPARED):
        dtype = torch.result_type(x, members)
        found = (x.to(dtype).unsqueeze(-1) == members.to(dtype).flatten()).any(-1)
    else:
        return NotImplemented
    return (~found if invert else found).contiguous()


@decomposes(aten._unique.default)
def unique(x: Tensor, ordered: bool = True, return_inverse: bool = False) -> Any:
    """Only of `_unique2` does every version know that the size of its result depends on data."""
    return aten._unique2(x, ordered, return_inverse)[:2]


@decomposes(*(getattr(aten, f"replication_pad{rank}d_backward").default for rank in (1, 2, 3)))
def replication_pad_backward(grad: Tensor, x: Tensor, padding: Sequence[int]) -> Any:
    """Each margin sums onto its edge."""
    if not all(statically_known_true(margin >= 0) for margin in padding):
        return NotImplemented
    total = widened(grad)
    for back, (before, after) in enumerate(zip(padding[::2], padding[1::2])):
        dim, size = -1 - back, x.shape[-1 - back]
        place = torch.arange(size, device=x.device).view([-1] + [1] * back)
        head, body, tail = total.split([before, size, after], dim)
        total = body + torch.where(place == 0, head.sum(dim, keepdim=True), 0)
        total = total + torch.where(place == size - 1, tail.sum(dim, keepdim=True), 0)
    return total.to(grad.dtype).contiguous()


@decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total_weight: Tensor
) -> Tensor:
    """A selection by class. Its row factors are gathered once, so nothing else varies along a row."""
    dim = min(1, x.dim() - 1)
    counted = target != ignored
    scale = -(grad / total_weight if reduction == Reduction.MEAN.value else grad)
    if weight is not None:
        scale = scale * weight[torch.where(counted, target, 0).long()]
    scale = torch.where(counted, scale, 0)
    classes = torch.arange(x.shape[dim], device=x.device).view([-1] + [1] * (x.dim() - dim - 1))
    if target.dim() < x.dim():
        target, scale = target.unsqueeze(dim), scale.unsqueeze(dim)
    return torch.where(classes == target, scale, 0).contiguous()
