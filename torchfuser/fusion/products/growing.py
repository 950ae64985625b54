"""Proposes regions around a product: what follows it, the products beside it, and what computes its operands.

What follows is moved into the region, which stands where its last member stood. What comes before is copied.
"""

from collections.abc import Collection, Iterator

from torchfuser.fusion import holding
from torchfuser.fusion.partition import Region
from torchfuser.fusion.products.flow import Flow, needs_own_scheduler, writes_of
from torchfuser.fusion.products.prologue import Prologue
from torchfuser.fusion.seeds import loads_of
from torchfuser.ir.expr import COMPARISONS, Apply, Load, is_widened
from torchfuser.ir.index import Lookup
from torchfuser.ir.node import nodes_of
from torchfuser.ir.tensor import NARROW, WIDER, Call, Tensor

WINDOW = 200  # steps that are looked at after a product, which keeps planning linear
MOST_PRODUCTS = 6  # that start a region
MOST_DEPTH = 8  # reductions and products that follow one another in it
LONGER = 8  # times the keys that the queries of attention may be, if it has no batch

Depths = dict[Tensor, int]  # for each member, the reductions and products on the way to it


def proposals(flow: Flow, first: Tensor) -> Iterator[Region]:
    """The last is the product alone."""
    seen = set()
    for following in _member_sets(flow, first):
        for copies, moved in Prologue(flow, following).choices():
            if (key := frozenset(following | copies)) not in seen and not _holds_much(flow, key):
                seen.add(key)
                outside = lambda t, inside=following: t in flow.returned or not inside.issuperset(flow.users[t])
                roots = {t for t in following if t.destination or outside(t) or not flow.users[t]}
                yield Region(flow.in_order(key), roots | moved, flow.in_order(following | moved))


def _holds_much(flow: Flow, tensors: frozenset[Tensor]) -> bool:
    """One region with the running sum over a loop's chunks would keep them all until the last."""
    read = {operand for tensor in tensors if not flow.is_product(tensor) for operand in tensor.reads}
    held = flow.nbytes(operand for operand in read - tensors if operand in flow.place)
    return held > holding.MOST_HELD * max(flow.nbytes([tensor]) for tensor in tensors) + holding.NEGLIGIBLE_BYTES


def holds_scores(region: Region, flow: Flow) -> bool:
    """Whether a narrow product's result goes into another product, with nothing like it stored on the way.

    A chain of layers does that too, but has neither a batch of matrices nor a reduction.
    """
    first, *others = (tensor for tensor in region.members if flow.is_product(tensor))
    batch, _, inner, _ = map(flow.context.estimate, flow.product_of(first).sizes)
    is_large = lambda tensor: WIDER * flow.elements(tensor) >= flow.elements(first)
    scores = {first}
    for tensor in region.members:
        if tensor in flow.place and tensor not in others and is_large(tensor) and not scores.isdisjoint(tensor.reads):
            scores.add(tensor)
    # Such as the mask of a dropout, which another kernel would have to store.
    elementwise = [tensor for tensor in region.tensors if tensor in flow.place and not flow.is_product(tensor)]
    beside = {operand for tensor in elementwise for operand in tensor.reads if operand.shape[-2:] == first.shape[-2:]}
    stored = scores & region.roots | {
        tensor for tensor in beside.intersection(region.reads) if tensor.body is not None and is_large(tensor)
    }
    has_reduction = any(tensor.reduced_axes and tensor in flow.place for tensor in region.members)
    goes_on = any(not scores.isdisjoint(flow.reads(other)) for other in others)
    return inner <= NARROW and (has_reduction or batch > 1) and goes_on and not stored


def _member_sets(flow: Flow, first: Tensor) -> Iterator[set[Tensor]]:
    following = flow.steps[flow.place[first] : flow.place[first] + WINDOW]
    siblings = [step for step in following if isinstance(step, Tensor) and _are_siblings(flow, first, step)]
    for starts in dict.fromkeys([tuple(siblings[:MOST_PRODUCTS]), (first,)]):
        depths = _with_partners(flow, list(starts))
        fewest_bytes, products = float("inf"), 0
        for most in range(max(depths.values()) + 1):
            members = _trimmed(flow, [tensor for tensor, depth in depths.items() if depth <= most], starts)
            if most and _gains_nothing_by_depth(flow, first, members, depths):
                continue
            stored = flow.nbytes(tensor for tensor in members if not members.issuperset(flow.users[tensor]))
            if stored < fewest_bytes or sum(map(flow.is_product, members)) > products:
                fewest_bytes, products = min(stored, fewest_bytes), sum(map(flow.is_product, members))
                yield members
                if products > 2:  # an epilogue that reads a result at two places, as a rotation does, may repeat all
                    yield _up_to_last_products(flow, members)
    yield {first}


