"""Finds loads that step through memory by a few elements, repeat each or are shifted, and can still move vectors.

Interleaved channels, pairs, upsampled pixels and the taps of a window would otherwise be read one element at a time.
"""

from dataclasses import replace
from math import gcd
from typing import Any

from torchfuser.ir.expr import Load
from torchfuser.ir.index import ZERO, Atom, Axis, Digit, Guarded, Index, linear
from torchfuser.ir.nest import VECTOR_BYTES, Binding, Regrouping, Tiling
from torchfuser.ir.node import nodes_of
from torchfuser.ir.sizes import Size, divides, last_offset, less, magnitude, product, tidy

MOST_STEP = 4  # each step more loads another vector for the same lanes
MOST_SHARED_STEP = 9  # where other loads take the rest of those vectors, which then fill 36 registers
MOST_MARGIN = 8  # elements by which a guard may be overstepped. A piece of a cat would be read for every other piece
REPEATS = (1, 2, 4)  # powers of two, as the lanes of a group must be
LEAST_PROGRAMS = 64  # in a smaller launch, the longer code costs more than narrow loads do


def regrouping(load: Load, tiling: Tiling) -> tuple[Index, Regrouping] | None:
    """The offset of each lane's group of neighbours, and how to pick from it.

    It has no guards along those lanes, since a `where` drops what is loaded beyond them.
    """
    own = [binding for binding in tiling.bindings if binding.axis in load.axes or not tiling.is_product]
    binding = max(reversed(own), key=lambda binding: binding.dim, default=None)  # the last dimension of its shape
    if binding is None or (binding.window and binding.window.shift is not ZERO) or load.offset.bounds is None:
        return None
    offset = _unguarded(load.offset, binding.axis)
    along: list[Any] = [
        (_divisor(atom, binding.axis), atom, scale) for atom, scale in offset.terms if binding.axis in atom.axes
    ]
    if not along or any(type(number) is not int for number in [offset.constant, *(term[0] for term in along)]):
        return None
    (repeat, low, step), *higher = sorted(along, key=lambda term: term[0])
    if tiling.is_product and repeat > 1:  # nest/shapes.py loads each element once
        return None
    if type(step) is not int or not 1 <= step <= MOST_SHARED_STEP or repeat not in REPEATS:
        return None

    vector = VECTOR_BYTES // load.dtype.itemsize
    found = Regrouping(vector, vector * repeat // gcd(step, repeat), step, repeat, offset.constant % step)
    aligned = all(divides(vector, scale) for atom, scale in offset.terms if atom is not low)
    unbroken = low is binding.axis or divides(found.lanes // repeat, low.extent)
    together = all(divisor % found.lanes == 0 for divisor, _, _ in higher) and binding.block >= found.lanes
    large = (
        tiling.is_product
        or magnitude(product(b.axis.extent for b in tiling.bindings)) >= LEAST_PROGRAMS * tiling.tile_elements
    )
    if not (aligned and unbroken and together and large) or (step * repeat == 1 and offset.constant % vector == 0):
        return None

    span = tidy(1 + last_offset(load.tensor.shape, load.tensor.strides))
    all_wanted = offset is load.offset and not binding.window and divides(found.lanes, binding.axis.extent)
    if all_wanted and step <= MOST_STEP and divides(vector, offset.constant - found.pick):
        inside = less(tidy(load.offset.bounds[1] - found.pick + step - 1), span)
        return (offset - found.pick, found) if inside else None
    if offset.axes != load.axes or not less(0, span) or not _shares_vectors(load, tiling, binding, step):
        return None
    # Loads that differ only in their picks get the same offset, so each vector is loaded once for them all.
    found = replace(found, pick=offset.constant, clamped=not all_wanted, overreads=not divides(vector, span))
    return offset - found.pick, found


def _unguarded(index: Index, axis: Axis) -> Index:
    """The same number, in which digits that guards kept apart have recombined."""
    guards: dict[Atom, Index] = {a: a.base for a, _ in index.terms if isinstance(a, Guarded) and axis in a.axes}
    if not guards:
        return index
    parts = [(_unguarded(guards[atom], axis) if atom in guards else atom, scale) for atom, scale in index.terms]
    return linear(parts, index.constant)


def _shares_vectors(load: Load, tiling: Tiling, binding: Binding, step: int) -> bool:
    """Whether other loads take the elements that this one steps over, and few are loaded beyond its guards."""
    vector = VECTOR_BYTES // load.dtype.itemsize
    if tiling.is_product or tiling.looped or not tiling.width <= vector <= tiling.tile_elements // tiling.threads:
        return False  # where a thread's lanes are not one vector, they would move through shared memory
    guards = [guard for guard in nodes_of(Guarded, [load.offset]) if binding.axis in guard.axes]
    if not all((guard.base + MOST_MARGIN).within(tidy(guard.extent + 2 * MOST_MARGIN)) for guard in guards):
        return False
    return sum(other.tensor is load.tensor for other in nodes_of(Load, tiling.stores)) >= max(step, 2)


def _divisor(atom: object, axis: Axis) -> Size | None:
    if isinstance(atom, Digit) and atom.base.atom is axis and atom.extent is not None:
        return atom.divisor
    return 1 if atom is axis else None
