"""Products in parts that the next norm adds up, and the projection that joins attention's kernel."""

import pytest
import torch
import torch.nn.functional as F

from tests.fusion.products.helpers import GENERATED, generated, half, meta, planned, rms
from tests.harness import DEVICE, check, randint, randn

ROWS, HEADS, HEAD, WIDTH = 24, 3, 96, 272


def parts_in(record):
    return [t.shape[-2] for launch in record.launches for t in launch.writes if t.name.endswith("__parts")]


def normed(x, w, bias, residual):
    return F.layer_norm(F.linear(x, w, bias) + residual, residual.shape[-1:])


def long_sums(rows=ROWS, inner=2048, make=half):
    return make(rows, inner), make(WIDTH, inner) / 64, make(WIDTH), make(rows, WIDTH)


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def block(q, k, v, w, bias, residual):
    return normed(attend(q, k, v), w, bias, residual)


def block_args(batch=1, rows=ROWS, grad=False):
    heads = [half(batch, HEADS, rows, HEAD, grad=grad) for _ in range(3)]
    return *heads, half(WIDTH, HEADS * HEAD, scale=0.1, grad=grad), half(WIDTH), half(batch, rows, WIDTH)


@pytest.mark.parametrize("make", [half, randn])
def test_the_norm_after_long_sums_adds_up_their_parts(make):
    record = generated(normed, *long_sums(make=make), launches=2)
    assert len(parts_in(record)) == 1 and record.launches[1].scheduler == "normalization"


def test_parts_of_dequantised_weights_with_a_result_that_is_returned_too():
    def fn(x, w, scale, gain):
        y = F.linear(x, w.to(x.dtype))
        return y, rms(y * scale, gain)

    weight = randint(-9, 9, WIDTH, 2048, dtype=torch.int8)
    assert parts_in(generated(fn, half(ROWS, 2048), weight, half(WIDTH), half(WIDTH), launches=2))


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (lambda x, w, bias, residual: F.linear(x, w, bias) + residual, long_sums),  # no norm
        (lambda x, w, bias, residual: (F.linear(x, w, bias) + residual).float().mean(), long_sums),
        (normed, lambda: long_sums(inner=515)),  # no count divides the terms
        (normed, lambda: long_sums(rows=3)),
    ],
)
def test_products_that_stay_whole(fn, args):
    assert not parts_in(generated(fn, *args()))


def test_parts_are_summed_before_an_operand_is_overwritten():
    def fn(x, w, bias, residual):
        y = F.linear(x, w, bias)
        x.mul_(2), bias.add_(1)
        return F.layer_norm(y + residual, (WIDTH,))

    generated(fn, *long_sums())


@pytest.mark.parametrize("batch", [1, 2])
def test_the_projection_runs_in_the_kernel_of_attention(batch):
    assert parts_in(generated(block, *block_args(batch), launches=2)) == [HEADS]


def test_dynamic_rows():
    record = generated(block, *block_args(), more=[block_args(rows=53), block_args(rows=5)], dynamic=None)
    assert parts_in(record)[0] == HEADS


def returns_the_heads(q, k, v, w, bias, residual):
    heads = attend(q, k, v)
    return heads, normed(heads, w, bias, residual)


def reads_the_heads_again(q, k, v, w, bias, residual):
    heads = attend(q, k, v)
    return normed(heads, w, bias, residual) * heads[..., :WIDTH]


def adds_the_heads_as_a_bias(q, k, v, w, bias, residual):
    heads = attend(q, k, v)[0]
    return F.layer_norm(torch.addmm(heads[:, :WIDTH], heads, w.t()), (WIDTH,))


def computes_the_bias_between(q, k, v, w, bias, residual):
    heads = attend(q, k, v)
    return normed(heads, w, bias.tanh(), residual)


def writes_the_weight_between(q, k, v, w, bias, residual):
    heads = attend(q, k, v)
    w[0] = 1
    return normed(heads, w, bias, residual)


def computes_the_weight_between(q, k, v, w, bias, residual):
    heads = attend(q, k, v)
    return normed(heads, w.cumsum(1) / 8, bias, residual)


def writes_the_values_between(q, k, v, w, bias, residual):
    heads = attend(q, k, v)
    v.add_(1)
    return normed(heads, w, bias, residual)


@pytest.mark.parametrize(
    "fn",
    [
        returns_the_heads,
        reads_the_heads_again,
        adds_the_heads_as_a_bias,
        computes_the_bias_between,
        writes_the_weight_between,
        computes_the_weight_between,
        writes_the_values_between,
    ],
)
def test_what_stands_between_attention_and_its_projection(fn):
    generated(fn, *block_args())


def test_a_number_that_the_host_reads_between_them():
    def fn(q, k, v, w, bias, residual, count):
        heads = attend(q, k, v)
        return normed(heads, w * count.item(), bias, residual)

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        generated(fn, *block_args(), torch.tensor(2, device=DEVICE))


def test_training_saves_the_heads():
    generated(block, *block_args(grad=True))


def test_a_nan_in_one_head_reaches_its_whole_row():
    q, *others = block_args()
    q[0, 1, 7, 0] = torch.nan
    check(block, q, *others, options=GENERATED, atol=0.1, rtol=0.1)


def test_the_check_of_each_launch_knows_parts(monkeypatch):
    monkeypatch.setenv("TORCHFUSER_CHECK", "1")
    assert parts_in(generated(block, *block_args()))


def test_an_encoder_layer_takes_six_launches():
    def layer(x, qkv, out, up, down):
        q, k, v = F.linear(x, qkv).unflatten(-1, (3, 16, 64)).permute(2, 0, 3, 1, 4)
        x = normed(attend(q, k, v), out, None, x)
        return normed(F.gelu(F.linear(x, up)), down, None, x)

    weights = meta(3072, 1024), meta(1024, 1024), meta(4096, 1024), meta(1024, 4096)
    report = planned(layer, meta(1, 96, 1024), *weights, **GENERATED)
    assert len(report.steps) == 6
    assert "in 16 parts" in report.products[3].reason and "parts" in report.products[5].reason
