"""Loads cubins and launches them through the CUDA driver, with packed arguments."""

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, reduce
from operator import or_
from typing import Any

import torch
from cuda.bindings import driver

from torchfuser.codegen.triton.kernel import Kernel
from torchfuser.compat import cuda_bindings
from torchfuser.compat.triton_stages import Binary
from torchfuser.errors import LaunchError
from torchfuser.ir.nest import VECTOR_BYTES
from torchfuser.runtime.compiler import binary_of, start_compiling
from torchfuser.runtime.memory import spanned

DEFAULT_SHARED_BYTES = 48 << 10  # CUDA gives a kernel more only if it is asked to
_MISALIGNED_BITS = VECTOR_BYTES - 1  # of an address
_address = torch.Tensor.data_ptr


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def checked(what: str, returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if status:
        raise LaunchError(f"{what} failed: {status!r}")
    return results[0] if results else None


@cache
def primary_context(index: int) -> Any:
    checked("cuInit", driver.cuInit(0))
    device = checked("cuDeviceGet", driver.cuDeviceGet(index))
    return checked("cuDevicePrimaryCtxRetain", driver.cuDevicePrimaryCtxRetain(device))


def on_device(index: int, run: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`run` with a device current. A thread that has made no CUDA call yet, like autograd's, has no context."""
    enter, restore, thread = cuda_bindings.enter_device, cuda_bindings.restore_device, _thread

    def run_on_device(args: list[Any]) -> Any:
        previous = enter(index)
        try:
            if not thread.has_context:
                _bind_context(index)
            return run(args)
        finally:
            if previous != index:
                restore(previous)

    return run_on_device


def _bind_context(index: int) -> None:
    context = primary_context(index)
    if not int(driver.cuCtxGetCurrent()[1]):  # one that the user has made current must stay so
        checked("cuCtxSetCurrent", driver.cuCtxSetCurrent(context))
    _thread.has_context = True


class Launcher:
    """One kernel on one device. It compiles in the background, and loads at its first launch."""

    def __init__(self, kernel: Kernel, capability: int) -> None:
        self.kernel, self.capability = kernel, capability
        self.aligned: tuple[Any, int, int] | None = None  # what `load` gave for pointers that are all aligned
        self.load = cache(self._load)
        start_compiling(kernel, capability)

        # Each parameter has a slot of 8 bytes, whose low end the driver reads. Triton adds two scratch pointers.
        codes = "Q" * len(kernel.pointers) + "".join("d" if d.is_floating_point else "q" for d, _ in kernel.numbers)
        self.pack = struct.Struct("<" + codes).pack_into
        self.slots = (ctypes.c_uint64 * (len(codes) + 2))()
        self.table = (ctypes.c_void_p * len(self.slots))(
            *(ctypes.addressof(self.slots) + 8 * n for n in range(len(self.slots)))
        )
        self.table_address = ctypes.addressof(self.table)
        self.lock = threading.Lock()  # the driver reads the slots with the GIL released
        self.cooperation = kernel.cooperation
        self.enqueue = driver.cuLaunchKernel
        if kernel.cooperation:  # the driver then starts all its programs together, or refuses
            self.enqueue = lambda *settings: driver.cuLaunchCooperativeKernel(*settings[:-1])
        elif kernel.overlaps:
            self.enqueue = _overlapping_launch()

    def _load(self, misaligned: frozenset[int]) -> tuple[Any, int, int]:
        """The driver's function, and the threads and bytes of shared memory that each of its programs takes."""
        binary = binary_of(self.kernel, self.capability, misaligned)
        module = checked(f"loading {binary.name}", driver.cuModuleLoadData(binary.cubin))
        function = checked(f"finding {binary.name}", driver.cuModuleGetFunction(module, binary.name.encode()))
        if binary.shared_bytes > DEFAULT_SHARED_BYTES:
            attribute = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(f"sizing {binary.name}", driver.cuFuncSetAttribute(function, attribute, binary.shared_bytes))
        if self.cooperation and (resident := _most_resident(function, binary)) < self.cooperation.programs:
            raise LaunchError(
                f"the {self.cooperation.programs} programs of {binary.name} wait for each other, and this GPU can run "
                f"only {resident} of them together. Compile without the option grid_waits"
            )
        return function, binary.threads, binary.shared_bytes

    def launch(self, stream: Any, programs: int, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> None:
        """`stream` is a handle, or the Builder of a graph."""
        if programs <= 0:
            return
        addresses = [*map(_address, tensors)]
        loaded = self.aligned
        if reduce(or_, addresses) & _MISALIGNED_BITS:
            tensors = [_aligned(t) if n in self.kernel.overread else t for n, t in enumerate(tensors)]
            addresses = [*map(_address, tensors)]
            loaded = self.load(frozenset(n for n, address in enumerate(addresses) if address & _MISALIGNED_BITS))
        elif loaded is None:
            loaded = self.aligned = self.load(frozenset())
        function, threads, shared_bytes = loaded
        if cooperation := self.cooperation:
            _zero(addresses[cooperation.counters], cooperation.words, stream)
        with self.lock:
            self.pack(self.slots, 0, *addresses, *numbers)
            if type(stream) is not int:
                stream.add_kernel(function, programs, threads, shared_bytes, self.table_address)
                if cooperation:
                    stream.make_cooperative()
                return
            returned = self.enqueue(
                function, programs, 1, 1, threads, 1, 1, shared_bytes, stream, self.table_address, 0
            )
        if returned[0]:
            checked(f"launching {self.kernel.name}", returned)


def _most_resident(function: Any, binary: Binary) -> int:
    """The programs that a cooperative launch may have."""
    device, attributes = checked("finding the device", driver.cuCtxGetDevice()), driver.CUdevice_attribute
    ask = lambda attribute: checked("asking about the device", driver.cuDeviceGetAttribute(attribute, device))
    if not ask(attributes.CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH):
        return 0
    per_sm = driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(function, binary.threads, binary.shared_bytes)
    return checked(f"sizing {binary.name}", per_sm) * ask(attributes.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)


def _zero(address: int, words: int, stream: Any) -> None:
    """Each launch has counters of its own, and each replay zeroes them again. So no two ever share a count."""
    if type(stream) is int:
        checked("zeroing counters", driver.cuMemsetD32Async(address, 0, words, stream))
    else:
        stream.add_zeroing(address, words)


def _overlapping_launch() -> Callable[..., Any]:
    """cuLaunchKernel, for a kernel that may start before the one ahead of it has ended."""
    attribute, config = driver.CUlaunchAttribute(), driver.CUlaunchConfig()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs = [attribute], 1

    def enqueue(function: Any, *settings: Any) -> Any:
        config.gridDimX, config.gridDimY, config.gridDimZ = settings[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = settings[3:6]
        config.sharedMemBytes, config.hStream = settings[6:8]
        return driver.cuLaunchKernelEx(config, function, *settings[8:])

    return enqueue


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """A read to the next 16-byte boundary stays inside the allocation only if the tensor starts on one."""
    return spanned(tensor).clone() if _address(tensor) & _MISALIGNED_BITS else tensor
