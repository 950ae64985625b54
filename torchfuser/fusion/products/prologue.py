"""What a region may compute of its operands: dequantising, masks, norms. It gets copies of them."""

import heapq

from torchfuser.fusion.products.flow import Flow, needs_own_scheduler, writes_of
from torchfuser.ir.expr import Apply, Expr, Load
from torchfuser.ir.node import Node
from torchfuser.ir.tensor import Call, Tensor
from torchfuser.nest.cost import is_costly

MOST_COPIED = 64  # tensors


def _only_moves(node: Node) -> bool:
    return not isinstance(node, Expr) or isinstance(node, Load) or (isinstance(node, Apply) and node.op == "cast")


class Prologue:
    def __init__(self, flow: Flow, members: set[Tensor]) -> None:
        self.flow, self.members = flow, members
        self.last = max(map(flow.place.__getitem__, members))

    def choices(self) -> list[tuple[set[Tensor], set[Tensor]]]:
        """All that only the region reads; that of each product's larger operand; and only cheap masks and copies.

        Each comes with those of its tensors that the region must store. That is at most one, such as a residual sum.
        """
        flow = self.flow
        products = [flow.product_of(tensor) for tensor in self.members if flow.is_product(tensor)]
        larger = {max((view.tensor for view in product.operands), key=flow.elements) for product in products}
        operands = {operand for tensor in self.members for operand in flow.reads(tensor)}
        factors = {view.tensor for product in products for view in product.operands}
        least = self._copies(operands - factors, set()).union(*map(self._plain_copies, factors))
        most = self._copies(operands, operands)
        found = [(copies, set[Tensor]()) for copies in (most, self._copies(operands, larger), least)]
        if all(flow.has_few_rows(tensor) for tensor in self.members if flow.is_product(tensor)):
            read = {operand for tensor in most for operand in tensor.reads} | factors
            if shared := [t for t in read - most - larger if self._may_move(t, most)]:
                moved = max(shared, key=lambda tensor: (flow.elements(tensor), flow.place[tensor]))
                copies = self._copies(operands, operands, moved)
                if moved in copies and self._may_move(moved, copies):
                    found.insert(0, (copies, {moved}))
        return found

    def _may_move(self, tensor: Tensor, copies: set[Tensor]) -> bool:
        """Into the region. All that it passes on the way is a formula, and if it depends on it, the region has it."""
        flow = self.flow
        if tensor not in flow.place or not self._may_copy(tensor) or tensor.reduced_axes or tensor.destination:
            return False
        dependent = {tensor}
        for step in flow.steps[flow.place[tensor] + 1 : self.last]:
            if not isinstance(step, Tensor) or not (step in self.members or flow.is_formula(step)):
                return False
            if not dependent.isdisjoint(flow.reads(step)):
                dependent.add(step)
        return dependent - {tensor} <= copies | self.members

    def _plain_copies(self, tensor: Tensor) -> set[Tensor]:
        """Those that only repeat or widen what is in memory, as is done for grouped heads."""
        chain: list[Tensor] = []
        while self._may_copy(tensor) and len(tensor.reads) == 1 and all(map(_only_moves, tensor.nodes)):
            chain.append(tensor)
            (tensor,) = tensor.reads
        return set(chain) if chain and self.flow.nbytes([tensor]) < self.flow.nbytes(chain[:1]) else set()

    def _copies(self, operands: set[Tensor], followed: set[Tensor], moved: Tensor | None = None) -> set[Tensor]:
        flow, copies, followed = self.flow, set[Tensor](), set(followed)
        pending = [(-flow.place[t], id(t), t) for t in operands if t in flow.place]
        heapq.heapify(pending)
        while pending and len(copies) < MOST_COPIED:
            *_, tensor = heapq.heappop(pending)
            if tensor in copies or not self._may_copy(tensor):
                continue
            is_only_ours = all(user in self.members or user in copies for user in flow.users[tensor])
            if tensor is moved or (tensor in followed and is_only_ours and tensor not in flow.returned):
                added = {tensor}
                followed.update(tensor.reads)
            else:
                added = self._cheap_cone(tensor)
            copies |= added
            for operand in {operand for copy in added for operand in copy.reads if operand in flow.place}:
                heapq.heappush(pending, (-flow.place[operand], id(operand), operand))
        return copies

    def _may_copy(self, tensor: Tensor) -> bool:
        """A copy is computed later than eager computes it, so nothing may write its operands in between."""
        flow = self.flow
        if tensor in self.members or not flow.is_formula(tensor) or tensor.undefined or needs_own_scheduler(tensor):
            return False
        between = flow.steps[flow.place[tensor] : self.last + 1] if flow.written else []
        if any(isinstance(step, Call) and step.mutates for step in between):
            return not tensor.reads
        return flow.written.isdisjoint(tensor.reads) or not any(set(writes_of(s)) & set(tensor.reads) for s in between)

    def _cheap_cone(self, tensor: Tensor) -> set[Tensor]:
        """A mask or a cast with all that computes it, if that reads less than loading it would."""
        cone, leaves = [tensor], set()
        for member in cone:
            if member.reduced_axes or is_costly(member) or len(cone) > MOST_COPIED // 2:
                return set()
            for operand in member.reads:
                is_plain = operand in self.flow.place and not operand.reduced_axes and not is_costly(operand)
                if not is_plain or not self._may_copy(operand):
                    leaves.add(operand)
                elif operand not in cone:
                    cone.append(operand)
        return set(cone) if self.flow.nbytes(leaves) < self.flow.nbytes([tensor]) else set()
