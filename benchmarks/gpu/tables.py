"""The tables of docs/performance.md, from results.json alone."""

import statistics
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from benchmarks.backends import INDUCTOR, OUR_VARIANTS, OURS
from benchmarks.refit import FITTED

TEST_STAGES = {
    "risky": "Replay, and tests that need a GPU",
    "suite": "The others",
    "overlap": "With `overlap_launches`",
    "waits": "With `grid_waits`",
}
KERNEL_STAGES = {
    "fresh": "Workloads at fresh sizes",
    "fitted": "Workloads at the sizes that were fitted on",
    "regions": "Regions",
    "fresh_regions": "Regions at fresh sizes",
}
MODEL_STAGES = {"models": "Launch-bound models", "training": "Large training steps", "decoders": "Decoders"}
OPTION_STAGES = {
    "options": "torchfuser's options",
    "decoder_options": "Decoders with `overlap_launches`",
    "grid_waits": "Norms with `grid_waits`",
    "fresh_grid_waits": "Norms with `grid_waits`, at fresh sizes",
}

KERNEL_TOLERANCE = 3e-2  # the relative distance from eager's results: a few roundings to bfloat16
MODEL_TOLERANCE = 1e-1  # such roundings add up over the layers
SLOWER = 1.03  # a smaller loss to Inductor is not listed
FAR_FROM_FLOOR, AIM = 2.3, 2  # where Inductor's best is so far off the floor, the aim is this multiple of its speed
MOST_PROBLEMS = 40  # the JSON has them all


@dataclass
class Row:
    """The entries of one workload or model, by backend."""

    name: str
    entries: dict[str, dict]
    tolerance: float
    is_whole: bool  # until all its cases are done, the best time so far must not pass for Inductor's best

    def is_wrong(self, backend: str) -> bool:
        error = self.entries.get(backend, {}).get("error")
        return error is not None and not error < self.tolerance

    def figure(self, backend: str, key: str = "us") -> float | None:
        """A wrong result of ours has no figures. Inductor's count regardless, so that doubt never favours us."""
        if backend not in INDUCTOR and self.is_wrong(backend):
            return None
        return self.entries.get(backend, {}).get(key)

    @property
    def best(self) -> float | None:
        return min((us for us in map(self.figure, INDUCTOR) if us is not None), default=None)

    @property
    def speedup(self) -> float | None:
        if not self.is_whole or self.best is None or self.figure(OURS) is None:
            return None
        return self.best / self.figure(OURS)


def rows_of(results: dict, stage: str) -> list[Row]:
    entries, unfinished = {}, set()
    for case, record in results["stages"].get(stage, {}).items():
        name = case.partition(": ")[0]
        entries.setdefault(name, {}).update(record["steps"])
        if not record["done"]:
            unfinished.add(name)
    tolerance = KERNEL_TOLERANCE if stage in KERNEL_STAGES or "grid_waits" in stage else MODEL_TOLERANCE
    return [Row(name, own, tolerance, is_whole=name not in unfinished) for name, own in entries.items() if own]


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}x"


def mean(ratios) -> str:
    ratios = list(ratios)
    return times(statistics.geometric_mean(ratios)) if ratios else ""


def table(title: str, header: list[str], lines: list[list[str]]) -> Iterator[str]:
    if lines:
        cells = [header, ["---"] * len(header), *lines]
        yield f"## {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in cells)


def heading(results: dict) -> Iterator[str]:
    setup = results["setup"]
    if not setup["measured"]:
        yield "**NOT MEASURED. This is a dry run, and every figure below is a stand-in.**"
    hosts = dict.fromkeys(f"{part['cores']} cores of {part['cpu']}" for part in results["parts"])
    yield (
        f"{setup['gpu'] or 'No GPU'} with {' or '.join(hosts)}; torch {setup['torch']}, Triton {setup['triton']}, "
        f"Python {setup['python']}; commit {results['commit'] or 'unknown'}, source {setup['source']}; "
        f"seed {results['seed']}."
    )


