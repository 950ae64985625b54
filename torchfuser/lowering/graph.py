"""Walks an aten FX graph and turns each node into a view, a tensor definition or a call."""

import operator
import re
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from torchfuser.ir.index import strides_nest
from torchfuser.ir.sizes import product, tidy
from torchfuser.ir.tensor import Call, CallKind, Graph, Origin, Tensor, View, coordinates_of
from torchfuser.lowering.calls import classify
from torchfuser.lowering.registry import KERNEL_DTYPES, Layout, Op, Unsupported, aten, lowering_of
from torchfuser.lowering.symbols import SYMBOLIC, Symbols

_FRAME = re.compile(r'File "(.*)", line (\d+), in .*(?:\n +(\S.*))?')


def lower(module: GraphModule, device: torch.device) -> Graph:
    """Kernels will run on `device`. Whatever lives elsewhere stays an ATen call."""
    return _GraphLowering(module, device).run()


class _GraphLowering:
    def __init__(self, module: GraphModule, device: torch.device) -> None:
        self.module = module
        self.graph = Graph(device)
        self.symbols = Symbols(self.graph.bindings)
        self.values: dict[Node, Any] = {}
        self.position = {node: number for number, node in enumerate(module.graph.nodes)}
        self.holders: dict[Tensor, list[Node]] = {}  # the nodes that are views of each tensor
        self.aliased: set[Tensor] = set()  # some call returned another name for their memory
        self.seed: View | None = None
        self.draws = 0

    def run(self) -> Graph:
        self._take_inputs(self.module.graph.find_nodes(op="placeholder"))
        for node in self.module.graph.nodes:
            if node.op == "get_attr":
                constant = operator.attrgetter(node.target)(self.module)
                self.values[node] = self._buffer(f"constant{len(self.graph.constants)}", constant).view
                self.graph.constants[self.values[node].tensor] = constant
            elif node.op == "call_function":
                self.values[node] = self._lower(node, *map_arg((node.args, node.kwargs), self.values.__getitem__))
            elif node.op == "output":
                self.graph.outputs = list(map_arg(node.args[0], self.values.__getitem__))
            if isinstance(view := self.values.get(node), View):
                self.holders.setdefault(view.tensor, []).append(node)
        self.graph.examples = self.symbols.examples()
        return self.graph

    def _take_inputs(self, nodes: list[Node]) -> None:
        # Plain symbols first: 8*s0 may arrive before s0.
        for node in sorted(nodes, key=lambda node: not _is_symbol(node.meta.get("val"))) * 2:
            self.symbols.bind(node.meta.get("val"), node.name, self.graph.bindings)
        for node in nodes:
            value = node.meta.get("val")
            tensor = self._buffer(node.name, value)
            self.graph.inputs.append(tensor)
            if node.name.startswith("tangents") and not tensor.opaque:
                self.graph.unchecked.append(tensor)
            self.values[node] = self.symbols.number(value) if isinstance(value, SYMBOLIC) else tensor.view

    def _buffer(self, name: str, value: Any, origin: Origin = Origin()) -> Tensor:  # noqa: B008
        if _why_opaque(value):
            return Tensor(name, torch.uint8, torch.device("cpu"), (), (), origin=origin, opaque=True)
        shape, strides = self.symbols.shape(value), self.symbols.strides(value)
        return Tensor(name, value.dtype, value.device, shape, strides, origin=origin)

    def _lower(self, node: Node, args: Any, kwargs: Any) -> Any:
        value = node.meta.get("val")
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if isinstance(value, SYMBOLIC) and self.symbols.knows(value):
            return self.symbols.number(value)
        if self._is_plain_view(node, args):
            start = self.symbols.size(self._traced(node.args[0]).storage_offset())
            views = [self._view(args[0], start, result) for result in tree_leaves(value)]
            return views if isinstance(value, list | tuple) else views[0]
        try:
            return self._define(node, args, kwargs)
        except Unsupported as refusal:
            return self._call(node, args, kwargs, str(refusal))

    def _traced(self, node: Any) -> Any:
        return operator.attrgetter(node.target)(self.module) if node.op == "get_attr" else node.meta.get("val")

    def _is_plain_view(self, node: Node, args: Any) -> bool:
        if not getattr(node.target, "is_view", False) or not isinstance(args[0], View) or args[0].tensor.opaque:
            return False
        results = tree_leaves(node.meta["val"])
        if any(_why_opaque(result) or result.dtype != args[0].dtype for result in results):
            return False
        # An explicit offset counts from the start of the storage, and an input may start anywhere in its own.
        absolute = node.target is aten.as_strided.default and len(args) > 3 and args[3] is not None
        return not (absolute and args[0].tensor in self.graph.inputs)

    def _view(self, base: View, base_start: Any, result: torch.Tensor) -> View:
        offset = tidy(base.offset + self.symbols.size(result.storage_offset()) - base_start)
        return View(base.tensor, self.symbols.shape(result), self.symbols.strides(result), offset)

    def _define(self, node: Node, args: Any, kwargs: Any) -> Any:
        lowering = self._mutation if node.target is aten.copy_.default else lowering_of(node.target)
        if lowering is None:
            raise Unsupported("it has no lowering")
        results = tree_leaves(node.meta["val"])
        operands = [self._traced(operand) for operand in node.all_input_nodes]
        for value in results + [operand for operand in operands if isinstance(operand, torch.Tensor)]:
            if reason := _why_opaque(value):
                raise Unsupported(reason)
            if value.device != self.graph.device and (value.dim() or value.device.type != "cpu"):
                raise Unsupported(f"it uses a tensor on {value.device}")
        if results[0].device != self.graph.device:
            raise Unsupported(f"its result is on {results[0].device}")
        if any(isinstance(leaf, complex) for leaf in tree_leaves((args, kwargs))):
            raise Unsupported("kernels do not compute with complex numbers")
        if not all(self.symbols.knows(size) for r in results for size in r.shape if isinstance(size, SYMBOLIC)):
            raise Unsupported("the size of its result depends on data")

        layouts = [Layout(r.dtype, self.symbols.shape(r), self.symbols.strides(r)) for r in results]
        op = Op(node, _origin(node), self.graph.device, layouts, self._random_stream)
        lowered = lowering(op, *args, **kwargs)
        self.graph.steps += op.tensors
        return lowered

    def _mutation(self, op: Op, target: View, source: Any, non_blocking: bool = False) -> View:
        """copy_ into an input: a staged value and a write, which fuse when nothing reads the old value later."""
        users = [user for holder in self.holders.get(target.tensor, ()) for user in holder.users]
        later = [user for user in users if self.position[user] > self.position[op.node]] + list(op.node.users)
        if any(user.op != "output" for user in later) or target.tensor in self.aliased:
            raise Unsupported("the graph goes on to use the memory that it writes")
        if target.tensor.body is not None or not strides_nest(target.shape, target.strides):
            raise Unsupported("the elements that it writes may overlap in memory")
        if product(target.shape) != 0:
            staged = op.result(lambda at: op.read(source, at))
            write = replace(staged.tensor, name=f"{op.node.name}__write", destination=target)
            write.body = staged.at(coordinates_of(target.shape))
            op.tensors.append(write)
        return target

    def _random_stream(self) -> tuple[View, int]:
        if self.seed is None:
            seed = Tensor("seed", torch.int64, self.graph.device, (1,), (1,))
            args, options = (-(2**63), 2**63 - 1, [1]), {"device": self.graph.device, "dtype": torch.int64}
            reason = "it draws the seed of the fused random ops from PyTorch's generator"
            draw = Call(aten.randint.low, args, options, CallKind.LIBRARY, reason, Origin("seed"), [("", seed)])
            self.graph.steps.insert(0, draw)
            self.seed = seed.view
        self.draws += 1
        return self.seed, self.draws

    def _call(self, node: Node, args: Any, kwargs: Any, refusal: str) -> Any:
        kind, reason = classify(node, refusal)
        call = Call(node.target, args, dict(kwargs), kind, reason, _origin(node))  # type: ignore[arg-type]
        schema = getattr(node.target, "_schema", None)
        call.mutates = schema is not None and schema.is_mutable
        if schema is not None and any(result.alias_info for result in schema.returns):
            self.aliased.update(call.reads)
        self.graph.steps.append(call)
        return self._result(call, node.meta.get("val"), "")

    def _result(self, call: Call, value: Any, path: str) -> Any:
        if isinstance(value, list | tuple):
            return [self._result(call, item, f"{path}[{number}]") for number, item in enumerate(value)]
        name = call.origin.node + path.replace("[", "__").replace("]", "")
        self.symbols.bind(value, name, call.bindings)
        tensor = self._buffer(name, value, call.origin)
        call.results.append((path, tensor))
        return self.symbols.number(value) if isinstance(value, SYMBOLIC) and self.symbols.knows(value) else tensor.view


def _is_symbol(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) and value.node.expr.is_Symbol


def _why_opaque(value: Any) -> str | None:
    if not isinstance(value, torch.Tensor):
        return "it does not work on tensors"
    if value.layout != torch.strided or value.is_nested:
        return f"kernels do not read the {value.layout} layout"
    if value.dtype not in KERNEL_DTYPES:
        return f"kernels do not compute with {value.dtype}"
    return "kernels do not read lazily negated tensors" if value.is_neg() else None


def _origin(node: Node) -> Origin:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    outside_torch = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")] or frames
    line = "{}:{}: {}".format(*outside_torch[-1]).strip() if frames else ""
    op = getattr(node.meta.get("original_aten", node.target), "__name__", "")
    return Origin(node.name, op.split(".")[0], line)
