"""`mode="max-autotune"`: times a region under a few tiles, and the library in its place. The answers are cached."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torchfuser.codegen.host.writer import HostProgram, write_host_program
from torchfuser.frontend.planning import Binaries, make_plan
from torchfuser.fusion.partition import Group, Region, partition
from torchfuser.fusion.products.choice import Estimate
from torchfuser.fusion.products.flow import Flow
from torchfuser.fusion.structure import structure_of
from torchfuser.ir.expr import Scalar
from torchfuser.ir.sizes import symbols_in
from torchfuser.ir.tensor import Call, Graph, HostValue, Tensor
from torchfuser.runtime import disk_cache
from torchfuser.runtime.timing import Timer

CLOSE = 1.6  # times the library's estimate, up to which a region is timed
TILE_RANKS = (0, 1, 2, 4, 7, 12, 20, 32)  # by their estimates. Neighbours are much alike


class Tuner:
    def __init__(self, timer: Timer, binaries: Binaries, is_forced: bool) -> None:
        self.timer, self.binaries, self.is_forced = timer, binaries, is_forced
        self.known: dict[Any, list[float]] = {}  # by structure: the library's time, and then each tile's

    def __call__(self, estimate: Estimate, flow: Flow) -> Estimate | None:
        region, cut = estimate.region, estimate.in_parts
        is_close = self.is_forced or estimate.generated_us <= CLOSE * estimate.apart_us
        # A product that joins the kernel before it cannot be timed alone.
        if not is_close or not _can_stand_alone(region, flow) or (cut and cut.before):
            return None
        generated, after = (cut.region, [cut.adding_up()]) if cut else (region, [])
        structure, _ = structure_of(generated)
        if structure not in self.known:
            self.known[structure] = self._times_us(region, generated, after, flow)
        library_us, *tiles_us = self.known[structure]
        generated.tile_rank = TILE_RANKS[tiles_us.index(min(tiles_us))]
        # Alone, each side takes launches that it shares with other work in the whole graph.
        generated_us = min(tiles_us) - len(after) * flow.context.target.launch_us
        return replace(estimate, generated_us=generated_us, apart_us=library_us - estimate.shared_launches_us)

    def _times_us(self, region: Region, generated: Region, after: Sequence[Group], flow: Flow) -> list[float]:
        with _left_to_library(region, flow) as steps:
            graph = _alone(region, flow, steps)
            programs = [self._program(graph, partition(graph), flow)]
        graph = _alone(region, flow, region.tensors)
        graph.outputs = [tensor.view for group in after for tensor in group.roots] or graph.outputs
        programs += [self._program(graph, [replace(generated, tile_rank=rank), *after], flow) for rank in TILE_RANKS]

        sizes = dict(flow.context.example.values)
        layouts = [(tensor.dtype, tensor.shape, tensor.strides) for tensor in region.reads]
        calls = [(str(flow.calls[t].target), flow.product_of(t).tf32) for t in region.members if flow.is_product(t)]
        key = disk_cache.key_of("tuning", [p.kernels for p in programs], layouts, calls, sizes, flow.context.target)
        if stored := disk_cache.read(key):
            return json.loads(stored)
        times = self.timer(programs, region.reads, sizes)
        disk_cache.write(key, json.dumps(times).encode())
        return times

    def _program(self, graph: Graph, steps: Sequence[Group | Call], flow: Flow) -> HostProgram:
        return write_host_program(make_plan(graph, steps, flow.context, self.binaries))


def _can_stand_alone(region: Region, flow: Flow) -> bool:
    """Sizes that come from data, and numbers that the host computes, cannot be made up."""
    nodes = [node for tensor in region.tensors for node in tensor.nodes]
    if any(isinstance(node, Scalar) and isinstance(node.source, Tensor | HostValue) for node in nodes):
        return False
    sizes = [size for tensor in (*region.tensors, *region.reads) for size in (*tensor.shape, *tensor.strides)]
    sizes += [node.source for node in nodes if isinstance(node, Scalar)]
    return all(symbols_in(size) <= flow.context.example.values.keys() for size in sizes)


def _alone(region: Region, flow: Flow, steps: Sequence[Tensor | Call]) -> Graph:
    outputs = [tensor.view for _, tensor in region.results]
    graph = Graph(
        flow.graph.device, list(region.reads), list(steps), outputs, examples=dict(flow.context.example.values)
    )
    graph.bindings = {name: f"Sizes[{name!r}]" for name in graph.examples}
    return graph


@contextmanager
def _left_to_library(region: Region, flow: Flow) -> Iterator[list[Tensor | Call]]:
    """The region's steps, while its products are calls."""
    products = [tensor for tensor in region.members if flow.is_product(tensor)]
    assert region.reads  # they are remembered, as they are with the products' formulas
    for result in products:
        result.redefine(None)
    try:
        yield [flow.calls[t] if t in products else t for t in region.tensors if t in flow.place]
    finally:
        for result in products:
            result.redefine(flow.product_of(result).body)
