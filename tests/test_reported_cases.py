"""Small programs of the kinds that fusing compilers are known to get wrong.

A case returns a function and a list of argument tuples. The tuples are passed, in order, to one
compiled copy of the function. Eager PyTorch on the same device defines the right answer: values,
dtypes, shapes, strides, mutated inputs, and which outputs alias an input.
"""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, SMALL_GPU, assert_same, observe, recording

INF = float("inf")
NAN = float("nan")
CASES = []


def case(kind, dynamic=None, **tolerance):
    return lambda build: CASES.append(pytest.param(build, dynamic, tolerance, id=f"{kind}/{build.__name__}"))


def _whole(*shape, device):
    """Small whole numbers as float32, whose sums are the same in any order."""
    return torch.randint(-9, 10, shape, device=device).float()


# NaN, infinity and signed zero


@case(kind="nan")
def clamps_and_extrema_keep_nan(device):
    """A NaN in either operand survives maximum, minimum, clamp, relu, amax and amin."""

    def fn(x, y):
        pointwise = torch.maximum(x, y), torch.minimum(x, y), x.clamp(-0.5, 0.5), x.clamp(min=y)
        return *pointwise, x.relu(), x.amax(1), y.amin(0)

    x, y = torch.randn(9, 70, device=device), torch.randn(9, 70, device=device)
    x[1, 3] = x[4, 69] = y[2, 0] = y[8, 41] = NAN
    return fn, [(x, y)]


