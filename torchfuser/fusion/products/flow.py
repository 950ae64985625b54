"""The steps of a graph while its products are decided: their order, their users, and what is settled."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

from torchfuser.fusion.partition import Region, live_tensors
from torchfuser.ir.reasons import Reason
from torchfuser.ir.scan import Collective
from torchfuser.ir.sizes import product
from torchfuser.ir.tensor import Call, Graph, Product, Tensor
from torchfuser.schedulers.context import Context

FEW_ROWS = 16  # up to so many, each program of a product can afford to compute the norm before it


class Flow:
    """An open product is one step, its result. It has its formula until it is given back to the library."""

    def __init__(self, graph: Graph, context: Context) -> None:
        self.graph, self.context = graph, context
        self.returned = set(graph.returned)
        live = live_tensors(graph.steps, self.returned)
        self.steps: list[Tensor | Call] = [step for step in graph.steps if isinstance(step, Call) or step in live]
        self.written = {memory for step in self.steps for memory in writes_of(step)}
        self.calls: dict[Tensor, Call] = {}  # of every product that may be generated, by its result
        for number, step in enumerate(self.steps):
            if isinstance(step, Call) and step.product and (result := step.results[0][1]) not in self.written:
                result.redefine(step.product.body)
                self.steps[number], self.calls[result] = result, step
        self.open = {result for result in self.calls if self.product_of(result).sums}
        self.settled: dict[Tensor, list[Tensor]] = {}  # the members of regions, with all that each region reads
        self.place = {step: number for number, step in enumerate(self.steps)}
        self.users: dict[Tensor, list[Tensor | Call]] = defaultdict(list)
        for step in self.steps:
            for operand in self.reads(step):
                self.users[operand].append(step)

    def product_of(self, result: Tensor) -> Product:
        found = self.calls[result].product
        assert found is not None
        return found

    def reads(self, step: Tensor | Call) -> list[Tensor]:
        if isinstance(step, Call):
            return step.reads
        if step in self.settled:
            return self.settled[step]
        return self.calls[step].reads if step in self.calls else step.reads

    def is_product(self, step: Tensor | Call) -> bool:
        return isinstance(step, Tensor) and step in self.calls and self.product_of(step).sums is not None

    def has_few_rows(self, result: Tensor) -> bool:
        _, rows, _, columns = map(self.context.estimate, self.product_of(result).sizes)
        return min(rows, columns) <= FEW_ROWS

    def is_formula(self, step: Tensor | Call) -> bool:
        """Whether it is free to be computed wherever it is needed."""
        return isinstance(step, Tensor) and step.body is not None and step not in self.settled and step not in self.open

    def elements(self, tensor: Tensor) -> int:
        return self.context.estimate(product(tensor.shape))

    def nbytes(self, tensors: Iterable[Tensor]) -> int:
        return sum(self.context.estimate(tensor.nbytes) for tensor in tensors)

    def in_order(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """With the sums of each product before its result."""
        ordered = []
        for tensor in sorted(tensors, key=self.place.__getitem__):
            if tensor in self.calls and (sums := self.product_of(tensor).sums):
                ordered.append(sums)
            ordered.append(tensor)
        return ordered

    def leave_to_library(self, result: Tensor, reason: str) -> None:
        call = self.calls[result]
        self.calls[result] = replace(call, reason=Reason(f"it is {call.library and call.library.value}, and {reason}"))
        result.redefine(None)
        self.open.discard(result)

    def redefine(self, result: Tensor, product: Product) -> None:
        self.calls[result] = replace(self.calls[result], product=product)
        result.redefine(product.body)

    def settle(self, region: Region) -> None:
        """Its members become consecutive steps where the last of them stands. What waits for them follows."""
        members = [tensor for tensor in region.members if tensor in self.place]
        first, last = self.place[members[0]], self.place[members[-1]]
        reached = set(members)
        before, after = [], []
        for step in self.steps[first : last + 1]:
            if step in reached:
                continue
            if reached.isdisjoint([*self.reads(step), *writes_of(step)]):
                before.append(step)
            else:
                assert isinstance(step, Tensor)
                after.append(step)
                reached.update([step, *writes_of(step)])
        self.steps[first : last + 1] = [*before, *members, *after]
        self.place |= {self.steps[number]: number for number in range(first, last + 1)}
        self.open.difference_update(members)
        self._hand_over_reads(region, members)

    def _hand_over_reads(self, region: Region, members: list[Tensor]) -> None:
        """A region reads what its copies read. Their originals may be left with no user, and then read nothing."""
        copies = [tensor for tensor in region.tensors if tensor in self.place and tensor not in members]
        gone = set(members)
        for copy in reversed(copies):
            self.users[copy] = [user for user in self.users[copy] if user not in gone]
            if not self.users[copy] and copy not in self.returned:
                gone.add(copy)
        for operand in region.reads:
            self.users[operand] = [*(user for user in self.users[operand] if user not in gone), members[0]]
        self.settled |= {tensor: region.reads if tensor in members else [] for tensor in gone}

    def decided(self) -> Graph:
        graph = replace(self.graph, steps=[], definitions=dict(self.graph.definitions))
        for step in self.steps:
            if isinstance(step, Call) or step not in self.calls:
                graph.steps.append(step)
            elif step.body is None:
                graph.steps.append(self.calls[step])
            else:
                graph.steps += self.in_order([step])
                graph.definitions[step] = self.calls[step]
        return graph


def writes_of(step: Tensor | Call) -> list[Tensor]:
    if isinstance(step, Call):
        return step.reads if step.mutates else step.overwrites
    return [step.storage] if step.destination else []


def needs_own_scheduler(tensor: Tensor) -> bool:
    return isinstance(tensor.body, Collective) and not tensor.reduced_axes
