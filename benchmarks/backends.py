"""The ways to run a function that the races compare."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
import torch._inductor.config

OURS = "torchfuser"
# torchfuser with one option changed, which shows what that option is worth.
OUR_VARIANTS = {
    "overlap_launches": {"overlap_launches": True},
    "grid_waits": {"grid_waits": True},
    "no replay": {"replay": False},
    "no parallel_branches": {"parallel_branches": False},
}
# Inductor's best is the fastest of these. Each has its `mode`, and whether it treats parameters as constants.
INDUCTOR = {
    "default": ("default", False),
    "reduce-overhead": ("reduce-overhead", False),
    "max-autotune": ("max-autotune", False),
    "freezing": ("reduce-overhead", True),
    "max-autotune, freezing": ("max-autotune", True),
}
WITHOUT_GRAPHS = {"default": "default", "reduce-overhead": "default", "max-autotune": "max-autotune-no-cudagraphs"}


def is_ours(backend: str) -> bool:
    return backend == OURS or backend in OUR_VARIANTS


def inductor_modes(can_freeze: bool) -> list[str]:
    """Freezing changes nothing where there are gradients, or no parameters."""
    return [name for name, (_, freezes) in INDUCTOR.items() if can_freeze or not freezes]


@contextmanager
def compiled(fn: Callable, backend: str, dynamic: bool | None = None, own_graphs: bool = True) -> Iterator[Callable]:
    """The function under a backend, to be called inside this block.

    Without `own_graphs`, Inductor makes no CUDA graphs, so that the caller can capture one.
    """
    torch.compiler.reset()
    if backend == "eager":
        yield fn
    elif backend in INDUCTOR:
        mode, freezes = INDUCTOR[backend]
        with torch._inductor.config.patch(freezing=freezes):  # Dynamo reads it too, so it cannot be an option
            yield torch.compile(fn, mode=mode if own_graphs else WITHOUT_GRAPHS[mode], dynamic=dynamic)
    elif backend in OUR_VARIANTS:
        yield torch.compile(fn, backend=OURS, options=OUR_VARIANTS[backend], dynamic=dynamic)
    else:
        yield torch.compile(fn, backend=backend, dynamic=dynamic)


def worst_error(got, want) -> float:
    """The largest relative distance between two lists' tensors. It is NaN if any of them is."""
    errors = []
    for a, b in zip(got, want, strict=True):
        a, b = a.double(), b.double()
        errors.append((a - b).norm() / b.norm().clamp(min=torch.finfo(b.dtype).tiny))
    return float(torch.stack(errors).max())
