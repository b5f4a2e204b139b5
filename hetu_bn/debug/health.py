"""The usual reasons why a network with batch norm trains well and then fails in inference."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import GraphError
from hetu_bn.core.tables import Table
from hetu_bn.debug.dead import (
    FEWEST_VALUES,
    DeadLayer,
    DeadLayerSearch,
    is_plain_relu,
    silent_channels,
)
from hetu_bn.debug.statistics import on_batch_statistics, peek
from hetu_bn.graph.builtin import present
from hetu_bn.graph.node import Op
from hetu_bn.ops.math.arithmetic import AddOp
from hetu_bn.ops.norm.batch_norm.functions import batch_normalization_op
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormOp
from hetu_bn.runtime.executor import Executor

_REMEDIES = {
    "not finite": "find the first NaN or infinity with Executor(..., check_numerics=True)",
    "never updated": "train with this executor's variables, load them, or recompute them",
    "gap": "call debug.recompute_running_statistics, or train on with a larger momentum",
    "few values": "use larger batches, sync=True across ranks, or training=False",
    "constant channels": "their input hardly varies, so any change in inference is magnified",
    "dead channels": "their scale is 0 or the ReLU after them never fires; try a lower rate",
}
_DEAD = (
    "dead layers: try a lower rate, or other initial values. "
    "The channels that they leave without data are not held against a batch norm"
)


@dataclass(frozen=True)
class LayerHealth:
    """One batch norm's row of a `HealthReport`.

    Attributes:
        node: The batch norm.
        values_per_channel: How many values the batch gives each channel.
        mean_gap: The distance from the batch's mean to the running mean, in running standard
            deviations, for the worst channel.
        variance_ratio: The batch's variance over the running variance, for the worst channel.
        constant_channels: The channels whose input hardly varies.
        dead_channels: The channels whose scale is 0, or whose ReLU gives only zeros.
        problems: Short names of what is wrong, such as "gap".
        name: What tables call the batch norm. It has the number of its variables in `state_dict`.
    """

    node: Op
    values_per_channel: int
    mean_gap: float
    variance_ratio: float
    constant_channels: list[int]
    dead_channels: list[int]
    problems: list[str]  # keys of _REMEDIES
    name: str


@dataclass(frozen=True, repr=False)
class HealthReport:
    """What `batch_norm_health` returns. Print it for a table, with remedies.

    Attributes:
        layers: A row for each batch norm.
        dead_layers: The layers, of any kind, that pass nothing on. The batch norms behind one are
            not blamed for what they lack.
    """

    layers: list[LayerHealth]
    dead_layers: list[DeadLayer]

    @property
    def healthy(self) -> bool:
        """Whether no layer is dead, and no batch norm has a problem."""
        return not self.dead_layers and not any(layer.problems for layer in self.layers)

    def __repr__(self) -> str:
        return str(self._table())

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()

    def _table(self) -> Table:
        figures = ["values/channel", "mean gap", "variance ratio", "constant", "dead"]
        rows = [
            [
                layer.name,
                layer.values_per_channel,
                f"{layer.mean_gap:.2f}",
                f"{layer.variance_ratio:.3g}",
                len(layer.constant_channels),
                len(layer.dead_channels),
                ", ".join(layer.problems) or "none",
            ]
            for layer in self.layers
        ]
        found = {problem for layer in self.layers for problem in layer.problems}
        notes = [f"{problem}: {text}" for problem, text in _REMEDIES.items() if problem in found]
        notes[:0] = [line for dead in self.dead_layers for line in str(dead).split("\n")]
        if self.dead_layers:
            notes.append(_DEAD)
        optional = ["values/channel", "constant", "dead"]
        return Table.of(["layer", *figures, "problems"], rows, figures, notes, optional)


def _probes(layer: BatchNormOp, readers: Mapping[Op, Sequence[Op]]) -> dict[str, Op]:
    """The nodes whose values tell how this layer is doing."""
    given, measuring = layer.given, layer
    if not layer.settings.training:  # a frozen layer does not look at its batch
        measuring = batch_normalization_op(
            given["x"],
            None,
            None,
            data_format=layer.settings.data_format,
            training=True,
            running_mean=layer.running_mean,
            running_var=layer.running_var,
            mask=given.get("mask"),
        )
    after = readers[layer]
    if len(after) == 1 and isinstance(after[0], AddOp):
        after = readers[after[0]]
    rectified = len(after) == 1 and is_plain_relu(after[0])
    return present(
        stats=measuring.stats,
        mean=layer.running_mean,
        var=layer.running_var,
        scale=given.get("scale"),
        relu=after[0] if rectified else None,
    )


def _judge(
    layer: BatchNormOp, name: str, values: Mapping[str, Array], starved: Array
) -> LayerHealth:
    """`starved` marks the channels that a dead layer leaves without data. They are not judged."""
    mean, var, counts = values["stats"]
    var = np.where(var < 0, np.inf, var)  # it has overflowed
    running_mean, running_var = (
        values[role].astype(np.float64).ravel() for role in ("mean", "var")
    )
    n, eps = int(min(counts, default=0)), max(layer.eps, 1e-30)
    gaps = np.abs(mean - running_mean) / np.sqrt(running_var + eps)
    ratios = (var * n / max(n - 1, 1) + eps) / (running_var + eps)
    gap = np.max(gaps, initial=0)
    ratio = np.append(ratios, 1)[np.argmax(np.abs(np.log(np.append(ratios, 1))))]
    # Beyond these, a gap is both large and more than the chance of one batch explains.
    noise = 4 / math.sqrt(max(n - 1, 1))
    apart = (gaps > 0.5 + noise) | (np.abs(np.log(ratios)) > math.log(2) + 2 * noise)
    live = ~starved

    constant = (var <= eps / 100) & (n > 1) & live
    dead = np.abs(values.get("scale", np.ones_like(mean))).ravel() < 1e-6
    if "relu" in values and n >= FEWEST_VALUES:
        silent = silent_channels(values["relu"], layer.settings.axis)
        if len(silent) == len(dead):  # unless an add in between has broadcast the channels
            dead |= silent & ~constant & live
    found = {
        "not finite": not np.isfinite([mean, var, running_mean, np.sqrt(running_var)]).all(),
        "never updated": (running_mean == 0).all() and (running_var == 1).all(),
        "gap": n > 1 and (apart & live).any(),
        "few values": n < FEWEST_VALUES and layer.settings.training is not False,
        "constant channels": constant.any(),
        "dead channels": dead.any(),
    }
    channels = np.flatnonzero(constant).tolist(), np.flatnonzero(dead).tolist()
    problems = [problem for problem, is_so in found.items() if is_so]
    return LayerHealth(layer, n, float(gap), float(ratio), *channels, problems, name)


def batch_norm_health(
    executor: Executor, name: str = "default", feed_dict: Mapping[Op, Any] | None = None
) -> HealthReport:
    """Compares one batch with each batch norm's running statistics, and reports what is wrong.

    It also names dead layers. Use it when a network does not learn, or does well in training and
    badly in inference. `name` and `feed_dict` are those of `Executor.run`; give a batch of the
    size that you train with. It changes nothing in the executor.

    >>> import hetu_bn as ht
    >>> x = ht.placeholder_op("x")
    >>> executor = ht.Executor([ht.batch_normalization_op(x, None, None)])
    >>> report = ht.debug.batch_norm_health(executor, feed_dict={x: [[9.0], [11.0]] * 50})
    >>> report.layers[0].problems
    ['never updated', 'gap']
    """
    twins = on_batch_statistics(executor, name)
    readers = defaultdict(list)
    for node in twins.values():
        if node.origin.part == "forward" and not node.output_index:
            for source in node.value_inputs:
                readers[source].append(node)
    probes = {
        layer: _probes(twin, readers)
        for layer, twin in twins.items()
        if isinstance(layer, BatchNormOp) and isinstance(twin, BatchNormOp)
    }
    search, names = DeadLayerSearch(list(twins), executor._names), executor._names
    if not search.layers and not probes:
        raise GraphError(f"the nodes of {name!r} hold no batch norm, and no layer with weights")
    wanted = [node for roles in probes.values() for node in roles.values()]
    nodes = list(dict.fromkeys([*wanted, *(twins[node] for node in search.probes)]))
    values = dict(zip(nodes, peek(executor, name, nodes, feed_dict, inference=True), strict=True))
    with np.errstate(all="ignore"):
        dead, starved = search.judge({node: values[twins[node]] for node in search.probes})
        layers = [
            _judge(layer, names[layer], {r: values[n] for r, n in roles.items()}, starved[layer])
            for layer, roles in probes.items()
        ]
    return HealthReport(layers, dead)
