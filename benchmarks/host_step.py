"""Where the host's time goes in a replayed step of a model, with the device's work left out. It needs no GPU.

    python -m benchmarks.host_step [bert_train_4] [--loop logging]

The model is traced at its real sizes as an H100 would trace it. It first runs on a model of the caching allocator,
until replay has settled what to record and what to stage. That model is slow Python, so the timed steps allocate
through PyTorch's C++ instead. They still build each key, and then use the one that they had settled on.

Not counted: what CUDA adds to an allocation, to a graph's launch, to staging and to autograd's engine.
"""

import argparse
import os
import time
from collections import Counter, deque
from contextlib import nullcontext

import torch

from benchmarks.idle_device import MB, IdleAten, IdleDevice, guards, nothing
from benchmarks.models import MODELS
from torchfuser.compat.tracing.as_on_gpu import tracing_as_on_gpu
from torchfuser.frontend.backend import backend
from torchfuser.frontend.compiled import CompiledGraph
from torchfuser.runtime import program

SETTLING_STEPS, ROUNDS, STEPS_PER_ROUND = 30, 400, 5
# How many of the latest results and batches stay alive. Each that does moves the addresses of the next step.
LOOPS = {"race": 0, "usual": 1, "logging": SETTLING_STEPS}
DYNAMO, AOT, AUTOGRAD, OURS, USER = PARTS = (
    "Dynamo's guards and frame",
    "AOTAutograd's wrappers",
    "autograd's engine and accumulation",
    "torchfuser",
    "zero_grad",
)


class Clock:
    """Gives this thread's CPU time to the part that is innermost."""

    def __init__(self):
        self.ns, self.part, self.since, self.own_ns = Counter(), None, 0, 0
        timed, rounds = self.timing(OURS, nothing), []
        for _ in range(ROUNDS):
            self.ns.clear()
            for _ in range(STEPS_PER_ROUND):
                timed()
            rounds.append(self.ns[OURS] / STEPS_PER_ROUND)
        self.own_ns = min(rounds)  # what reading the clock adds to each interval

    def switch(self, part):
        now, previous = time.thread_time_ns(), self.part
        self.ns[previous] += now - self.since - self.own_ns
        self.part, self.since = part, now
        return previous

    def timing(self, part, function):
        def timed(*args):
            outer = self.switch(part)
            result = function(*args)
            self.switch(outer)
            return result

        return timed


class Step:
    def __init__(self, model, kept):
        os.environ["TRITON_INTERPRET"] = "1"  # lets the backend take CPU tensors; no kernel runs
        self.device, self.clock = IdleDevice(), Clock()
        self.empty, self.aten = self.device.empty, IdleAten(self.device)
        self.keys, self.functions, self.kept = {}, [], deque(maxlen=kept)
        self.model = model  # built on the meta device
        self.model.module.to_empty(device="cpu")
        for part in self.model.module.modules():
            getattr(part, "tie_weights", nothing)()  # to_empty has untied them
        self._watch()
        aot = lambda module, inputs: self.clock.timing(AOT, backend(module, inputs))
        self.forward = torch.compile(lambda *inputs: self.model.module(*inputs), backend=aot)

    def __call__(self):
        inputs = [self.empty(tuple(x.shape), x.stride(), x.dtype) for x in self.model.inputs]
        self.clock.switch(DYNAMO)
        with torch.set_grad_enabled(self.model.trains):
            out = self.forward(*inputs)
        if self.model.trains:
            self.clock.switch(AUTOGRAD)
            out.backward(self.empty(tuple(out.shape), out.stride(), out.dtype))
            self.clock.switch(USER)
            self.model.module.zero_grad()
        self.clock.switch(None)
        self.kept.append((inputs, out.detach()))

    def _watch(self):
        self.run, self.key = CompiledGraph.__call__, program.replay._Recordings._key

        def idle_run(graph, args):
            with self.aten:
                return self.run(graph, args)

        def noted_key(recordings, slots):
            self.keys[recordings] = self.key(recordings, slots)
            return self.keys[recordings]

        def defined(function):  # before we wrap its methods
            if hasattr(function, "compiled_fw"):
                self.functions.append(function)
                self._time_methods(function, AOT)

        CompiledGraph.__call__, program.replay._Recordings._key = idle_run, noted_key
        torch.autograd.Function.__init_subclass__ = classmethod(defined)

    def _time_methods(self, function, part):
        function.forward = staticmethod(self.clock.timing(part, function.forward))
        function.backward = staticmethod(self.clock.timing(part, function.backward))

    def settle(self):
        """Returns whether each step was replayed in full."""
        hits = []
        for _ in range(SETTLING_STEPS):
            self.keys.clear()
            before = self.device.replayed
            with tracing_as_on_gpu(90) if not hits else nullcontext():
                self()
            hits.append(self.device.replayed - before)
        return [bool(count) and count == len(self.keys) for count in hits]

    def prepare_timing(self):
        def settled_key(recordings, slots):
            self.key(recordings, slots)
            return self.keys[recordings]

        program.replay._Recordings._key = settled_key
        CompiledGraph.__call__ = self.clock.timing(OURS, self.run)
        self.empty = guards._empty_strided_cpu
        for recordings in self.keys:
            recordings.results.empty = self.empty
        for function in self.functions:
            self._time_methods(function, OURS)
            function.apply = self.clock.timing(AUTOGRAD, function.apply)

    def best_us(self):
        """Of each part, in its best round."""
        rounds = []
        for _ in range(ROUNDS):
            self.clock.ns = Counter()
            for _ in range(STEPS_PER_ROUND):
                self()
            rounds.append(self.clock.ns)
        return {part: min(ns[part] for ns in rounds) / STEPS_PER_ROUND / 1000 for part in PARTS}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="bert_train_4", choices=MODELS)
    parser.add_argument("--loop", default="race", choices=LOOPS)
    arguments = parser.parse_args()
    step = Step(MODELS[arguments.model]("meta"), LOOPS[arguments.loop])
    hits, allocator = step.settle(), step.device.allocator
    print("steps replayed:", "".join("x" if hit else "." for hit in hits), f"({step.device.recorded} graphs recorded)")
    for recordings in step.keys:
        buffers, staged = len(recordings.results.layouts), len(recordings.staged)
        print(f"a graph with {recordings.arguments} arguments allocates {buffers} results, and stages {staged} tensors")
    print(f"beside the parameters: {allocator.peak // MB} MB allocated at most, {allocator.reserved // MB} MB reserved")
    if not hits[-1]:
        raise SystemExit("The last step was not replayed, so there is nothing to time.")
    step.prepare_timing()
    times = step.best_us()
    for part, us in (*times.items(), ("the step", sum(times.values()))):
        print(f"{part:36}{us:8.0f} us")


if __name__ == "__main__":
    main()
