"""The launch path, against a stand-in for the CUDA driver that reads arguments as the compiled PTX declares them."""

import ctypes
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver

from tests.checked_driver import CheckedDriver
from torchfuser import LaunchError
from torchfuser.codegen.host.writer import write_host_program
from torchfuser.compat import cuda_bindings, tensor_bindings
from torchfuser.ir.target import H100
from torchfuser.runtime import compiler, cuda, memory, program
from torchfuser.runtime.replay import graphs
from torchfuser.runtime.resources import resources_of
from torchfuser.tools.explain import plan_call

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, every other test uses the real driver")

OK, CAPABILITY, PRIMARY_CONTEXT, STREAM = driver.CUresult.CUDA_SUCCESS, 90, 0xC0, 0x7F00_0000_1234
C_TYPES = {"u64": ctypes.c_int64, "u32": ctypes.c_int32, "f64": ctypes.c_double}


@dataclass
class Launch:
    ptx: str
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    arguments: list


class Refused(Exception):
    """Has the name of the driver's error."""


class Driver(CheckedDriver):
    def __init__(self):
        self.ptx_of, self.modules, self.launches, self.attributes, self.failing = {}, [], [], [], {}
        self.thread = threading.local()
        self.binaries, self.events = {}, []  # by PTX; and what is put on streams or into graphs, in order
        self.sms, self.cooperates = H100.sms, True

    def answer(self, name, *args):
        if name in self.failing:
            return self.failing[name], None
        try:
            return OK, *(getattr(Driver, f"_{name}")(self, *args) or ())
        except Refused as refusal:
            return getattr(driver.CUresult, f"CUDA_ERROR_{refusal}"), None

    def _cuInit(self, flags):
        assert flags == 0

    def _cuDeviceGet(self, index):
        return [driver.CUdevice(index)]

    def _cuDevicePrimaryCtxRetain(self, device):
        return [driver.CUcontext(PRIMARY_CONTEXT + int(device))]

    def _cuCtxGetCurrent(self):
        return [driver.CUcontext(getattr(self.thread, "context", 0))]

    def _cuCtxSetCurrent(self, context):
        self.thread.context = int(context)

    def _cuModuleLoadData(self, cubin):
        self.modules.append(self.ptx_of[cubin])
        return [driver.CUmodule(len(self.modules))]

    def _cuModuleGetFunction(self, module, name):
        assert f".entry {name.decode()}(" in self.modules[int(module) - 1]
        return [driver.CUfunction(int(module))]

    def _cuFuncSetAttribute(self, function, attribute, value):
        self.attributes.append((attribute, value))

    def _cuLaunchKernel(self, function, *settings):
        *dimensions, shared_bytes, stream, table, extra = settings
        ptx = self.modules[int(function) - 1]
        types = re.findall(r"\.param \.(\w+)", re.search(r"\.entry \w+\((.*?)\)", ptx, re.DOTALL)[1])
        slots = (ctypes.c_void_p * len(types)).from_address(table)
        arguments = [C_TYPES[name].from_address(slot).value for name, slot in zip(types, slots)]
        assert not extra
        self.launches.append(Launch(ptx, tuple(dimensions[:3]), tuple(dimensions[3:]), shared_bytes, stream, arguments))
        self.events.append(("kernel", stream))

    def _cuCtxGetDevice(self):
        return [driver.CUdevice(0)]

    def _cuDeviceGetAttribute(self, attribute, device):
        known = {"MULTIPROCESSOR_COUNT": self.sms, "COOPERATIVE_LAUNCH": int(self.cooperates)}
        return [known[attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")]]

    def _cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        """Of an H100, which hands out registers to warps by 256, in four equal files."""
        registers = resources_of(self.binaries[self.modules[int(function) - 1]]).registers
        warps = min(4 * (H100.registers // 4 // (math.ceil(registers / 8) * 256)), 64)
        return [min(warps // (threads // 32), H100.sm_shared_bytes // (shared_bytes + 1024), 32)]

    def _require_resident(self, function, programs, threads, shared_bytes):
        if not self.cooperates:
            raise Refused("NOT_SUPPORTED")
        if programs > self.sms * self._cuOccupancyMaxActiveBlocksPerMultiprocessor(function, threads, shared_bytes)[0]:
            raise Refused("COOPERATIVE_LAUNCH_TOO_LARGE")

    def _cuLaunchCooperativeKernel(self, function, *settings):
        self._require_resident(function, math.prod(settings[:3]), math.prod(settings[3:6]), settings[6])
        self._cuLaunchKernel(function, *settings, 0)
        self.events[-1] = "cooperative", settings[7]

    def _cuMemsetD32Async(self, address, value, words, stream):
        if address % 4:
            raise Refused("INVALID_VALUE")
        self.events.append(("memset", stream, address, value, words))

    def _cuGraphAddMemsetNode(self, graph, dependencies, count, node, context):
        self._require_chain(dependencies, count)
        if node.elementSize not in (1, 2, 4) or not node.width or not node.height:
            raise Refused("INVALID_VALUE")
        self._cuMemsetD32Async(int(node.dst), node.value, node.elementSize * node.width * node.height // 4, None)
        return [driver.CUgraphNode(len(self.events))]

    def _cuGraphKernelNodeSetAttribute(self, node, attribute, value):
        if self.events[int(node) - 1] != ("kernel", None):
            raise Refused("INVALID_VALUE")
        if attribute.name == "CU_LAUNCH_ATTRIBUTE_COOPERATIVE" and value.cooperative:
            launch = self.launches[-1]
            function = self.modules.index(launch.ptx) + 1
            self._require_resident(function, launch.grid[0], launch.block[0], launch.shared_bytes)
            self.events[int(node) - 1] = "cooperative", None

    def _require_chain(self, dependencies, count):
        assert list(map(int, dependencies)) == [len(self.events)] * count and count == min(len(self.events), 1)

    def _cuGraphCreate(self, flags):
        return [driver.CUgraph(1)]

    def _cuGraphAddKernelNode(self, graph, dependencies, count, node):
        self._require_chain(dependencies, count)
        assert not int(node.kern)
        dimensions = [getattr(node, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
        self._cuLaunchKernel(node.func, *dimensions, node.sharedMemBytes, None, node.kernelParams, node.extra)
        return [driver.CUgraphNode(len(self.events))]

    def _cuGraphInstantiate(self, graph, flags):
        return [driver.CUgraphExec(1)]

    def _cuGraphDestroy(self, graph):
        assert int(graph) == 1

    _cuGraphExecDestroy = _cuGraphDestroy

    def _cuLaunchKernelEx(self, config, function, table, extra):
        dimensions = [getattr(config, f"{kind}Dim{axis}") for kind in ("grid", "block") for axis in "XYZ"]
        self._cuLaunchKernel(function, *dimensions, config.sharedMemBytes, int(config.hStream), table, extra)
        self.attributes += [(a.id, a.value.programmaticStreamSerializationAllowed) for a in config.attrs]


@pytest.fixture
def gpu(monkeypatch, offline):
    stand_in, real_compile = Driver(), compiler.compile_kernel

    def compile_kernel(*args):
        listings = {}
        binary = real_compile(*args, listings)
        stand_in.ptx_of[binary.cubin] = listings["ptx"]
        stand_in.binaries[listings["ptx"]] = binary
        return binary

    monkeypatch.setattr(cuda, "driver", stand_in)
    monkeypatch.setattr(compiler, "compile_kernel", compile_kernel)
    yield stand_in
    wait(compiler._started.values())
    compiler._started.clear()
    for cached in (cuda.primary_context, program._launcher):
        cached.cache_clear()


def planned(fn, *args, **settings):
    (plan,) = plan_call(fn, args, **settings).plans
    return plan


def launcher_of(fn, *args):
    (launch,) = planned(fn, *args).launches
    return cuda.Launcher(launch.kernel, CAPABILITY).launch


@pytest.fixture
def linked(gpu, monkeypatch):
    """Links a plan as for the second GPU, with the CPU's memory standing in for that GPU's."""
    state = SimpleNamespace(device=0)

    def exchange(index):
        previous, state.device = state.device, index
        return previous

    def empty(*layout):
        assert state.device == 1
        return tensor_bindings.empty_strided_cpu(*layout)

    monkeypatch.setattr(cuda_bindings, "enter_device", exchange)
    monkeypatch.setattr(cuda_bindings, "restore_device", exchange)
    monkeypatch.setattr(cuda_bindings, "current_raw_stream", lambda index: STREAM + index)
    monkeypatch.setattr(memory, "allocator", lambda device: empty)
    yield lambda plan: program.Linked(write_host_program(plan), torch.device("cuda", 1), H100).directly
    assert state.device == 0


@pytest.mark.quick
def test_a_host_program_passes_what_the_ptx_declares(gpu, linked):
    fn = lambda x, count: (x * (count / 7) + count).softmax(-1)
    plan = planned(fn, torch.empty(3, 50), 5, dynamic=True)
    x, count = torch.empty(70, 43), -(2**40)
    numbers = {plan.graph.bindings[name]: {3: 70, 50: 43, 5: count}[n] for name, n in plan.graph.examples.items()}
    (result,) = linked(plan)([numbers.get(tensor.name, x) for tensor in plan.graph.inputs])

    (launch,) = gpu.launches
    assert launch.arguments[:2] == [x.data_ptr(), result.data_ptr()] and launch.arguments[-2:] == [0, 0]
    assert {count / 7, count, 43, 70} <= set(launch.arguments[2:-2]) <= {count / 7, count, 43, 70, 43 * 70}
    assert launch.grid[0] > 0 and launch.grid[1:] == (1, 1) and launch.stream == STREAM + 1
    assert launch.block == (int(re.search(r"\.reqntid (\d+)", launch.ptx)[1]), 1, 1)


@pytest.mark.quick
def test_an_overlapping_launch_waits_before_it_touches_memory(gpu, linked):
    x = torch.empty(5000)
    (result,) = linked(planned(lambda x: x + 1, x, options={"overlap_launches": True}))([x])
    (launch,) = gpu.launches
    assert launch.arguments == [x.data_ptr(), result.data_ptr(), 0, 0] and launch.stream == STREAM + 1
    assert gpu.attributes == [(driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 1)]
    assert 0 < launch.ptx.find("griddepcontrol.wait") < launch.ptx.find("ld.global")


@pytest.fixture
def waiting(gpu):
    """A launch whose programs wait for each other, with tensors for it."""
    rows = torch.empty(16, 1 << 18, device="meta")
    (launch,) = planned(lambda x: x.softmax(-1), rows, options={"grid_waits": True}).launches
    launcher, tensors = cuda.Launcher(launch.kernel, CAPABILITY), [torch.empty(4) for _ in launch.kernel.pointers]
    counters = launch.invocation.tensors[launch.kernel.cooperation.counters]
    zeroing = tensors[launch.kernel.cooperation.counters].data_ptr(), 0, *counters.shape
    assert counters.name == "counters" and launch.invocation.programs > 3 * H100.sms
    return lambda stream: launcher.launch(stream, launch.invocation.programs, tensors, ()), zeroing


@pytest.mark.quick
def test_programs_that_wait_are_launched_together_after_their_counters_are_zeroed(gpu, waiting):
    """A capture records the same two calls as a stream."""
    work, zeroing = waiting
    graphs.build(work)
    work(STREAM)
    assert gpu.events == [e for s in (None, STREAM) for e in (("memset", s, *zeroing), ("cooperative", s))]


@pytest.mark.parametrize("lack", [{"sms": 100}, {"cooperates": False}])
def test_programs_that_cannot_all_be_resident_are_never_launched(gpu, waiting, lack):
    vars(gpu).update(lack)
    with pytest.raises(LaunchError, match=r"512 programs of fused_softmax.* only \d+ of them.*grid_waits"):
        waiting[0](STREAM)
    assert not gpu.events


def test_a_gpu_that_has_shrunk_since_loading_refuses_too(gpu, waiting):
    work, _ = waiting
    graphs.build(work)
    gpu.sms = 100
    for launch in (lambda: work(STREAM), lambda: gpu.events.clear() or graphs.build(work)):
        with pytest.raises(LaunchError, match="COOPERATIVE_LAUNCH_TOO_LARGE"):
            launch()


def test_a_thread_without_a_context_gets_the_primary_one(gpu, linked):
    run = linked(planned(lambda x: x + 1, torch.empty(8)))

    def context_after_a_call(before):
        gpu.thread.context = before
        run([torch.empty(8)])
        return gpu.thread.context

    for before, after in ((0, PRIMARY_CONTEXT + 1), (0xABC, 0xABC)):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(context_after_a_call, before).result() == after
    assert len(gpu.launches) == 2 and len(gpu.modules) == 1


@pytest.mark.quick
def test_a_misaligned_pointer_gets_a_kernel_of_its_own(gpu):
    launcher, x, out = launcher_of(lambda x: x + 1, torch.empty(1 << 16)), torch.empty(1 << 17), torch.empty(1 << 16)
    for start in (0, 1, 4, 3):
        launcher(0, 1, (x[start:], out), ())
    assert [launch.arguments[0] for launch in gpu.launches] == [x[start:].data_ptr() for start in (0, 1, 4, 3)]
    assert ["ld.global.v4" in launch.ptx for launch in gpu.launches] == [True, False, True, False]
    assert len(gpu.modules) == 2


def test_an_input_that_is_read_past_its_end_is_aligned_first(gpu):
    shape = (512, 1573)
    launcher, x = launcher_of(lambda x: x.softmax(-1), torch.empty(shape)), torch.empty(512 * 1573 + 1)[1:].view(shape)
    assert launcher.__self__.kernel.overread == (0,)
    launcher(0, 1, (x, torch.empty(shape)), ())
    assert x.data_ptr() % 16 and gpu.launches[0].arguments[0] % 16 == 0


@pytest.mark.quick
def test_the_nodes_of_a_built_graph_are_the_direct_launches(gpu):
    launcher, x, out = launcher_of(lambda x: x.sum(), torch.empty(2000)), torch.empty(2001), torch.empty(())
    operands = [(x[:-1], out), (x[1:], out)]

    def work(stream):
        for programs, tensors in enumerate(operands, 1):
            launcher(stream, programs, tensors, ())

    graphs.build(work)
    work(STREAM)
    nodes, launches = gpu.launches[:2], gpu.launches[2:]
    assert [replace(node, stream=STREAM) for node in nodes] == launches and nodes[0].shared_bytes


def test_an_input_that_aten_must_align_needs_a_capture(gpu):
    shape = (512, 1573)
    launcher, x = launcher_of(lambda x: x.softmax(-1), torch.empty(shape)), torch.empty(512 * 1573 + 1)[1:].view(shape)
    out = torch.empty(shape)
    with pytest.raises(graphs.NeedsCapture):
        graphs.build(lambda stream: launcher(stream, 1, (x, out), ()))
    assert not gpu.launches and not torch._C._len_torch_dispatch_stack()


def test_the_widest_launch_fits_the_limit_on_arguments(gpu):
    tensors = [torch.empty(5) for _ in range(300)]
    launch = planned(lambda xs: [x + 1 for x in xs], tensors).launches[0]
    pointers = [torch.empty(5) for _ in launch.kernel.pointers]
    cuda.Launcher(launch.kernel, CAPABILITY).launch(0, 1, pointers, ())
    assert gpu.launches[0].arguments == [*(tensor.data_ptr() for tensor in pointers), 0, 0]
    assert 2048 < 8 * len(gpu.launches[0].arguments) <= 4096


def test_an_empty_grid_launches_nothing(gpu):
    launcher_of(lambda x: x + 1, torch.empty(8))(0, 0, (torch.empty(0), torch.empty(0)), ())
    assert not gpu.launches


def test_much_shared_memory_is_asked_for(gpu, monkeypatch):
    real_binary = compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", lambda *args: replace(real_binary(*args), shared_bytes=100_000))
    launcher_of(lambda x: x + 1, torch.empty(8))(0, 1, (torch.empty(8), torch.empty(8)), ())
    assert gpu.attributes == [(driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 100_000)]
    assert gpu.launches[0].shared_bytes == 100_000


@pytest.mark.parametrize(
    ("call", "status", "message"),
    [
        ("cuModuleLoadData", "CUDA_ERROR_NO_BINARY_FOR_GPU", "loading fused_add"),
        ("cuLaunchKernel", "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "launching fused_add"),
    ],
)
def test_a_refusal_is_an_error_and_the_next_launch_works(gpu, linked, call, status, message):
    run = linked(planned(lambda x: x + 1, torch.empty(8)))
    gpu.failing[call] = getattr(driver.CUresult, status)
    with pytest.raises(LaunchError, match=f"{message}.*{status}"):
        run([torch.empty(8)])
    gpu.failing.clear()
    run([torch.empty(8)])
    assert len(gpu.launches) == 1


def test_threads_do_not_mix_their_arguments(gpu):
    launcher = launcher_of(lambda x: x + 1, torch.empty(8))
    pairs = [(torch.empty(8), torch.empty(8)) for _ in range(40)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda stream: launcher(stream, 1, pairs[stream], ()), range(len(pairs))))
    assert len(gpu.launches) == len(pairs)
    assert all(launch.arguments[:2] == [t.data_ptr() for t in pairs[launch.stream]] for launch in gpu.launches)