def _gains_nothing_by_depth(flow: Flow, first: Tensor, members: set[Tensor], depths: Depths) -> bool:
    """A chain whose first result is stored anyway, or a wide product that a norm would need twice."""
    is_stored = lambda tensor: tensor in flow.returned or not members.issuperset(flow.users[tensor])
    stores_late = any(depths[t] and is_stored(t) and flow.elements(t) >= flow.elements(first) for t in members)
    is_wide = flow.context.estimate(flow.product_of(first).sizes[2]) > NARROW
    goes_on = any(depths[tensor] and flow.is_product(tensor) for tensor in members)
    return (is_stored(first) and goes_on) or (stores_late and is_wide and not goes_on)


def _up_to_last_products(flow: Flow, members: set[Tensor]) -> set[Tensor]:
    kept: set[Tensor] = set()
    for tensor in sorted(members, key=flow.place.__getitem__, reverse=True):
        if flow.is_product(tensor) or not kept.isdisjoint(flow.users[tensor]):
            kept.add(tensor)
    return kept


def _are_siblings(flow: Flow, first: Tensor, other: Tensor) -> bool:
    if other not in flow.open:
        return False
    ours, theirs = flow.product_of(first), flow.product_of(other)
    return any(a == b for a, b in zip(ours.operands, theirs.operands))


def _with_partners(flow: Flow, starts: list[Tensor]) -> Depths:
    """A partner is a product whose result meets ours element by element, as a gate's does."""
    while True:
        depths = _following(flow, starts)
        size = flow.elements(starts[0])
        pending, seen = list(depths), set(depths)
        partners = []
        while pending and len(seen) < WINDOW:
            for operand in flow.reads(pending.pop()):
                if operand not in seen and size / WIDER <= flow.elements(operand) <= size * WIDER:
                    seen.add(operand)
                    if operand in flow.open and operand not in starts:
                        partners.append(operand)
                    elif flow.is_formula(operand):
                        pending.append(operand)
        if not partners or len(starts) + len(partners) > MOST_PRODUCTS:
            return depths
        starts += partners


def _following(flow: Flow, starts: list[Tensor]) -> Depths:
    """It ends at the first step that the members could not be moved past."""
    widest = max(map(flow.elements, starts))
    goes_deep = _is_worth_following(flow, starts[0])
    depths: Depths = {}
    waiting: set[Tensor] = set()  # for members, but no members themselves
    read: set[Tensor] = set()  # by either
    written: set[Tensor] = set()
    begin = flow.place[starts[0]]
    for step in flow.steps[begin : begin + WINDOW]:
        operands = flow.reads(step)
        members = [operand for operand in operands if operand in depths]
        waits = not waiting.isdisjoint([*operands, *writes_of(step)])
        if not written.isdisjoint(operands) or (isinstance(step, Call) and (step.mutates or step.bindings)):
            break
        if isinstance(step, Call) or not (flow.is_formula(step) or step in flow.open):
            if members or waits or writes_of(step):
                break
            continue
        depth = max((depths[member] for member in members), default=0)
        if not members:
            joins = step in starts
        elif step in flow.open or step.reduced_axes:
            depth += 1
            joins = (
                goes_deep and depth <= MOST_DEPTH and (step not in flow.open or _continues(flow, starts, step, members))
            )
        else:
            is_small = flow.elements(step) <= WIDER * widest
            joins = is_small and _reads_in_place(step, members) and not compares(step, members)
        if joins and not waits and not (step.destination and step.storage in read | written):
            depths[step] = depth
            widest = max(widest, flow.elements(step)) if step in flow.open else widest
            written.update(writes_of(step))
        elif (step.destination and step.storage in read | written) or (step in flow.open and (members or waits)):
            break
        elif members or waits:
            waiting.update([step, *writes_of(step)])
        else:
            continue
        read.update(operands)
    return depths