def suite_table(results: dict) -> Iterator[str]:
    lines = []
    for stage, title in TEST_STAGES.items():
        entries = {test: entry for row in rows_of(results, stage) for test, entry in row.entries.items()}
        outcomes = Counter("failed" if "failure" in entry else entry.get("outcome") for entry in entries.values())
        if entries:
            lines.append([title, *(str(outcomes[outcome]) for outcome in ("passed", "failed", "skipped"))])
    return table("Tests", ["", "Passed", "Failed", "Skipped"], lines)


def compared(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row.speedup is not None]


def coverage(rows: list[Row], results: dict, stage: str) -> str:
    """How many rows a mean covers, and in how many of them a mode of Inductor's gave no time."""
    names = {case.partition(": ")[0] for case in results["stages"][stage]}
    text = f"{len(rows)} of {len(names)}"
    if short := sum(any("failure" in row.entries.get(mode, {}) for mode in INDUCTOR) for row in rows):
        text += f"; a mode of Inductor's failed in {short}"
    return text


def slower(rows: list[Row]) -> str:
    losses = sorted(((1 / row.speedup, row.name) for row in rows), reverse=True)
    return ", ".join(f"`{name}` {loss - 1:.0%}" for loss, name in losses if loss > SLOWER) or "None"


def kernel_summary(results: dict) -> Iterator[str]:
    lines = []
    for stage, title in KERNEL_STAGES.items():
        rows = [row for row in compared(rows_of(results, stage)) if row.figure("floor")]
        if not rows:
            continue
        far = [row for row in rows if row.best >= FAR_FROM_FLOOR * row.figure("floor")]
        lines.append(
            [
                f"{title} ({coverage(rows, results, stage)})",
                f"**{mean(row.speedup for row in rows)}**",
                mean(row.figure(OURS) / row.figure("floor") for row in rows),
                mean(row.best / row.figure("floor") for row in rows),
                mean(row.figure("default") / row.figure("floor") for row in rows if row.figure("default")),
                f"{sum(row.speedup >= AIM for row in far)} of {len(far)}",
                slower(rows),
            ]
        )
    header = ["Geometric means", "Speed over Inductor's best", "Time over the floor: torchfuser", "Inductor's best"]
    header += ["Its default", f"{AIM}x as fast, where its best is {FAR_FROM_FLOOR}x off the floor"]
    return table("Kernels", [*header, f"Over {SLOWER - 1:.0%} slower than its best"], lines)


def model_summary(results: dict) -> Iterator[str]:
    lines = []
    for stage, title in MODEL_STAGES.items():
        if rows := compared(rows_of(results, stage)):
            best = mean(row.speedup for row in rows)
            default = mean(row.figure("default") / row.figure(OURS) for row in rows if row.figure("default"))
            lines.append([f"{title} ({coverage(rows, results, stage)})", f"**{best}**", default, slower(rows)])
    header = ["Geometric means", "Speed over Inductor's best", "Over its default"]
    return table("Models", [*header, f"Over {SLOWER - 1:.0%} slower than its best"], lines)


def label(backend: str) -> str:
    return f"Inductor: {backend}" if backend in INDUCTOR else backend


def time_table(results: dict, stage: str, title: str) -> Iterator[str]:
    rows = rows_of(results, stage)
    columns = [key for key in ("floor", "eager", *INDUCTOR, OURS, *OUR_VARIANTS) if any(key in r.entries for r in rows)]
    header = ["Microseconds", *map(label, columns)]
    lines = [[f"`{row.name}`", *(number(row.figure(column)) for column in columns)] for row in rows]
    if compared(rows):
        header.append("Speed over Inductor's best")
        for row, line in zip(rows, lines):
            line.append(times(row.speedup))
    if stage in KERNEL_STAGES:
        header.append("Sizes")
        for row, line in zip(rows, lines):
            line.append(", ".join(map(str, row.figure("floor", "sizes") or ())))
    return table(title, header, lines)


