"""Random ops under activation checkpointing, which the backward pass must draw again.

The partitioner wraps each in an op that saves or restores the generator's state. Here only the draw
of a seed stays inside the wrapper, so the random op itself fuses, and repeats in both passes.
"""

import operator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from torchfuser.lowering.graph import SEED_DRAW
from torchfuser.lowering.registry import KERNEL_DTYPES, aten

# Where among its arguments each wrapper has the op. The op's own arguments follow.
_WRAPPERS = {"run_and_save_rng_state": 0, "run_with_rng_state": 1, "graphsafe_run_with_rng_state": 0}
_ALWAYS_LOWERED = (aten.rand.default, aten.rand_like.default, aten.randn.default, aten.randn_like.default)


def unwrap_random_ops(graph: Graph, device: torch.device) -> None:
    for node in list(graph.nodes):
        if isinstance(node.target, torch._ops.HigherOrderOperator) and node.target.name() in _WRAPPERS:
            _unwrap(graph, node, device)


def _unwrap(graph: Graph, wrapper: Node, device: torch.device) -> None:
    name = wrapper.target.name()  # type: ignore[union-attr]
    place, saves = _WRAPPERS[name], name == "run_and_save_rng_state"
    op: Any = wrapper.args[place]
    args, kwargs = wrapper.args[place + 1 :], dict(wrapper.kwargs)
    generator = {"rng_state": kwargs.pop("rng_state")} if "rng_state" in kwargs else {}
    parts = {user.args[1]: user for user in wrapper.users if saves and user.target is operator.getitem}

    # The partitioner leaves wrappers without traced values.
    fake_mode: Any = detect_fake_mode([node.meta.get("val") for node in graph.find_nodes(op="placeholder")])
    fake_args, fake_kwargs = map_arg((args, kwargs), lambda node: node.meta["val"])
    with fake_mode, enable_python_dispatcher():
        value, seed = op(*fake_args, **fake_kwargs), torch.empty(1, dtype=torch.int64, device=device)
    fuses = op in _ALWAYS_LOWERED and value.device == device and value.dtype in KERNEL_DTYPES
    result = seed if fuses else value
    wrapper.meta["val"] = (None, result) if saves else result
    drawn = parts.get(1) if saves else wrapper
    if not fuses or drawn is None:
        return

    with graph.inserting_after(drawn):
        fused = graph.call_function(op, args, kwargs)
    drawn.replace_all_uses_with(fused)
    fused.update_kwarg("seed", drawn)
    fused.meta = drawn.meta | {"val": value}
    drawn.meta["val"] = seed
    wrapper.args = (*wrapper.args[:place], *SEED_DRAW)
    wrapper.kwargs = {"device": device, "dtype": torch.int64, **generator}
