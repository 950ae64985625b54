"""What shares a kernel with a product, and what must not move to get there."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.fusion.products.helpers import BF16, F16, F32, GENERATED, generated, half, rms
from tests.harness import DEVICE, SMALL_GPU, check, randint, randn
from torchfuser.ir.target import GPUS

ROWS = pytest.mark.parametrize("rows", [1, 5])


def nibbles(packed):
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def grouped(codes, scale):
    return (codes.unflatten(-1, (scale.shape[1], -1)) * scale).flatten(-2)


UNPACKINGS = {
    "interleaved": lambda p, dtype: nibbles(p).to(dtype) - 8,
    "halves": lambda p, dtype: torch.cat((p >> 4, p & 15), -1).to(dtype),
    "centred as integers": lambda p, dtype: (nibbles(p).to(torch.int8) - 8).to(dtype),
    "centred as bytes, which wrap": lambda p, dtype: (nibbles(p) - 8).to(dtype),
    "signed": lambda p, dtype: (
        torch.stack((p.view(torch.int8) << 4 >> 4, p.view(torch.int8) >> 4), -1).flatten(-2).to(dtype)
    ),
    "widened first": lambda p, dtype: nibbles(p.int()).to(dtype) - 7.5,
    "by shifts": lambda p, dtype: (p[..., None] >> torch.arange(0, 8, 4, device=p.device) & 15).flatten(-2).to(dtype),
}


@ROWS
@pytest.mark.parametrize("spelling", UNPACKINGS)
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_packed_weights_are_eagers_bit_for_bit(rows, spelling, dtype):
    """Each row of the identity picks one weight, so no sum hides a wrong rounding."""

    def fn(x, packed, scale, zero):
        codes = UNPACKINGS[spelling](packed, dtype).unflatten(-1, (4, 32))
        return F.linear(x, (codes * scale + zero).flatten(-2))

    picks = torch.eye(128, device=DEVICE, dtype=dtype)[[77, 0, 127, 32, 31][:rows]]
    packed = randint(0, 256, 40, 64, dtype=torch.uint8)
    args = picks, packed, randn(40, 4, 1, dtype=dtype), randn(40, 4, 1, dtype=dtype)
    record = check(fn, *args, options=GENERATED, rtol=0, atol=0)
    assert record.styles in (["product: vectors"], ["product: tensor cores"])


@ROWS
@pytest.mark.parametrize("group", [16, 24, 128])
@pytest.mark.parametrize("dtype", [BF16, F32])
def test_int4_with_any_size_of_group(rows, group, dtype):
    fn = lambda x, packed, scale: F.linear(x, grouped(nibbles(packed).to(x.dtype) - 8, scale))
    packed = randint(0, 256, 21, 192, dtype=torch.uint8)
    generated(fn, randn(rows, 384, dtype=dtype), packed, randn(21, 384 // group, 1, dtype=dtype), launches=1)


@ROWS
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_bytes_with_a_scale_before_or_after(rows, dtype):
    w = randint(0, 256, 33, 100).to(dtype)
    generated(lambda x, w, scale: F.linear(x, w.to(x.dtype)) * scale, half(rows, 100), w, half(33), launches=1)
    generated(lambda x, w, scale: F.linear(x, (w * scale).to(x.dtype)), half(rows, 100), w, randn(33, 1), launches=1)


@ROWS
def test_a_code_book(rows):
    fn = lambda x, packed, book, scale: F.linear(x, grouped(book[nibbles(packed).long()], scale))
    generated(fn, half(rows, 128), randint(0, 256, 20, 64, dtype=torch.uint8), half(16), half(20, 2, 1), launches=1)


@ROWS
def test_blocks_of_float8(rows):
    def fn(x, w, scale):
        blocks = w.float().view(2, 32, 3, 32) * scale[:, None, :, None]
        return F.linear(x, blocks.view(64, 96).to(x.dtype))

    w = randn(64, 96).to(torch.float8_e4m3fn)
    record = check(fn, half(rows, 96), w, randn(2, 3), options=GENERATED)
    assert len(record.launches) == 1 and not record.calls


def test_gathered_experts():
    fn = lambda x, chosen, w: torch.einsum("ti,taoi->tao", x, w[chosen]).relu()
    generated(fn, half(3, 40), randint(-5, 5, 3, 2), half(5, 24, 40), launches=1)


@pytest.mark.quick
@ROWS
@pytest.mark.parametrize("norm", [rms, lambda x, gain: F.layer_norm(x, x.shape[-1:], gain)])
def test_a_norm_and_the_three_products_after_it_are_one_launch(rows, norm):
    fn = lambda x, gain, *weights: [F.linear(norm(x, gain), w) for w in weights]
    generated(fn, half(rows, 200), half(200), half(96, 200), half(32, 200), half(32, 200), launches=1)


@ROWS
def test_a_gate_across_two_products(rows):
    fn = lambda x, gate, up, residual: F.silu(F.linear(x, gate)) * F.linear(x, up) + residual
    generated(fn, half(rows, 100), half(40, 100), half(40, 100), half(rows, 40), launches=1)


@ROWS
@pytest.mark.parametrize("halves", [lambda y: y.chunk(2, -1), lambda y: (y[:, ::2], y[:, 1::2])])
def test_a_gate_across_two_halves_of_one(rows, halves):
    def fn(x, w):
        gate, up = halves(F.linear(x, w))
        return F.gelu(gate) * up

    generated(fn, half(rows, 100), half(80, 100), launches=1)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


@ROWS
@pytest.mark.parametrize("one_weight", [False, True])
def test_rotary_embedding_and_the_write_into_a_cache(rows, one_weight):
    def fn(x, w, cos, sin, at, keys, values):
        parts = (
            F.linear(x, w).split([128, 64, 64], -1) if one_weight else [F.linear(x, p) for p in w.split([128, 64, 64])]
        )
        q, k, v = (part.view(rows, -1, 32).transpose(0, 1) for part in parts)
        keys.index_copy_(1, at, rotated(k, cos, sin))
        values.index_copy_(1, at, v)
        return rotated(q, cos, sin)

    at = torch.arange(3, 3 + rows, device=DEVICE)
    args = half(rows, 72), half(256, 72), half(rows, 32), half(rows, 32), at, half(2, 9, 32), half(2, 9, 32)
    generated(fn, *args, launches=1)


def test_a_low_rank_update_joins_its_product():
    fn = lambda x, w, a, b: F.linear(x, w) + 0.5 * F.linear(F.linear(x, a), b)
    record = generated(fn, half(5, 300), half(70, 300), half(16, 300), half(70, 16))
    assert len(record.launches) <= 2


@pytest.mark.parametrize("target", [None, SMALL_GPU])
def test_a_gated_block_in_training(target):
    def fn(x, gain, gate, up, down):
        h = rms(x, gain)
        return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)

    shapes = [(2, 9, 40), (40,), (72, 40), (72, 40), (40, 72)]
    generated(fn, *[half(*shape, grad=True, scale=0.3) for shape in shapes], target=target)


def test_an_operand_that_is_overwritten_before_the_product_is_not_read_again():
    def fn(x, w):
        scaled = x * 2
        x.zero_()
        return scaled @ w + x[:, :1]

    generated(fn, half(5, 40), half(40, 20))


def test_an_operand_that_is_overwritten_between_a_product_and_its_epilogue():
    def fn(x, w, at):
        y = x @ w
        w.index_copy_(0, at, half_of(w[:2]))
        return y.relu() + x @ w

    half_of = lambda t: t * 0.5 + 1
    generated(fn, half(5, 40), half(40, 20), torch.tensor([7, 30], device=DEVICE))


@pytest.mark.parametrize(
    "update", [lambda x, w: x.copy_(x @ w), lambda x, w: w.add_(x.T @ x), lambda x, w: w.copy_(w @ w)]
)
def test_a_result_that_overwrites_an_operand(update):
    generated(lambda x, w: update(x, w).sum(), half(70, 70), half(70, 70), target=SMALL_GPU)


def test_a_result_that_is_written_in_place_afterwards():
    def fn(x, w, at):
        y = x @ w
        before = y.sum(0)
        y[at] = 0
        return y, before

    args = half(9, 40), half(40, 20), torch.tensor([1, 4], device=DEVICE)
    check(fn, *args, options=GENERATED, fallbacks=None, rtol=0.02, atol=0.1)


def test_work_that_waits_for_a_product_and_stands_before_its_epilogue():
    def fn(x, w, v):
        y = x @ w
        total = y.cumsum(1)
        return y.relu() * (x @ v), total, y.sort().values

    check(fn, half(5, 300), half(300, 20), half(300, 20), options=GENERATED, fallbacks=None, rtol=0.02, atol=0.5)


def test_a_later_product_whose_result_an_earlier_region_reads_through_a_copy():
    def fn(x, w, v):
        first, second = x @ w, x @ v
        return first + F.pad(second, (0, 30)).float().to(x.dtype)

    generated(fn, half(5, 300), half(300, 50), half(300, 20))


@pytest.mark.parametrize(("gpu", "inner"), [("H100", 1024), ("H100", 1000), ("A100", 1000)])
def test_terms_that_are_taken_in_another_order(gpu, inner):
    target = replace(GPUS[gpu], sms=4) if DEVICE == "cpu" else None
    args = half(5, inner), randint(-128, 128, 500, inner, dtype=torch.int8)
    record = generated(lambda x, w: F.linear(x, w.to(x.dtype)), *args, target=target)
    assert DEVICE != "cpu" or "dealt_out" in record.launched[0].code


def post_norm(update, x, gain, *weights):
    """The stream is an operand of the products, and is needed again after them."""
    stream = x + rms(update, gain)
    return sum(F.linear(rms(stream, gain), w).tanh() for w in weights), stream


def post_norm_args(rows=1, products=1):
    return half(rows, 600), half(rows, 600), half(600), *(half(40, 600, scale=0.05) for _ in range(products))


def test_a_product_of_one_row_stores_the_residual_that_it_computes():
    generated(post_norm, *post_norm_args(), launches=1)


def test_a_product_on_tensor_cores_stores_the_norm_that_it_computes():
    def fn(x, w):
        normed = F.layer_norm(x, x.shape[-1:])
        return F.linear(normed, w), normed

    generated(fn, half(13, 300), half(200, 300), launches=1)


def test_products_side_by_side_do_not_wait_for_the_residual():
    def fn(update, x, gain, *weights):
        stream = x.sin() + update  # which may take the memory of an operand
        return [F.linear(rms(stream, gain), w) for w in weights], stream

    generated(lambda update, *rest: fn(update.cumsum(-1), *rest), *post_norm_args(products=3), launches=2)


def used_before(update, x, gain, w):
    stream = x + rms(update, gain)
    return stream.cumsum(-1).sort(stable=True)[0].max(), F.linear(rms(stream, gain), w), stream


def operand_written_between(update, x, gain, w):
    stream = x + rms(update, gain)
    x.mul_(2)
    return F.linear(rms(stream, gain), w), stream


def written_in_place(update, x, gain, w):
    x += rms(update, gain)
    return F.linear(rms(x, gain), w)


def its_copy_is_used_before(update, x, gain, w):
    stream = (x + update).tanh()
    wide = stream.float()
    squares = wide.pow(2).mean(-1, keepdim=True)
    return F.linear((wide * squares.rsqrt()).to(x.dtype), w), stream, squares


def a_user_reads_what_is_written_between(update, x, gain, w):
    stream = (x + update).tanh()
    wide = stream.float()
    before = wide * gain
    gain[:300] = 2
    return F.linear((wide * gain).to(x.dtype), w), stream, before


def too_long_to_copy(update, x, gain, w):
    for _ in range(40):
        x = (x + update).tanh()
    return F.linear(x, w)


@pytest.mark.parametrize(
    "fn",
    [
        used_before,
        operand_written_between,
        written_in_place,
        its_copy_is_used_before,
        a_user_reads_what_is_written_between,
        too_long_to_copy,
    ],
)
def test_a_residual_that_may_not_move(fn):
    generated(fn, *post_norm_args())


def test_a_norm_before_attention_to_one_key():
    """Its scores are plain sums, so their kernel has no matrix."""

    def fn(x, gain, key, value):
        query = rms(x.softmax(-1) * 30, gain)
        heads = F.scaled_dot_product_attention(query.view(1, 3, 1, 96), key, value)
        return heads, query

    generated(fn, half(1, 288), half(288), half(1, 3, 1, 96), half(1, 3, 1, 96))
