"""scaled_dot_product_attention, which stays with the library unless our kernels gain.

They do in three cases. A few queries leave most of the library's tiles empty, and it may need the keys' heads repeated.
So do short sequences, or they leave most of the GPU idle. And where none of its fused kernels fits, it stores every
score in float32.

A choice relies only on what holds at all sizes that the graph is for, so a length adds no guard.
"""

from collections.abc import Callable
from contextvars import ContextVar
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional

from torchfuser.compat.patches import set_in_this_thread
from torchfuser.compat.tracing.attention import MATH_ATTENTION
from torchfuser.compat.tracing.overrides import override_composite, pytorchs_composite_rule
from torchfuser.ir import target
from torchfuser.lowering.products import DTYPES
from torchfuser.lowering.registry import aten
from torchfuser.lowering.symbols import traced_sizes
from torchfuser.passes.dynamo.attention.formula import Masks, Variant, attend
from torchfuser.passes.dynamo.attention.traced import Traced, can_rewrite
from torchfuser.passes.nodes import arguments_by_name

FEW_QUERIES = 16
FEW_ROWS = 64  # the queries of all heads that share their keys. More would fill the library's tiles too
LIBRARY_TILE = 128  # queries, or keys
SHORT = LIBRARY_TILE // 2
WIDEST_HEAD = 128  # for which every GPU with tensor cores has room in one kernel
WIDEST_DECODED_HEAD = 256  # the same, for one small tile of rows and no backward pass
ALIGNMENT = 8  # elements of 16 bits, which one access loads

_replacing_math: ContextVar[bool] = ContextVar("torchfuser_replacing_math_attention", default=False)
_pytorchs_math = pytorchs_composite_rule(MATH_ATTENTION)


def scaled_dot_product_attention(
    traced: Traced | None,
    products: str,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`products` is the option."""
    may_rewrite = products != "library" and traced is not None and _fits(query, key, value, attn_mask, enable_gqa)
    if traced and may_rewrite and (products == "generated" or _gains(traced.dtype, query, key, value, dropout_p)):
        if torch.is_autocast_enabled(query.device.type):
            query, key, value = (x.to(traced.dtype) for x in (query, key, value))
            if attn_mask is not None and attn_mask.is_floating_point():
                attn_mask = attn_mask.to(traced.dtype)
        return _in_plain_ops(traced, query, key, value, attn_mask, dropout_p, is_causal, scale)

    def library(mask: Tensor | None) -> Tensor:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return functional.scaled_dot_product_attention(query, key, value, mask, dropout_p, is_causal, **options)

    with set_in_this_thread(_replacing_math, may_rewrite):
        return _with_dense_mask(library, attn_mask)


def _with_dense_mask(library: Callable[[Tensor | None], Tensor], mask: Tensor | None) -> Tensor:
    """A mask that is broadcast along the keys would leave only unfused products in float32, with dense results."""
    if mask is None or not mask.is_cuda or mask.is_nested or not mask.dim():
        return library(mask)
    repeats = statically_known_true(mask.stride(-1) == 0) and statically_known_true(mask.shape[-1] > 1)
    return library(mask.contiguous()).contiguous() if repeats else library(mask)


def _fits(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, has_groups: bool) -> bool:
    """The formula takes the result's leading sizes from the queries, so nothing may broadcast those."""
    if query.dtype not in DTYPES or not query.dim() == key.dim() == value.dim():
        return False
    leading = [x.shape[: -3 if has_groups else -2] for x in (key, value)]
    pairs = [pair for shape in leading for pair in zip(shape, query.shape)]
    if mask is not None:
        if mask.dim() > query.dim():
            return False
        pairs += zip(reversed(mask.shape), reversed((*query.shape[:-1], key.shape[-2])))
    broadcasts = all(statically_known_true(size == 1) or statically_known_true(size == whole) for size, whole in pairs)
    return broadcasts and can_rewrite(query, key, value, mask)


def _gains(dtype: torch.dtype, query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    """Over a fused kernel of the library, which has tensor cores for float32 too, and saves no mask for dropout."""
    gpu = target.target_for(query.device)
    if dtype.itemsize != 2 or dropout != 0 or not gpu.has_tensor_cores:
        return False
    at_most = lambda size, most: statically_known_true(size <= most)
    queries, keys = query.shape[-2], key.shape[-2]
    decodes = at_most(queries, FEW_QUERIES) and not _trains(query, key, value)
    # Then the time is a launch and the latency of two steps. Ours has smaller tiles, and can take the next product.
    tiles = prod(query.shape[:-2]) * ((queries + LIBRARY_TILE - 1) // LIBRARY_TILE)
    idles = at_most(tiles, gpu.sms // 2) and at_most(keys, 2 * LIBRARY_TILE) and not _trains(query, key, value)
    if not decodes and not idles and not (at_most(queries, SHORT) and at_most(keys, SHORT)):
        return False
    widths = query.shape[-1], value.shape[-1]
    heads = (query.shape[-3], key.shape[-3]) if query.dim() > 2 else (1, 1)
    if traced_sizes((*widths, *heads)) is None:
        return False
    # These guard on the heads' size and grouping, which a model never changes.
    rows = int(heads[0] // heads[1]) * queries
    if not idles and not at_most(keys, SHORT) and not at_most(rows, FEW_ROWS):
        return False
    widest = WIDEST_DECODED_HEAD if decodes and at_most(rows, FEW_QUERIES) else WIDEST_HEAD
    return all(width <= widest and width % ALIGNMENT == 0 for width in map(int, widths))


def _in_plain_ops(
    traced: Traced, query: Tensor, key: Tensor, value: Tensor, mask: Any, dropout: float, is_causal: bool, scale: Any
) -> Tensor:
    # The user may write whatever eager does not save for its backward pass, so ours gets copies, which are inlined.
    copies = _trains(query, key, value, mask) and not traced.saves_operands
    if copies:
        query, key, value = query.clone(), key.clone(), value.clone()
    if mask is not None and _trains(query, key, value, mask):
        mask = mask.clone()

    visible, biases = None, []
    if mask is not None and mask.dtype == torch.bool:
        visible = mask
    elif mask is not None:
        biases = [mask]
    if is_causal:
        queries, keys = (torch.arange(x.shape[-2], device=query.device) for x in (query, key))
        causal = queries[:, None] >= keys
        visible = causal if visible is None else visible & causal
    if scale is None:
        scale = 1 / torch.sym_sqrt(query.shape[-1])
    variant = Variant(aten.scaled_dot_product_attention.default, scale, traced.order, _biased, dropout)
    result, _, _ = attend(query, key, value, variant, Masks(visible, visible), biases)
    return result.clone() if copies else result


def _trains(*operands: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in operands)


def _biased(scores: Tensor, bias: Tensor | None = None) -> Tensor:
    return scores if bias is None else scores + bias.to(scores.dtype)


def _math(*args: Any, **kwargs: Any) -> Any:
    """The library calls this once it has found that no fused kernel fits, under whichever flags hold at that call."""
    if not _replacing_math.get():
        return _pytorchs_math(*args, **kwargs)
    given = arguments_by_name(MATH_ATTENTION, args, kwargs)
    query = given["query"]
    traced = Traced(query.dtype, tuple(range(query.dim())), saves_operands=False)
    names = "query", "key", "value", "attn_mask", "dropout_p", "is_causal", "scale"
    return _in_plain_ops(traced, *(given[name] for name in names)), query.new_empty(0)  # nothing reads the weights


override_composite(MATH_ATTENTION, _math)
