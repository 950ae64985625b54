"""Who multiplies matrices: the option, the estimates, the report's reasons, and timing under max-autotune."""

import pytest
import torch
import torch.nn.functional as F

import torchfuser
from tests.fusion.products.helpers import GENERATED, half, meta, moved, planned, rms
from tests.harness import DEVICE, check, check_accuracy, recording
from torchfuser.codegen.triton import shared_memory
from torchfuser.errors import OptionError
from torchfuser.frontend import tuning
from torchfuser.frontend.pipeline import Planner
from torchfuser.ir.target import GPUS
from torchfuser.runtime import timing
from torchfuser.runtime.program import Linked


def int8_linear(x, w, scale):
    return F.linear(x, w.to(x.dtype)) * scale


def int8_args(rows, make=meta):
    return make(rows, 4096), meta(4096, 4096, dtype=torch.int8), make(4096)


def who(report):
    return [product.generated for product in report.products]


def test_the_option_is_checked():
    with pytest.raises(Exception, match="products must be one of 'auto', 'library', 'generated', not 'cublas'"):
        torch.compile(torch.mm, backend="torchfuser", options={"products": "cublas"})(half(9, 9), half(9, 9))
    with pytest.raises(OptionError, match="autotune must be True or False"):
        planned(torch.mm, meta(9, 9), meta(9, 9), autotune="yes")


def test_each_setting_and_its_reason():
    large = meta(8192, 4096), meta(4096, 4096)
    for args, fn, setting, generated, reason in [
        (int8_args(1), int8_linear, "auto", True, "it is estimated at .* us generated, and .* us with the library"),
        (int8_args(1), int8_linear, "library", False, 'the option products is "library"'),
        (large, torch.mm, "auto", False, "it is estimated at .* us or more generated"),
        (large, torch.mm, "generated", True, 'the option products is "generated"'),
        ((meta(999, 3, 3), meta(999, 3, 3)), torch.bmm, "auto", True, "so few terms"),
        ((meta(999, 3, 3), meta(999, 3, 3)), torch.bmm, "library", False, "the option products"),
    ]:
        report = planned(fn, *args, products=setting)
        assert who(report) == [generated] and len(report.library_calls) == (not generated)
        with pytest.raises(AssertionError, match=reason):
            raise AssertionError(report.products[0].reason)
        assert "Products" in report.text() and report.summary()["products"][0]["generated"] == generated


def test_unfused_ops_can_name_a_product():
    assert who(planned(int8_linear, *int8_args(1), unfused_ops=["mm"])) == [False]


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("rows", [1, 16])
def test_quantised_weights_are_never_expanded_for_few_rows(gpu, rows):
    assert moved(planned(int8_linear, *int8_args(rows), target=GPUS[gpu])) < 1.1 * 4096 * 4096


def through_a_code_book(x, packed, book):
    return F.linear(x, book[torch.stack([packed >> 4, packed & 15], -1).long()].flatten(1))


def test_a_code_book_is_read_once_and_needs_no_check():
    report = planned(through_a_code_book, meta(4, 4096), meta(4096, 2048, dtype=torch.uint8), meta(16))
    assert moved(report) < 1.1 * 4096 * 2048 and "device_assert" not in report.kernels[0].source


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed check spoils the process")
def test_a_code_book_that_is_too_short_is_an_error():
    packed = torch.full((20, 16), 0xF0, dtype=torch.uint8)
    check_accuracy(through_a_code_book, half(3, 32), packed, half(16), options=GENERATED)
    with pytest.raises(torchfuser.IndexOutOfRange):
        torch.compile(through_a_code_book, backend="torchfuser", dynamic=False)(half(3, 32), packed, half(15))


def test_no_part_of_a_dequantising_is_left_to_an_earlier_kernel():
    halves = lambda x, w: F.linear(x, torch.cat([(w << 4) >> 4, w >> 4], 1).to(x.dtype))
    assert moved(planned(halves, meta(33, 4096), meta(4096, 2048, dtype=torch.int8))) < 1.1 * 4096 * 2048


def test_many_rows_expand_the_weights_once_for_the_library():
    assert who(planned(int8_linear, *int8_args(8192))) == [False]


def test_one_row_takes_one_launch_for_qkv_and_two_for_a_gated_block():
    qkv = lambda x, gain, *weights: [F.linear(rms(x, gain), w) for w in weights]
    assert len(planned(qkv, meta(1, 3072), meta(3072), meta(3072, 3072), meta(768, 3072), meta(768, 3072)).steps) == 1

    def block(x, gain, gate, up, down):
        h = rms(x, gain)
        return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)

    assert (
        len(planned(block, meta(1, 3072), meta(3072), meta(8192, 3072), meta(8192, 3072), meta(3072, 8192)).steps) == 2
    )


