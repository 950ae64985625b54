"""How Triton spells the IR's dtypes, constants and ops. Where its semantics differ from ATen's, the fix is here."""

import math

import torch

from torchfuser.codegen.triton import instructions, packed_instructions, waits
from torchfuser.compat.float8 import float8_code, float8_overflow_code
from torchfuser.ir.expr import Apply, Const, Reduce
from torchfuser.ir.printer import INFIX, UNARY, Text, call, infix

PRELUDE = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"

# 8-bit floats are held as bytes, and converted by the helpers below. Triton's own types need sm_89,
# and do not overflow as eager's do.
_FLOAT8_MANTISSA = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
FLOAT8_CAPABILITY = 89  # from which a GPU converts to them

HELPERS = {
    **instructions.HELPERS,
    **packed_instructions.HELPERS,
    **waits.OVERLAP_HELPERS,
    **waits.TEAM_HELPERS,
    # tl.max and tl.min skip NaN.
    "maximum": "def maximum(a, b):\n    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)\n",
    "minimum": "def minimum(a, b):\n    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)\n",
    "multiply": "def multiply(a, b):\n    return a * b\n",
    # Tensor cores give each run of a row to the next of four threads. After this, one thread's runs were neighbours.
    "dealt_out": """def dealt_out(x, run: tl.constexpr):
    by_thread = tl.reshape(x, [x.shape[0], x.shape[1] // 64, 4, 16 // run, run])
    return tl.reshape(tl.permute(by_thread, (0, 1, 3, 2, 4)), x.shape)
""",
    "philox": """def philox(seed, stream, block):
    low = block.to(tl.uint32)
    zero = low * 0
    return tl.philox(seed, low, (block >> 32).to(tl.uint32), zero + stream, zero)
""",
    "random_word": """def random_word(seed, stream, block, word):
    a, b, c, d = philox(seed, stream, block)
    return tl.where(word < 2, tl.where(word == 0, a, b), tl.where(word == 2, c, d))
""",
    # The same words, where each four lanes of the last dimension share a block: one round serves all four.
    "random_words": """def random_words(seed, stream, block, fours: tl.constexpr):
    even, _ = tl.split(tl.reshape(block, (fours, 2, 2)))
    first, _ = tl.split(even)
    a, b, c, d = philox(seed, stream, first)
    return tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), block.shape)
""",
    # Adding a large power of two rounds a value to the format's spacing, and leaves its digits in the lowest bits.
    "to_float8": """def to_float8(x, MANTISSA: tl.constexpr, BIAS: tl.constexpr, OVERFLOW: tl.constexpr):
    bits = x.to(tl.int32, bitcast=True)
    exponent = tl.minimum(tl.maximum((bits >> 23) & 255, 128 - BIAS), 160)
    shifter = (exponent + (23 - MANTISSA)) << 23
    digits = (tl.abs(x) + shifter.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - shifter
    code = tl.minimum(((exponent - (128 - BIAS)) << MANTISSA) + tl.minimum(digits, 127), OVERFLOW)
    return (tl.where(x != x, 127, code) | ((bits >> 24) & 128)).to(tl.uint8)
""",
    "from_float8_e4m3fn": """def from_float8_e4m3fn(x):
    code = x.to(tl.uint16)
    half = (((code & 128) << 8) | ((code & 127) << 7)).to(tl.float16, bitcast=True)
    return tl.where((code & 127) == 127, float("nan"), half.to(tl.float32) * 256.0)
""",
    "from_float8_e5m2": """def from_float8_e5m2(x):
    return (x.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
""",
}

COMBINERS = {"prod": "multiply", "max": "maximum", "min": "minimum"}  # the helper of each reduction and scan

_FUNCTIONS = {
    "where": "tl.where",
    "fma": "tl.fma",
    "abs": "tl.abs",
    "fast_log2": "libdevice.fast_log2f",
}
_ROUNDED_IN_FLOAT32 = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn"}  # / and tl.sqrt are approximate


