"""The GPU that a plan is for, and the sizes that it is made at. Both are plain values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchfuser.errors import OptionError
from torchfuser.ir.sizes import Size, evaluate, symbols_in

OLDEST_CAPABILITY = 75
COPY_SHARE = 0.9  # of the memory's peak bandwidth, which a device copy reaches
KB, MB, GB = 1 << 10, 1 << 20, 1 << 30
REGISTERS = 65536  # per SM, on every GPU that is named here
RESERVED_SHARED_BYTES = KB  # that CUDA keeps for each resident program, from sm_80

ISSUED_PER_CYCLE = 128  # instructions of threads on one SM: four warps can issue at once
CYCLES_PER_US = 1700.0  # a typical clock
ISSUE_SHARE = 0.75  # since not every warp is ready in every cycle

UNKNOWN_SIZE = 4096  # what a size that depends on data is taken to be: large, since only then does speed matter


@dataclass(frozen=True)
class Target:
    name: str
    capability: int  # 90 for sm_90
    sms: int
    registers: int  # 32-bit registers per SM
    l2_bytes: int
    bytes_per_us: float  # what a device copy reaches
    launch_us: float = 2.0
    shared_bytes: int = 64 * KB  # the most shared memory that one program may have; no supported GPU has less
    sm_shared_bytes: int = 64 * KB  # that the programs on one SM have together
    memory_bytes: int = 80 * GB

    @property
    def prefetches(self) -> bool:
        """Whether it can load into shared memory in the background."""
        return self.capability >= 80

    @property
    def instructions_per_us(self) -> float:
        return self.sms * ISSUED_PER_CYCLE * CYCLES_PER_US * ISSUE_SHARE

    @property
    def has_tensor_cores(self) -> bool:
        """That Triton uses."""
        return self.capability >= 80

    def flops_per_us(self, dtype: torch.dtype, tf32: bool = False) -> float:
        """The peak rate of matrix products."""
        known = max(capability for capability in _PRODUCT_FLOPS if capability <= max(self.capability, 75))
        in_16_bits, in_float32 = _PRODUCT_FLOPS[known]
        if dtype.itemsize == 2 or (tf32 and self.has_tensor_cores):
            return self.sms * CYCLES_PER_US * in_16_bits * 2 / dtype.itemsize
        return self.sms * CYCLES_PER_US * in_float32

    @property
    def bytes_per_launch(self) -> float:
        """The traffic that takes as long as a launch: the line between small and large."""
        return self.bytes_per_us * self.launch_us


# Of one SM in a cycle, from a capability on: with 16-bit operands and float32 sums, and without tensor cores.
_PRODUCT_FLOPS = {75: (1024, 128), 80: (2048, 128), 86: (512, 256), 90: (4096, 256), 100: (8192, 256), 120: (512, 256)}

# The most shared memory of a program, and that of an SM, by capability. From sm_80, CUDA keeps 1 KB for each program.
_SHARED_KB = {75: (64, 64), 80: (163, 164), 89: (99, 100), 90: (227, 228), 100: (227, 228), 120: (99, 100)}


def _gpu(name: str, capability: int, sms: int, l2_mb: int, memory_gb: int, copy_gb_per_s: float) -> Target:
    per_program, per_sm = _SHARED_KB[capability]
    memory = {"shared_bytes": per_program * KB, "sm_shared_bytes": per_sm * KB, "memory_bytes": memory_gb * GB}
    return Target(f"NVIDIA {name}", capability, sms, REGISTERS, l2_mb * MB, 1e3 * copy_gb_per_s, **memory)


GPUS = {
    "T4": _gpu("T4", 75, sms=40, l2_mb=4, memory_gb=16, copy_gb_per_s=COPY_SHARE * 320),
    "A100": _gpu("A100", 80, sms=108, l2_mb=40, memory_gb=80, copy_gb_per_s=COPY_SHARE * 2039),  # SXM
    "L4": _gpu("L4", 89, sms=58, l2_mb=48, memory_gb=24, copy_gb_per_s=COPY_SHARE * 300),
    "RTX 4090": _gpu("RTX 4090", 89, sms=128, l2_mb=72, memory_gb=24, copy_gb_per_s=COPY_SHARE * 1008),
    "H100": _gpu("H100", 90, sms=132, l2_mb=50, memory_gb=80, copy_gb_per_s=3000),  # SXM, whose peak is 3350
    "H200": _gpu("H200", 90, sms=132, l2_mb=60, memory_gb=141, copy_gb_per_s=COPY_SHARE * 4800),
    "B200": _gpu("B200", 100, sms=148, l2_mb=126, memory_gb=180, copy_gb_per_s=COPY_SHARE * 8000),
    "RTX 5090": _gpu("RTX 5090", 120, sms=170, l2_mb=96, memory_gb=32, copy_gb_per_s=COPY_SHARE * 1792),
}
H100 = GPUS["H100"]


def target_named(name: object) -> Target:
    """Case, spaces and the brand do not matter, so "NVIDIA GeForce RTX 4090" and "rtx4090" are one GPU."""
    for known, target in GPUS.items():
        if isinstance(name, str) and _model(name) == _model(known):
            return target
    raise OptionError(f"unknown GPU {name!r}; torchfuser knows: {', '.join(GPUS)}")


def _model(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|[\s_-]", "", name.lower())


def target_for(device: torch.device) -> Target:
    """The GPU at hand, or else an H100."""
    if not torch.cuda.is_available():
        return H100
    gpu: Any = torch.cuda.get_device_properties(device if device.type == "cuda" else None)
    peak = 2 * gpu.memory_clock_rate / 1e3 * gpu.memory_bus_width / 8  # two transfers a cycle, from kHz and bits
    return Target(
        gpu.name,
        capability=10 * gpu.major + gpu.minor,
        sms=gpu.multi_processor_count,
        registers=gpu.regs_per_multiprocessor,
        l2_bytes=gpu.L2_cache_size,
        bytes_per_us=COPY_SHARE * peak,
        shared_bytes=gpu.shared_memory_per_block_optin,
        sm_shared_bytes=gpu.shared_memory_per_multiprocessor,
        memory_bytes=gpu.total_memory,
    )


@dataclass(frozen=True)
class Example:
    """The sizes of the call that a plan is made for."""

    values: Mapping[str, int] = field(default_factory=dict)
    general: bool = False  # the plan must hold for every size

    def estimate(self, size: Size) -> int:
        """For choices of speed only. A size that depends on data is taken to be large."""
        if type(size) is int:
            return size
        large = evaluate(size, {name: self.values.get(name, UNKNOWN_SIZE) for name in symbols_in(size)})
        if large > 0:
            return large
        # What data leaves of a dimension, as in 6 - u0, is large where the data is small.
        small = evaluate(size, {name: self.values.get(name, 1) for name in symbols_in(size)})
        return small if small >= 0 else large

    def assumable(self, size: Size) -> bool:
        """Whether a plan may rely on this size's class, which is then checked before each run."""
        return type(size) is int or (not self.general and symbols_in(size) <= self.values.keys())
