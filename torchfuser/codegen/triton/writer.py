"""Writes one loop nest as the body of a Triton function.

The nest says where each value is computed, and with which mask, direction, policy and barrier. All that is chosen
here is the instructions that compute a value.
"""

from collections.abc import Iterable
from math import prod

import torch

from torchfuser.codegen.triton import collectives, instructions, regrouped_loads, spelling
from torchfuser.codegen.triton.parameters import Parameters
from torchfuser.ir.expr import TRUE, Apply, Const, Expr, Load, Position, Reduce, Scalar, position
from torchfuser.ir.index import ZERO, Axis, Guarded, Index, Lookup
from torchfuser.ir.nest import (
    Atomic,
    Binding,
    Carry,
    Interior,
    Lanes,
    Loop,
    LoopNest,
    Prefetch,
    Received,
    Store,
    Stretch,
    Transfer,
    Wait,
)
from torchfuser.ir.node import Node
from torchfuser.ir.printer import ADD, UNARY, NestPrinter, Text, call, infix, inline
from torchfuser.ir.ranged import Step
from torchfuser.ir.scan import Scan, Sort
from torchfuser.ir.sizes import Size, last_offset, power_of_two_above
from torchfuser.schedulers.context import Context

_TAKES_LITERALS = frozenset("add sub mul div quotient remainder eq ne lt le gt ge where fma maximum minimum".split())

PHILOX_WORDS = 4  # that one round of the generator gives


