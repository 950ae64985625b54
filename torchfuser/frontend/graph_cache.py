"""Keeps traced and planned graphs on disk, so that a later process repeats neither.

AOTAutograd has a cache, and knows what tracing depends on. Here it is given our disk cache to keep
its entries in, under keys that add what it does not know of.
"""

import io
import logging
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from torchfuser.runtime import disk_cache

log = logging.getLogger(__name__)

FEWEST_NODES = 64  # a process's first lookup takes a second, in which small graphs are traced many times over
MOST_ALTERNATIVES = 8  # entries of one graph that differ in their guards on sizes
_INLINED = ("tag_activation_checkpoint", "autograd_function_apply")  # higher-order ops that tracing removes


class Storable(OutputCode):
    """A compiled graph, stored as the call that makes it again."""

    def __init__(self, make: Callable[..., Any], *args: Any) -> None:
        self.recipe = make, args

    def __copy__(self) -> "Storable":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        _Pickler(pickled := io.BytesIO()).dump(self.recipe)
        return _restore, (pickled.getvalue(),)

    def prepare_for_serialization(self) -> None:
        """The recipe is always ready."""

    def post_compile(self, *_: Any) -> None:
        """Following the recipe has done everything."""


def _restore(pickled: bytes) -> Any:
    make, args = pickle.loads(pickled)
    return make(*args)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch._ops.HigherOrderOperator):
            return _op_named, (f"higher_order.{value.name()}",)
        return (_op_named, (str(value),)) if isinstance(value, torch._ops.OpOverload) else NotImplemented


def _op_named(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)


def is_worth_storing(module: GraphModule, inputs: Sequence[Any]) -> bool:
    """Not if it runs the user's own ops or tensor subclasses, whose code can change under the same key."""
    nodes = [node for part in module.modules() if isinstance(part, GraphModule) for node in part.graph.nodes]
    for target in (node.target for node in nodes):
        if isinstance(target, torch._ops.HigherOrderOperator) and target.name() not in _INLINED:
            return False
        if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket) and str(target)[:5] != "aten.":
            return False
    plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in inputs if isinstance(x, torch.Tensor))
    return plain and len(nodes) >= FEWEST_NODES and disk_cache.most_bytes() > 0


def storable(compiler: Callable[..., Any]) -> Any:
    return SerializableAOTDispatchCompiler(Storable, compiler)


@contextmanager
def stored_under(*settings: object) -> Iterator[None]:
    """While tracing inside this, `storable` compilers' results are looked up and saved."""
    ours = settings, _choices_of_composite_ops()

    def contents(key: str) -> list[bytes]:
        stored = disk_cache.read(disk_cache.key_of(key, ours))
        return pickle.loads(stored) if stored else []

    def candidates(_local: bool, _remote: Any, key: str) -> Iterator[tuple[Any, bytes, bool]]:
        found = contents(key)
        log.info("the cache has %d entries for this graph", len(found))
        return ((_on_real_tensors(pickle.loads)(content), content, True) for content in found)

    def write(key: str, content: bytes) -> None:
        disk_cache.write(disk_cache.key_of(key, ours), pickle.dumps([content, *contents(key)][:MOST_ALTERNATIVES]))

    with ExitStack() as stack:
        # A backward pass that compiled later would do so outside of this, and nothing would be saved.
        patches = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
        stack.enter_context(torch._functorch.config.patch(patches | {"enable_remote_autograd_cache": False}))
        methods: Any = {"iterate_over_candidates": candidates, "_write_to_local_cache": write}
        stack.enter_context(mock.patch.multiple(AOTAutogradCache, save=_save, **methods))
        yield


# Constants are copied from and to their device, which tracing's fake mode would refuse.
_on_real_tensors = _disable_current_modes()
_save = _on_real_tensors(AOTAutogradCache.save)


def _choices_of_composite_ops() -> tuple[Any, ...]:
    """Flags that decide what attention, batch norm and our own rules are traced as."""
    flags: Any = torch._C
    attention = [getattr(flags, f"_get_{name}_sdp_enabled")() for name in ("flash", "mem_efficient", "math", "cudnn")]
    attention += [flags._get_sdp_priority_order(), flags._get_math_sdp_allow_fp16_bf16_reduction()]
    cudnn = flags._get_cudnn_enabled(), flags._get_fp32_precision_getter("cuda", "conv")
    libraries = torch.backends.cudnn.version() if torch.cuda.is_available() else None
    return attention, cudnn, libraries, torch.get_default_dtype(), torch.backends.opt_einsum.enabled
