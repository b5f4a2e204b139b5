"""Walks over graphs, without recursion."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from hetu_bn.core.errors import GraphTypeError
from hetu_bn.graph.node import Op


def topo_sort(roots: Iterable[Op], stop: Callable[[Op], bool] | None = None) -> list[Op]:
    """Inputs before their readers, depth first. A node that `stop` picks is listed, not entered."""
    order: list[Op] = []
    seen: set[Op] = set()
    stack: list[tuple[Op | None, Iterator[Op]]] = [(None, iter(roots))]
    while stack:
        parent, pending = stack[-1]
        for node in pending:
            if node not in seen:
                seen.add(node)
                stack.append((node, iter(() if stop and stop(node) else node.inputs)))
                break
        else:
            stack.pop()
            if parent is not None:
                order.append(parent)
    return order


def as_nodes(nodes: Any, what: str) -> list[Op]:
    """One node or several, as a list."""
    several = isinstance(nodes, Iterable) and not isinstance(nodes, str)
    items: list[Op] = list(nodes) if several else [nodes]
    for item in items:
        if not isinstance(item, Op):
            raise GraphTypeError(f"{what} must hold nodes, got {type(item).__name__}")
    return items
