"""The plan of each workload for a named GPU, else for the one at hand, else for an H100. Nothing runs.

    python -m benchmarks.plans [--match softmax/] [--seed 1] [--gpu "RTX 4090"] [--compile] [--show] [--option NAME]
    python -m benchmarks.plans --limits --gpu all

"x floor" is the planned bytes over the floor: each input read once and each output written once.
--compile adds what the compiled code shows: the narrowest access to a large tensor (a tenth of the largest
launch's bytes), registers, spills, the most elements that change layout through shared memory, and the
static instructions per lane of the main kernel, if it has no loop.
"programs" is the fewest in a launch that moves over 10 MB.
--limits compiles every kernel, prints the most that each GPU is asked for, and fails if that is more than it has.
"""

import argparse
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from benchmarks import compiled_code
from benchmarks.workloads import WORKLOADS, workload_named
from benchmarks.workloads.floors import floor_bytes
from torchfuser.ir.nest import Loop
from torchfuser.ir.target import GPUS, target_for
from torchfuser.runtime.compiler import start_compiling
from torchfuser.tools.explain import plan_call

LARGE = 10e6  # bytes of a launch that should fill the GPU
NEAR_FLOOR = 1.1  # above this, the cause is printed


def launches_of(report):
    return [(launch, plan.context.example) for plan in report.plans for launch in plan.launches]


def planned(name, target, seed=None, options=None):
    work = workload_named(name, seed).make("meta")
    return work, plan_call(work.fn, work.args, dynamic=work.dynamic, target=target, options=options)


def resources_of(report):
    """What each distinct kernel takes of its GPU, by name."""
    kernels = {kernel.name: kernel for kernel in report.kernels}
    for kernel in kernels.values():
        start_compiling(kernel.launch.kernel, kernel.launch.target.capability)
    return {name: kernel.compiled() for name, kernel in kernels.items()}


def is_within_limits(resources, target):
    return resources.shared_bytes <= target.shared_bytes and resources.registers * resources.threads <= target.registers


def check_limits(names, target, seed, options=None):
    """Returns whether every kernel fits."""
    used = {}
    for name in names:
        _, report = planned(name, target, seed, options)
        used |= {f"{name}: {kernel}": resources for kernel, resources in resources_of(report).items()}
    shared = max((resources.shared_bytes for resources in used.values()), default=0)
    print(f"{target.name}: {len(used)} kernels, at most {shared} of {target.shared_bytes} bytes of shared memory")
    for name, resources in used.items():
        if not is_within_limits(resources, target):
            print(f"  beyond its limits: {name}, {resources}", flush=True)
        elif resources.spilled_bytes:
            print(f"  spills {resources.spilled_bytes} bytes: {name}", flush=True)
    return all(is_within_limits(resources, target) for resources in used.values())


def code_summary(report, count_instructions=False):
    launches, capability = launches_of(report), report.plans[0].context.target.capability
    kernels = list(dict.fromkeys(launch.kernel for launch, _ in launches))
    with ThreadPoolExecutor() as pool:
        inspected = pool.map(lambda kernel: compiled_code.inspect(kernel, capability, count_instructions), kernels)
        codes = dict(zip(kernels, inspected))
    least = max(launch.bytes_moved for launch, _ in launches) / 10
    widths = [
        width
        for launch, example in launches
        for width in compiled_code.large_access_widths(launch, example, codes[launch.kernel], least / len(launch.nests))
    ]
    main, _ = max(launches, key=lambda pair: pair[0].bytes_moved)
    instructions = None
    if count_instructions and len(main.nests) == 1 and not any(isinstance(s, Loop) for s in main.nests[0].body):
        tiling = main.nests[0].tiling
        instructions = codes[main.kernel].instructions.total() / (tiling.tile_elements / (32 * tiling.warps))
    return {
        "narrowest": min(widths, default=16),
        "registers": max(code.resources.registers for code in codes.values()),
        "spilled": sum(code.resources.spilled_bytes for code in codes.values()),
        "reshuffled": max(code.reshuffled for code in codes.values()),
        "instructions": instructions,
    }


def causes(report):
    """Why a plan moves more than the floor, as far as its schedules show."""
    found = set()
    for launch, _ in launches_of(report):
        for nest in launch.nests:
            loops = [statement for statement in nest.body if isinstance(statement, Loop)]
            if len(loops) > 1:
                found.add("a row does not fit in registers, so a second pass reads it again")
            if nest.tiling.style == "grid broadcast":
                found.add("a row is spread over programs, so the launch that applies its result reads it again")
    return "; ".join(
        sorted(found)
        or dict.fromkeys(cut.reason for cut in report.cuts)
        or ["values are saved, or overlapping reads repeat"]
    )


def print_plans(names, target, seed, compile, show, options=None):
    print(f"{'':38}{'launches':>9}{'fallbacks':>10}{'MB':>9}{'x floor':>8}{'programs':>9}", end="")
    print(f"{'access':>8}{'registers':>10}{'spills':>7}{'reshuffled':>11}{'instr/elem':>11}" if compile else "")
    ratios, above = [], []
    for name in names:
        work, report = planned(name, target, seed, options)
        ratios.append(report.bytes_moved / floor_bytes(work))
        grids = [e.estimate(x.invocation.programs) for x, e in launches_of(report) if x.bytes_moved > LARGE]
        line = f"{name:38}{len(report.kernels):9}{len(report.fallbacks):10}{report.bytes_moved / 1e6:9.1f}"
        line += f"{ratios[-1]:8.2f}{min(grids, default='-'):>9}"
        if compile:
            code = code_summary(report, count_instructions=True)
            instructions = f"{code['instructions']:.1f}" if code["instructions"] else "-"
            line += f"{code['narrowest']:6} B{code['registers']:10}{code['spilled']:7}"
            line += f"{code['reshuffled']:11}{instructions:>11}"
        print(line, flush=True)
        if show:
            print(report, *dict.fromkeys(kernel.source for kernel in report.kernels), sep="\n\n")
        if ratios[-1] > NEAR_FLOOR:
            above.append(f"  {name} {ratios[-1]:.2f}x: {causes(report)}")
    mean = statistics.geometric_mean(max(ratio, 1) for ratio in ratios)
    print(f"planned for {report.target}: {mean:.3f}x the floor (geometric mean of {len(ratios)}, none counted below 1)")
    if above:
        print(f"above {NEAR_FLOOR}x:", *above, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--match", default="", help="only the names that contain this")
    parser.add_argument("--seed", type=int, help="draw fresh sizes, as the race does")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--show", action="store_true", help="print each report and its kernels")
    parser.add_argument("--gpu", choices=[*GPUS, "all"])
    parser.add_argument("--limits", action="store_true")
    parser.add_argument("--option", action="append", default=[], help="switch this option of the backend on")
    options = parser.parse_args()
    switched_on = dict.fromkeys(options.option, True)
    names = [name for name in WORKLOADS if options.match in name]
    if not names:
        parser.error(f"no workload has {options.match!r} in its name")
    if options.gpu is None:
        targets = [target_for(torch.device("cpu"))]
    else:
        targets = list(GPUS.values()) if options.gpu == "all" else [GPUS[options.gpu]]
    if options.limits:
        fits = [check_limits(names, target, options.seed, switched_on) for target in targets]
        sys.exit(0 if all(fits) else "some kernels need more than their GPU has")
    for target in targets:
        print_plans(names, target, options.seed, options.compile, options.show, switched_on)


if __name__ == "__main__":
    main()
