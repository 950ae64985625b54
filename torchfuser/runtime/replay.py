"""Replays a launch-bound host program as a CUDA graph, with no change in what its caller sees.

Results come from the caching allocator on every call, so they stay valid. A graph is captured for each
set of addresses, which the allocator repeats in a steady loop. A tensor whose address does not repeat
is staged through a copy. Any call that finds no graph launches directly, which is always right.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torchfuser.codegen.capturable import Capturable
from torchfuser.ir.target import Target
from torchfuser.runtime import capture
from torchfuser.runtime.results import NotReplayable, Results
from torchfuser.runtime.staging import Copies, span_bytes

log = logging.getLogger(__name__)

FEWEST_STEPS = 4
HOST_US_PER_STEP = 8.0
MOST_GRAPHS = 8  # per program, sizes and stream
MISSES_BEFORE_STAGING = 6
PATIENCE, CAPTURE_COST, REST = 48, 4, 1000  # a hit earns 1 and a miss costs 1; at 0, so many calls go direct

_address = torch.Tensor.data_ptr


def why_not(facts: Capturable, sizes: Mapping[str, Any], target: Target, device: int) -> str | None:
    traffic = facts.traffic(sizes)
    if facts.steps < FEWEST_STEPS or traffic / target.bytes_per_us > 2 * HOST_US_PER_STEP * facts.steps:
        return "it is not bound by launches"
    if traffic * facts.peak_share > capture.most_pooled_bytes(device):
        return "it would hold too much memory"
    return "it takes a float" if float in map(type, sizes.values()) else None


class Replay:
    """One host program at one set of sizes."""

    def __init__(self, run: Any, empty: Callable[..., Any], facts: Capturable, target: Target, device: int) -> None:
        self.run, self.empty, self.facts, self.target, self.device = run, empty, facts, target, device
        self.results: Results | None = None
        self.streams: dict[int, _Recordings] = {}
        self.strides: list[tuple[int, Any]] = []
        self.resting: float = 0

    def __call__(self, args: list[Any]) -> Any:
        if self.resting > 0 or torch.cuda.is_current_stream_capturing():
            self.resting -= self.resting > 0
            return self.run(args)
        if self.results is None:
            return self._learn(args)
        stream = torch._C._cuda_getCurrentRawStream(self.device)
        # PyTorch has one random state for all graphs, which replays on two streams would race for.
        if (stream and self.facts.random) or any(args[n].stride() != strides for n, strides in self.strides):
            return self.run(args)

        slots = args + self.results.allocate()
        if stream not in self.streams:
            self.streams[stream] = _Recordings(self, self.results, stream, slots)
        try:
            replayed = self.streams[stream].replay(slots)
        except NotReplayable as refusal:
            self._give_up(str(refusal))
            replayed = False
        # A miss fills the same buffers, so that later addresses do not depend on whether this call hit.
        if not replayed and (unexpected := self.results.run_into(args, slots[len(args) :], stream)):
            return unexpected
        args.clear()
        return self.results.assemble(slots)

    def _learn(self, args: list[Any]) -> Any:
        strides = [(n, args[n].stride()) for n in self.facts.unchecked if isinstance(args[n], torch.Tensor)]
        results = Results(self.run, self.empty, self.facts.viewed)
        returned = results.learn(args)
        if results.refusal:
            self._give_up(results.refusal)
        else:
            self.strides, self.results = strides, results
        return returned

    def _give_up(self, reason: str) -> None:
        log.info("a graph is launched directly, since %s", reason)
        self.resting = float("inf")
        self.streams = {}


class _Recordings:
    """The graphs of a Replay on one stream. Slots are the arguments, followed by the buffers of the results."""

    def __init__(self, owner: Replay, results: Results, stream: int, slots: list[Any]) -> None:
        self.owner, self.results, self.stream = owner, results, stream
        self.pool = capture.pool_of(owner.device, stream)
        self.arguments = len(slots) - len(results.layouts)
        self.bound = [number for number, slot in enumerate(slots) if isinstance(slot, torch.Tensor)]
        self.staged: dict[int, torch.Tensor] = {}
        self.copies_in = self.copies_out = Copies({})
        self.graphs: dict[Any, Any] = {}
        self.missed: deque[tuple[int, Any]] = deque(maxlen=2 * MOST_GRAPHS)
        self.misses, self.patience = 0, PATIENCE

    def replay(self, slots: list[Any]) -> bool:
        with self.pool.lock:
            key = self._key(slots)
            graph = self.graphs.get(key) or self._miss(key, slots)
            if graph is None:
                return False
            self.copies_in.fill(slots, self.stream)
            graph.replay()
            self.copies_out.drain(slots, self.stream)
            self.patience = min(self.patience + 1, PATIENCE)
        return True

    def _key(self, slots: list[Any]) -> Any:
        return capture.library_settings(), tuple(map(_address, map(slots.__getitem__, self.bound)))

    def _miss(self, key: Any, slots: list[Any]) -> Any:
        self.patience -= 1
        if self.patience <= 0:
            self.owner.resting, self.patience = REST, PATIENCE
            return None
        # Only a thread that has run the program may capture it: libraries set themselves up per thread.
        sighting = threading.get_ident(), key
        if sighting in self.missed and not self.pool.is_full():
            self.patience -= CAPTURE_COST
            if len(self.graphs) >= MOST_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
            self.graphs[key] = self._capture(slots)
            return self.graphs[key]
        self.missed.append(sighting)
        self.misses += 1
        if self.misses >= MISSES_BEFORE_STAGING and not self.pool.is_full():
            self._stage_what_moves(slots)
        return None

    def _stage_what_moves(self, slots: list[Any]) -> None:
        facts, recent = self.owner.facts, [addresses for _, (_, addresses) in self.missed][-MISSES_BEFORE_STAGING:]
        places = {n: len(set(seen)) for n, seen in zip(self.bound, zip(*recent)) if n not in facts.pinned}
        # A tensor that takes turns among a few addresses is cheaper to bind, in as many graphs, so that is tried first.
        restless = [n for n in places if 2 * places[n] > len(recent)]
        moving = restless if restless and not self.staged else [n for n in places if places[n] > 1]
        staged = {n: slots[n] for n in (*self.staged, *moving)}
        cost_us = Copies(staged).host_us + 2 * sum(map(span_bytes, staged.values())) / self.owner.target.bytes_per_us
        self.misses = 0
        if not moving or cost_us > facts.steps * HOST_US_PER_STEP / 2:
            return
        with torch.inference_mode(False):  # they are written in any mode
            self.staged |= {
                n: self.owner.empty(tuple(slots[n].shape), slots[n].stride(), slots[n].dtype) for n in moving
            }
        self.copies_in = Copies({n: stand_in for n, stand_in in self.staged.items() if n < self.arguments})
        self.copies_out = Copies({n: stand_in for n, stand_in in self.staged.items() if n >= self.arguments})
        self.pool.nbytes += sum(span_bytes(slots[n]) for n in moving)
        self.bound = [number for number in self.bound if number not in self.staged]
        self.graphs.clear()
        self.missed.clear()
        self.missed.append((threading.get_ident(), self._key(slots)))

    def _capture(self, slots: list[Any]) -> Any:
        fixed = [self.staged.get(number, slot) for number, slot in enumerate(slots)]

        def work(stream: int) -> None:
            if self.results.run_into(fixed[: self.arguments], fixed[self.arguments :], stream, Branch=self.pool.branch):
                raise NotReplayable("a library lays out its result differently during a capture")

        try:
            graph = self.pool.capture(work, self.owner.facts.random)
        except RuntimeError as error:  # nothing has run; if the fault is the program's, the direct launch raises it
            log.warning("torchfuser could not capture a CUDA graph, and launches it directly: %s", error)
            raise NotReplayable("its capture failed") from error
        log.info("captured a graph of %d steps, with %d staged tensors", self.owner.facts.steps, len(self.staged))
        return graph
