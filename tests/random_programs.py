"""A Hypothesis strategy for small PyTorch programs: views, broadcasts, reductions, mutation, dtypes and strides.

Inputs are small whole numbers, so most results are exact in any order of summation. A value that
has been through softmax or a variance is inexact, and only continuous ops may follow it.
"""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from tests.harness import DEVICE

SIZES = [1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 24, 33, 70, 150, 301]
DTYPES = ["float32"] * 5 + ["bfloat16", "float16", "float64", "int64", "int32", "int8", "bool"]
MOST_ELEMENTS, LARGEST = 5000, 2048

# In a template, {x} and {y} are earlier values, {d} and {e} are dimensions of x, and {k} is 1, 2 or 3.
VIEWS = [
    "{x}.transpose({d}, {e})",
    "{x}.flatten({d})",
    "{x}.flatten(0, {d})",
    "{x}.unflatten({d}, ({k} + 1, -1))",
    "{x}.unflatten({d}, (-1, {k} + 1))",
    "{x}.unsqueeze({d})",
    "{x}.unsqueeze(0).expand({k}, *{x}.shape)",
    "{x}.narrow({d}, {k}, {x}.size({d}) - {k})",
    "{x}.narrow({d}, 0, {x}.size({d}) - {k})",
    "{x}.movedim({d}, 0)[{k} - 1 :: {k} + 1].movedim(0, {d})",
    "{x}.select({d}, -{k})",
    "{x}.chunk(2, {d})[-1]",
    "{x}.diagonal(0, {d}, {e})",
    "{x}.unfold({d}, {k} + 1, {k})",
]
MOVES = [
    "{x}.contiguous()",
    "{x}.flip({d})",
    "{x}.roll({k}, {d})",
    "torch.cat([{x}, {y}], {d})",
    "torch.cat([-{x}, {x}.narrow({d}, 0, 1), {x}], {d})",
    "torch.cat({x}.chunk(2, {d})[::-1], {d})",
    "torch.stack([{x}, {y}], {d})",
    "F.pad({x}, ({k}, 1), value=3)",
    "F.pad({x}, (0, 0, -1, {k}))",
    "{x}.repeat_interleave(2, {d})",
    "{x}.tile({k})",
    "F.pad({x}.flatten(0, -2).float(), ({k}, 1), mode='reflect')",
    "{x}.index_select({d}, (torch.arange(2 * {x}.size({d}), device={x}.device) * 0.4).long())",
    "{x}.tril()",
    "{x}.reshape({y}.shape)",
]
CONTINUOUS = [
    *("{x} + {y}", "{x} - {y}", "{x} * {y}", "torch.maximum({x}, {y})", "{x} + {y}.unsqueeze(-1)") * 2,
    "{x} * {k} - 1",
    "{x}.abs()",
    "{x}.relu()",
    "{x} + torch.arange({x}.size(-1), device={x}.device) % 5",
]
REDUCTIONS = [
    "wide({x}).sum({d})",
    "wide({x}).sum({d}, keepdim=True)",
    "wide({x}).sum(({d}, {e}))",
    "wide({x}).sum()",
    "{x}.amax({d})",
    "{x}.amin(({d}, {e}), keepdim=True)",
    "{x} - {x}.amax({d}, keepdim=True)",
    "{x} - {x}.amin(({d}, {e}), keepdim=True)",
    "{x} + wide({y}).sum({d}, keepdim=True)",
    "wide({x}).cumsum({d})",
]
DISCRETE = [
    "{x}.to(torch.{dtype})",
    "{x} > {y}",
    "torch.where({x} > 0, {x}, {y})",
    "{x} // ({k} + 1)",
    "{x} % ({k} + 1)",
    "{x}.argmax({d})",
    "({x} > 2).any({d})",
    "{x}.gather({d}, {y}.long() % {x}.size({d}))",
    "{x}.index_select({d}, {y}.flatten()[:7].long() % {x}.size({d}))",
    "{x}[{y}.flatten()[:5].long() % {x}.size(0) - 1]",
]
INEXACT = [
    "({x}.float() / 4).softmax({d})",
    "({x}.float() / 4).log_softmax({d})",
    "{x}.float().logsumexp({d})",
    "{x}.float().var({d}, correction=0, keepdim=True)",
    "{x}.float().mean({d}, keepdim=True)",
    "F.layer_norm({x}.float(), {x}.shape[{d} :], eps=1.0)",
    "({x}.float() / 64).sin()",
]
MUTATIONS = [
    "{x}.add_({y}.clone())",
    "{x}.copy_({y}.clone())",
    "{x}.mul_(-2)",
    "{x}.copy_({x}.flip({d}))",
    "{x}.sub_({x}.amax({d}, keepdim=True))",
    "{x}.select({d}, 0).fill_({k})",
    "{x}.narrow({d}, 1, {x}.size({d}) - 1).copy_({x}.narrow({d}, 0, {x}.size({d}) - 1).clone())",
]
FAMILIES = [VIEWS, VIEWS, MOVES, CONTINUOUS, CONTINUOUS, REDUCTIONS, REDUCTIONS, DISCRETE, INEXACT, MUTATIONS]


