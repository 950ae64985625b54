"""Cuts a fusion group into kernels.

Each connected part of the group is first offered whole. If that is refused, every seed starts as a
segment of its own, with its producers inlined, and segments merge, largest saving first, as long as
a scheduler accepts the result, it costs less, and no cycle forms. Each cut keeps its reason.
"""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import networkx

from torchfuser.errors import CompilerBug
from torchfuser.ir.expr import Load
from torchfuser.ir.nest import LoopNest, Store
from torchfuser.ir.sizes import product
from torchfuser.ir.tensor import Tensor
from torchfuser.schedule import cost, registry
from torchfuser.schedule.context import Context
from torchfuser.schedule.domain import Seed, fuse
from torchfuser.schedule.inlining import Refusal
from torchfuser.schedule.partition import Group
from torchfuser.schedule.reachability import Reachability
from torchfuser.schedule.seeds import find_seeds, in_pieces

MOST_SEEDS = 40
MOST_NODES = 1200
MOST_TENSORS = 32
EPILOGUE = 1 << 60
NEIGHBOURS = 6  # among the many readers of one tensor, how many are tried with each


@dataclass(eq=False)
class Segment:
    seeds: list[Seed]
    nests: list[LoopNest]  # more than one for a split reduction
    time_us: float


@dataclass(frozen=True)
class Cut:
    """Why two segments that share tensors are not one kernel."""

    between: tuple[Tensor, Tensor]
    reason: str
    nbytes: int  # that one kernel would not move


@dataclass
class Segmentation:
    segments: list[Segment] = field(default_factory=list)  # in an order to run them in
    cuts: list[Cut] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)  # why a part of the group is not one kernel

    def time_us(self, context: Context) -> float:
        """Segments that wait for no other can share a launch."""
        written = {tensor for segment in self.segments for nest in segment.nests for tensor in nest.writes}
        free = sum(written.isdisjoint(segment.nests[0].reads) for segment in self.segments)
        return sum(segment.time_us for segment in self.segments) - max(free - 1, 0) * 0.95 * context.target.launch_us


def segment(group: Group, context: Context) -> Segmentation:
    """The cheapest of a few choices of what may be stored."""
    seeds = find_seeds(group)
    choices = [_Segmenter(seeds, group.roots, context).run()]
    if shared := _worth_storing(group, choices[0], context):
        choices.append(_Segmenter(find_seeds(group, shared), group.roots, context).run())
    if pieces := in_pieces(group, seeds):
        choices.insert(0, _Segmenter(find_seeds(pieces), pieces.roots, context).run())
    return min(choices, key=lambda choice: choice.time_us(context))


def _worth_storing(group: Group, found: Segmentation, context: Context) -> set[Tensor]:
    """Tensors that several kernels recompute, from more bytes than storing and loading them would move."""
    if len(found.segments) < 2:
        return set()
    size = lambda tensor: context.estimate(tensor.nbytes)
    kernels: dict[Tensor, set[Segment]] = defaultdict(set)
    seeds = {seed.tensor: segment for segment in found.segments for seed in segment.seeds}
    for tensor in reversed(group.tensors):
        for operand in tensor.reads:
            kernels[operand] |= {seeds[tensor]} if tensor in seeds else kernels[tensor]
    leaves: dict[Tensor, set[Tensor]] = {}
    gains: dict[Tensor, int] = {}
    for tensor in group.tensors:
        if tensor not in seeds:
            leaves[tensor] = set().union(*(leaves.get(operand, {operand}) for operand in tensor.reads))
            readers = len(kernels[tensor])
            gains[tensor] = (readers - 1) * sum(map(size, leaves[tensor])) - readers * size(tensor)
    chosen: set[Tensor] = set()
    covered: set[Tensor] = set()
    for tensor in sorted(gains, key=gains.__getitem__, reverse=True):
        if gains[tensor] > 0 and kernels[tensor] and not leaves[tensor] <= covered:
            chosen.add(tensor)
            covered |= leaves[tensor]
    return chosen


