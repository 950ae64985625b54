"""Instructions that Triton would not choose, where arithmetic must keep up with memory, and the values that take them.

The interpreter replaces each helper by the function that it stands for, so tests/codegen/test_instructions.py evaluates
their text. Only the conversions need more than sm_75. An older GPU takes portable Triton in their place: a plain cast
to bfloat16, and `to_float8` in spelling.py.
"""

from collections.abc import Sequence
from typing import Any

import torch

from torchfuser.ir.expr import Apply
from torchfuser.ir.node import Node

BFLOAT16_CAPABILITY = 80  # from which a GPU converts to it
DIVISION_LANES = 4  # the quotients of one thread that share a branch to the slow division


def assembly_function(signature: str, assembly: str, result: str, before: Sequence[str] = ()) -> str:
    quoted = f'"""{assembly}"""' if "\n" in assembly else f'"{assembly}"'
    lines = [f"def {signature}:", *before, f"assembly: tl.constexpr = {quoted}", result]
    return "\n    ".join(lines) + "\n"


def _unary(name: str, assembly: str) -> str:
    result = 'return tl.inline_asm_elementwise(assembly, "=r,r", [x], tl.float32, True, 1)'
    return assembly_function(f"{name}(x)", assembly, result)


def _division(lanes: int) -> str:
    """With a correctly rounded reciprocal, one correction gives the correctly rounded quotient, unless it underflows.

    That is Algorithm 1 of Brisebarre, Muller and Raina (2004). It is trusted for a numerator of zero and for quotients
    above 2**-60 (0f21800000). The others, and all of a divisor that is given no reciprocal, take the hardware's
    division. Such a divisor has NaN for one, so that both tests fail: the first compares the numerator with it times 0.
    """
    # For each lane: the result, the numerator a, the divisor b and its reciprocal r.
    operands = [[f"${lane + lanes * kind}" for kind in range(4)] for lane in range(lanes)]
    lines = ["{", f".reg .pred exact, fine; .reg .f32 t, q<{lanes}>;", "setp.eq.u32 exact, 0, 0;"]
    for n, (_, a, b, r) in enumerate(operands):
        lines += [
            f"mul.rn.f32 q{n}, {a}, {r}; neg.f32 t, {a}; fma.rn.f32 t, q{n}, {b}, t; neg.f32 t, t;",
            f"fma.rn.f32 q{n}, t, {r}, q{n}; mul.rn.f32 t, {r}, 0f00000000; setp.eq.f32 fine, {a}, t;",
            f"abs.f32 t, q{n}; setp.gt.or.f32 fine, t, 0f21800000, fine; and.pred exact, exact, fine;",
        ]
    lines += ["@exact bra DONE;", *(f"div.rn.f32 q{n}, {a}, {b};" for n, (_, a, b, _) in enumerate(operands)), "DONE:"]
    lines += [*(f"mov.b32 {result}, q{n};" for n, (result, *_) in enumerate(operands)), "}"]
    assembly, constraints = "\n        ".join(lines), ",".join(["=r"] * lanes + ["r"] * 3 * lanes)
    before = 'reciprocal = tl.where((b > 2.0**-40) & (b < 2.0**40), tl.div_rn(1.0, b), float("nan"))'
    result = (
        f'return tl.inline_asm_elementwise(assembly, "{constraints}", [a, b, reciprocal], tl.float32, True, {lanes})'
    )
    return assembly_function("divide_by_shared(a, b)", assembly, result, [before])


