"""Decides for each product whether the library multiplies it, or a region of our own kernels. No choice is random."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torchfuser.fusion.partition import Region
from torchfuser.fusion.products.flow import Flow
from torchfuser.fusion.products.growing import holds_scores, proposals
from torchfuser.fusion.products.kernels import segment_region
from torchfuser.fusion.products.library import apart_us, least_us
from torchfuser.fusion.products.parts import InParts, ways_in_parts
from torchfuser.fusion.structure import structure_of
from torchfuser.ir.fusion import Refusal
from torchfuser.ir.sizes import size_text
from torchfuser.ir.target import Example
from torchfuser.ir.tensor import Call, Graph, Tensor
from torchfuser.progress import progress
from torchfuser.schedulers.context import Context

# How many times faster a region must be estimated. Close calls stay with the library, since the estimates are not
# fitted to any GPU. They are surest for products of a vector, which only stream their matrix.
MARGIN, VECTOR_MARGIN = 1.2, 1.05
SCORES_ALLOWANCE = 2.0  # how many times slower it may be instead, if that keeps memory linear in a sequence's length

CLASS_ENDS = (16, 64, 256, 1024)  # a dynamic size that passes one of these gets a new plan


@dataclass(frozen=True)
class Estimate:
    region: Region
    generated_us: float
    apart_us: float
    shared_launches_us: float  # left out of that, since the library's neighbours may fuse with other work
    holds_scores: bool
    is_bound: bool  # it has not been scheduled, and `generated_us` is the least that it could take
    in_parts: InParts | None = None  # what runs in the region's place

    @property
    def gain_us(self) -> float:
        return self.apart_us - self.generated_us

    def __str__(self) -> str:
        unit = "us or more" if self.is_bound else "us"
        how = f" in {self.in_parts.count} parts" if self.in_parts else ""
        return f"{self.generated_us:.1f} {unit} generated{how}, and {self.apart_us:.1f} us with the library"


# Times a region, and the library in its place. It may set the region's tile.
Tuner = Callable[[Estimate, Flow], Estimate | None]


def choose_products(graph: Graph, context: Context, setting: str, tuner: Tuner | None) -> tuple[Graph, list[Region]]:
    """The graph with formulas in place of the calls that are generated. `setting` is the option `products`.

    The two graphs share their tensors, so whether a product's result has a formula holds only until the next choice.
    """
    flow = Flow(graph, context)
    chooser = _Chooser(flow, setting, tuner)
    for result in progress(list(flow.calls), "timing products" if tuner else "choosing products", len(flow.calls)):
        if setting == "library":
            flow.leave_to_library(result, 'the option products is "library"')
        elif result in flow.open:
            chooser.decide(result)
    return flow.decided(), chooser.regions


class _Chooser:
    def __init__(self, flow: Flow, setting: str, tuner: Tuner | None) -> None:
        self.flow, self.is_forced, self.tuner = flow, setting == "generated", tuner
        self.regions: list[Region] = []
        self.known: dict[Any, float | Refusal] = {}  # by structure, since layers repeat

    def decide(self, result: Tensor) -> None:
        best = self._best(result)
        if isinstance(best, Refusal):
            self.flow.leave_to_library(result, f"no kernel covers it: {best}")
            return
        best = min([best, *self._in_parts(result, best)], key=lambda estimate: estimate.generated_us)
        is_faster, reason = self._is_clear_gain(best), f"it is estimated at {best}"
        if self.tuner and (timed := self.tuner(best, self.flow)):
            is_faster, reason = timed.gain_us > 0, f"it was timed at {timed}"
        if is_faster or self.is_forced:
            self._settle(best, reason if is_faster else f'the option products is "generated"; {reason}')
        else:
            self.flow.leave_to_library(result, reason)

    def _settle(self, estimate: Estimate, reason: str) -> None:
        region = estimate.region
        self.flow.settle(region)
        if cut := estimate.in_parts:
            self.flow.redefine(cut.result, cut.product)
            region = cut.region
            if cut.before:
                reason = f"{self.regions.pop().reason}; for the product after it, {reason}"
        region.reason = reason
        self.regions.append(region)

    def _in_parts(self, result: Tensor, best: Estimate) -> Iterator[Estimate]:
        """The kernel that adds up the parts takes over the product's epilogue, so the library's time stays."""
        for cut in ways_in_parts(self.flow, result, best.region, self.regions[-1] if self.regions else None):
            if best.is_bound and not cut.before:
                continue
            time_us, saved_us = self._generated_us(cut.region), self._generated_us(cut.before) if cut.before else 0.0
            if isinstance(time_us, float) and isinstance(saved_us, float):
                read_us = self.flow.nbytes(cut.region.roots) / self.flow.context.target.bytes_per_us
                time_us = max(time_us - saved_us, 0.0) + read_us
                yield Estimate(cut.whole, time_us, best.apart_us, 0.0, False, False, cut)

    def _is_clear_gain(self, estimate: Estimate) -> bool:
        products = [self.flow.product_of(t) for t in estimate.region.members if self.flow.is_product(t)]
        if estimate.holds_scores:
            return estimate.generated_us < SCORES_ALLOWANCE * estimate.apart_us
        are_vectors = all(1 in (product.sizes[1], product.sizes[3]) for product in products)
        return estimate.apart_us > (VECTOR_MARGIN if are_vectors else MARGIN) * estimate.generated_us

    def _best(self, result: Tensor) -> Estimate | Refusal:
        """Scheduling takes long, so proposals are tried by what they might gain, until none might gain more."""
        flow = self.flow
        hopes = [self._hope(region) for region in proposals(flow, result)]
        worth = lambda found: (self.is_forced or self._is_clear_gain(found), found.holds_scores, found.gain_us)
        best: Estimate | Refusal = Refusal("it has no region")
        for hope in sorted(hopes, key=worth, reverse=True):
            if isinstance(best, Estimate) and worth(hope) <= worth(best):
                break
            if not worth(hope)[0] and not self.tuner:  # scheduling it would only sharpen the reason for the library
                return best if isinstance(best, Estimate) else hope
            if isinstance(best, Estimate) and best.holds_scores and best.apart_us > MARGIN * best.generated_us:
                break  # its variants differ in little but their neighbours, and each takes long
            time_us = self._generated_us(hope.region)
            if isinstance(time_us, Refusal):
                best = best if isinstance(best, Estimate) else time_us
                continue
            found = replace(hope, generated_us=time_us, is_bound=False)
            best = max(best, found, key=worth) if isinstance(best, Estimate) else found
        return best

    def _hope(self, region: Region) -> Estimate:
        is_attention = holds_scores(region, self.flow)
        return Estimate(
            region, least_us(region, self.flow, is_attention), *apart_us(region, self.flow), is_attention, True
        )

    def _generated_us(self, region: Region) -> float | Refusal:
        structure, _ = structure_of(region)
        if structure not in self.known:
            try:
                self.known[structure] = segment_region(region, self.flow.context).time_us(self.flow.context)
            except Refusal as refusal:
                self.known[structure] = refusal.with_traceback(None)
        return self.known[structure]


def size_classes(graph: Graph, example: Example) -> list[str]:
    """The conditions under which the products' dynamic sizes are about what they were chosen for."""
    products = [step.product for step in graph.steps if isinstance(step, Call) and step.product and step.product.sums]
    sizes = dict.fromkeys(size for product in products for size in product.sizes[1:] if type(size) is not int)
    classes = []
    for size in filter(example.assumable, sizes):
        value, text = example.estimate(size), size_text(size)
        classes += [f"{text} > {end}" for end in CLASS_ENDS if value > end][-1:]
        classes += [f"{text} <= {end}" for end in CLASS_ENDS if value <= end][:1]
    return classes
