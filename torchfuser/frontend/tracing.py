"""Takes Dynamo's graph through AOTAutograd, and hands each aten graph to a compiler."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from torchfuser.compat import wide_products
from torchfuser.compat.configs import changed_config
from torchfuser.frontend.compiled import as_backward, as_forward
from torchfuser.frontend.options import Options
from torchfuser.lowering.symbols import overlaps_as_traced
from torchfuser.passes.chunking.body import expand_bodies
from torchfuser.passes.chunking.products import chunk_large_products
from torchfuser.passes.dynamo.item_indices import select_by_items
from torchfuser.passes.dynamo.replaced_calls import replace_calls
from torchfuser.passes.dynamo.scan_results import separate_scan_results
from torchfuser.passes.joint.attention_seeds import drop_unused_seeds
from torchfuser.passes.joint.borrowing import Unsaved, saved_aliases, saved_places, unsaved_in_eager
from torchfuser.passes.joint.channels_last import use_channels_last
from torchfuser.passes.joint.saving import saving_for, split_forward_and_backward
from torchfuser.passes.tracing.rules import corrected_tracing, decomposition_table
from torchfuser.runtime.boundary.autograd_function import extending_function
from torchfuser.runtime.boundary.overwritten import remember_aliases
from torchfuser.runtime.program import interpreting

AtenCompiler = Callable[[str, GraphModule], Any]  # of the role ("inference", "forward" or "backward") and the graph


def trace(
    module: GraphModule,
    example_inputs: Sequence[Any],
    compile_aten: AtenCompiler,
    options: Options,
    wrap: Callable[[Any], Any] = lambda compiler: compiler,
) -> Callable[..., Any]:
    """`wrap` is applied to each compiler that AOTAutograd gets, for the graph cache."""
    unsaved: list[Unsaved] = []  # of each graph that is split. Nested regions come before the whole

    def inference(aten_module: GraphModule, _inputs: Any) -> Any:
        use_channels_last(aten_module.graph)
        chunk_large_products(aten_module.graph)
        expand_bodies(aten_module)
        return compile_aten("inference", aten_module)

    def partition(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
        unsaved.append(unsaved_in_eager(joint.graph, settings["num_fwd_outputs"]))
        use_channels_last(joint.graph)
        drop_unused_seeds(joint.graph)
        chunk_large_products(joint.graph)
        policies = options.save_like_eager, main_device(joint), options.products != "library"
        saving = saving_for(joint.graph, unsaved[-1], example_inputs, *policies)
        halves = split_forward_and_backward(joint, inputs, saving, **settings)
        for half in halves:
            expand_bodies(half)
        return halves

    def forward(aten_module: GraphModule, _inputs: Any) -> Any:
        if (context := TracingContext.try_get()) and context.fw_metadata:
            remember_aliases(context.fw_metadata, saved_aliases(aten_module.graph, unsaved[-1], module))
            # No saved tensor is ever overwritten, so AOTAutograd need not forbid retain_graph=True.
            context.fw_metadata.bw_donated_idxs = []
        saved = saved_places(aten_module.graph, unsaved[-1])
        return as_forward(compile_aten("forward", aten_module), saved)

    def backward(aten_module: GraphModule, _inputs: Any) -> Any:
        return as_backward(compile_aten("backward", aten_module))

    if interpreting():
        wide_products.provide_on_cpu()
    replace_calls(module, options.products)
    select_by_items(module)
    config = separate_scan_results(module)
    # A gradient would be copied into its output's strides, and lose the elements that overlap there.
    config["guess_tangent_strides_as_outputs"] = not _has_overlapping_output(module)
    compile_joint = aot_autograd(
        fw_compiler=wrap(forward),
        bw_compiler=wrap(backward),
        inference_compiler=wrap(inference),
        decompositions={op: rule for op, rule in decomposition_table().items() if not options.leaves_unfused(op)},
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with changed_config(torch._functorch.config, **config), corrected_tracing(), extending_function():
        return compile_joint(module, example_inputs)


def _has_overlapping_output(module: GraphModule) -> bool:
    """Among those that get a gradient."""
    outputs = _traced_tensors(module.graph.output_node().all_input_nodes)
    return any(output.requires_grad and overlaps_as_traced(output) for output in outputs)


def _traced_tensors(nodes: Iterable[Node]) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in nodes])
    return [value for value in values if isinstance(value, torch.Tensor)]


def main_device(module: GraphModule) -> torch.device:
    """Where a graph's kernels run: on its first GPU, if it uses one."""
    devices = [tensor.device for tensor in _traced_tensors(module.graph.nodes)]
    gpus = [device for device in devices if device.type == "cuda"]
    others = [device for device in devices if device.type != "cpu"]
    return (gpus or others or devices or [torch.device("cpu")])[0]