def _to_float8(name: str, largest: int, test: str, limit: str) -> str:
    """The hardware saturates, where eager may overflow to the next code: past halfway from the largest value to it.

    The codes are mended four at a time, since taking them apart costs more than all the rest of a quantisation.
    """
    convert = f"cvt.rn.satfinite.{name[:4]}x2.f32"
    saturated = f".reg .b16 a, b; .reg .b32 c, t; {convert} a, $2, $1; {convert} b, $4, $3; mov.b32 c, {{a, b}};"
    mended = [saturated]
    for n in range(4):
        flipped = (largest ^ (largest + 1)) << 8 * n
        mended += [f"abs.f32 t, ${n + 1}; set.{test}.u32.f32 t, t, {limit}; and.b32 t, t, {flipped}; xor.b32 c, c, t;"]
    plain, overflowing = ("\n        ".join(["{", *lines, "mov.b32 $0, c; }"]) for lines in ([saturated], mended))
    return f'''def to_float8_{name}(x, OVERFLOW: tl.constexpr):
    assembly: tl.constexpr = """{plain}""" if OVERFLOW == {largest} else """{overflowing}"""
    return tl.inline_asm_elementwise(assembly, "=r,r,r,r,r", [x], tl.uint8, True, 4)
'''


def _from_float8() -> str:
    """Of e4m3fn, whose every value is a float16."""
    convert = "cvt.rn.f16x2.e4m3x2"
    assembly = f"{{ .reg .b16 a, b; mov.b32 {{a, b}}, $2; {convert} $0, a; {convert} $1, b; }}"
    result = 'return tl.inline_asm_elementwise(assembly, "=r,=r,r", [x], tl.float16, True, 4).to(tl.float32)'
    return assembly_function("from_float8_pairs(x)", assembly, result)


HELPERS = {
    # These two give zero for what would be subnormal.
    "fast_exp2": _unary("fast_exp2", "ex2.approx.ftz.f32 $0, $1;"),
    "fast_reciprocal": _unary("fast_reciprocal", "rcp.approx.ftz.f32 $0, $1;"),
    # The square of 2 ** (x * log2(e) / 2), which keeps subnormal results for one more instruction.
    "fast_exp": _unary("fast_exp", "mul.rn.f32 $0, $1, 0f3F38AA3B; ex2.approx.ftz.f32 $0, $0; mul.rn.f32 $0, $0, $0;"),
    # Triton converts one value at a time if it is widened again, at an eighth of the rate.
    "to_bfloat16": """def to_bfloat16(x):
    return tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, 2)
""",
    "to_float8_e4m3fn": _to_float8("e4m3fn", 0x7E, "gt", "0f43E80000"),  # 464
    "to_float8_e5m2": _to_float8("e5m2", 0x7B, "ge", "0f47700000"),  # 61440
    # Tensor cores would drop the last 13 bits, which makes every product too small.
    "to_tf32": _unary("to_tf32", "cvt.rna.tf32.f32 $0, $1;"),
    "from_float8_pairs": _from_float8(),
    "divide_by_shared": _division(DIVISION_LANES),
}


def _is(node: Node, *ops: str, dtype: torch.dtype = torch.float32) -> bool:
    return isinstance(node, Apply) and node.op in ops and node.dtype == dtype


def _is_widened(node: Any) -> bool:
    return _is(node, "cast") and node.args[0].dtype == torch.bfloat16


def _is_on_bfloat16(node: Node, *ops: str) -> bool:
    return _is(node, *ops) and all(map(_is_widened, node.operands))


def roundings(nodes: Sequence[Node]) -> set[Node]:
    """Casts to bfloat16 that are widened again, except after arithmetic that has instructions in that dtype."""
    casts = {node.operands[0] for node in nodes if _is_widened(node)}
    return {
        cast
        for cast in casts
        if _is(cast, "cast", dtype=torch.bfloat16) and not _is_on_bfloat16(cast.operands[0], "add", "sub", "mul")
    }


def narrow_quotients(nodes: Sequence[Node]) -> set[Node]:
    """Quotients of bfloat16 values that are only rounded to it. None is so near a tie that `/` could err."""
    others = (node.operands for node in nodes if not _is(node, "cast", dtype=torch.bfloat16))
    return {node for node in nodes if _is_on_bfloat16(node, "div")}.difference(*others)
