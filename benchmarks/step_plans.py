"""The launches and calls of whole steps that launches bound, on an H100. Nothing runs, and no GPU is needed.

    python -m benchmarks.step_plans [--match bert]

"a layer" divides all of a step by the model's layers, so the embedding and the head count too.
"""

import argparse

import torch

from benchmarks.decoders import DECODERS
from benchmarks.models import LAUNCH_BOUND
from torchfuser.frontend.options import PRODUCTS
from torchfuser.ir.target import H100
from torchfuser.tools.explain import plan_call

STEPS = {name: make for name, make in (LAUNCH_BOUND | DECODERS).items() if "resnet" not in name and "train" not in name}


def layers_of(module):
    return max(len(part) for part in module.modules() if isinstance(part, torch.nn.ModuleList | torch.nn.Sequential))


def steps_of(model, products):
    torch.compiler.reset()
    with torch.no_grad():
        return len(plan_call(model.module, model.inputs, target=H100, options={"products": products}).steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--match", default="", help="only the names that contain this")
    match = parser.parse_args().match
    if not (names := [name for name in STEPS if match in name]):
        parser.error(f"no model has {match!r} in its name")
    print(f"{'products':26}" + "".join(f"{products:>12}{'a layer':>9}" for products in PRODUCTS))
    for name in names:
        model = STEPS[name]("meta")
        counts = [steps_of(model, products) for products in PRODUCTS]
        print(
            f"{name:26}" + "".join(f"{count:12}{count / layers_of(model.module):9.1f}" for count in counts), flush=True
        )


if __name__ == "__main__":
    main()
