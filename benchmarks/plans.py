"""The plan of each workload for the GPU at hand, or else an H100. Nothing runs.

    python -m benchmarks.plans [--suite workloads] [--match softmax] [--compile] [--show]

"x floor" is the planned bytes over the floor: each input read once and each output written once.
--compile adds what the compiled code shows: the narrowest access to a large tensor (a tenth of the largest
launch's bytes), registers, spills, the most elements that change layout through shared memory, and the
static instructions per lane of the main kernel, if it has no loop.
"programs" is the fewest in a launch that moves over 10 MB.
"""

import argparse
import importlib
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._pytree import tree_leaves

from benchmarks import compiled_code
from torchfuser.frontend.explain import plan_call
from torchfuser.ir.nest import Loop

LARGE = 10e6


def size(tensors):
    return sum(t.numel() * t.element_size() for t in tensors)


def floor_bytes(work):
    """For training, the backward pass also reads the inputs and the outputs' gradients, and writes the inputs'."""
    inputs = tree_leaves(work.args)
    trained = [t for t in inputs if t.requires_grad]
    with torch.no_grad():
        floor = size(inputs) + size(tree_leaves(work.fn(*work.args)))
    return work.floor_bytes or (2 * floor + size(trained) if trained else floor)


def launches_of(report):
    return [(launch, plan.context.example) for plan in report.plans for launch in plan.launches]


def code_summary(report, capability=90):
    launches = launches_of(report)
    kernels = list(dict.fromkeys(launch.kernel for launch, _ in launches))
    with ThreadPoolExecutor() as pool:
        codes = dict(zip(kernels, pool.map(lambda kernel: compiled_code.inspect(kernel, capability, True), kernels)))
    least = max(launch.bytes_moved for launch, _ in launches) / 10
    widths = [
        width
        for launch, example in launches
        for width in compiled_code.large_access_widths(launch, example, codes[launch.kernel], least / len(launch.nests))
    ]
    main, _ = max(launches, key=lambda pair: pair[0].bytes_moved)
    tiling, straight = main.nests[0].tiling, not any(isinstance(s, Loop) for s in main.nests[0].body)
    per_thread = tiling.tile_elements / (32 * tiling.warps)
    return {
        "narrowest": min(widths, default=16),
        "registers": max(code.registers for code in codes.values()),
        "spilled": sum(code.spilled_bytes for code in codes.values()),
        "reshuffled": max(code.reshuffled for code in codes.values()),
        "instructions": codes[main.kernel].instructions.total() / per_thread
        if straight and len(main.nests) == 1
        else None,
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


def print_plans(suite, match, compile=False, show=False):
    print(f"{'':34}{'launches':>9}{'fallbacks':>10}{'MB':>9}{'x floor':>8}{'programs':>9}", end="")
    print(f"{'access':>8}{'registers':>10}{'spills':>7}{'reshuffled':>11}{'instr/elem':>11}" if compile else "")
    ratios, above = [], []
    for name, make in importlib.import_module(f"benchmarks.{suite}").WORKLOADS.items():
        if match not in name:
            continue
        work = make()
        report = plan_call(work.fn, work.args, dynamic=work.dynamic)
        ratios.append(report.bytes_moved / floor_bytes(work))
        grids = [e.estimate(x.invocation.programs) for x, e in launches_of(report) if x.bytes_moved > LARGE]
        line = f"{name:34}{len(report.kernels):9}{len(report.fallbacks):10}{report.bytes_moved / 1e6:9.1f}"
        line += f"{ratios[-1]:8.2f}{min(grids, default='-'):>9}"
        if compile:
            code = code_summary(report)
            instructions = f"{code['instructions']:.1f}" if code["instructions"] else "-"
            line += f"{code['narrowest']:6} B{code['registers']:10}{code['spilled']:7}"
            line += f"{code['reshuffled']:11}{instructions:>11}"
        print(line, flush=True)
        if show:
            print(report, *dict.fromkeys(kernel.source for kernel in report.kernels), sep="\n\n")
        if ratios[-1] > 1.1:
            above.append(f"  {name} {ratios[-1]:.2f}x: {causes(report)}")
    mean = statistics.geometric_mean(max(ratio, 1) for ratio in ratios)
    print(f"planned for {report.target}: {mean:.3f}x the floor (geometric mean of {len(ratios)}, none counted below 1)")
    print("\n".join(["above 1.1x:", *above] if above else []))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--suite", default="workloads")
    parser.add_argument("--match", default="")
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--show", action="store_true", help="print each report and its kernels")
    print_plans(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
