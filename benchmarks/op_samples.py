"""PyTorch's own operator and module samples (OpInfo and ModuleInfo), as functions that the backend can compile."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

# Importing these would forbid every later assignment to a torch.backends flag in this process.
with mock.patch.object(torch.backends, "disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import BinaryUfuncInfo, UnaryUfuncInfo, op_db
    from torch.testing._internal.common_modules import module_db

OPS = {info.full_name: info for info in op_db}
# Not the orthogonal polynomials, whose eager kernels loop as often as an edge value of the degree says.
ELEMENTWISE = [
    n for n, info in OPS.items() if isinstance(info, UnaryUfuncInfo | BinaryUfuncInfo) and "_polynomial" not in n
]
MODULES = {info.name: info for info in module_db}

UNTRACEABLE = {
    **{name: "jiterator compiles CUDA source, which tracing cannot follow" for name in OPS if "jiterator" in name},
    **{name: "Dynamo keeps sparse tensors out of graphs" for name in OPS if "sparse" in name},
    "torch.ops.aten._efficient_attention_forward": "PyTorch's fake implementation of its gradient raises",
}
# What tracing raises where Python or C++ reads a tensor's values. Dynamo ends the graph before such an op.
NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
    GuardOnDataDependentSymNode,
)

_aten = torch.ops.aten
_ADAPTED = {
    # The dtype follows the tensors', so that the sample can also be run in float64.
    "_softmax_backward_data": lambda grad, y, dim, _dtype: _aten._softmax_backward_data(grad, y, dim, y.dtype),
    # An integer remainder by zero is undefined on a GPU.
    "__rmod__": lambda a, b: (a if a.is_floating_point() else a + (a == 0)).__rmod__(b),
    # Its later results are memory that nothing writes.
    "torch.ops.aten._flash_attention_forward": lambda *a, **k: _aten._flash_attention_forward(*a, **k)[:2],
}


@dataclass
class Sample:
    function: Callable[..., list[torch.Tensor]]
    tensors: list[torch.Tensor]
    description: str

    def graph(self) -> torch.fx.GraphModule:
        """What Dynamo would hand to the backend. Without Dynamo, a sample takes a fraction of the time."""
        graph = torch.fx.Graph()
        inputs = [graph.placeholder(f"input{number}") for number in range(len(self.tensors))]
        for node, tensor in zip(inputs, self.tensors):
            node.meta["example_value"] = tensor
        graph.output(graph.call_function(self.function, tuple(inputs)))
        return torch.fx.GraphModule({}, graph)


def _sample(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Sample:
    leaves, structure = tree_flatten((args, kwargs), is_leaf=lambda leaf: isinstance(leaf, torch.Size))
    places = [number for number, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def filled(tensors: Any) -> Any:
        given = dict(zip(places, tensors))
        return tree_unflatten([given.get(number, leaf) for number, leaf in enumerate(leaves)], structure)

    def run_sample(*tensors: torch.Tensor) -> list[torch.Tensor]:
        args, kwargs = filled(tensors)
        return [leaf for leaf in tree_leaves(function(*args, **kwargs)) if isinstance(leaf, torch.Tensor)]

    tensors = [leaves[number] for number in places]
    return Sample(run_sample, tensors, repr(filled(f"{t.dtype}{list(t.shape)}" for t in tensors)))


def op_samples(name: str, device: str, dtype: torch.dtype, gradients: bool = False) -> Iterator[Sample]:
    info = OPS[name]
    gradients = gradients and info.supports_autograd and dtype in info.supported_backward_dtypes(device)
    for sample in info.sample_inputs(device, dtype, requires_grad=gradients and dtype.is_floating_point):
        yield _sample(_ADAPTED.get(name, info.op), (sample.input, *sample.args), sample.kwargs)


def edge_values(dtype: torch.dtype) -> torch.Tensor:
    """Zeros, poles, ties, extremes and what is not finite, among ordinary values."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.tensor([0, 1, -1, 2, -2, 3, -7, 8, 31, 64, 100, -101, limits.max, limits.min + 1]).to(dtype)
    limits = torch.finfo(dtype)
    sizes = [
        0,
        limits.tiny / 4,
        1e-4,
        0.1,
        0.5,
        0.9,
        1,
        1.5,
        2,
        2.5,
        3,
        6,
        9.7,
        21,
        70,
        100,
        1001,
        limits.max,
        torch.inf,
    ]
    return torch.tensor([*sizes, *(-float(size) for size in sizes), torch.nan], dtype=torch.float64).to(dtype)


def edge_sample(name: str, device: str, dtype: torch.dtype) -> Sample:
    """An elementwise op over every edge value, or every pair of them."""
    info, values = OPS[name], edge_values(dtype).to(device)
    if isinstance(info, UnaryUfuncInfo):
        return _sample(info.op, (values,), info.sample_kwargs(device, dtype, values)[0])
    divides_integers = info.rhs_make_tensor_kwargs.get("exclude_zero") and not dtype.is_floating_point
    pairs = torch.cartesian_prod(values, values[values != 0] if divides_integers else values).T.contiguous()
    return _sample(
        _ADAPTED.get(name, info.op), (pairs[0].clone(), pairs[1].clone()), info.sample_kwargs(device, dtype, values)[0]
    )


def module_samples(name: str, device: str, dtype: torch.dtype, training: bool) -> Iterator[Sample]:
    """Parameters and buffers are inputs, so their gradients and updates are compared too."""
    info = MODULES[name]
    for sample in info.module_inputs_func(info, device=device, dtype=dtype, requires_grad=True, training=training):
        if sample.forward_input is None:
            continue
        args, kwargs = sample.forward_input.args, sample.forward_input.kwargs
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        module.to(device, dtype).train(training)
        if info.is_lazy:
            module(*args, **kwargs)
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        call = lambda state, args, kwargs, module=module: torch.func.functional_call(module, state, args, kwargs)
        yield _sample(call, (state, tuple(args), kwargs), {})