def dtype_text(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch.", "tl.")


def typed_constant(constant: Const, shape: str = "[]") -> Text:
    dtype = constant.dtype
    if dtype in _FLOAT8_MANTISSA:
        return call("tl.full", shape, str(float8_code(constant.value, dtype)), "tl.uint8")
    if constant.text == "-0.0":  # Triton turns the literal into +0.0
        text = f"tl.full({shape}, -2147483648, tl.int32).to(tl.float32, bitcast=True)"
        return Text(text if dtype == torch.float32 else f"{text}.to({dtype_text(dtype)})")
    if dtype == torch.bfloat16:
        return Text(f"tl.full({shape}, {_literal(constant)}, tl.float32).to(tl.bfloat16)")
    return call("tl.full", shape, _literal(constant), dtype_text(dtype))


def _spell_cast(value: Text, source: torch.dtype, dtype: torch.dtype, helpers: set[str], capability: int) -> Text:
    if source in _FLOAT8_MANTISSA:
        helpers.add(helper := str(source).replace("torch.", "from_"))
        return call(helper, value)
    if dtype in _FLOAT8_MANTISSA:
        overflow = str(float8_overflow_code(dtype))
        if capability >= FLOAT8_CAPABILITY:
            helpers.add(helper := str(dtype).replace("torch.", "to_"))
            return call(helper, value, overflow)
        helpers.add("to_float8")
        mantissa_bits = _FLOAT8_MANTISSA[dtype]
        exponent_bits = 7 - mantissa_bits
        bias = 2 ** (exponent_bits - 1) - 1
        return call("to_float8", value, str(mantissa_bits), str(bias), overflow)
    return Text(f"{value.above(UNARY)}.to({dtype_text(dtype)})")


def _literal(constant: Const) -> str:
    return constant.short_text if math.isfinite(constant.value) else f'float("{constant.text}")'


def bare_constant(constant: Const) -> Text | None:
    """A plain literal, if Triton is sure to give it the value and dtype that it has."""
    size = abs(constant.value)
    if constant.dtype == torch.float32:
        safe = constant.text != "-0.0" and not 0 < size < torch.finfo(torch.float32).smallest_normal
    else:
        safe = constant.dtype in (torch.int32, torch.int64) and size <= torch.iinfo(torch.int32).max
    return Text(_literal(constant), UNARY) if safe else None


def spell_apply(node: Apply, args: list[Text], helpers: set[str], capability: int) -> Text:
    op, operand = node.op, node.args[-1].dtype
    if op == "cast":
        return _spell_cast(args[0], operand, node.dtype, helpers, capability)
    if op == "bitcast":
        held_as = torch.uint8 if node.dtype in _FLOAT8_MANTISSA else node.dtype
        return Text(f"{args[0].above(UNARY)}.to({dtype_text(held_as)}, bitcast=True)")
    if op == "neg" and operand.is_floating_point:  # -x loses the sign of zero before Triton 3.7
        return infix("mul", args[0], Text("-1.0"))
    if op in ("neg", "not"):
        return Text(("-" if op == "neg" else "~") + args[0].above(UNARY), UNARY)
    if op in _ROUNDED_IN_FLOAT32 and operand == torch.float32:
        return call(_ROUNDED_IN_FLOAT32[op], *args)
    if op in INFIX:
        return infix(op, *args)
    if op in ("maximum", "minimum"):
        options = ["tl.PropagateNan.ALL"] if operand.is_floating_point else []
        return call(f"tl.{op}", *args, *options)
    if op in HELPERS:
        helpers.add(op)
        return call(op, *args)
    return call(_FUNCTIONS.get(op, f"libdevice.{op}"), *args)


def spell_reduce(node: Reduce, value: Text, dim: int | None, keep_dims: bool, helpers: set[str]) -> Text:
    options = ["keep_dims=True"] if keep_dims else []
    if node.op == "sum" or (node.op != "prod" and not node.dtype.is_floating_point):
        return call(f"tl.{node.op}", value, str(dim), *options)
    helper = COMBINERS[node.op]
    helpers.add(helper)
    return call("tl.reduce", value, str(dim), helper, *options)