def inside_table(results: dict) -> Iterator[str]:
    columns = [(backend, key) for key in ("generated_us", "peak_mb") for backend in ("default", OURS)]
    rows = [row for stage in MODEL_STAGES for row in rows_of(results, stage)]
    lines = [[f"`{row.name}`", *(number(row.figure(*column)) for column in columns)] for row in rows]
    header = ["", "Microseconds in generated kernels: Inductor's default", OURS, "Peak MB: Inductor's default", OURS]
    return table("Inside a step", header, lines)


def compile_table(results: dict) -> Iterator[str]:
    columns = ("aot_eager", "default", OURS)
    lines = [
        [f"`{row.name}`, {caches} caches", *(number(row.figure(backend, caches)) for backend in columns)]
        for row in rows_of(results, "compile")
        for caches in ("empty", "warm")
    ]
    return table("Compile time", ["Seconds to the first step", *map(label, columns)], lines)


def fitted_rules(results: dict) -> dict | None:
    """The refit that was begun last, among those that finished."""
    fits = [row.entries[FITTED] for row in rows_of(results, "refit") if FITTED in row.entries]
    return fits[-1] if fits else None


def refit_table(results: dict) -> Iterator[str]:
    if fit := fitted_rules(results):
        lines = [[f"`{rule}`", str(value), str(fit["after"][rule])] for rule, value in fit["before"].items()]
        yield from table(f"Refit: {fit['time_ratio']:.3f}x the time", ["Rule", "Before", "After"], lines)


@dataclass
class Problem:
    where: str
    what: str
    is_ours: bool  # and not a peer's, or that of tile rules that were only tried


def gist(text: str) -> str:
    """The first line that pytest marks as an error, or else the end of the text."""
    lines = text.strip().splitlines() or [""]
    marked = [line.removeprefix("E").strip() for line in lines if line.startswith("E  ")]
    return marked[0] if marked else " ".join(lines[-2:]).strip()


def problems(results: dict) -> Iterator[Problem]:
    for stage, records in results["stages"].items():
        for case, record in records.items():
            if "failure" in record:
                yield Problem(f"{stage}: {case}", gist(record["failure"]), is_ours=True)
        found = {}  # each share of the tests reports a file that cannot be imported
        for row in rows_of(results, stage):
            for step, entry in row.entries.items():
                where = f"{stage}: {step}" if stage in TEST_STAGES else f"{stage}: {row.name}: {label(step)}"
                is_ours = step not in INDUCTOR and step != "eager" and stage != "refit"
                if "failure" in entry:
                    found[where] = Problem(where, gist(entry["failure"]), is_ours)
                elif row.is_wrong(step):
                    found[where] = Problem(where, f"differs from eager by {entry['error']:.1e}", is_ours)
        yield from found.values()


def closing(results: dict) -> Iterator[str]:
    found = sorted(problems(results), key=lambda problem: not problem.is_ours)
    if found:
        lines = [f"- {problem.where}: {problem.what[-200:]}" for problem in found[:MOST_PROBLEMS]]
        yield "\n".join([f"## Problems ({len(found)})\n", *lines])
    left = {stage: sum(not r["done"] for r in records.values()) for stage, records in results["stages"].items()}
    remaining = [f"{stage} ({count})" for stage, count in left.items() if count]
    yield f"Cases that remain: {', '.join(remaining) or 'none'}."


def markdown(results: dict) -> str:
    """The summaries come last, where a terminal shows them."""
    sections = list(heading(results))
    details = KERNEL_STAGES | MODEL_STAGES | OPTION_STAGES | {"host": "The host's time for a call"}
    for stage, title in details.items():
        sections += time_table(results, stage, title)
    for section in (inside_table, compile_table, refit_table, suite_table, kernel_summary, model_summary, closing):
        sections += section(results)
    return "\n\n".join(sections)
