"""When saved tensors cross autograd as one block (replay/bundle.py), and how the two passes agree on it.

They are compiled and cached apart, so they speak through a note on a saved tensor. A replayed forward pass leaves an
offer there. The backward pass agrees if it is replayed whole too, since it then holds all that was saved until it ends
anyway. From then on the forward pass saves the block, and notes the agreement on it. Hooks always get each tensor.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any
from weakref import WeakKeyDictionary

import torch

from torchfuser.compat.autograd import compiled_function
from torchfuser.compat.autograd.tensors import saved_tensor_hooks
from torchfuser.runtime.boundary.arguments import is_as_traced
from torchfuser.runtime.boundary.sized import Sized, SizedFor
from torchfuser.runtime.program import Runnable
from torchfuser.runtime.replay.bundle import Bundle
from torchfuser.runtime.replay.replay import Replay
from torchfuser.runtime.replay.results import window_of

FEWEST_BUNDLED = 4  # buffers; fewer cost no more than a note does

_NOTE = "torchfuser_handover"  # an attribute of a tensor


class _Note:
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of its tensor has none."""
        return type(None), ()


@dataclass(frozen=True)
class _Agreement(_Note):
    bundle: Bundle
    replay: Replay  # of the backward pass
    backward: Runnable


class _Offer(_Note):
    """Of a forward graph at one set of sizes."""

    def __init__(self, bundle: Bundle, forward: Runnable) -> None:
        self.bundle, self.forward = bundle, forward
        self.first = min(bundle.members)  # the place of the result that carries the note
        self.other = next(place for place, (n, _) in bundle.members.items() if n != bundle.members[self.first][0])
        self.agreement: _Agreement | None = None
        self.is_refused = False


class Saving:
    """Runs a forward graph. `saved` has the places of the results that autograd saves."""

    def __init__(self, sized_for: SizedFor, saved: Collection[int]) -> None:
        self.sized_for, self.saved = sized_for, saved
        self.offers: WeakKeyDictionary[Sized, _Offer | None] = WeakKeyDictionary()

    def __call__(self, args: list[Any]) -> Any:
        sized = self.sized_for(args)
        if sized.replay is None or saved_tensor_hooks():
            return sized.run(args)
        offer = self.offers.get(sized)
        if offer is None or offer.agreement is None:
            return self._offering(sized, sized.replay, args)
        backward = offer.agreement.replay
        if backward.direct_calls > 0:  # it rests from replay, and so would free each tensor after its last use
            backward.direct_calls -= 1
            return sized.run(args)
        results = offer.forward(args)
        if results[offer.first] is results[offer.other]:  # a direct launch may return separate tensors
            setattr(results[offer.first], _NOTE, offer.agreement)
        return results

    def _offering(self, sized: Sized, replay: Replay, args: list[Any]) -> Any:
        results = sized.run(args)
        if replay.results and sized not in self.offers:
            bundle = Bundle(replay.results, self.saved)
            is_worth_it = len(bundle.spans) >= FEWEST_BUNDLED
            self.offers[sized] = _Offer(bundle, sized.around(bundle.packing(replay))) if is_worth_it else None
        if (offer := self.offers.get(sized)) and not offer.is_refused:
            setattr(results[offer.first], _NOTE, offer)
        return results


class Receiving:
    """Runs a backward graph."""

    def __init__(self, sized_for: SizedFor) -> None:
        self.sized_for = sized_for
        self.place = 0  # where the latest note arrived

    def __call__(self, args: list[Any]) -> Any:
        place = self.place
        note = getattr(args[place], _NOTE, None) if args else None
        if note is None:
            notes = list(map(getattr, args, repeat(_NOTE), repeat(None)))
            if (note := next(filter(None, notes), None)) is None:
                return self.sized_for(args).run(args)
            place = self.place = notes.index(note)
        return note.backward(args) if isinstance(note, _Agreement) else self._answer(note, place, args)

    def _answer(self, offer: _Offer, first: int, args: list[Any]) -> Any:
        delattr(args[first], _NOTE)  # the tensor may become a gradient
        sized, bundle = self.sized_for(args), offer.bundle
        places = [place - offer.first + first for place in bundle.members]  # autograd keeps their order
        replay = sized.replay
        fits = replay is not None and _can_take(sized, replay, bundle, places, args)
        results = sized.run(args)
        if not (fits and replay and replay.results):
            offer.is_refused = True
        elif offer.agreement is None:
            twin = bundle.unpacking(replay, places)
            offer.agreement = _Agreement(bundle, twin, sized.around(twin, trusted=set(places)))
        return results


def _can_take(sized: Sized, replay: Replay, bundle: Bundle, places: list[int], args: list[Any]) -> bool:
    """They are checked here for the last time. None may be written or returned, since the block may be staged."""
    if places[-1] >= len(args) or not replay.facts.pinned.union(replay.facts.viewed).isdisjoint(places):
        return False
    if any(window_of(args[place]) != window for place, (_, window) in zip(places, bundle.members.values())):
        return False
    expected = {each.place: each for each in sized.expected}
    return all(is_as_traced(args[place], expected[place], sized.sizes) for place in places if place in expected)


def open_blocks_on_demand(function: Any) -> None:
    """For whoever takes saved tensors one by one: to give them hooks, or to trace the backward graph anew."""
    compiled_function.wrap_raw_saved_tensors(function, _opened)


class _Member:
    """What autograd holds in the block's place once that is opened. It takes hooks as a saved tensor does."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.data: Any = tensor
        self.unpack_hook: Callable[[Any], torch.Tensor] | None = None

    def register_hooks(self, pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], torch.Tensor]) -> None:
        if self.unpack_hook:
            raise RuntimeError("this saved tensor has hooks already, and only one pair is allowed")
        with torch.no_grad():
            self.data, self.unpack_hook = pack(self.data), unpack

    def unpacked(self) -> torch.Tensor:
        return self.unpack_hook(self.data) if self.unpack_hook else self.data


def _opened(saved: Sequence[Any]) -> tuple[Any, ...]:
    """Hooks are the only way to replace a saved tensor."""
    holders = [each for each in saved if isinstance(getattr(each.data, _NOTE, None), _Agreement)]
    if holders:
        block = holders[0].data
        for holder, tensor in zip(holders, getattr(block, _NOTE).bundle.members_in(block), strict=True):
            holder.register_hooks(lambda _block, tensor=tensor: _Member(tensor), _Member.unpacked)
    return tuple(each.data if isinstance(each.data, _Member) else each for each in saved)
