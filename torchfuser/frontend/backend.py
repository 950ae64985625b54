"""The torch.compile backend: Dynamo's graph goes through AOTAutograd, and each aten graph through the pipeline."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from torchfuser.frontend.decompositions import decomposition_table
from torchfuser.frontend.foreach import foreach_rules
from torchfuser.frontend.options import parse_options
from torchfuser.frontend.pipeline import CompiledGraph, Planner
from torchfuser.frontend.saving import split_forward_and_backward
from torchfuser.frontend.upsampling import replace_interpolate
from torchfuser.ir import target
from torchfuser.lowering.symbols import overlaps_as_traced
from torchfuser.runtime.program import interpreting

log = logging.getLogger("torchfuser")

AtenCompiler = Callable[[str, GraphModule, Sequence[Any]], Any]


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

    def compile_aten(role: str, aten_module: GraphModule, _inputs: Sequence[Any]) -> CompiledGraph:
        return CompiledGraph(Planner(aten_module, role, device, target.target_for(device)), parsed)

    return trace(module, example_inputs, compile_aten)


def trace(module: GraphModule, example_inputs: Sequence[Any], compile_aten: AtenCompiler) -> Callable[..., Any]:
    replace_interpolate(module)
    compile_joint = aot_autograd(
        fw_compiler=partial(compile_aten, "forward"),
        bw_compiler=partial(compile_aten, "backward"),
        inference_compiler=partial(compile_aten, "inference"),
        decompositions=decomposition_table() | foreach_rules(),
        partition_fn=split_forward_and_backward,
        keep_inference_input_mutations=True,
    )
    # A gradient would be copied into its output's strides, and lose the elements that overlap there.
    outputs = _traced_tensors(module.graph.output_node().all_input_nodes)
    overlaps = any(output.requires_grad and overlaps_as_traced(output) for output in outputs)
    with torch._functorch.config.patch({"guess_tangent_strides_as_outputs": False} if overlaps else {}):
        return compile_joint(module, example_inputs)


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
