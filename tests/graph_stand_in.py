"""CUDA graphs and the caching allocator, acted out on the CPU.

As on a GPU, a recording runs nothing and keeps addresses, not tensors. Freed memory is poisoned and handed out
again. So a replay that relies on a stale address, or on a tensor that nobody keeps, gives wrong values.
What CUDA or any supported PyTorch refuses is refused here too.
"""

import bisect
import ctypes
import itertools
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from cuda.bindings import driver
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode
from torch.utils._pytree import tree_map_only

from tests.checked_driver import CheckedDriver
from tests.harness import DEVICE, recording, tensors
from torchfuser.compat import capture_gates, cuda_bindings, tensor_bindings
from torchfuser.runtime import cuda, interpreter, memory, program
from torchfuser.runtime.replay import arena, pool

TOTAL_BYTES, WORKSPACE_BYTES = 80 << 30, 4096
OK, STATUS = driver.CUresult.CUDA_SUCCESS, driver.CUstreamCaptureStatus
# What foreach_tensor_copy_list_kernel_cuda_ dispatches on.
FOREACH_COPY_DTYPES = {
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64"),
        *("complex64", "complex128", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
    )
}
_handles = itertools.count(1)


def _on(buffer, shape, strides, dtype):
    with _disable_current_modes():
        return tensor_bindings.reinterpret(torch.frombuffer(buffer, dtype=dtype), tuple(shape), tuple(strides), 0)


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
        self.blocks, self.free, self.lock = [], defaultdict(list), threading.Lock()

    def empty(self, *layout):
        if not (nbytes := _nbytes(*layout)):
            return tensor_bindings.empty_strided_cpu(*layout)
        with self.lock:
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


class PrivatePool(Allocator):
    def __init__(self):
        super().__init__()
        self.users, self.is_filling, self.cuda_graphs = 0, False, None

    def _release(self, address, nbytes):
        bisect.insort(self.free[nbytes], address)

    def poison(self):
        """Nothing in it lasts from one replay to the next."""
        for block in self.blocks:
            ctypes.memset(block, 0xFF, len(block))


class Recording:
    def __init__(self, stream=None):
        self.stream, self.work, self.forks, self.pools = stream, [], {}, set()
        self.may_draw = self.is_spoilt = False

    def launch(self):
        assert not _thread.capture, "a graph cannot be launched during a capture"
        for private in self.pools:
            assert private.users, "the graph uses memory of a pool that was released"
            private.poison()
        with torch.inference_mode():
            for work in self.work:
                work()


class _Thread(threading.local):
    stream = 0
    capture = None
    pool = None  # that its allocations go to


_thread = _Thread()


def enqueue(work):
    """Work on a branch goes to the earliest place that the graph allows, which reverses the branches' order."""
    if not (capture := _thread.capture):
        return work()
    if _thread.stream == capture.stream:
        capture.work.append(work)
    else:
        capture.work.insert(capture.forks[_thread.stream], work)


