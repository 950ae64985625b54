"""Windows, rolls, filters and reductions over channels: eager's values, in accesses that a warp makes together."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torchfuser
from benchmarks import compiled_code
from tests.harness import SMALL_GPU, check, check_accuracy, randint, randn, recording
from torchfuser.compat.triton_layouts import THREADS_DEFAULT_TO_LAST_DIMENSION
from torchfuser.ir.target import H100
from torchfuser.nest import regrouping

BF16 = torch.bfloat16
ONE_SM = replace(SMALL_GPU, sms=1, registers=H100.registers)  # whose tiles have their usual sizes


@pytest.fixture(autouse=True)
def _small_launches_regroup(monkeypatch):
    monkeypatch.setattr(regrouping, "LEAST_PROGRAMS", 1)


def regroups(record):
    return any(t.regrouping for nest in record.nests for both in nest.predicates.transfers.values() for t in both)


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def code_of(fn, *args):
    (kernel,) = torchfuser.explain(fn, *args, torchfuser_gpu="H100").kernels
    return compiled_code.inspect(kernel.launch.kernel, disassemble=True)


def shifted_sum(x):
    padded = F.pad(x, (3, 1), value=2)
    return padded[..., :-4] + padded[..., 1:-3] * padded[..., 4:]


def smoothed(x):
    return F.avg_pool2d(x, 3, 1, 1)


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("fn", "shape", "dtype"),
    [
        pytest.param(smoothed, (8, 13, 15), BF16, id="odd rows", marks=pytest.mark.quick),
        pytest.param(smoothed, (7, 13, 17), BF16, id="an odd count"),
        pytest.param(lambda x: F.max_pool2d(x, 3, 2, 1), (3, 16, 64), torch.float32, id="strided"),
        pytest.param(shifted_sum, (35, 128), torch.int8, id="padded"),
        pytest.param(lambda x: x[5:] - x[:-5], (2050,), BF16, id="to the tensor's end"),
        pytest.param(lambda x: x[:, 1:65] - x[:, 3:67], (33, 72), BF16, id="within rows"),
        pytest.param(channels_last, (17, 64, 3, 3), BF16, id="filters"),
    ],
)
def test_the_taps_of_a_window_share_vectors(fn, shape, dtype):
    assert regroups(check(fn, randint(-9, 9, *shape).to(dtype), target=ONE_SM, exact=True))


def test_what_lies_beyond_a_windows_edge_is_dropped():
    x = randint(0, 9, 8, 16, 16).to(BF16)
    x[::2], x[1::2, :, -1] = torch.nan, torch.inf
    assert regroups(check(smoothed, x, target=ONE_SM, exact=True))


def test_windows_with_a_dynamic_batch_and_an_unaligned_start():
    images = [randint(-9, 9, n * 256 + start).to(BF16)[start:].view(n, 16, 16) for n, start in [(9, 0), (10, 3)]]
    torch._dynamo.mark_dynamic(images[0], 0)
    with recording(ONE_SM) as record:
        compiled = torch.compile(smoothed, backend="torchfuser")
        assert all(torch.equal(compiled(x), smoothed(x)) for x in images)
    assert regroups(record)


@pytest.mark.parametrize(
    "fn",
    [
        pytest.param(lambda x: torch.cat([x[:, 1:61], x[:, 2:70]], 1), id="pieces of a cat"),
        pytest.param(lambda x: x.flatten()[::9] + 1, id="one pick of a long step"),
        pytest.param(lambda x: x.view(torch.int32)[:, 1:33] > x.view(torch.int32)[:, 2:34], id="a narrower result"),
        pytest.param(lambda x: x.view(-1)[1:].add_(1), id="overwritten"),
    ],
)
def test_loads_that_would_waste_their_vectors_or_race_for_them(fn):
    assert not regroups(check(fn, randn(128, 72, dtype=BF16), target=ONE_SM, exact=True))


@pytest.mark.parametrize("side", [2, 3, 4])
def test_filters_are_laid_out_in_whole_vectors(side):
    assert set(code_of(channels_last, meta(1024, 512, side, side)).access_bytes.values()) == {16}


@pytest.mark.parametrize(("shifts", "dims"), [((-3, 9), (1, 2)), ((1, 2), (1, -3)), (7, 1), (-8, -1), (5, ())], ids=str)
def test_a_roll_is_index_arithmetic(shifts, dims):
    record = check(lambda x: x.roll(shifts, dims) * 2, randn(2, 7, 7, 24, grad=True), exact=True)
    assert not any("device_assert" in kernel.code for kernel in record.launched)


def test_a_roll_of_nothing_or_by_a_size():
    def fn(empty, x):
        return empty.roll(1, 0), empty.roll(1, 1), x.roll(x.shape[0] // 2, 1), x.roll(-2, 0)

    check(fn, randn(3, 0), randn(6, 5), more=[(randn(4, 0), randn(9, 3))], dynamic=True, exact=True)


def test_a_copy_of_short_rows_is_flat_unless_rows_share_an_operand():
    def windows(x):
        return x.roll((-3, -3), (1, 2)).view(2, 2, 7, 2, 7, 96).transpose(2, 3).reshape(-1, 49, 96)

    x, bias = randn(2, 14, 14, 96, dtype=BF16), randn(96, dtype=BF16)
    assert check(windows, x, target=ONE_SM, exact=True).styles == ["pointwise: flat"]
    assert check(lambda x: windows(x) + bias, x, target=ONE_SM, exact=True).styles == ["pointwise: 2-D tiles"]


@pytest.mark.parametrize("size", [(32, 32), (39, 40)], ids=str)
def test_rows_share_the_indices_of_a_resampling(size):
    record = check_accuracy(lambda x: F.interpolate(x, size, mode="bilinear"), randn(1, 15, 7, 9), target=ONE_SM)
    assert record.nests[0].tiling.bindings[0].block > 1 or not THREADS_DEFAULT_TO_LAST_DIMENSION


def channel_norm(x, weight):
    return weight * (x - x.mean(1, keepdim=True)) * x.var(1, keepdim=True).rsqrt()


def test_a_norm_over_channels_meets_its_weight_in_chunks():
    record = check_accuracy(channel_norm, randn(5, 96, 6, 10), randn(96, 1, 1), target=ONE_SM)
    assert record.styles == ["normalization: middle, in registers by chunks"]
    assert code_of(channel_norm, meta(64, 192, 28, 28), meta(192, 1, 1)).reshuffled == 0


@pytest.mark.parametrize(
    "fn", [lambda x: x.softmax(1), lambda x: x.cumsum(1), lambda x: x.max(1)], ids=["softmax", "cumsum", "max"]
)
def test_threads_lie_along_the_pixels_of_odd_images(fn):
    record = check_accuracy(fn, randn(3, 21, 7, 9), target=ONE_SM)
    row, col = record.nests[0].tiling.bindings
    assert row.fast and (row.dim > col.dim) == THREADS_DEFAULT_TO_LAST_DIMENSION


def test_a_softmax_over_the_channels_of_odd_images_needs_few_shuffles():
    code = code_of(lambda x: x.softmax(1), meta(64, 21, 129, 129, dtype=torch.float32))
    assert code.resources.spilled_bytes == 0 and code.instructions["SHFL"] < 16


@pytest.mark.parametrize("width", [128, 120])
def test_a_weighted_sum_of_rows_is_prefetched(width):
    args = randn(3, 301, width, dtype=BF16), randint(0, 2, 3, 301)
    record = check_accuracy(lambda x, mask: (x * mask[..., None]).sum(1), *args, target=ONE_SM)
    (nest,) = record.nests
    assert nest.tiling.stages > 1 and len(nest.tiling.bindings) == 3
