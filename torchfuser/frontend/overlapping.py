"""Programmatic dependent launch: each kernel of a plan starts while those ahead of it still run.

A kernel releases the next one, prefetches its weights into the L2, and then waits. Since it releases first, any number
of earlier kernels may be in flight: ours, a library's, or the user's before the first launch. One of them may write a
parameter, an alias of one or a staged copy, or still read a buffer that has been handed on. No plan can rule that out.
So nothing is loaded or stored before the wait, and every program waits. A kernel then ends only after all that are
ahead of it, which makes one wait cover the whole chain.

Only our own waiting kernels are released early. Any other may assume that the kernel before the last has ended. A
kernel whose programs wait for each other takes no part: it needs the whole GPU, and starts only when that is free.
"""

from dataclasses import replace
from itertools import pairwise
from typing import Any

from torchfuser.codegen.plan import GroupPlan, Launch, Plan, steps_of
from torchfuser.codegen.triton.kernel import Kernel, generate
from torchfuser.ir.tensor import Call
from torchfuser.nest.prefetching import overlapped

OVERLAP_CAPABILITY = 90  # from which CUDA has programmatic dependent launch


def _may_overlap(step: Launch | Call) -> bool:
    return isinstance(step, Launch) and not step.kernel.cooperation


def overlapping(plan: Plan) -> Plan:
    context = plan.context
    if context.target.capability < OVERLAP_CAPABILITY:
        return plan
    given = {*plan.graph.inputs, *plan.graph.constants}  # anything else has just been written, or is yet to be
    releasing = {id(step) for step, following in pairwise(plan.steps) if _may_overlap(following)}
    kernels: dict[Any, Kernel] = {}  # repeated layers share their nests

    def with_overlap(launch: Launch, stage: GroupPlan) -> Launch:
        if not _may_overlap(launch):
            return launch
        cold = frozenset(t for nest in launch.nests for t in nest.reads if stage.renamed.get(t, t) in given)
        key = tuple(launch.nests), cold, id(launch) in releasing
        if key not in kernels:
            nests = overlapped(*key, context.target, context.example)
            kernels[key] = generate(nests, [origin.op for origin in launch.origins], context).kernel
        return replace(launch, invocation=replace(launch.invocation, kernel=kernels[key]))

    stages = [
        replace(stage, launches=[with_overlap(launch, stage) for launch in stage.launches])
        if isinstance(stage, GroupPlan)
        else stage
        for stage in plan.stages
    ]
    return replace(plan, stages=stages, steps=steps_of(stages))
