"""Takes each fusion group through the segmenter and the code generator, which gives the plan of a graph."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

from torchfuser.codegen.plan import GroupPlan, Launch, Plan, origins_of, steps_of
from torchfuser.codegen.triton.kernel import Kernel, generate
from torchfuser.codegen.triton.shared_memory import most_shared_bytes, with_smaller_tiles
from torchfuser.errors import CompilerBug, compiling
from torchfuser.frontend.repeated_groups import renamed
from torchfuser.fusion.choices import segment
from torchfuser.fusion.packing import pack
from torchfuser.fusion.partition import Group, Region
from torchfuser.fusion.products.kernels import segment_region
from torchfuser.fusion.seeds import computed_by
from torchfuser.fusion.structure import structure_of
from torchfuser.ir.expr import Reduce
from torchfuser.ir.fusion import Refusal
from torchfuser.ir.nest import Dot, LoopNest
from torchfuser.ir.node import nodes_of
from torchfuser.ir.tensor import Call, Graph, Tensor
from torchfuser.nest.cost import bytes_moved
from torchfuser.nest.finish import finish
from torchfuser.nest.overwriting import overwritable
from torchfuser.progress import progress
from torchfuser.schedulers.context import Context

# That are estimated for a thread of a product. With more, only the binary shows whether it spills.
DOUBTFUL_REGISTERS = 160
DOUBTFUL_IN_CHAIN = 100  # where a product's result is reduced, whose temporaries are hard to foresee
FEWER_REGISTERS = 0.9


class NoTileFits(CompilerBug):
    """A region was chosen by estimates that its binaries exceed. Products must be chosen again, within these limits."""

    def __init__(self, context: Context) -> None:
        super().__init__(f"no tile of a product fits the {context.target.name}")
        self.context = context


class Binaries(Protocol):
    """Compiles kernels, and says what each one takes."""

    def shared_bytes(self, kernels: Sequence[Kernel]) -> Sequence[int]: ...

    def spilled_bytes(self, kernels: Sequence[Kernel]) -> Sequence[int]: ...


def make_plan(graph: Graph, partitioned: Sequence[Group | Call], context: Context, binaries: Binaries) -> Plan:
    planned: dict[Any, tuple[list[Any], GroupPlan]] = {}  # the first group of each structure: its tensors and its plan
    stages: list[GroupPlan | Call] = []
    for step in progress(partitioned, "planning kernels", len(partitioned)):
        if isinstance(step, Call):
            stages.append(step)
            continue
        structure, tensors = structure_of(step)
        structure = structure, isinstance(step, Region) and (step.tile_rank,)
        if structure in planned:
            model_tensors, model = planned[structure]
            stages.append(renamed(model, step, dict(zip(model_tensors, tensors))))
        else:
            with compiling("scheduling a fusion group", origins_of(step.tensors)[0].line):
                planned[structure] = tensors, _plan_without_spills(step, context, binaries)
            stages.append(planned[structure][1])
    return Plan(graph, context, stages, steps_of(stages))


def _plan_without_spills(group: Group, context: Context, binaries: Binaries) -> GroupPlan:
    """Plans products and kernels that wait again, with smaller tiles, for as long as one spills and there are any."""
    planned = _plan_to_fit(group, context, binaries)
    if any(binaries.spilled_bytes([launch.kernel for launch in planned.launches if launch.kernel.cooperation])):
        return _plan_without_spills(group, replace(context, most_held=context.most_held // 2), binaries)
    while True:
        registers = lambda launch: max(nest.tiling.price.registers if nest.tiling.price else 0 for nest in launch.nests)
        doubtful = [launch for launch in planned.launches if any(map(_may_spill, launch.nests))]
        spills = binaries.spilled_bytes([launch.kernel for launch in doubtful])
        if not (too_many := [registers(launch) for launch, spilled in zip(doubtful, spills) if spilled]):
            return planned
        context = replace(context, most_registers=int(FEWER_REGISTERS * max(too_many)))
        try:
            planned = _plan_to_fit(group, context, binaries)
        except NoTileFits:
            return planned


def _may_spill(nest: LoopNest) -> bool:
    if nest.tiling.price is None:
        return False
    is_chain = any(nodes_of(Dot, [node]) for node in nest.nodes() if isinstance(node, Reduce))
    return nest.tiling.price.registers > (DOUBTFUL_IN_CHAIN if is_chain else DOUBTFUL_REGISTERS)


def _plan_to_fit(group: Group, context: Context, binaries: Binaries) -> GroupPlan:
    """Plans again, with smaller tiles, until no kernel needs more shared memory than the GPU has."""
    while True:
        try:
            planned = _plan_group(group, context)
        except Refusal:
            if not isinstance(group, Region):
                raise
            raise NoTileFits(context) from None
        doubtful = [launch for launch in planned.launches if launch.kernel.shared_limit is not None]
        for launch, needed in zip(doubtful, binaries.shared_bytes([launch.kernel for launch in doubtful])):
            if needed > (launch.kernel.shared_limit or needed):
                context = with_smaller_tiles(context, max(launch.nests, key=most_shared_bytes), needed)
                break
        else:
            return planned


def _waiting_apart(launches: list[list[LoopNest]]) -> Iterator[list[LoopNest]]:
    """A nest whose programs wait for each other has been sized for a GPU of its own."""
    for nests in launches:
        yield from ([nest] for nest in nests if nest.tiling.waits)
        if others := [nest for nest in nests if not nest.tiling.waits]:
            yield others


def _plan_group(group: Group, context: Context) -> GroupPlan:
    segmentation = segment_region(group, context) if isinstance(group, Region) else segment(group, context)
    seeds = {seed.tensor for found in segmentation.segments for seed in found.seeds}
    inlined = set(group.tensors) - seeds
    rank = {tensor: number for number, tensor in enumerate(group.tensors)}
    computed: dict[LoopNest, set[Tensor]] = {}
    for found in segmentation.segments:
        computed |= dict.fromkeys(found.nests, computed_by(found.seeds, inlined) & rank.keys())

    launches = []
    for packed in _waiting_apart(pack(list(computed), context)):
        computes = sorted(set().union(*(computed[nest] for nest in packed)), key=rank.__getitem__)
        nests = [finish(nest, context.example) for nest in packed]
        invocation = generate(nests, [origin.op for origin in origins_of(computes)], context)
        writes = list(dict.fromkeys(tensor for nest in nests for tensor in nest.writes))
        position = {tensor: number for number, tensor in enumerate(invocation.tensors)}
        pairs = [(position[result], position[operand]) for result, operand in overwritable(nests)]
        moved = sum(bytes_moved(nest, context.example) for nest in nests)
        launches.append(Launch(invocation, nests, computes, writes, moved, pairs, context.target))
    return GroupPlan(group, segmentation, launches)
