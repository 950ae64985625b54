"""The report that `explain` returns."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from torchfuser.codegen.plan import Launch, Plan
from torchfuser.ir.tensor import Call, CallKind


@dataclass(frozen=True)
class KernelReport:
    """One launch."""

    name: str
    graph: str  # "inference", "forward" or "backward"
    scheduler: str
    ops: tuple[str, ...]
    bytes_moved: int
    launch: Launch = field(repr=False, compare=False)

    @property
    def source(self) -> str:
        return self.launch.source


@dataclass(frozen=True)
class CallReport:
    op: str
    reason: str
    graph: str
    line: str


@dataclass(repr=False)
class Report:
    target: str
    kernels: list[KernelReport] = field(default_factory=list)
    library_calls: list[CallReport] = field(default_factory=list)
    fallbacks: list[CallReport] = field(default_factory=list)
    cuts: list[str] = field(default_factory=list)  # why each fusion group that is several kernels is not one
    plans: list[Plan] = field(default_factory=list)
    incomplete: str | None = None  # why planning stopped before the function's end, if it did

    @property
    def bytes_moved(self) -> int:
        return sum(kernel.bytes_moved for kernel in self.kernels)

    def add(self, graph: str, plan: Plan) -> None:
        self.plans.append(plan)
        for step in plan.steps:
            if isinstance(step, Launch):
                ops = tuple(dict.fromkeys(origin.op for origin in step.origins))
                self.kernels.append(KernelReport(step.kernel.name, graph, step.scheduler, ops, step.bytes_moved, step))
            elif step.kind is not CallKind.HOST:
                calls = self.library_calls if step.kind is CallKind.LIBRARY else self.fallbacks
                calls.append(CallReport(step.op, step.reason, graph, step.origin.line))
        self.cuts += [
            cut.reason for stage in plan.stages if not isinstance(stage, Call) for cut in stage.segmentation.cuts
        ]

    def __str__(self) -> str:
        counts = {"kernel": len(self.kernels), "library call": len(self.library_calls), "fallback": len(self.fallbacks)}
        totals = ", ".join(f"{count} {name}{'s' * (count != 1)}" for name, count in counts.items())
        lines = [f"torchfuser plan for {self.target}: {totals}; kernels move {format_bytes(self.bytes_moved)}"]
        lines += _table(
            "Kernels", ((k.graph, k.scheduler, format_bytes(k.bytes_moved).rjust(9), k.name) for k in self.kernels)
        )
        lines += _table("Library calls", ((call.graph, call.op) for call in self.library_calls))
        lines += _table("Fallbacks", ((call.graph, call.op, call.reason) for call in self.fallbacks))
        lines += _table("Cuts", ((reason,) for reason in self.cuts))
        return "\n".join(lines + ["", f"Incomplete: {self.incomplete}"] * bool(self.incomplete))

    __repr__ = __str__


def format_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def _table(title: str, rows: Iterable[tuple[str, ...]]) -> list[str]:
    """Equal rows fold into one, with a count."""
    counted = [(f"{count:4}x", *row) for row, count in Counter(rows).items()]
    widths = [max(map(len, column)) for column in zip(*counted)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in counted]
    return ["", title, *lines] if lines else []