class _Segmenter:
    def __init__(self, seeds: list[Seed], roots: Collection[Tensor], context: Context) -> None:
        self.roots, self.context, self.found = roots, context, Segmentation()
        self.readers: dict[Tensor, list[Seed]] = defaultdict(list)
        self.seeds: list[Seed] = []
        for seed in reversed(seeds):  # folded guards can leave a seed with no reader
            if seed.tensor in roots or seed.tensor in self.readers:
                self.seeds.append(seed)
                for tensor in dict.fromkeys(load.tensor for load in seed.loads):
                    self.readers[tensor].append(seed)
        self.seeds.reverse()
        self.rank = {seed: number for number, seed in enumerate(self.seeds)}

        self.order = networkx.DiGraph()  # which seed must be computed before which
        self.affinity = networkx.Graph()  # the bytes that two seeds in one kernel would not move
        self.order.add_nodes_from(self.seeds)
        self.affinity.add_nodes_from(self.seeds)
        self._connect()
        self.segment_of: dict[Seed, Segment] = {}

    def _connect(self) -> None:
        size = lambda tensor: self.context.estimate(tensor.nbytes)
        writers: dict[Tensor, Seed] = {}
        for seed in self.seeds:
            for reader in self.readers.get(seed.tensor, ()):
                self.order.add_edge(seed, reader)
                # An epilogue goes first to the reduction that it finishes, where it is computed once per row.
                epilogue = seed.tensor.reduced_axes and reader.volume == product(seed.tensor.shape)
                self._attract(
                    seed, reader, EPILOGUE if epilogue and not reader.tensor.reduced_axes else 2 * size(seed.tensor)
                )
            if (storage := seed.tensor.storage).body is None:
                earlier = [*self.readers.get(storage, ()), *([writers[storage]] if storage in writers else [])]
                self.order.add_edges_from((other, seed) for other in earlier)
                writers[storage] = seed
        largest = {seed: max(size(t) for t in (seed.tensor, *(x.tensor for x in seed.loads))) for seed in self.seeds}
        for tensor, readers in self.readers.items():
            readers = [seed for seed in readers if 16 * size(tensor) >= largest[seed]]
            for number, seed in enumerate(readers):
                for sibling in readers[number + 1 : number + 1 + NEIGHBOURS]:
                    self._attract(seed, sibling, size(tensor))

    def _attract(self, first: Seed, second: Seed, nbytes: int) -> None:
        already = self.affinity.get_edge_data(first, second, {"nbytes": 0})["nbytes"]
        self.affinity.add_edge(first, second, nbytes=already + nbytes)

    def run(self) -> Segmentation:
        parts = [sorted(part, key=self.rank.__getitem__) for part in networkx.connected_components(self.affinity)]
        self.reach = Reachability(self.order, self.rank)
        for part in parts:
            if not self._take_whole(part):
                self._merge_greedily(part)

        segments = networkx.DiGraph()
        segments.add_nodes_from(self.segment_of.values())
        edges = ((self.segment_of[a], self.segment_of[b]) for a, b in self.order.edges)
        segments.add_edges_from((a, b) for a, b in edges if a is not b)
        first_seed = lambda segment: self.rank[segment.seeds[0]]
        self.found.segments = list(networkx.lexicographical_topological_sort(segments, first_seed))
        return self.found

    def _build(self, seeds: Sequence[Seed]) -> Segment:
        if len(seeds) > MOST_SEEDS:
            raise Refusal(f"one kernel would have more than {MOST_SEEDS} results and reductions")
        inside = set(seeds)
        stored = {s.tensor for s in seeds if s.tensor in self.roots or not inside.issuperset(self.readers[s.tensor])}
        fusion = fuse(seeds, stored)
        tensors = stored.union(load.tensor for seed in seeds for load in seed.loads)
        widest = max(len(seed.loads) for seed in seeds)  # a wide cat may still take an epilogue
        if len(seeds) > 1 and (len(fusion.nodes) > MOST_NODES + 16 * widest or len(tensors) > MOST_TENSORS + widest):
            raise Refusal("one kernel would be too large for its registers")
        nests = registry.schedule(fusion, self.context)
        return Segment(list(seeds), nests, cost.time_us(nests, self.context.target, self.context.example))

    def _adopt(self, segment: Segment) -> None:
        self.segment_of.update(dict.fromkeys(segment.seeds, segment))
        self.reach.contract(segment.seeds)

    def _take_whole(self, part: list[Seed]) -> bool:
        if len(part) == 1:
            return False
        target, example = self.context.target, self.context.example
        try:
            if self.reach.between(part):
                raise Refusal("a write to an input must wait for a kernel that waits for it")
            whole = self._build(part)
            traffic = sum(cost.bytes_moved(nest, example) for nest in whole.nests) / target.bytes_per_us
            if whole.time_us > 1.5 * traffic + 2 * len(whole.nests) * target.launch_us:
                raise Refusal("as one kernel it would be bound by repeated arithmetic or scattered accesses")
        except Refusal as refusal:
            self.found.refusals.append(str(refusal))
            return False
        self._adopt(whole)
        return True

    def _merge_greedily(self, part: list[Seed]) -> None:
        queue: list[tuple[int, int, Segment, Segment]] = []
        ticket = itertools.count()
        refused: list[tuple[Segment, Segment, str]] = []

        def offer(segment: Segment) -> None:
            self._adopt(segment)
            savings: dict[Segment, int] = defaultdict(int)
            for seed in segment.seeds:
                for other, edge in self.affinity[seed].items():
                    if (neighbour := self.segment_of.get(other, segment)) is not segment:
                        savings[neighbour] = max(savings[neighbour], edge["nbytes"])
            for neighbour, nbytes in savings.items():
                heapq.heappush(queue, (-nbytes, next(ticket), neighbour, segment))

        for seed in part:
            try:
                offer(self._build([seed]))
            except Refusal as refusal:
                raise CompilerBug(f"{seed.tensor} alone cannot be scheduled: {refusal}") from refusal
        while queue:
            *_, first, second = heapq.heappop(queue)
            if self._current(first, second):
                try:
                    offer(self._merged(first, second))
                except Refusal as refusal:
                    refused.append((first, second, str(refusal)))
        cuts = [self._cut(a, b, why) for a, b, why in refused if self._current(a, b)]
        self.found.cuts += cuts
        if not cuts and len(part) > 1:
            self.found.refusals.pop()

    def _cut(self, first: Segment, second: Segment, reason: str) -> Cut:
        first, second = sorted((first, second), key=lambda segment: self.rank[segment.seeds[-1]])
        earlier, later = (cost.bytes_by_tensor(segment.nests, self.context.example) for segment in (first, second))
        passed = [tensor for kind, tensor in earlier if kind is Store and later[Load, tensor]]
        nbytes = sum(later[Load, tensor] + earlier[Store, tensor] * (tensor not in self.roots) for tensor in passed)
        nbytes += (earlier & later).total()
        last = next((seed for seed in reversed(first.seeds) if seed.tensor in passed), first.seeds[-1])
        reader = next((seed for seed in second.seeds if seed in self.readers[last.tensor]), second.seeds[-1])
        return Cut((last.tensor, reader.tensor), reason, nbytes)

    def _current(self, *segments: Segment) -> bool:
        return all(self.segment_of[segment.seeds[0]] is segment for segment in segments)

    def _merged(self, first: Segment, second: Segment) -> Segment:
        """Two segments as one, together with any that must run between them."""
        between = self.reach.between(first.seeds + second.seeds)
        parts = dict.fromkeys([first, second, *(self.segment_of.get(seed) for seed in between)])
        segments = [part for part in parts if part is not None]
        try:
            if len(segments) < len(parts):
                raise Refusal("it shares no tensor with them")
            merged = self._build(sorted((seed for part in segments for seed in part.seeds), key=self.rank.__getitem__))
        except Refusal as refusal:
            raise Refusal(f"another kernel must run between them, and {refusal}") if between else refusal from None
        if merged.time_us >= (apart := sum(part.time_us for part in segments)):
            raise Refusal(f"together they would take {merged.time_us:.1f} us, and apart {apart:.1f} us")
        return merged
