"""Runs the text of a helper of codegen/triton/instructions.py or packed_instructions.py on NumPy arrays, PTX included.

Each instruction is exact, as the PTX manual defines it, except that an `approx` one has no error beyond its rounding.
An instruction that is not listed here, or a register that is not declared or not set, is an error.
"""

import re
from types import SimpleNamespace

import numpy

BFLOAT16 = numpy.uint16  # held as its bits
BF16, F16 = (8, 7, 0x7F80), (5, 10, 0x7C00)  # the bits of the exponent and of the mantissa, and the code of infinity
SMALLEST_NORMAL = numpy.float32(2.0**-126)


def fma(a, b, c):
    return _unrounded_fma(a, b, c).astype(numpy.float32)


def _unrounded_fma(a, b, c):
    """The product is exact in float64. Its sum with c is rounded to odd there, so a second rounding does no harm."""
    product, addend = a.astype(numpy.float64) * b, c.astype(numpy.float64)
    total = product + addend
    of_addend = total - product
    lost = (product - (total - of_addend)) + (addend - of_addend)
    even_and_inexact = numpy.isfinite(total) & (lost != 0) & (total.view(numpy.int64) % 2 == 0)
    return numpy.where(even_and_inexact, numpy.nextafter(total, lost * numpy.inf), total)


def _flushed(x):
    return numpy.where(abs(x) < SMALLEST_NORMAL, x * 0, x)


