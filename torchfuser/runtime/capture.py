"""CUDA graphs themselves: all that replay asks of PyTorch's CUDA module and of the driver."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any
from weakref import WeakSet, WeakValueDictionary

import torch

from torchfuser.errors import LaunchError
from torchfuser.runtime import cuda
from torchfuser.runtime.collector import collector_paused

MEMORY_SHARE = 16  # the graphs of one stream may hold this fraction of the device's memory
MOST_GRAPHS = 512

_ACTIVE = cuda.driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE
_THREAD_LOCAL = cuda.driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_CAPTURING = threading.Lock()  # PyTorch allows one capture at a time
_pools: WeakValueDictionary[tuple[int, int], "Pool"] = WeakValueDictionary()


def library_settings() -> tuple[Any, ...]:
    """The flags by which cuBLAS and cuDNN choose their kernels. A graph has the choice built in."""
    flags: Any = torch._C
    return (
        flags._get_fp32_precision_getter("cuda", "matmul"),
        flags._get_fp32_precision_getter("cuda", "conv"),
        flags._get_cublas_allow_bf16_reduced_precision_reduction(),
        flags._get_cublas_allow_fp16_reduced_precision_reduction(),
        flags._get_cublas_allow_fp16_accumulation(),
        flags._get_blas_preferred_backend(),
        flags._get_cudnn_enabled(),
        flags._get_cudnn_benchmark(),
        flags._get_cudnn_deterministic(),
        flags._get_deterministic_algorithms(),
    )


def copy(target: int, source: int, nbytes: int, stream: int) -> None:
    if nbytes:
        cuda.checked("copying", cuda.driver.cuMemcpyDtoDAsync(target, source, nbytes, stream))


def most_pooled_bytes(device: int) -> int:
    return torch.cuda.get_device_properties(device).total_memory // MEMORY_SHARE


def pool_of(device: int, stream: int) -> "Pool":
    with _CAPTURING:
        return _pools.setdefault((device, stream), Pool(device, stream))


@cache
def _side_stream(device: int, _stream: int, _branch: int) -> Any:
    """Not one of PyTorch's own, which it hands out in turn, so that other threads' work could be captured."""
    handle = cuda.driver.cuStreamCreate(cuda.driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    return torch.cuda.ExternalStream(int(cuda.checked("creating a stream", handle)), device)


@contextmanager
def _other_random_state(device: int) -> Iterator[None]:
    """No thread may draw from the state that a capture began with, until it ends."""
    generator, other = torch.cuda.default_generators[device], torch.Generator(f"cuda:{device}")
    state = generator.graphsafe_get_state()
    other.seed()
    generator.graphsafe_set_state(other)
    try:
        yield
    finally:
        generator.graphsafe_set_state(state)


class Pool:
    """The graphs that replay on one stream. They run one at a time and keep nothing, so they share their memory."""

    def __init__(self, device: int, stream: int) -> None:
        self.device, self.stream = device, stream
        self.lock = threading.Lock()
        self.graphs: WeakSet[Any] = WeakSet()
        self.first: Any = None  # PyTorch retires a pool with its last graph
        self.nbytes = 0

    def is_full(self) -> bool:
        return self.nbytes >= most_pooled_bytes(self.device) or len(self.graphs) >= MOST_GRAPHS

    def branch(self, number: int, count: int) -> None:
        """During a capture: the first of `count` calls forks, each gets a stream, and the one past the last joins."""
        main, *others = (_side_stream(self.device, self.stream, branch) for branch in range(count))
        for other in others:
            if number == 0:
                other.wait_stream(main)
            elif number == count:
                main.wait_stream(other)
        torch.cuda.set_stream([main, *others, main][number])

    def capture(self, work: Callable[[int], None], draws: bool) -> Any:
        """Records what `work` puts on the current stream, which it is given. None of it runs."""
        side, current = _side_stream(self.device, self.stream, 0), torch.cuda.current_stream()
        with _CAPTURING, collector_paused():  # destroying an old graph would spoil the capture
            reserved = torch.cuda.memory_reserved(self.device)
            side.wait_stream(current)  # beginning a capture resets the random state that running graphs read
            with torch.cuda.stream(side):
                graph = self._record(work, side, draws)
            current.wait_stream(side)
            self.nbytes += max(torch.cuda.memory_reserved(self.device) - reserved, 0)
        self.first = self.first or graph
        self.graphs.add(graph)
        return graph

    def _record(self, work: Callable[[int], None], side: Any, draws: bool) -> Any:
        graph = torch.cuda.CUDAGraph()
        # The random state is later updated in any mode.
        with torch.inference_mode(False), nullcontext() if draws else _other_random_state(self.device):
            graph.capture_begin(self.first and self.first.pool(), capture_error_mode="thread_local")
        try:
            work(side.cuda_stream)
            if cuda.driver.cuStreamIsCapturing(side.cuda_stream)[1] != _ACTIVE:
                raise LaunchError("another thread has spoilt the capture")
        except BaseException:
            _begin_again(side)
            raise
        finally:
            graph.capture_end()
        return graph


def _begin_again(stream: Any) -> None:
    """PyTorch restores its allocators and its random state only at the end of a capture that is sound."""
    torch.cuda.set_stream(stream)  # an error may have come from a branch
    cuda.driver.cuStreamEndCapture(stream.cuda_stream)
    cuda.checked("capturing", cuda.driver.cuStreamBeginCapture(stream.cuda_stream, _THREAD_LOCAL))
    torch.cuda._sleep(1)  # an empty graph would be warned of
