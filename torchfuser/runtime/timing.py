"""Times a host program on the GPU, on inputs of its own making. It leaves PyTorch's generators as they were."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import torch
from torch.utils._python_dispatch import _disable_current_modes

from torchfuser.codegen.host.writer import HostProgram
from torchfuser.ir.sizes import evaluate
from torchfuser.ir.target import Target
from torchfuser.ir.tensor import Tensor
from torchfuser.runtime import memory
from torchfuser.runtime.program import Linked, gpu_index

RUNS = 9
EVICTED = 2  # times the L2 is written before each run, since weights come from memory in a real model
EVICTIONS = 6  # in a row, so that the host has queued all of a run before the GPU begins it

# The microseconds of each program, for these inputs and these values of the symbols.
Timer: TypeAlias = Callable[[Sequence[HostProgram], Sequence[Tensor], Mapping[str, int]], list[float]]


def timer_for(device: torch.device, target: Target) -> Timer | None:
    """There is none without the GPU that the plan is for, or while its stream is being captured."""
    if gpu_index(device) is None or target.name != torch.cuda.get_device_name(device):
        return None
    if torch.cuda.is_current_stream_capturing():
        return None

    def times_us(programs: Sequence[HostProgram], inputs: Sequence[Tensor], sizes: Mapping[str, int]) -> list[float]:
        runs = [Linked(program, device, target, Sizes=sizes).directly for program in programs]
        with (
            _disable_current_modes(),
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
            torch.cuda.device(device),
        ):
            generator = torch.Generator(device).manual_seed(0)
            args = [_made_up(tensor, sizes, generator) for tensor in inputs]
            evicted = torch.empty(EVICTED * target.l2_bytes, dtype=torch.uint8, device=device)
            return [_time_us(run, args, evicted) for run in runs]

    return times_us


def _made_up(tensor: Tensor, sizes: Mapping[str, int], generator: torch.Generator) -> torch.Tensor:
    """Integers are zeros, which are valid as indices."""
    shape, strides = ([evaluate(size, sizes) for size in part] for part in (tensor.shape, tensor.strides))
    flat = torch.zeros(memory.span(shape, strides), dtype=tensor.dtype, device=tensor.device)
    if tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1:
        flat.normal_(generator=generator)
    return flat.as_strided(shape, strides)


def _time_us(run: Callable[[list[torch.Tensor]], object], args: list[torch.Tensor], evicted: torch.Tensor) -> float:
    run(list(args))
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(RUNS)]
    for start, end in spans:
        for _ in range(EVICTIONS):
            evicted.max()
        start.record()
        run(list(args))
        end.record()
    spans[-1][1].synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in spans)
