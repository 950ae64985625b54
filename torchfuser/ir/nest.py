"""Loop nests: one kernel's values, with every axis bound to the grid, the tile or a loop."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import TypeAlias

import torch

from torchfuser.ir.expr import Const, Expr, Load
from torchfuser.ir.index import Axis, Index
from torchfuser.ir.node import Node, Replace, nodes_of
from torchfuser.ir.sizes import Size, product, tidy
from torchfuser.ir.tensor import Scattered, Tensor

WARP_THREADS = 32
VECTOR_BYTES = 16  # of the widest access that a thread can make


@dataclass(frozen=True, eq=False)
class Store(Node):
    tensor: Tensor
    offset: Index
    value: Expr

    def find_operands(self) -> tuple[Node, ...]:
        return (self.value, self.offset)

    def rebuild(self, new: Replace) -> Store:
        return Store(self.tensor, new(self.offset), new(self.value))


@dataclass(frozen=True, eq=False)
class Atomic(Store):
    """Combines its value with the element that is there, so many lanes may meet in one."""

    combines: str  # sum, max or min

    def rebuild(self, new: Replace) -> Atomic:
        return Atomic(self.tensor, new(self.offset), new(self.value), self.combines)


def store_of(tensor: Tensor, offset: Index, value: Expr) -> Store:
    """Into the tensor's own memory, or its destination."""
    if isinstance(tensor.destination, Scattered) and tensor.destination.combines:
        return Atomic(tensor.storage, offset, value, tensor.destination.combines)
    return Store(tensor.storage, offset, value)


@dataclass(frozen=True, eq=False)
class Wait(Node):
    """Holds a program until each one of its team has made some stores, which are then visible to all of them."""

    stores: tuple[Store, ...]
    counters: Tensor  # of arrivals. They are zero when the launch begins
    offset: Index  # of the team's counter
    team: int  # its programs

    def find_operands(self) -> tuple[Node, ...]:
        return (*self.stores, self.offset)

    def find_axes(self, operands: tuple[Node, ...]) -> frozenset[Axis]:
        return frozenset()

    def rebuild(self, new: Replace) -> Wait:
        return Wait(tuple(map(new, self.stores)), self.counters, new(self.offset), self.team)


@dataclass(frozen=True, eq=False)
class Received(Load):
    """A load of what the programs of a team have stored in this launch."""

    wait: Wait

    def find_operands(self) -> tuple[Node, ...]:
        return (self.wait, self.offset)

    def rebuild(self, new: Replace) -> Received:
        return Received(self.tensor, new(self.offset), new(self.wait))


@dataclass(frozen=True, eq=False)
class Lanes(Expr):
    """The operand of a reduction, spread over the reduced lanes, with the identity on invalid ones."""

    value: Expr
    spread: tuple[Axis, ...]  # the reduced axis first
    identity: Const

    @property
    def dtype(self) -> torch.dtype:
        return self.identity.dtype

    def find_operands(self) -> tuple[Node, ...]:
        return (self.value, *self.spread)

    def rebuild(self, new: Replace) -> Lanes:
        return Lanes(new(self.value), self.spread, self.identity)


@dataclass(frozen=True, eq=False)
class Dot(Expr):
    """A product of two matrices within the tile, which share the lanes of one axis. It sums in float32."""

    left: Lanes
    right: Lanes
    addend: Expr | None
    dtype = torch.float32

    @property
    def over(self) -> frozenset[Axis]:
        return frozenset(self.left.spread[:1])

    def find_operands(self) -> tuple[Node, ...]:
        return (self.left, self.right) if self.addend is None else (self.left, self.right, self.addend)

    def find_axes(self, operands: tuple[Node, ...]) -> frozenset[Axis]:
        return super().find_axes(operands) - self.over

    def rebuild(self, new: Replace) -> Dot:
        return Dot(new(self.left), new(self.right), self.addend and new(self.addend))


