"""Splits a graph into fusion groups: the tensors that are computed between two calls.

Calls keep their traced order. Slot s is the gap after s calls, and every computed tensor gets one.
Within a group, an input is read only before it is written. Where the graph reads it afterwards, with
no call in between, a barrier takes the place of one.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import networkx

from torchfuser.fusion import holding
from torchfuser.ir.expr import Load
from torchfuser.ir.sizes import magnitude
from torchfuser.ir.target import Example
from torchfuser.ir.tensor import Call, Graph, Tensor
from torchfuser.nest.cost import elements_touched, is_costly

MOST_COPIED = 8  # tensors in a producer that is still cheap enough to recompute in another group
COUNTER_BYTES = 512  # a number for each sequence of a batch
SIBLING_SHARE = 1 / 4  # of a cluster's largest tensor. Sharing a smaller operand is no reason to move it


@dataclass(eq=False)
class Group:
    tensors: list[Tensor] = field(default_factory=list)  # in traced order, copies of cheap producers included
    roots: set[Tensor] = field(default_factory=set)  # those that must end up in memory


@dataclass(eq=False)
class Region(Group):
    """Generated products with their neighbours. Among the other steps it has a fixed place, as a call does."""

    members: list[Tensor] = field(default_factory=list)  # the tensors that are not copies, which are consecutive steps
    reason: str = ""  # why it is not left to the library
    tile_rank: int = 0  # of its tiles by their estimates, which only a measurement moves from the best
    segmented: tuple[Any, Any] | None = None  # a context, and its kernels there, which choosing it has already found
    mutates = False
    bindings = ()

    @cached_property
    def reads(self) -> list[Tensor]:
        own = set(self.tensors)
        operands = (operand for tensor in self.tensors for operand in tensor.reads if operand not in own)
        return list(dict.fromkeys([*operands, *self.overwrites]))

    @property
    def results(self) -> list[tuple[str, Tensor]]:
        return [("", tensor) for tensor in self.members if tensor in self.roots and not tensor.destination]

    @property
    def overwrites(self) -> list[Tensor]:
        return [tensor.storage for tensor in self.members if tensor.destination]


Step: TypeAlias = Tensor | Call | Region


def partition(graph: Graph, regions: Sequence[Region] = ()) -> list[Group | Call]:
    region_of = {tensor: region for region in regions for tensor in region.members}
    steps: list[Step] = [region_of.get(step, step) if isinstance(step, Tensor) else step for step in graph.steps]
    return _Partition(graph, list(dict.fromkeys(steps))).steps()


def live_tensors(steps: Sequence[Step], required: Collection[Tensor]) -> set[Tensor]:
    live = set(required)
    for step in reversed(steps):
        if step in live or not isinstance(step, Tensor) or step.destination:
            live.update(step.reads, [step] if isinstance(step, Tensor) else [])
    return live


def _nbytes(tensor: Tensor) -> int:
    return magnitude(tensor.nbytes)


class _Partition:
    def __init__(self, graph: Graph, steps: Sequence[Step]) -> None:
        calls = [step for step in steps if not isinstance(step, Tensor)]
        self.required = {*graph.returned, *(tensor for call in calls for tensor in call.reads)}
        self.required |= {step for step in steps if isinstance(step, Tensor) and step.destination}
        live = live_tensors(steps, self.required)
        self.tensors = [step for step in steps if isinstance(step, Tensor) and step in live]
        self.computed = set(self.tensors)
        self.mutated = {tensor.storage for tensor in self.tensors if tensor.destination}
        self.mutated |= {tensor for call in calls if call.mutates for tensor in call.reads}
        self.mutated |= {tensor for call in calls for tensor in call.overwrites}

        self.calls: list[Call | Region | None] = []  # None is a barrier
        self.slot: dict[Tensor, int] = {}
        self.earliest: dict[Tensor, int] = {}  # limits that calls set
        self.latest: dict[Tensor, int] = {}
        self.before: dict[Tensor, list[Tensor]] = {}  # order among computed tensors
        self.after: dict[Tensor, list[Tensor]] = defaultdict(list)
        self.traced: dict[int, list[Tensor]] = defaultdict(list)  # the tensors that eager computes in each slot
        self.example = Example(graph.examples)
        self._find_limits(steps, live)
        self.cheap = self._cheap_producers()
        unhurried = self._assign_slots()
        self._join_siblings(unhurried)
        self._put_off_counters(unhurried, set(graph.inputs))
        self._release_memory(graph)
        self._join_earlier_groups()

    def _size(self, tensor: Tensor) -> int:
        return self.example.estimate(tensor.nbytes)

    def _find_limits(self, steps: Sequence[Step], live: set[Tensor]) -> None:
        ready: dict[Tensor, int] = {}  # the slot from which a call's result, or a written value, can be read
        readers: dict[Tensor, list[Tensor]] = defaultdict(list)
        last_call_on: dict[Tensor, int] = {}
        unread: dict[Tensor, tuple[Tensor, int]] = {}  # each input's last write, and the calls traced before it
        calls, fence, fenced = self.calls, 0, 0

        def finish_writes(memory: list[Tensor]) -> None:
            """Before the latest call."""
            for tensor in memory:
                self.latest.setdefault(unread.pop(tensor)[0], len(calls) - 1)
                ready[tensor] = len(calls)

        for step in steps:
            if not isinstance(step, Tensor):
                for tensor in step.reads:
                    self.latest.setdefault(tensor, len(calls))
                    last_call_on[tensor] = len(calls) + 1
                if step.mutates:  # nothing crosses a write that we cannot see into
                    for tensor in list(self.before)[fenced:]:
                        self.latest.setdefault(tensor, len(calls))
                    fenced = len(self.before)
                for memory in step.overwrites:
                    for tensor in readers.pop(memory, ()):
                        self.latest.setdefault(tensor, len(calls))
                    ready[memory] = len(calls) + 1
                calls.append(step)
                finish_writes([tensor for tensor in step.reads if tensor in unread])
                fence = len(calls) if step.mutates or step.bindings else fence
                ready.update((tensor, len(calls)) for _, tensor in step.results)
            elif step in live:
                touched = dict.fromkeys([*step.reads, step.storage])
                written = [tensor for tensor in touched if tensor in unread]
                if any(unread[tensor][1] == len(calls) for tensor in written):
                    calls.append(None)
                finish_writes(written)
                self.traced[len(calls)].append(step)
                self.earliest[step] = max([fence, *(ready.get(tensor, 0) for tensor in touched)])
                self.before[step] = [tensor for tensor in step.reads if tensor in self.computed]
                for tensor in self.mutated.intersection(step.reads):
                    readers[tensor].append(step)
                if step.destination:
                    self.earliest[step] = max(self.earliest[step], last_call_on.get(step.storage, 0))
                    self.before[step] += [reader for reader in readers.pop(step.storage, ()) if reader is not step]
                    unread[step.storage] = step, len(calls)
                for tensor in self.before[step]:
                    self.after[tensor].append(step)

    def _assign_slots(self) -> set[Tensor]:
        """What a call waits for is computed just before it, and so fuses with all that it can.

        The rest (outputs, saved values, mutations) is computed as soon as its operands are, while they
        are still in registers. Returns the tensors that no call waits for.
        """
        slot = self.slot
        for tensor in reversed(self.tensors):
            deadlines = [slot[user] for user in self.after[tensor] if user in slot]
            if deadlines or tensor in self.latest:
                slot[tensor] = min([*deadlines, self.latest.get(tensor, len(self.calls))])
        unhurried = [tensor for tensor in self.tensors if tensor not in slot]
        for tensor in unhurried:
            slot[tensor] = max([self.earliest[tensor], *(slot[operand] for operand in self.before[tensor])])
        for tensor in reversed(unhurried):
            # An output that its users would recompute anyway (a mask, a cast) need not pull them apart.
            if self.after[tensor] and (tensor not in self.required or not self.before[tensor]):
                slot[tensor] = min(slot[user] for user in self.after[tensor])
        return set(unhurried)

    def _join_siblings(self, unhurried: set[Tensor]) -> None:
        """Move clusters that read the same large tensor into one slot, where their order allows it."""
        clusters = networkx.utils.UnionFind(self.tensors)
        for tensor in self.tensors:
            clusters.union(tensor, *(t for t in self.before[tensor] if self.slot[t] == self.slot[tensor]))
        members: dict[Tensor, list[Tensor]] = defaultdict(list)
        for tensor in self.tensors:
            members[clusters[tensor]].append(tensor)
        largest = {leader: max(map(_nbytes, cluster)) for leader, cluster in members.items()}

        brought: dict[Tensor, int] = defaultdict(int)  # the bytes of the results that have been moved into a cluster

        last_reader: dict[Tensor, Tensor] = {}
        for tensor in self.tensors:
            for shared in tensor.reads:
                if _nbytes(shared) < SIBLING_SHARE * largest[clusters[tensor]]:
                    continue
                sibling, last_reader[shared] = last_reader.get(shared, tensor), tensor
                if self.slot[sibling] == self.slot[tensor]:
                    continue
                already = brought[clusters[sibling]] + brought[clusters[tensor]]
                saved = min(self._size(shared), max(map(self._size, members[clusters[tensor]])))
                if already > max((holding.MOST_HELD - 1) * saved, holding.NEGLIGIBLE_BYTES):
                    continue  # every chunk of a loop may read the same tensor
                early, late = (members[clusters[t]] for t in sorted((sibling, tensor), key=self.slot.__getitem__))
                moves = [(late, early), (early, late)]
                for moved, host in reversed(moves) if unhurried.issuperset(early) else moves:
                    if self._may_move(moved, self.slot[host[0]]):
                        self.slot.update(dict.fromkeys(moved, self.slot[host[0]]))
                        size = max(largest[clusters[sibling]], largest[clusters[tensor]])
                        clusters.union(sibling, tensor)
                        members[clusters[tensor]], largest[clusters[tensor]] = host + moved, size
                        brought[clusters[tensor]] = already + sum(map(self._size, self._results_of(moved)))
                        break

    def _put_off_counters(self, unhurried: set[Tensor], inputs: set[Tensor]) -> None:
        """Each layer may add to a number of its own, such as its cache's length. At the end they share one launch."""
        counters: set[Tensor] = set()
        for tensor in self.tensors:
            is_tiny = all(self._size(t) <= COUNTER_BYTES for t in (tensor, *tensor.reads))
            if is_tiny and all(operand in inputs or operand in counters for operand in tensor.reads):
                counters.add(tensor)
        last = max(self.slot.values(), default=0)
        for tensor in reversed(self.tensors):
            if tensor in counters and tensor in unhurried and (tensor.destination or self.after[tensor]):
                self.slot[tensor] = min((self.slot[user] for user in self.after[tensor]), default=last)

    def _results_of(self, tensors: list[Tensor]) -> set[Tensor]:
        """Those that need memory of their own, if just these are computed."""
        inside = set(tensors)
        wanted = {tensor for tensor in tensors if tensor in self.required or not inside.issuperset(self.after[tensor])}
        return {tensor for tensor in wanted if not tensor.destination}

    def _release_memory(self, graph: Graph) -> None:
        """Before each call, compute what eager has computed by then, if putting it off holds much more memory."""
        last_read: dict[Tensor, int] = {}  # the last slot in which eager needs each tensor
        for slot, call in enumerate([*self.calls, None]):
            for tensor in self.traced[slot]:
                last_read |= dict.fromkeys(tensor.reads, slot)
            if call:
                last_read |= dict.fromkeys(call.reads, slot + 1)
        kept = {*graph.returned, *graph.constants, *set(graph.inputs).difference(graph.saved)}

        def held_by(tensor: Tensor) -> set[Tensor]:
            operands = (memory for operand in tensor.reads if operand not in waiting for memory in sources(operand))
            return {memory for memory in operands if memory not in kept and last_read[memory] <= slot}

        def sources(tensor: Tensor) -> list[Tensor]:
            return [leaf for operand in tensor.reads for leaf in sources(operand)] if tensor in self.cheap else [tensor]

        delayed: list[Tensor] = []
        allocated = 0  # since the last look
        for slot, call in enumerate(self.calls):
            delayed += self.traced[slot]
            allocated += sum(map(self._size, self.traced[slot]))
            if allocated > holding.NEGLIGIBLE_BYTES:
                allocated, delayed = 0, [tensor for tensor in delayed if self.slot[tensor] > slot]
                waiting = set(delayed)
                due = holding.overdue(delayed, self.before, held_by, self._results_of(delayed), self._size)
                self.slot |= dict.fromkeys(due, slot)
            if call:
                allocated += sum(self._size(tensor) for _, tensor in call.results)

    def _join_earlier_groups(self) -> None:
        """A small group that need not wait, such as a weight's cast or new layout, shares the launch before it."""
        groups: dict[int, list[Tensor]] = defaultdict(list)
        for tensor in self.tensors:
            groups[self.slot[tensor]].append(tensor)
        host, held = None, 0
        for slot, group in sorted(groups.items()):
            held += sum(map(self._size, self._results_of(group)))
            if host is not None and held <= holding.NEGLIGIBLE_BYTES and self._may_move(group, host):
                self.slot |= dict.fromkeys(group, host)
            else:
                host, held = slot, 0

    def _may_move(self, cluster: list[Tensor], slot: int) -> bool:
        inside = set(cluster)
        return all(
            self.earliest[tensor] <= slot <= self.latest.get(tensor, slot)
            and all(self.slot[operand] <= slot for operand in self.before[tensor] if operand not in inside)
            and all(self.slot[user] >= slot for user in self.after[tensor] if user not in inside)
            for tensor in cluster
        )

    def _cheap_producers(self) -> set[Tensor]:
        """Casts, masks, aranges and the like: recomputing one reads no more than loading it would."""
        cones: dict[Tensor, set[Tensor]] = {}
        for tensor in self.tensors:
            if tensor.reduced_axes or tensor.destination or not self.mutated.isdisjoint(tensor.reads):
                continue
            cone = {tensor}.union(*(cones.get(operand, {operand}) for operand in tensor.reads))
            leaves = [t for t in cone if t is not tensor and t not in cones]
            # Once it is in memory anyway, recomputing it must not put anything else there.
            adds_stores = tensor in self.required and any(t in self.computed and t not in self.required for t in leaves)
            small = len(cone) - len(leaves) <= MOST_COPIED and sum(map(_nbytes, leaves)) <= _nbytes(tensor)
            if small and not adds_stores and not is_costly(tensor) and not self._reads_twice(tensor):
                cones[tensor] = cone
        return set(cones)

    def _reads_twice(self, tensor: Tensor) -> bool:
        """As a window does: its operands are no larger than it is, but their loads are."""
        loads = [node for node in tensor.nodes if isinstance(node, Load)]
        if len(loads) == len(tensor.reads):
            return False
        return sum(elements_touched(load, self.example) * load.dtype.itemsize for load in loads) > self._size(tensor)

    def steps(self) -> list[Group | Call]:
        cheap = self.cheap
        wanted: dict[Tensor, set[int]] = defaultdict(set)  # the slots that compute each tensor
        groups = [Group() for _ in range(len(self.calls) + 1)]
        for tensor in reversed(self.tensors):
            home, slots = self.slot[tensor], wanted[tensor]
            stored = tensor in self.required or (tensor not in cheap and bool(slots - {home}))
            if tensor not in cheap:
                slots &= {home}
            if stored and not tensor.undefined:
                slots.add(home)
                groups[home].roots.add(tensor)
            for slot in slots:
                groups[slot].tensors.append(tensor)
            for operand in tensor.reads:
                wanted[operand] |= slots

        steps: list[Group | Call] = []
        for slot, group in enumerate(groups):
            group.tensors.reverse()
            if group.roots:
                steps.append(group)
            if slot < len(self.calls) and (call := self.calls[slot]):
                steps.append(call)
        return steps
