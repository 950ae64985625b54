"""Prints tensor definitions and loop nests. The Triton writer extends the same walk with its own spelling."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from torchfuser.ir.expr import TRUE, Apply, Below, Const, Expr, Load, Position, Reduce, Scalar
from torchfuser.ir.index import Atom, Axis, Digit, Guarded, Index, Lookup
from torchfuser.ir.nest import (
    Atomic,
    Binding,
    Carry,
    Dot,
    Final,
    Interior,
    Lanes,
    Loop,
    LoopNest,
    Overlap,
    Policy,
    Prefetch,
    Running,
    Statement,
    Store,
    Stretch,
    Wait,
    loops_in,
    needs,
    nodes_in,
)
from torchfuser.ir.node import Node, postorder
from torchfuser.ir.ranged import Ranged, Step
from torchfuser.ir.scan import Collective, Scan, Sort
from torchfuser.ir.sizes import Size, magnitude, size_text, tidy
from torchfuser.ir.tensor import HostValue, Tensor, coordinates_of

# Python's precedences, loosest first.
LOOSE, COMPARE, OR, XOR, AND, SHIFT, ADD, MULTIPLY, UNARY, ATOMIC = range(10)
INFIX = {
    **{"eq": ("==", COMPARE), "ne": ("!=", COMPARE), "lt": ("<", COMPARE), "le": ("<=", COMPARE)},
    **{"gt": (">", COMPARE), "ge": (">=", COMPARE), "or": ("|", OR), "xor": ("^", XOR), "and": ("&", AND)},
    **{"shift_left": ("<<", SHIFT), "shift_right": (">>", SHIFT), "add": ("+", ADD), "sub": ("-", ADD)},
    **{"mul": ("*", MULTIPLY), "div": ("/", MULTIPLY), "quotient": ("//", MULTIPLY), "remainder": ("%", MULTIPLY)},
}
LONGEST_INLINE = 64  # characters: a longer value gets a line of its own


class Text(NamedTuple):
    source: str
    precedence: int = ATOMIC

    def above(self, precedence: int) -> str:
        """As the operand of an operator that binds this tightly."""
        return self.source if self.precedence > precedence else f"({self.source})"


def infix(op: str, left: Text, right: Text) -> Text:
    symbol, precedence = INFIX[op]
    # Operators group from the left, except for comparisons, which Python would chain.
    left_precedence = precedence if precedence == COMPARE else precedence - 1
    return Text(f"{left.above(left_precedence)} {symbol} {right.above(precedence)}", precedence)


def call(function: str, *args: Text | str) -> Text:
    return Text(f"{function}({', '.join(arg if isinstance(arg, str) else arg.source for arg in args)})")


def dtype_name(node: Expr | Tensor) -> str:
    return str(node.dtype).removeprefix("torch.")


class Printer:
    """Names a value if it is shared, hoisted, long or worth pointing at, and writes the rest in place."""

    def __init__(self, operands: Callable[[Node], Iterable[Node]]) -> None:
        self.lines: list[str] = []
        self.indent = ""
        self.text: dict[Node, Text] = {}
        self.names: Counter[str] = Counter()
        self.operands = operands
        self.uses: Counter[Node] = Counter()  # within the body being written

    def uses_in(self, body: Iterable[Node]) -> Counter[Node]:
        return Counter(operand for node in body for operand in self.operands(node))

    def emit(self, line: str) -> None:
        self.lines.append(self.indent + line)

    @contextmanager
    def indented(self) -> Iterator[None]:
        outside = self.indent
        self.indent += "    "
        yield
        self.indent = outside

    def fresh(self, stem: str) -> str:
        number = self.names[stem]
        self.names[stem] += 1
        return f"{stem}_{number}" if stem[-1].isdigit() else f"{stem}{number}"

    def define(self, node: Node) -> None:
        text = self.render(node)
        deserves_name = (
            isinstance(node, Load | Collective | Dot | Lookup)
            or self.uses[node] > 1
            or len(text.source) > LONGEST_INLINE
        )
        is_one_word = text.source.replace("_", "").isalnum()
        if deserves_name and not is_one_word and not isinstance(node, Const):
            name = self.fresh(_stem(node))
            self.emit(f"{name} = {text.source}")
            text = Text(name)
        self.text[node] = text

    def render(self, node: Node) -> Text:
        text = self.text
        match node:
            case Axis():
                return self.axis(node)
            case Index():
                return self.sum(node.terms, node.constant)
            case Digit():
                quotient = text[node.base]
                if node.divisor != 1:
                    quotient = infix("quotient", quotient, self.size(node.divisor))
                return quotient if node.modulus is None else infix("remainder", quotient, self.size(node.modulus))
            case Guarded():
                return text[node.base]
            case Below():
                return infix("lt", text[node.index], self.size(node.bound))
            case Apply(op="not", args=(Below() as test,)) if not self.text[test].source.isidentifier():
                return infix("ge", text[test.index], self.size(test.bound))
            case Apply(op="not"):
                return Text("~" + text[node.args[0]].above(MULTIPLY), UNARY)
            case Carry():
                return Text(node.name)
            case Final() | Running():
                return Text(node.carry.name)
        return self.value(node)

    def sum(self, terms: Iterable[tuple[Atom, Size]], constant: Size) -> Text:
        result: Text | None = None
        parts: list[tuple[Atom | None, Size]] = sorted(terms, key=lambda term: -magnitude(term[1]))
        if constant != 0 or not parts:
            parts.append((None, constant))
        for atom, scale in parts:
            negative = result is not None and type(scale) is int and scale < 0
            scale = tidy(-scale) if negative else scale
            term = self.size(scale) if atom is None else self.text[atom]
            term = term if atom is None or scale == 1 else infix("mul", term, self.size(scale))
            result = term if result is None else infix("sub" if negative else "add", result, term)
        assert result is not None
        return result

    # The spelling of the IR. The Triton writer overrides these.

    def size(self, size: Size) -> Text:
        return Text(size_text(size), ATOMIC if size_text(size).isalnum() else MULTIPLY)

    def axis(self, axis: Axis) -> Text:
        return Text(axis.name)

    def value(self, node: Node) -> Text:
        text = self.text
        match node:
            case Const():
                return Text(node.short_text, UNARY)
            case Scalar(source=source):
                return Text(source.source if isinstance(source, HostValue) else str(source), LOOSE)
            case Position():
                return text[node.index]
            case Lookup():
                wanted = [text[node.wanted]] if node.wanted else []
                return call("checked", text[node.value], self.size(node.extent), *wanted)
            case Load():
                return Text(f"{node.tensor}[{text[node.offset].source}]")
            case Reduce():
                return call(node.op, text[node.value], *sorted(axis.name for axis in node.over))
            case Scan():
                name = f"running_{node.name}{'_backwards' if node.backwards else ''}"
                scanned = call(name, *(text[operand] for operand in node.operands))
                return scanned if len(node.values) == 1 else Text(f"{scanned.source}[{node.member}]")
            case Sort():
                ordered = call("descending", text[node.key], *sorted(axis.name for axis in node.over))
                return Text(f"{ordered.source}[{text[node.position].source}]")
            case Step():
                return text[node.axis]
            case Ranged():
                steps = f"{text[node.step].source} < {text[node.count].source}"
                return call(node.op, text[node.initial], f"{text[node.value].source} for {steps}")
            case Apply(op="spread"):
                return text[node.args[0]]
            case Apply(op="cast"):
                return call(dtype_name(node), text[node.args[0]])
            case Apply(op="bitcast"):
                return call(f"bits_as_{dtype_name(node)}", text[node.args[0]])
            case Apply() if node.op in INFIX:
                return infix(node.op, *(text[arg] for arg in node.args))
        assert isinstance(node, Apply)
        return call(node.op, *(text[arg] for arg in node.args))


def inline(index: Index, known: Mapping[Node, Text]) -> str:
    """As one expression, which names none of its parts."""
    printer = Printer(lambda node: node.operands)
    printer.text.update(known)
    for node in postorder([index], known):
        printer.text[node] = printer.render(node)
    return printer.text[index].source


def _stem(node: Node) -> str:
    if isinstance(node, Expr) and str(node.dtype) == "torch.bool" and not isinstance(node, Load):
        return "mask"
    if isinstance(node, Apply | Reduce | Ranged):
        return {"cast": "v", "and": "bits", "or": "bits", "not": "bits"}.get(node.op, node.op.removeprefix("fast_"))
    stems = {Scan: "scan", Sort: "keys", Index: "offset", Lookup: "picked", Lanes: "valid", Dot: "product"}
    return "x" if isinstance(node, Load) else stems.get(type(node), "index")


class NestPrinter(Printer):
    """Walks a nest's loops, and both copies of each body that has an interior."""

    def __init__(self, nest: LoopNest) -> None:
        super().__init__(lambda node: needs(node, nest.tiling, self.predicates))
        self.nest, self.tiling = nest, nest.tiling
        self.stretches: dict[Stretch, list[str]] = {}
        self.predicates, self.policies = nest.predicates, nest.policies  # of the body being written

    def write(self) -> None:
        nest = self.nest
        if nest.overlap:
            self._overlap(nest.overlap)
        if nest.interior:
            self._both_copies(nest.interior, nest.body, {})
        else:
            self._body(nest.body, {})

    def _overlap(self, overlap: Overlap) -> None:
        if overlap.releases:
            self.command("release_dependents")
        for programs in dict.fromkeys(prefetch.programs for prefetch in overlap.prefetches):
            if programs is not None:
                self.emit(f"if program < {programs}:")
            with nullcontext() if programs is None else self.indented():
                for prefetch in (prefetch for prefetch in overlap.prefetches if prefetch.programs == programs):
                    self.command("prefetch_to_l2", self.prefetched(prefetch))
        self.command("wait_for_launches")

    def _statement(self, statement: Statement) -> None:
        if isinstance(statement, Loop):
            self._loop(statement)
        elif isinstance(statement, Store):
            self.store(statement)
        elif isinstance(statement, Wait):
            self.command("wait_for_team", self.counter_of(statement), str(statement.team))
        elif isinstance(statement, Stretch):  # its numbers get names, since they may be made of carries
            self.stretches[statement] = names = [self.fresh("bound") for _ in statement.operands]
            for name, number in zip(names, statement.operands):
                self.emit(f"{name} = {self.text[number].source}")
        else:
            self.define(statement)

    def _loop(self, loop: Loop) -> None:
        for carry in () if loop.fold.follows else loop.updates:
            self.emit(f"{carry.name} = {self.initial(carry)}")
        self.open_loop(loop)
        outside, self.policies = self.policies, loop.policies
        with self.indented():
            if loop.interior:
                self._both_copies(loop.interior, loop.body, loop.updates)
            else:
                self._body(loop.body, loop.updates)
        self.policies = outside

    def _both_copies(self, interior: Interior, body: Sequence[Statement], carries: Mapping[Carry, Expr]) -> None:
        self.emit(self.interior_header(interior))
        outside, self.predicates = self.predicates, interior.predicates
        self._branch(interior.body, carries)
        self.predicates = outside
        self.emit("else:")
        self._branch(body, carries)

    def _branch(self, body: Sequence[Statement], carries: Mapping[Carry, Expr]) -> None:
        """What it defines is unknown after it."""
        outside = dict(self.text)
        with self.indented():
            self._body(body, carries)
        self.text = outside

    def _body(self, body: Sequence[Statement], carries: Mapping[Carry, Expr]) -> None:
        outside = self.uses
        self.uses = self.uses_in(node for node in body if not isinstance(node, Loop)) + Counter(carries.values())
        for loop in loops_in(body):
            inside = list(nodes_in(loop.body))
            for hoisted in {*self.uses_in(inside), *loop.updates.values()}.difference(inside):
                self.uses[hoisted] += 2  # which gives it a name outside the loop
        for statement in body:
            self._statement(statement)
        updates = {carry.name: self.text[update].source for carry, update in carries.items()}
        for name, update in updates.items():  # each must see the carries as they were before any is assigned
            if (updates.keys() - {name}) & set(re.findall(r"\w+", update)):
                self.emit(f"next_{name} = {update}")
                updates[name] = f"next_{name}"
        for name, update in updates.items():
            self.emit(f"{name} = {update}")
        self.uses = outside

    def policy(self, access: Load | Store) -> Policy:
        return self.policies.get(access, Policy())

    # The spelling of a nest. The Triton writer overrides these.

    def command(self, name: str, *args: Text | str) -> None:
        self.emit(call(name, *args).source)

    def counter_of(self, wait: Wait) -> str:
        return f"{wait.counters}[{self.text[wait.offset].source}]"

    def prefetched(self, prefetch: Prefetch) -> str:
        return f"{prefetch.tensor}[{inline(prefetch.offset, {})}] for request < {prefetch.request.extent}"

    def initial(self, carry: Carry) -> str:
        return carry.initial.text

    def open_loop(self, loop: Loop) -> None:
        name = loop.binding.axis.name
        if loop.fold.stretch:
            first, end, *gap = self.stretches[loop.fold.stretch]
            name += f" from {first} to {end}" + (f", but not from {gap[0]} to {gap[1]}" if gap else "")
        self.emit(f"for {name}, backwards:" if loop.backwards else f"for {name}:")

    def interior_header(self, interior: Interior) -> str:
        return f"if {interior.binding.axis.name} is away from its ends:"

    def store(self, store: Store) -> None:
        notes = self._policy_notes(store)
        if shared := self.predicates.shared.get(store):
            notes.append("one writer along " + ", ".join(binding.axis.name for binding in shared))
        if partial := self.predicates.partial.get(store):
            notes.append("partial along " + ", ".join(sorted(axis.name for axis in partial)))
        if self.policy(store).after_barrier:
            self.emit("barrier")
        for place, mask in self._transfers(store):
            verb = f"atomic {store.combines}=" if isinstance(store, Atomic) else "="
            self.emit(f"{place} {verb} {self.text[store.value].source}{mask}{_comments(notes)}")

    def value(self, node: Node) -> Text:
        if isinstance(node, Load):  # it has a line of its own, so a comment can follow it
            ((place, mask),) = self._transfers(node)
            return Text(place + mask + _comments(self._policy_notes(node)), LOOSE)
        if isinstance(node, Lanes):
            valid, value = self.predicates.conditions[node], self.text[node.value]
            if valid is TRUE:
                return value
            return Text(f"{value.source} if {self.text[valid].source} else {node.identity.text}", LOOSE)
        if isinstance(node, Dot):
            product = call("dot", self.text[node.left], self.text[node.right], *(axis.name for axis in node.over))
            return product if node.addend is None else infix("add", self.text[node.addend], product)
        return super().value(node)

    def _transfers(self, access: Load | Store) -> Iterable[tuple[str, str]]:
        for transfer in self.predicates.transfers[access]:
            mask = "" if transfer.mask is TRUE else f" if {self.text[transfer.mask].source}"
            picked = f" + {transfer.regrouping.pick}, regrouped" if transfer.regrouping else ""
            yield f"{access.tensor}[{self.text[transfer.offset].source}{picked}]", mask

    def _policy_notes(self, access: Load | Store) -> list[str]:
        policy, notes = self.policy(access), []
        if policy.in_tile_shape:
            notes.append("in the tile's shape")
        if policy.eviction:
            notes.append(f"evict {policy.eviction.value}")
        return notes


