"""Convolutions run channels-last, and nothing that the user gets back shows it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchfuser
from tests.harness import check, check_accuracy, randn
from tests.passes.helpers import SUBGRAPHS, assert_share_memory_as_in_eager, operands
from torchfuser.ir.tensor import Library, View
from torchfuser.passes.joint import channels_last

BF16, CLOSE = torch.bfloat16, {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture(autouse=True)
def _relaid_but_exact(monkeypatch):
    monkeypatch.setattr(channels_last, "convolutions_allow_tf32", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def residual(x, first, second, scale):
    y = F.batch_norm(F.conv2d(x, first, padding=1), None, None, scale, training=True).relu()
    z = F.max_pool2d(F.group_norm(F.conv2d(y, second, padding=1), 4) + y, 2)
    return z, z.flatten(1)[:, 3:], y.as_strided((5, 3), (7, 2)).sin(), F.conv2d(torch.cat([z, z], 1)[:, 8:24], second)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_convolutions_run_channels_last_and_nobody_can_tell(grad, dynamic):
    x, weights = randn(2, 8, 6, 6, grad=grad), [(randn(16, n, 3, 3) / 8).requires_grad_(grad) for n in (8, 16)]
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    more = [(randn(3, 8, 8, 8, grad=grad), *weights, randn(16))] if dynamic else []
    record = check(residual, x, *weights, randn(16), more=more, fallbacks=None, rtol=1e-3, atol=1e-3)
    images = [view for view in operands(record.plans, Library.CONVOLUTION) if view.shape[2:] != (1, 1)]
    assert images and all(view.strides[1] == 1 for view in images)


def test_channels_last_costs_a_network_only_its_input_and_weights():
    def planned(memory_format):
        block = lambda: [nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()]
        with torch.device("meta"):
            model = nn.Sequential(*block(), *block(), *block(), nn.AdaptiveAvgPool2d(1)).to(BF16)
            x = torch.empty(64, 64, 56, 56, dtype=BF16).contiguous(memory_format=memory_format)
        return torchfuser.explain(model.to(memory_format=memory_format), x), x.nbytes

    (converted, nbytes), (native, _) = planned(torch.contiguous_format), planned(torch.channels_last)
    assert all(view.strides[1] == 1 for view in operands(converted.plans, Library.CONVOLUTION))
    assert converted.bytes_moved <= native.bytes_moved + 2.2 * nbytes


@pytest.mark.parametrize("grad", [False, True])
def test_results_of_a_convolution_share_memory(grad):
    def fn(x, w, bias):
        y, z = F.conv2d(x, w).relu() * 2, F.conv2d(x, w, bias)
        return y, y.detach(), y.detach().detach()[:, 2:], z.detach(), z.detach().flatten(1), z.clone(), F.conv2d(x, w)

    assert_share_memory_as_in_eager(fn, randn(1, 4, 5, 5), randn(16, 4, 3, 3, grad=grad), randn(16))


def block(x, w):
    return F.conv2d(F.conv2d(x, w, padding=1).relu(), w, padding=1).tanh()


@pytest.mark.parametrize(
    ("kind", "grad"), [*((kind, False) for kind in SUBGRAPHS), ("checkpoint", True), ("cond", True), ("region", True)]
)
def test_convolutions_run_channels_last_in_a_subgraph(kind, grad):
    args = randn(1, 16, 3, 3, grad=grad), (randn(16, 16, 3, 3) / 12).requires_grad_(grad)
    record = check(SUBGRAPHS[kind](block), *args, fallbacks=None, **CLOSE)
    calls = [call for call in record.calls if call.library is Library.CONVOLUTION]
    assert calls and all(arg.strides[1] == 1 for call in calls for arg in call.args if isinstance(arg, View))


def layouts_of(record):
    """Whether each convolution of the library reads its image channels-last."""
    return [call.args[0].strides[1] == 1 for call in record.calls if call.library is Library.CONVOLUTION]


@pytest.mark.usefixtures("library_products")
@pytest.mark.parametrize(
    ("fn", "grad", "relaid"),
    [
        pytest.param(lambda x, w: F.conv2d(x, w).relu(), False, False, id="a stored image"),
        pytest.param(lambda x, w: F.conv2d(x.relu(), w), False, False, id="a returned result"),
        pytest.param(lambda x, w: F.conv2d(x.relu(), w).relu(), False, True, id="kernels on both sides"),
        pytest.param(lambda x, w: F.conv2d(x, w, stride=2).relu(), False, True, id="strided"),
        pytest.param(lambda x, w: F.conv2d(x, w, padding=1).relu(), False, True, id="padded"),
        pytest.param(lambda x, w: F.conv_transpose2d(x, w, stride=2).relu(), False, True, id="transposed"),
        pytest.param(lambda x, w: F.conv2d(x, w).relu(), True, True, id="trained"),
    ],
)
def test_a_plain_pointwise_convolution_is_not_worth_a_copy(fn, grad, relaid):
    record = check(fn, randn(2, 16, 4, 4), randn(16, 16, 1, 1, grad=grad), fallbacks=None, **CLOSE)
    assert set(layouts_of(record)) == {relaid}


@pytest.mark.parametrize("grad", [False, True])
def test_a_depthwise_convolution_takes_the_layout_of_its_image(grad):
    def fn(x, dense, depthwise, grouped):
        first = F.conv2d(x, depthwise, padding=1, groups=16)
        second = F.conv2d(F.conv2d(first, dense, padding=1) * 2, depthwise, padding=1, groups=16)
        return F.conv2d(second * 2, grouped, groups=2)

    shapes = (2, 16, 4, 4), (16, 16, 3, 3), (16, 1, 3, 3), (16, 8, 3, 3)
    record = check_accuracy(fn, *(randn(*shape, dtype=torch.float16, grad=grad) for shape in shapes))
    assert layouts_of(record)[:4] == [False, True, True, False]


def test_small_weights_are_laid_out_in_one_launch_and_on_every_call():
    def fn(x, *weights):
        for weight in weights:
            x = F.conv2d(x, weight, padding=1)
        return x

    calls = [(randn(1, 16, 4, 4), *(randn(16, 16, 3, 3) / 12 for _ in range(3))) for _ in range(2)]
    record = check(fn, *calls[0], more=calls[1:], **CLOSE)
    assert len(record.launches) == 2 and len(record.launched) == 4


def test_large_weights_are_laid_out_when_they_are_needed():
    model = nn.Sequential(*(nn.Conv2d(1024, 1024, 3, bias=False, device="meta") for _ in range(3))).to(BF16)
    report = torchfuser.explain(model.requires_grad_(False), torch.empty(1, 1024, 8, 8, dtype=BF16, device="meta"))
    assert report.peak_bytes < 2 * model[0].weight.nbytes


def test_a_weight_is_laid_out_after_it_is_changed():
    def fn(x, first, second):
        y = F.conv2d(x, first, padding=1)
        second.mul_(y.mean())
        return F.conv2d(F.conv2d(y, first, padding=1), second)

    check(fn, randn(1, 16, 4, 4), randn(16, 16, 3, 3) / 12, randn(16, 16, 3, 3), **CLOSE)
