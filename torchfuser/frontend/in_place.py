"""Turns the functional form of a partial update of an input back into writes of only the touched elements.

`cache[1][:, at] = k` is traced as a scatter into `cache[1]`, a second one that puts the result back into a
new version of the whole cache, and a `copy_` of the last version at the graph's end. If no version is
used once the next is begun, they can all be the input's own memory.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.fx.node import map_arg

from torchfuser.lowering.mutation import IN_PLACE, same_memory
from torchfuser.lowering.registry import aten

# Each takes its operand, the new elements, and then the arguments of the view that it overwrites.
_OVERWRITTEN_VIEW: dict[Any, Any] = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}


@dataclass
class _Update:
    old: Node  # the version that it starts from
    scatters: list[Node]  # the new version first, and last the one that brings in new elements


def write_in_place(graph: Graph, saves_tensors: bool) -> None:
    """A version that is saved for a backward pass needs memory of its own. One that the user gets is the input."""
    position = {node: number for number, node in enumerate(graph.nodes)}
    rewrites = []
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        memory, result = _operand(copy), _operand(copy, 1)
        version = _base(result)
        if memory.op != "placeholder" or version.op == "placeholder":
            continue
        if saves_tensors and any(user.op == "output" for user in _uses(version)):
            continue
        if _same_window(_value(result), _value(version), _value(memory), _value(memory)):
            if updates := _updates_ending_in(copy, position):
                rewrites.append((copy, updates))
            else:
                graph.output_node().replace_input_with(result, copy)
    for copy, updates in rewrites:
        for update in updates:
            _rewrite(graph, update)
        copy.replace_all_uses_with(_operand(copy))
        graph.erase_node(copy)


def _updates_ending_in(copy: Node, position: dict[Node, int]) -> list[_Update] | None:
    memory, version = _operand(copy), _base(_operand(copy, 1))
    updates = []
    while version is not memory:
        update = _update_that_makes(version)
        if update is None:
            return None
        begun, own = position[update.scatters[-1]], {*update.scatters, copy}
        if any(position[user] > begun for user in _uses(update.old) if user not in own):
            return None
        updates.append(update)
        version = update.old
    return updates


def _update_that_makes(version: Node) -> _Update | None:
    if not _is_scatter(version):
        return None
    update = _Update(_base(_operand(version)), [version])
    whole, old = _value(_operand(version)), _value(update.old)
    if not _same_window(_value(version), _value(version), whole, old) or not _equal([whole.numel()], [old.numel()]):
        return None
    while inner := _put_back_by(update.scatters[-1], update.old):
        update.scatters.append(inner)
    # ATen refuses a write whose other operands overlap it.
    operands: list[Node] = []
    map_arg(update.scatters[-1].args[1:], operands.append)
    return None if update.old in map(_base, operands) else update


def _put_back_by(outer: Node, old: Node) -> Node | None:
    """The scatter whose result `outer` only returns to the place in `old` that its operand came from."""
    if outer.target not in _OVERWRITTEN_VIEW:
        return None
    inner = _base(_operand(outer, 1))
    if not _is_scatter(inner) or _base(_operand(inner)) is not old or set(_uses(inner)) != {outer}:
        return None
    # Follow the views that lie between the two from the inner one's operand, and see where they end.
    place, views, node = _value(_operand(inner)), [], _operand(outer, 1)
    while node is not inner:
        views.append(node)
        node = _operand(node)
    for view in reversed(views):
        if view.target not in (aten.permute.default, aten.unsqueeze.default, aten.alias.default, aten.squeeze.dims):
            return None
        place = _traced(view.target, place, *view.args[1:])
    region = _region(outer)
    return inner if _same_window(place, _value(old), region, _value(old)) else None


def _rewrite(graph: Graph, update: _Update) -> None:
    scatter = update.scatters[-1]
    operand = _operand(scatter)

    def insert(target: Any, args: Any, kwargs: Any, value: torch.Tensor) -> Node:
        with graph.inserting_before(scatter):
            node = graph.call_function(target, args, kwargs)
        node.meta = scatter.meta | {"val": value}
        return node

    if scatter.target in IN_PLACE:
        insert(IN_PLACE[scatter.target], scatter.args, scatter.kwargs, _value(operand))
    else:
        view = _OVERWRITTEN_VIEW[scatter.target]
        region = insert(view, (operand, *scatter.args[2:]), scatter.kwargs, _region(scatter))
        insert(aten.copy_.default, (region, scatter.args[1]), {}, _value(region))
    for number, node in enumerate(update.scatters):
        node.target, node.args, node.kwargs = same_memory, node.args[:1], {}
        if number:
            _erase_with_views(graph, node)


def _erase_with_views(graph: Graph, node: Node) -> None:
    for user in list(node.users):
        _erase_with_views(graph, user)
    graph.erase_node(node)


def _is_scatter(node: Node) -> bool:
    if node.target not in IN_PLACE and node.target not in _OVERWRITTEN_VIEW:
        return False
    values = [operand.meta.get("val") for operand in node.all_input_nodes]
    return node.target in IN_PLACE or not has_free_unbacked_symbols([value for value in values if value is not None])


def _region(scatter: Node) -> torch.Tensor:
    return _traced(_OVERWRITTEN_VIEW[scatter.target], scatter.args[0], *scatter.args[2:], **scatter.kwargs)


def _traced(view: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    args, kwargs = map_arg((args, kwargs), _value)
    with args[0].fake_mode, enable_python_dispatcher():
        return view(*args, **kwargs)


def _same_window(view: torch.Tensor, base: torch.Tensor, other: torch.Tensor, other_base: torch.Tensor) -> bool:
    """Whether two views would be the same elements if their bases started at one address."""
    describe = lambda v, b: [*v.shape, v.storage_offset() - b.storage_offset()]
    if view.dtype != other.dtype or not _equal(describe(view, base), describe(other, other_base)):
        return False
    return all(_equal([n], [1]) or _equal([a], [b]) for n, a, b in zip(view.shape, view.stride(), other.stride()))


def _equal(left: list[Any], right: list[Any]) -> bool:
    return len(left) == len(right) and all(statically_known_true(a == b) for a, b in zip(left, right))


def _operand(node: Node, number: int = 0) -> Node:
    operand = node.args[number]
    assert isinstance(operand, Node)
    return operand


def _value(node: Node) -> Any:
    return node.meta["val"]


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(_operand(node))
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def _base(node: Node) -> Node:
    while _is_view(node):
        node = _operand(node)
    return node


def _uses(node: Node) -> Iterator[Node]:
    """The nodes that read a tensor's elements, through any views."""
    for user in node.users:
        if _is_view(user) and user.args[0] is node:
            yield from _uses(user)
        elif user.target not in (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default):
            yield user
