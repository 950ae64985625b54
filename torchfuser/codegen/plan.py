"""The execution plan of a graph at one class of sizes: launches and calls, in order."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torchfuser.codegen.kernel import Invocation, Kernel, generate
from torchfuser.codegen.parameters import Assumption
from torchfuser.ir.expr import Load, Scalar
from torchfuser.ir.nest import LoopNest
from torchfuser.ir.printer import describe_binding
from torchfuser.ir.tensor import Call, Graph, Origin, Tensor
from torchfuser.schedule.context import Context
from torchfuser.schedule.cost import bytes_moved
from torchfuser.schedule.packing import pack
from torchfuser.schedule.partition import Group
from torchfuser.schedule.segmenter import Segmentation, segment

MOST_HEADER_LINES = 8


@dataclass(frozen=True)
class Launch:
    invocation: Invocation
    nests: Sequence[LoopNest]
    computes: Sequence[Tensor]  # stored or not
    writes: Sequence[Tensor]
    bytes_moved: int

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
    def origins(self) -> list[Origin]:
        return list(dict.fromkeys(tensor.origin for tensor in self.computes))

    @property
    def source(self) -> str:
        """The kernel's text, under a header that says what it is for."""
        tilings = [nest.tiling for nest in self.nests]
        schedules = (f"{t.scheduler} ({t.style}); " + "; ".join(map(describe_binding, t.bindings)) for t in tilings)
        header = [
            *_at_most(f"source: {origin.line}" for origin in self.origins if origin.line),
            "ops: " + ", ".join(dict.fromkeys(origin.op for origin in self.origins)),
            *_at_most(f"schedule: {schedule.rstrip('; ')}" for schedule in schedules),
        ]
        return "".join(map(comment, header)) + self.kernel.code


def _at_most(lines: Any) -> list[str]:
    lines = list(dict.fromkeys(lines))
    hidden = len(lines) - MOST_HEADER_LINES
    return lines[:MOST_HEADER_LINES] + [f"and {hidden} more"] * (hidden > 0)


def comment(text: str) -> str:
    """Users' text as one line of comment, which no line break or encoding declaration in it can escape."""
    printable = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
    return "# " + printable.replace("coding:", "coding :").replace("coding=", "coding =") + "\n"


@dataclass
class GroupPlan:
    group: Group
    segmentation: Segmentation
    launches: list[Launch]
    renamed: dict[Tensor, Tensor] = field(default_factory=dict)  # from the equal group that was planned first


@dataclass
class Plan:
    graph: Graph
    context: Context
    stages: list[GroupPlan | Call]

    @cached_property
    def steps(self) -> list[Launch | Call]:
        return [step for stage in self.stages for step in ([stage] if isinstance(stage, Call) else stage.launches)]

    @cached_property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    @cached_property
    def assumptions(self) -> list[Assumption]:
        return list(dict.fromkeys(a for launch in self.launches for a in launch.invocation.assumptions))


def make_plan(graph: Graph, partitioned: Sequence[Group | Call], context: Context) -> Plan:
    """Groups that differ only in their tensors' names, as repeated layers do, are scheduled once."""
    planned: dict[Any, tuple[list[Tensor], GroupPlan]] = {}
    stages: list[GroupPlan | Call] = []
    for step in partitioned:
        if isinstance(step, Call):
            stages.append(step)
            continue
        structure, tensors = _structure(step)
        if structure in planned:
            model_tensors, model = planned[structure]
            stages.append(_renamed(model, step, dict(zip(model_tensors, tensors))))
        else:
            planned[structure] = tensors, _plan_group(step, context)
            stages.append(planned[structure][1])
    return Plan(graph, context, stages)


def _plan_group(group: Group, context: Context) -> GroupPlan:
    segmentation = segment(group, context)
    seeds = {seed.tensor for found in segmentation.segments for seed in found.seeds}
    inlined = set(group.tensors) - seeds
    rank = {tensor: number for number, tensor in enumerate(group.tensors)}
    computed: dict[LoopNest, set[Tensor]] = {}
    for found in segmentation.segments:
        reached, pending = set(), [seed.tensor for seed in found.seeds]
        while pending:
            reached.add(tensor := pending.pop())
            pending += [operand for operand in tensor.reads if operand in inlined and operand not in reached]
        computed |= dict.fromkeys(found.nests, reached & rank.keys())

    launches = []
    for nests in pack(list(computed), context):
        computes = sorted(set().union(*(computed[nest] for nest in nests)), key=rank.__getitem__)
        invocation = generate(nests, [tensor.origin.op for tensor in computes], context.example)
        writes = list(dict.fromkeys(tensor for nest in nests for tensor in nest.writes))
        launches.append(
            Launch(invocation, nests, computes, writes, sum(bytes_moved(n, context.example) for n in nests))
        )
    return GroupPlan(group, segmentation, launches)


def _structure(group: Group) -> tuple[Any, list[Tensor]]:
    """All that scheduling depends on, with tensors numbered in order of appearance; and those tensors."""
    numbers: dict[Tensor, int] = {}
    describe = lambda t: (numbers.setdefault(t, len(numbers)), t.dtype, t.shape, t.strides, t.body is None)
    structure: list[Any] = []
    for tensor in group.tensors:
        place = {node: number for number, node in enumerate(tensor.nodes)}
        named: set[Any] = set()  # nodes with a tensor's name in them; any other can stand for itself
        for node in tensor.nodes:
            source = node.tensor if isinstance(node, Load) else node.source if isinstance(node, Scalar) else None
            if isinstance(source, Tensor) or not named.isdisjoint(node.operands):
                named.add(node)
                fields = [getattr(node, name, None) for name in ("op", "dtype", "over", "extent", "constant", "bound")]
                fields += [getattr(node, "divisor", None), *(scale for _, scale in getattr(node, "terms", ()))]
                operands = [place[operand] if operand in named else operand for operand in node.operands]
                structure.append((type(node), *fields, *operands, isinstance(source, Tensor) and describe(source)))
        target = tensor.destination
        structure.append((describe(tensor), tensor.body in named or tensor.body, tensor in group.roots))
        structure.append(target and (describe(target.tensor), target.strides, target.offset))
    return tuple(structure), list(numbers)


def _renamed(model: GroupPlan, group: Group, names: dict[Tensor, Tensor]) -> GroupPlan:
    def rename(tensor: Any) -> Any:
        if isinstance(tensor, Tensor) and tensor not in names:
            names[tensor] = replace(tensor)  # scratch memory of its own
        return names[tensor] if isinstance(tensor, Tensor) else tensor

    launches = []
    for launch in model.launches:
        numbers = tuple(replace(number, source=rename(number.source)) for number in launch.invocation.numbers)
        invocation = replace(launch.invocation, tensors=tuple(map(rename, launch.invocation.tensors)), numbers=numbers)
        computes, writes = list(map(rename, launch.computes)), list(map(rename, launch.writes))
        launches.append(replace(launch, invocation=invocation, computes=computes, writes=writes))
    return GroupPlan(group, model.segmentation, launches, names)
