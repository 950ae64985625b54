"""Inputs and results that eager does not save. The user may overwrite them before the backward pass.

To save one is to borrow it. That spares a write, and runtime/boundary/overwritten.py notices if it goes wrong.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch._aot_autograd.descriptors import PlainAOTInput
from torch._functorch.partitioners import _size_of, must_recompute
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from torchfuser.lowering.fx_views import base_of, is_view, operand_of, readers_of, value_of
from torchfuser.lowering.origins import origin_of
from torchfuser.lowering.registry import aten
from torchfuser.passes.nodes import is_size, is_tensor
from torchfuser.runtime.boundary.overwritten import Borrowed, SavedAliases, Shared


@dataclass(frozen=True)
class Unsaved:
    """What eager does not save, by names and places that outlast the passes over the joint graph."""

    inputs: frozenset[str]
    results: frozenset[int]
    result_count: int

    def nodes(self, graph: Graph) -> set[Node]:
        """In the joint graph, or in the forward one."""
        outputs = _outputs(graph)
        results = {base_of(outputs[place]) for place in self.results}
        inputs = {node for node in graph.find_nodes(op="placeholder") if node.name in self.inputs}
        return inputs | {node for node in results if node.op != "placeholder"}


def unsaved_in_eager(joint: Graph, result_count: int) -> Unsaved:
    """Of a graph as it was traced. Its backward nodes read what autograd saved, and a checkpoint keeps its operands."""
    saved: set[Node] = set()
    for node in joint.nodes:
        backward = node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")
        if (backward or must_recompute(node)) and not is_size(node):
            saved.update(base_of(operand) for operand in node.all_input_nodes if not must_recompute(operand))
    inputs = [node.name for node in joint.find_nodes(op="placeholder") if is_tensor(node) and node not in saved]
    results = [
        place
        for place, node in enumerate(_outputs(joint)[:result_count])
        if is_tensor(node) and base_of(node) not in saved
    ]
    return Unsaved(frozenset(inputs), frozenset(results), result_count)


def never_borrowed(joint: Graph, unsaved: Unsaved, inputs: Sequence[Any], small_bytes: int) -> Unsaved:
    """The part of `unsaved` whose overwriting autograd might not notice. `inputs` are the real ones.

    A tensor made in inference mode has no version. One that needs no gradient is often written in ways that count
    none: through `.data`, as a moving average is, or through NumPy. It is borrowed only if a copy would cost time.
    """
    names = set()
    for node in joint.find_nodes(op="placeholder"):
        place = _place_of(node)
        if node.name not in unsaved.inputs or place not in range(len(inputs)):
            continue
        given = inputs[place]
        if not isinstance(given, torch.Tensor) or given.layout != torch.strided or given.is_nested:
            continue
        is_data = not given.requires_grad and not isinstance(given, torch.nn.Parameter)
        if given.is_inference() or (is_data and _size_of(node) <= small_bytes):
            names.add(node.name)
    return Unsaved(frozenset(names), frozenset(), unsaved.result_count)


def save_copies(forward: Graph, backward: Graph, copied: Unsaved) -> None:
    """Of inputs that the forward pass overwrites, of views of inputs, and of what is `copied`."""
    unsafe = _overwritten(forward) | copied.nodes(forward)
    updated_later = {node.name for node in _overwritten(backward)}
    first_op = next(node for node in forward.nodes if node.op != "placeholder")
    outputs = _outputs(forward)
    for place, node in list(enumerate(outputs))[copied.result_count :]:
        if not is_tensor(node) or node.name in updated_later:
            continue
        if base_of(node) in unsafe or (is_view(node) and base_of(node).op == "placeholder"):
            with (
                forward.inserting_before(first_op if node.op == "placeholder" else node.next),
                value_of(node).fake_mode,
            ):
                outputs[place] = forward.call_function(aten.clone.default, (node,))
                outputs[place].meta = {"val": value_of(node).clone(), "stack_trace": node.meta.get("stack_trace")}
    forward.output_node().args = (tuple(outputs),)


def saved_places(forward: Graph, unsaved: Unsaved) -> frozenset[int]:
    """Of the results that go through `save_for_backward`. Others, as in eager, are kept without a version."""
    saved = list(enumerate(_outputs(forward)))[unsaved.result_count :]
    return frozenset(n for n, node in saved if is_tensor(node) and not node.meta.get("saved_tensor_with_no_vc_check"))


def saved_aliases(forward: Graph, unsaved: Unsaved, traced: GraphModule) -> SavedAliases:
    """Where saved tensors share memory with the user's. `traced` is Dynamo's graph, which knows the inputs' names."""
    outputs, borrowable = _outputs(forward), unsaved.nodes(forward)
    # Where views of one tensor are returned, AOTAutograd returns that tensor too, and makes them anew from it.
    places = [place for place in range(unsaved.result_count) if is_tensor(outputs[place])]
    owners = {base_of(outputs[place]): place for place in sorted(places, key=lambda place: not is_view(outputs[place]))}
    aliases = SavedAliases([], [])
    for place in sorted(saved_places(forward, unsaved)):
        number, node = place - unsaved.result_count, outputs[place]
        base = base_of(node)
        if base.op != "placeholder" and base in owners and (is_view(node) or node is not outputs[owners[base]]):
            aliases.shared.append(Shared(number, owners[base] - unsaved.result_count))
        if base in borrowable:
            lines = (origin_of(user).line for user in (base, *readers_of(base)) if user.op == "call_function")
            aliases.borrowed.append(Borrowed(number, _name_of(base, traced), next(filter(None, lines), "")))
    return aliases


def _name_of(node: Node, traced: GraphModule) -> str:
    if node.op == "placeholder":
        return f"the input {_input_name(node, traced)}"
    return f"the result of {origin_of(node).op or node.name}"


def _input_name(node: Node, traced: GraphModule) -> str:
    """As the user would write it: L['self']._modules['norm']._parameters['bias'] is self.norm.bias."""
    place = _place_of(node)
    inputs = traced.graph.find_nodes(op="placeholder")
    source = getattr(inputs[place], "_dynamo_source", None) if place in range(len(inputs)) else None
    if source is None:
        return node.name
    name = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", source.name)
    return "`" + re.sub(r"^[LG]\['(\w+)'\]", r"\1", name) + "`"


def _place_of(placeholder: Node) -> int:
    """Among the inputs of Dynamo's graph, or -1."""
    description = placeholder.meta.get("desc")
    return description.idx if isinstance(description, PlainAOTInput) else -1


def _outputs(graph: Graph) -> list[Any]:
    return tree_leaves(graph.output_node().args)


def _overwritten(graph: Graph) -> set[Node]:
    return {base_of(operand_of(node)) for node in graph.find_nodes(op="call_function", target=aten.copy_.default)}
