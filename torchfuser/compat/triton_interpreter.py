"""Drives Triton's interpreter without its launcher, and mends it where it differs from compiled code.

The interpreter works by patching `triton.language` for the whole process. Its patches and ours stand only while one
launch runs, under a lock that keeps out other launches and our own use of Triton's compiler.
"""

import ctypes
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy
import torch
import triton.language as tl
import triton.runtime.interpreter as interpreter
from torch.utils._python_dispatch import _disable_current_modes
from triton.language import core
from triton.runtime.jit import JITFunction

from torchfuser.compat.generated_source import GENERATED_MODULE, run_generated_source
from torchfuser.compat.triton_stages import FRONT_END_LOCK
from torchfuser.errors import IndexOutOfRange

builder = interpreter.interpreter_builder  # every operation of an interpreted kernel is one of its methods

FEWEST_DOT_TERMS = 16

_MISSING = object()


def load_kernel(name: str, code: str, replacements: dict[str, Any]) -> Callable[..., None]:
    """A kernel as a plain Python function. The replacements take the place of names that its text defines."""
    with FRONT_END_LOCK:
        namespace = run_generated_source(code, {})
    namespace |= replacements
    return namespace[name].fn


def scalar(value: Any, type_name: str) -> Any:
    """An argument of a kernel. A pointer, whose type is written as "*fp32", is an address in the host's memory."""
    dtype = tl.str_to_ty(type_name, None)
    return tl.tensor(interpreter.TensorHandle(numpy.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


def run_programs(
    kernel: Callable[..., None],
    args: Sequence[Any],
    programs: int,
    order: Iterable[int],
    each: Callable[..., Any] = map,
) -> None:
    """`each` applies a function to the programs' numbers, and may do so on other threads."""

    def run(program: int) -> None:
        with numpy.errstate(all="ignore"):
            switch_to(program)
            kernel(*args)

    with FRONT_END_LOCK, _patched(), _disable_current_modes():
        builder.set_grid_dim(programs, 1, 1)
        list(each(run, order))


def switch_to(program: int) -> None:
    builder.set_grid_idx(program, 0, 0)


def integer(scalar: Any) -> int:
    return int(scalar.handle.data.item())


def elementwise(function: Callable[..., torch.Tensor], dtype: Any = None) -> Callable[..., Any]:
    """Lets a kernel call a function of CPU tensors, which is given only the arguments that are not constants.

    The result has the first one's dtype, unless another of Triton's is named.
    """

    def call(*args: Any) -> Any:
        operands = [arg for arg in args if isinstance(arg, tl.tensor)]
        result = function(*[torch.tensor(operand.handle.data) for operand in operands]).numpy()
        element = operands[0].dtype if dtype is None else dtype
        handle = interpreter.TensorHandle(result, element)
        if any(operand.type.is_block() for operand in operands):
            return tl.tensor(handle, tl.block_type(element, list(result.shape)))
        return tl.tensor(handle, element)

    return call


@contextmanager
def _patched() -> Iterator[None]:
    originals = [(owner, name, vars(owner).get(name, _MISSING)) for owner, name, _ in _patches()]
    try:
        for owner, name, value in _patches():
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in reversed(originals):
            if value is not _MISSING:
                setattr(owner, name, value)
            elif name in vars(owner):
                delattr(owner, name)


@cache
def _patches() -> list[tuple[Any, str, Any]]:
    """Triton's own patches, which are slow to find and so are found once, followed by ours."""
    scope = interpreter._patch_lang(_patches.__wrapped__)  # looks for `tl` and `core` among this module's globals
    theirs = [(owner, name, vars(owner)[name]) for owner, name, _ in scope._changes]
    scope.restore()
    return [
        *theirs,
        (JITFunction, "__call__", _call_helper),
        (interpreter.InterpretedFunction, "__call__", _call_helper),
        (interpreter.ReduceOps, "generic_reduce", _reduce_by_halves),
        (interpreter.ScanOps, "generic_scan", _scan_by_doubling),
        (core.tensor, "__index__", integer),
        (tl, "device_assert", _check),
        (tl, "inline_asm_elementwise", lambda _copy, _constraints, operands, *_: operands[0]),
        (builder, "cast_impl", _cast),
        (builder, "create_fp_to_fp", _cast),
        (builder, "create_splat", _splat),
        (builder, "create_fma", _fma),
        (builder, "create_dot", _dot),
        (builder, "create_atomic_rmw", _atomic),
        (builder, "get_all_ones_value", _all_ones),
        (builder, "options", type(builder.options)(sanitize_overflow=False)),
    ]


@cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    if function.__module__ == GENERATED_MODULE:
        return function
    return interpreter.InterpretedFunction(function).rewrite()


def _call_helper(helper: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(helper.fn)(*args, **kwargs)


def _check(condition: Any, message: str) -> None:
    if not condition.handle.data.all():
        raise IndexOutOfRange(message)


def _cast(source: Any, target: Any, *_rounding: Any) -> Any:
    """The interpreter holds bfloat16 as raw bits, and truncates where the GPU rounds."""
    data, target = source.data, target.scalar
    if source.dtype.scalar == tl.bfloat16:
        data = (data.astype(numpy.uint32) << 16).view(numpy.float32)
    if target == tl.bfloat16:
        data = torch.tensor(data).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(data.astype(interpreter._get_np_dtype(target)), target)


def _splat(block: Any, scalar: Any) -> Any:
    """The interpreter's own gives a comparison's result the dtype of its operands."""
    return interpreter.TensorHandle(numpy.full(block.shape, scalar.data.reshape(())), scalar.dtype.scalar)


def _all_ones(dtype: Any) -> Any:
    """The interpreter's own cannot make an unsigned one."""
    return interpreter.TensorHandle(~numpy.zeros(1, interpreter._get_np_dtype(dtype)), dtype.scalar)


def _fma(a: Any, b: Any, c: Any) -> Any:
    wider = numpy.float64 if c.data.dtype == numpy.float32 else numpy.longdouble
    return interpreter.TensorHandle((a.data.astype(wider) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)


def _atomic(op: Any, pointers: Any, values: Any, mask: Any, *order: Any) -> Any:
    """The interpreter's own cannot add bfloat16. Lanes that meet in one element take turns."""
    if values.dtype.scalar != tl.bfloat16:
        return type(builder).create_atomic_rmw(builder, op, pointers, values, mask, *order)
    active = numpy.broadcast_to(mask.data, pointers.data.shape)
    for address, bits in zip(pointers.data[active], numpy.broadcast_to(values.data, active.shape)[active]):
        element = ctypes.c_uint16.from_address(int(address))
        terms = interpreter.TensorHandle(numpy.array([element.value, bits], numpy.uint16), tl.bfloat16)
        total = interpreter.TensorHandle(_cast(terms, tl.float32).data.sum(keepdims=True), tl.float32)
        element.value = int(_cast(total, tl.bfloat16).data[0])
    return values


def _dot(a: Any, b: Any, addend: Any, *_precision: Any) -> Any:
    """The interpreter's own multiplies the raw bits of bfloat16."""
    if a.data.shape[-1] < FEWEST_DOT_TERMS:
        raise ValueError(f"a GPU refuses a product of fewer than {FEWEST_DOT_TERMS} terms")
    left, right = (_cast(operand, tl.float32).data for operand in (a, b))
    return interpreter.TensorHandle(left @ right + addend.data, addend.dtype.scalar)


def _reduce_by_halves(self: Any, inputs: tuple[Any, ...]) -> list[Any]:
    """In place of a Python call per element. Blocks are powers of two, and our combiners commute."""
    (operand,) = inputs
    data, axis = operand.handle.data, self.axis
    if axis is None:
        data, axis = data.reshape(-1), 0
    while data.shape[axis] > 1:
        halves = [self.to_tensor(half, operand.dtype) for half in numpy.split(data, 2, axis)]
        data = self.combine_fn.fn(*halves).handle.data
    return [self.to_tensor(data if self.keep_dims else data.squeeze(axis), operand.dtype)]


def _scan_by_doubling(self: Any, inputs: tuple[Any, ...]) -> list[Any]:
    """In place of a Python call per element. Each lane is joined with the one that is 1, 2, 4... before it."""
    members, step = [operand.handle.data for operand in inputs], 1
    tensors = lambda arrays: [self.to_tensor(array, operand.dtype) for array, operand in zip(arrays, inputs)]
    lanes = numpy.indices(members[0].shape)[self.axis]
    while step < members[0].shape[self.axis]:
        earlier = [numpy.roll(member, step, self.axis) for member in members]
        results = self.combine_fn.fn(*tensors(earlier), *tensors(members))
        results = results if isinstance(results, tuple) else (results,)
        members = [numpy.where(lanes < step, old, new.handle.data) for old, new in zip(members, results)]
        step *= 2
    return tensors(members)
