"""The one name of each node, which stored state, every view and every error use.

`node.name` may repeat. Repeats are numbered within a graph, so the same model gets the same names
in every process, whatever else that process has built.
"""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar

from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import Leaf, VariableOp

# A variable that tells the name of its layer, as "conv2d_weight" and "layer1.conv1.weight" do.
_TELLING = re.compile(r"(.+)[._](?:weight|running_mean)", re.DOTALL)


class Numbering:
    """Hands out "w", then "w:1", "w:2" and so on."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._repeats: Counter[str] = Counter()

    def unique(self, stem: str) -> str:
        """The first of these that is free."""
        name = stem
        while name in self.taken:
            self._repeats[stem] += 1
            name = f"{stem}:{self._repeats[stem]}"
        self.taken.add(name)
        return name


class VariableNames(dict[VariableOp, str]):
    """The names in `state_dict`. Checkpoints and initial values depend on this rule."""

    def __init__(self) -> None:
        self._numbering = Numbering()

    def add(self, variable: VariableOp) -> str:
        """The variable's name. A new one gets the next number that is free."""
        if variable not in self:
            if variable.split_from is not None:
                self.add(variable.split_from)  # so that repeated names keep their numbers
            start = "" if variable.owner is None else f"{self.add(variable.owner)}/"
            self[variable] = self._numbering.unique(start + variable.name)
        return self[variable]


class Names:
    """A distinct name for each node that the roots depend on. The first look-up works them out.

    | Node | Name |
    |---|---|
    | A variable | As in `stored`, or as an executor of the roots would store it |
    | The one that applies `conv2d_weight:1`, or the result of a layer | `conv2d:1`, `relu` |
    | The layer's other nodes | `conv2d:1/ReluOp` |
    | What is derived from a node | `conv2d:1/grad`, `batchnorm/update` |
    | Any other | Its `name`, numbered in the order of definition: `x`, `AddOp:2` |
    """

    def __init__(self, roots: Iterable[Op], stored: Mapping[VariableOp, str] | None = None) -> None:
        self._roots, self._stored = roots, stored

    @functools.cached_property
    def _table(self) -> "_Table":
        return _Table(topo_sort(self._roots), self._stored)

    def __getitem__(self, node: Op) -> str:
        if isinstance(node, VariableOp) and self._stored and node in self._stored:
            return self._stored[node]
        if node.id in self._table.names:  # the planner's variants of a node keep its id
            return self._table.names[node.id]
        # The planner made it, or it is fetched from outside the graph.
        source = node.origin.source
        if source is None or isinstance(node, VariableOp):
            return node.name
        return self[source] if node.origin.part == "forward" else _derived(self[source], node)

    def layer(self, node: Op) -> str | None:
        """The name of the layer that a forward node is part of, if it is part of one."""
        source = node.origin.source
        return self._table.layers.get(_call(node if source is None else source))

    def in_use(self) -> "_InUse":
        """A context in which `name_of`, and so every error, gives these names."""
        return _InUse(self)


_current: ContextVar[Names | None] = ContextVar("names", default=None)


class _InUse:
    """Each run enters one, and `contextmanager` would take several times as long."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def __enter__(self) -> None:
        self._token = _current.set(self._names)

    def __exit__(self, *error: object) -> None:
        _current.reset(self._token)


def names_for(*nodes: Op) -> Names:
    """Those of the executor at work, or else those of the graph that leads to these nodes."""
    sources = (node.origin.source for node in nodes)
    return _current.get() or Names([*(s for s in sources if s is not None), *nodes])


def name_of(node: Op) -> str:
    """What to call the node in a message."""
    return names_for(node)[node]


def _derived(source: str, node: Op) -> str:
    ending = {"forward": node.op_type, "gradient": "grad", "update": "update"}[node.origin.part]
    return f"{source}/{ending}"


def _call(node: Op) -> object:
    """What the nodes of one call of a layer have in common. Any other node stands alone."""
    layer = node.origin.layer
    return layer if layer and layer.name else node.id


def _is_named(node: Op) -> bool:
    """Whether it was given a name of its own."""
    return node.name != node.origin.default_name(node.op_type)


class _Table:
    def __init__(self, order: Sequence[Op], stored: Mapping[VariableOp, str] | None) -> None:
        variables = [node for node in order if isinstance(node, VariableOp)]
        own, known = VariableNames(), stored or {}
        self.names = {v.id: known[v] if v in known else own.add(v) for v in variables}
        self.layers: dict[object, str] = {}  # by `_call`
        self._numbering = Numbering(self.names.values())
        nodes = sorted((n for n in order if n.id not in self.names), key=lambda node: node.id)
        written = [
            node for node in nodes if node.origin.source is None and node.origin.part == "forward"
        ]
        self._name_after_weights(written)
        results = {_call(node): node for node in written if not isinstance(node, Leaf)}
        for call, node in results.items():
            if call not in self.layers and (layer := node.origin.layer) and layer.name:
                self.layers[call] = self._numbering.unique(layer.name)
                if not _is_named(node):
                    self.names[node.id] = self.layers[call]
        for node in nodes:
            if node.id not in self.names:
                self.names[node.id] = self._numbering.unique(self._stem(node))

    def _stem(self, node: Op) -> str:
        if (source := node.origin.source) is not None:
            return _derived(self.names.get(source.id, source.name), node)
        layer = self.layers.get(_call(node))
        return node.name if layer is None or _is_named(node) else f"{layer}/{node.op_type}"

    def _name_after_weights(self, nodes: Sequence[Op]) -> None:
        """A layer with variables takes their number, so that `state_dict` tells which it is."""
        given = {node.name for node in nodes if _is_named(node)}
        told_by: dict[str, VariableOp] = {}
        for node, variable in _weights_applied(nodes):
            match = _TELLING.fullmatch(variable.name)
            stem = match[1] if match else variable.name
            is_unnamed = match and node.name == node.op_type and stem not in given
            if _call(node) in self.layers or not (stem == node.name or is_unnamed):
                continue
            name = stem + self.names[variable.id].removeprefix(variable.name)
            if variable.owner is None and told_by.setdefault(name, variable) is variable:
                self.layers[_call(node)] = name
                if name not in self._numbering.taken:  # as it is after the layer's first call
                    self.names[node.id] = self._numbering.unique(name)


def _weights_applied(nodes: Iterable[Op]) -> Iterator[tuple[Op, VariableOp]]:
    """Each node where data meets a variable, with that variable, which may be cast on its way."""
    copies: dict[Op, VariableOp] = {}
    for node in nodes:
        found = [x if isinstance(x, VariableOp) else copies.get(x) for x in node.value_inputs]
        variables = [variable for variable in found if variable is not None]
        if len(found) == len(variables) == 1:
            copies[node] = variables[0]
        elif len(set(found)) > 1:
            yield from ((node, variable) for variable in variables)
