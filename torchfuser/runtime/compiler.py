"""Compiles kernels to cubins on a thread pool. No GPU is needed, and Triton's launcher is never built."""

import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from torchfuser.codegen.kernel import Kernel
from torchfuser.codegen.triton_ops import TRITON_TYPES
from torchfuser.errors import CompilerBug
from torchfuser.runtime.loader import execute

_PARSING = threading.Lock()  # CPython's parser is not safe to enter from two threads


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int


def compile_kernel(kernel: Kernel, capability: int, misaligned: frozenset[int] = frozenset()) -> Any:
    """Triton's compiled kernel, for pointers that are 16-byte aligned except for the given ones."""
    with _PARSING:
        function = execute(kernel.code, {})[kernel.name]
    types = [f"*{TRITON_TYPES[dtype]}" for dtype in kernel.pointers] + [
        TRITON_TYPES[dtype] for dtype, _ in kernel.numbers
    ]
    factors = [1 if n in misaligned else 16 for n in range(len(kernel.pointers))] + [
        factor for _, factor in kernel.numbers
    ]
    attributes = {(n,): [["tt.divisibility", factor]] for n, factor in enumerate(factors) if factor > 1}
    options = {
        "num_warps": kernel.warps,
        "enable_fp_fusion": False,  # each op rounds, as in eager
        "enable_reflect_ftz": False,  # and keeps subnormals
        "debug": "tl.device_assert" in kernel.code,
        "sanitize_overflow": False,
    }
    source = ASTSource(function, dict(zip(function.arg_names, types, strict=True)), {}, attributes)
    try:
        return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    except Exception as error:
        raise CompilerBug(f"Triton could not compile this kernel:\n{kernel.code}") from error


def _binary(kernel: Kernel, capability: int, misaligned: frozenset[int]) -> Binary:
    compiled = compile_kernel(kernel, capability, misaligned)
    metadata = compiled.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise CompilerBug(f"{kernel.name} wants scratch memory, which launches do not pass")
    return Binary(metadata.name, compiled.asm["cubin"], 32 * metadata.num_warps, metadata.shared)


@cache
def _pool(_process: int) -> ThreadPoolExecutor:  # a forked child inherits no threads
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "torchfuser-compile")


@cache
def start_compiling(kernel: Kernel, capability: int, misaligned: frozenset[int] = frozenset()) -> Future[Binary]:
    return _pool(os.getpid()).submit(_binary, kernel, capability, misaligned)