def test_a_dynamic_graph_chooses_again_for_another_class_of_sizes(monkeypatch):
    from torchfuser.fusion.products import choice

    monkeypatch.setattr(
        choice._Chooser, "_generated_us", lambda self, region: self.flow.elements(region.members[-1]) / 200
    )
    w = half(40, 24)
    calls = [(half(rows, 40), w) for rows in (3, 12, 300, 5)]
    record = check_accuracy(lambda x, w: (x @ w).relu(), *calls[0], more=calls[1:], dynamic=True)
    assert [[call.op for call in plan.steps if hasattr(call, "op")] for plan in record.plans] == [
        [],
        ["aten.mm.default"],
    ]


def test_a_region_whose_every_binary_is_too_large_is_chosen_again(monkeypatch):
    def shared_bytes(self, kernels):
        return [1 << 30 if kernel.code.count("tl.dot") > 1 else 0 for kernel in kernels]

    monkeypatch.setattr(Planner, "shared_bytes", shared_bytes)
    monkeypatch.setattr(shared_memory, "PRODUCT_MARGIN", 100)
    report = planned(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, *[meta(8, 1024, 128)] * 3)
    assert report.steps and all(kernel.source.count("tl.dot") <= 1 for kernel in report.kernels)


class StandInTimer:
    """Runs each program, and gives the library's and then each tile's time."""

    def __init__(self, monkeypatch, library_us, fastest_rank=0):
        self.times = [library_us, *(100.0 if rank == fastest_rank else 120.0 for rank in tuning.TILE_RANKS)]
        self.timed = []
        monkeypatch.setattr(timing, "timer_for", self.for_device)

    def for_device(self, device, target):
        def times_us(programs, inputs, sizes):
            with torch.utils._python_dispatch._disable_current_modes():
                args = [timing._made_up(tensor, sizes, torch.Generator(device).manual_seed(0)) for tensor in inputs]
                results = [
                    Linked(program, device, target, Sizes=sizes).directly(list(args)) for program in programs[:2]
                ]
                torch.testing.assert_close(*results, rtol=0.02, atol=0.1)
            self.timed.append(programs)
            return self.times

        return times_us


def tuned(fn, *args, **settings):
    torch.compiler.reset()
    with recording() as record:
        got = torch.compile(fn, backend="torchfuser", mode="max-autotune", **settings)(*args)
    torch.testing.assert_close(got, fn(*args), rtol=0.02, atol=0.1)
    return record


def two_layers(x, y, w, v):
    return (x @ w).tanh(), (y @ v).tanh()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("library_us", "calls"), [(50.0, 2), (200.0, 0)])
def test_max_autotune_follows_the_timer(library_us, calls, dynamic, monkeypatch):
    timer = StandInTimer(monkeypatch, library_us)
    record = tuned(two_layers, half(20, 72), half(20, 72), half(72, 40), half(72, 40), dynamic=dynamic)
    assert len(record.calls) == calls and len(timer.timed) == 1, "equal layers are timed once"
    assert all("was timed at 100.0 us generated" in call.reason.text for call in record.calls)


def test_max_autotune_takes_the_fastest_tile_and_remembers_it(monkeypatch):
    fn, args = (lambda x, w: (x @ w).relu()), (half(70, 300), half(300, 90))
    timer = StandInTimer(monkeypatch, 200.0, fastest_rank=12)
    kernel = tuned(fn, *args).launches[0].kernel
    (programs,) = timer.timed
    assert kernel == programs[1 + tuning.TILE_RANKS.index(12)].kernels[0] != programs[1].kernels[0]
    later = StandInTimer(monkeypatch, 1.0)
    assert tuned(lambda x, w: torch.relu(x.mm(w)), *args).launches[0].kernel == kernel and not later.timed


@pytest.mark.parametrize(("library_us", "calls"), [(50.0, 1), (200.0, 0)])
def test_max_autotune_times_parts_with_their_sum(library_us, calls, monkeypatch):
    timer = StandInTimer(monkeypatch, library_us)
    record = tuned(lambda x, w: rms(x @ w, 1), half(20, 2048), half(2048, 260, scale=0.02))
    (programs,) = timer.timed
    assert len(record.calls) == calls and len(programs[1].kernels) == 2 and "parts" in programs[1].source


def test_only_max_autotune_times_and_only_close_calls(monkeypatch):
    timer = StandInTimer(monkeypatch, 1.0)
    check(lambda x, w: (x @ w).relu(), half(20, 40), half(40, 20), options=GENERATED)
    monkeypatch.setattr(tuning, "CLOSE", 0.1)
    tuned(lambda x, w: (x @ w).relu(), half(20, 40), half(40, 20))
    assert not timer.timed


@pytest.mark.gpu
def test_max_autotune_on_a_gpu_leaves_the_generator_and_its_inputs_alone():
    def fn(x, w, at, cache):
        cache.index_copy_(0, at, (x @ w).relu())
        return cache + 1

    args = half(16, 2048), half(2048, 2048, scale=0.02), torch.randperm(32, device="cuda")[:16], half(32, 2048)
    state = torch.cuda.get_rng_state()
    tuned(fn, *args)
    assert torch.equal(state, torch.cuda.get_rng_state())
    report = torchfuser.explain(fn, *args, torchfuser_options={"autotune": True})
    assert "was timed at" in report.products[0].reason
