"""scaled_dot_product_attention becomes generated kernels where they gain, and gives eager's answer."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention

from benchmarks.workloads.attention import cached_decode
from benchmarks.workloads.floors import floor_bytes
from tests.harness import DEVICE, check, check_accuracy, randint, randn, recording
from tests.passes.dynamo.attention.helpers import (
    BF16,
    GENERATED,
    bytes_of,
    check_generated,
    heads,
    planned,
    uses_the_library,
)


def test_causal_with_grouped_heads_at_dynamic_sizes():
    fn = lambda q, k, v: attention(q, k, v, is_causal=True, enable_gqa=True)
    more = [heads(40, 19, batch=5, count=4, shared=2)]
    check_generated(fn, *heads(batch=3, count=4, shared=2), dynamic=True, more=more)


def test_a_row_that_a_mask_hides_is_zero():
    mask = randint(0, 2, 2, 1, 21, 37) > 0
    mask[:, :, 3] = False
    check_generated(lambda q, k, v, mask: attention(q, k, v, mask, scale=0.4), *heads(dtype=torch.float16), mask)


def test_a_bias_gets_its_gradient_and_a_row_of_the_least_float_is_an_average():
    bias = randn(2, 21, 37)
    bias[0, 3], bias[1, 4] = -torch.inf, torch.finfo(torch.float32).min
    check_generated(attention, *heads(dtype=torch.float32), bias.requires_grad_())


def test_dropout_drops_the_same_weights_in_both_passes():
    """With an identity for the values, the result is the weights."""
    query, key, _ = heads(24, 32, dtype=torch.float32)
    value = torch.eye(32, device=DEVICE).repeat(2, 2, 1, 1).requires_grad_()
    with recording() as record:
        got = torch.compile(attention, backend="torchfuser", options=GENERATED)(query, key, value, dropout_p=0.25)
        grad = torch.randn_like(got)
        grads = torch.autograd.grad(got, (query, key, value), grad)
    kept = got != 0
    wanted = ((query @ key.mT / 4).softmax(-1) * kept / 0.75) @ value
    wanted_grads = torch.autograd.grad(wanted, (query, key, value), grad)
    torch.testing.assert_close((got, grads), (wanted, wanted_grads))
    assert 0.7 < kept.float().mean() < 0.8
    assert record.launched and not uses_the_library(record)


def test_the_math_path_is_replaced_and_what_it_does_not_save_may_be_written():
    def fn(q, k, v):
        query, mask = q[0] * 2, k[0, 0, :, 0] > 0
        with sdpa_kernel(SDPBackend.MATH):
            result = attention(query, k[0], v[0], mask).mul_(2)
        return query.add_(result), mask.logical_not_()

    record = check_accuracy(fn, *heads(70, 70))
    assert any("scaled_dot_product" in kernel.name for kernel in record.launched)


def test_autocast_rounds_the_mask_too():
    def fn(q, k, v, bias):
        with torch.autocast(DEVICE, BF16):
            return attention(q, k, v, bias)

    record = check(fn, *heads(dtype=torch.float32, grad=False), randn(21, 37) + 200, rtol=2e-2, atol=2e-2)
    assert not uses_the_library(record)


@pytest.mark.parametrize(
    ("call", "queries", "keys"),
    [
        pytest.param(lambda q, k, v: attention(q[:1], k, v), 5, 7, id="broadcast queries"),
        pytest.param(lambda q, k, v: attention(q, k[0], v[0]), 5, 7, id="fewer dimensions"),
        pytest.param(attention, 5, 0, id="no keys"),
        pytest.param(lambda q, k, v: torch.func.grad(lambda q: attention(q, k, v).sum())(q), 5, 7, id="torch.func"),
    ],
)
def test_what_the_formula_does_not_cover_is_left_to_pytorch(call, queries, keys):
    fn = lambda *args: call(*args) * 2
    check(fn, *heads(queries, keys, dtype=torch.float32, grad=False), options=GENERATED, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("sizes", "settings", "is_ours"),
    [
        ({"queries": 4, "keys": 4096, "grad": False}, {}, True),
        ({"queries": 1, "keys": 4096, "grad": False}, {"dynamic": True}, True),
        ({"queries": 16, "keys": 4096, "grad": False, "count": 8, "shared": 1}, {}, False),
        ({"queries": 4, "keys": 4096}, {}, False),
        ({"queries": 49, "keys": 49}, {}, True),
        ({"queries": 49, "keys": 49, "grad": False}, {"dynamic": True}, False),
        ({"queries": 200, "keys": 200, "grad": False, "count": 4}, {}, True),
        ({"queries": 200, "keys": 200, "grad": False, "count": 8}, {}, False),
        ({"queries": 200, "keys": 200, "count": 4}, {}, False),
        ({"queries": 512, "keys": 512, "grad": False}, {}, False),
        ({"queries": 1, "keys": 4096, "grad": False, "dtype": torch.float32}, {}, False),
        ({"queries": 1, "keys": 4096, "grad": False}, {"options": {"products": "library"}}, False),
    ],
)
def test_who_attends(sizes, settings, is_ours):
    fn = lambda q, k, v: attention(q, k, v, enable_gqa=True)
    report = planned(fn, *heads(batch=8, width=32, **sizes), **settings)
    assert bool(report.library_calls) != is_ours


@pytest.mark.parametrize("width", [128, 256])
def test_repeated_heads_are_not_copied_for_decoding(width):
    with torch.device("meta"):
        work = cached_decode(4, 8, 4, 8192, width)
    assert bytes_of(planned(work.fn, *work.args)) < 1.1 * floor_bytes(work)
    with torch.device(DEVICE):
        work = cached_decode(2, 2, 4, 300, width)
    check_generated(work.fn, *work.args)
