"""CUDA graphs through the driver: one that can be launched, and one of our own kernels that is built node by node."""

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from torchfuser.runtime import cuda

Work = Callable[[Any], None]  # puts work on the stream that it is given, which may be a Builder
Graph = Callable[[int], None]  # launches that work on a stream


class NeedsCapture(Exception):
    """The work calls ATen, whose launches only a capture can see."""


class Executable:
    def __init__(self, graph: Any) -> None:
        self.handle = cuda.checked("instantiating a graph", cuda.driver.cuGraphInstantiate(graph, 0))
        # The driver lets a launch that is in flight finish first.
        weakref.finalize(self, cuda.driver.cuGraphExecDestroy, self.handle).atexit = False

    def __call__(self, stream: int) -> None:
        cuda.checked("launching a graph", cuda.driver.cuGraphLaunch(self.handle, stream))


def build(work: Work) -> Graph:
    """No stream is captured, so CUDA forbids nothing to other threads meanwhile. None of the work runs."""
    with ExitStack() as stack:
        graph = cuda.checked("creating a graph", cuda.driver.cuGraphCreate(0))
        stack.callback(cuda.driver.cuGraphDestroy, graph)
        _push_mode(_RefusingAten())  # `with` would also set flags that all threads share
        stack.callback(_pop_mode)
        work(Builder(graph))
        return Executable(graph)


class _RefusingAten(TorchDispatchMode):
    """An op would run once, now, and be missing from the graph."""

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NeedsCapture(str(op))


class Builder:
    """Takes the place of a stream: each node follows the one before it."""

    def __init__(self, graph: Any) -> None:
        self.graph = graph
        self.last: list[Any] = []

    def add_kernel(self, function: Any, programs: int, threads: int, shared_bytes: int, arguments: int) -> None:
        """`arguments` is the address of their addresses. The driver copies them at once."""
        node = cuda.driver.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.sharedMemBytes, node.kernelParams = function, shared_bytes, arguments
        node.gridDimX, node.gridDimY, node.gridDimZ = programs, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = threads, 1, 1
        self._add(cuda.driver.cuGraphAddKernelNode, node)

    def make_cooperative(self) -> None:
        """The kernel that was added last."""
        attribute = cuda.driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        value = cuda.driver.CUkernelNodeAttrValue()
        value.cooperative = 1
        cuda.checked("adding to a graph", cuda.driver.cuGraphKernelNodeSetAttribute(*self.last, attribute, value))

    def add_zeroing(self, address: int, words: int) -> None:
        node = cuda.driver.CUDA_MEMSET_NODE_PARAMS()
        node.dst, node.value, node.elementSize, node.width, node.height = address, 0, 4, words, 1
        context = cuda.checked("finding the context", cuda.driver.cuCtxGetCurrent())
        self._add(cuda.driver.cuGraphAddMemsetNode, node, context)

    def add_copy(self, target: int, source: int, nbytes: int) -> None:
        node = cuda.driver.CUDA_MEMCPY3D()
        node.dstMemoryType = node.srcMemoryType = cuda.driver.CUmemorytype.CU_MEMORYTYPE_DEVICE
        node.dstDevice, node.srcDevice = target, source
        node.WidthInBytes, node.Height, node.Depth = nbytes, 1, 1
        context = cuda.checked("finding the context", cuda.driver.cuCtxGetCurrent())
        self._add(cuda.driver.cuGraphAddMemcpyNode, node, context)

    def _add(self, add_node: Callable[..., Any], *description: Any) -> None:
        self.last = [cuda.checked("adding to a graph", add_node(self.graph, self.last, len(self.last), *description))]


def copy(target: int, source: int, nbytes: int, stream: int | Builder) -> None:
    if not nbytes:
        return
    if isinstance(stream, Builder):
        stream.add_copy(target, source, nbytes)
    else:
        cuda.checked("copying", cuda.driver.cuMemcpyDtoDAsync(target, source, nbytes, stream))
