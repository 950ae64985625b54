"""Checks the arguments that no guard has seen: all of a backward graph's, and all of a subgraph's.

Saved tensors come back from hooks in any layout, and gradients may be lazily negated, conjugated or zero.
Kernels read memory as it was traced, so whatever differs is copied into that form before the program runs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchfuser.compat.autograd.tensors import matcher_for
from torchfuser.errors import WrongSavedTensor
from torchfuser.ir.sizes import evaluate
from torchfuser.ir.tensor import Expected
from torchfuser.runtime import memory
from torchfuser.runtime.replay.results import picker

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class _Accepted:
    """Arguments that needed no copy. Others that are like them pass in one call to C++."""

    matches: Callable[..., bool]
    pick: Callable[[list[Any]], tuple[Any, ...]]  # the tensors that `matches` takes, which are all distinct
    repeats: list[tuple[int, int]]  # the place of each other tensor, and the first place of the same one
    starts: list[tuple[int, int]]  # the place of each tensor whose storage offset matters, and that offset

    def are_like(self, args: list[Any]) -> bool:
        if not self.matches(*self.pick(args)):
            return False
        if self.repeats and any(args[place] is not args[first] for place, first in self.repeats):
            return False
        return not self.starts or all(args[place].storage_offset() == start for place, start in self.starts)


class Conformed:
    """A host program at one set of sizes, behind the check."""

    def __init__(self, run: Callable[[list[Any]], Any], expected: Sequence[Expected], sizes: Mapping[str, Any]) -> None:
        self.run, self.expected, self.sizes = run, expected, sizes
        self.accepted: _Accepted | None = None

    def __call__(self, args: list[Any]) -> Any:
        accepted = self.accepted
        if accepted is None or not accepted.are_like(args):
            self._conform(args)
        return self.run(args)

    def _conform(self, args: list[Any]) -> None:
        first_places: dict[int, int] = {}
        repeats, starts, copied = [], [], False
        for expected in self.expected:
            place, given = expected.place, args[expected.place]
            if given is None:  # a result that a library did not make
                continue
            args[place] = _conformed(given, expected, self.sizes)
            copied = copied or args[place] is not given
            if (first := first_places.setdefault(id(given), place)) != place:
                repeats.append((place, first))
            if expected.start is not None:
                starts.append((place, evaluate(expected.start, self.sizes)))
        if not copied:
            pick = picker(list(first_places.values()))
            self.accepted = _Accepted(matcher_for(pick(args)), pick, repeats, starts)


def is_as_traced(given: torch.Tensor, expected: Expected, sizes: Mapping[str, Any]) -> bool:
    return _conformed(given, expected, sizes) is given


def _conformed(given: torch.Tensor, expected: Expected, sizes: Mapping[str, Any]) -> torch.Tensor:
    shape = tuple(evaluate(size, sizes) for size in expected.shape)
    strides = tuple(evaluate(stride, sizes) for stride in expected.strides)
    start = None if expected.start is None else evaluate(expected.start, sizes)
    if given.layout != torch.strided:
        given = given.to_dense()
    same_kind = given.dtype == expected.dtype or (given.is_floating_point() and expected.dtype.is_floating_point)
    # Libraries save state of their own that fake implementations describe loosely, and only they read it.
    if not expected.addressed and (given.shape != shape or given.device != expected.device or not same_kind):
        return given
    if given.shape != shape:
        raise WrongSavedTensor(
            f"{expected.name} was traced with the shape {list(shape)}, and arrives with {list(given.shape)}. "
            "An unpack hook must return the shape that was packed"
        )
    in_place = memory.has_strides(given, strides) and start in (None, given.storage_offset())
    if in_place and _is_stored_as(given, expected):
        return given

    room = torch.empty((start or 0) + memory.span(shape, strides), dtype=expected.dtype, device=expected.device)
    copy = room.as_strided(shape, strides, start or 0)
    if expected.conjugated:
        copy = copy.conj()
    if expected.negated:
        copy = copy._neg_view()
    return memory.fill(copy, given)


def _is_stored_as(given: torch.Tensor, expected: Expected) -> bool:
    if type(given) not in PLAIN_TYPES or given._is_zerotensor():
        return False
    stored = given.dtype, given.device, given.is_conj(), given.is_neg()
    return stored == (expected.dtype, expected.device, expected.conjugated, expected.negated)