@dataclass
class Input:
    dims: list[int]  # which of the program's three sizes each dimension has
    dtype: str
    order: list[int]  # of the dimensions in memory
    gap: int  # elements skipped before each innermost row
    grad: bool

    def make(self, sizes, generator):
        shape = [sizes[self.dims[dim]] for dim in self.order]
        padded = [*shape[:-1], shape[-1] + self.gap] if shape else []
        values = torch.randint(-4, 5, padded, generator=generator).to(DEVICE, getattr(torch, self.dtype))
        values = values[..., self.gap :] if shape else values
        return values.permute([self.order.index(dim) for dim in range(len(shape))]).requires_grad_(self.grad)


@dataclass
class Program:
    inputs: list[Input]
    sizes: list[list[int]]  # one triple per call; several calls make the program dynamic
    small_gpu: bool
    lines: list[str] = field(default_factory=list)
    returned: list[int] = field(default_factory=list)

    def source(self, returned):
        body = [*self.lines, f"return [{', '.join(f'v{number}' for number in returned)}]"]
        return f"def fn({', '.join(f'v{n}' for n in range(len(self.inputs)))}):\n" + "".join(f"    {x}\n" for x in body)

    def function(self, returned=None):
        # A sum of 16-bit floats may round its partial sums anywhere.
        namespace = {"torch": torch, "F": F, "wide": lambda x: x.float() if x.is_floating_point() else x}
        exec(self.source(self.returned if returned is None else returned), namespace)
        return namespace["fn"]

    def calls(self):
        generator = torch.Generator().manual_seed(len(self.inputs))
        return [tuple(spec.make(sizes, generator) for spec in self.inputs) for sizes in self.sizes]

    def values(self):
        """Every value of the first call, or None if eager rejects the program or its numbers grow too large."""
        fn = self.function(range(len(self.inputs) + len(self.lines)))
        try:
            results = [fn(*args) for args in self.calls()]
        except (RuntimeError, IndexError, TypeError, ValueError):
            return None
        fits = lambda t: 0 < t.numel() <= 2 * MOST_ELEMENTS and t.dim() <= 5 and t.double().abs().max() <= LARGEST
        return results[0] if all(fits(t) for result in results for t in result) else None

    def __repr__(self):
        return f"\n{self.source(self.returned)}inputs={self.inputs}\nsizes={self.sizes} small_gpu={self.small_gpu}"


def _sizes(random):
    while True:
        sizes = [random.choice(SIZES) for _ in range(3)]
        if sizes[0] * sizes[1] * sizes[2] <= MOST_ELEMENTS:
            return sizes


def _input(random, trains):
    dims = random.choice([[0, 1, 2]] * 4 + [[1, 2], [1, 2], [2], [2], [0, 1], [2, 1], [0, 2, 1], []])
    order = random.sample(range(len(dims)), len(dims)) if random.random() < 0.3 else list(range(len(dims)))
    dtype = "float32" if trains else random.choice(DTYPES)
    return Input(dims, dtype, order, random.choice([0, 0, 0, 0, 1, 3]), trains)


def _program(random):
    trains = random.random() < 0.25
    inputs = [_input(random, trains) for _ in range(random.randint(1, 3))]
    inputs[0].dims, inputs[0].order = [0, 1, 2], random.choice([[0, 1, 2], [0, 1, 2], [0, 2, 1], [2, 0, 1]])
    calls = 2 if random.random() < 0.3 else 1
    program = Program(inputs, [_sizes(random) for _ in range(calls)], small_gpu=random.random() < 0.7)
    values, inexact, used, repeating = program.values(), set(), set(), set()
    wanted = random.randint(2, 10)
    for _ in range(60):
        if len(program.lines) == wanted:
            break
        count, family = len(values), random.choice(FAMILIES)
        x, y = max(random.randrange(count), random.randrange(count)), random.randrange(count)
        template = random.choice(family)
        operands = {x, y} if "{y}" in template else {x}
        tainted = not inexact.isdisjoint(operands)
        if (tainted and family in (DISCRETE, MUTATIONS)) or (trains and family is MUTATIONS):
            continue
        if trains and (
            "dtype" in template or (tainted and any(op in template for op in ("max", "min", "abs", "relu")))
        ):
            continue  # their gradients are not continuous
        if (trains and "//" in template) or (family is MUTATIONS and x in repeating):
            continue  # PyTorch has no derivative for the one, and refuses to trace a write through the other
        rank = max(values[x].dim(), 1)
        fields = {"d": random.randrange(rank), "e": random.randrange(rank), "k": random.randint(1, 3)}
        program.lines.append(
            f"v{count} = " + template.format(x=f"v{x}", y=f"v{y}", dtype=random.choice(DTYPES), **fields)
        )
        if (grown := program.values()) is None:
            program.lines.pop()
            continue
        values, used = grown, used | operands
        repeating |= {count} if x in repeating or "unfold" in template or "expand" in template else set()
        inexact |= {count} if tainted or family is INEXACT else set()
    made = range(len(inputs), len(values))
    program.returned = [number for number in made if number not in used or random.random() < 0.15]
    return program


programs = st.randoms(use_true_random=True).map(_program)
