"""Links a host program with its kernels."""

import logging
import os
import traceback
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch

from torchfuser.codegen.host.writer import HostProgram
from torchfuser.codegen.triton.kernel import Kernel
from torchfuser.compat import cuda_bindings
from torchfuser.compat.generated_source import run_generated_source
from torchfuser.errors import TorchfuserError
from torchfuser.ir.target import Target
from torchfuser.lowering.ops.random import SEED_RANGE
from torchfuser.runtime import cuda, interpreter, memory
from torchfuser.runtime.replay import replay
from torchfuser.runtime.replay.pieces import InPieces

log = logging.getLogger(__name__)

Runnable = Callable[[list[Any]], Any]


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def gpu_index(device: torch.device) -> int | None:
    """The GPU on which kernels for this device are launched, if they are not interpreted."""
    return device.index if device.type == "cuda" and not interpreting() else None


@lru_cache(maxsize=4096)
def _launcher(kernel: Kernel, device: torch.device, capability: int, interpreted: bool) -> Callable[..., None]:
    return interpreter.Interpreted(kernel) if interpreted else cuda.Launcher(kernel, capability).launch


class Linked:
    """Its kernels start compiling at once."""

    def __init__(self, program: HostProgram, device: torch.device, target: Target, **provided: Any) -> None:
        self.program, self.device, self.target = program, device, target
        self.empty = memory.allocator(device)
        gpu = self.gpu = gpu_index(device)
        interpreted = gpu is None
        names = {
            "Empty": self.empty,
            **memory.HOST_NAMES,
            "CurrentStream": partial(cuda_bindings.current_raw_stream, gpu) if gpu is not None else lambda: None,
            "Seed": partial(torch.randint, *SEED_RANGE, [1], dtype=torch.int64, device=device),
            "Branch": lambda number, count: None,  # only a capture follows them
            "Constants": program.constants,
            "UserLines": program.user_lines,
        }
        for kernel in program.kernels:
            names[kernel.name] = _launcher(kernel, device, target.capability, interpreted)
        self.run = run_generated_source(program.source, names | provided)["run"]
        self.pieces = [(Linked(piece, device, target), slots) for piece, slots in program.pieces]

    def on_its_device(self, run: Runnable) -> Runnable:
        return run if self.gpu is None else cuda.on_device(self.gpu, run)

    def directly(self, args: list[Any]) -> Any:
        return self.on_its_device(self.run)(args)

    def replayed(self, sizes: Mapping[str, Any], gpu: int) -> Runnable:
        """For these values of the symbols: whole if that can be, and else in pieces."""
        pieces = [(piece.replayed(sizes, gpu), slots) for piece, slots in self.pieces]
        otherwise = InPieces(pieces, sizes) if any(isinstance(run, replay.Replay) for run, _ in pieces) else self.run
        facts = self.program.capturable
        if facts is None:
            return otherwise
        refusal = facts if isinstance(facts, str) else replay.why_not(facts, sizes, self.target)
        if isinstance(facts, str) or refusal:
            log.debug(
                "a graph is %s, since %s",
                "launched directly" if otherwise is self.run else "replayed in pieces",
                refusal,
            )
            return otherwise
        # Only a capture turns an overlapping launch into an edge that lets kernels overlap.
        may_build = not facts.calls_aten and not any(kernel.overlaps for kernel in self.program.kernels)
        return replay.Replay(
            self.run, otherwise, self.empty, facts, self.target, gpu, facts.peak_bytes(sizes), may_build
        )


def add_user_line(error: Exception) -> None:
    """Tells an error that came through a host program which of the user's lines was running."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [frame.f_globals.get("UserLines", {}).get(number) for frame, number in frames]
    line = next(filter(None, reversed(lines)), None)
    if line and isinstance(error, TorchfuserError):
        error.line = error.line or line
    elif line and (note := f"torchfuser was running {line}") not in getattr(error, "__notes__", ()):
        error.add_note(note)
