"""What `pickle` and `copy.deepcopy` need in order to copy a graph.

Left alone, they would recurse once for each node of a long chain, and keep the nodes' ids. Ids must
be unique in a process, and rise in the order in which the nodes were made.
"""

import bisect
import operator
import threading
from collections.abc import Iterator
from typing import Any


class Loader:
    """Gives the nodes of one pickle new ids, in the order of their old ones."""

    def __init__(self) -> None:
        self._nodes: list[tuple[int, Any]] = []  # with their old ids, and sorted by them
        self._numbered = 0  # how many at the start of that list have their ids
        self._unfinished = 0

    def start(self, kind: type, old_id: int) -> Any:
        """A node without attributes."""
        node: Any = object.__new__(kind)
        place = bisect.bisect(self._nodes, old_id, key=operator.itemgetter(0))
        self._nodes.insert(place, (old_id, node))
        self._numbered = min(self._numbered, place)
        self._unfinished += 1
        return node

    def finish(self, ids: Iterator[int]) -> None:
        """Called by each node once it has its attributes."""
        self._unfinished -= 1
        if not self._unfinished:
            for _, node in self._nodes[self._numbered :]:
                node.__dict__["id"] = next(ids)
            self._numbered = len(self._nodes)


class _Saver(threading.local):
    """Knows which nodes the current pickle holds. Each pickle saves it once, as a new Loader."""

    def __init__(self) -> None:
        self.saved: set[int] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        self.saved = set()
        return Loader, ()


_saver = _Saver()


class _Ancestors:
    """Pickles as the nodes that a node depends on and that are not saved yet, oldest first.

    The inputs of each are then saved before it, so the pickler never goes deep.
    """

    def __init__(self, node: Any) -> None:
        self._node = node

    def __reduce__(self) -> tuple[Any, ...]:
        _saver.saved.add(id(self._node))
        found, pending = {}, list(self._node.inputs)
        while pending:
            node = pending.pop()
            if id(node) not in _saver.saved and id(node) not in found:
                found[id(node)] = node
                pending += node.inputs
        return list, (sorted(found.values(), key=operator.attrgetter("id")),)


def reduce(node: Any) -> tuple[Any, ...]:
    """The value of `node.__reduce__()`. Its state is a loader, the ancestors and the attributes."""
    state = _saver, _Ancestors(node), node.__getstate__()
    return Loader.start, (_saver, type(node), node.id), state
