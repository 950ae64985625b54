"""The helpers that are written in PTX. On the CPU their text is evaluated, and on a GPU the same cases are run.

Triton's interpreter can test none of this: it is given PyTorch's functions in their place.
"""

import random
from fractions import Fraction

import numpy
import pytest
import torch
import triton.language as tl

from tests.codegen import ptx
from tests.harness import DEVICE, recording
from torchfuser.codegen.triton import packed_instructions
from torchfuser.codegen.triton.instructions import DIVISION_LANES, HELPERS
from torchfuser.compat.float8 import float8_overflow_code
from torchfuser.compat.triton_interpreter import run_programs, scalar
from torchfuser.compat.triton_types import TRITON_TYPES
from torchfuser.runtime import interpreter

FLOAT8S = {"to_float8_e4m3fn": torch.float8_e4m3fn, "to_float8_e5m2": torch.float8_e5m2}
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def evaluated(helper, *args):
    """A helper's result for some tensors, which broadcast, and then its constants."""
    tensors = torch.broadcast_tensors(*(arg for arg in args if isinstance(arg, torch.Tensor)))
    result = helper(*(tensor.flatten().contiguous().numpy() for tensor in tensors), *args[len(tensors) :])
    return torch.from_numpy(result).view(tensors[0].shape)


def launched(name, fn, *args):
    with recording(audit=False) as record:
        result = torch.compile(fn, backend="torchfuser", fullgraph=True)(*(arg.to(DEVICE) for arg in args))
    assert any(f"def {name}(" in kernel.code for kernel in record.launched)
    return result.cpu()


def wrong(got, want):
    """How many elements have other bits. One NaN is as good as another."""
    integer = INTEGERS[want.itemsize]
    same = (got.view(integer) == want.view(integer)) | (got.float().isnan() & want.float().isnan())
    return int((~same).sum())


def any_bits(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32).view(torch.float32)


def test_the_evaluators_fma_rounds_once():
    """1 + 2**-24 + 2**-60 is above a tie of float32, but would be rounded onto it in float64."""
    a, b = numpy.float32([2**-12 + 2**-24]), numpy.float32([2**-12 - 2**-24 + 2**-36])
    assert Fraction(float(a[0])) * Fraction(float(b[0])) == Fraction(2**36 + 1, 2**60)
    assert ptx.fma(a, b, numpy.float32([1])) == 1 + 2**-23
    assert ptx.fma(-a, b, numpy.float32([1 + 2**-22])) == 1 + 2**-23


# A divisor that many lanes share


