"""Plans a call without running it."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensorMode
from torch.fx import GraphModule
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_map_only

from torchfuser.debug.report import Report
from torchfuser.frontend.backend import main_device, trace
from torchfuser.frontend.pipeline import Planner
from torchfuser.ir.target import Example, Target, target_for

CPU = torch.device("cpu")


class _Planned(BaseException):
    """The whole function is planned, so nothing of it need run, not even on fake tensors."""


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Plan `fn(*args, **kwargs)` for the GPU at hand, or else for an H100, and report on it.

    Tensors may be on CUDA, the CPU or the meta device; none is read or changed. The backward pass
    is included when an input or a parameter requires grad.
    """
    return plan_call(fn, args, kwargs)


def plan_call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool = False,
    target: Target | None = None,
) -> Report:
    if not callable(fn):
        raise TypeError(f"explain needs a function or a module, not {type(fn).__name__}")
    report = Report((target or target_for(CPU)).name)
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    # A code object of its own keeps this compilation out of the caches of the user's.
    entry = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)

    def backend(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        is_entry = InstructionTranslator.current_tx().f_code is entry.__code__
        complete = is_entry and not module.compile_subgraph_reason.graph_break  # type: ignore[union-attr]
        _plan_graph(module, inputs, target, report)

        def run(*args: Any) -> Any:
            if complete:
                raise _Planned
            return module(*tree_map_only(torch.Tensor, as_fake, args))

        return run

    def as_fake(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if fake_mode.is_our_fake(tensor) else fake_mode.from_tensor(tensor, static_shapes=True)

    fake_args, fake_kwargs = tree_map_only(torch.Tensor, as_fake, (tuple(args), dict(kwargs or {})))
    limits = {"recompile_limit": 1 << 20, "accumulated_recompile_limit": 1 << 20}
    with (
        torch._dynamo.config.patch(limits),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        fake_mode,
    ):
        try:
            torch.compile(entry, backend=backend, dynamic=dynamic)(*fake_args, **fake_kwargs)
        except _Planned:
            pass
        except (DataDependentOutputException, DynamicOutputShapeException) as error:
            report.incomplete = f"what follows {error.func} depends on the values of tensors"
    return report


def _plan_graph(module: GraphModule, inputs: Sequence[Any], target: Target | None, report: Report) -> None:
    device = main_device(module)
    if device.type == "meta":  # some ops lose their backward pass when traced on meta tensors
        module, inputs, device = *_moved_to_cpu(module, inputs), CPU

    def plan(role: str, aten_module: GraphModule, _inputs: Sequence[Any]) -> Any:
        planner = Planner(aten_module, role, device, target or target_for(device))
        report.add(role, planner.plan(Example(planner.graph.examples))[0])
        never_run = lambda args: None
        never_run._boxed_call = True  # type: ignore[attr-defined]
        return never_run

    trace(module, inputs, plan)


def _moved_to_cpu(module: GraphModule, inputs: Sequence[Any]) -> tuple[GraphModule, list[Any]]:
    def moved(placeholder: torch.fx.Node, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not value.is_meta:
            return value
        like = placeholder.meta["example_value"]
        with detect_fake_mode():  # type: ignore[union-attr]
            tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=CPU)
        return tensor.requires_grad_(like.requires_grad)

    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    is_meta = lambda leaf: isinstance(leaf, torch.device | str) and str(leaf) == "meta"
    for node in graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), lambda leaf: CPU if is_meta(leaf) else leaf)
    return GraphModule(module, graph), list(map(moved, module.graph.find_nodes(op="placeholder"), inputs))
