"""The torch.compile backend: Dynamo's graph goes through AOTAutograd, and each aten graph through the pipeline."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from torchfuser.debug.check import checking
from torchfuser.debug.dump import dumping
from torchfuser.extend import is_extended
from torchfuser.frontend import graph_cache
from torchfuser.frontend.attention import attention, drop_unused_seeds
from torchfuser.frontend.compiled import CompiledGraph, compile_graph
from torchfuser.frontend.convolutions import use_channels_last
from torchfuser.frontend.decompositions import decomposition_table
from torchfuser.frontend.foreach import foreach_rules
from torchfuser.frontend.old_tracing import corrected_tracing
from torchfuser.frontend.options import Options, parse_options
from torchfuser.frontend.pipeline import Planner
from torchfuser.frontend.saving import split_forward_and_backward
from torchfuser.frontend.upsampling import interpolate
from torchfuser.ir import target
from torchfuser.lowering.symbols import overlaps_as_traced
from torchfuser.runtime.program import interpreting

log = logging.getLogger(__name__)

AtenCompiler = Callable[[str, GraphModule], Any]

# PyTorch decomposes these above autograd, where no decomposition table reaches.
_REPLACED: dict[Any, Any] = {functional.interpolate: interpolate, functional.scaled_dot_product_attention: attention}


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    parsed = parse_options(mode, options)
    device = main_device(module)
    kind = "ROCm" if device.type == "cuda" and torch.version.hip else device.type
    if kind != "cuda" and not (kind == "cpu" and interpreting()):
        _say_once(kind)
        return module.forward
    gpu = target.target_for(device)

    def compile_aten(role: str, aten_module: GraphModule) -> CompiledGraph:
        return compile_graph(Planner(aten_module, role, device, gpu, parsed))

    if dumping() or checking() or is_extended() or not graph_cache.is_worth_storing(module, example_inputs):
        return trace(module, example_inputs, compile_aten, parsed)
    with graph_cache.stored_under(parsed, gpu, device):
        return trace(module, example_inputs, compile_aten, parsed, graph_cache.storable)


def trace(
    module: GraphModule,
    example_inputs: Sequence[Any],
    compile_aten: AtenCompiler,
    options: Options,
    wrap: Callable[[Any], Any] = lambda compiler: compiler,
) -> Callable[..., Any]:
    def inference(aten_module: GraphModule, _inputs: Any) -> Any:
        use_channels_last(aten_module.graph)
        return compile_aten("inference", aten_module)

    def partition(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
        use_channels_last(joint.graph)
        drop_unused_seeds(joint.graph)
        return split_forward_and_backward(joint, inputs, **settings)

    def forward(aten_module: GraphModule, _inputs: Any) -> Any:
        # No saved tensor is ever overwritten, so AOTAutograd need not forbid retain_graph=True.
        if (context := TracingContext.try_get()) and context.fw_metadata:
            context.fw_metadata.bw_donated_idxs = []
        return compile_aten("forward", aten_module)

    _replace_calls(module)
    rules = decomposition_table() | foreach_rules()
    compile_joint = aot_autograd(
        fw_compiler=wrap(forward),
        bw_compiler=wrap(lambda aten_module, _inputs: compile_aten("backward", aten_module)),
        inference_compiler=wrap(inference),
        decompositions={op: rule for op, rule in rules.items() if not options.leaves_unfused(op)},
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    # A gradient would be copied into its output's strides, and lose the elements that overlap there.
    outputs = _traced_tensors(module.graph.output_node().all_input_nodes)
    overlaps = any(output.requires_grad and overlaps_as_traced(output) for output in outputs)
    with torch._functorch.config.patch(guess_tangent_strides_as_outputs=not overlaps), corrected_tracing():
        return compile_joint(module, example_inputs)


def _replace_calls(module: GraphModule) -> None:
    if nodes := [node for node in module.graph.nodes if node.op == "call_function" and node.target in _REPLACED]:
        for node in nodes:
            node.target = _REPLACED[node.target]
            node.meta |= {"is_wrapped": True, "user_cache_hash": __name__}  # our source is in the cache's key
        module.recompile()


def _traced_tensors(nodes: Iterable[Node]) -> list[torch.Tensor]:
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in nodes])
    return [value for value in values if isinstance(value, torch.Tensor)]


def main_device(module: GraphModule) -> torch.device:
    """Where a graph's kernels run: on its first GPU, if it uses one."""
    devices = [tensor.device for tensor in _traced_tensors(module.graph.nodes)]
    return min(devices, key=lambda device: (device.type != "cuda", device.type == "cpu"), default=torch.device("cpu"))


@cache
def _say_once(device_type: str) -> None:
    hint = " Set TRITON_INTERPRET=1 to run them in Triton's interpreter." if device_type == "cpu" else ""
    log.warning("torchfuser generates kernels for CUDA, so %s tensors run as plain ATen calls.%s", device_type, hint)
