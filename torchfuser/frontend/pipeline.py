"""One aten graph through every stage, and the choice among its plans when sizes are dynamic."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule

from torchfuser.codegen.host import HostProgram, write_host_program, write_measure
from torchfuser.codegen.plan import Plan, make_plan
from torchfuser.debug.dump import Dump
from torchfuser.frontend.checkpointed import unwrap_random_ops
from torchfuser.frontend.cleanup import clean_up
from torchfuser.frontend.in_place import write_in_place
from torchfuser.frontend.options import Options
from torchfuser.frontend.subgraphs import Subgraph, called_subgraphs
from torchfuser.ir.target import Example, Target
from torchfuser.lowering.graph import lower
from torchfuser.runtime.loader import execute
from torchfuser.runtime.program import Runnable, link
from torchfuser.schedule.context import Context
from torchfuser.schedule.partition import partition

MOST_REMEMBERED_SIZES = 4096


class Planner:
    """The stages that do not depend on the values of sizes run once, here."""

    def __init__(self, module: GraphModule, role: str, device: torch.device, target: Target) -> None:
        self.target, self.dump = target, Dump(role)
        self.dump.traced(module)
        unwrap_random_ops(module.graph, device)
        clean_up(module.graph)
        write_in_place(module.graph, saves_tensors=role != "inference")
        self.graph = lower(module, device)
        self.subgraphs = called_subgraphs(module)
        if role == "subgraph":  # no guard has seen its arguments
            self.graph.unchecked = list(self.graph.inputs)
        self.partitioned = partition(self.graph)
        self.dump.partitioned(module, self.partitioned)

    def plan(self, example: Example) -> tuple[Plan, HostProgram]:
        plan = make_plan(self.graph, self.partitioned, Context(self.target, example))
        program = write_host_program(plan)
        self.dump.planned(plan, program)
        return plan, program


@dataclass(frozen=True)
class _Variant:
    run: Runnable
    valid: Any  # compiled conditions on the symbols
    suited: Any

    def holds(self, condition: Any, values: Mapping[str, int]) -> bool:
        return eval(condition, {}, values)


class CompiledGraph:
    """What AOTAutograd calls. Sizes that no plan suits get a new plan, with no Dynamo recompile."""

    def __init__(self, planner: Planner, options: Options) -> None:
        self._boxed_call = True
        self.planner, self.options = planner, options
        self.variants: list[_Variant] = []
        self.chosen: dict[tuple[Any, ...], Runnable] = {}
        self.lock = threading.Lock()
        self.subgraphs = {id(module): Subgraph(module, self._compile_subgraph) for module in planner.subgraphs}
        self.measure = execute(write_measure(planner.graph), {})["measure"]
        if not planner.graph.bindings:
            self._choose(())

    def __call__(self, args: list[Any]) -> Any:
        sizes = self.measure(args)
        return (self.chosen.get(sizes) or self._choose(sizes))(args)

    def _compile_subgraph(self, module: GraphModule) -> "CompiledGraph":
        return CompiledGraph(Planner(module, "subgraph", self.planner.graph.device, self.planner.target), self.options)

    def _choose(self, sizes: tuple[Any, ...]) -> Runnable:
        values = dict(zip(self.planner.graph.bindings, sizes))
        with self.lock:
            valid = [variant for variant in self.variants if variant.holds(variant.valid, values)]
            suited = [variant for variant in valid if variant.holds(variant.suited, values)]
            last_chance = len(self.variants) >= self.options.max_plans - 1
            if not suited and not (last_chance and valid):
                self.variants.append(self._variant(Example(values, general=last_chance and bool(values))))
                suited = self.variants[-1:]
            if len(self.chosen) >= MOST_REMEMBERED_SIZES:
                self.chosen.clear()
            run = self.chosen[sizes] = (suited or valid)[0].run
        return run

    def _variant(self, example: Example) -> _Variant:
        plan, program = self.planner.plan(example)
        program = replace(program, constants=tuple(self.subgraphs.get(id(c), c) for c in program.constants))
        sources = [[a.source for a in plan.assumptions if a.required is required] for required in (True, False)]
        if example.general:
            sources[1] = ["False"]  # any plan made for these sizes is better
        valid, suited = (compile(" and ".join(parts) or "True", "<assumptions>", "eval") for parts in sources)
        return _Variant(link(program, plan.graph.device, self.planner.target.capability), valid, suited)
