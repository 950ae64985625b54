"""Corrects what torch 2.11 traces unlike eager. Its rules for these ops run before any decomposition table."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey

aten = torch.ops.aten


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """Where nothing is dropped, eager returns its operand, and not a copy."""
    return aten.native_dropout(x, p, train)[0] if train and p != 0 else x


def _vector_norm(x: Tensor, order: Any = 2, dims: Sequence[int] | None = None, *args: Any, **kwargs: Any) -> Tensor:
    """A dimension of size 1 would stay in the result if it were counted from the end."""
    dims = dims and [dim + x.dim() if -x.dim() <= dim < 0 else dim for dim in dims]
    return aten.linalg_vector_norm.default._op_dk(DispatchKey.Autograd, x, order, dims, *args, **kwargs)


_RULES = {
    aten.dropout.default: dict.fromkeys([DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd], _dropout),
    aten.linalg_vector_norm.default: {DispatchKey.Autograd: _vector_norm},
}


@contextmanager
def corrected_tracing() -> Iterator[None]:
    with ExitStack() as stack:
        for op, rules in _RULES.items() if torch.__version__ < "2.14" else ():
            stack.enter_context(mock.patch.dict(op.py_kernels, rules))
            op._dispatch_cache.clear()
            stack.callback(op._dispatch_cache.clear)
        yield