def _comments(notes: Iterable[str]) -> str:
    return "".join(f"  # {note}" for note in notes)


def describe_binding(binding: Binding) -> str:
    if binding.open_ended:
        return f"{binding.axis.name}: {binding.block} lanes, looped as far as data says"
    how = "1 lane" if binding.block == 1 else f"{binding.block} lanes"
    if binding.programs != 1:
        how += f" x {size_text(binding.programs)} programs"
    if binding.looped:
        how += ", looped"
    if binding.window:
        how += ", aligned window"
    return f"{binding.axis.name} < {size_text(binding.axis.extent)}: {how}"


def print_nest(nest: LoopNest) -> str:
    printer, tiling = NestPrinter(nest), nest.tiling
    printer.emit(f"{tiling.scheduler} ({tiling.style}), {tiling.warps} warps")
    printer.lines += [f"axis {describe_binding(binding)}" for binding in tiling.bindings]
    printer.write()
    return "\n".join(printer.lines) + "\n"


def print_tensor(tensor: Tensor) -> str:
    """A tensor's definition. A subscript is an offset in the operand's own layout."""
    assert tensor.body is not None
    axes = ", ".join(
        f"{i.atom.key} < {size}" if i.atom else "0" for i, size in zip(coordinates_of(tensor.shape), tensor.shape)
    )
    into = f" into {tensor.storage}" if tensor.destination else ""
    printer = Printer(lambda node: node.operands)
    printer.uses = printer.uses_in(tensor.nodes)
    printer.emit(f"{tensor}({axes}): {dtype_name(tensor)}{into}")
    with printer.indented():
        for node in tensor.nodes:
            printer.define(node)
        printer.emit(f"return {printer.text[tensor.body].source}")
    return "\n".join(printer.lines) + "\n"
