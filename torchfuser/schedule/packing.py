"""Packs kernels that do not depend on each other into one launch, each on its own range of programs."""

from collections import defaultdict
from collections.abc import Sequence

from torchfuser.ir.nest import LoopNest
from torchfuser.ir.tensor import Tensor
from torchfuser.schedule.context import Context
from torchfuser.schedule.cost import bytes_moved

MOST_TENSORS = 400  # a launch has 4 KB for its arguments, and some are sizes


def pack(nests: Sequence[LoopNest], context: Context) -> list[list[LoopNest]]:
    """Takes nests in a valid order, and returns launches in one."""
    written: dict[Tensor, int] = defaultdict(int)  # the last wave to write, and to read, each tensor
    read: dict[Tensor, int] = defaultdict(int)
    waves: dict[int, dict[object, list[LoopNest]]] = defaultdict(lambda: defaultdict(list))
    for number, nest in enumerate(nests):
        inputs_written = [tensor for tensor in nest.writes if tensor.body is None]
        after = [written[t] for t in nest.reads + inputs_written] + [read[t] for t in inputs_written]
        wave = 1 + max(after, default=0)
        for table, tensors in ((read, nest.reads), (written, nest.writes)):
            table.update((tensor, max(table[tensor], wave)) for tensor in tensors)
        waves[wave][nest.tiling.warps if _may_share(nest, context) else ("alone", number)].append(nest)

    launches: list[list[LoopNest]] = []
    for wave in sorted(waves):
        for members in sorted(waves[wave].values(), key=lambda members: _growth(members, context)):
            arguments = MOST_TENSORS
            for nest in members:
                needed = (len(nest.reads) + len(nest.writes)) * (1 if type(nest.tiling.programs) is int else 3)
                if arguments + needed > MOST_TENSORS:
                    launches.append([])
                    arguments = 0
                launches[-1].append(nest)
                arguments += needed
    return launches


def _growth(nests: Sequence[LoopNest], context: Context) -> int:
    """Launches that shrink their operands go first, so that those can be freed before larger results exist."""
    nbytes = lambda tensors: sum(context.estimate(tensor.nbytes) for tensor in tensors)
    return sum(nbytes(nest.writes) - nbytes(nest.reads) for nest in nests)


def _may_share(nest: LoopNest, context: Context) -> bool:
    """A launch gets the registers of its hungriest part, so a large kernel that holds rows stays alone."""
    light = nest.tiling.scheduler in ("pointwise", "reduction")
    return bytes_moved(nest, context.example) < (32 if light else 1) * context.target.bytes_per_launch
