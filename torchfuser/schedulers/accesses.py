"""How a fusion touches memory, and the tile axes that follow from it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd

from torchfuser.ir.expr import Load
from torchfuser.ir.fusion import Fusion
from torchfuser.ir.index import ZERO, Axis, Digit, Guarded, Index, Lookup, dense_strides, unflatten
from torchfuser.ir.nest import VECTOR_BYTES, Store, Window
from torchfuser.ir.node import postorder
from torchfuser.ir.sizes import Size, magnitude, product, tidy
from torchfuser.nest.cost import elements_touched
from torchfuser.schedulers.context import Context

LARGE_SHARE = 1 / 8  # of the largest access's bytes. Smaller accesses do not shape a tile
MOST_VECTOR_ELEMENTS = 8  # so that a mask of bytes does not double the elements of the 16-bit tensors beside it
WINDOW_SHARE = 1 / 8  # of a launch's time. A kernel that moves less gains nothing from aligned lanes


@dataclass(frozen=True)
class Access:
    node: Load | Store
    nbytes: int
    strides: dict[Axis, Size | None]  # None where the offset is not linear in an axis

    @property
    def itemsize(self) -> int:
        return self.node.tensor.dtype.itemsize

    @property
    def fast(self) -> Axis | None:
        return next((axis for axis, stride in self.strides.items() if stride in (1, -1)), None)

    def continues(self, outer: Axis, inner: Axis) -> bool:
        """Whether two axes act as one."""
        high, low = self.strides.get(outer, 0), self.strides.get(inner, 0)
        return high == low if low is None else high == tidy(low * inner.extent)


def _strides(offset: Index) -> dict[Axis, Size | None]:
    strides: dict[Axis, Size | None] = {}
    for atom, scale in offset.terms:
        if isinstance(atom, Guarded):
            inner = _strides(atom.base)
        else:
            inner = {atom: 1} if isinstance(atom, Axis) else dict.fromkeys(sorted(atom.axes, key=lambda a: a.name))
        for axis, stride in inner.items():
            strides[axis] = None if stride is None or axis in strides else tidy(stride * scale)
    return strides


@dataclass(frozen=True)
class Accesses:
    fusion: Fusion
    context: Context

    @cached_property
    def all(self) -> list[Access]:
        """Largest first; among equals, stores first."""
        nodes: list[Load | Store] = [
            *self.fusion.stores,
            *(node for node in self.fusion.nodes if isinstance(node, Load)),
        ]
        accesses = [
            Access(
                node, elements_touched(node, self.context.example) * node.tensor.dtype.itemsize, _strides(node.offset)
            )
            for node in nodes
        ]
        return sorted(accesses, key=lambda access: -access.nbytes)

    @cached_property
    def large(self) -> list[Access]:
        return [access for access in self.all if access.nbytes >= LARGE_SHARE * self.all[0].nbytes]

    @cached_property
    def nbytes(self) -> int:
        return sum(access.nbytes for access in self.all)

    @cached_property
    def itemsize(self) -> int:
        return min(access.itemsize for access in self.large)

    @property
    def width(self) -> int:
        """The elements of one vector access."""
        return min(VECTOR_BYTES // self.itemsize, MOST_VECTOR_ELEMENTS)

    @cached_property
    def order(self) -> list[Axis]:
        """The factors from slowest to fastest in memory, as the largest access along each has them."""

        def step(factor: Axis) -> float:
            for access in self.large:
                if stride := access.strides.get(factor):
                    return abs(magnitude(stride))
            return float("inf")

        return sorted(self.fusion.factors, key=step, reverse=True)

    def has_runs_of(self, width: int) -> bool:
        """Whether this divides each run that a large load has within a merged axis, as an image is in a batch."""
        loads = [access.node for access in self.large if isinstance(access.node, Load)]
        runs = [atom for load in loads for atom, scale in load.offset.terms if scale == 1]
        lengths = [run.modulus for run in runs if isinstance(run, Digit) and run.modulus is not None]
        return all(self.context.aligned(length, width) for length in lengths)

    def runs(self, among: Iterable[Access]) -> list[list[Axis]]:
        """The factors in order, joined wherever all the given accesses treat two as one."""
        runs: list[list[Axis]] = []
        among = list(among)
        for factor in self.order:
            if runs and all(access.continues(runs[-1][-1], factor) for access in among):
                runs[-1].append(factor)
            else:
                runs.append([factor])
        return runs

    def merged(self, groups: Mapping[str, Sequence[Axis]]) -> "Accesses":
        """The same fusion with one named axis for each group of factors."""
        axes: list[Axis] = []
        indices: dict[Axis, Index] = {}
        for name, factors in groups.items():
            if factors:
                extents = tuple(factor.extent for factor in factors)
                axes.append(Axis(name, product(extents)))
                indices.update(zip(factors, unflatten(axes[-1].index, extents, dense_strides(extents))))
        return Accesses(self.fusion.substitute(axes, indices), self.context)

    def axis(self, name: str) -> Axis | None:
        return next((factor for factor in self.fusion.factors if factor.name == name), None)

    def window(self, axis: Axis) -> Window | None:
        """Aligned lanes for an axis whose rows start or end between 16-byte boundaries, if that pays."""
        context, width = self.context, self.width
        along = next((access for access in self.large if (axis, 1) in access.node.offset.terms), None)
        if along is None or self.nbytes < WINDOW_SHARE * context.target.bytes_per_launch:
            return None
        start = along.node.offset - axis.index
        steps = [start.constant, *(scale for _, scale in start.terms)]
        if all(context.aligned(size, width) for size in [axis.extent, *steps]):
            return None
        shift = start % width
        if axis in start.axes or any(isinstance(node, Lookup | Guarded) for node in postorder([start])):
            return None
        if any(axis in store.axes and not shift.axes <= store.offset.axes for store in self.fusion.stores):
            return None
        granule = gcd(width, *steps) if all(type(step) is int for step in steps) else 1
        return Window(Axis("lane", tidy(axis.extent + (0 if shift is ZERO else width - granule))), shift, width)
