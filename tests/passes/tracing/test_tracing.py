"""What PyTorch traces unlike eager."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher

from tests.harness import DEVICE, check, randn, recording
from torchfuser.passes.tracing.rules import corrected_tracing

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def compiled(fn):
    return torch.compile(fn, backend="torchfuser", fullgraph=True)


def transposed(*shape):
    return randn(*shape[:-2], shape[-1], shape[-2]).mT


def channels_last(*shape):
    return randn(*shape).contiguous(memory_format=torch.channels_last)


def binary_ops(a, b):
    quotients = a.div(b, rounding_mode="floor"), a // b
    logarithms = a.logaddexp(b), a.xlogy(b.abs()), torch.special.xlog1py(a, b.abs())
    return a.copysign(b), *quotients, *logarithms, a.logical_and(b), a.logical_xor(b), a.heaviside(b), a.ldexp(b)


@pytest.mark.parametrize(
    "operands",
    [
        pytest.param(lambda: (transposed(5, 7), randn(5, 7)), id="transposed first", marks=pytest.mark.quick),
        pytest.param(lambda: (randn(5, 7), transposed(5, 7)), id="transposed second"),
        pytest.param(lambda: (randn(3, 1, 1), channels_last(2, 3, 4, 5)), id="broadcast"),
        pytest.param(lambda: (randn(), transposed(5, 7)), id="scalar"),
    ],
)
def test_results_follow_their_operands_as_in_eager(operands):
    check(binary_ops, *operands(), **CLOSE)


@pytest.mark.parametrize("make", [transposed, channels_last])
def test_ops_with_a_layout_of_their_own(make):
    def fn(x, y):
        labels, first = (x > 0).long(), torch.arange(2, device=x.device)
        moved = (
            x.roll(1, 1),
            x.roll((0, 1), (2, 3)),
            F.channel_shuffle(x, 2),
            x[..., ::2].index_fill(1, first, 1.0),
            F.one_hot(labels, 2),
        )
        losses = F.binary_cross_entropy(x.sigmoid(), y.sigmoid(), reduction="none")
        return 2**x, F.logsigmoid(x), F.rrelu(x), *moved, losses, F.nll_loss(x, labels[:, 0], reduction="none")

    check(fn, make(2, 4, 3, 5), randn(2, 4, 3, 5), **CLOSE)


def test_random_results_have_eagers_strides():
    fn = lambda x, y: (torch.bernoulli(x, 0.3), torch.normal(x, y.abs()), x.clone().bernoulli_(0.3))
    args = transposed(5, 7), transposed(5, 7)
    assert [t.stride() for t in compiled(fn)(*args)] == [t.stride() for t in fn(*args)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides_decide_what_a_later_write_changes(dynamic):
    def fn(a, b):
        signed = a.copysign(b)
        signed.reshape(-1).zero_()  # a copy
        signed.mT.reshape(-1)[:3] = 7  # a view
        return signed

    check(fn, transposed(5, 7), randn(5, 7), dynamic=dynamic)


WRITES = {
    "tril": lambda x: x.tril_(),
    "cumsum": lambda x: x.cumsum_(1),
    "masked_fill": lambda x: x.masked_fill_(x > 0, 2),
    "through a view": lambda x: x.mT.add_(1).mT,
    "foreach": lambda x: torch._foreach_mul_([x], 2),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("make", [lambda: transposed(4, 6), lambda: randn(5, 9)[1:, 2:8]], ids=["transposed", "gaps"])
def test_a_tensor_that_is_written_in_place_keeps_its_strides(write, make):
    def fn(x):
        own = x * 2
        for tensor in (x, own):
            WRITES[write](tensor)
        return own, x[1:], x.mT, x.flatten(), x.mT.flatten(), x[:2].contiguous(), x.mT.contiguous(), x + 1

    check(fn, make(), **CLOSE)


SHARING = {
    "columns": lambda whole: (whole[:, :4], whole[:, 2:]),
    "shapes that hide a mistake": lambda whole: (whole, whole.mT),
}


@pytest.mark.parametrize("sharing", SHARING)
def test_views_of_inputs_that_share_memory_and_are_written(sharing):
    def fn(a, b, w):
        product = w * 2
        return a.add_(1), b[1:], a.mT, b, product, product[1:], (w + b.sum())[2:]

    whole, w = randn(6, 6), randn(4, grad=True)
    got, want = (f(*SHARING[sharing](whole.clone()), w) for f in (compiled(fn), fn))
    torch.testing.assert_close(got, want, check_stride=True)
    assert [t.storage_offset() for t in got] == [t.storage_offset() for t in want]
    assert torch._C._is_alias_of(got[0], got[1]) and torch._C._is_alias_of(got[4], got[5])


@pytest.mark.quick
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_multilabel_margin_loss_of_padded_and_unbatched_labels(reduction):
    loss = lambda x, labels: F.multilabel_margin_loss(x, labels, reduction=reduction)
    labels = torch.tensor([[3, 1, -1, 2], [-1, 0, 0, 0], [2, 2, 1, 0]], device=DEVICE)
    check(lambda x, y: (loss(x, y), loss(x[0], y[0])), randn(3, 4, grad=True), labels, fallbacks=None, **CLOSE)


def test_other_threads_keep_pytorchs_rules():
    def rank_of_loss():
        with enable_python_dispatcher():
            return F.multilabel_margin_loss(torch.ones(3), torch.arange(3), reduction="none").dim()

    pytorchs = rank_of_loss()
    with ThreadPoolExecutor(1) as pool, corrected_tracing():
        assert (rank_of_loss(), pool.submit(rank_of_loss).result()) == (0, pytorchs)
    assert rank_of_loss() == pytorchs


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16, torch.bool], ids=str)
def test_deterministic_mode_fills_empty_memory(deterministic, dtype):
    def fn(x):
        out = torch.empty_like(x)
        out[:2] = x[:2]
        settings = {"dtype": dtype, "device": x.device}
        return out, x.new_empty(3), torch.empty(2, **settings), torch.empty_strided((2, 3), (1, 4), **settings)

    check(fn, randn(4, 5, dtype=dtype))


@pytest.mark.quick
def test_filling_can_be_switched_off_and_on_again(deterministic, monkeypatch):
    fn, x = compiled(lambda x: torch.empty_like(x)), randn(4)
    with recording() as record:
        monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
        fn(x)
        assert not record.launched
        monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
        assert fn(x).isnan().all() and record.launched
