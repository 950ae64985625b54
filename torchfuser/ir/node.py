"""The base of all index and value expressions: an immutable, interned DAG."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from torchfuser.ir.index import Axis

Replace: TypeAlias = Callable[[Any], Any]
N = TypeVar("N", bound="Node")

_live_nodes: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()


class Interned(type):
    """Equal fields give the same object, so `is` compares structure and sharing is automatic."""

    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        node = _live_nodes.get(key)
        if node is None:
            node = super().__call__(*fields)
            operands = node.__dict__["operands"] = node.find_operands()
            node.__dict__["axes"] = node.find_axes(operands)
            node = _live_nodes.setdefault(key, node)
        return node


class Node(metaclass=Interned):
    if TYPE_CHECKING:

        @property
        def operands(self) -> tuple[Node, ...]:
            """The nodes that this one is computed from."""

        @property
        def axes(self) -> frozenset[Axis]:
            """The axes along which this node's value can differ."""

    def find_operands(self) -> tuple[Node, ...]:
        return ()

    def find_axes(self, operands: tuple[Node, ...]) -> frozenset[Axis]:
        if len(operands) == 1:
            return operands[0].axes
        return frozenset().union(*[operand.axes for operand in operands])

    def rebuild(self, new: Replace) -> Any:
        """This node over replaced operands, simplified again."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Through the constructor, so that an unpickled node is interned too."""
        return type(self), tuple(getattr(self, name) for name in type(self).__match_args__)  # type: ignore[attr-defined]


def postorder(
    roots: Iterable[Node],
    skip: Container[Node] = (),
    operands: Callable[[Any], Iterable[Node]] = lambda node: node.operands,
) -> list[Node]:
    """Every node under the roots once, operands first. Not recursive: chains can be long."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Any]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for node in pending:
            if node not in seen and node not in skip:
                seen.add(node)
                stack.append((node, iter(operands(node))))
                break
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order


def nodes_of(kind: type[N], roots: Iterable[Node]) -> list[N]:
    return [node for node in postorder(roots) if isinstance(node, kind)]


class Rewriter:
    """Replaces nodes bottom-up: the given ones outright, and the rest through an optional rule."""

    def __init__(self, replacements: Mapping[Any, Any], rule: Callable[[Any], Any] | None = None) -> None:
        self.done: dict[Node, Any] = dict(replacements)
        self.rule = rule

    def __call__(self, root: Node) -> Any:
        done = self.done
        if root not in done:
            for node in postorder([root], done):
                rebuilt = node.rebuild(self.lookup)
                done[node] = self.rule(rebuilt) if self.rule else rebuilt
        return done[root]

    def lookup(self, node: Node) -> Any:
        return self.done.get(node, node)