@case(kind="nan")
def arg_reductions_take_first_nan_or_tie(device):
    """argmax and argmin give the first NaN if there is one, otherwise the first of the ties."""

    def fn(x):
        return x.argmax(1), x.argmin(1), x.max(1).indices

    def rows(n):
        x = torch.rand(6, n, device=device)
        x[0, n // 3] = x[0, n // 2] = x[0, n - 1] = 2.0
        x[1, n // 3] = x[1, n // 2] = x[1, n - 1] = -2.0
        x[2, 1], x[2, 2] = INF, -INF
        x[2, n // 2] = x[2, n - 2] = NAN
        x[3], x[4], x[5] = -INF, INF, NAN
        return x

    return fn, [(rows(19),), (rows(7001),)]


@case(kind="nan")
def softmax_of_masked_and_infinite_rows(device):
    """Partly masked rows stay finite; an all -inf row has a NaN softmax and a -inf logsumexp."""

    def fn(x):
        return x.softmax(1), x.log_softmax(1), x.logsumexp(1)

    def rows(n):
        x = torch.randn(6, n, device=device)
        x[0] = -INF
        x[1, : n - 5] = -INF
        x[2, 5:] = -INF
        x[3, n // 2] = INF
        x[4] -= 500.0
        return x

    return fn, [(rows(21),), (rows(8200),)]


@case(kind="signed_zero", exact=True)
def zeros_keep_their_ieee_sign(device):
    """Negation flips the sign of a zero, abs clears it, and adding +0.0 to -0.0 gives +0.0."""

    def fn(x):
        return -x, (-x).reciprocal(), x.abs(), x * 2 + 0.0, torch.signbit(x), x * -0.0

    x = torch.tensor([0.0, -0.0, 0.5, -4.0, -0.0], device=device).repeat(13)
    return fn, [(x,), (x.double(),)]


# Rounding


@case(kind="rounding")
def sharp_softmax_stays_one_hot(device):
    """A product has one value: subtracting the row maximum from it gives zero at the maximum."""

    def fn(x, gain):
        z = x * gain
        return (x * 3.3e9).softmax(1), (z - z.amax(1, keepdim=True)).exp().sum(1)

    x = torch.rand(12, 200, device=device).argsort(1) * 0.0137 + 0.31
    return fn, [(x, torch.full((12, 1), 7.7e9, device=device))]


@case(kind="rounding")
def float_division_lands_in_the_right_bin(device):
    """Floor division, truncating division and remainder agree with eager next to a multiple."""

    def fn(value, width):
        return value // width, value % width, torch.div(value, width, rounding_mode="trunc")

    width = torch.tensor([0.05, 0.3, 0.7, -0.9, 23.0, 41.0, 61.0], dtype=torch.float64, device=device)
    value = torch.arange(-60, 61, device=device)[:, None] * width
    return fn, [(value.float(), width.float())]


@case(kind="cast", exact=True)
def explicit_bfloat16_cast_rounds(device):
    """A cast to bfloat16 rounds to nearest even, although the value is widened again at once."""

    def fn(x):
        head = x.to(torch.bfloat16).to(torch.float32)
        return head, x - head

    x = torch.randn(1000, device=device)
    x[:4] = torch.tensor([257.0, 259.0, -261.0, -263.0], device=device)
    return fn, [(x,)]


@case(kind="float64", exact=True)
def float64_constants_keep_every_bit(device):
    """A Python float next to a float64 tensor keeps its double precision and range."""

    def fn(x):
        return x * 0.1, x + 1 / 3, x * 7e180, torch.where(x > 0, x, 3e-200), x.clamp(max=0.3)

    return fn, [(torch.randn(300, dtype=torch.float64, device=device),)]


@case(kind="promotion", exact=True)
def scalar_comparison_uses_the_tensor_dtype(device):
    """A Python float is rounded to the tensor's 16-bit dtype before it is compared."""

    def fn(x):
        return x == 0.1, x != 2.7, x >= 0.7, x > 0.3, x <= 1.1, x < 0.9

    x = torch.tensor([0.1, 0.3, 0.7, 0.9, 1.1, 2.7], device=device).repeat(11)
    return fn, [(x.bfloat16(),), (x.half(),)]


# Integers and booleans


@case(kind="integer", exact=True)
def integer_division_with_negative_operands(device):
    """// and % round towards minus infinity; trunc and fmod round towards zero."""

    def fn(a, b):
        by_tensor = a // b, a % b, torch.div(a, b, rounding_mode="trunc"), torch.fmod(a, b)
        return *by_tensor, a // 4, a % 8, a % -3

    a = torch.arange(-23, 24, device=device)[:, None].repeat(1, 7)
    b = torch.tensor([-7, -3, -1, 1, 2, 5, 8], device=device)
    return fn, [(a, b), (a.int(), b.int())]


@case(kind="integer", exact=True)
def narrow_integers_wrap_before_they_widen(device):
    """8-bit arithmetic wraps at every step, also when only a wider result is stored."""

    def fn(s, u):
        return (s * s + s).int(), s + 100 > s, (-u).float(), (u + u) // 2, (u * 3).sum(), s.abs().long()

    s = torch.arange(-128, 128, device=device).to(torch.int8)
    u = torch.arange(256, device=device).to(torch.uint8)
    return fn, [(s, u)]


@case(kind="integer", exact=True)
def shifts_past_the_width_saturate(device):
    """A shift by the bit width or more gives 0, or -1 for a negative value shifted right."""

    def fn(x, n):
        return x << n, x >> n

    x = torch.tensor([1, -1, 93, -1234567, 2**30 + 5], device=device)[:, None]
    n = torch.tensor([0, 1, 7, 31, 32, 33, 63, 64, 65, 100], device=device)
    return fn, [(x, n), (x.int(), n.int())]


@case(kind="integer", exact=True)
def arange_values_are_64_bit(device):
    """Arithmetic on an int64 arange is 64-bit, however small the tensor is."""

    def fn(x):
        i = torch.arange(x.shape[0], device=x.device)
        return i * 900_000_007 + x, (i * i * i * i * i) % 1013, (i - 50) // 7, (i - 50) % 7

    return fn, [(torch.randint(0, 100, (200,), device=device),)]


@case(kind="bool", exact=True)
def bool_reductions_do_not_wrap(device):
    """Counting booleans never wraps, and a boolean sum is a logical or."""

    def fn(m):
        return m.sum(1), m.sum(1, dtype=torch.bool), m.any(1), m.all(1), m.amin(1), (m + m).int()

    counts = torch.tensor([0, 1, 2, 128, 256, 512, 599, 600], device=device)
    return fn, [(torch.rand(8, 600, device=device).argsort(1) < counts[:, None],)]


# Empty and 0-dim tensors


@case(kind="empty")
def reductions_over_no_elements(device):
    """Over no elements, mean and variance are NaN and other reductions give their identity."""

    def fn(x):
        var, mean = torch.var_mean(x, 0)
        return var, mean, x.sum(0), x.prod(0), (x > 0).all(0), (x > 0).any(0)

    return fn, [(torch.randn(shape, device=device),) for shape in [(0,), (0, 5), (7, 5)]]


@case(kind="empty")
def zero_dim_tensor_accepts_a_dim(device):
    """A 0-dim tensor takes dim 0 or -1, and the results are fresh 0-dim tensors."""

    def fn(x):
        return x.mean(-1), x.sum(0, keepdim=True), x.amax(0), x.argmin(0), x.softmax(0), x.flip(0)

    return fn, [(torch.tensor(-2.5, device=device),), (torch.tensor(7.0, device=device),)]


# Strides, offsets and aliasing


@case(kind="layout")
def expanded_inputs_count_every_element(device):
    """A stride-0 dimension is reduced over its full length and keeps its size in the result."""

    def fn(x):
        return x.sum(0), x.mean(1), (x + 1).sum()

    shapes = [(12, 40), (1, 1), (1, 40), (12, 1)]
    return fn, [((_whole(*shape, device=device) + 10).expand(12, 40),) for shape in shapes]


@case(kind="layout")
def storage_offset_changes_between_calls(device):
    """Each call reads from its own input's offset, aligned or not, and views follow that offset."""

    def fn(x):
        return x * 2, x[:, 5] + 1, x[1:].sum(1), x[3]

    pool = _whole(4096, device=device)
    return fn, [(pool[start : start + 1024].view(16, 64),) for start in (0, 1, 2048, 1027)]


@case(kind="layout")
def outputs_have_eager_strides(device):
    """Pointwise results follow the input's layout; index_select and softmax are contiguous."""

    def fn(x, bias, pick):
        y = bias + x.tanh()
        return y, y.index_select(1, pick), y.softmax(2)

    bias, pick = torch.randn(7, device=device), torch.tensor([4, 0, 2], device=device)
    permuted = torch.randn(7, 3, 6, 5, device=device).permute(1, 3, 2, 0)
    channels_last = torch.randn(3, 5, 6, 7, device=device).to(memory_format=torch.channels_last)
    return fn, [(permuted, bias, pick), (channels_last, bias, pick)]


@case(kind="alias")
def no_op_results_are_fresh_tensors(device):
    """An operation that changes no value still returns new memory; only a view aliases."""

    def fn(x):
        return x * 1, x - 0, x / 1.0, x.clone(), F.pad(x, (0, 0)), torch.cat([x]), x.view(-1)

    return fn, [(torch.randn(6, 10, device=device),)]


# Mutated inputs


@case(kind="mutation", exact=True)
def history_slides_within_one_buffer(device):
    """A copy taken before an overlapping write holds the old values."""

    def fn(history, fresh):
        kept = history[:-2].clone()
        history[2:] = kept
        return history[-1] - fresh

    history = torch.randn(190, 256, device=device)
    return fn, [(history, torch.randn(256, device=device)) for _ in range(2)]


@case(kind="mutation")
def matrix_updated_from_its_own_transpose(device):
    """A write-back does not overtake reads of the same tensor at transposed positions."""

    def fn(m, rows, patch):
        m[rows] = patch
        m.copy_(m - 2 * m.t())
        return m.amax(1)

    m, rows = _whole(220, 220, device=device), torch.tensor([3, 219, 100], device=device)
    return fn, [(m, rows, _whole(3, 220, device=device)) for _ in range(2)]


@case(kind="mutation")
def broadcast_state_is_updated_once(device):
    """Every element sees the old state before an update and the new state after it."""

    def fn(x, step, gain):
        before = x * gain
        step.add_(1)
        gain.mul_(0.5)
        return before, x * gain + step

    step, gain = torch.zeros((), device=device), torch.full((4, 1), 8.0, device=device)
    return fn, [(_whole(4, 12000, device=device), step, gain) for _ in range(3)]


# Padding, slices and indexing


@case(kind="mask")
def padding_around_a_reduction(device):
    """Padded positions hold the fill value, not the result of the computation beside them."""

    def fn(x):
        lengths = (x > 0).sum(1)
        return F.pad(lengths, (2, 1), value=-1), F.pad(x[:, :3].exp(), (1, 4)).sum(1)

    return fn, [(torch.randn(shape, device=device),) for shape in [(1, 40000), (3, 50)]]


@case(kind="mask", exact=True)
def stepped_slices_reach_their_last_element(device):
    """Slice writes honour steps that do not divide the span, negative starts and long ends."""

    def fn(x, rows):
        y = torch.slice_scatter(x, rows, 0, 1, 10, 4)
        y[:, -8::3] = 7.0
        y[11:99:5] = -3.0
        return y

    return fn, [(torch.randn(13, 21, device=device), torch.randn(3, 21, device=device))]


@case(kind="index", exact=True)
def negative_indices_count_from_the_end(device):
    """A negative index wraps by the size of its own dimension, loaded, computed or constant."""

    def fn(table, i, j):
        return table[i], table[:, j] * 2, table[i, j], table[i.abs() - 7], table[:, [-2, 0]]

    table = torch.randn(11, 30, device=device)
    i = torch.tensor([-1, 0, -11, 10, -4, 3], device=device)
    j = torch.tensor([-30, 29, -1, -12, 0, 7], device=device)
    return fn, [(table, i, j), (table, i.int(), j.int())]


@case(kind="index")
def gather_sees_the_finished_scatter(device):
    """All duplicates are accumulated before any total is read back, even with one segment."""

    def fn(x, segment, start):
        totals = start.index_put((segment,), x, accumulate=True)
        return x - totals[segment]

    def args(segments):
        segment = torch.randint(0, segments, (700,), device=device)
        return _whole(700, 6, device=device) + 3, segment, _whole(segments, 6, device=device)

    return fn, [args(1), args(5)]


# Dynamic shapes


@case(kind="dynamic", dynamic=True, exact=True)
def reversed_repeats_at_new_sizes(device):
    """Index arithmetic with negative terms stays right when the sizes are symbolic."""

    def fn(x):
        tripled = (x * 2).reshape(-1, 1).expand(-1, 3).reshape(-1)
        return tripled.flip(0), (x.t() * 4).roll(-3, 1).flip(0).contiguous()

    shapes = [(6, 6), (9, 9), (7, 4), (33, 65)]
    return fn, [(torch.randn(shape, device=device),) for shape in shapes]


@case(kind="dynamic", dynamic=True, rtol=1e-4, atol=1e-4)
def row_length_grows_and_shrinks(device):
    """Loop bounds, counts and scalars made from a size follow that size on every call."""

    def fn(x):
        scaled = x / math.sqrt(x.shape[1])
        return scaled.log_softmax(1), x.mean(1), x.var(1), x.amax(1)

    shapes = [(4, 16), (5, 17), (3, 16001), (700, 3), (4, 1024)]
    return fn, [(torch.randn(shape, device=device) - 5,) for shape in shapes]


# Normalization and gradients


@case(kind="variance", rtol=5e-3, atol=5e-3)
def variance_survives_a_large_mean(device):
    """Unit variance around a mean of 2000 is not lost to cancellation in float32."""

    def fn(x):
        return x.var(1), x.std(0), x.var(), F.layer_norm(x, x.shape[1:])

    return fn, [(torch.randn(shape, device=device) + 2000,) for shape in [(40, 96), (8, 6000)]]


@case(kind="reshape", dynamic=True, rtol=1e-4, atol=1e-4)
def group_norm_at_new_sizes(device):
    """Statistics are per group, the affine step is per channel, and both survive a flatten."""

    def fn(x, weight, bias):
        y = F.silu(F.group_norm(x, 4, weight, bias))
        return y, y.flatten(2).mean(2)

    weight, bias = torch.randn(12, device=device), torch.randn(12, device=device)
    level = torch.arange(12.0, device=device).view(12, 1, 1)
    shapes = [(2, 12, 5, 7), (3, 12, 9, 4), (2, 12, 41, 37)]
    return fn, [(torch.randn(shape, device=device) + level, weight, bias) for shape in shapes]


@case(kind="grad")
def overwritten_slices_get_no_gradient(device):
    """Under a broadcast gradient, only the overwritten positions of the base get zero."""

    def fn(x, block, column):
        with_block = torch.slice_scatter(x, block, 0, 0, 4).sum(0)
        with_column = torch.select_scatter(x, column, 1, 6).mean(1)
        return with_block, with_column

    shapes = [(10, 16), (4, 16), (10,)]
    return fn, [tuple(_whole(*shape, device=device).requires_grad_() for shape in shapes)]


@case(kind="grad", rtol=1e-3, atol=1e-3)
def norms_share_one_parameter_table(device):
    """Every row of a parameter split between two layer norms gets its own gradient, every call."""

    def fn(x, table):
        gain_a, bias_a, gain_b, bias_b = table.chunk(4)
        x = x + (F.layer_norm(x, (48,)) * gain_a + bias_a).tanh()
        return (F.layer_norm(x, (48,)) * gain_b + bias_b).sin()

    shapes = [(600, 48), (4, 48)]
    return fn, [tuple(torch.randn(shape, device=device, requires_grad=True) for shape in shapes) for _ in range(2)]


@pytest.mark.parametrize("target", [pytest.param(None, marks=pytest.mark.quick), SMALL_GPU], ids=["default", "small"])
@pytest.mark.parametrize(("build", "dynamic", "tolerance"), CASES)
def test_case(build, dynamic, tolerance, target):
    def run(wrap):
        torch.manual_seed(0)
        fn, calls = build(DEVICE)
        fn = wrap(fn)
        return [observe(fn, args) for args in calls]

    want = run(lambda fn: fn)
    with recording(target) as record:
        got = run(lambda fn: torch.compile(fn, backend="torchfuser", fullgraph=True, dynamic=dynamic))
    for ours, eager in zip(got, want, strict=True):
        assert_same(ours, eager, **tolerance)
    assert record.launched
