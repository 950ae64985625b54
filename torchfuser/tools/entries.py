"""The entries of a report, and how they are read off a plan. Each `line` is the user's, as "file:number: text"."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from torchfuser.codegen.plan import GroupPlan, Launch, Plan
from torchfuser.fusion.partition import Region
from torchfuser.ir.expr import Load
from torchfuser.ir.nest import Store
from torchfuser.ir.printer import print_nest
from torchfuser.ir.tensor import Call, CallKind, Library, Tensor
from torchfuser.nest import cost
from torchfuser.passes.nodes import arguments_by_name
from torchfuser.runtime.compiler import binaries_of
from torchfuser.runtime.resources import Resources, resources_of
from torchfuser.schedulers.context import Context
from torchfuser.tools.advice import advice_for
from torchfuser.tools.estimates import call_bytes, estimated_us


@dataclass(frozen=True)
class KernelReport:
    """One launch."""

    name: str
    graph: str  # "inference", "forward" or "backward"
    scheduler: str
    ops: tuple[str, ...]
    line: str  # of its main op
    lines: tuple[str, ...]
    bytes_moved: int
    floor_bytes: int  # its share of what its fusion group would move as one perfect kernel
    estimated_us: float
    launch: Launch = field(repr=False, compare=False)
    reason: str = ""  # why its products are not the library's
    measured_us: float | None = None
    bandwidth_share: float | None = None  # its measured bytes per second, over those of a device copy
    runs: int = 1  # in one step: several times in a loop's body, and never in the cheaper branch of a cond

    @property
    def time_us(self) -> float:
        return self.estimated_us if self.measured_us is None else self.measured_us

    @property
    def source(self) -> str:
        return self.launch.source

    @property
    def loop_nest(self) -> str:
        return "\n".join(map(print_nest, self.launch.nests))

    def compiled(self) -> Resources:
        """Compiles it for the GPU that it was planned for, which need not be at hand, and for aligned tensors."""
        (binary,) = binaries_of([self.launch.kernel], self.launch.target.capability)
        return resources_of(binary)


@dataclass(frozen=True)
class CallReport:
    op: str
    reason: str
    advice: str
    graph: str
    line: str
    is_fallback: bool
    bytes_moved: int  # its operands and results, once each
    estimated_us: float = 0.0
    measured_us: float | None = None
    runs: int = 1

    @property
    def time_us(self) -> float:
        return self.estimated_us if self.measured_us is None else self.measured_us


Step: TypeAlias = KernelReport | CallReport
Steps: TypeAlias = list[tuple[Step, set[int]]]


@dataclass(frozen=True)
class GraphReport:
    """Whether a graph is replayed as a CUDA graph."""

    graph: str
    body_of: str  # the op of the control flow or nested region that calls it, if one does
    replayed: bool  # whole
    pieces: int  # or else, how many parts of it are
    reason: str  # why it is not replayed whole
    line: str  # of the call that prevents it, if one does


@dataclass(frozen=True)
class HintReport:
    """Work that a change to the model would save."""

    reason: str
    advice: str
    graph: str
    line: str
    bytes_moved: int


@dataclass(frozen=True)
class ProductReport:
    """Who multiplies two matrices, and why."""

    op: str
    generated: bool
    reason: str
    graph: str
    line: str


@dataclass(frozen=True)
class CutReport:
    """Why two kernels that share tensors are not one."""

    reason: str
    advice: str
    graph: str
    line: str  # of the op after which the earlier kernel ends
    next_line: str  # of the op in the later kernel that reads its result
    bytes_moved: int  # that one kernel would not


@dataclass(frozen=True)
class BreakReport:
    reason: str
    advice: str
    line: str


def steps_of(graph: str, plan: Plan, bodies: Mapping[Call, Sequence[tuple[Steps, int]]]) -> Steps:
    """Each step that computes, with the numbers of those whose results it reads.

    A call's `bodies`, each with how often it runs, stand before it and have all its bytes and time.
    """
    makers: dict[Tensor, set[int]] = {}
    steps: Steps = []
    for step, entry in _entries(graph, plan):
        sources = set().union(*(makers.get(tensor, ()) for tensor in step.reads))
        if isinstance(step, Call) and entry and step in bodies:
            entry, ends = replace(entry, bytes_moved=0, estimated_us=0.0), set()
            for body, runs in bodies[step]:
                first = len(steps)
                for inner, reads in body:
                    steps.append((replace(inner, runs=inner.runs * runs), {first + n for n in reads} or sources))
                ends |= {first + n for n in set(range(len(body))).difference(*(reads for _, reads in body))}
            sources = ends or sources
        made = step.writes if isinstance(step, Launch) else [*(t for _, t in step.results), *step.overwrites]
        makers |= dict.fromkeys(made, {len(steps)} if entry else sources)
        if entry:
            steps.append((entry, sources))
    return steps


def _entries(graph: str, plan: Plan) -> Iterator[tuple[Launch | Call, Step | None]]:
    figures: dict[int, list[tuple[int, float]]] = {}  # repeated layers share a segmentation
    for stage in plan.stages:
        if isinstance(stage, Call):
            yield stage, _call(graph, stage, plan.context) if stage.kind is not CallKind.HOST else None
            continue
        if id(stage.segmentation) not in figures:
            figures[id(stage.segmentation)] = list(_floors_and_times(stage, plan.context))
        for launch, (floor, time_us) in zip(stage.launches, figures[id(stage.segmentation)]):
            origins = launch.origins
            ops = tuple(dict.fromkeys(origin.op for origin in origins))
            lines = tuple(dict.fromkeys(origin.line for origin in origins if origin.line))
            what = launch.kernel.name, graph, launch.scheduler, ops, launch.origin.line, lines
            reason = stage.group.reason if isinstance(stage.group, Region) else ""
            yield launch, KernelReport(*what, launch.bytes_moved, floor, time_us, launch, reason)


def _call(graph: str, call: Call, context: Context) -> CallReport:
    # A product of flex attention that the library takes has the scores as an operand or as its result.
    is_fallback = call.kind is CallKind.FALLBACK or call.origin.op == "flex_attention"
    what = call.op, call.reason.text, advice_for(call.reason), graph, call.origin.line, is_fallback
    return CallReport(*what, call_bytes(call, context), estimated_us(call, context))


def _floors_and_times(stage: GroupPlan, context: Context) -> Iterator[tuple[int, float]]:
    """The floor has each operand of the group read once, and each result written once, by the first that does so."""
    results = {tensor.storage for tensor in stage.group.roots}
    made = {tensor for launch in stage.launches for tensor in launch.writes if tensor.body is not None}
    counted: Counter[tuple[type, Tensor]] = Counter()
    for launch in stage.launches:
        before = counted.total()
        for (kind, tensor), nbytes in cost.bytes_by_tensor(launch.nests, context.example).items():
            if tensor in results if kind is Store else tensor not in made:
                counted[kind, tensor] = min(counted[kind, tensor] + nbytes, context.example.estimate(tensor.nbytes))
        shared_launches = (len(launch.nests) - 1) * context.target.launch_us
        yield counted.total() - before, cost.time_us(launch.nests, context.target, context.example) - shared_launches


def products_of(graph: str, plan: Plan) -> Iterator[ProductReport]:
    seen: set[Tensor] = set()  # a cheap one may be computed in several groups
    regions = [stage.group for stage in plan.stages if isinstance(stage, GroupPlan) and isinstance(stage.group, Region)]
    reasons = {tensor: region.reason for region in regions for tensor in region.members}
    for stage in plan.stages:
        if isinstance(stage, Call):
            if stage.product or stage.library is Library.MATMUL:
                yield ProductReport(stage.op, False, stage.reason.text, graph, stage.origin.line)
            continue
        for tensor in stage.group.tensors:
            call = plan.graph.definitions.get(tensor)
            if call and call.product and tensor not in seen:
                seen.add(tensor)
                sums = call.product.sums
                reason = reasons[sums] if sums else "it has so few terms that it is an elementwise formula"
                yield ProductReport(call.op, True, reason, graph, call.origin.line)


def hints_of(graph: str, plan: Plan) -> Iterator[HintReport]:
    """A weight that only a kernel's copy makes channels-last. One that is also cast would be copied anyway."""
    seen: set[Tensor] = set()
    for call in (step for step in plan.steps if isinstance(step, Call) and step.library is Library.CONVOLUTION):
        weight = arguments_by_name(call.target, call.args, call.kwargs).get("weight")
        if weight is None or len(weight.shape) != 4 or weight.strides[1] != 1 or weight.tensor in seen:
            continue
        seen.add(copy := weight.tensor)
        source = copy.body.tensor if isinstance(copy.body, Load) else None
        if source in plan.graph.inputs and source.shape == copy.shape and source.strides != copy.strides:
            reason = "a convolution's weight is laid out again on every call"
            advice = "convert the model once, with model.to(memory_format=torch.channels_last)"
            yield HintReport(reason, advice, graph, call.origin.line, 2 * plan.context.estimate(copy.nbytes))


def cuts_of(graph: str, plan: Plan) -> Iterator[CutReport]:
    for stage in (stage for stage in plan.stages if isinstance(stage, GroupPlan)):
        for cut in stage.segmentation.cuts:
            first, second = (stage.renamed.get(tensor, tensor).origin.line for tensor in cut.between)
            yield CutReport(cut.reason.text, advice_for(cut.reason), graph, first, second, cut.nbytes)
