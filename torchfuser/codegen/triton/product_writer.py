"""What the writer adds for a product's nest: a shape for each value (nest/shapes.py), and `tl.dot`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from torchfuser.algebra.products import Term
from torchfuser.codegen.triton import packed_instructions, spelling
from torchfuser.codegen.triton.writer import TritonWriter
from torchfuser.ir.expr import PACKED_OPS, Apply, Load, Reduce
from torchfuser.ir.index import Axis, Digit
from torchfuser.ir.nest import Binding, Dot, Lanes, Loop, LoopNest, Store, Transfer
from torchfuser.ir.node import Node, nodes_of
from torchfuser.ir.printer import UNARY, Text, call, infix
from torchfuser.nest.shapes import Shape, coarse_binding, shapes_of
from torchfuser.schedulers.context import Context
from torchfuser.schedulers.product.demands import WARPGROUP_ROWS
from torchfuser.schedulers.product.tiles import WARPGROUP_CAPABILITY

DEALT_TERMS = 64  # the four threads of a row take 16 bytes each
MOST_DEALT_COLUMNS = 32


class ProductWriter(TritonWriter):
    def __init__(self, nest: LoopNest, context: Context) -> None:
        self.shapes = shapes_of(nest)
        self.has_tensor_cores = context.target.has_tensor_cores
        self.has_dot = any(isinstance(node, Dot) for node in self.shapes)
        # A load that gives zeros by itself can go to the tensor cores without passing through registers.
        padded = (node for node in self.shapes if isinstance(node, Lanes) and node.identity.value == 0)
        self.zero_filled = {
            lanes.value
            for lanes in padded
            if isinstance(lanes.value, Load) and not nest.predicates.transfers[lanes.value][0].regrouping
        }
        super().__init__(nest, context)

    def _tile(self, node: Node) -> Shape:
        return self.shapes[node]

    def _shape(self, axes: Iterable[Axis]) -> str:
        return str([lanes for _, lanes in sorted(self.tiling.tile_of(axes).items())])

    def _counter(self, binding: Binding) -> str:
        return f"{binding.axis.name}_start"

    def _stages(self, loop: Loop) -> int | None:
        """Only the product's own loop is prefetched, and not that of a norm before it."""
        multiplies = lambda node: (
            isinstance(node, Dot) if self.has_dot else isinstance(node, Apply) and node.op == "fma"
        )
        return self.tiling.stages if any(map(multiplies, loop.body)) else None

    def _in_shape(self, operand: Node, shape: Shape, whole: bool) -> Text:
        """With a dimension for each of the shape's. Unless it is to be `whole`, those that it lacks have one lane."""
        own, text = self.shapes[operand], self.text[operand]
        for place, (dim, lanes) in enumerate(own.items()):
            if lanes != shape[dim]:
                sizes = list(own.values())
                slots = ", ".join([":"] * (place + 1) + ["None"] + [":"] * (len(own) - place - 1))
                copies = [*sizes[: place + 1], shape[dim] // lanes, *sizes[place + 1 :]]
                own = own | {dim: shape[dim]}
                repeated = call("tl.broadcast_to", f"{text.above(UNARY)}[{slots}]", str(copies))
                text = call("tl.reshape", repeated, str(list(own.values())))
        if own and own != shape:
            text = Text(f"{text.above(UNARY)}[{', '.join(':' if dim in own else 'None' for dim in shape)}]")
        return call("tl.broadcast_to", text, str(list(shape.values()))) if whole and own != shape else text

    @contextmanager
    def _operands_in_shape_of(self, node: Node) -> Iterator[None]:
        whole: list[Node] = []
        if isinstance(node, Load | Store):
            whole = [transfer.offset for transfer in self.predicates.transfers[node]]
        elif isinstance(node, Lanes):
            whole = [node.value]
        own = {operand: self.text[operand] for operand in self.operands(node)}
        self.text |= {operand: self._in_shape(operand, self.shapes[node], operand in whole) for operand in own}
        yield
        self.text |= own

    def render(self, node: Node) -> Text:
        if isinstance(node, Dot):
            return self._dot(node)
        if isinstance(node, Reduce):
            return self._reduce(node)
        if isinstance(node, Digit) and (binding := coarse_binding(node, self.tiling)):
            return self._coarse_digit(node, binding)
        if not isinstance(node, Apply | Load | Lanes) and len(node.operands) < 2:
            return super().render(node)
        with self._operands_in_shape_of(node):
            return super().render(node)

    def store(self, store: Store) -> None:
        with self._operands_in_shape_of(store):
            super().store(store)

    def value(self, node: Node) -> Text:
        if not isinstance(node, Apply):
            return super().value(node)
        if node.op in PACKED_OPS:
            return self._packed(node)
        converts_float8 = node.op == "cast" and node.args[0].dtype == torch.float8_e4m3fn
        if converts_float8 and self.capability >= spelling.FLOAT8_CAPABILITY and self.shapes[node]:
            return self._helper("from_float8_pairs", *node.args)
        return super().value(node)

    def _packed(self, node: Apply) -> Text:
        if helper := packed_instructions.helper_for(node, self.capability):
            return self._helper(helper, *node.args)
        wide = [Text(f"{self.text[arg].above(UNARY)}.to(tl.float32)") for arg in node.args]
        if len(wide) == 1:
            return wide[0]
        return Text(f"({infix(node.op.removeprefix('packed_'), *wide).source}).to({spelling.dtype_text(node.dtype)})")

    def _coarse_digit(self, digit: Digit, binding: Binding) -> Text:
        start = (self._start(binding) or Text("0")).source
        value = infix("quotient", call("tl.cast", start, self.index_type), Text(str(digit.divisor)))
        if binding.block > digit.divisor:
            value = infix("add", value, self._arange(binding, binding.block // digit.divisor))
        return value if digit.modulus is None else infix("remainder", value, self.size(digit.modulus))

    def _options(self, access: Load | Store, transfer: Transfer) -> list[Text | str]:
        options = super()._options(access, transfer)
        return [*options, "other=0.0"] if options and access in self.zero_filled else options

    def _lanes(self, lanes: Lanes) -> Text:
        is_whole = lanes.value in self.zero_filled and lanes.spread[0] in lanes.value.axes and lanes.identity.value == 0
        return self.text[lanes.value] if is_whole else super()._lanes(lanes)

    def _reduce(self, node: Reduce) -> Text:
        if not (reduced := self.tiling.tile_of(node.over)):
            return self.text[node.value]
        dim = list(self.shapes[node.value]).index(*reduced)
        return spelling.spell_reduce(node, self.text[node.value], dim, False, self.helpers)

    def _dot(self, dot: Dot) -> Text:
        (summed,) = self.tiling.tile_of(dot.over)
        args, run = [], self._run_of_terms(dot, summed)
        for operand, place in ((dot.left, 1), (dot.right, 0)):
            text = self.text[operand]
            if not self.has_tensor_cores:
                text = Text(f"{text.above(UNARY)}.to(tl.float32)")
            if run:
                self.helpers.add("dealt_out")
                text = call("dealt_out", text, str(run))
            args.append(text if list(self.shapes[operand]).index(summed) == place else call("tl.trans", text))
        if dot.addend is not None:
            args.append(self._in_shape(dot.addend, self.shapes[dot], whole=True))
        if dot.left.dtype == torch.float32 or not self.has_tensor_cores:
            precision = "tf32" if Term(dot.left.value, dot.right.value).is_tf32 else "ieee"
            args.append(Text(f'input_precision="{precision}"'))
        return call("tl.dot", *args)

    def _run_of_terms(self, dot: Dot, summed: int) -> int | None:
        """How many neighbours a thread gives the tensor cores, if the terms are better taken in another order.

        A left operand that is computed from bytes is then read in whole vectors. The right one must follow, through
        registers, which pays only if it is small.
        """
        if not self.has_tensor_cores or self.capability > WARPGROUP_CAPABILITY:
            return None
        left, right = (list(self.shapes[operand].items()) for operand in (dot.left, dot.right))
        (_, rows), (_, columns) = left[0], right[0]
        if left[1] != right[1] or left[1][0] != summed or left[1][1] < DEALT_TERMS or columns > MOST_DEALT_COLUMNS:
            return None
        loads = [load for load in nodes_of(Load, [dot.left]) if load.axes == dot.left.axes]
        is_along_bytes = lambda load: (
            load.dtype.itemsize == 1 and any(axis in dot.over and step == 1 for axis, step in load.offset.terms)
        )
        if dot.left.dtype.itemsize != 2 or nodes_of(Dot, [dot.left]) or not any(map(is_along_bytes, loads)):
            return None
        return 2 if self.capability == WARPGROUP_CAPABILITY and rows >= WARPGROUP_ROWS else 4
