"""Programs that inlining could blow up: their planning grows about linearly, and fusing them costs no more."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import torchfuser
from tests.harness import SMALL_GPU, check, randint, randn
from torchfuser.fusion.choices import WIDE_CAT
from torchfuser.fusion.seeds import MOST_LOADS
from torchfuser.ir import node
from torchfuser.ir.expr import Load
from torchfuser.ir.index import LONGEST_KEY, Index
from torchfuser.ir.target import H100
from torchfuser.tools.explain import plan_call

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SLOW_ARITHMETIC = replace(SMALL_GPU, bytes_per_us=1e6, launch_us=0.01)


def meta(*shape, dtype=torch.bfloat16, grad=False):
    return torch.empty(*shape, dtype=dtype, device="meta", requires_grad=grad)


def repeated(step, times):
    def fn(x, *rest):
        for _ in range(times):
            x = step(x, *rest)
        return x

    return fn


def time_us(report):
    return sum(kernel.estimated_us for kernel in report.kernels)


def stencil(u):
    return u + 0.1 * (u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1) - 4 * u)


def resize(x):
    return F.interpolate(F.interpolate(x, scale_factor=2.0, mode="bilinear"), scale_factor=0.5, mode="bilinear")


def butterfly(x):
    left, right = x.view(-1, 2, 64).unbind(1)
    return torch.stack([left + right, left - right], 1).view(x.shape)


def shuffle(x):
    return x.view(6, 35, -1).transpose(0, 1).reshape(10, -1).t().reshape(-1)


def prefix_sum(x):
    if x.shape[1] == 1:
        return x
    odd = prefix_sum(x[:, ::2] + x[:, 1::2])
    return torch.stack([torch.cat([x[:, :1], odd[:, :-1] + x[:, 2::2]], 1), odd], 2).flatten(1, 2)


def recurrence(a, b):
    state, states = torch.zeros_like(a[:, 0]), []
    for step in range(a.shape[1]):
        state = torch.tanh(a[:, step] * state + b[:, step])
        states.append(state)
    return torch.stack(states, 1)


def pyramid(x):
    levels = [x]
    for _ in range(3):
        levels.append(F.max_pool2d(levels[-1], 5, 1, 2))
    return torch.cat(levels, 1)


POSITIONS = meta(1 << 22, dtype=torch.int64)
STEPS = {
    "pooling": (lambda x: F.max_pool2d(x, 3, 1, 1), meta(2, 4, 64, 64)),
    "blur": (lambda x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1), mode="reflect"), 3, 1).relu(), meta(32, 64, 64, 64)),
    "stencil": (stencil, meta(4096, 4096, dtype=torch.float32)),
    "resize": (resize, meta(8, 32, 64, 64)),
    "butterflies": (butterfly, meta(4096, 4096)),
    "reshapes": (shuffle, meta(840)),
    "gathers": (lambda x, places: x[places] + x, meta(1 << 22), POSITIONS),
    "pointer jumping": (lambda places: places[places], POSITIONS),
    "rows and columns": (lambda x: x.softmax(0).softmax(1), meta(2048, 2048, dtype=torch.float32)),
}


@pytest.fixture
def planning_work(monkeypatch):
    """The nodes that have been asked for, which unlike a time is the same on every machine."""
    count, construct = [0], node.Interned.__call__

    def counted(*args):
        count[0] += 1
        return construct(*args)

    monkeypatch.setattr(node.Interned, "__call__", counted)

    def planned(fn, *args):
        before = count[0]
        return plan_call(fn, args, target=H100), count[0] - before

    return planned


@pytest.mark.parametrize("name", STEPS)
def test_a_chain_plans_in_linear_work_and_costs_no_more_than_its_steps(name, planning_work):
    step, *args = STEPS[name]
    length = 6 if name == "resize" else 24  # that one is slow to trace
    (one, _), (_, short), (chain, long) = (planning_work(repeated(step, n), *args) for n in (1, length // 2, length))
    assert long < 4 * short
    assert time_us(chain) <= 1.05 * length * time_us(one)
    assert max(kernel.source.count("tl.load") for kernel in chain.kernels) <= MOST_LOADS


def test_a_recursive_scan_plans_in_linear_work(planning_work):
    (_, short), (_, long) = (planning_work(prefix_sum, meta(4, length, 2048)) for length in (32, 1024))
    assert long < 5 * short


def test_a_stacked_recurrence_stores_each_state_where_it_is_computed():
    a = meta(64, 72, 1024)
    assert torchfuser.explain(recurrence, a, torch.empty_like(a)).bytes_moved < 1.1 * 3 * a.nbytes


def test_keys_do_not_spell_out_shared_indices():
    (kernel,) = torchfuser.explain(repeated(shuffle, 24), meta(840)).kernels
    keys = [len(each.key) for each in kernel.launch.nests[0].nodes() if isinstance(each, Index)]
    assert LONGEST_KEY < max(keys) < 2 * LONGEST_KEY


@pytest.mark.parametrize("shape", [(16, 256, 20, 20), (1, 2, 8, 8)])
def test_a_pyramid_of_pools_is_not_one_huge_kernel(shape):
    loads = lambda kernel: sum(isinstance(node, Load) for nest in kernel.launch.nests for node in nest.nodes())
    assert max(map(loads, torchfuser.explain(pyramid, meta(*shape)).kernels)) <= 32


def test_a_wide_cat_is_stored_in_pieces_before_it_is_reduced():
    pieces = [meta(4096, 128) for _ in range(32)]
    cat = lambda *pieces: torch.cat([piece.sin() for piece in pieces], 1)
    apart = time_us(torchfuser.explain(cat, *pieces)) + time_us(torchfuser.explain(torch.softmax, cat(*pieces), 1))
    report = torchfuser.explain(lambda *pieces: cat(*pieces).softmax(1), *pieces)
    assert time_us(report) <= 1.05 * apart
    assert "every piece of a cat" in report.cuts[0].reason


def test_many_narrow_pieces_are_not_one_huge_kernel():
    fn = lambda *pieces: torch.cat([piece.sin() for piece in pieces], 1).softmax(1)
    report = torchfuser.explain(fn, *(meta(65536, 3) for _ in range(40)))
    assert max(len(nest.reads) for kernel in report.kernels for nest in kernel.launch.nests) == 1
    check(lambda *pieces: torch.cat(pieces, 1) * 2, *(randn(50, 1) for _ in range(20)), target=SLOW_ARITHMETIC)


def test_a_transposed_tile_shrinks_for_many_operands():
    fn = lambda *operands: sum(operands[1:], operands[0].mT.contiguous()).mT.contiguous()
    (kernel,) = torchfuser.explain(fn, *(meta(2048, 2048, dtype=torch.float32) for _ in range(24))).kernels
    assert "transposed tiles" in kernel.loop_nest and kernel.compiled().spilled_bytes == 0


def test_a_piece_inlines_only_its_own_branch_of_a_cat(planning_work):
    cat = lambda *pieces: torch.cat(pieces).relu()
    (_, few), (_, many) = (planning_work(cat, *(meta(100 + n, 512) for n in range(count))) for count in (16, 64))
    assert many < 6 * few


VALUES = {
    "pooling": (repeated(lambda x: F.max_pool2d(x, 3, 1, 1), 3), lambda: [randn(1, 2, 9, 10, grad=True)]),
    "stencil": (repeated(stencil, 4), lambda: [randn(20, 24, grad=True)]),
    "reshapes": (repeated(shuffle, 24), lambda: [randn(840)]),
    "pointer jumping": (repeated(lambda places: places[places], 8), lambda: [randint(0, 500, 500)]),
    "prefix sum": (prefix_sum, lambda: [randn(2, 32, 16)]),
    "recurrence": (recurrence, lambda: [randn(3, 10, 16, grad=True), randn(3, 10, 16, grad=True)]),
}


@pytest.mark.parametrize("name", VALUES)
def test_chains_give_eagers_results(name):
    fn, make = VALUES[name]
    check(fn, *make(), target=SMALL_GPU, fallbacks=None, **CLOSE)


def test_a_wide_cat_gives_eagers_result_beside_a_write_to_its_operand():
    def fn(x):
        scaled = x.exp()
        joined = torch.cat([(scaled * n).sin().cos() for n in range(24)], 1)
        x.add_(1)
        return joined.softmax(1), scaled.sum(0)

    record = check(fn, randn(64, 16) / 4, target=SLOW_ARITHMETIC, **CLOSE)
    assert any(cut.reason == WIDE_CAT for stage in record.plans[0].stages for cut in stage.segmentation.cuts)


def slices_at(*places):
    return lambda x: sum((x[:, place] * (number + 1)).sin().sum() for number, place in enumerate(places))


SLICES = {
    "every step": (slices_at(*range(12)), True),
    "with gaps, from the end": (slices_at(0, 1, -2, 3, 4, slice(5, 7), 7, 8), True),
    "and the whole": (slices_at(*range(9), slice(None)), True),
    "one twice": (slices_at(*range(9), -12), True),
    "one three times": (slices_at(*range(9), -12, slice(0, 1)), False),
    "overlapping": (slices_at(*range(8), slice(7, 9)), False),
    "in steps": (slices_at(*range(8), slice(8, 12, 2), slice(9, 12, 2)), False),
    "of two dimensions": (lambda x: sum(x[:, n].sin().sum() for n in range(9)) + x[1].sin().sum(), False),
}


@pytest.mark.parametrize("name", SLICES)
def test_the_gradients_of_disjoint_slices_are_concatenated(name):
    fn, concatenated = SLICES[name]
    _, backward = check(fn, randn(3, 12, 16, grad=True), **CLOSE).plans
    assert any(tensor.name.startswith("cat") for tensor in backward.graph.definitions) == concatenated


def test_a_concatenated_gradient_has_no_negative_zero():
    check(lambda x: [x[n] * -0.0 for n in range(8)], randn(8, 16, grad=True), exact=True)
