"""The benchmark of a replayed step's host time, and its model of the caching allocator."""

import torch

from benchmarks.idle_device import MB, CachingAllocator
from tests.processes import run_python

SMALL_MODEL = """
import torch
from benchmarks import host_step, models

class Net(torch.nn.Linear):
    def forward(self, x):
        for _ in range(5):
            x = super().forward(x).tanh()
        return x.sum()

host_step.SETTLING_STEPS, host_step.ROUNDS = 6, 2
step = host_step.Step(models.Model(Net(2048, 2048, device="meta"), (torch.empty(512, 2048, device="meta"),), True), 0)
assert step.settle()[-1]
step.prepare_timing()
replayed, times = step.device.replayed, step.best_us()
assert step.device.replayed == replayed + 2 * 2 * host_step.STEPS_PER_ROUND and min(times.values()) > 0
"""


def test_the_allocator_takes_the_smallest_block_that_fits_and_merges_what_is_freed():
    allocator = CachingAllocator()
    empty = lambda nbytes: allocator.empty((nbytes,), (1,), torch.uint8)
    first, second, _third, fourth, _fifth = map(empty, (1, 1024, 512, 512, 512))
    start, hole = first.data_ptr(), fourth.data_ptr()
    assert second.data_ptr() == start + 512
    del first, second, fourth
    assert empty(512).data_ptr() == hole and empty(1536).data_ptr() == start
    empty(MB + 1)
    assert allocator.reserved == 22 * MB


def test_every_timed_step_is_replayed():
    """In a process of its own, since the idle device is never taken away."""
    run_python(SMALL_MODEL)
