"""Replays a launch-bound host program as a CUDA graph, with no change in what its caller or another thread sees.

Results come from the caching allocator on every call, so they stay valid. A graph is recorded for each
set of addresses, which the allocator repeats in a steady loop. A tensor whose address does not repeat
is staged through a copy. Any call that finds no graph launches directly, which is always right.

Only addresses are compared here. All else about an argument is assumed to have been checked: by Dynamo's
guards, or by boundary/arguments.py, which wraps a Replay like any other program.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from torchfuser.codegen.host.capturable import Capturable
from torchfuser.codegen.host.pieces import FEWEST_STEPS
from torchfuser.compat import cuda_bindings
from torchfuser.compat.capture_gates import Busy
from torchfuser.compat.library_flags import kernel_choices
from torchfuser.ir.target import Target
from torchfuser.lowering.ops.random import SEED_RANGE
from torchfuser.runtime.memory import span_bytes
from torchfuser.runtime.replay import pool
from torchfuser.runtime.replay.graphs import Graph
from torchfuser.runtime.replay.results import NotReplayable, Results, picker
from torchfuser.runtime.replay.staging import Copies

log = logging.getLogger(__name__)

# Whether a program is worth replaying. A step is a launch or a library call.
HOST_US_PER_STEP = 8.0  # an estimate of what a step costs the host when it is launched directly
MOST_DEVICE_TO_HOST_TIME = 2  # where the device takes longer than this, it hides the host's time anyway

# Of one program, at one set of sizes, on one stream. A miss is a call that finds no graph for its addresses.
MOST_GRAPHS_PER_PROGRAM = 8  # enough for addresses that take turns; the oldest graph makes way for a new one
REMEMBERED_MISSES = 2 * MOST_GRAPHS_PER_PROGRAM  # addresses are recorded only if they come back within so many
MISSES_BEFORE_STAGING = 6  # enough calls to tell an address that takes turns from one that never comes back
MOST_STAGING_SHARE = 0.5  # of the time that direct launches take, so that a replay with copies still gains clearly

# Looking for graphs costs time too. Once misses have outweighed hits by so many, calls launch directly for a while.
MOST_NET_MISSES = 48
MISSES_PER_RECORDING = 4  # an attempt to record counts as so many, since it costs more than a look
DIRECT_CALLS_AFTER_MISSES = 1000  # many times MOST_NET_MISSES, so that a loop that never hits seldom looks

_address = torch.Tensor.data_ptr
_NO_GRAPH = None, None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.identity = object()  # a new thread may get the number of one that has ended


_thread = _Thread()


def why_not(facts: Capturable, sizes: Mapping[str, Any], target: Target) -> str | None:
    device_us, host_us = facts.traffic(sizes) / target.bytes_per_us, facts.steps * HOST_US_PER_STEP
    if facts.steps < FEWEST_STEPS or device_us > MOST_DEVICE_TO_HOST_TIME * host_us:
        return "it is not bound by launches"
    if facts.peak_bytes(sizes) > pool.MEMORY_SHARE * target.memory_bytes:
        return "it would hold too much memory"
    if facts.aten_draws and not cuda_bindings.CAPTURE_SPARES_THE_GENERATOR:
        return "a library call in it draws random numbers, and this PyTorch cannot capture that beside other threads"
    return "it takes a float" if float in map(type, sizes.values()) else None


@dataclass(eq=False)
class Replay:
    """One host program at one set of sizes."""

    run: Any
    otherwise: Callable[[list[Any]], Any]  # for when it cannot be replayed whole: the same, or its pieces
    empty: Callable[..., Any]
    facts: Capturable
    target: Target
    device: int
    peak_bytes: float
    may_build: bool  # its graphs may be built without a capture
    results: Results | None = None
    streams: dict[int, "_Recordings"] = field(default_factory=dict)
    direct_calls: float = 0  # that are still to be made before it looks for graphs again

    def __call__(self, args: list[Any]) -> Any:
        if self.direct_calls > 0:
            self.direct_calls -= 1
            return self.otherwise(args)
        if torch.cuda.is_current_stream_capturing():
            return self.run(args)
        if (results := self.results) is None:
            return self._learn(args)
        stream = cuda_bindings.current_raw_stream(self.device)
        # The random state of a captured library call is memory of the default stream.
        if stream and self.facts.aten_draws:
            return self.otherwise(args)

        slots = args + results.allocate()
        args.clear()
        try:
            replayed = (self.streams.get(stream) or self._open(stream, results, slots)).replay(slots)
        except NotReplayable as refusal:
            self._give_up(str(refusal))
            replayed = False
        # A miss fills the same buffers, so that later addresses do not depend on whether this call hit.
        if not replayed and (unexpected := results.run_into(results.spread(slots), stream)):
            return unexpected
        return results.assemble(slots)

    def _learn(self, args: list[Any]) -> Any:
        results = Results(self.run, self.empty, self.facts.viewed)
        returned = results.learn(args)
        if results.refusal:
            self._give_up(results.refusal)
        else:
            self.results = results
        return returned

    def _open(self, stream: int, results: Results, slots: list[Any]) -> "_Recordings":
        return self.streams.setdefault(stream, _Recordings(self, results, stream, slots))

    def _give_up(self, reason: str) -> None:
        log.info("a graph is launched directly, since %s", reason)
        self.direct_calls = float("inf")
        self.streams = {}


class _Recordings:
    """The graphs of a Replay on one stream. Slots are the arguments, followed by the buffers of the results."""

    def __init__(self, owner: Replay, results: Results, stream: int, slots: list[Any]) -> None:
        self.owner, self.results, self.stream = owner, results, stream
        self.arguments = results.arguments
        self.tensors = [
            n for n, slot in enumerate(slots) if isinstance(slot, torch.Tensor) and n not in results.repeated
        ]
        self.graphs: dict[Any, Graph] = {}
        self.latest: tuple[Any, Graph | None] = _NO_GRAPH  # with its key
        self.missed: deque[tuple[object, Any]] = deque(maxlen=REMEMBERED_MISSES)  # each a thread and a key
        self.misses_since_staging = self.net_misses = 0
        self.forget()
        # Seeds are drawn before each launch, unless they must keep their order among a library's draws in the graph.
        seeds = 0 if owner.facts.aten_draws else owner.facts.seeds
        self.seeds = [self._allocate((1,), (1,), torch.int64) for _ in range(seeds)]
        self.pool = pool.pool_of(owner.device, stream)
        with self.pool.lock:
            self.pool.members.add(self)

    def forget(self) -> None:
        self._stage({})

    def replay(self, slots: list[Any]) -> bool:
        with self.pool.lock:
            key = self._key(slots)
            latest_key, graph = self.latest
            if key != latest_key:  # which spares a steady loop the hashing of hundreds of addresses
                graph = self.graphs.get(key) or self._miss(key, slots)
                self.latest = (key, graph) if graph else _NO_GRAPH
            if graph is None:
                return False
            for seed in self.seeds:
                seed.random_(*SEED_RANGE)
            self.copies_in.to_stand_ins(slots, self.stream)
            graph(self.stream)
            self.copies_out.from_stand_ins(slots, self.stream)
            if self.net_misses:
                self.net_misses -= 1
        return True

    def _key(self, slots: list[Any]) -> Any:
        """What a graph has built in: the libraries' flags, and the addresses of the tensors that are not staged."""
        return kernel_choices(), tuple(map(_address, self.pick_unstaged(slots)))

    def _miss(self, key: Any, slots: list[Any]) -> Graph | None:
        self.net_misses += 1
        if self.net_misses >= MOST_NET_MISSES:
            self.owner.direct_calls, self.net_misses = DIRECT_CALLS_AFTER_MISSES, 0
            return None
        # Only a thread that has run the program may capture it: libraries set themselves up per thread.
        sighting = _thread.identity, key
        if sighting in self.missed:
            return self._record(slots) if self._has_room(self.owner.peak_bytes) else None
        self.missed.append(sighting)
        self.misses_since_staging += 1
        if self.misses_since_staging >= MISSES_BEFORE_STAGING:
            self._stage_what_moves(slots)
        return None

    def _has_room(self, nbytes: float) -> bool:
        # Without a private pool, a temporary's memory would be handed out again while a graph still uses it.
        if not cuda_bindings.has_private_pools():
            raise NotReplayable("only PyTorch's native caching allocator can set memory aside for it")
        return self.pool.has_room(nbytes)

    def _moving_slots(self) -> list[int]:
        """The tensors to stage, by their addresses in the latest misses."""
        recent = [addresses for _thread_identity, (_flags, addresses) in self.missed][-MISSES_BEFORE_STAGING:]
        address_counts = {
            number: len(set(addresses))
            for number, addresses in zip(self.unstaged, zip(*recent))
            if number not in self.owner.facts.pinned
        }
        # A tensor that takes turns among a few addresses is cheaper with a graph for each, so that is tried first.
        seldom_repeating = [number for number, count in address_counts.items() if count > len(recent) / 2]
        if seldom_repeating and not self.staged:
            return seldom_repeating
        return [number for number, count in address_counts.items() if count > 1]

    def _stage_what_moves(self, slots: list[Any]) -> None:
        moving = self._moving_slots()
        staged = {number: slots[number] for number in (*self.staged, *moving)}
        nbytes = sum(map(span_bytes, staged.values()))
        device_us = 2 * nbytes / self.owner.target.bytes_per_us  # a copy reads and writes each byte
        direct_us = self.owner.facts.steps * HOST_US_PER_STEP
        self.misses_since_staging = 0
        if not moving or Copies(staged).host_us + device_us > MOST_STAGING_SHARE * direct_us:
            return
        if self._has_room(nbytes + self.owner.peak_bytes):
            new = {n: self._allocate(slots[n].shape, slots[n].stride(), slots[n].dtype) for n in moving}
            self._stage(self.staged | new)
            self.missed.append((_thread.identity, self._key(slots)))

    def _allocate(self, shape: Any, strides: Any, dtype: torch.dtype) -> torch.Tensor:
        with torch.inference_mode(False):  # it is written in any mode
            return self.owner.empty(tuple(shape), strides, dtype)

    def _stage(self, staged: dict[int, torch.Tensor]) -> None:
        self.staged, self.staged_bytes = staged, sum(map(span_bytes, staged.values()))
        self.copies_in = Copies({n: stand_in for n, stand_in in staged.items() if n < self.arguments})
        self.copies_out = Copies({n: stand_in for n, stand_in in staged.items() if n >= self.arguments})
        self.unstaged = [number for number in self.tensors if number not in staged]
        self.pick_unstaged = picker(self.unstaged)
        self.graphs.clear()
        self.latest = _NO_GRAPH
        self.missed.clear()

    def _record(self, slots: list[Any]) -> Graph | None:
        recorded = self.results.spread([self.staged.get(number, slot) for number, slot in enumerate(slots)])

        def work(stream: Any) -> None:
            names: dict[str, Any] = {"CurrentStream": lambda: stream, "Branch": self.pool.branch}
            if self.seeds:
                names["Seed"] = iter(self.seeds).__next__
            if self.results.run_into(recorded, stream, **names):
                raise NotReplayable("a library lays out its result differently during a capture")

        self.net_misses += MISSES_PER_RECORDING
        try:
            graph = self.pool.record(work, self.owner.may_build)
        except (Busy, torch.OutOfMemoryError):  # a later call may fare better
            return None
        except RuntimeError as error:  # nothing has run; if the fault is the program's, the direct launch raises it
            log.warning("torchfuser could not capture a CUDA graph, and launches it directly: %s", error)
            raise NotReplayable("its capture failed") from error
        log.info("captured a graph of %d steps, with %d staged tensors", self.owner.facts.steps, len(self.staged))
        if len(self.graphs) >= MOST_GRAPHS_PER_PROGRAM:
            del self.graphs[next(iter(self.graphs))]
        self.graphs[self._key(slots)] = graph
        return graph
