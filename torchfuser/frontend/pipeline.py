"""One aten graph through every stage, as far as a plan and its host program."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import networkx
import torch
from torch.fx import GraphModule

from torchfuser.codegen.host.writer import HostProgram, with_pieces, write_host_program
from torchfuser.codegen.plan import Plan
from torchfuser.codegen.triton.kernel import Kernel
from torchfuser.compat.gc_pause import gc_paused
from torchfuser.debug.check import checking
from torchfuser.debug.dump import Dump
from torchfuser.errors import compiling
from torchfuser.frontend.options import Options
from torchfuser.frontend.overlapping import overlapping
from torchfuser.frontend.planning import NoTileFits, make_plan
from torchfuser.frontend.tuning import Tuner
from torchfuser.fusion.partition import Group, partition
from torchfuser.fusion.products.choice import choose_products, size_classes
from torchfuser.ir.target import Example, Target
from torchfuser.ir.tensor import Call, CallKind, Graph
from torchfuser.lowering.graph import lower
from torchfuser.passes.aten.returned_aliases import results_in_one_memory
from torchfuser.passes.aten.rewrite import rewrite
from torchfuser.passes.complex_numbers.rewrite import without_complex_numbers
from torchfuser.passes.subgraphs import called_subgraphs
from torchfuser.runtime import timing
from torchfuser.runtime.compiler import binaries_of
from torchfuser.runtime.resources import resources_of
from torchfuser.schedulers.context import HELD_ACROSS_WAITS, Context

log = logging.getLogger(__name__)

NAMED_IN_OPTIONS = "the option unfused_ops names it"
GROUP_TOO_SMALL = "its fusion group is smaller than the option min_group_size"


class Planner:
    """The stages that do not depend on the values of sizes run once, here."""

    @gc_paused()  # nearly all that planning allocates stays alive, so collections would only walk it
    def __init__(
        self,
        module: GraphModule,
        role: str,
        device: torch.device,
        target: Target,
        options: Options,
        is_interpreted: bool = False,
    ) -> None:
        self.is_interpreted = is_interpreted
        self.role, self.target, self.options = role, target, options
        self.dump, self.checked = Dump(role), checking()
        self.dump.traced(module)
        module, self.complex_views = without_complex_numbers(module, device, options.leaves_unfused)
        rewrite(module.graph)
        unfused = {node.name: NAMED_IN_OPTIONS for node in module.graph.nodes if options.leaves_unfused(node.target)}
        self.graph = lower(module, role, device, unfused)
        while options.min_group_size > 1:  # new calls may leave other groups too small
            if not (small := _in_small_groups(partition(self.graph), options.min_group_size) - unfused.keys()):
                break
            unfused |= dict.fromkeys(small, GROUP_TOO_SMALL)
            self.graph = lower(module, role, device, unfused)
        # Who multiplies matrices depends on their sizes, so each plan of a graph with products partitions it.
        has_products = any(isinstance(step, Call) and step.product for step in self.graph.steps)
        self.partitioned = None if has_products else partition(self.graph)
        self.dump.rewritten(module)
        self.shared_results = results_in_one_memory(module.graph)
        self.subgraphs = called_subgraphs(module)

    @gc_paused()
    def plan(self, example: Example) -> tuple[Plan, HostProgram]:
        began = time.perf_counter()
        plan = self._plan_within(Context(self.target, example, HELD_ACROSS_WAITS if self.options.grid_waits else 0))
        if self.options.overlap_launches:
            plan = overlapping(plan)
        plan.size_classes = size_classes(self.graph, example) if self.options.products != "library" else []
        branched = self.options.replay and self.options.parallel_branches
        program = write_host_program(plan, self.checked, branched)
        if self.options.replay and not self.checked:
            program = with_pieces(program, plan, branched)
        self.dump.planned(plan, program)
        counts = len(plan.launches), len(program.kernels), len(plan.steps) - len(plan.launches)
        seconds = time.perf_counter() - began
        log.info("planned the %s graph in %.2f s: %d launches of %d kernels, %d calls", self.role, seconds, *counts)
        for step in plan.steps:
            if isinstance(step, Call) and step.kind is CallKind.FALLBACK:
                log.debug("%s at %s is a fallback: %s", step.op, step.origin.line, step.reason)
        return plan, program

    def _plan_within(self, context: Context) -> Plan:
        graph, partitioned = self._partition(context)
        self.dump.partitioned(partitioned)
        try:
            return make_plan(graph, partitioned, context, self)
        except NoTileFits as unfit:
            if unfit.context.most_shared_bytes >= context.most_shared_bytes:
                raise
            return self._plan_within(replace(context, most_shared_bytes=unfit.context.most_shared_bytes))

    def _partition(self, context: Context) -> tuple[Graph, list[Group | Call]]:
        if self.partitioned is not None:
            return self.graph, self.partitioned
        timer = timing.timer_for(self.graph.device, self.target) if self.options.autotune else None
        tuner = Tuner(timer, self, self.options.products == "generated") if timer else None
        with compiling("choosing who multiplies matrices", ""):
            graph, regions = choose_products(self.graph, context, self.options.products, tuner)
        return graph, partition(graph, regions)

    def shared_bytes(self, kernels: Sequence[Kernel]) -> list[int]:
        return [binary.shared_bytes for binary in binaries_of(kernels, self.target.capability)]

    def spilled_bytes(self, kernels: Sequence[Kernel]) -> list[int]:
        if self.is_interpreted:
            return [0] * len(kernels)
        return [resources_of(binary).spilled_bytes for binary in binaries_of(kernels, self.target.capability)]


def _in_small_groups(steps: Sequence[Group | Call], least: int) -> set[str]:
    """The names of the nodes that are connected to fewer than so many others in their group."""
    small: set[str] = set()
    for group in (step for step in steps if isinstance(step, Group)):
        members, connected = set(group.tensors), networkx.utils.UnionFind()
        for tensor in group.tensors:
            connected.union(tensor.origin.node, *(t.origin.node for t in tensor.reads if t in members))
        small.update(*(nodes for nodes in connected.to_sets() if len(nodes) < least))
    return small
