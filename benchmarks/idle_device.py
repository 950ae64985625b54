"""A GPU that does no work, so that the host's side of a replay can be studied without one.

Tensors are CPU tensors whose memory is never touched. Their addresses are those that PyTorch's caching allocator
would give, since they decide whether a call finds its graph and what is staged.
"""

import bisect
import ctypes
import mmap
import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from cuda.bindings import driver
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from torchfuser.compat import cuda_bindings
from torchfuser.runtime import cuda, memory, program

MB, TOTAL_BYTES = 1 << 20, 80 << 30
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # parameters of mallopt

guards = torch._C._dynamo.guards


class BestFit:
    """A pool of the caching allocator. It splits the smallest free block that fits, and merges free neighbours."""

    def __init__(self, least_left):
        self.least_left, self.segments = least_left, []
        self.free = []  # sizes and addresses, in order
        self.starts, self.ends = {}, {}  # the size of the free block that starts, or ends, at an address

    def take(self, nbytes, segment_bytes):
        if not self.free or self.free[-1][0] < nbytes:
            self.segments.append(mmap.mmap(-1, segment_bytes + mmap.PAGESIZE))  # the gap keeps segments from merging
            self.give(segment_bytes, ctypes.addressof(ctypes.c_char.from_buffer(self.segments[-1])))
        size, address = self.free[bisect.bisect(self.free, (nbytes, 0))]
        self._remove(size, address)
        if size - nbytes < self.least_left:
            return size, address
        self.give(size - nbytes, address + nbytes)
        return nbytes, address

    def give(self, size, address):
        if after := self.starts.get(address + size):
            self._remove(after, address + size)
            size += after
        if before := self.ends.get(address):
            self._remove(before, address - before)
            size, address = size + before, address - before
        bisect.insort(self.free, (size, address))
        self.starts[address] = self.ends[address + size] = size

    def _remove(self, size, address):
        self.free.remove((size, address))
        del self.starts[address], self.ends[address + size]


class CachingAllocator:
    """With the default sizes of c10/core/AllocatorConfig.h."""

    def __init__(self):
        self.small, self.large = BestFit(512), BestFit(MB + 1)
        self.allocated = self.peak = 0

    @property
    def reserved(self):
        return sum(len(segment) - mmap.PAGESIZE for segment in self.small.segments + self.large.segments)

    def empty(self, shape, strides, dtype):
        if not (nbytes := memory.span(shape, strides) * dtype.itemsize):
            return guards._empty_strided_cpu(shape, strides, dtype)
        rounded = -(-nbytes // 512) * 512
        if rounded <= MB:
            pool, segment_bytes = self.small, 2 * MB
        else:
            pool, segment_bytes = self.large, 20 * MB if rounded < 10 * MB else -(-rounded // (2 * MB)) * 2 * MB
        size, address = pool.take(rounded, segment_bytes)
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        block = (ctypes.c_char * nbytes).from_address(address)
        weakref.finalize(block, self._release, pool, size, address)
        return guards._reinterpret_tensor(torch.frombuffer(block, dtype=dtype), tuple(shape), tuple(strides), 0)

    def _release(self, pool, size, address):
        self.allocated -= size
        pool.give(size, address)


class IdleAten(TorchDispatchMode):
    """Ops allocate their results, and compute nothing."""

    def __init__(self, device):
        super().__init__()
        self.device, self.fake_mode = device, FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op.is_view or op.overloadpacket in (torch.ops.aten.set_, torch.ops.aten.new_empty):
            return op(*args, **kwargs or {})
        if op._schema.is_mutable:
            return (kwargs or {}).get("out", args[0]) if op._schema.returns else None
        with self.fake_mode:
            traced = op(*args, **kwargs or {})
        return tree_map_only(torch.Tensor, lambda t: self.device.empty(tuple(t.shape), t.stride(), t.dtype), traced)


def nothing(*_args, **_kwargs):
    return None


class IdleDevice:
    """It patches this process for good."""

    def __init__(self):
        self.allocator = self.current = CachingAllocator()
        self.private = CachingAllocator()  # what captures allocate from
        self.recorded = self.replayed = 0
        # Like the caching allocator, malloc must keep freed memory, and not go to the system for each large tensor.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)

        stream = SimpleNamespace(cuda_stream=1, wait_stream=nothing, synchronize=nothing)
        graph = SimpleNamespace(capture_begin=self._begin, capture_end=self._end, replay=self._replay, pool=nothing)
        program.gpu_index, program._launcher = lambda device: 0, lambda *kernel: nothing
        memory.allocator = lambda device: self.empty
        cuda._bind_context = lambda index: setattr(cuda._thread, "has_context", True)
        cuda.driver = SimpleNamespace(
            CUstream_flags=driver.CUstream_flags,
            cuStreamCreate=lambda flags: (0, 1),
            cuStreamIsCapturing=lambda stream: (0, driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE),
            cuMemcpyDtoDAsync=lambda *copy: (0,),
        )
        torch._foreach_copy_ = nothing
        torch.cuda.CUDAGraph = type("CUDAGraph", (), vars(graph))
        torch.cuda.ExternalStream = torch.cuda.current_stream = lambda *handle: stream
        torch.cuda.stream = lambda stream: nullcontext()
        torch.cuda.is_current_stream_capturing = lambda: False
        torch.cuda.set_stream = torch.cuda._sleep = nothing
        torch.cuda.graph_pool_handle = lambda: (0, 1)
        torch.cuda.get_allocator_backend = lambda: "native"
        torch.cuda.mem_get_info = lambda index: (TOTAL_BYTES, TOTAL_BYTES)
        torch.cuda.memory_reserved = lambda index: self.private.reserved
        torch.cuda.memory_snapshot = lambda *pool: [{"total_size": self.private.reserved}]
        torch.cuda.get_device_properties = lambda index: SimpleNamespace(total_memory=TOTAL_BYTES)
        cuda_bindings.CAPTURE_SPARES_THE_GENERATOR = True  # so that every version of PyTorch takes the same path
        cuda_bindings.current_raw_stream = cuda_bindings.enter_device = cuda_bindings.restore_device = lambda index: 0
        cuda_bindings.begin_allocating_to_pool = cuda_bindings.end_allocating_to_pool = nothing
        cuda_bindings.release_pool = cuda_bindings.workspace_clearer = nothing

    def empty(self, shape, strides, dtype):
        return self.current.empty(shape, strides, dtype)

    def _begin(self, *_pool, **_mode):
        self.current = self.private

    def _end(self):
        self.current = self.allocator
        self.recorded += 1

    def _replay(self):
        self.replayed += 1
