"""Runs convolutions channels-last, which tensor cores need, wherever that moves no more bytes than the library would.

Given contiguous operands, cuDNN transposes the image, the weight and the result around each product, and the backward
pass has two. So the copy of a weight is paid in either layout, and here it serves both passes. A plain 1 x 1
convolution is a matrix product in both layouts, and a depthwise one has kernels for both. Those are not worth a copy.

The fused ops that follow a convolution get that layout too. Whatever could tell sees a copy with the traced strides,
which costs nothing where it is inlined into a kernel. A tensor and its aliases share one such copy. Subgraphs are
treated alike, and so return the strides that they were traced with.
"""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._prims_common import is_contiguous_for_memory_format_or_false
from torch.fx import Graph, Node

from torchfuser.compat.tracing.state import convolutions_allow_tf32
from torchfuser.lowering.fx_views import base_of, operand_of, value_of
from torchfuser.lowering.ops.mutation import IN_PLACE
from torchfuser.lowering.registry import aten, lowering_of
from torchfuser.passes.layouts import known_equal
from torchfuser.passes.nodes import arguments_by_name
from torchfuser.passes.subgraphs import called_subgraphs

FEWEST_FILTERS = 16  # a narrower convolution is taken to gain too little from tensor cores
# How many of its first operands have a layout: the gradient if there is one, the input and the weight.
_IMAGE_OPERANDS: dict[Any, int] = {aten.convolution.default: 2, aten.convolution_backward.default: 3}


def use_channels_last(graph: Graph) -> None:
    _Relayout(graph).run()
    if graph.owning_module is None:
        return
    for subgraph in called_subgraphs(graph.owning_module):
        use_channels_last(subgraph.graph)
        subgraph.recompile()


def _is_in(layout: torch.memory_format, value: Any) -> bool:
    is_image = isinstance(value, Tensor) and value.layout == torch.strided and value.dim() == 4
    return is_image and is_contiguous_for_memory_format_or_false(value, memory_format=layout)


def _needs_relayout(value: Any) -> bool:
    return _is_in(torch.contiguous_format, value) and not _is_in(torch.channels_last, value)


def _is_only_channels_last(value: Any) -> bool:
    return _is_in(torch.channels_last, value) and not _is_in(torch.contiguous_format, value)


def _channels_last(value: Any) -> Any:
    with value.fake_mode, enable_python_dispatcher():
        return torch.empty_like(value, memory_format=torch.channels_last)


def _gains_from_layout(node: Node, trains: bool) -> bool:
    if node.target not in _IMAGE_OPERANDS:
        return False
    arguments = arguments_by_name(node.target, node.args, node.kwargs)
    x, weight = value_of(arguments["input"]), value_of(arguments["weight"])
    is_16_bits = x.dtype in (torch.float16, torch.bfloat16)
    if x.dim() != 4 or not (is_16_bits or (x.dtype == torch.float32 and convolutions_allow_tf32())):
        return False
    if arguments["groups"] != 1:  # only a depthwise weight is the same in both layouts
        return is_16_bits and known_equal(weight.shape[1:2], [1]) and _is_only_channels_last(x)
    if type(weight.shape[0]) is not int or weight.shape[0] < FEWEST_FILTERS:
        return False
    sizes = [*weight.shape[2:], *arguments["stride"], *(margin + 1 for margin in arguments["padding"])]
    # A weight's gradient sums over images and pixels, which only channels-last makes one axis of a matrix.
    if trains or not known_equal(sizes, [1] * len(sizes)) or not _needs_relayout(x):
        return True
    neighbours = [base_of(arguments["input"]), *node.users]
    return all(_reads_any_layout(neighbour.target) for neighbour in neighbours)  # their kernels absorb the copies


class _Relayout:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.traced: dict[Node, Any] = {}  # the former value of each node whose layout has changed
        self.copies: dict[tuple[Node, torch.memory_format], Node] = {}

    def run(self) -> None:
        trains = any(node.target is aten.convolution_backward.default for node in self.graph.nodes)
        for node in list(self.graph.nodes):
            if _gains_from_layout(node, trains):
                for operand in dict.fromkeys(node.args[: _IMAGE_OPERANDS[node.target]]):
                    if not _is_in(torch.channels_last, value := operand.meta["val"]):
                        self._read_copy(node, operand, torch.channels_last, _channels_last(value))
                self._change_layout(node)
            elif changed := [operand for operand in node.all_input_nodes if operand in self.traced]:
                self._follow(node, changed)

    def _follow(self, node: Node, changed: list[Node]) -> None:
        source = changed[0].meta["val"]
        if node.target in (operator.getitem, aten.alias.default):
            value = source[node.args[1]] if node.target is operator.getitem else source
            if _needs_relayout(node.meta.get("val")):
                self.traced[node], node.meta["val"] = node.meta["val"], value
        elif _reads_any_layout(node.target):
            self._change_layout(node)
        else:
            for operand in changed:
                self._read_copy(node, operand, torch.contiguous_format, self.traced[operand])

    def _change_layout(self, node: Node) -> None:
        value = value_of(node)
        if isinstance(value, tuple | list):
            if any(map(_needs_relayout, value)):
                self.traced[node] = value
                node.meta["val"] = tuple(_channels_last(each) if _needs_relayout(each) else each for each in value)
        elif _needs_relayout(value):
            self.traced[node] = value
            node.meta["val"] = _channels_last(value)

    def _read_copy(self, user: Node, operand: Node, layout: torch.memory_format, value: Tensor) -> None:
        user.replace_input_with(operand, self._copy(user, operand, layout, value))

    def _copy(self, user: Node, operand: Node, layout: torch.memory_format, value: Tensor) -> Node:
        if (operand, layout) not in self.copies:
            # The copy belongs to the pass, and the checkpointed region, of what it copies.
            made_here = operand.op == "call_function"
            call: tuple[Any, ...] = aten.clone.default, (operand,), {"memory_format": layout}
            if operand.target is aten.alias.default and operand in self.traced:
                call = aten.alias.default, (self._copy(operand, operand_of(operand), layout, value),)
            with self.graph.inserting_after(operand) if made_here else self.graph.inserting_before(user):
                copy = self.graph.call_function(*call)
            copy.meta = (operand if made_here else user).meta | {"val": value, "original_aten": copy.target}
            copy.meta.pop("unbacked_bindings", None)
            self.copies[operand, layout] = copy
        return self.copies[operand, layout]


def _reads_any_layout(target: Any) -> bool:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace != "aten" or lowering_of(target) is None:
        return False
    # Scatters are left alone so that they can still be turned into writes in place.
    scatters = target in IN_PLACE or "scatter" in target.name()
    return not (scatters or target.is_view or target._schema.is_mutable or "strided" in target.name())
