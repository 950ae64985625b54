"""Cuts a region into kernels by its results. Each kernel recomputes all that it needs of the region."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from torchfuser.algebra.products import product_terms
from torchfuser.fusion.domain import Seed
from torchfuser.fusion.inlining import Inliner
from torchfuser.fusion.packing import LIGHT_LAUNCHES
from torchfuser.fusion.partition import Region
from torchfuser.fusion.products.domain import fuse_products
from torchfuser.fusion.products.growing import compares
from torchfuser.fusion.seeds import always_seeds, computed_by
from torchfuser.fusion.segmenter import MOST_NODES, Cut, Segment, Segmentation
from torchfuser.ir.fusion import Fusion, Refusal
from torchfuser.ir.reasons import Code
from torchfuser.ir.sizes import magnitude, product
from torchfuser.ir.tensor import WIDER, Tensor
from torchfuser.nest import cost
from torchfuser.schedulers import registry
from torchfuser.schedulers.context import Context
from torchfuser.schedulers.product.axes import axes_of
from torchfuser.schedulers.product.demands import Work
from torchfuser.schedulers.product.launches import tilings_of
from torchfuser.schedulers.product.tiles import Priced, ranked

MOST_RESULTS = 12
SHARING_ALLOWANCE = 1.1  # by which one kernel may be estimated slower than two, since it moves fewer bytes


@dataclass(eq=False)
class _Kernel:
    results: list[Seed]
    computed: set[Tensor]
    fusion: Fusion
    context: Context

    @cached_property
    def work(self) -> Work | None:
        """There is none if it only reads products that other kernels have stored."""
        return Work(axes_of(self.fusion, self.context)) if any(map(product_terms, self.fusion.nodes)) else None

    @cached_property
    def tiles(self) -> list[Priced]:
        return _fitting(ranked(self.work)) if self.work else []

    @cached_property
    def time_us(self) -> float:
        """A loop nest takes long to make, so there is none until the kernel is kept."""
        return self.context.target.launch_us + self.tiles[0].time_us if self.work else self.ranking(0).time_us

    def ranking(self, rank: int) -> Segment:
        return self.segment(self.tiles[min(rank, len(self.tiles) - 1)] if self.work else None)

    @property
    def stores_in_loop(self) -> bool:
        """Along an axis with lanes. A loop over a batch, one matrix at a time, may well store."""
        if not self.work:
            return False
        looped = self.tiles[0].tile.looped & self.work.axes.tiled
        return any(looped & store.axes for store in self.work.axes.fusion.stores)

    def stores_for(self, computed: set[Tensor]) -> bool:
        stored = [seed.tensor for seed in self.results if seed.tensor not in computed]
        return any(result in tensor.reads for result in stored for tensor in computed)

    def segment(self, priced: Priced | None, work: Work | None = None) -> Segment:
        context, work = self.context, work or self.work
        if work and priced:
            nests = registry.nests_of(tilings_of(work, priced), self.fusion)
        else:
            nests = registry.schedule(self.fusion, context)
        return Segment(self.results, nests, cost.time_us(nests, context.target, context.example))


def _fitting(tiles: list[Priced]) -> list[Priced]:
    if not tiles:
        raise Refusal("no tile of it fits in registers and shared memory", Code.ROW_TOO_LONG)
    return tiles


def segment_region(region: Region, context: Context) -> Segmentation:
    """Raises a Refusal if a result cannot be scheduled."""
    if region.segmented and region.segmented[0] is context and region.tile_rank == 0:
        return region.segmented[1]
    if len(region.roots) > MOST_RESULTS:
        raise Refusal(f"it has more than {MOST_RESULTS} results")
    # A kernel whose programs divide an axis cannot reduce along it. An earlier kernel may store such reductions.
    reductions = {t for t in region.members if t.reduced_axes and not product_terms(t.nodes[-1])} - region.roots
    reductions |= _between_attentions(region) - region.roots
    found: list[Segmentation] = []
    for roots in (region.roots, region.roots | reductions):
        try:
            kernels, cuts = _kernels(replace(region, roots=roots), context)
            found.append(Segmentation(_side_by_side(kernels, region.tile_rank), cuts))
            if len(kernels) == 1 or not reductions:
                break
        except Refusal:
            if not found and roots >= reductions:
                raise
    best = min(found, key=lambda segmentation: segmentation.time_us(context))
    if region.tile_rank == 0:
        region.segmented = context, best
    return best


def _between_attentions(region: Region) -> set[Tensor]:
    """The results of one attention from which a later product makes scores again."""
    products = [tensor for tensor in region.members if product_terms(tensor.nodes[-1])]
    if not products:  # a product with one result is a plain sum
        return set()
    first, *later = products
    operands = {t for sums in later if sums.shape == first.shape for t in sums.reads if t in region.members}
    return {
        operand for operand in operands if WIDER * magnitude(product(operand.shape)) < magnitude(product(first.shape))
    }


def _kernels(region: Region, context: Context) -> tuple[list[_Kernel], list[Cut]]:
    chosen = always_seeds(region)
    bodies = {tensor: tensor.body for tensor in region.tensors if tensor.body is not None}
    inline = Inliner({tensor: body for tensor, body in bodies.items() if tensor not in chosen}, {}, 4 * MOST_NODES)
    seed_of = lambda tensor: Seed(
        tensor, inline(bodies[tensor]), inline((tensor.destination or tensor.view).own_offset)
    )
    seeds = {tensor: seed_of(tensor) for tensor in region.tensors if tensor in chosen}
    products = {tensor for tensor, seed in seeds.items() if product_terms(seed.body)}
    # No kernel waits for a result that comes before the products. They all compute it, and one stores it.
    early = {t for t in region.roots if products and products.isdisjoint(computed_by([seeds[t]], bodies))}
    inlined = set(region.tensors) - (region.roots - early)

    @cache
    def kernel_of(*results: Seed) -> _Kernel:
        computed = computed_by(results, inlined)
        for tensor in computed if products & computed else ():
            stored = {t for t in tensor.reads if t in region.roots and t.reduced_axes} - computed - products
            if stored and compares(tensor, region.members):
                raise Refusal("it would look for another kernel's maximum among products that it sums again")
        fusion = fuse_products(results, {t: seed for t, seed in seeds.items() if t in computed}, 4 * MOST_NODES)
        if len(fusion.nodes) > MOST_NODES:
            raise Refusal("one kernel would be too large for its registers")
        kernel = _Kernel(list(results), computed, fusion, context)
        if not kernel.work and len(fusion.reduced) > 1:  # other schedulers would take their axes for one matrix's
            raise Refusal("it has no product of a matrix, and reduces different axes", Code.DIFFERENT_REDUCED_AXES)
        assert kernel.time_us > 0
        return kernel

    def joined(host: _Kernel, result: Seed) -> _Kernel:
        both, own = kernel_of(*host.results, result), _or_none(kernel_of, result)
        if own and both.stores_in_loop and not (host.stores_in_loop or own.stores_in_loop):
            raise Refusal("one reduces along an axis that the other's programs divide", Code.DIFFERENT_REDUCED_AXES)
        if own and both.time_us > SHARING_ALLOWANCE * (host.time_us + own.time_us):
            raise Refusal("together they would take longer than apart")
        return both

    kernels: list[_Kernel] = []
    cuts: list[Cut] = []
    for result in (seed for tensor, seed in seeds.items() if tensor in region.roots - early):
        computed, cut = computed_by([result], inlined), None
        for number, host in reversed(list(enumerate(kernels))):
            # A kernel that takes another result moves to the end, unless one is waiting for it.
            is_awaited = any(host.stores_for(later.computed) for later in kernels[number + 1 :])
            shares = host.stores_for(computed) or not products.isdisjoint(host.computed & computed)
            if not shares or (is_awaited and any(later.stores_for(computed) for later in kernels[number + 1 :])):
                continue
            try:
                kernels[number] = joined(host, result)
            except Refusal as refusal:
                cut = Cut((host.results[-1].tensor, result.tensor), refusal.reason, 0)
                continue
            if not is_awaited:
                kernels.append(kernels.pop(number))
            break
        else:
            kernels.append(kernel_of(result))
            cuts += [cut] if cut else []
    for result in (seed for tensor, seed in seeds.items() if tensor in early):
        number = next((n for n, kernel in enumerate(kernels) if result.tensor in kernel.computed), 0)
        kernels[number] = kernel_of(result, *kernels[number].results)
    return kernels, cuts


def _or_none(kernel_of: Callable[[Seed], _Kernel], result: Seed) -> _Kernel | None:
    try:
        return kernel_of(result)
    except Refusal:
        return None


def _side_by_side(kernels: Sequence[_Kernel], rank: int) -> list[Segment]:
    """Products that wait for no other share a launch, and so the GPU. They must agree on its warps."""
    waits = lambda kernel: any(other.stores_for(kernel.computed) for other in kernels if other is not kernel)
    works = {kernel: kernel.work for kernel in kernels if kernel.work and not waits(kernel)}
    is_chain = any(dot.node in work.fed for work in works.values() for dot in work.axes.dots)
    is_long = sum(kernel.time_us for kernel in works) > LIGHT_LAUNCHES * kernels[0].context.target.launch_us
    if len(works) < 2 or (is_chain and is_long):  # then each would only get the registers of the hungriest
        return [kernel.ranking(rank) for kernel in kernels]
    nbytes = sum(work.axes.accesses.nbytes for work in works.values())
    shared = {kernel: Work(work.axes, work.axes.accesses.nbytes / nbytes, len(works)) for kernel, work in works.items()}
    largest = max(shared, key=lambda kernel: shared[kernel].share)
    leading = _fitting(ranked(shared[largest]))
    lead = leading[min(rank, len(leading) - 1)]
    tiles = {kernel: [lead] if kernel is largest else ranked(work, lead.tile.warps) for kernel, work in shared.items()}
    if not all(tiles.values()):
        return [kernel.ranking(0) for kernel in kernels]
    return [
        kernel.segment(tiles[kernel][0], shared[kernel]) if kernel in shared else kernel.ranking(0)
        for kernel in kernels
    ]
