"""Saved tensors cross autograd as one block where both passes are replayed, and no caller can tell."""

import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch.autograd import grad
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from tests import graph_stand_in
from tests.harness import randn
from torchfuser.frontend import pipeline
from torchfuser.frontend.cache import graph_cache
from torchfuser.runtime.replay import pool, replay

pytestmark = pytest.mark.usefixtures("library_products")


@pytest.fixture(autouse=True)
def graphs(monkeypatch):
    with graph_stand_in.watching(monkeypatch) as seen:
        yield seen


def layers(x, weights):
    for w in weights:
        x = (x @ w).tanh()
    return x.square().sum()


def operands(depth=5):
    return randn(4, 8), [(randn(8, 8) / 3).requires_grad_() for _ in range(depth)]


def compiled(fn=layers, **settings):
    return torch.compile(fn, backend="torchfuser", fullgraph=True, **settings)


def close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4, check_stride=True)


def has_block(result):
    return any(tensor.dtype == torch.uint8 for tensor in result.grad_fn.saved_tensors)


def train(run, x, weights, fn=layers, steps=4):
    """Returns whether each step saved a block."""
    blocks = []
    for _ in range(steps):
        loss = run(x.normal_(), weights)
        blocks.append(has_block(loss))
        close(grad(loss, weights), grad(fn(x, weights), weights))
        del loss
    return blocks


@pytest.fixture
def warm():
    """A function whose next call saves a block, and its operands."""
    run, (x, weights) = compiled(), operands()
    assert train(run, x, weights) == [False, True, True, True]
    return run, x, weights


@pytest.mark.quick
def test_a_hit_allocates_one_block_and_the_results(graphs):
    run, (x, weights), incoming = compiled(), operands(), randn()
    for _ in range(3):
        grad(run(x, weights), weights, incoming)
    replayed = graphs.replayed
    loss = run(x, weights)
    others = {tensor.data_ptr() for tensor in loss.grad_fn.saved_tensors} - {t.data_ptr() for t in (x, *weights)}
    gradients = grad(loss, weights, incoming)
    assert len(others) == 1 and graphs.replayed == replayed + 2
    assert [gradient.untyped_storage().nbytes() for gradient in gradients] == [w.nbytes for w in weights]


def test_forward_passes_wait_for_their_backward_passes_and_repeat_them(warm, graphs):
    """No block's address comes back, so it is staged."""
    run, _, weights = warm
    xs, replayed, one = [randn(4, 8) for _ in range(10)], graphs.replayed, randn().fill_(1)
    losses = [run(x, weights) for x in xs]
    assert all(map(has_block, losses))
    kept = [[grad(loss, weights, one, retain_graph=retain) for loss in losses] for retain in (True, False)]
    close(kept, [[grad(layers(x, weights), weights) for x in xs]] * 2)
    assert graphs.replayed >= replayed + 15
    with pytest.raises(RuntimeError, match="a second time"):
        grad(losses[0], weights)


def test_saved_parameters_keep_their_checks(warm):
    run, x, weights = warm
    loss, want = run(x, weights), grad(layers(x, weights), weights)
    # As under FSDP, the same values come back at other addresses. Then they come with other strides too.
    for moved in (torch.clone, lambda w: w.t().contiguous().t()):
        for w in weights:
            old, w.data = w.data, moved(w.data)
            old.zero_()
        close(grad(loss, weights, retain_graph=True), want)
    weights[2].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(loss, weights)


def test_a_saved_result_keeps_its_own_memory_and_its_version():
    def fn(x, weights):
        return (x * layers(x, weights) @ weights[0]).tanh()

    run, (x, weights), kept = compiled(fn), operands(), []
    for _ in range(4):
        result = run(x.normal_(), weights)
        kept.append((result.detach(), fn(x, weights).detach()))
        close(grad(result.sum(), weights), grad(fn(x, weights).sum(), weights))
    close(*zip(*kept))
    result = run(x, weights)
    assert has_block(result) and result.untyped_storage().nbytes() == result.nbytes
    result.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        grad(result.sum(), weights)


def test_hooks_and_checkpoints_get_each_tensor(warm):
    run, x, weights = warm
    want, packed = grad(layers(x, weights), weights), []
    for hooks in (
        save_on_cpu(),
        saved_tensors_hooks(lambda t: packed.append(t.dtype) or t.double(), torch.Tensor.float),
    ):
        for _ in range(3):
            with hooks:
                loss = run(x, weights)
            close(grad(loss, weights), want)
    assert set(packed) == {torch.float32}
    for _ in range(3):
        close(grad(checkpoint(run, x, weights, use_reentrant=False), weights), want)
    assert train(run, x, weights, steps=1) == [True]


def test_hooks_on_single_saved_tensors_rule_the_block_out():
    run, (x, weights) = compiled(), operands()
    for _ in range(3):
        loss = run(x, weights)
        assert not has_block(loss)
        for saved in loss.grad_fn._raw_saved_tensors:
            saved.register_hooks(torch.Tensor.double, torch.Tensor.float)
        close(grad(loss, weights), grad(layers(x, weights), weights))