class Device:
    """PyTorch's side: the allocator, its pools, cuBLAS's workspaces and what concerns the whole device."""

    def __init__(self):
        self.allocator, self.pools, self.captures = Allocator(), {}, []
        self.workspaces = {}  # by stream: the pool that each lies in
        self.emptied = 0
        self.while_waiting = lambda: None

    def empty(self, *layout):
        assert _thread.pool or not _thread.capture, "a capture allocates outside a private pool"
        return (_thread.pool or self.allocator).empty(*layout)

    def begin_pool(self, _device, pool_id):
        assert pool_id not in self.pools or self.pools[pool_id].users, "the pool was released"
        private = self.pools.setdefault(pool_id, PrivatePool())
        assert not private.is_filling, "already recording to mempool_id"
        private.users, private.is_filling, _thread.pool = private.users + 1, True, private

    def end_pool(self, _device, pool_id):
        assert _thread.pool is self.pools[pool_id], "not currently recording to mempool_id"
        _thread.pool.is_filling, _thread.pool = False, None

    def release_pool(self, _device, pool_id):
        assert self.pools[pool_id].users
        self.pools[pool_id].users -= 1

    def snapshot(self, pool_id, _include_traces):
        return [{"total_size": len(block)} for block in self.pools[pool_id].blocks]

    def use_workspace(self):
        if _thread.stream not in self.workspaces:
            self.workspaces[_thread.stream] = _thread.pool, self.empty((WORKSPACE_BYTES,), (1,), torch.uint8)
        _thread.capture.pools.add(self.workspaces[_thread.stream][0])

    def begin_capture(self, stream):
        assert stream and not _thread.capture, "a capture needs a side stream, and cannot nest"
        _thread.capture = Recording(stream)
        _thread.capture.pools.add(_thread.pool)
        self.captures.append(_thread.capture)

    def end_capture(self, stream):
        """Returns None if it has failed."""
        capture, _thread.capture = _thread.capture, None
        assert stream == capture.stream
        self.captures.remove(capture)
        return None if capture.is_spoilt or capture.forks else capture

    def _refuse_during_capture(self):
        for capture in self.captures:
            capture.is_spoilt = True
            raise RuntimeError("operation not permitted when stream is capturing")

    def synchronize(self, *_device):
        self._refuse_during_capture()
        self.while_waiting()
        self._refuse_during_capture()

    def empty_cache(self):
        if any(private.is_filling for private in list(self.pools.values())):
            raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")
        self.synchronize()
        self.emptied += 1


