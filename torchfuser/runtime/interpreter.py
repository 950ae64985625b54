"""Runs a kernel's text on the CPU, in Triton's interpreter, with PyTorch's functions for what only a GPU has."""

import ctypes
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
import triton.language as tl
from torch.multiprocessing.reductions import StorageWeakRef

from torchfuser.codegen.triton import instructions, packed_instructions, waits
from torchfuser.codegen.triton.kernel import Kernel
from torchfuser.compat.triton_interpreter import elementwise, integer, load_kernel, run_programs, scalar, switch_to
from torchfuser.compat.triton_types import TRITON_TYPES
from torchfuser.runtime.turns import Turns


def program_order(programs: int) -> Sequence[int]:
    """Any order must give the same result. Tests replace this to show that it does."""
    return range(programs)


def overlap_step(name: str, *args: Any) -> None:
    """Here no launch overlaps another, and there is no L2. Tests replace this to see what comes before the wait."""


class Interpreted:
    """Is called as `cuda.Launcher.launch` is. Memory on a GPU is copied to the host, and back afterwards."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        helpers = {name: _HELPERS[name] for name in (*instructions.HELPERS, *packed_instructions.HELPERS)}
        helpers |= {name: lambda *args, name=name: overlap_step(name, *args) for name in waits.OVERLAP_HELPERS}
        self.turns = Turns()
        helpers["pause"] = lambda arrived: switch_to(self.turns.pause(integer(arrived)))
        self.function = load_kernel(kernel.name, kernel.code, {"libdevice": _Libdevice(), **helpers})

    def __call__(self, _stream: Any, programs: int, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        storages = {StorageWeakRef(tensor.untyped_storage()): tensor.untyped_storage() for tensor in tensors}
        on_host = {key: storage.cpu() for key, storage in storages.items()}
        args = []
        for tensor, dtype in zip(tensors, self.kernel.pointers):
            start = on_host[StorageWeakRef(tensor.untyped_storage())].data_ptr()
            args.append(scalar(start + tensor.storage_offset() * tensor.element_size(), f"*{TRITON_TYPES[dtype]}"))
        args += [scalar(number, TRITON_TYPES[dtype]) for number, (dtype, _) in zip(numbers, self.kernel.numbers)]
        if cooperation := self.kernel.cooperation:
            ctypes.memset(integer(args[cooperation.counters]), 0, 4 * cooperation.words)
        run_programs(self.function, args, programs, program_order(programs), self.turns.map if cooperation else map)
        for key, storage in storages.items():
            if on_host[key] is not storage:
                storage.copy_(on_host[key])


def _flushed(x: torch.Tensor) -> torch.Tensor:
    """With zeros for subnormal values."""
    return torch.where(x.abs() < torch.finfo(torch.float32).tiny, x * 0, x)


def _packed(op: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda a, b: op(a.to(tl.float32), b.to(tl.float32)).to(a.dtype)


def _nibbles(shift: int, dtype: Any, base: int) -> Callable[..., Any]:
    return lambda x: (((x.to(tl.int32) >> shift) & 15) + base).to(tl.float32).to(dtype)


_NARROW = {"bfloat16": (tl.bfloat16, 128), "float16": (tl.float16, 1024)}

# What each of our helpers in PTX stands for.
_HELPERS: dict[str, Callable[..., Any]] = {
    "fast_exp": elementwise(torch.exp),
    "fast_exp2": elementwise(lambda x: _flushed(torch.exp2(x))),
    "fast_reciprocal": elementwise(lambda x: _flushed(1 / _flushed(x))),
    "divide_by_shared": elementwise(torch.div),
    "to_tf32": elementwise(lambda x: x.where(x.isnan(), (x.view(torch.int32) + 0x1000 & -0x2000).view(x.dtype))),
    "from_float8_pairs": elementwise(lambda x: x.view(torch.float8_e4m3fn).float(), tl.float32),
    **{f"packed_{op}_{name}": _packed(getattr(operator, op)) for op in ("add", "sub", "mul") for name in _NARROW},
    **{f"low_nibbles_{name}": _nibbles(0, *facts) for name, facts in _NARROW.items()},
    **{f"high_nibbles_{name}": _nibbles(4, *facts) for name, facts in _NARROW.items()},
    **dict.fromkeys(["widen_bytes_int8", "widen_bytes_uint8", "widen_pairs_bfloat16"], lambda x: x.to(tl.float32)),
    "to_bfloat16": lambda x: x.to(tl.bfloat16),
    "to_float8_e4m3fn": elementwise(lambda x: x.to(torch.float8_e4m3fn).view(torch.uint8), tl.uint8),
    "to_float8_e5m2": elementwise(lambda x: x.to(torch.float8_e5m2).view(torch.uint8), tl.uint8),
}

# The functions of CUDA's math library that PyTorch lacks, or has under another name.
_LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    "rint": torch.round,
    "fast_log2f": torch.log2,
    "cospi": lambda x: torch.sin(torch.pi * (0.5 - x.double().abs())).to(x.dtype),
    "sinpi": lambda x: torch.sin(torch.pi * x.double()).to(x.dtype),
    "fmod": lambda a, b: torch.as_tensor(numpy.fmod(a.numpy(), b.numpy())),  # exact, even where a / b overflows
    "logb": lambda x: (torch.frexp(x).exponent - 1).to(x.dtype),
    "normcdfinv": torch.special.ndtri,
    **{f"cyl_bessel_{name}": getattr(torch.special, name) for name in ("i0", "i1")},
    **{name: getattr(torch.special, f"bessel_{name}") for name in ("j0", "j1", "y0", "y1")},
}


class _Libdevice:
    """CUDA's math library, by PyTorch's CPU functions."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return elementwise(_LIBDEVICE.get(name) or getattr(torch, name, None) or getattr(torch.special, name))