def _magnitudes(codes, exponent_bits, mantissa_bits):
    exponents, mantissas = numpy.divmod(codes.astype(numpy.int64), 1 << mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    return numpy.ldexp((exponents > 0) + mantissas / 2**mantissa_bits, numpy.maximum(exponents, 1) - bias)


def _narrowed(x, exponent_bits, mantissa_bits, largest_code):
    """The code of the nearest value of a format, or of the even one at a tie, and at most `largest_code`."""
    values = _magnitudes(numpy.arange(largest_code + 1), exponent_bits, mantissa_bits)
    ties, size = (values[:-1] + values[1:]) / 2, abs(x).astype(numpy.float64)
    down, up = numpy.searchsorted(ties, size, "left"), numpy.searchsorted(ties, size, "right")
    sign = 1 << (exponent_bits + mantissa_bits)
    code = numpy.where(down % 2 == 0, down, up) | numpy.where(numpy.signbit(x), sign, 0)
    return numpy.where(numpy.isnan(x), sign - 1, code).astype(numpy.uint32)


def _pair(exponent_bits, mantissa_bits, largest_code):
    """A conversion of two values, of which the first takes the upper half."""
    narrowed = lambda x: _narrowed(x, exponent_bits, mantissa_bits, largest_code)
    return lambda upper, lower: narrowed(upper) << (1 + exponent_bits + mantissa_bits) | narrowed(lower)


def _widened(code, exponent_bits, mantissa_bits, infinity):
    """The value of a 16-bit code, in float64."""
    size = code & 0x7FFF
    finite = _magnitudes(size, exponent_bits, mantissa_bits)
    value = numpy.select([size < infinity, size == infinity], [finite, numpy.inf], numpy.nan)
    return numpy.where(code & 0x8000, -value, value)


def _in_halves(function, encoding):
    """Each half of the result comes from that half of the operands. Subnormals are kept, since none has `.ftz`."""

    def instruction(*registers):
        half = lambda shift: function(*(_widened(each >> shift & 0xFFFF, *encoding) for each in registers))
        return _pair(*encoding)(half(16), half(0))

    return instruction


def _from_e4m3(pair):
    """The upper byte gives the upper half. The format has no infinity, and one NaN of each sign."""

    def value(code):
        size = numpy.where(code & 0x7F == 0x7F, numpy.nan, _magnitudes(code & 0x7F, 4, 3))
        return numpy.where(code & 0x80, -size, size)

    return _pair(*F16)(value(pair >> 8), value(pair & 0xFF))


def _to_tf32(x):
    """To 11 significant bits, and away from zero at a tie."""
    exponent = numpy.maximum(numpy.frexp(x)[1], -125) - 11
    steps = numpy.floor(numpy.ldexp(abs(x).astype(numpy.float64), -exponent) + 0.5)
    return numpy.copysign(numpy.ldexp(steps, exponent), x).astype(numpy.float32).view(numpy.uint32)


def _permute(a, b, selectors):
    """Nibble n picks the result's byte n from a's bytes 0 to 3 and b's 4 to 7. Its top bit spreads that byte's sign."""
    source, result = b.astype(numpy.uint64) << 32 | a, 0
    for place in range(4):
        selector = selectors >> 4 * place
        byte = (source >> 8 * (selector & 7) & 0xFF).astype(numpy.uint32)
        result |= numpy.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


# For each, the kind of its result and of its operands (float, 32 bits, 16 bits or predicate), and its function.
INSTRUCTIONS = {
    "mov.b32": ("b", "b", lambda a: a),
    "and.b32": ("b", "bb", numpy.bitwise_and),
    "xor.b32": ("b", "bb", numpy.bitwise_xor),
    "shl.b32": ("b", "bb", numpy.left_shift),
    "shr.b32": ("b", "bb", numpy.right_shift),  # which fills with zeros
    "prmt.b32": ("b", "bbb", _permute),
    "sub.rn.f32": ("f", "ff", numpy.subtract),
    "neg.f32": ("f", "f", numpy.negative),
    "abs.f32": ("f", "f", numpy.abs),
    "mul.rn.f32": ("f", "ff", numpy.multiply),
    "div.rn.f32": ("f", "ff", numpy.divide),
    "fma.rn.f32": ("f", "fff", fma),
    "ex2.approx.ftz.f32": ("f", "f", lambda a: _flushed(numpy.exp2(a.astype(numpy.float64)).astype(numpy.float32))),
    "rcp.approx.ftz.f32": ("f", "f", lambda a: _flushed(1 / _flushed(a))),
    "setp.eq.u32": ("p", "bb", numpy.equal),
    "setp.eq.f32": ("p", "ff", numpy.equal),
    "setp.gt.or.f32": ("p", "ffp", lambda a, b, otherwise: (a > b) | otherwise),
    "set.gt.u32.f32": ("b", "ff", lambda a, b: numpy.where(a > b, 0xFFFFFFFF, 0)),
    "set.ge.u32.f32": ("b", "ff", lambda a, b: numpy.where(a >= b, 0xFFFFFFFF, 0)),
    "and.pred": ("p", "pp", numpy.logical_and),
    "cvt.rn.bf16x2.f32": ("b", "ff", _pair(*BF16)),
    "cvt.rna.tf32.f32": ("b", "f", _to_tf32),
    "cvt.rn.f16x2.e4m3x2": ("b", "h", _from_e4m3),
    "fma.rn.bf16x2": ("b", "bbb", _in_halves(_unrounded_fma, BF16)),
    "add.rn.f16x2": ("b", "bb", _in_halves(numpy.add, F16)),  # these three are exact in float64
    "sub.rn.f16x2": ("b", "bb", _in_halves(numpy.subtract, F16)),
    "mul.rn.f16x2": ("b", "bb", _in_halves(numpy.multiply, F16)),
    "cvt.rn.satfinite.e4m3x2.f32": ("h", "ff", _pair(4, 3, 0x7E)),
    "cvt.rn.satfinite.e5m2x2.f32": ("h", "ff", _pair(5, 2, 0x7B)),
}
STORAGE = {"f": numpy.uint32, "b": numpy.uint32, "h": numpy.uint16, "p": numpy.bool_}
DECLARED = {".f32": numpy.uint32, ".b32": numpy.uint32, ".b16": numpy.uint16, ".pred": numpy.bool_}


class Threads:
    """Many threads in step. A register is an array with one element for each."""

    def __init__(self, outputs, inputs):
        self.count = len(inputs[0])
        self.types = {f"${number}": numpy.uint32 for number in range(outputs + len(inputs))}
        self.registers = {f"${outputs + number}": value for number, value in enumerate(inputs)}
        self.active = numpy.ones(self.count, bool)
        self.waiting = {}  # the threads that have jumped ahead, by label
        self.jumped = numpy.zeros(self.count, bool)

    def run(self, assembly):
        body = assembly.strip().removeprefix("{").removesuffix("}")
        for statement in filter(None, map(str.strip, re.split(r";|(?<=:)", body))):
            if statement.endswith(":"):
                self.active |= self.waiting.pop(statement[:-1])
            elif jump := re.fullmatch(r"@(\w+) bra (\w+)", statement):
                self.waiting[jump[2]] = self.active & self._read(jump[1], "p")
                self.active &= ~self.waiting[jump[2]]
                self.jumped |= self.waiting[jump[2]]
            elif statement.startswith(".reg "):
                self._declare(*statement.split(maxsplit=2)[1:])
            else:
                self._execute(*statement.split(maxsplit=1))
        assert not self.waiting, "a label is missing"

    def _declare(self, type_name, names):
        for name in names.split(", "):
            numbered = re.fullmatch(r"(\w+)<(\d+)>", name)
            each = [f"{numbered[1]}{number}" for number in range(int(numbered[2]))] if numbered else [name]
            self.types |= dict.fromkeys(each, DECLARED[type_name])

    def _execute(self, instruction, operands):
        result_kind, kinds, function = INSTRUCTIONS[instruction]
        target, *sources = re.findall(r"\{.*?\}|[\w$]+", operands)
        result = function(*(self._read(source, kind) for source, kind in zip(sources, kinds, strict=True)))
        if target.startswith("{"):
            assert instruction == "mov.b32", "only a move unpacks"
            lower, upper = target[1:-1].split(", ")
            self._write(lower, "h", result & 0xFFFF)
            self._write(upper, "h", result >> 16)
        else:
            self._write(target, result_kind, result)

    def _write(self, target, kind, result):
        assert self.types[target] == STORAGE[kind], f"{target} has the wrong type"
        result = result.view(numpy.uint32) if kind == "f" else result.astype(self.types[target])
        if not self.active.all():
            result = numpy.where(self.active, result, self.registers[target])
        self.registers[target] = result

    def _read(self, operand, kind):
        if operand.startswith("{"):
            lower, upper = (self._read(half, "h").astype(numpy.uint32) for half in operand[1:-1].split(", "))
            value = upper << 16 | lower
        elif operand[0].isdigit():
            assert operand.startswith("0f") == (kind == "f"), f"{operand} has the wrong type"
            value = numpy.full(self.count, int(operand[2:], 16) if kind == "f" else int(operand, 0), numpy.uint32)
        else:
            value = self.registers[operand]
        assert value.dtype == STORAGE[kind], f"{operand} has the wrong type"
        return value.view(numpy.float32) if kind == "f" else value


class Block(numpy.ndarray):
    """An array with Triton's method for a cast."""

    def to(self, dtype):
        assert BFLOAT16 not in (self.dtype, dtype)
        return self.astype(dtype)


class Helper:
    """A helper as a function of flat arrays. After a call, `threads` tells which ones took a jump."""

    def __init__(self, text):
        language = SimpleNamespace(
            constexpr=object,
            float32=numpy.float32,
            float16=numpy.float16,
            bfloat16=BFLOAT16,
            uint8=numpy.uint8,
            abs=numpy.abs,
            where=numpy.where,
            div_rn=numpy.divide,
            inline_asm_elementwise=self._inline_asm,
        )
        defined = {}
        exec(text, {"tl": language}, defined)
        (self.function,) = defined.values()

    def __call__(self, *args):
        with numpy.errstate(all="ignore"):
            return numpy.asarray(self.function(*args))

    def _inline_asm(self, assembly, constraints, args, dtype, _is_pure, pack):
        """A thread takes `pack` neighbours of each argument. Narrow values share a register, from its low end."""
        inputs = [register for arg in args for register in arg.reshape(-1, pack).view(numpy.uint32).T]
        outputs = pack * numpy.dtype(dtype).itemsize // 4
        assert constraints.split(",") == ["=r"] * outputs + ["r"] * len(inputs)
        self.threads = Threads(outputs, inputs)
        self.threads.run(assembly)
        results = numpy.stack([self.threads.registers[f"${n}"] for n in range(outputs)], 1)
        return results.view(dtype).reshape(-1).view(Block)
