"""Compiles kernels to cubins on a thread pool, and keeps them. No GPU is needed, nor is Triton's launcher built."""

import logging
import os
import pickle
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from functools import cache

from torchfuser.codegen.triton.kernel import Kernel
from torchfuser.compat.triton_stages import Binary, Job, can_compile_here, run_stages, toolchain
from torchfuser.compat.triton_types import TRITON_TYPES
from torchfuser.errors import CompilerBug
from torchfuser.ir.nest import VECTOR_BYTES
from torchfuser.ir.target import REGISTERS
from torchfuser.progress import progress
from torchfuser.runtime import disk_cache
from torchfuser.runtime.compile_worker import run_in_worker
from torchfuser.runtime.resources import resources_of

log = logging.getLogger(__name__)

MOST_THREADS = 16  # bounds the memory and the processes that compiling takes on a large host
MOST_REGISTERS = 255  # of a thread

_started: dict[tuple[Kernel, int, frozenset[int]], Future[Binary]] = {}


def compile_kernel(
    kernel: Kernel, capability: int, misaligned: frozenset[int] = frozenset(), listings: dict[str, str] | None = None
) -> Binary:
    """For pointers that are 16-byte aligned, except the given ones. `listings` receives the text of each stage."""
    parameters = [
        (f"*{TRITON_TYPES[dtype]}", 1 if number in misaligned else VECTOR_BYTES)
        for number, dtype in enumerate(kernel.pointers)
    ]
    parameters += [(TRITON_TYPES[dtype], factor) for dtype, factor in kernel.numbers]
    job = Job(kernel.name, kernel.code, tuple(parameters), kernel.warps, capability, listed=listings is not None)
    if kernel.cooperation:  # a variant for misaligned pointers may then spill, but it still fits
        job = replace(job, registers=kernel.cooperation.registers)
    run = run_stages if can_compile_here() else run_in_worker
    binary, texts = run(job)
    if "tl.dot" in kernel.code:  # ptxas spills for an occupancy that the shared memory of a product rules out anyway
        used, most = resources_of(binary), min(MOST_REGISTERS, REGISTERS // binary.threads)
        if used.spilled_bytes and used.registers < most:
            binary, texts = run(replace(job, registers=most))
    if listings is not None:
        listings.update(texts)
    return binary


def _compile_variant(kernel: Kernel, capability: int, misaligned: frozenset[int]) -> Binary:
    """Planning has held only the aligned variant to the GPU's shared memory, and a launch cannot plan again.

    Narrow accesses take other layouts, and a change of layout may move more at once. What it moves at once
    falls with the warps. A kernel's text holds for fewer warps too, since each thread only gets more lanes.
    """
    binary = compile_kernel(kernel, capability, misaligned)
    if not misaligned or kernel.shared_limit is None or binary.shared_bytes <= kernel.shared_limit:
        return binary
    if kernel.warps == 1:
        raise CompilerBug(
            f"for tensors that are not 16-byte aligned, {kernel.name} needs {binary.shared_bytes} bytes of "
            f"shared memory, and the GPU has {kernel.shared_limit}"
        )
    return _compile_variant(replace(kernel, warps=kernel.warps // 2), capability, misaligned)


def _cached_binary(kernel: Kernel, capability: int, misaligned: frozenset[int]) -> Binary:
    key = disk_cache.key_of(kernel, sorted(misaligned), toolchain(capability))
    if stored := disk_cache.read(key):
        return pickle.loads(stored)
    binary = _compile_variant(kernel, capability, misaligned)
    log.info("compiled %s for sm_%d", kernel.name, capability)
    disk_cache.write(key, pickle.dumps(binary))
    return binary


@cache
def _pool(_process: int) -> ThreadPoolExecutor:  # a forked child inherits no threads
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_THREADS), "torchfuser-compile")


def start_compiling(kernel: Kernel, capability: int, misaligned: frozenset[int] = frozenset()) -> Future[Binary]:
    variant = kernel, capability, misaligned
    if variant not in _started:
        _started[variant] = _pool(os.getpid()).submit(_cached_binary, *variant)
    return _started[variant]


def binary_of(kernel: Kernel, capability: int, misaligned: frozenset[int] = frozenset()) -> Binary:
    """If it is not ready, this waits for every kernel that is compiling, since the others are needed next."""
    future = start_compiling(kernel, capability, misaligned)
    if not future.done():
        pending = [other for other in list(_started.values()) if not other.done()]
        list(progress(as_completed(pending), "compiling kernels", len(pending)))
    return _result(kernel, capability, misaligned)


def binaries_of(kernels: Sequence[Kernel], capability: int) -> list[Binary]:
    """The aligned variants. They compile side by side, and no other kernel is waited for."""
    for kernel in kernels:
        start_compiling(kernel, capability)
    return [_result(kernel, capability, frozenset()) for kernel in kernels]


def _result(kernel: Kernel, capability: int, misaligned: frozenset[int]) -> Binary:
    future = start_compiling(kernel, capability, misaligned)
    if future.exception():  # the next call tries again
        _started.pop((kernel, capability, misaligned), None)
    return future.result()
