"""Assembles the Triton module of one launch, from one loop nest or from several side by side."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from torchfuser.codegen.triton import spelling
from torchfuser.codegen.triton.parameters import Assumption, Number
from torchfuser.codegen.triton.product_writer import ProductWriter
from torchfuser.codegen.triton.shared_memory import most_shared_bytes
from torchfuser.codegen.triton.writer import TritonWriter
from torchfuser.ir.nest import LoopNest, Tiling
from torchfuser.ir.sizes import Size, tidy
from torchfuser.ir.target import REGISTERS, RESERVED_SHARED_BYTES
from torchfuser.ir.tensor import Tensor
from torchfuser.ir.verify import verify
from torchfuser.schedulers.context import Context

# Ops that say little about what a kernel is for, and so name it last.
_PLAIN_OPS = frozenset("to_copy clone copy add sub mul div full where convert_element_type scalar_tensor".split())
MOST_WORDS = 3  # of a kernel's name, which should be readable in a profiler
LONGEST_WORD = 32

# LLVM merges branches that run the same code, by selecting among all their arguments in every thread.
# Past this many, an opaque copy of the program's number keeps each branch apart.
MOST_MERGEABLE_SECTIONS = 6


@dataclass(frozen=True)
class Cooperation:
    """What a kernel needs whose programs wait for each other."""

    programs: int  # that must all be resident at once
    registers: int  # the most that a thread may then have
    counters: int  # the pointer to those that must be zero when it starts
    words: int  # of the counters


@dataclass(frozen=True)
class Kernel:
    """All that is needed to compile or interpret a kernel. Equal kernels are compiled once."""

    name: str
    code: str
    pointers: tuple[torch.dtype, ...]
    numbers: tuple[tuple[torch.dtype, int], ...]  # each with a factor that it is known to have
    warps: int
    overread: tuple[int, ...]  # the pointers that are read up to the next 16-byte boundary
    overlaps: bool = False  # it waits for the kernel ahead of it by itself
    shared_limit: int | None = None  # the shared memory that a program may have, if a binary could need more
    cooperation: Cooperation | None = None


@dataclass(frozen=True)
class Invocation:
    """A kernel with the arguments that the host passes it."""

    kernel: Kernel
    tensors: tuple[Tensor, ...]
    numbers: tuple[Number, ...]
    programs: Size
    assumptions: tuple[Assumption, ...]


def generate(nests: Sequence[LoopNest], ops: Sequence[str], context: Context) -> Invocation:
    """Of nests that have been through nest/finish.py."""
    for nest in nests:
        verify(nest)
    writers = [(ProductWriter if nest.tiling.is_product else TritonWriter)(nest, context) for nest in nests]
    ends = [tidy(end) for end in accumulate(nest.tiling.programs for nest in nests)]
    sections: list[str] = []
    if len(writers) == 1:
        tensors, numbers = writers[0].parameters.tensors, writers[0].parameters.numbers
        body = writers[0].lines
    else:
        tensors, numbers, sections, body = _side_by_side(writers, ends)

    helpers = [spelling.HELPERS[name] for name in sorted(set().union(*(writer.helpers for writer in writers)))]
    helpers += {name: text for writer in writers for name, text in writer.generated_helpers.items()}.values()
    if any(re.search(r"\bprogram\b", line) for line in body):
        body = ["    program = tl.program_id(0)", *body]
    signature = ", ".join([*tensors.values(), *numbers.values()])
    entry = _after_name(signature, body)
    types = tuple(tensor.dtype for tensor in tensors), tuple((number.dtype, number.multiple_of) for number in numbers)

    warps = nests[0].tiling.warps
    digest = hashlib.sha256(repr((sections, entry, types, warps)).encode()).hexdigest()[:6]
    name = "_".join(["fused", *_name_words(ops), digest])
    code = "\n\n@triton.jit\n".join([spelling.PRELUDE, *helpers, *sections, f"def {name}{entry}"])
    overread = {tensor for nest in nests for tensor in nest.predicates.overread}
    kernel = Kernel(name, code, *types, warps, tuple(n for n, tensor in enumerate(tensors) if tensor in overread))
    if all(nest.overlap for nest in nests):
        kernel = replace(kernel, overlaps=True)
    shared_limit = context.target.shared_bytes
    if any(nest.tiling.waits for nest in nests):
        (tiling,) = (nest.tiling for nest in nests)  # with others beside it, its programs would not all be resident
        kernel = replace(kernel, cooperation=_cooperation(tiling, list(tensors)))
        shared_limit = min(shared_limit, context.target.sm_shared_bytes // tiling.resident - RESERVED_SHARED_BYTES)
    if max(map(most_shared_bytes, nests)) > shared_limit:
        kernel = replace(kernel, shared_limit=shared_limit)
    assumptions = tuple(dict.fromkeys(a for writer in writers for a in writer.parameters.assumptions))
    return Invocation(kernel, tuple(tensors), tuple(numbers), ends[-1], assumptions)


def _cooperation(tiling: Tiling, tensors: list[Tensor]) -> Cooperation:
    (counters,) = {wait.counters for wait in tiling.waits}
    registers = REGISTERS // (tiling.resident * tiling.threads)
    return Cooperation(tiling.programs, registers, tensors.index(counters), *counters.shape)


def _after_name(signature: str, body: Sequence[str]) -> str:
    """A function's text without its name, which is chosen from that text."""
    return f"({signature}):\n" + "".join(f"{line}\n" for line in body)


