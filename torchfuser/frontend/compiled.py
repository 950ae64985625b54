"""What AOTAutograd calls, and the choice among a graph's plans when its sizes are dynamic."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import torch
from torch.fx import GraphModule

from torchfuser.codegen.host.writer import HostProgram, write_measure
from torchfuser.codegen.plan import Plan
from torchfuser.compat.generated_source import run_generated_source
from torchfuser.debug.check import Checker
from torchfuser.frontend.cache.storable import Storable
from torchfuser.frontend.options import Options
from torchfuser.frontend.pipeline import Planner
from torchfuser.frontend.subgraph import Subgraph
from torchfuser.ir.target import Example, Target
from torchfuser.runtime.boundary.complex_views import ComplexViews
from torchfuser.runtime.boundary.handover import Receiving, Saving
from torchfuser.runtime.boundary.shared_results import Pairs
from torchfuser.runtime.boundary.sized import Sized, SizedFor
from torchfuser.runtime.program import Linked, Runnable, add_user_line

MOST_REMEMBERED_SIZES = 4096  # only bounds memory: sizes that are forgotten choose among the same plans again


class CompiledGraph(Storable):
    def __init__(self, run: Runnable, sized_for: SizedFor | None, *recipe: Any) -> None:
        """Without `sized_for`, it can only be run whole."""
        super().__init__(*recipe)
        self._boxed_call = True
        self.run, self.sized_for = run, sized_for

    def __call__(self, args: Any) -> Any:
        try:
            return self.run(args)
        except Exception as error:
            add_user_line(error)
            raise


def compile_graph(planner: Planner) -> CompiledGraph:
    plans, views = _Plans(planner), planner.complex_views
    if planner.graph.bindings:
        return _compiled(lambda args: plans.sized_for(args).run(args), plans.sized_for, views, compile_graph, planner)
    linked = plans.link(*planner.plan(Example()))
    sized = Sized(linked, {}, plans.may_replay, planner.shared_results)
    recipe = linked.program, planner.shared_results, views, planner.graph.device, planner.target, planner.options
    return _compiled(sized.run, lambda args: sized, views, _restore_static, *recipe)


def _restore_static(
    program: HostProgram,
    shared_results: Pairs,
    views: ComplexViews,
    device: torch.device,
    target: Target,
    options: Options,
) -> CompiledGraph:
    sized = Sized(Linked(program, device, target), {}, options.replay, shared_results)
    recipe = program, shared_results, views, device, target, options
    return _compiled(sized.run, lambda args: sized, views, _restore_static, *recipe)


def _compiled(run: Runnable, sized_for: SizedFor, views: ComplexViews, *recipe: Any) -> CompiledGraph:
    return CompiledGraph(views.around(run), sized_for if views == ComplexViews() else None, *recipe)


def as_forward(graph: Any, saved: frozenset[int]) -> Any:
    """With the handover of saved tensors, which are the results in these places. `explain`'s graphs never run."""
    sized_for = getattr(graph, "sized_for", None)
    return CompiledGraph(Saving(sized_for, saved), None, as_forward, graph, saved) if sized_for else graph


def as_backward(graph: Any) -> Any:
    sized_for = getattr(graph, "sized_for", None)
    return CompiledGraph(Receiving(sized_for), None, as_backward, graph) if sized_for else graph


@dataclass(frozen=True)
class _Variant:
    """One plan of a graph, with two compiled conditions on the graph's symbols."""

    linked: Linked
    valid: CodeType  # it computes the right result
    suited: CodeType  # and it was tuned for such sizes


class _Plans:
    """Sizes that no plan suits get a new plan, with no Dynamo recompile."""

    def __init__(self, planner: Planner) -> None:
        self.planner, self.options = planner, planner.options
        self.may_replay = self.options.replay and not planner.checked
        self.variants: list[_Variant] = []
        self.chosen: dict[tuple[Any, ...], Sized] = {}
        self.lock = threading.Lock()
        self.subgraphs = {id(module): Subgraph(module, self._compile_subgraph) for module in planner.subgraphs}
        self.measure: Callable[..., Any] = run_generated_source(write_measure(planner.graph), {})["measure"]

    def sized_for(self, args: list[Any]) -> Sized:
        sizes = self.measure(args)
        return self.chosen.get(sizes) or self._choose(sizes)

    def link(self, plan: Plan, program: HostProgram) -> Linked:
        program = self._with_subgraphs(program)
        provided = {"Checked": Checker(plan)} if self.planner.checked else {}
        return Linked(program, plan.graph.device, self.planner.target, **provided)

    def _with_subgraphs(self, program: HostProgram) -> HostProgram:
        constants = tuple(self.subgraphs.get(id(constant), constant) for constant in program.constants)
        pieces = tuple((self._with_subgraphs(piece), slots) for piece, slots in program.pieces)
        return replace(program, constants=constants, pieces=pieces)

    def _compile_subgraph(self, module: GraphModule) -> CompiledGraph:
        outer = self.planner
        return compile_graph(
            Planner(module, "subgraph", outer.graph.device, outer.target, self.options, outer.is_interpreted)
        )

    def _choose(self, sizes: tuple[Any, ...]) -> Sized:
        values = dict(zip(self.planner.graph.bindings, sizes))
        with self.lock:
            variant = self._variant_for(values)
            if len(self.chosen) >= MOST_REMEMBERED_SIZES:
                self.chosen.clear()
            sized = self.chosen[sizes] = Sized(variant.linked, values, self.may_replay, self.planner.shared_results)
        return sized

    def _variant_for(self, values: dict[str, Any]) -> _Variant:
        valid = [variant for variant in self.variants if eval(variant.valid, {}, values)]
        for variant in valid:
            if eval(variant.suited, {}, values):
                return variant
        last_plan = len(self.variants) >= self.options.max_plans - 1
        if last_plan and valid:
            return valid[0]
        self.variants.append(self._new_variant(Example(values, general=last_plan)))
        return self.variants[-1]

    def _new_variant(self, example: Example) -> _Variant:
        plan, program = self.planner.plan(example)
        valid = [assumption.source for assumption in plan.assumptions if assumption.required]
        suited = [assumption.source for assumption in plan.assumptions if not assumption.required]
        if example.general:
            suited = ["False"]  # any plan made for these sizes is better
        return _Variant(self.link(plan, program), _all_of(valid), _all_of(suited))


def _all_of(conditions: Sequence[str]) -> CodeType:
    return compile(" and ".join(conditions) or "True", "<assumptions>", "eval")
