"""A product in parts: each program sums a share of the terms, and the norm that follows adds the shares up.

A product with few results cannot fill the GPU unless its sums are split, and a split needs a second launch. Where a
reduction reads the result, that launch is there anyway. And a part that is one head's share of the terms needs only
that head, so the projection after attention can run in attention's own kernel.

The parts are float32 and are added in a fixed order, so the result still has its one rounding.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce as fold
from math import log

from torchfuser.fusion.partition import Group, Region
from torchfuser.fusion.products.flow import FEW_ROWS, Flow
from torchfuser.fusion.products.growing import WINDOW
from torchfuser.ir.expr import Expr, Reduce, reduce
from torchfuser.ir.index import ZERO
from torchfuser.ir.node import Rewriter
from torchfuser.ir.sizes import ceil_div, product
from torchfuser.ir.tensor import Call, Product, Tensor, coordinates_of

MOST_PARTS = 16  # each is one more load in the kernel that adds them up
TERMS_PER_STEP = 64  # of a tile's loop, which should divide a part
USUAL_TILE = 64, 128
TRIED_COUNTS = 2


@dataclass(frozen=True)
class InParts:
    result: Tensor
    count: int
    whole: Region  # the product alone, with the copies that it needs
    region: Region  # what runs in its place
    product: Product  # whose sums are the parts
    before: Region | None  # which is then a piece of `region`

    def adding_up(self) -> Group:
        """The least that the next kernel does for it."""
        total = replace(self.result, body=self.product.body)
        return Group([total], {total})


def ways_in_parts(flow: Flow, result: Tensor, proposed: Region, before: Region | None) -> Iterator[InParts]:
    """`before` is the last region that was settled."""
    inner = flow.product_of(result).sizes[2]
    others = [tensor for tensor in proposed.members if tensor in flow.place and tensor is not result]
    has_company = any(flow.is_product(tensor) or tensor.reduced_axes for tensor in others)
    # The norm after few rows may join the next product, and so have no launch.
    if type(inner) is not int or has_company or flow.has_few_rows(result) or not _goes_into_reduction(flow, result):
        return
    whole = _alone(flow, result, proposed)
    for count in _counts_that_fill(flow, result, inner):
        yield _in_parts(flow, result, whole, count, None)
    if before and _may_join(flow, before, whole):
        last = next(tensor for tensor in reversed(before.members) if flow.is_product(tensor))
        head = flow.product_of(last).sizes[3]
        if type(head) is int and inner % head == 0 and 1 < inner // head <= MOST_PARTS:
            yield _in_parts(flow, result, whole, inner // head, before)


def _goes_into_reduction(flow: Flow, result: Tensor) -> bool:
    reached = {result}
    for step in flow.steps[flow.place[result] + 1 : flow.place[result] + WINDOW]:
        if reached.isdisjoint(flow.reads(step)):
            continue
        if not isinstance(step, Tensor) or not flow.is_formula(step) or flow.elements(step) > flow.elements(result):
            return False
        if step.reduced_axes:  # one with few results would be split, and take a second launch
            return flow.elements(step) > FEW_ROWS
        reached.add(step)
    return False


def _alone(flow: Flow, result: Tensor, proposed: Region) -> Region:
    members = flow.in_order([result])
    needed = set(members)
    for tensor in reversed(proposed.tensors):
        if tensor in needed and tensor is not result:  # a bias is left to the next kernel
            needed.update(tensor.reads)
    return Region([tensor for tensor in proposed.tensors if tensor in needed], {result}, members)


def _counts_that_fill(flow: Flow, result: Tensor, inner: int) -> list[int]:
    """Those that come nearest to a program for every second SM."""
    batch, rows, _, columns = map(flow.context.estimate, flow.product_of(result).sizes)
    wanted = flow.context.target.sms / (batch * ceil_div(rows, USUAL_TILE[0]) * ceil_div(columns, USUAL_TILE[1]))
    if wanted <= 1:
        return []
    most = min(max(int(wanted), 2), MOST_PARTS)
    counts = [count for count in range(2, most + 1) if inner % (count * TERMS_PER_STEP) == 0]
    return sorted(counts, key=lambda count: abs(log(2 * count / wanted)))[:TRIED_COUNTS]


def _may_join(flow: Flow, before: Region, whole: Region) -> bool:
    """Only the product's sums read that region's one result, and all else that they need is there when it runs."""
    operand, *more = before.roots
    if more or operand not in flow.place or operand not in whole.reads or operand in flow.returned:
        return False
    result = whole.members[-1]
    between = flow.steps[flow.place[operand] : flow.place[result]]
    return (
        set(flow.users[operand]) == {result}
        and operand not in result.reads
        and not any(isinstance(step, Call) for step in between)
        and flow.written.isdisjoint(whole.reads)
        and all(tensor is operand or tensor not in flow.place for tensor in whole.reads)
    )


def _in_parts(flow: Flow, result: Tensor, whole: Region, count: int, before: Region | None) -> InParts:
    uncut = flow.product_of(result)
    sums = uncut.sums
    assert sums is not None and isinstance(sums.body, Reduce)
    (terms,) = sums.body.over
    length = terms.extent // count
    *at, part, term = coordinates_of((*result.shape, count, length))
    body = reduce("sum", term.axes, Rewriter({terms: part * length + term})(sums.body.value))
    shape, strides = (*result.shape, count, 1), (*sums.strides[:-1], product(result.shape), 1)
    parts = replace(sums, name=f"{result.name}__parts", shape=shape, strides=strides, body=body)
    total = fold(Expr.__add__, [parts.view.at([*at, ZERO + number, ZERO]) for number in range(count)])
    cut = replace(uncut, sums=parts, body=Rewriter({sums.view.at([*at, ZERO]): total})(uncut.body))

    copies = [tensor for tensor in whole.tensors if tensor not in whole.members]
    earlier = before or Region()
    region = Region(list(dict.fromkeys([*earlier.tensors, *copies, parts])), {parts}, [*earlier.members, parts])
    return InParts(result, count, whole, region, cut, before)