class TritonWriter(NestPrinter):
    """The body expects its program's number in `program`."""

    def __init__(self, nest: LoopNest, context: Context) -> None:
        super().__init__(nest)
        self.capability = context.target.capability
        self.parameters = Parameters(nest, context.example)
        self.wide = self.parameters.index_dtype == torch.int64
        self.index_type = spelling.dtype_text(self.parameters.index_dtype)
        self.helpers: set[str] = set()
        self.generated_helpers: dict[str, str] = {}
        self.part: dict[Axis, Text] = {}  # the program's coordinate along each axis of the grid
        nodes = list(nest.nodes())
        self.narrow_quotients = instructions.narrow_quotients(nodes)
        converts_pairs = self.capability >= instructions.BFLOAT16_CAPABILITY
        self.roundings = instructions.roundings(nodes) if converts_pairs else set()

        with self.indented():
            self._locate_program()
            self.write()

    def _locate_program(self) -> None:
        if self.wide:
            self.emit("program = program.to(tl.int64)")
        if self.tiling.backwards and self.tiling.programs != 1:
            self.emit(f"program = {self.count(self.tiling.programs).source} - 1 - program")
        grid = [binding for binding in self.tiling.bindings if binding.programs != 1]
        if len(grid) == 1:
            self.part[grid[0].part] = Text("program")
            return
        rest = Text("program")
        for binding in reversed(grid):  # neighbouring programs are neighbours along the last axis
            coordinate = rest
            if binding is not grid[0]:
                count = self.size(binding.programs)
                coordinate, rest = infix("remainder", rest, count), infix("quotient", rest, count)
            self.emit(f"{binding.part.name} = {coordinate.source}")
            self.part[binding.part] = Text(binding.part.name)

    def _first_lane(self, binding: Binding) -> Text | None:
        part = self.part.get(binding.part)
        if part is None or binding.block == 1:
            return part
        return infix("mul", part, Text(str(binding.block)))

    def _counter(self, binding: Binding) -> str:
        return "start"

    def _start(self, binding: Binding) -> Text | None:
        return Text(self._counter(binding)) if binding.looped else self._first_lane(binding)

    def _shape(self, axes: Iterable[Axis]) -> str:
        tile = self.tiling.tile_of(axes)
        return str([tile.get(dim, 1) for dim in self.tiling.dims] if tile else [])

    def _tile(self, node: Node) -> dict[int, int]:
        return self.tiling.tile_of(node.axes)

    def _lane_count(self, node: Node) -> int:
        return prod(self._tile(node).values())

    def _arange(self, binding: Binding, count: int) -> Text:
        lanes = f"tl.arange(0, {count})"
        if self.wide:
            lanes += ".to(tl.int64)"
        if len(self.tiling.dims) > 1 and not self.tiling.is_product:
            lanes += "[" + ", ".join(":" if dim == binding.dim else "None" for dim in self.tiling.dims) + "]"
        return Text(lanes)

    def _stages(self, loop: Loop) -> int | None:
        return self.tiling.stages if self.tiling.stages > 1 else None

    def size(self, size: Size) -> Text:
        return Text(str(size), UNARY) if type(size) is int else Text(self.parameters.size(size))

    def count(self, size: Size) -> Text:
        """A size whose alignment does not matter."""
        return self.size(size) if type(size) is int else Text(self.parameters.size(size, any_alignment=True))

    def render(self, node: Node) -> Text:
        if isinstance(node, Guarded) and not node.base.terms and type(node.base.constant) is int:
            # A fixed place in a piece of dynamic size. As a literal it would compute by Python's rules, not Triton's.
            return call("tl.full", "[]", str(node.base.constant), self.index_type)
        return super().render(node)

    def axis(self, axis: Axis) -> Text:
        binding = self.tiling.binding_of.get(axis)
        if binding is None:
            return self.part.get(axis) or Text("tl.full([], 0, tl.int32)")
        start = self._start(binding)
        if binding.window and axis is binding.axis:
            lane, shift = self.text[binding.lanes], binding.window.shift
            value = lane if shift is ZERO else infix("sub", lane, self.text[shift])
        elif binding.block == 1:
            value = call("tl.cast", start or "0", self.index_type) if binding.looped or not start else start
        else:
            lanes = self._arange(binding, binding.block)
            value = infix("add", start, lanes) if start else lanes
        self.emit(f"{axis.name} = {value.source}")
        return Text(axis.name)

    def command(self, name: str, *args: Text | str) -> None:
        self.helpers.add(name)
        super().command(name, *args)

    def counter_of(self, wait: Wait) -> str:
        self.helpers.add("pause")
        return f"{self.parameters.tensors[wait.counters]} + {self.text[wait.offset].above(ADD)}"

    def prefetched(self, prefetch: Prefetch) -> str:
        tensor, request = prefetch.tensor, prefetch.request
        count, name = power_of_two_above(request.extent), self.fresh(request.name)
        lanes = f"tl.arange(0, {count}).to(tl.int64)" if self.wide else f"tl.arange(0, {count})"
        self.emit(f"{name} = {lanes}" if count == request.extent else f"{name} = {lanes} % {request.extent}")
        known: dict[Node, Text] = {b.part: self.part.get(b.part, Text("0")) for b in self.tiling.bindings}
        offset, last = inline(prefetch.offset, known | {request: Text(name)}), last_offset(tensor.shape, tensor.strides)
        return f"{self.parameters.tensors[tensor]} + tl.minimum(tl.maximum({offset}, 0), {last})"

    def initial(self, carry: Carry) -> str:
        return spelling.typed_constant(carry.initial, self._shape(carry.axes)).source

    def _open_stretch(self, loop: Loop, stretch: Stretch) -> None:
        binding, start = loop.binding, self._counter(loop.binding)
        first, end, *gap = self.stretches[stretch]
        if own := self._first_lane(binding):
            first = f"{first} + {own.source}"
        if gap:
            end = f"{end} - ({gap[1]} - {gap[0]})"
        # Only the first two loops have more than a few steps, if any.
        stages = 1 if loop.fold.follows and loop.fold.follows.follows else self.tiling.stages
        self.emit(
            f"for {start}_step in tl.range({first}, {end}, {binding.programs * binding.block}, num_stages={stages}):"
        )
        with self.indented():
            place = step = f"{start}_step"
            if gap:
                place = f"tl.where({step} < {gap[0]}, {step}, {step} + ({gap[1]} - {gap[0]}))"
            self.emit(f"{start} = tl.cast({place}, {self.index_type}) // {binding.block} * {binding.block}")

    def open_loop(self, loop: Loop) -> None:
        if loop.fold.stretch:
            return self._open_stretch(loop, loop.fold.stretch)
        binding = loop.binding
        start, step = self._first_lane(binding) or Text("0"), binding.programs * binding.block
        extent = self.size(binding.lanes.extent).source
        bounds, counter = f"{start.source}, {extent}, {step}", "back" if loop.backwards else self._counter(binding)
        if stages := self._stages(loop):
            self.emit(f"for {counter} in tl.range({bounds}, num_stages={stages}):")
        else:
            self.emit(f"for {counter} in range({bounds}):")
        if loop.backwards:
            with self.indented():
                self.emit(f"start = ({extent} - 1) // {binding.block} * {binding.block} - back")

    def interior_header(self, interior: Interior) -> str:
        binding = interior.binding
        start = (self._start(binding) or Text("0")).source
        test = f"{start} + {binding.block + interior.margin_after} <= {self.size(binding.axis.extent).source}"
        if interior.margin_before:
            test = f"({start} >= {interior.margin_before}) & ({test})"
        return f"if {test}:  # away from the ends"

    def _address(self, access: Load | Store, transfer: Transfer) -> str:
        pointer = self.parameters.tensors[access.tensor]
        return pointer if transfer.offset is ZERO else f"{pointer} + {self.text[transfer.offset].above(ADD)}"

    def _options(self, access: Load | Store, transfer: Transfer) -> list[Text | str]:
        """The last arguments of a load or a store."""
        options: list[Text | str] = []
        if transfer.mask is not TRUE:
            options.append(self.text[transfer.mask])
        if eviction := self.policy(access).eviction:
            options.append(f'eviction_policy="evict_{eviction.value}"')
        if isinstance(access, Received):  # so that no compiler moves it, and no L1 serves it
            options.append("volatile=True")
        return options

    def _load(self, load: Load) -> Text:
        (transfer,) = self.predicates.transfers[load]
        if regrouping := transfer.regrouping:
            masks = [] if transfer.mask is TRUE else [self.text[transfer.mask]]
            name = regrouped_loads.helper_name(regrouping, masked=bool(masks))
            self.generated_helpers[name] = regrouped_loads.helper_text(regrouping, masked=bool(masks))
            last = [self.count(last_offset(load.tensor.shape, load.tensor.strides))] if regrouping.clamped else []
            groups, pointer = self._lane_count(load) // regrouping.lanes, self.parameters.tensors[load.tensor]
            return call(name, pointer, self.text[transfer.offset], *masks, *last, str(groups))
        address = self._address(load, transfer)
        if self.policy(load).in_tile_shape:
            address = f"tl.broadcast_to({address}, {self._shape(binding.axis for binding in self.tiling.bindings)})"
        return call("tl.load", address, *self._options(load, transfer))

    def store(self, store: Store) -> None:
        if self.policy(store).after_barrier:
            self.emit("tl.debug_barrier()")
        for transfer in self.predicates.transfers[store]:
            address = self._address(store, transfer)
            # Short rows can share a window.
            if self.tiling.tile_of(transfer.offset.axes) != self.tiling.tile_of(store.offset.axes):
                address = f"tl.broadcast_to({address}, {self._shape(store.offset.axes)})"
            value = self.text[store.value]
            if isinstance(store, Atomic):
                masks = [] if transfer.mask is TRUE else [self.text[transfer.mask]]
                function = f"tl.atomic_{'add' if store.combines == 'sum' else store.combines}"
                self.emit(call(function, address, value, *masks, 'sem="relaxed"').source)
            else:
                self.emit(call("tl.store", address, value, *self._options(store, transfer)).source)

    def _operands(self, args: tuple[Expr, ...]) -> list[Text]:
        """A constant is a plain literal beside an operand that gives it its dtype."""
        typed = [arg.dtype for arg in args if not isinstance(arg, Const)]
        texts = []
        for arg in args:
            literal = spelling.bare_constant(arg) if isinstance(arg, Const) and arg.dtype in typed else None
            texts.append(literal or self.text[arg])
        return texts

    def _lanes(self, lanes: Lanes) -> Text:
        valid = self.predicates.conditions[lanes]
        if valid is not TRUE:
            identity = spelling.bare_constant(lanes.identity) or spelling.typed_constant(lanes.identity)
            return call("tl.where", self.text[valid], self.text[lanes.value], identity)
        if self.tiling.tile_of(lanes.value.axes) == self.tiling.tile_of(lanes.axes):
            return self.text[lanes.value]
        return call("tl.broadcast_to", self.text[lanes.value], self._shape(lanes.axes))

    def _reduce(self, node: Reduce) -> Text:
        reduced, kept = self.tiling.tile_of(node.over), self.tiling.tile_of(node.axes)
        if not reduced:
            return self.text[node.value]
        dims = self.tiling.dims
        dim = dims.index(*reduced) if kept or len(dims) == 1 else None
        return spelling.spell_reduce(node, self.text[node.value], dim, bool(kept), self.helpers)

    def _scan(self, node: Scan) -> Text:
        if not (along := self.tiling.tile_of(node.over)):
            return self.text[node.values[node.member]]
        dim, first = str(self.tiling.dims.index(*along)), self.text[node.values[0]]
        if node.op in ("sum", "prod"):
            return call(f"tl.cum{node.op}", first, dim)
        if isinstance(node.op, str):
            self.helpers.add(helper := spelling.COMBINERS[node.op])
        else:
            helper = collectives.combiner(node.op, self.helpers, self.capability, self.generated_helpers)
        if len(node.values) == 1:
            return call("tl.associative_scan", first, dim, helper)
        # Each member repeats the call, and Triton keeps one.
        values = ", ".join(f"tl.broadcast_to({self.text[v].source}, {self._shape(node.axes)})" for v in node.values)
        return Text(f"tl.associative_scan(({values}), {dim}, {helper})[{node.member}]")

    def _sort(self, node: Sort) -> Text:
        keys, ranks = (self.tiling.binding_of[axis] for axis in (*node.over, *node.position.axes))
        count = ranks.axis.extent if type(ranks.axis.extent) is int else ranks.block
        sizes = self._lane_count(node) // ranks.block, keys.block, count, ranks.block
        found = collectives.greatest(
            self.text[node.key].source, node.dtype.itemsize == 8, *sizes, self.generated_helpers
        )
        return call("tl.reshape", found, self._shape(node.axes))

    def _random(self, node: Apply) -> Text:
        *_, block, word = node.args
        args = [self.text[arg] for arg in node.args]
        if self._neighbours_share_round(block, word):
            self.helpers |= {"philox", "random_words"}
            return call("random_words", *args[:3], str(self._lane_count(node) // PHILOX_WORDS))
        self.helpers |= {"philox", "random_word"}
        return call("random_word", *args)

    def _neighbours_share_round(self, block: Expr, word: Expr) -> bool:
        """Whether each four lanes along the tile's last dimension take the four words of one block, in order."""
        dims = sorted(self.tiling.tile_of(block.axes)) if self.tiling.is_product else self.tiling.dims
        if not dims:
            return False
        last = next(binding for binding in self.tiling.bindings if binding.dim == dims[-1])
        if last.block < PHILOX_WORDS or last.window or word is not position(last.axis.index % PHILOX_WORDS):
            return False
        return isinstance(block, Position) and _follows_only(block.index, last.axis, PHILOX_WORDS)

    def _per_thread(self, node: Node) -> float:
        return self._lane_count(node) / self.tiling.threads

    def _has_shared_divisor(self, quotient: Apply) -> bool:
        """Whether each thread divides enough values by each divisor to fill `divide_by_shared`."""
        divisor = quotient.args[1]
        if any(binding.fast and binding.axis in divisor.axes for binding in self.tiling.bindings):
            return False
        return self._per_thread(quotient) >= instructions.DIVISION_LANES * max(self._per_thread(divisor), 1)

    def _helper(self, name: str, *args: Expr) -> Text:
        self.helpers.add(name)
        return call(name, *(self.text[arg] for arg in args))

    def value(self, node: Node) -> Text:
        match node:
            case Const():
                return spelling.typed_constant(node)
            case Scalar():
                return Text(self.parameters.scalar(node))
            case Position():
                return Text(f"{self.text[node.index].above(UNARY)}.to(tl.int64)")
            case Step():
                return Text(f"{self.text[node.axis].source}.to(tl.int64)")
            case Apply(op="spread"):
                value = self.text[node.args[0]]
                is_spread = self._tile(node.args[0]) == self._tile(node)
                return value if is_spread else call("tl.broadcast_to", value, self._shape(node.axes))
            case Lookup():
                if (valid := self.predicates.conditions[node]) is not TRUE:
                    self.emit(f'tl.device_assert({self.text[valid].source}, "index out of range")')
                index = self.text[node.value].above(UNARY)
                if self._tile(node.value) != self._tile(node):  # an access must have the shape of its mask
                    index = f"tl.broadcast_to({index}, {self._shape(node.axes)})"
                return Text(index if self.wide else f"{index}.to(tl.int32)")
            case Load():
                return self._load(node)
            case Lanes():
                return self._lanes(node)
            case Reduce():
                return self._reduce(node)
            case Scan():
                return self._scan(node)
            case Sort():
                return self._sort(node)
            case Apply(op="random_word"):
                return self._random(node)
            case Apply(op="cast") if node in self.roundings and self._per_thread(node) >= 2:  # it takes pairs
                return self._helper("to_bfloat16", *node.args)
            case Apply(op="div") if node in self.narrow_quotients:
                return infix("div", *(self.text[arg] for arg in node.args))
            case Apply(op="div", dtype=torch.float32) if self._has_shared_divisor(node):
                return self._helper("divide_by_shared", *node.args)
        assert isinstance(node, Apply)
        args = self._operands(node.args) if node.op in _TAKES_LITERALS else [self.text[arg] for arg in node.args]
        return spelling.spell_apply(node, args, self.helpers, self.capability)


def _follows_only(index: Index, axis: Axis, divisor: int) -> bool:
    """Whether an index depends on an axis through axis // divisor, and in no other way."""
    return axis in index.axes and axis not in (index - axis.index // divisor).axes
