"""What a loop nest costs: the bytes that it moves, and the time that they or its arithmetic take."""

from collections import Counter
from collections.abc import Iterable, Iterator

from torchfuser.ir.expr import Apply, Load
from torchfuser.ir.index import Atom, Axis, Digit, Guarded, Index, Lookup
from torchfuser.ir.nest import LoopNest, Received, Store, Tiling, nodes_in
from torchfuser.ir.node import Node, nodes_of, postorder
from torchfuser.ir.ranged import Ranged, Step
from torchfuser.ir.scan import Scan, Sort
from torchfuser.ir.sizes import ceil_div, last_offset, magnitude, power_of_two_above, product
from torchfuser.ir.target import Example, Target
from torchfuser.ir.tensor import Tensor

# Rough counts of the GPU's instructions for one element.
_ONE_INSTRUCTION = frozenset(
    "add sub mul fma neg abs maximum minimum and or xor not shift_left shift_right eq ne lt le gt ge where cast".split()
) | {"to_tf32"}
_INSTRUCTIONS = {
    "bitcast": 0,
    "spread": 0,
    "fast_exp": 4,
    "fast_exp2": 2,
    "fast_log2": 3,
    "fast_reciprocal": 2,
    "rsqrt": 4,
    "div": 10,
    "random_word": 14,
}
_MATH_FUNCTION = 20  # any other op
_OTHER_NODES = {Scan: 4, Sort: 60, Ranged: 4, Lookup: 24, Load: 1, Received: 1, Digit: 1}
_ROUND, _EXCHANGE = 7, 6  # for each key of a sort, as counted in an H100's code

BROADCAST_SHARE = 1 / 16  # a thread computes a value that is broadcast once for several of its elements
SECTOR_BYTES = 32  # the least that memory transfers
SMALL_TABLE_BYTES = 1024  # such as a code book, which gathers find in the L1 after its first read
MOST_SCATTER_PENALTY = 4.0  # neighbouring programs find the rest of a sector in the L2, so not all of it is lost
# In the time of a launch. Both are guesses, which no GPU has checked.
WAIT_LAUNCHES = 0.5
ZEROING_LAUNCHES = 0.5  # of the counters, before a launch that waits


def instructions(node: Node) -> int:
    if isinstance(node, Apply):
        return 1 if node.op in _ONE_INSTRUCTION else _INSTRUCTIONS.get(node.op, _MATH_FUNCTION)
    if isinstance(node, Scan) and not isinstance(node.op, str):  # a tile's scan joins about twice for each element
        return _OTHER_NODES[Scan] + 2 * sum(map(instructions, postorder([node.op[node.member]])))
    return _OTHER_NODES.get(type(node), 0)


