"""One allocation for all that a replayed forward pass saves only for its backward pass.

Each such tensor is then a fixed offset, so both passes have one address to key and to stage, and make no tensor for
it on a hit. The allocation, its block, stands in the place of each of them among results and arguments.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch

from torchfuser.compat.tensor_bindings import reinterpret
from torchfuser.runtime import memory
from torchfuser.runtime.replay.replay import Replay
from torchfuser.runtime.replay.results import Results

ALIGNMENT = 512  # bytes, as the caching allocator's. Kernels and libraries are chosen by alignment


class Bundle:
    def __init__(self, learnt: Results, saved: Collection[int]) -> None:
        """`saved` has the places of the saved results. One that shares memory with any other result stays outside."""
        outside = {number for place, (number, _) in learnt.fresh.items() if place not in saved}
        self.learnt = learnt
        self.members = {place: (n, window) for place, (n, window) in learnt.fresh.items() if n not in outside}
        self.spans: dict[int, slice] = {}  # the bytes of the block that each of their buffers takes
        self.nbytes = 0
        for number in sorted({number for number, _ in self.members.values()}):
            shape, strides, dtype = learnt.layouts[number]
            nbytes = memory.span(shape, strides) * dtype.itemsize
            self.spans[number] = slice(self.nbytes, self.nbytes + nbytes)
            self.nbytes += -(-nbytes // ALIGNMENT) * ALIGNMENT

    def _buffers_in(self, block: torch.Tensor) -> dict[int, torch.Tensor]:
        """Each has a storage of its own, which keeps the block alive. So storage offsets stay as they were traced."""
        storage, buffers = block.untyped_storage(), {}
        for number, span in self.spans.items():
            shape, strides, dtype = self.learnt.layouts[number]
            buffers[number] = block.new_empty(0, dtype=dtype).set_(storage[span], 0, shape, strides)
        return buffers

    def members_in(self, block: torch.Tensor) -> list[torch.Tensor]:
        buffers = self._buffers_in(block)
        return [reinterpret(buffers[number], *window[:3]) for number, window in self.members.values()]

    def packing(self, forward: Replay) -> Replay:
        """A twin that returns the block, unless it launches directly without looking for a graph."""
        learnt, first = self.learnt, self.learnt.arguments
        outside = [number for number in range(len(learnt.layouts)) if number not in self.spans]
        layouts = [*(learnt.layouts[number] for number in outside), ((self.nbytes,), (1,), torch.uint8)]
        moved = {first + old: first + new for new, old in enumerate(outside)}
        moved |= {first + old: first + len(outside) for old in self.spans}

        def spread(slots: list[Any]) -> list[Any]:
            buffers = dict(zip(outside, slots[first:])) | self._buffers_in(slots[-1])
            return slots[:first] + [buffers[number] for number in range(len(buffers))]

        sources = {place: moved.get(slot, slot) for place, slot in learnt.sources.items()}
        views = {place: window for place, window in learnt.views.items() if place not in self.members}
        results = replace(learnt, layouts=layouts, sources=sources, views=views, spread=spread)
        return replace(forward, results=results, streams={})

    def unpacking(self, backward: Replay, places: Sequence[int]) -> Replay:
        """A twin that takes the block in the members' places."""
        assert backward.results

        def opened(slots: list[Any]) -> list[Any]:
            for place, member in zip(places, self.members_in(slots[places[0]])):
                slots[place] = member
            return slots

        return replace(
            backward,
            run=lambda args: backward.run(opened(args)),
            otherwise=lambda args: backward.otherwise(opened(args)),
            results=replace(
                backward.results, spread=lambda slots: opened(slots.copy()), repeated=frozenset(places[1:])
            ),
            streams={},
        )