@pytest.mark.parametrize("hooked", [slice(None), slice(-3, -2), slice(0, 4)])
def test_hooks_on_single_saved_tensors_open_a_block(warm, hooked):
    run, x, weights = warm
    loss, packed = run(x, weights), []
    assert has_block(loss)
    for saved in loss.grad_fn._raw_saved_tensors[hooked]:
        saved.register_hooks(lambda t: packed.append(t.dtype) or t.double(), torch.Tensor.float)
    with pytest.raises(RuntimeError, match="hooks"):
        loss.grad_fn._raw_saved_tensors[hooked][0].register_hooks(torch.clone, torch.clone)
    assert set(packed) == {torch.float32}
    close(grad(loss, weights), grad(layers(x, weights), weights))


def test_saved_tensors_can_be_copied():
    run, (x, weights) = compiled(), operands()
    for _ in range(2):
        loss = run(x, weights)
        saved = loss.grad_fn.saved_tensors
        assert all(map(torch.equal, copy.deepcopy(saved), saved))
        grad(loss, weights)


def test_compiled_autograd_may_take_over_at_any_step(warm):
    run, x, weights = warm
    for _ in range(2):
        loss = run(x.normal_(), weights)
        assert has_block(loss)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            got = grad(loss, weights)
        close(got, grad(layers(x, weights), weights))
    torch._dynamo.compiled_autograd.reset()


def test_batched_gradients_and_a_graph_of_the_backward_pass(warm):
    run, x, weights = warm
    for settings in ({"grad_outputs": randn(3), "is_grads_batched": True}, {"create_graph": True}):
        close(*(grad(fn(x, weights), weights, **settings) for fn in (run, layers)))


def test_each_size_has_its_own_block():
    run, (_, weights) = compiled(dynamic=True), operands()
    xs = [randn(rows, 8) for rows in (3, 70)]
    for step in range(4):
        losses = [run(x.normal_(), weights) for x in xs]
        assert list(map(has_block, losses)) == [step > 0] * 2
        close(grad(sum(losses), weights), grad(sum(layers(x, weights) for x in xs), weights))


def test_a_graph_from_the_cache_saves_a_block(monkeypatch):
    monkeypatch.setattr(graph_cache, "FEWEST_NODES", 0)
    monkeypatch.setattr(torch, "_foreach_copy_", mock.Mock(wraps=torch._foreach_copy_))  # a function would bar it
    for planning in (nullcontext(), mock.patch.object(pipeline.Planner, "__init__", side_effect=AssertionError)):
        torch.compiler.reset()
        with planning:
            assert train(compiled(), *operands(), steps=2) == [False, True]


def test_a_backward_pass_that_launches_directly_frees_each_tensor_as_it_goes(monkeypatch):
    """So it gets no block: if it is never replayed, while it rests, and once its capture has failed."""
    run, (x, weights) = compiled(), operands()
    assert train(run, x, weights, steps=2) == [False, True]
    loss = run(x, weights)
    with mock.patch.object(replay, "MOST_NET_MISSES", 0), mock.patch.object(replay, "DIRECT_CALLS_AFTER_MISSES", 2):
        grad(loss, weights)
    assert train(run, x, weights, steps=3) == [False, False, True]

    with mock.patch.object(pool.Pool, "record", side_effect=RuntimeError("the capture was spoilt")):
        for _ in range(2):
            with mock.patch.object(replay._Recordings, "replay", return_value=False):
                losses = [run(x, weights) for _ in range(2)]
            for loss in losses:
                with torch.backends.cudnn.flags(benchmark=True):
                    close(grad(loss, weights, retain_graph=True), grad(layers(x, weights), weights))
                    grad(loss, weights)
    assert train(run, x, weights, steps=1) == [False]

    torch.compiler.reset()
    run = compiled()
    loss = run(x, weights)
    monkeypatch.setattr(replay, "HOST_US_PER_STEP", 1e-6)  # the backward graph is compiled now, as bound by the device
    grad(loss, weights)
    assert train(run, x, weights, steps=2) == [False, False]


class Remembered(torch.autograd.Function):
    """Its gradient is a tensor that it saved."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x @ x)
        return x.sum()

    @staticmethod
    def backward(ctx, _gradient):
        return ctx.saved_tensors[0]


def test_a_saved_tensor_that_becomes_a_gradient_is_no_part_of_a_block():
    fn = lambda x, weights: Remembered.apply(weights[0]) + layers(x, weights[1:])
    run, (x, weights) = compiled(fn), operands(6)
    assert not any(train(run, x, weights, fn))
    torch.compiler.reset()
    gradient = grad(compiled(fn)(x, weights), weights)[0]
    assert not vars(copy.deepcopy(gradient)) and gradient.untyped_storage().nbytes() == gradient.nbytes


def test_views_odd_sizes_and_other_dtypes_lie_in_the_block():
    def fn(x, weights):
        first, second = (x @ weights[0]).split([3, 5], 1)
        values, places = second.sort()
        rest = (first @ weights[1][:3]).double()[1:] @ weights[2].double()
        nothing = (x[:0] @ weights[3]).sin() @ weights[4]
        return (
            layers((values @ weights[3][:5]).relu(), weights) * places[0, 0] + rest.sin().sum().float() + nothing.sum()
        )

    assert train(compiled(fn), *operands(), fn) == [False, True, True, True]
