"""The layout of a host program's results, learnt from one run, so that they can be allocated before the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, starmap
from operator import itemgetter
from types import FunctionType
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from torchfuser.compat.tensor_bindings import reinterpret
from torchfuser.runtime import memory
from torchfuser.runtime.replay import graphs

Made = dict[tuple[StorageWeakRef, torch.dtype], int]  # the number of each of a host program's allocations


class NotReplayable(Exception):
    """The message says why."""


def _rebound(run: Any, **names: Any) -> Callable[[list[Any]], Any]:
    """The host program, with other values for some of its global names."""
    return FunctionType(run.__code__, run.__globals__ | names)


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def window_of(result: Any) -> Any:
    if not isinstance(result, torch.Tensor):
        return None
    return tuple(result.shape), result.stride(), result.storage_offset(), result.dtype


def picker(places: Sequence[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    """Takes these places of a list in one call to C."""
    return itemgetter(*places) if len(places) > 1 else lambda items: tuple(items[place] for place in places)


@dataclass(eq=False)
class Results:
    """Each result is an argument, a buffer, a view of either, or a constant. Slots are the arguments, then buffers."""

    run: Any
    empty: Callable[..., torch.Tensor]
    viewed: Sequence[int | None]
    arguments: int = 0
    layouts: list[tuple[Any, ...]] = field(default_factory=list)  # of the buffers
    allocations: dict[int, int] = field(default_factory=dict)  # the buffer that the program's n-th allocation becomes
    fresh: dict[int, tuple[int, Any]] = field(default_factory=dict)  # by its place: a result's buffer and window
    sources: dict[int, int] = field(default_factory=dict)  # by its place: the slot that a result is, or is a view of
    views: dict[int, tuple[Any, ...]] = field(default_factory=dict)  # by its place: shape, strides and offset
    constants: list[Any] = field(default_factory=list)
    # Where slots hold a bundle: what makes them those that were learnt, and those that only repeat an earlier one.
    spread: Callable[[list[Any]], list[Any]] = list.copy
    repeated: frozenset[int] = frozenset()
    refusal: str = ""

    def learn(self, args: list[Any]) -> Any:
        """Runs the program."""
        made: Made = {}

        def empty(*layout: Any) -> torch.Tensor:
            tensor = self.empty(*layout)
            made[_storage(tensor), tensor.dtype] = len(made)
            return tensor

        held = list(args)
        results = _rebound(self.run, Empty=empty)(args)
        try:
            self._describe(held, results, made)
        except NotReplayable as refusal:
            self.refusal = str(refusal)
        return results

    def _describe(self, args: list[Any], results: Sequence[Any], made: Made) -> None:
        device = self.empty((0,), (1,), torch.uint8).device
        # Traced devices are not enough: efficient attention keeps its seed on the CPU, except during a capture.
        for tensor in (value for value in (*args, *results) if isinstance(value, torch.Tensor)):
            if tensor.device != device or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
                raise NotReplayable("it takes or returns a tensor that is not plain memory on its device")
        given = {_storage(arg) for arg in args if isinstance(arg, torch.Tensor)}
        buffers: dict[StorageWeakRef, int] = {}
        self.arguments = len(args)
        for place, (result, source) in enumerate(zip(results, self.viewed)):
            if source is not None and result is args[source]:
                self.sources[place] = source
            elif not isinstance(result, torch.Tensor):
                self.constants.insert(0, result)
                self.sources[place] = -len(self.constants)  # they are put behind the slots
            elif source is not None and _storage(result) == _storage(args[source]):
                offset = result.storage_offset() - args[source].storage_offset()
                self.sources[place], self.views[place] = source, (tuple(result.shape), result.stride(), offset)
            elif _storage(result) in given:
                raise NotReplayable("an ATen call returns a view of an argument")
            else:
                self._describe_fresh(place, result, buffers)
        # What is returned in another dtype than it was allocated in, as by view_as_complex, is copied to its buffer.
        typed = {(storage, self.layouts[number][2]): number for storage, number in buffers.items()}
        self.allocations = {made[key]: number for key, number in typed.items() if key in made}

    def _describe_fresh(self, place: int, result: torch.Tensor, buffers: dict[StorageWeakRef, int]) -> None:
        shape, strides, offset, dtype = window = window_of(result)
        length = result.untyped_storage().nbytes() // dtype.itemsize
        number = buffers.setdefault(_storage(result), len(buffers))
        if number == len(self.layouts):
            covers = memory.span(shape, strides) == length
            self.layouts.append((shape, strides, dtype) if covers else ((length,), (1,), dtype))
        if self.layouts[number][2] != dtype:
            raise NotReplayable("it returns one piece of memory in two dtypes")
        self.fresh[place], self.sources[place] = (number, window), self.arguments + number
        if self.layouts[number] != (shape, strides, dtype) or offset != 0:
            self.views[place] = shape, strides, offset

    def allocate(self) -> list[torch.Tensor]:
        return list(starmap(self.empty, self.layouts))

    @cached_property
    def _pick(self) -> Callable[[list[Any]], tuple[Any, ...]]:
        return picker(list(self.sources.values()))

    def assemble(self, slots: list[Any]) -> list[Any]:
        slots += self.constants
        results = list(self._pick(slots))
        for place, window in self.views.items():
            results[place] = reinterpret(results[place], *window)
        return results

    def run_into(self, slots: list[Any], stream: Any, **names: Any) -> list[Any] | None:
        """Kernels and matrix products write straight into the buffers. Other libraries' results are copied there.

        The slots must have been spread. Returns the results only if they are not laid out as was learnt.
        """
        args, buffers, numbers = slots[: self.arguments], slots[self.arguments :], count()

        def empty(shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
            number = self.allocations.get(next(numbers))
            return self.empty(shape, strides, dtype) if number is None else reinterpret(buffers[number], shape, strides)

        results = _rebound(self.run, Empty=empty, **names)(args)
        if any(window_of(results[place]) != window for place, (_, window) in self.fresh.items()):
            return results
        for number, place in {number: place for place, (number, _) in self.fresh.items()}.items():
            source, target = results[place].untyped_storage(), buffers[number].untyped_storage()
            if source.data_ptr() != target.data_ptr():
                graphs.copy(target.data_ptr(), source.data_ptr(), min(source.nbytes(), target.nbytes()), stream)
        return None