@dataclass(frozen=True, eq=False)
class Carry(Expr):
    """A value that a loop carries, as it is at the start of an iteration."""

    name: str
    along: Axis  # the loop's
    initial: Const
    spans: frozenset[Axis]

    @property
    def dtype(self) -> torch.dtype:
        return self.initial.dtype

    def find_axes(self, operands: tuple[Node, ...]) -> frozenset[Axis]:
        return self.spans


@dataclass(frozen=True, eq=False)
class Running(Expr):
    """A carry that brings its own update, and so belongs to whichever loop computes it."""

    carry: Carry
    update: Expr

    @property
    def dtype(self) -> torch.dtype:
        return self.carry.dtype

    def find_operands(self) -> tuple[Node, ...]:
        return (self.carry, self.update)

    def rebuild(self, new: Replace) -> Running:
        return Running(self.carry, new(self.update))


@dataclass(frozen=True, eq=False)
class Stretch(Node):
    """The part of an axis that a loop visits, less a gap that it jumps over. All but `end` are multiples of a block."""

    first: Expr
    end: Expr
    gap_first: Expr | None
    gap_end: Expr | None

    def find_operands(self) -> tuple[Node, ...]:
        return tuple(number for number in (self.first, self.end, self.gap_first, self.gap_end) if number)

    def rebuild(self, new: Replace) -> Stretch:
        gap = [number and new(number) for number in (self.gap_first, self.gap_end)]
        return Stretch(new(self.first), new(self.end), *gap)


@dataclass(frozen=True, eq=False)
class Fold(Node):
    """One pass along a looped axis: each iteration replaces every carry by its update."""

    along: Axis
    carries: tuple[Carry, ...]
    updates: tuple[Expr, ...]
    stretch: Stretch | None  # without one, it visits the whole axis
    follows: Fold | None  # an earlier loop, whose carries it starts from

    @property
    def before(self) -> tuple[Node, ...]:
        """What must be known when it begins."""
        return tuple(node for node in (self.follows, self.stretch) if node)

    def find_operands(self) -> tuple[Node, ...]:
        return (*self.before, *self.updates)

    def rebuild(self, new: Replace) -> Fold:
        stretch, follows = self.stretch and new(self.stretch), self.follows and new(self.follows)
        return Fold(self.along, self.carries, tuple(map(new, self.updates)), stretch, follows)


@dataclass(frozen=True, eq=False)
class Final(Expr):
    """A carry after the last iteration."""

    fold: Fold
    carry: Carry

    @property
    def dtype(self) -> torch.dtype:
        return self.carry.dtype

    def find_operands(self) -> tuple[Node, ...]:
        return (self.fold,)

    def find_axes(self, operands: tuple[Node, ...]) -> frozenset[Axis]:
        return self.carry.spans

    def rebuild(self, new: Replace) -> Final:
        return Final(new(self.fold), self.carry)


@dataclass(frozen=True)
class Window:
    """Lanes that start at the aligned address before a row: axis = lane - shift, with shift < width."""

    lane: Axis
    shift: Index
    width: int


@dataclass(frozen=True)
class Binding:
    """How programs cover an axis: `block` lanes at a time, in one dimension of the tile.

    Program p starts at p * block. A looped binding then steps by programs * block.
    """

    axis: Axis
    block: int
    dim: int
    programs: Size = 1
    looped: bool = False
    window: Window | None = None
    fast: bool = False  # its lanes are neighbours in memory
    open_ended: bool = False  # its loop ends where data says, and its extent means nothing

    @property
    def part(self) -> Axis:
        """The program's coordinate along this axis."""
        return part_of(self.axis.name, self.programs)

    @property
    def lanes(self) -> Axis:
        """The axis that counts lanes. Only under a window is it not the axis itself."""
        return self.window.lane if self.window else self.axis

    @property
    def ragged(self) -> bool:
        """Whether some lane lies off the axis."""
        extent = self.axis.extent
        if self.window is not None or self.open_ended:
            return not self.open_ended
        if not self.looped and self.programs == 1:
            return extent != self.block
        return self.block > 1 and (type(extent) is not int or extent % self.block != 0)


