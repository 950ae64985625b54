"""All that needs a GPU, the most valuable first. A stage is a list of batches of cases."""

from dataclasses import dataclass
from functools import partial

from benchmarks import backends
from benchmarks.decoders import DECODERS
from benchmarks.gpu.processes import Batch, Case
from benchmarks.models import LARGE, LAUNCH_BOUND
from benchmarks.workloads import REGIONS, WORKLOADS

# How many processes share the GPU. These suit one with 80 GB and 16 cores; --workers lowers them.
MANY = 12
FEW = 3  # for cases that may take over 10 GB
MODEL_THREADS = 6  # more than its share of the cores, so that a batch's slowest model uses those that others leave
RISKY_SHARES = 4  # there are few such tests, and every process first collects them all

# The seconds that a case needs to be worth starting, and for which it may record nothing.
SHORT_STEPS = {"least_seconds": 45, "most_silent_seconds": 240}
LONG_STEPS = {"least_seconds": 150, "most_silent_seconds": 1800}  # whole models, which Inductor may tune for minutes

COMPILED_MODEL = "bert_train_4"
NORMALIZING = [name for name in WORKLOADS if name.startswith(("norm/", "softmax/", "quantization/"))]


@dataclass(frozen=True)
class Choices:
    seed: int
    match: str
    most_workers: int
    dry_run: bool

    def names(self, names):
        return [name for name in names if self.match in name]

    def case(self, name, module, /, **arguments):
        return Case(name, module, arguments | {"dry_run": self.dry_run})

    def whole(self, name):
        """For a case that covers many names: done for those that match, it is not done for all."""
        return f"{name}, matching {self.match}" if self.match else name

    def batch(self, cases, workers, seconds, compile_threads=1, **environment):
        environment |= {"TORCHINDUCTOR_COMPILE_THREADS": str(compile_threads), "HF_HUB_OFFLINE": "1"}
        return Batch(cases, min(workers, self.most_workers), environment=environment, **seconds)


def tests(selection, shares, options, choices):
    if choices.dry_run:
        shares = 1
    else:
        options = [*options, "--require-gpu"]
    arguments = {"selection": selection, "shares": shares, "match": choices.match}
    arguments["pytest_arguments"] = ["tests", *options]
    cases = [
        choices.case(choices.whole(f"share {share + 1} of {shares}"), "benchmarks.gpu.suite", share=share, **arguments)
        for share in range(shares)
    ]
    return [choices.batch(cases, shares, SHORT_STEPS)]


def kernel_race(workloads, workers, choices, fresh, **settings):
    seed = choices.seed if fresh else None
    cases = [
        choices.case(name, "benchmarks.race", name=name, seed=seed, **settings) for name in choices.names(workloads)
    ]
    return [choices.batch(cases, workers, SHORT_STEPS, max(choices.most_workers // workers, 1))]


def model_race(models, workers, choices, contenders=(backends.OURS, *backends.INDUCTOR, "eager")):
    """No case joins a batch that has begun, because its compiling would keep the others from being timed."""
    cases = []
    for backend in contenders:
        for name in choices.names(models):
            trains = models[name].keywords.get("trains", False)
            if backend not in backends.INDUCTOR or backend in backends.inductor_modes(can_freeze=not trains):
                cases.append(choices.case(f"{name}: {backend}", "benchmarks.model_race", name=name, backend=backend))
    size = min(workers, choices.most_workers)
    threads = min(MODEL_THREADS, choices.most_workers)
    starts = range(0, len(cases), size)
    return [choices.batch(cases[start : start + size], size, LONG_STEPS, threads) for start in starts]


def host_cost(choices):
    shapes = {"Static shapes": False, "Dynamic shapes": True}
    cases = [choices.case(name, "benchmarks.host_cost", dynamic=shapes[name]) for name in choices.names(shapes)]
    return [choices.batch(cases, 1, SHORT_STEPS)]


def compile_time(choices):
    cases = [choices.case(name, "benchmarks.compile_time", name=name) for name in choices.names([COMPILED_MODEL])]
    return [choices.batch(cases, 1, LONG_STEPS)]


def refit(choices):
    names = choices.names(WORKLOADS)
    if not names:
        return []
    case = choices.case(choices.whole("tile rules"), "benchmarks.refit", names=names)
    # The cache's key covers the rules in their file, and not those that are being tried.
    return [choices.batch([case], 1, SHORT_STEPS, TORCHFUSER_CACHE_MB="0")]


STAGES = {
    "risky": partial(tests, "risky", RISKY_SHARES, []),
    "suite": partial(tests, "others", MANY, []),
    "overlap": partial(tests, "all", MANY, ["--option", "overlap_launches"]),
    "waits": partial(tests, "all", MANY, ["--option", "grid_waits"]),
    "fresh": partial(kernel_race, WORKLOADS, MANY, fresh=True),
    "models": partial(model_race, LAUNCH_BOUND, MANY),
    "training": partial(model_race, LARGE, FEW),
    "regions": partial(kernel_race, REGIONS, FEW, fresh=False),
    "decoders": partial(model_race, DECODERS, FEW),
    "fitted": partial(kernel_race, WORKLOADS, MANY, fresh=False),
    "fresh_regions": partial(kernel_race, REGIONS, FEW, fresh=True),
    "options": partial(model_race, LAUNCH_BOUND, MANY, contenders=(backends.OURS, *backends.OUR_VARIANTS)),
    "decoder_options": partial(model_race, DECODERS, FEW, contenders=(backends.OURS, "overlap_launches")),
    "grid_waits": partial(kernel_race, NORMALIZING, MANY, fresh=False, peers=["grid_waits"]),
    "fresh_grid_waits": partial(kernel_race, NORMALIZING, MANY, fresh=True, peers=["grid_waits"]),
    "host": host_cost,
    "compile": compile_time,
    "refit": refit,
}