def exchanges_of(length: int, kept: int) -> Iterator[tuple[int, int, int]]:
    """A bitonic network for the greatest keys of a row: each exchange's row length, step, and run (0 if none ascends).

    It sorts runs of `kept` keys, those of the second half in the other direction. The maxima of the two halves
    then hold the greatest keys in bitonic runs, which are sorted in the same way, until one is left.
    """
    steps = lambda run: [run >> shift for shift in range(1, run.bit_length())]
    for run in reversed(steps(kept)[:-1]):
        yield from ((length, step, run) for step in steps(run))
    while length >= kept:
        yield from ((length, step, length // 2 if length > kept else 0) for step in steps(kept))
        length //= 2


def takes_rounds(length: int, count: int) -> bool:
    """Whether one maximum for each key is less work than the network, whose halved rows leave threads as busy."""
    return _ROUND * count <= _EXCHANGE * len(list(exchanges_of(length, power_of_two_above(count))))


def is_costly(tensor: Tensor) -> bool:
    return any(instructions(node) > 1 for node in tensor.nodes)


def elements_touched(access: Load | Store, example: Example) -> int:
    """How many elements an access reads or writes. One that is broadcast counts once, a gathered one each time."""
    offset, estimate = access.offset, example.estimate
    if all(isinstance(atom, Axis) for atom, _ in offset.terms):
        count = float(product(estimate(atom.extent) for atom, _ in offset.terms))
    else:
        spans: dict[Axis, list[tuple[int, int]]] = {}
        count = _collect_spans(offset, example, spans)
        for intervals in spans.values():
            reached = 1
            for low, high in sorted(intervals):
                count *= max(high / max(low, reached), 1) if high > 0 else 0
                reached = max(reached, high)
        is_small_table = isinstance(access, Load) and estimate(access.tensor.nbytes) <= SMALL_TABLE_BYTES
        if nodes_of(Lookup, [offset]) and not is_small_table:
            return round(count)
    tensor = access.tensor
    return round(min(count, 1 + last_offset(map(estimate, tensor.shape), map(estimate, tensor.strides))))


def usual_steps(step: Step, example: Example) -> float:
    return example.estimate(step.terms) / max(example.estimate(step.ranges), 1)


def _collect_spans(offset: Index, example: Example, spans: dict[Axis, list[tuple[int, int]]]) -> float:
    """Note which digits of which axes an offset follows. Returns the share of their values that guards let through."""
    estimate, share = example.estimate, 1.0
    is_digit_of_axis = lambda node: isinstance(node, Digit) and isinstance(node.base.atom, Axis)
    for node in postorder([offset], operands=lambda node: () if is_digit_of_axis(node) else node.operands):
        if isinstance(node, Axis) and node in offset.axes:
            spans.setdefault(node, []).append((1, estimate(node.extent)))
        elif isinstance(node, Digit) and isinstance(axis := node.base.atom, Axis) and axis in offset.axes:
            low, extent = estimate(node.divisor), estimate(axis.extent)
            spans.setdefault(axis, []).append((low, extent if node.modulus is None else low * estimate(node.modulus)))
        elif isinstance(node, Step) and node.axis in offset.axes:
            share *= usual_steps(node, example)
        elif isinstance(node, Guarded) and node.base.bounds is not None:
            low, high = map(estimate, node.base.bounds)
            share *= max(min(high, estimate(node.extent) - 1) - max(low, 0) + 1, 0) / max(high - low + 1, 1)
    return share


def _accesses(nest: LoopNest) -> Iterable[Load | Store]:
    """Loops that continue one another share a pass, so each of their accesses comes once."""
    continued = [loop.fold.follows for loop in nest.loops]
    repeated = [node for loop in nest.loops if loop.fold in continued for node in nodes_in(loop.body)]
    accesses = Counter(node for node in nest.nodes() if isinstance(node, Load | Store))
    accesses.subtract(node for node in repeated if isinstance(node, Load | Store))
    return accesses.elements()


def bytes_by_tensor(nests: Iterable[LoopNest], example: Example) -> Counter[tuple[type, Tensor]]:
    """The bytes of each tensor that are loaded, and that are stored, however often."""
    touched: Counter[tuple[type, Tensor]] = Counter()
    for node in {node for nest in nests for node in _accesses(nest)}:
        key = (Load if isinstance(node, Load) else Store), node.tensor
        nbytes = touched[key] + elements_touched(node, example) * node.tensor.dtype.itemsize
        touched[key] = min(nbytes, example.estimate(node.tensor.nbytes))
    return touched


def bytes_moved(nest: LoopNest, example: Example) -> int:
    """Every load and store of the nest. A tensor that two loops read counts twice."""
    return sum(elements_touched(node, example) * node.tensor.dtype.itemsize for node in _accesses(nest))


def memory_us(nest: LoopNest, target: Target, example: Example) -> float:
    effective = sum(
        elements_touched(node, example) * node.tensor.dtype.itemsize * _scatter_penalty(node, nest)
        for node in _accesses(nest)
    )
    return effective / target.bytes_per_us


def _scatter_penalty(access: Load | Store, nest: LoopNest) -> float:
    """A tile that holds only a few neighbours in memory wastes most of each sector."""
    unit: Atom | None = next((atom for atom, scale in access.offset.terms if scale == 1), None)
    axis = unit.base.atom if isinstance(unit, Digit) else unit
    binding = nest.tiling.binding_of.get(axis) if isinstance(axis, Axis) else None
    if unit is None or binding is None or unit.extent is None or len(access.offset.terms) == 1:
        return 1.0
    neighbours = binding.block // (magnitude(unit.divisor) if isinstance(unit, Digit) else 1)
    if neighbours >= magnitude(unit.extent):
        return 1.0
    return min(max(SECTOR_BYTES / (max(neighbours, 1) * access.tensor.dtype.itemsize), 1.0), MOST_SCATTER_PENALTY)


def arithmetic_us(nest: LoopNest, target: Target, example: Example) -> float:
    by_length = sorted(nest.tiling.bindings, key=lambda binding: example.estimate(binding.axis.extent))
    bindings = {binding.dim: binding for binding in by_length}.values()  # the longest in each dimension
    axes = [binding.axis for binding in bindings]
    elements = product(ceil_div(example.estimate(b.axis.extent), b.block) * b.block for b in bindings)
    is_full = lambda node: isinstance(node, Sort) or node.axes.issuperset(axes)
    per_element = sum(instructions(node) * (1 if is_full(node) else BROADCAST_SHARE) for node in nest.nodes())
    return elements * per_element / target.instructions_per_us


def time_us(nests: Iterable[LoopNest], target: Target, example: Example) -> float:
    return sum(target.launch_us + _work_us(nest, target, example) for nest in nests)


def _work_us(nest: LoopNest, target: Target, example: Example) -> float:
    if nest.tiling.price:
        return nest.tiling.price.work_us
    busy_us = max(memory_us(nest, target, example), arithmetic_us(nest, target, example))
    return busy_us + waiting_us(nest.tiling, target, example)


def waiting_us(tiling: Tiling, target: Target, example: Example) -> float:
    """What the waits of a launch add. Where there are several teams, one works during half of another's."""
    if not tiling.waits:
        return 0.0
    rounds = product(ceil_div(example.estimate(b.axis.extent), b.programs * b.block) for b in tiling.looped)
    exposed = 1.0 if tiling.programs == tiling.waits[0].team else 0.5
    return target.launch_us * (ZEROING_LAUNCHES + WAIT_LAUNCHES * len(tiling.waits) * rounds * exposed)


def least_time_us(nests: Iterable[LoopNest], target: Target, example: Example) -> float:
    """What the nests would take if they were bound by memory, and each of their passes touched an element once."""
    total = 0.0
    for nest in nests:
        passes = max(len(nest.loops), 1)
        nbytes = min(passes * bytes_by_tensor([nest], example).total(), bytes_moved(nest, example))
        total += target.launch_us + nbytes / target.bytes_per_us
    return total