def part_of(name: str, programs: Size) -> Axis:
    return Axis(f"{name}_part", programs)


@dataclass(frozen=True)
class Price:
    work_us: float  # beyond the launch
    registers: int  # of a thread
    shared_bytes: int
    shares_launch: bool  # its tile was chosen for a part of the GPU


@dataclass(frozen=True)
class Tiling:
    """A scheduler's decision for one launch. Reductions cover the program's own share of their axis."""

    scheduler: str
    style: str
    bindings: tuple[Binding, ...]
    warps: int
    stores: tuple[Store, ...]
    width: int = 1  # the elements of one vector access to its large tensors
    stages: int = 1  # iterations of its loop whose loads are in flight together
    backwards: bool = False  # the first programs take the last blocks, which the launch before has left in the L2
    # A product's axes never all meet in one value. So each value has only the dimensions of its own axes, and
    # the price of the nest, which depends on what its programs read again, comes with the tile.
    price: Price | None = None
    resident: int = 0  # if its programs wait for each other, how many of them each SM must hold at once

    @cached_property
    def waits(self) -> list[Wait]:
        return nodes_of(Wait, self.stores) if self.resident else []

    @property
    def is_product(self) -> bool:
        return self.price is not None

    @cached_property
    def looped(self) -> list[Binding]:
        return [binding for binding in self.bindings if binding.looped]

    @cached_property
    def binding_of(self) -> dict[Axis, Binding]:
        return {axis: binding for binding in self.bindings for axis in (binding.axis, binding.lanes)}

    @cached_property
    def dims(self) -> list[int]:
        """Those of the tile. An axis of one lane is a scalar, and takes none."""
        return sorted({binding.dim for binding in self.bindings if binding.block > 1})

    def tile_of(self, axes: Iterable[Axis]) -> dict[int, int]:
        """The lanes, by dimension, of a value that differs along some axes."""
        bindings = [self.binding_of[axis] for axis in axes if axis in self.binding_of]
        return {binding.dim: binding.block for binding in bindings if binding.block > 1}

    @property
    def threads(self) -> int:
        return WARP_THREADS * self.warps

    @property
    def tile_elements(self) -> int:
        return product({binding.dim: binding.block for binding in reversed(self.bindings)}.values())

    @property
    def programs(self) -> Size:
        return tidy(product(binding.programs for binding in self.bindings))


@dataclass(frozen=True)
class Regrouping:
    """Each group of lanes loads whole vectors, and lane n of it takes element n // repeat * step + pick of them."""

    vector: int
    lanes: int
    step: int
    repeat: int
    pick: int
    clamped: bool = False  # vectors off the tensor are moved onto it, since no lane keeps their elements
    overreads: bool = False  # the tensor ends inside a vector


@dataclass(frozen=True)
class Transfer:
    """One load or store instruction."""

    offset: Index
    mask: Expr
    regrouping: Regrouping | None = None


@dataclass(eq=False)
class Predicates:
    """What the thread-predicate analysis found."""

    transfers: dict[Load | Store, tuple[Transfer, ...]] = field(default_factory=dict)
    conditions: dict[Node, Expr] = field(default_factory=dict)  # the valid lanes of a Lanes; the check of a Lookup
    shared: dict[Store, tuple[Binding, ...]] = field(default_factory=dict)  # grid axes with just one writer
    partial: dict[Node, frozenset[Axis]] = field(default_factory=dict)  # split axes not yet combined
    inside: dict[Axis, dict[Expr, Const]] = field(default_factory=dict)  # the tests of an axis, away from its ends
    overread: list[Tensor] = field(default_factory=list)  # read up to the next 16-byte boundary


class Eviction(Enum):
    """When the cache should give up what an access touches, compared with its other contents."""

    FIRST = "first"
    LAST = "last"