class _RecordingAten(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op.is_view or not _thread.capture:
            return op(*args, **kwargs or {})
        if op is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        draws = torch.Tag.nondeterministic_seeded in op.tags and "attention" not in op.name()  # none has dropout here
        if draws and not _thread.capture.may_draw:
            raise RuntimeError("Attempt to increase offset for a CUDA generator not in capture mode.")
        if op._opname.endswith("mm"):
            self.device.use_workspace()
        raw_args, raw_kwargs = tree_map_only(torch.Tensor, by_address, (args, kwargs or {}))
        if op._schema.is_mutable:
            enqueue(lambda: op(*raw_args, **raw_kwargs))
            return (kwargs or {}).get("out", args[0])
        with FakeTensorMode(allow_non_fake_inputs=True):
            traced = op(*args, **kwargs or {})
        results = tree_map_only(torch.Tensor, lambda t: self.device.empty(tuple(t.shape), t.stride(), t.dtype), traced)
        places = list(map(by_address, tensors(results)))
        enqueue(lambda: [place.copy_(value) for place, value in zip(places, tensors(op(*raw_args, **raw_kwargs)))])
        return results


class CUDAGraph:
    def __init__(self, device):
        self.device = device

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self.pool_id = pool or (next(_handles), 0)
        self.device.begin_pool(0, self.pool_id)
        weakref.finalize(self, self.device.release_pool, 0, self.pool_id)
        if _thread.pool.cuda_graphs is None:
            _thread.pool.cuda_graphs = weakref.WeakSet()
        else:
            assert _thread.pool.cuda_graphs, "the pinned half of the pool was released with its last CUDAGraph"
        _thread.pool.cuda_graphs.add(self)
        self.device.begin_capture(_thread.stream)
        _thread.capture.may_draw = True

    def capture_end(self):
        self.recording = self.device.end_capture(_thread.stream)
        assert self.recording, "the capture was spoilt, or a branch was not joined"
        self.device.end_pool(0, self.pool_id)

    def replay(self):
        self.recording.launch()


class Stream:
    def __init__(self, handle=None, _device=None):
        self.cuda_stream = next(_handles) if handle is None else handle

    def wait_stream(self, other):
        if (capture := _thread.capture) and other.cuda_stream == capture.stream:
            capture.forks[self.cuda_stream] = len(capture.work)
        elif capture:
            del capture.forks[other.cuda_stream]

    def synchronize(self):
        assert not _thread.capture


class Driver(CheckedDriver):
    def __init__(self, device):
        self.device, self.functions, self.graphs, self.executables = device, {}, {}, {}

    def answer(self, name, *args):
        returned = getattr(Driver, f"_{name}")(self, *args)
        return (returned, None) if isinstance(returned, driver.CUresult) else (OK, returned)

    @staticmethod
    def keep(table, kind, value):
        handle = next(_handles)
        table[handle] = value
        return kind(handle)

    def _cuCtxGetCurrent(self):
        return driver.CUcontext(1)

    def _cuCtxSynchronize(self):
        try:
            return self.device.synchronize()
        except RuntimeError:
            return driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

    def _cuStreamCreate(self, flags):
        assert flags == driver.CUstream_flags.CU_STREAM_NON_BLOCKING, "its capture would forbid the default stream"
        return driver.CUstream(next(_handles))

    def _cuMemcpyDtoDAsync(self, target, source, nbytes, stream):
        assert stream == _thread.stream
        enqueue(lambda: ctypes.memmove(target, source, nbytes))

    def _cuStreamBeginCapture(self, stream, mode):
        assert mode != driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL, "it would restrict other threads"
        self.device.begin_capture(stream)

    def _cuStreamIsCapturing(self, _stream):
        spoilt = _thread.capture.is_spoilt
        return STATUS.CU_STREAM_CAPTURE_STATUS_INVALIDATED if spoilt else STATUS.CU_STREAM_CAPTURE_STATUS_ACTIVE

    def _cuStreamEndCapture(self, stream):
        if recording := self.device.end_capture(stream):
            return self.keep(self.graphs, driver.CUgraph, recording)
        return driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED

    def _cuGraphCreate(self, flags):
        assert flags == 0
        recording = Recording()
        recording.pools.add(_thread.pool)
        return self.keep(self.graphs, driver.CUgraph, recording)

    def _add(self, graph, dependencies, count, work):
        """A node runs as early as its dependencies allow."""
        assert count == len(dependencies)
        nodes = self.graphs[int(graph)].work
        nodes.insert(max(map(int, dependencies), default=0), work)
        return driver.CUgraphNode(len(nodes))

    def _cuGraphAddKernelNode(self, graph, dependencies, count, node):
        return self._add(graph, dependencies, count, self.functions.pop(int(node.func)))

    def _cuGraphAddMemcpyNode(self, graph, dependencies, count, node, context):
        assert node.srcMemoryType == node.dstMemoryType == driver.CUmemorytype.CU_MEMORYTYPE_DEVICE and int(context)
        copied = int(node.dstDevice), int(node.srcDevice), node.WidthInBytes * node.Height * node.Depth
        return self._add(graph, dependencies, count, lambda: ctypes.memmove(*copied))

    def _cuGraphInstantiate(self, graph, _flags):
        return self.keep(self.executables, driver.CUgraphExec, self.graphs[int(graph)])

    def _cuGraphLaunch(self, executable, stream):
        assert stream == _thread.stream
        self.executables[int(executable)].launch()

    def _cuGraphDestroy(self, graph):
        del self.graphs[int(graph)]

    def _cuGraphExecDestroy(self, executable):
        del self.executables[int(executable)]


def install(monkeypatch):
    """Returns the device."""
    device, real_foreach_copy = Device(), torch._foreach_copy_
    stand_in = Driver(device)

    def launcher(kernel, *_settings):
        run = interpreter.Interpreted(kernel)

        def launch(stream, programs, operands, numbers):
            raw = list(map(by_address, operands))
            work = lambda: run(None, programs, raw, numbers)
            if isinstance(stream, int):
                assert stream == _thread.stream
                enqueue(work)
            else:
                stream.add_kernel(stand_in.keep(stand_in.functions, driver.CUfunction, work), programs, 1, 0, 0)

        return launch

    def foreach_copy(targets, sources, *rest):
        for tensor in (*targets, *sources):
            if tensor.dtype not in FOREACH_COPY_DTYPES:
                raise NotImplementedError(f'"foreach_tensor_copy" not implemented for {tensor.dtype}')
        return real_foreach_copy(targets, sources, *rest)

    @contextmanager
    def on_stream(stream):
        previous, _thread.stream = _thread.stream, stream.cuda_stream
        _push_mode(_RecordingAten(device))  # `with` would also set flags that all threads share
        try:
            yield
        finally:
            _pop_mode()
            _thread.stream = previous

    can_clear = cuda_bindings.workspace_clearer() is not None
    clear_workspace = (lambda stream: device.workspaces.pop(stream, None)) if can_clear else None
    for owner, name, value in [
        (program, "gpu_index", lambda device: 0),
        (program, "_launcher", launcher),
        (memory, "allocator", lambda _: device.empty),
        (cuda, "driver", stand_in),
        (cuda, "on_device", lambda index, run: run),
        (cuda_bindings, "workspace_clearer", lambda: clear_workspace),
        (arena, "_idle_streams", defaultdict(list)),
        (capture_gates.DEVICE_WAITS, "installed", False),
        (capture_gates.CACHE_RELEASES, "installed", False),
        *((torch._C, name, device.synchronize) for name in capture_gates.DEVICE_WAITS.names),
        *((torch._C, name, device.empty_cache) for name in capture_gates.CACHE_RELEASES.names),
        (torch, "_foreach_copy_", foreach_copy),
        (cuda_bindings, "current_raw_stream", lambda index: _thread.stream),
        (cuda_bindings, "begin_allocating_to_pool", device.begin_pool),
        (cuda_bindings, "end_allocating_to_pool", device.end_pool),
        (cuda_bindings, "release_pool", device.release_pool),
        (torch.cuda, "_exchange_device", lambda index: 0),
        (torch.cuda, "_maybe_exchange_device", lambda index: 0),
        (torch.cuda, "_lazy_init", lambda: None),
        (torch.cuda, "_sleep", lambda cycles: None),
        (torch.cuda.memory, "is_initialized", lambda: True),
        (torch.cuda, "graph_pool_handle", lambda: (0, next(_handles))),
        (torch.cuda, "CUDAGraph", lambda: CUDAGraph(device)),
        (torch.cuda, "Stream", Stream),
        (torch.cuda, "ExternalStream", Stream),
        (torch.cuda, "stream", on_stream),
        (torch.cuda, "set_stream", lambda stream: setattr(_thread, "stream", stream.cuda_stream)),
        (torch.cuda, "current_stream", lambda: Stream(_thread.stream)),
        (torch.cuda, "is_current_stream_capturing", lambda: _thread.capture is not None),
        (torch.cuda, "memory_snapshot", device.snapshot),
        (torch.cuda, "mem_get_info", lambda index: (TOTAL_BYTES, TOTAL_BYTES)),
        (torch.cuda, "get_allocator_backend", lambda: "native"),
        (torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=TOTAL_BYTES)),
    ]:
        monkeypatch.setattr(owner, name, value, raising=name != "_accelerator_emptyHostCache")
    return device


@contextmanager
def watching(monkeypatch):
    """Counts recordings and replays: real ones on a GPU, or else the stand-in's. `during` runs in each recording."""
    seen = SimpleNamespace(captured=0, replayed=0, built=0, during=lambda: None, device=None)
    if DEVICE == "cpu":
        seen.device = install(monkeypatch)
    real_record = pool.Pool.record

    def record(self, work, may_build):
        def watched(stream):
            work(stream)
            seen.during()
            if not isinstance(stream, int):
                seen.built += 1

        def counted(stream):
            seen.replayed += 1
            graph(stream)

        graph = real_record(self, watched, may_build)
        seen.captured += 1
        return counted

    monkeypatch.setattr(pool.Pool, "record", record)
    monkeypatch.setattr(pool, "_pools", type(pool._pools)())
    monkeypatch.setattr(pool, "_kept_arenas", {})
    with recording(audit=False) as launches:
        yield seen
    assert launches.launched
