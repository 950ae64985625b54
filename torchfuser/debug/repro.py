"""Tells a wrong result from rounding, and writes and runs the script that shows a wrong one again."""

import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from torchfuser.codegen.comments import comment
from torchfuser.codegen.host.writer import HostProgram
from torchfuser.codegen.triton.kernel import Kernel
from torchfuser.ir.target import H100, Target
from torchfuser.runtime.memory import spanned
from torchfuser.runtime.program import Linked

ROUNDINGS = 4  # of difference that need no explanation
MOST_JITTERED_RUNS = 100  # of ATen on slightly changed inputs, before a difference counts as a fault
JITTER_STEPS = 2  # the most by which such an input changes, in multiples of its dtype's epsilon

_SCRIPT = """\
{comments}import torch

from torchfuser.debug.repro import Case
from torchfuser.debug.repro import HostProgram
from torchfuser.debug.repro import Kernel
from torchfuser.debug.repro import Target
from torchfuser.debug.repro import reproduce

KERNELS = [
{kernels}]

GENERATED = {generated}

ATEN = {reference}

programs = HostProgram(GENERATED, KERNELS, ()), HostProgram(ATEN, (), ())
reproduce(Case(*programs, {target}, {sizes}), __file__)
"""


@dataclass(frozen=True)
class Mismatch:
    result: int
    description: str


@dataclass(frozen=True)
class Case:
    generated: HostProgram
    reference: HostProgram
    target: Target
    sizes: dict[str, Any]


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    """With the same strides, whatever they are."""
    return spanned(tensor.detach()).clone().as_strided(tensor.shape, tensor.stride())


class Reference:
    def __init__(self, program: HostProgram, device: torch.device) -> None:
        self.program, self.device = program, device

    def _run(self, inputs: list[torch.Tensor], sizes: dict[str, Any]) -> list[torch.Tensor]:
        def zeros(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
            return torch.empty_strided(shape, strides, dtype=dtype, device=self.device).zero_()

        return Linked(self.program, self.device, H100, Sizes=sizes, Empty=zeros).run(inputs)

    def first_mismatch(self, inputs: Sequence[Any], results: Sequence[Any], sizes: dict[str, Any]) -> Mismatch | None:
        """A sum that cancels, or a comparison on the edge, rightly differs by much more than one rounding.

        So a difference counts only if it is far beyond what a change in the inputs' last bits does to ATen.
        """
        noise = torch.Generator().manual_seed(0)
        for number, (got, want) in enumerate(zip(results, self._run(list(map(copy_of, inputs)), sizes))):
            wrong = ~_same(got, want, 0)
            for _ in range(MOST_JITTERED_RUNS):
                if not wrong.any():
                    break
                other = self._run([_jitter(x, noise) for x in inputs], sizes)[number]
                moved = (other.double() - want.double()).abs().nan_to_num(0, 0, 0)
                wrong &= ~_same(got, other, 0) & ~_same(got, want, 2 * moved.maximum(moved.median()))
            if wrong.any():
                at = tuple(wrong.nonzero()[0].tolist())
                counts = f"{int(wrong.sum())} of {wrong.numel()} elements"
                return Mismatch(number, f"{counts}, first at {list(at)}: {got[at].item()}, not {want[at].item()}")
        return None


def _same(got: torch.Tensor, want: torch.Tensor, slack: Any) -> torch.Tensor:
    if not want.is_floating_point():
        return got == want
    limits, got, want = torch.finfo(want.dtype), got.double(), want.double()
    finite = want.abs().nan_to_num(0, 0, 0)
    # Formulas are as accurate as eager's against a result's typical size, and not in each of its tails.
    slack = slack + ROUNDINGS * limits.eps * finite.maximum(finite.mean()) + limits.tiny
    return (got == want) | (got.isnan() & want.isnan()) | ((got - want).abs() <= slack)


def _jitter(tensor: torch.Tensor, noise: torch.Generator) -> torch.Tensor:
    copy = copy_of(tensor)
    if tensor.is_floating_point():
        flat = spanned(copy)
        steps = torch.randint(-JITTER_STEPS, JITTER_STEPS + 1, flat.shape, generator=noise, device="cpu").to(
            flat.device
        )
        flat.copy_(flat.double() * (1 + steps.double() * torch.finfo(flat.dtype).eps))
    return copy


def write_script(case: Case, inputs: Sequence[torch.Tensor], comments: Sequence[str]) -> str:
    """Returns a sentence that says where it is."""
    settings = lambda kernel: (f"{f.name}={_literal(getattr(kernel, f.name))}" for f in fields(Kernel))
    script = _SCRIPT.format(
        comments="".join(map(comment, comments)),
        kernels="".join(f"    Kernel({', '.join(settings(kernel))}),\n" for kernel in case.generated.kernels),
        generated=_literal(case.generated.source),
        reference=_literal(case.reference.source),
        target=case.target,
        sizes="{" + ", ".join(f"{name!r}: {_literal(value)}" for name, value in case.sizes.items()) + "}",
    )
    try:
        path = Path(tempfile.mkdtemp(prefix="torchfuser-mismatch-"), "reproduce.py")
        path.write_text(script, encoding="utf-8")
        with path.with_name("inputs.pt").open("wb") as file:
            torch.save(list(map(copy_of, inputs)), file)
    except (OSError, RuntimeError) as error:
        return f"a script that reproduces it could not be written: {error}"
    return f"to reproduce it, run {path}"


def _literal(value: Any) -> str:
    if isinstance(value, float):
        return f'float("{value}")'
    readable = isinstance(value, str) and "\n" in value and "'''" not in value and "\\" not in value
    return f"'''\\\n{value}'''" if readable else repr(value)


def reproduce(case: Case, script: str) -> None:
    """Exits with status 1 if the kernels still differ from ATen."""
    inputs = torch.load(Path(script).with_name("inputs.pt"))
    device = next((x.device for x in inputs if x.is_cuda), torch.device("cpu"))
    results = Linked(case.generated, device, case.target, Sizes=case.sizes).directly(list(map(copy_of, inputs)))
    if mismatch := Reference(case.reference, device).first_mismatch(inputs, results, case.sizes):
        sys.exit(f"{case.generated.kernels[-1].name} differs from ATen: {mismatch.description}")
    print("The kernels agree with ATen.")
