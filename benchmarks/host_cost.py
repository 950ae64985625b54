"""The host's microseconds per call of a function that is one small kernel, under each backend. It needs a GPU.

python -m benchmarks.host_cost
"""

import statistics
import sys
import timeit

import torch

CALLS = 1000  # few enough that the queue of launches never fills


def main():
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs a GPU.")
    fn = lambda x, y: (x + y).relu()
    for dynamic in (False, True):
        x, y = torch.randn(2, 64, 64, device="cuda")
        for backend in ("eager", "inductor", "torchfuser"):
            torch.compiler.reset()
            run = fn if backend == "eager" else torch.compile(fn, backend=backend, dynamic=dynamic)
            run(x, y)
            times = timeit.repeat("run(x, y)", torch.cuda.synchronize, number=CALLS, repeat=15, globals=locals())
            print(f"{backend:12}{'dynamic' if dynamic else 'static':9}{statistics.median(times) / CALLS * 1e6:7.1f} us")


if __name__ == "__main__":
    main()
