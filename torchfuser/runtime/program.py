"""Links a host program with its kernels."""

import os
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch

from torchfuser.codegen.host import HostProgram
from torchfuser.codegen.kernel import Kernel
from torchfuser.runtime import cuda, interpreter, memory
from torchfuser.runtime.loader import execute

Runnable = Callable[[list[Any]], Any]


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


@lru_cache(maxsize=4096)
def _launcher(kernel: Kernel, device: torch.device, capability: int, interpreted: bool) -> Callable[..., None]:
    return interpreter.Interpreted(kernel) if interpreted else cuda.Launcher(kernel, capability)


def link(program: HostProgram, device: torch.device, capability: int) -> Runnable:
    on_gpu = device.type == "cuda"
    names = {
        "Empty": memory.allocator(device),
        "View": memory.view,
        "Span": memory.span,
        "Traced": memory.as_traced,
        "CurrentStream": partial(torch._C._cuda_getCurrentRawStream, device.index) if on_gpu else lambda: None,
        "Constants": program.constants,
        **{
            kernel.name: _launcher(kernel, device, capability, interpreting() or not on_gpu)
            for kernel in program.kernels
        },
    }
    run = execute(program.source, names)["run"]
    return cuda.on_device(device.index, run) if on_gpu else run
