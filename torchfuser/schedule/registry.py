"""The schedulers, in the order in which they are asked, and the passes that follow each of them."""

from typing import Any, Protocol

from torchfuser.ir.expr import Load
from torchfuser.ir.index import Lookup
from torchfuser.ir.nest import LoopNest, Tiling
from torchfuser.ir.node import nodes_of
from torchfuser.schedule import normalization, pointwise, reduction, row_column, scan
from torchfuser.schedule.accumulate import accumulate
from torchfuser.schedule.compute_at import compute_at
from torchfuser.schedule.context import Context
from torchfuser.schedule.domain import Fusion
from torchfuser.schedule.inlining import Refusal
from torchfuser.schedule.predicates import analyse


class Scheduler(Protocol):
    def can_schedule(self, fusion: Fusion, context: Context) -> Any:
        """A Refusal that says why not, or the parameters that `schedule` needs."""

    def schedule(self, parameters: Any, /) -> list[Tiling]:
        """One tiling per launch."""


SCHEDULERS: dict[str, Scheduler] = {
    "pointwise": pointwise,
    "reduction": reduction,
    "normalization": normalization,
    "row_column": row_column,
    "scan": scan,
}


def schedule(fusion: Fusion, context: Context) -> list[LoopNest]:
    """The loop nests of the first scheduler that accepts. Raises a Refusal that quotes them all."""
    refusals = []
    for name, scheduler in SCHEDULERS.items():
        answer = scheduler.can_schedule(fusion, context)
        if not isinstance(answer, Refusal):
            nests = [_loop_nest(tiling) for tiling in scheduler.schedule(answer)]
            _check_writes_to_inputs(nests)
            return nests
        refusals.append(f"{name}: {answer}")
    raise Refusal("no scheduler covers it (" + "; ".join(refusals) + ")")


def _loop_nest(tiling: Tiling) -> LoopNest:
    tiling = accumulate(tiling)
    predicates = analyse(tiling)
    return LoopNest(tiling, predicates, compute_at(tiling, predicates))


def _check_writes_to_inputs(nests: list[LoopNest]) -> None:
    """A write in place is safe only if the lane that writes an element is the last to read it."""
    for number, nest in enumerate(nests):
        for store in nest.tiling.stores:
            if store.tensor.body is not None:
                continue
            loads = [node for node in nest.nodes() if isinstance(node, Load) and node.tensor is store.tensor]
            may_repeat = store in nest.predicates.shared or nodes_of(Lookup, [store.offset])
            read_by_others = loads and may_repeat
            read_later = any(store.tensor in later.reads for later in nests[number + 1 :])
            if read_by_others or read_later or any(load.offset is not store.offset for load in loads):
                raise Refusal(f"{store.tensor} would be overwritten while other programs still read it")
