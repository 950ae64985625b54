"""Compiles kernels to cubins on a thread pool. No GPU is needed, and Triton's launcher is never built.

Triton's stages are run from here and not through `triton.compile`, whose own cache has no bound, fails
on a read-only disk, and starts each process by hashing all of Triton.
"""

import logging
import os
import pickle
import threading
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache
from typing import Any

import triton
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend

from torchfuser.codegen.kernel import Kernel
from torchfuser.codegen.triton_ops import TRITON_TYPES
from torchfuser.errors import CompilerBug
from torchfuser.progress import progress
from torchfuser.runtime import disk_cache
from torchfuser.runtime.loader import execute

log = logging.getLogger(__name__)

_PARSING = threading.Lock()  # CPython's parser is not safe to enter from two threads


@dataclass(frozen=True)
class Binary:
    name: str
    cubin: bytes
    threads: int
    shared_bytes: int


_started: dict[tuple[Kernel, int, frozenset[int]], Future[Binary]] = {}


def compile_kernel(
    kernel: Kernel, capability: int, misaligned: frozenset[int] = frozenset(), listings: dict[str, str] | None = None
) -> Binary:
    """For pointers that are 16-byte aligned, except the given ones. `listings` receives the text of each stage."""
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    settings = {
        "num_warps": kernel.warps,
        "enable_fp_fusion": False,  # each op rounds, as in eager
        "enable_reflect_ftz": False,  # and keeps subnormals
        "debug": "tl.device_assert" in kernel.code,
        "sanitize_overflow": False,
    }
    options = backend.parse_options(settings)
    metadata, context = {"target": target, **vars(options)}, libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    stages: dict[str, Any] = {}
    try:
        with _PARSING:
            source, spellings = _source(kernel, misaligned), backend.get_codegen_implementation(options)
            module = source.make_ir(target, options, spellings, backend.get_module_map(), context)
        backend.add_stages(stages, options, source.language)
        for name, stage in stages.items():
            module = stage(module, metadata)
            if listings is not None and name != "cubin":
                listings[name] = str(module)
    except OSError:  # ptxas needs temporary files
        raise
    except Exception as error:
        raise CompilerBug(f"Triton could not compile this kernel:\n{kernel.code}") from error
    if metadata["global_scratch_size"] or metadata["profile_scratch_size"]:
        raise CompilerBug(f"{kernel.name} wants scratch memory, which launches do not pass")
    return Binary(metadata["name"], module, 32 * metadata["num_warps"], metadata["shared"])


def _source(kernel: Kernel, misaligned: frozenset[int]) -> ASTSource:
    function = execute(kernel.code, {})[kernel.name]
    parameters = [(f"*{TRITON_TYPES[dtype]}", 1 if n in misaligned else 16) for n, dtype in enumerate(kernel.pointers)]
    parameters += [(TRITON_TYPES[dtype], factor) for dtype, factor in kernel.numbers]
    types = {name: text for name, (text, _) in zip(function.arg_names, parameters, strict=True)}
    attributes = {(n,): [["tt.divisibility", factor]] for n, (_, factor) in enumerate(parameters) if factor > 1}
    return ASTSource(function, types, {}, attributes)


@cache
def _toolchain(capability: int) -> tuple[Any, ...]:
    ptxas = make_backend(GPUTarget("cuda", capability, 32)).hash()
    return triton.__version__, os.path.getsize(libtriton.__file__), ptxas, capability


def _cached_binary(kernel: Kernel, capability: int, misaligned: frozenset[int]) -> Binary:
    knobs = libtriton.get_cache_invalidating_env_vars(), triton.knobs.nvidia.libdevice_path
    key = disk_cache.key_of(kernel, sorted(misaligned), _toolchain(capability), knobs)
    if stored := disk_cache.read(key):
        return pickle.loads(stored)
    binary = compile_kernel(kernel, capability, misaligned)
    log.info("compiled %s for sm_%d", kernel.name, capability)
    disk_cache.write(key, pickle.dumps(binary))
    return binary


@cache
def _pool(_process: int) -> ThreadPoolExecutor:  # a forked child inherits no threads
    return ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "torchfuser-compile")


def start_compiling(kernel: Kernel, capability: int, misaligned: frozenset[int] = frozenset()) -> Future[Binary]:
    job = kernel, capability, misaligned
    if job not in _started:
        _started[job] = _pool(os.getpid()).submit(_cached_binary, *job)
    return _started[job]


def binary_of(kernel: Kernel, capability: int, misaligned: frozenset[int] = frozenset()) -> Binary:
    """If it is not ready, this waits for every kernel that is compiling, since the others are needed next."""
    future = start_compiling(kernel, capability, misaligned)
    if not future.done():
        pending = [other for other in list(_started.values()) if not other.done()]
        list(progress(as_completed(pending), "compiling kernels", len(pending)))
    if future.exception():  # the next call tries again
        _started.pop((kernel, capability, misaligned), None)
    return future.result()
