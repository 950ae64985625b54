"""The execution plan of a graph at one class of sizes: launches and calls, in order."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from torchfuser.codegen.comments import comment
from torchfuser.codegen.triton.kernel import Invocation, Kernel
from torchfuser.codegen.triton.parameters import Assumption
from torchfuser.fusion.partition import Group
from torchfuser.fusion.segmenter import Segmentation
from torchfuser.ir.expr import Apply
from torchfuser.ir.nest import LoopNest
from torchfuser.ir.printer import describe_binding
from torchfuser.ir.sizes import magnitude, product
from torchfuser.ir.target import Target
from torchfuser.ir.tensor import Call, Graph, Origin, Tensor
from torchfuser.nest.cost import instructions
from torchfuser.schedulers.context import Context

MOST_HEADER_LINES = 8  # of each kind, so that a packed launch's header stays readable

# What an op's arithmetic and its reduction weigh beside moving an element. They only order ops in names and reports.
INSTRUCTION_WEIGHT = 4
REDUCTION_WEIGHT = 16


@dataclass(frozen=True)
class Launch:
    invocation: Invocation
    nests: Sequence[LoopNest]
    computes: Sequence[Tensor]  # stored or not
    writes: Sequence[Tensor]
    bytes_moved: int
    overwritable: Sequence[tuple[int, int]]  # the positions of a result and an operand that may be one buffer
    target: Target

    @property
    def kernel(self) -> Kernel:
        return self.invocation.kernel

    @property
    def reads(self) -> list[Tensor]:
        """Everything that must exist while it runs."""
        scalars = [number.source for number in self.invocation.numbers if isinstance(number.source, Tensor)]
        return [*self.invocation.tensors, *scalars]

    @property
    def scheduler(self) -> str:
        return "+".join(dict.fromkeys(nest.tiling.scheduler for nest in self.nests))

    @property
    def origin(self) -> Origin:
        return next((origin for origin in self.origins if origin.line), self.origins[0])

    @cached_property
    def origins(self) -> list[Origin]:
        return origins_of(self.computes)

    @property
    def source(self) -> str:
        """The kernel's text, under a header that says what it is for."""
        tilings = [nest.tiling for nest in self.nests]
        schedules = (f"{t.scheduler} ({t.style}); " + "; ".join(map(describe_binding, t.bindings)) for t in tilings)
        header = [
            *_abridged(f"source: {origin.line}" for origin in self.origins if origin.line),
            "ops: " + ", ".join(dict.fromkeys(origin.op for origin in self.origins)),
            *_abridged(f"schedule: {schedule.rstrip('; ')}" for schedule in schedules),
        ]
        return "".join(map(comment, header)) + self.kernel.code


def origins_of(tensors: Sequence[Tensor]) -> list[Origin]:
    """One for each op on each of the user's lines, those with the most work first."""
    work: Counter[Origin] = Counter()
    for tensor in tensors:
        volume = magnitude(product([*tensor.shape, *(axis.extent for axis in tensor.reduced_axes)]))
        arithmetic = sum(instructions(node) for node in tensor.nodes if isinstance(node, Apply) and node.op != "cast")
        weight = 1 + INSTRUCTION_WEIGHT * arithmetic
        if tensor.reduced_axes:
            weight += REDUCTION_WEIGHT
        work[replace(tensor.origin, node="")] += volume * weight
    return [origin for origin, _ in work.most_common()] or [Origin()]


def _abridged(lines: Iterable[str]) -> list[str]:
    distinct = list(dict.fromkeys(lines))
    if len(distinct) <= MOST_HEADER_LINES:
        return distinct
    return [*distinct[:MOST_HEADER_LINES], f"and {len(distinct) - MOST_HEADER_LINES} more"]


@dataclass
class GroupPlan:
    group: Group
    segmentation: Segmentation
    launches: list[Launch]
    renamed: dict[Tensor, Tensor] = field(default_factory=dict)  # from the equal group that was planned first


def steps_of(stages: Iterable[GroupPlan | Call]) -> list[Launch | Call]:
    return [step for stage in stages for step in ([stage] if isinstance(stage, Call) else stage.launches)]


@dataclass
class Plan:
    graph: Graph
    context: Context
    stages: list[GroupPlan | Call]
    steps: list[Launch | Call]
    size_classes: list[str] = field(default_factory=list)  # the sizes for which its products were chosen

    @cached_property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @cached_property
    def assumptions(self) -> list[Assumption]:
        of_kernels = [assumption for launch in self.launches for assumption in launch.invocation.assumptions]
        return list(dict.fromkeys([*of_kernels, *(Assumption(source, required=False) for source in self.size_classes)]))
