"""CUDA graphs and the caching allocator, acted out on the CPU.

As on a GPU, a capture runs nothing and records addresses, not tensors. Freed memory is poisoned and handed out
again. So a replay that relies on a stale address, or on a tensor that nobody keeps, gives wrong values.
"""

import bisect
import ctypes
import functools
import itertools
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from cuda.bindings import driver
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode
from torch.utils._pytree import tree_map_only

from tests.harness import tensors
from torchfuser.runtime import capture, cuda, interpreter, memory, program


def _on(buffer, shape, strides, dtype):
    with _disable_current_modes():
        return memory.view(torch.frombuffer(buffer, dtype=dtype), tuple(shape), tuple(strides), 0)


def _nbytes(shape, strides, dtype):
    return memory.span(shape, strides) * dtype.itemsize


def by_address(tensor):
    """The same memory, without keeping it."""
    layout = tensor.shape, tensor.stride(), tensor.dtype
    return (
        _on((ctypes.c_char * _nbytes(*layout)).from_address(tensor.data_ptr()), *layout) if tensor.numel() else tensor
    )


class Allocator:
    def __init__(self):
        self.blocks, self.free = [], defaultdict(list)

    def empty(self, *layout):
        if not (nbytes := _nbytes(*layout)):
            return memory.guards._empty_strided_cpu(*layout)
        if not self.free[nbytes]:
            self.blocks.append(ctypes.create_string_buffer(b"\xff" * (nbytes + 16)))
            self.free[nbytes].append(ctypes.addressof(self.blocks[-1]))
        address = self.free[nbytes].pop(0)
        buffer = (ctypes.c_char * nbytes).from_address(address)
        weakref.finalize(buffer, self._release, address, nbytes)
        return _on(buffer, *layout)

    def _release(self, address, nbytes):
        ctypes.memset(address, 0xFF, nbytes)
        bisect.insort(self.free[nbytes], address)


class GraphMemory(Allocator):
    def _release(self, address, nbytes):
        bisect.insort(self.free[nbytes], address)

    def poison(self):
        """Nothing in it lasts from one replay to the next."""
        for block in self.blocks:
            ctypes.memset(block, 0xFF, len(block))


class _Thread(threading.local):
    stream = 0
    graph = None


_thread = _Thread()


def enqueue(work):
    """Work on a branch goes to the earliest place that the graph allows, which reverses the branches' order."""
    if not (graph := _thread.graph):
        return work()
    graph.work.insert(len(graph.work) if _thread.stream == graph.stream else graph.forks[_thread.stream], work)


class _RecordingAten(TorchDispatchMode):
    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op.is_view or not _thread.graph:
            return op(*args, **kwargs or {})
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        raw_args, raw_kwargs = tree_map_only(torch.Tensor, by_address, (args, kwargs or {}))
        if op._schema.is_mutable:
            enqueue(lambda: op(*raw_args, **raw_kwargs))
            return (kwargs or {}).get("out", args[0])
        with FakeTensorMode(allow_non_fake_inputs=True):
            traced = op(*args, **kwargs or {})
        results = tree_map_only(
            torch.Tensor, lambda t: _thread.graph.memory.empty(t.shape, t.stride(), t.dtype), traced
        )
        places = list(map(by_address, tensors(results)))
        enqueue(lambda: [place.copy_(value) for place, value in zip(places, tensors(op(*raw_args, **raw_kwargs)))])
        return results


class Graph:
    def capture_begin(self, pool=None, capture_error_mode="global"):
        assert _thread.stream and not _thread.graph, "a capture needs a side stream, and cannot nest"
        self.memory, self.work = pool or GraphMemory(), []
        self.stream, self.forks, _thread.graph = _thread.stream, {}, self

    def capture_end(self):
        _thread.graph = None
        assert not self.forks and _thread.stream == self.stream, "a branch was not joined"

    def pool(self):
        return self.memory

    def replay(self):
        assert not _thread.graph, "a graph cannot be launched during a capture"
        self.memory.poison()
        with torch.inference_mode():
            for work in self.work:
                work()


class Stream:
    def __init__(self, handle=None, _device=None):
        self.cuda_stream = id(self) if handle is None else handle

    def wait_stream(self, other):
        if (graph := _thread.graph) and other.cuda_stream == graph.stream:
            graph.forks[self.cuda_stream] = len(graph.work)
        elif graph:
            del graph.forks[other.cuda_stream]


@contextmanager
def on_stream(stream):
    previous, _thread.stream = _thread.stream, stream.cuda_stream
    _push_mode(_RecordingAten())  # `with` would also set flags that all threads share
    try:
        yield
    finally:
        _pop_mode()
        _thread.stream = previous


def install(monkeypatch):
    allocator, handles = Allocator(), itertools.count(1)

    def launcher(kernel, *_settings):
        run = interpreter.Interpreted(kernel)

        def launch(stream, programs, operands, numbers):
            assert stream == _thread.stream
            raw = list(map(by_address, operands))
            enqueue(lambda: run(stream, programs, raw, numbers))

        return launch

    def copy(target, source, nbytes, stream):
        assert stream == _thread.stream
        enqueue(lambda: ctypes.memmove(target, source, nbytes))
        return (driver.CUresult.CUDA_SUCCESS,)

    stand_in = SimpleNamespace(
        CUstream_flags=driver.CUstream_flags,
        cuStreamCreate=lambda flags: (driver.CUresult.CUDA_SUCCESS, driver.CUstream(next(handles))),
        cuMemcpyDtoDAsync=copy,
        cuStreamIsCapturing=lambda stream: (driver.CUresult.CUDA_SUCCESS, capture._ACTIVE),
    )
    empty = lambda *layout: (_thread.graph.memory if _thread.graph else allocator).empty(*layout)
    for owner, name, value in [
        (program, "gpu_index", lambda device: 0),
        (program, "_launcher", launcher),
        (memory, "allocator", lambda device: empty),
        (cuda, "driver", stand_in),
        (cuda, "on_device", lambda index, run: run),
        (capture, "_side_stream", functools.cache(capture._side_stream.__wrapped__)),
        (capture, "_other_random_state", nullcontext),
        (capture, "_begin_again", lambda stream: None),
        (torch._C, "_cuda_getCurrentRawStream", lambda index: _thread.stream),
        (torch.cuda, "CUDAGraph", Graph),
        (torch.cuda, "Stream", Stream),
        (torch.cuda, "ExternalStream", Stream),
        (torch.cuda, "stream", on_stream),
        (torch.cuda, "set_stream", lambda stream: setattr(_thread, "stream", stream.cuda_stream)),
        (torch.cuda, "current_stream", lambda: Stream(_thread.stream)),
        (torch.cuda, "is_current_stream_capturing", lambda: _thread.graph is not None),
        (torch.cuda, "memory_reserved", lambda device: 0),
        (torch.cuda, "get_device_properties", lambda device: SimpleNamespace(total_memory=80 << 30)),
    ]:
        monkeypatch.setattr(owner, name, value)