@dataclass(frozen=True)
class Policy:
    """How a load or a store is issued at one place in a nest."""

    eviction: Eviction | None = None
    after_barrier: bool = False  # a store that waits until all threads of its program have reached it
    in_tile_shape: bool = False  # a load of a broadcast operand whose addresses are broadcast instead


@dataclass(eq=False)
class Interior:
    """A copy of a body, without the masks of one axis, for the blocks that are far enough from both its ends."""

    binding: Binding
    margin_before: int  # the elements that must lie between such a block and the axis's start
    margin_after: int  # and its end
    predicates: Predicates
    body: list[Node]


@dataclass(eq=False)
class Loop:
    binding: Binding
    fold: Fold
    body: list[Statement]
    # nest/finish.py decides these.
    backwards: bool = False
    policies: dict[Load | Store, Policy] = field(default_factory=dict)
    interior: Interior | None = None

    @cached_property
    def updates(self) -> dict[Carry, Expr]:
        running = {node.carry: node.update for node in self.body if isinstance(node, Running)}
        return dict(zip(self.fold.carries, self.fold.updates)) | running


Statement: TypeAlias = Node | Loop


def nodes_in(body: Iterable[Statement]) -> Iterator[Node]:
    """In program order, through all loops. A value that two loops compute comes twice."""
    for statement in body:
        if isinstance(statement, Loop):
            yield from nodes_in(statement.body)
        else:
            yield statement


def loops_in(body: Iterable[Statement]) -> Iterator[Loop]:
    """In program order, each before those inside it."""
    for statement in body:
        if isinstance(statement, Loop):
            yield statement
            yield from loops_in(statement.body)


@dataclass(frozen=True)
class Prefetch:
    """Asks the L2 for one element for each value of `request`, and for its neighbours with it."""

    tensor: Tensor
    request: Axis
    offset: Index  # past an edge it may leave the tensor, and is then clamped
    programs: int | None  # how many of the first do so, unless all do


@dataclass(frozen=True)
class Overlap:
    """What a program does before it waits for the launches ahead of it. Its whole body comes after that."""

    releases: bool  # it lets the next launch start
    prefetches: tuple[Prefetch, ...]


@dataclass(eq=False, repr=False)  # spelled out, a value that shares its operands may take exponential room
class LoopNest:
    tiling: Tiling
    predicates: Predicates
    body: list[Statement]  # computeAt's result: each value where it is computed
    # nest/finish.py decides these.
    policies: dict[Load | Store, Policy] = field(default_factory=dict)  # of the accesses outside loops
    interior: Interior | None = None  # only if there is no loop
    overlap: Overlap | None = None  # only if it may start before the launches ahead of it have ended

    @property
    def loops(self) -> list[Loop]:
        return list(loops_in(self.body))

    def nodes(self) -> Iterator[Node]:
        return nodes_in(self.body)

    @cached_property
    def reads(self) -> list[Tensor]:
        """Those that exist before the launch."""
        return list(dict.fromkeys(node.tensor for node in self.nodes() if type(node) is Load))

    @cached_property
    def writes(self) -> list[Tensor]:
        counters = (wait.counters for wait in self.tiling.waits)
        return list(dict.fromkeys([*(store.tensor for store in self.tiling.stores), *counters]))


def needs(node: Node, tiling: Tiling, predicates: Predicates) -> Iterable[Node]:
    """What must be computed before a node: its operands, with the offsets and masks that predicates chose."""
    if isinstance(node, Load | Store):
        addressing = [part for transfer in predicates.transfers[node] for part in (transfer.offset, transfer.mask)]
        if isinstance(node, Received):
            return [node.wait, *addressing]
        return [node.value, *addressing] if isinstance(node, Store) else addressing
    if node in predicates.conditions:
        return (*node.operands, predicates.conditions[node])
    if isinstance(node, Axis) and (binding := tiling.binding_of.get(node)) and binding.lanes is not node:
        assert binding.window is not None
        return (binding.lanes, binding.window.shift)
    return node.operands