def near_ties(count):
    """Numerators and divisors whose quotients are as near to a tie as any can be: a * 2**25 = b * odd + 1 or - 1."""
    draw, pairs = random.Random(0), []
    while len(pairs) < count:
        b, side = draw.randrange(2**23 + 1, 2**24, 2), draw.choice([1, -1])
        odd = -side * pow(b, -1, 2**25) % 2**25
        if odd > 2**24:
            pairs.append(((b * odd + side) // 2**25, b))
    return torch.tensor(pairs, dtype=torch.float32).div(2**23).t()[..., None]


def ordinary_divisions(rows, length):
    """Each row has one divisor. All must take the fast path, zeros included."""
    numerators, divisors = near_ties(rows)
    scales = torch.randint(-20, 20, (rows, length)).float().exp2() * torch.randn(rows, length).sign()
    all_ones = torch.full((rows, 1), 2 - 2**-23)
    a = torch.cat([numerators * scales, torch.randn(2 * rows, length), torch.randn(rows, length).relu() * -1])
    a[-rows:, ::2] *= -1
    return a, torch.cat([divisors, all_ones, torch.randn(2 * rows, 1).mul(6).exp2()])


def hostile_divisions(rows, length):
    """Any bits at all, and the values around each limit of the fast path, both alone in a thread and mixed."""
    limits = torch.tensor([0, 1, 3, torch.inf, torch.nan, *(2.0**n for n in (-149, -126, -100, -60, -40, 40, 127))])
    edges = torch.cat([limits, limits.nextafter(limits * 0), limits.nextafter(limits * 2 + 1)])
    edges = torch.cat([edges, -edges])
    b = torch.cat([edges, any_bits(rows), torch.randn(rows).mul(25).exp2()])[:, None]
    quarter = length // 4
    mixed = edges[torch.randint(len(edges), (len(b), quarter))]
    alone = mixed[:, ::DIVISION_LANES].repeat_interleave(DIVISION_LANES, 1)
    quotients = torch.randint(-150, 128, (len(b), 1)).float().exp2() * torch.randn(len(b), quarter)
    return torch.cat([mixed, alone, any_bits(len(b), quarter), quotients * b], 1), b


@pytest.mark.quick
def test_ordinary_quotients_are_exact_without_the_hardwares_division():
    helper, (a, b) = ptx.Helper(HELPERS["divide_by_shared"]), ordinary_divisions(4096, 16)
    assert wrong(evaluated(helper, a, b), a / b) == 0
    assert helper.threads.jumped.all()


def test_hostile_quotients_are_exact():
    helper, (a, b) = ptx.Helper(HELPERS["divide_by_shared"]), hostile_divisions(512, 512)
    assert wrong(evaluated(helper, a, b), a / b) == 0
    assert 0.1 < helper.threads.jumped.mean() < 0.9


@pytest.mark.parametrize(
    ("sound", "faulty"),
    [
        ("fma.rn.f32 q2, t, $14, q2;", ""),
        ("0f21800000", "0f00000000"),
        ("and.pred exact, exact, fine", "and.pred exact, fine, fine"),
        ("b > 2.0**-40", "b > -1.0"),
        ("b < 2.0**40", "b < 3e38"),
    ],
    ids=["no correction", "tiny quotients", "only the last lane", "small divisors", "large divisors"],
)
def test_those_cases_show_a_fault_in_the_division(sound, faulty):
    assert sound in HELPERS["divide_by_shared"]
    helper = ptx.Helper(HELPERS["divide_by_shared"].replace(sound, faulty))
    assert any(
        wrong(evaluated(helper, a, b), a / b) for a, b in [ordinary_divisions(64, 16), hostile_divisions(512, 512)]
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("divisions", [ordinary_divisions, hostile_divisions])
def test_a_gpu_divides_by_a_shared_value_exactly(divisions, dtype):
    a, b = (operand.to(dtype) for operand in divisions(4096, 2048))
    assert wrong(launched("divide_by_shared", torch.div, a, b), a / b) == 0


def test_no_normal_quotient_of_bfloat16_values_is_near_a_tie():
    """So Triton's `/`, which is off by at most two float32 steps, rounds to bfloat16 as the exact quotient does."""
    mantissas = torch.arange(128, 256).float()
    dropped = (mantissas[:, None] / mantissas).view(torch.int32) & 0xFFFF
    assert (dropped - 0x8000).abs().min() > 3


# Conversions


def around_every_tie():
    """Each bfloat16 value, and so each tie of the 8-bit formats, each tie of bfloat16, and their neighbours."""
    upper = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    bits = upper[:, None] | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)
    return bits.flatten()[torch.randperm(bits.numel())].view(torch.float32)  # shuffled, so that a swap of lanes shows


@pytest.mark.quick
@pytest.mark.parametrize("name", FLOAT8S)
def test_the_hardware_conversion_to_float8_has_eagers_bits(name):
    x, dtype = around_every_tie(), FLOAT8S[name]
    codes = evaluated(ptx.Helper(HELPERS[name]), x, float8_overflow_code(dtype))
    assert wrong(codes.view(dtype), x.to(dtype)) == 0


@pytest.mark.parametrize(("overflow", "beyond"), [(126, 448.0), (127, torch.nan)], ids=["saturating", "NaN"])
def test_e4m3_overflows_as_either_version_of_eager_does(overflow, beyond):
    x = torch.tensor([464.0, 464.1, -1, -464.1, -torch.inf, 0, torch.nan, -464, 1e9, 1, 2, 3])
    codes = evaluated(ptx.Helper(HELPERS["to_float8_e4m3fn"]), x, overflow)
    wanted = torch.where(x.abs() > 464, beyond * x.sign(), x.clamp(-448, 448))
    assert wrong(codes.view(torch.float8_e4m3fn).float(), wanted) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("name", FLOAT8S)
def test_a_gpu_converts_to_float8_with_eagers_bits(name):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs sm_89")
    x, dtype = around_every_tie(), FLOAT8S[name]
    assert wrong(launched(name, lambda x: x.to(dtype), x), x.to(DEVICE).to(dtype).cpu()) == 0


def test_the_conversion_of_pairs_to_bfloat16_has_eagers_bits():
    x = around_every_tie()
    assert wrong(evaluated(ptx.Helper(HELPERS["to_bfloat16"]), x).view(torch.bfloat16), x.bfloat16()) == 0


@pytest.mark.gpu
def test_a_gpu_converts_pairs_to_bfloat16_with_eagers_bits():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs sm_80")
    x, fn = around_every_tie(), lambda x: x.bfloat16().float() * 2
    assert wrong(launched("to_bfloat16", fn, x), fn(x)) == 0


# Approximations. Their error on a GPU is held by the tests of the activations and of softmax.


def test_the_exponential_errs_in_proportion_to_its_argument_and_keeps_subnormal_results():
    helper, x = ptx.Helper(HELPERS["fast_exp"]), torch.linspace(-110, 88, 100_000)
    got, truth = evaluated(helper, x), x.double().exp()
    # The constant and the product with it each move x by up to 2**-24 of itself. Three more roundings follow.
    assert ((got - truth).abs() <= truth * (2 * x.abs() + 3) * 2.0**-24 + 2.0**-150).all()
    special = torch.tensor([0, -0.0, 89, 1e30, -1e30, torch.inf, -torch.inf, torch.nan])
    assert wrong(evaluated(helper, special), special.exp()) == 0


@pytest.mark.parametrize(("name", "function"), [("fast_exp2", torch.exp2), ("fast_reciprocal", torch.reciprocal)])
def test_the_other_approximations_flush_subnormal_results(name, function):
    x = torch.tensor([0, 0.5, -3, 127, 128, -126, -130, 2.0**127, torch.inf, -torch.inf, torch.nan])
    want = function(x.double()).float()
    assert wrong(evaluated(ptx.Helper(HELPERS[name]), x), torch.where(want.abs() < 2.0**-126, want * 0, want)) == 0


# The helpers of products. Each is held to PyTorch, and so is the function that the interpreter runs in its place.

HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
OF_PRODUCTS = packed_instructions.HELPERS | {name: HELPERS[name] for name in ("to_tf32", "from_float8_pairs")}


def every_byte(dtype):
    """In each of a register's four places, beside ever different neighbours."""
    return torch.rand(16, 256, 4).argsort(1).flatten().to(torch.uint8).view(dtype)


def every_half(dtype):
    """In both halves of a register."""
    return torch.rand(2**16, 2).argsort(0).flatten().to(torch.int16).view(dtype)


def operand_pairs(dtype):
    """Edge values with one another, and every value with an edge, with any bits, and with one of its own size."""
    limits = torch.finfo(dtype)
    least = limits.tiny * limits.eps
    sizes = [0, least, 3 * least, limits.tiny - least, limits.tiny, limits.eps / 2, 0.5, 1 - limits.eps / 2, 1]
    sizes += [1 + limits.eps, 1.5, 2, 3, limits.max, torch.inf, torch.nan]
    edges, every = torch.tensor([*sizes, *(-float(size) for size in sizes)]).to(dtype), every_half(dtype)
    near = (every.view(torch.int16) ^ torch.randint(1024, every.shape, dtype=torch.int16)).view(dtype)
    others = [edges[torch.randint(len(edges), every.shape)], every_half(dtype), near * torch.randn_like(near).sign()]
    left, right = torch.cartesian_prod(edges, edges).repeat(128, 1).T
    return torch.cat([left, every, every, every]), torch.cat([right, *others])


def around_every_tie_of_tf32():
    """A NaN has its quiet bit, as any has that arithmetic made. The hardware may turn another into infinity."""
    upper = torch.arange(-(2**18), 2**18, dtype=torch.int32) << 13
    x = (upper[:, None] | torch.tensor([0, 0xFFF, 0x1000, 0x1FFF], dtype=torch.int32)).flatten().view(torch.float32)
    return x.masked_fill(x.isnan(), torch.nan)


def nearest_tf32(x):
    nearer_zero = x.view(torch.int32) & -0x2000
    lower, upper = nearer_zero.view(torch.float32), (nearer_zero + 0x2000).view(torch.float32)
    upper_size = upper.double().abs().clamp(max=2.0**128)
    return torch.where(2 * x.double().abs() >= lower.double().abs() + upper_size, upper, lower)


def nibbles_in(dtype, shift):
    """On top of the power of two whose last place is 1."""
    return lambda x: (x >> shift & 15).to(dtype) + 1 / torch.finfo(dtype).eps


# For each, its operands and what it stands for.
MEANINGS = {
    **{
        f"packed_{op}_{name}": (lambda dtype=dtype: operand_pairs(dtype), getattr(torch, op))
        for op in ("add", "sub", "mul")
        for name, dtype in HALVES.items()
    },
    **{
        f"{which}_nibbles_{name}": (lambda: [every_byte(torch.uint8)], nibbles_in(dtype, shift))
        for which, shift in (("low", 0), ("high", 4))
        for name, dtype in HALVES.items()
    },
    "widen_bytes_int8": (lambda: [every_byte(torch.int8)], torch.Tensor.float),
    "widen_bytes_uint8": (lambda: [every_byte(torch.uint8)], torch.Tensor.float),
    "widen_pairs_bfloat16": (lambda: [every_half(torch.bfloat16)], torch.Tensor.float),
    "from_float8_pairs": (lambda: [every_byte(torch.uint8)], lambda x: x.view(torch.float8_e4m3fn).float()),
    "to_tf32": (lambda: [around_every_tie_of_tf32()], nearest_tf32),
}


def from_its_text(text, args, dtype):
    held = [arg.view(torch.uint16) if arg.dtype == torch.bfloat16 else arg for arg in args]
    result = evaluated(ptx.Helper(text), *held)
    return result.view(dtype) if result.dtype == torch.uint16 else result


def from_the_interpreter(name, args, dtype):
    result = torch.empty_like(args[0], dtype=dtype)

    def kernel(out, *operands):
        lanes = tl.arange(0, block) + tl.program_id(0) * block
        tl.store(out + lanes, interpreter._HELPERS[name](*(tl.load(operand + lanes) for operand in operands)))

    block, tensors = 2**14, (result, *args)
    pointers = [scalar(tensor.data_ptr(), f"*{TRITON_TYPES[tensor.dtype]}") for tensor in tensors]
    run_programs(kernel, pointers, len(result) // block, range(len(result) // block))
    return result


@pytest.mark.parametrize("name", OF_PRODUCTS)
def test_a_helper_of_products_has_eagers_bits(name):
    operands, meaning = MEANINGS[name]
    args = operands()
    want = meaning(*args)
    got = from_its_text(OF_PRODUCTS[name], args, want.dtype)
    assert got.dtype == want.dtype and wrong(got, want) == 0
    assert wrong(from_the_interpreter(name, args, want.dtype), want) == 0


@pytest.mark.parametrize("name", [name for name in OF_PRODUCTS if "nibbles" in name])
def test_nibbles_may_come_from_signed_bytes(name):
    x, (_, meaning) = every_byte(torch.int8), MEANINGS[name]
    want = meaning(x)
    assert wrong(from_its_text(OF_PRODUCTS[name], [x], want.dtype), want) == 0
    assert wrong(from_the_interpreter(name, [x], want.dtype), want) == 0


@pytest.mark.parametrize(
    ("name", "sound", "faulty"),
    [
        ("packed_mul_bfloat16", "0x80008000", "0x80000000"),
        ("packed_sub_bfloat16", "$2, c, $1", "$1, c, $2"),
        ("low_nibbles_float16", "0x4140", "0x4041"),
        ("high_nibbles_bfloat16", "0x0F0F0F0F", "0x0F0F0FFF"),
        ("widen_bytes_int8", "0x80808080", "0x00808080"),
        ("widen_pairs_bfloat16", "0xFFFF0000", "0xFFFFFFFF"),
        ("from_float8_pairs", "{a, b}", "{b, a}"),
    ],
)
def test_those_cases_show_a_fault_in_a_helper_of_products(name, sound, faulty):
    operands, meaning = MEANINGS[name]
    args = operands()
    want = meaning(*args)
    assert wrong(from_its_text(OF_PRODUCTS[name].replace(sound, faulty), args, want.dtype), want) > 0
