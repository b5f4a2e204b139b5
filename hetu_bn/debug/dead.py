"""Finds the layers past which nothing of the data gets, so that later ones are not blamed."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hetu_bn.core.dtypes import FLOATS, Array
from hetu_bn.debug.graphs import activations, is_feed, layer_nodes
from hetu_bn.graph.names import Names
from hetu_bn.graph.node import Op
from hetu_bn.ops.elementwise import ElementwiseOp
from hetu_bn.ops.math.unary import LeakyReluOp, ReluOp
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormOp

FEWEST_VALUES = 16  # with fewer, chance explains too much


@dataclass(frozen=True)
class DeadLayer:
    """A layer whose output, or that of its activation, does not depend on the data.

    Attributes:
        node: The layer's convolution, product, lookup or normalization.
        name: What tables call it. It has the number of its weight in `state_dict`.
        symptom: What shows it, such as "relu:1 gives only zeros".
        channels: None if all are dead. Single ones are listed only if a batch norm reads them.
    """

    node: Op
    name: str
    symptom: str
    channels: list[int] | None = None

    def __str__(self) -> str:
        state = "is dead" if self.channels is None else "is partly dead"
        return f"layer {self.name} {state}: {self.symptom}\n  {self.node.origin}"


def is_plain_relu(node: Op) -> bool:
    """Whether it gives 0 for every negative input."""
    return isinstance(node, ReluOp | LeakyReluOp) and not node.attributes["slope"]


def _is_flat(values: Array) -> bool:
    """Whether the batch has several samples and all are the same, or it has only zeros."""
    has_samples = values.ndim and len(values) > 1
    return bool((values == values[0]).all() if has_samples else not values.any())


class DeadLayerSearch:
    """Says which nodes to fetch from a graph, and then judges their values."""

    def __init__(self, order: Sequence[Op], names: Names) -> None:
        self._names = names
        self._feeds = [node for node in order if is_feed(node) and node.origin.part == "forward"]
        self._chain = activations(order)
        fed = {*self._feeds, *self._chain}
        self._data: dict[Op, list[Op]] = {}  # each node's inputs, less the weights
        for node in self._chain:
            sources = (x.inputs[0] if x.output_index else x for x in node.value_inputs)
            self._data[node] = [source for source in sources if source in fed]
        self.layers = layer_nodes(order)
        # For each node, the last layer on the way to it.
        self._layer = {layer: layer for layer in self.layers}
        for node in self._chain:
            if earlier := [self._layer[x] for x in self._data[node] if x in self._layer]:
                self._layer.setdefault(node, max(earlier, key=lambda layer: layer.id))
        inner = set(self.layers)
        for node in reversed(self._chain):
            inner.update(self._data[node] if node in inner else ())
        # A function within the loss, such as a hinge, may well give only zeros.
        functions = [
            node
            for node in self._layer
            if isinstance(node, ElementwiseOp) and len(node.inputs) == 1 and node.dtype in FLOATS
            if node in inner or node.inputs[0] is self._layer[node]
        ]
        inputs = [feed for feed in self._feeds if feed in inner]  # labels need not be fed
        self.probes = [*inputs, *self.layers, *functions]

    def judge(self, values: Mapping[Op, Array]) -> tuple[list[DeadLayer], Mapping[Op, Array]]:
        """The dead layers, and for each batch norm a mask of the channels that those starve."""
        # Samples that are all alike, such as a batch of ones, are no layer's fault.
        flat = {feed for feed in self._feeds if feed in values and _is_flat(values[feed])}
        rectified = set(filter(is_plain_relu, values))
        silenced: set[Op] = set()  # the nodes that are flat because of a dead layer
        found: dict[Op, DeadLayer] = {}
        starved: dict[Op, Array] = defaultdict(lambda: np.array(False))
        for node in self._chain:
            sources = self._data[node]
            if isinstance(node, BatchNormOp) and node.inputs[0] in silenced:
                sources, starved[node] = sources[:1], np.array(True)  # whatever its mask is
            if flat.issuperset(sources):
                flat.add(node)
                silenced.update([] if silenced.isdisjoint(sources) else [node])
            elif node in values and _is_flat(values[node]):
                flat.add(node)
                if values[node].size < FEWEST_VALUES:
                    continue
                silenced.add(node)
                same = "every sample the same values" if values[node].any() else "only zeros"
                found[self._layer[node]] = self._dead(node, f"gives {same}")
            elif isinstance(node, BatchNormOp) and (relu := node.inputs[0]) in rectified - flat:
                starved[node] = mask = silent_channels(values[relu], node.settings.axis)
                if channels := np.flatnonzero(mask).tolist():
                    what = f"gives only zeros in {len(channels)} of {len(mask)} channels"
                    found[self._layer[relu]] = self._dead(relu, what, channels)
        return list(found.values()), starved

    def _dead(self, shown: Op, what: str, channels: list[int] | None = None) -> DeadLayer:
        layer = self._layer[shown]
        who = "it" if shown is layer else self._names[shown]
        return DeadLayer(layer, self._names[layer], f"{who} {what}", channels)


def silent_channels(values: Array, axis: int) -> Array:
    """For each channel, whether it has enough values to judge, and all are 0."""
    by_channel = np.moveaxis(values != 0, axis, 0).reshape(values.shape[axis], -1)
    silent: Array = ~by_channel.any(axis=1) & (by_channel.shape[1] >= FEWEST_VALUES)
    return silent