def _name_words(ops: Sequence[str]) -> list[str]:
    words = [re.sub(r"[^a-z0-9]+", "_", op.lower()).strip("_").removeprefix("native_") for op in ops]
    distinct = dict.fromkeys(word[:LONGEST_WORD] for word in words if word)
    return sorted(distinct, key=lambda word: word in _PLAIN_OPS)[:MOST_WORDS]


def _side_by_side(
    writers: list[TritonWriter], ends: list[Size]
) -> tuple[dict[Tensor, str], dict[Number, str], list[str], list[str]]:
    """Each nest becomes a function, and a binary search on the program's number picks one."""
    every = dict.fromkeys(tensor for writer in writers for tensor in writer.parameters.tensors)
    tensors = {tensor: f"tensor{n}" for n, tensor in enumerate(every)}
    numbers: dict[Number, str] = {}
    functions: dict[str, str] = {}
    argument = lambda number: numbers.setdefault(number, f"number{len(numbers)}")
    boundary = lambda size: str(size) if type(size) is int else argument(Number(size, torch.int32))

    def dispatch(first: int, last: int, indent: str) -> list[str]:
        if first < last:
            middle, deeper = (first + last) // 2, indent + "    "
            test = f"{indent}if program < {boundary(ends[middle])}:"
            return [test, *dispatch(first, middle, deeper), f"{indent}else:", *dispatch(middle + 1, last, deeper)]
        own = writers[first].parameters
        signature = ", ".join(["program", *own.tensors.values(), *own.numbers.values()])
        text = _after_name(signature, writers[first].lines)
        program = f"program - {boundary(ends[first - 1])}" if first else "program"
        if len(writers) > MOST_MERGEABLE_SECTIONS:
            program = (
                f'tl.inline_asm_elementwise("mov.b32 $0, $1; // {first}", "=r,r", [{program}], tl.int32, False, 1)'
            )
        args = [program, *(tensors[tensor] for tensor in own.tensors), *map(argument, own.numbers)]
        return [f"{indent}{functions.setdefault(text, f'section{len(functions)}')}({', '.join(args)})"]

    body = dispatch(0, len(writers) - 1, "    ")
    return tensors, numbers, [f"def {name}{text}" for text, name in functions.items()], body
