"""What shares a kernel, what is cut apart, and what is computed only once."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness import DEVICE, check, check_accuracy, randn, recording
from torchfuser import explain

pytestmark = pytest.mark.quick


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def softmax_by_hand(x):
    e = (x - x.amax(-1, keepdim=True)).exp()
    return e / e.sum(-1, keepdim=True)


def add_rms_norm(x, residual, weight):
    h = x + residual
    f = h.float()
    return weight * (f * torch.rsqrt(f.pow(2).mean(-1, keepdim=True) + 1e-6)).to(h.dtype), h


ONE_KERNEL = {
    "softmax": (lambda x: x.softmax(-1), "x"),
    "softmax by hand": (softmax_by_hand, "x"),
    "masked softmax": (lambda x, mask: (x * 0.125).masked_fill(mask > 1, -torch.inf).softmax(-1), "xw"),
    "layer norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), "xww"),
    "add and rms norm": (add_rms_norm, "xxw"),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_that_reads_its_input_once(name):
    fn, kinds = ONE_KERNEL[name]
    for rows, length in [(4096, 1024), (64, 197), (8192, 16384)]:
        args = [meta(rows, length) if kind == "x" else meta(length) for kind in kinds]
        (kernel,) = explain(fn, *args).kernels
        results = fn(*args)
        assert kernel.scheduler == "normalization"
        assert kernel.bytes_moved == sum(t.nbytes for t in (*args, *(results if kinds == "xxw" else [results])))
    assert len(check_accuracy(fn, *(randn(9, 50) if kind == "x" else randn(50) for kind in kinds)).launched) == 1


def test_softmax_over_rows_then_columns_is_segmented(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHFUSER_DUMP", str(tmp_path))
    record = check_accuracy(lambda x: x.softmax(1).softmax(0), randn(30, 40))
    assert len(record.launched) == 2
    (segments,) = tmp_path.glob("*/plan0/segments.txt")
    assert "segmented, because no scheduler covers it" in segments.read_text()
    assert "its reductions run over different axes" in segments.read_text()
    assert "cut between" in segments.read_text()


def test_a_producer_is_recomputed_or_stored_by_cost():
    def fn(*xs):
        total = sum(xs[1:], xs[0]).tanh()
        return total.softmax(1), total.softmax(0)

    x = meta(4096, 64 * 64)
    assert explain(fn, x).bytes_moved < 5.1 * x.nbytes  # two passes for the columns; storing the tanh would add one
    many = [meta(*x.shape) for _ in range(6)]
    assert explain(fn, *many).bytes_moved < 11.5 * x.nbytes  # and recomputing the sum would read six tensors thrice


def test_cheap_producers_are_copied_into_each_group(library_products):
    def fn(x, w, mask):
        bias = torch.where(mask, 0.0, -1e4)
        return ((x @ w + bias) @ w + bias) @ w

    report = explain(
        fn, meta(64, 64, dtype=torch.float32), meta(64, 64, dtype=torch.float32), meta(64, 64, dtype=torch.bool)
    )
    assert [kernel.bytes_moved for kernel in report.kernels] == [64 * 64 * 9] * 2


def test_repeated_layers_are_scheduled_once_and_keep_their_own_tensors_and_draws(library_products):
    def fn(x, *weights):
        for weight in weights:
            x = (x @ weight).softmax(1)
        return x

    record = check_accuracy(fn, *(randn(8, 8) for _ in range(5)))
    assert len(record.launched) == 4 and len(set(record.nests)) == 1

    noisy = lambda x, eye: [F.dropout(x @ eye, 0.5) @ eye, F.dropout(x @ (eye @ eye), 0.5) @ eye]
    with recording() as record:
        first, second = torch.compile(noisy, backend="torchfuser")(randn(8, 8), torch.eye(8, device=DEVICE))
    assert len(set(record.nests)) == 1 and not torch.equal(first == 0, second == 0)


def test_views_that_feed_library_calls_launch_nothing(library_products):
    assert not explain(lambda x, w: x.flatten(0, 1)[1:] @ w.t(), meta(3, 4, 8), meta(5, 8)).kernels


def test_common_subexpressions_and_dead_code_go(library_products):
    def fn(x, w):
        (x @ w.t()).sort()
        return (x @ w) * (x @ w)

    report = explain(fn, meta(8, 8), meta(8, 8))
    assert (len(report.library_calls), len(report.fallbacks)) == (1, 0)


def counting_layers(x, w, *lengths):
    for length in lengths:
        x = (x + length) @ w
        length.add_(1)
    return x.relu()


def test_the_counters_of_all_layers_share_the_last_launch(library_products):
    lengths = [torch.tensor(n, device=DEVICE) for n in range(4)]
    record = check_accuracy(counting_layers, randn(9, 16), randn(16, 16), *lengths)
    writes = [[tensor for tensor in launch.writes if not tensor.shape] for launch in record.launches]
    assert list(map(len, writes)) == [0, 0, 0, 0, 4]


def test_a_counter_that_is_read_again_is_written_first(library_products):
    fn = lambda x, w, length: counting_layers(x, w, length, length.view(1), length) * length
    check_accuracy(fn, randn(9, 16), randn(16, 16), torch.tensor(2, device=DEVICE))


@pytest.mark.parametrize("dims", [(1,), (0, 1), (-2, 0)])
@pytest.mark.parametrize("keepdim", [False, True])
def test_a_tiny_sum_joins_the_norm_after_it(dims, keepdim):
    fn = lambda experts, weights: F.rms_norm((experts * weights).sum(dims, keepdim), (300,))
    assert len(check_accuracy(fn, randn(2, 3, 300), randn(2, 3, 1)).launches) == 1


def test_a_tiny_sum_of_signed_zeros():
    fn = lambda x: (total := x.sum(0), total.mean(-1))
    check(fn, torch.full((3, 5), -0.0, device=DEVICE), exact=True)


@pytest.mark.parametrize("shape", [(256, 384, 385), (4096, 128, 49)])
def test_partial_sums_over_odd_columns_stay_small(shape):
    report = explain(lambda x: x.sum(1), meta(*shape))
    assert report.total_bytes <= 1.5 * report.floor_bytes
