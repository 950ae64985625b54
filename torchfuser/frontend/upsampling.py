"""`interpolate`, replaced in Dynamo's graph.

As PyTorch decomposes it, its gradient is one accumulating `index_put` per tap, and each of those sorts its indices.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

LARGEST_FACTOR = 8  # up to here, eager's float32 index arithmetic is the integer division

_KERNELS = {"nearest-exact": "_upsample_nearest_exact"} | {
    mode: f"upsample_{mode}" for mode in ("nearest", "linear", "bilinear", "trilinear", "bicubic")
}


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    resample = lambda x: functional.interpolate(
        x, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    )
    rank = input.dim() - 2
    scales = list(scale_factor) if isinstance(scale_factor, Sequence) else [scale_factor] * rank
    scales = [None] * rank if recompute_scale_factor else scales
    symbolic = any(isinstance(scale, torch.SymFloat | torch.SymInt | Tensor) for scale in scales)
    if mode not in _KERNELS or antialias or symbolic or torch._C._are_functorch_transforms_active():
        return resample(input)

    like = resample(input.detach())  # checks the arguments and gives the layout; its values are dead code
    factors = list(map(_whole_factor, input.shape[2:], like.shape[2:], scales))
    if mode.startswith("nearest") and all(factors):
        return torch.empty_like(like).copy_(_repeated(input, factors))
    # ATen's own gradient kernels add atomically, and cannot be traced at symbolic sizes.
    if torch.are_deterministic_algorithms_enabled() or any(type(n) is not int for n in (*input.shape, *like.shape)):
        return resample(input)
    kernel = getattr(torch.ops.aten, f"{_KERNELS[mode]}{rank}d_backward")
    settings = [like.shape[2:], input.shape, *([] if mode.startswith("nearest") else [bool(align_corners)]), *scales]
    return _Resample.apply(input, resample, lambda grad: kernel(grad, *settings))


def _whole_factor(size: int, new_size: int, scale: float | None) -> int:
    """By how much a dimension is repeated, or 0 if it is not simply repeated."""
    if scale is None and type(size) is type(new_size) is int:
        scale = new_size / size
    return int(scale) if scale in range(1, LARGEST_FACTOR + 1) else 0  # type: ignore[arg-type]


def _repeated(x: Tensor, factors: Sequence[int]) -> Tensor:
    spread = x[:, :, *[slice(None), None] * len(factors)]
    pairs = [n for pair in zip(x.shape[2:], factors) for n in pair]
    return spread.expand(*x.shape[:2], *pairs).reshape(*x.shape[:2], *(n * k for n, k in zip(x.shape[2:], factors)))


class _Resample(torch.autograd.Function):
    """PyTorch's decomposition forward, which fuses, and eager's own kernel backward."""

    @staticmethod
    def forward(context: Any, x: Tensor, resample: Callable[..., Tensor], gradient: Callable[..., Tensor]) -> Tensor:
        context.gradient = gradient
        return resample(x)

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        return context.gradient(*grads), None, None