def _is_worth_following(flow: Flow, result: Tensor) -> bool:
    """Whether reductions and products of its result could share its kernel to some gain."""
    product = flow.product_of(result)
    is_narrow = flow.context.estimate(product.sizes[2]) <= NARROW
    return is_narrow or flow.nbytes([result]) > flow.nbytes(view.tensor for view in product.operands)


def _continues(flow: Flow, starts: list[Tensor], result: Tensor, members: Collection[Tensor]) -> bool:
    """Whether a later product makes so few sums of each row or column of a member that registers can hold them.

    It must be of the same matrices, or of the heads that were grouped in them. Else a projection would take a part of
    the attention after it. And it may not be the gradient of a layer's weight, which sums over far more rows than
    any row of a member is long.
    """
    product = flow.product_of(result)
    batch, rows, inner, columns = map(flow.context.estimate, product.sizes)
    first_batch, _, first_inner, keys = map(flow.context.estimate, flow.product_of(starts[0]).sizes)
    left, right = (view.tensor in members for view in product.operands)
    is_narrow = (left and columns <= NARROW) or (right and rows <= NARROW)
    if batch > 1 and product.sizes == flow.product_of(starts[0]).sizes and keys > 2 * first_inner:
        return True  # the gradient of the scores, after a checkpoint has computed the attention again
    is_by_head = batch > first_batch and left and rows == keys > first_inner
    return is_narrow and (batch == first_batch or is_by_head) and (batch > 1 or inner <= LONGER * max(keys, NARROW))


def _reads_in_place(step: Tensor, members: Collection[Tensor]) -> bool:
    gathered = any(load.tensor in members and nodes_of(Lookup, [load.offset]) for load in loads_of(step))
    return not gathered and not needs_own_scheduler(step) and not step.undefined


def compares(step: Tensor, members: Collection[Tensor]) -> bool:
    """Two floats of the region, such as a score and its row's maximum. Computed twice, a score may differ in a bit."""
    is_ours = lambda side: side.dtype.is_floating_point and any(x.tensor in members for x in nodes_of(Load, [side]))
    pairs = [node.args for node in step.nodes if isinstance(node, Apply) and node.op in COMPARISONS]
    return any(left is not right and is_ours(left) and is_ours(right) for left, right in pairs)


def _trimmed(flow: Flow, ordered: list[Tensor], starts: Collection[Tensor]) -> set[Tensor]:
    """Without the last members that only make more to store, such as a cast to float32 before a norm."""
    members = set(ordered)
    is_needed = lambda t: (
        t in starts or t.destination or t in flow.returned or not all(map(flow.is_formula, flow.users[t]))
    )
    least: dict[Tensor, int] = {}  # the fewest bytes that each can be computed from
    shrinks = set()
    for tensor in ordered:
        own, operands = flow.nbytes([tensor]), [least[operand] for operand in flow.reads(tensor) if operand in members]
        if flow.is_product(tensor) or own <= sum(operands):
            shrinks.add(tensor)
        least[tensor] = own if tensor in shrinks else sum(operands)
    widened: set[Tensor] = set()  # casts from 16 bits, and their copies
    for tensor in ordered:
        is_copy = isinstance(tensor.body, Load) and tensor.body.tensor in widened
        if not flow.is_product(tensor) and tensor.body is not None and (is_copy or is_widened(tensor.body)):
            widened.add(tensor)
    for tensor in reversed(ordered):
        # A later product must see that its operand is widened, to take it on tensor cores.
        is_free = not tensor.destination and tensor not in flow.returned and members.isdisjoint(flow.users[tensor])
        if tensor in widened and is_free and not any(isinstance(user, Call) for user in flow.users[tensor]):
            members.remove(tensor)
            continue
        if is_needed(tensor) or flow.is_product(tensor) or not members.isdisjoint(flow.users[tensor]):
            continue
        others = members - {tensor}
        operands_inside = [operand for operand in flow.reads(tensor) if operand in members]
        stored_anyway = all(any(u is not tensor and u not in others for u in flow.users[t]) for t in operands_inside)
        if tensor not in shrinks or stored_anyway:
            members.remove(tensor)
    return members
