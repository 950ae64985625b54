"""What a region would take if the library multiplied its matrices, with kernels of ours before and after each call."""

from collections import defaultdict

import networkx

from torchfuser.fusion.partition import SIBLING_SHARE, Region
from torchfuser.fusion.products.flow import Flow
from torchfuser.fusion.seeds import loads_of
from torchfuser.ir.expr import Apply, Load
from torchfuser.ir.node import Node
from torchfuser.ir.sizes import ceil_div
from torchfuser.ir.target import Target
from torchfuser.ir.tensor import Product, Tensor
from torchfuser.nest.cost import elements_touched, instructions
from torchfuser.schedulers.context import Context
from torchfuser.schedulers.product.times import RATES

MEMORY_SHARE = 0.9  # of a copy's bandwidth
TENSOR_SHARE = 0.8  # of the peak
FIXED_US = 2.0  # beyond a launch
OVERLAP = 3.0  # the norm by which the two times add up
TILE = 64  # the rows and columns to which it pads a matrix

UNSURE_LAUNCH = 0.5  # a neighbour that would otherwise fuse with yet other work may or may not save a launch


def library_us(product: Product, context: Context) -> float:
    target, dtype = context.target, product.operands[0].dtype
    batch, rows, inner, columns = map(context.estimate, product.sizes)
    nbytes = batch * (rows * inner + inner * columns + rows * columns) * dtype.itemsize
    padded = lambda size: ceil_div(size, TILE) * TILE if dtype.itemsize == 2 or product.tf32 else size
    flops = 2 * batch * padded(rows) * inner * padded(columns)
    return call_us(nbytes, flops / target.flops_per_us(dtype, product.tf32), target)


def call_us(nbytes: float, peak_us: float, target: Target) -> float:
    """Of a call that moves so many bytes, and whose arithmetic would take `peak_us` at the peak rate."""
    times = nbytes / target.bytes_per_us / MEMORY_SHARE, peak_us / TENSOR_SHARE
    return target.launch_us + FIXED_US + sum(time**OVERLAP for time in times) ** (1 / OVERLAP)


def apart_us(region: Region, flow: Flow) -> tuple[float, float]:
    """The time, and that of the launches which it leaves to other work.

    The tensors beside the products make one kernel after each product that they wait for.
    """
    context, target = flow.context, flow.context.target
    tensors = [tensor for tensor in region.tensors if tensor in flow.place]
    phase: dict[Tensor, int] = {}
    kernels: dict[int, set[Tensor]] = defaultdict(set)
    total = shared = 0.0
    for tensor in tensors:
        phase[tensor] = max((phase.get(operand, 0) for operand in flow.reads(tensor)), default=0)
        if flow.is_product(tensor):
            phase[tensor] += 1
            total += library_us(flow.product_of(tensor), context)
        else:
            kernels[phase[tensor]].add(tensor)

    norms = _with_reductions(kernels[0])  # which share no launch with the dequantising of a weight
    kernels[0] -= norms
    for number, kernel in [(0, norms), *kernels.items()]:
        # A cheap copy that other work needs too is computed either way.
        kernel = {t for t in kernel if t in region.members or all(user in phase for user in flow.users[t])}
        read = _bytes_read(kernel, flow)
        handed = []  # which the region needs in memory, and this kernel would compute
        if number == 0:
            is_inlined = lambda t, inside=kernel: t not in flow.returned and inside.issuperset(flow.users[t])
            handed = [
                t for t in read if t in flow.place and flow.is_formula(t) and not t.reduced_axes and is_inlined(t)
            ]
            stored = [tensor for tensor in kernel if any(map(flow.is_product, flow.users[tensor]))]
            passed_on, launches = [], 0.0 if any(_awaits_a_kernel(t, stored, flow) for t in read) else 1.0
        else:
            outside = lambda tensor, inside=kernel: [user for user in flow.users[tensor] if user not in inside]
            goes_on = lambda user: user not in phase and flow.is_formula(user)
            # A result that only the rest of this kernel reads is stored and loaded by the region, but not here.
            passed_on = [tensor for tensor in kernel if any(map(goes_on, outside(tensor)))]
            leaving = [tensor for tensor in kernel if tensor in region.roots or outside(tensor)]
            stored = [
                t for t in leaving if t in flow.returned or t not in passed_on or not all(map(goes_on, outside(t)))
            ]
            launches = UNSURE_LAUNCH if passed_on else 1.0
        if stored or passed_on:
            nbytes = sum(read.values()) + flow.nbytes(stored) - flow.nbytes(passed_on) - 2 * flow.nbytes(handed)
            work = sum(flow.elements(t) * instructions(node) for t in kernel for node in t.nodes if _computes(node))
            memory_us = nbytes / target.bytes_per_us  # which is negative if the region would store more
            total += (
                launches * target.launch_us + memory_us + max(work / target.instructions_per_us - abs(memory_us), 0)
            )
            shared += (1 - launches) * target.launch_us
    return total, shared


def _with_reductions(tensors: set[Tensor]) -> set[Tensor]:
    """Those that are connected to one."""
    parts = networkx.utils.UnionFind()
    for tensor in tensors:
        parts.union(tensor, *tensors.intersection(tensor.reads))
    return {tensor for part in parts.to_sets() if any(t.reduced_axes for t in part) for tensor in part}


def _awaits_a_kernel(operand: Tensor, stored: list[Tensor], flow: Flow) -> bool:
    """That could compute these tensors too. It has none yet if no earlier region has needed it."""
    if operand not in flow.place or not flow.is_formula(operand):
        return False
    is_large = all(flow.elements(operand) >= SIBLING_SHARE * flow.elements(tensor) for tensor in stored)
    return is_large and not any(user in flow.settled for user in flow.users[operand])


def _computes(node: Node) -> bool:
    return isinstance(node, Apply) and node.op != "cast"


def _bytes_read(kernel: set[Tensor], flow: Flow) -> dict[Tensor, int]:
    read: dict[Tensor, int] = defaultdict(int)
    for load in {load for tensor in kernel for load in loads_of(tensor) if load.tensor not in kernel}:
        nbytes = read[load.tensor] + elements_touched(load, flow.context.example) * load.dtype.itemsize
        read[load.tensor] = min(nbytes, flow.nbytes([load.tensor]))
    return read


def least_us(region: Region, flow: Flow, may_skip: bool) -> float:
    """What no generated kernel would beat. A causal mask lets attention skip half of its arithmetic."""
    context, target = flow.context, flow.context.target
    products = [flow.product_of(tensor) for tensor in region.members if flow.is_product(tensor)]
    arithmetic = 0.0
    for product in products:
        batch, rows, inner, columns = map(context.estimate, product.sizes)
        arithmetic += 2 * batch * rows * inner * columns / target.flops_per_us(product.operands[0].dtype, product.tf32)
    arithmetic /= RATES.tensor_share * (2 if may_skip else 1)
    operands = {view.tensor: view for product in products for view in product.operands if view.tensor in region.reads}
    read = sum(
        elements_touched(Load(t, view.own_offset), context.example) * t.dtype.itemsize for t, view in operands.items()
    )
    return (
        target.launch_us + RATES.program_us + max((read + flow.nbytes(region.roots)) / target.bytes_per_us, arithmetic)
    )
