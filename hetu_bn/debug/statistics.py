"""Measures what batch norms see, and makes that their running statistics."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import FeedError, GraphError, NumericsError
from hetu_bn.debug.graphs import in_creation_order
from hetu_bn.graph.node import Op, rewired
from hetu_bn.graph.variables import Leaf, VariableOp
from hetu_bn.ops.base.arguments import integer
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormOp
from hetu_bn.runtime.executor import Executor
from hetu_bn.runtime.replay import host_copies


def peek(
    executor: Executor,
    name: str,
    nodes: Sequence[Op] | None,
    feed_dict: Mapping[Op, Any] | None,
    inference: bool | None,
) -> list[Any]:
    """The nodes' values as NumPy arrays, from a run that changes nothing."""
    plan, arrays = executor._run(name, nodes, feed_dict, inference, commit=False)
    values: list[Any] = plan.results
    return host_copies(values, arrays)


def on_batch_statistics(executor: Executor, name: str) -> dict[Op, Op]:
    """For each node, a twin in which batch norms that are not frozen use the batch in any mode.

    Run in inference mode, the twins have no dropout. Dropout adds variance that inference lacks.
    """
    twins: dict[Op, Op] = {}
    for node in in_creation_order(executor._fetches(name, None)):
        # Errors call a twin after its source.
        changes: dict[str, Any] = {"origin": node.origin.derived_from(node)}
        if isinstance(node, BatchNormOp) and node.settings.training is None:
            changes["settings"] = dataclasses.replace(node.settings, training=True)
        twins[node] = node if isinstance(node, Leaf) else rewired(node, twins, **changes)
    return twins


def _loader_feeds(executor: Executor, name: str, batches: int | None) -> Iterator[dict[Op, Any]]:
    """The batches of the current epoch, drawn without moving the executor's position."""
    epoch = executor.get_batch_num(name)
    if epoch is None:
        raise FeedError(f"{name!r} has no data loader, so give feed_dicts")
    loaders, now = executor._inputs_of(executor._fetches(name, None)).loaders, executor._draw(name)
    start = now.position - now.position % epoch
    for position in range(start, start + (batches or epoch)):
        yield executor._batches.take(tuple(loaders), now._replace(position=position))


def _pooled(batches: Sequence[Array]) -> tuple[Array, Array, Array]:
    """Mean, sum of squared deviations and count of all batches together, from each one's own."""
    means, variances, counts = np.stack(batches, axis=1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / np.maximum(count, 1)
    return mean, (counts * (variances + (means - mean) ** 2)).sum(0), count


def recompute_running_statistics(
    executor: Executor,
    name: str = "default",
    feed_dicts: Iterable[Mapping[Op, Any]] | None = None,
    *,
    batches: int | None = None,
) -> None:
    """Sets each batch norm's running statistics to the mean and variance of its input.

    Dropout is off meanwhile. Frozen layers, weights and the loaders' positions stay as they are.
    Inside `MovingAverage.applied`, a statistic that is averaged keeps its new value as its average.

    Args:
        executor: The executor that holds the variables.
        name: The list of nodes, as in `Executor.run`.
        feed_dicts: One `feed_dict` for each batch. By default, one epoch of this name's loaders.
        batches: How many batches to use; by default all.
    """
    batches = None if batches is None else integer("batches", batches, 1)
    with executor._store.lock, executor._names.in_use():
        twins = on_batch_statistics(executor, name).values()
        if not any(isinstance(node, BatchNormOp) for node in twins):
            raise GraphError(f"the nodes of {name!r} hold no batch norm")
        layers = [n for n in twins if isinstance(n, BatchNormOp) and n.settings.training]
        if not layers:
            raise GraphError(f"every batch norm of {name!r} is frozen (training=False)")
        if feed_dicts is None:
            feed_dicts = _loader_feeds(executor, name, batches)
        # By variable, since layers may share their running statistics.
        seen: defaultdict[Op, list[Array]] = defaultdict(list)
        feeds = [feed_dicts] if isinstance(feed_dicts, Mapping) else feed_dicts
        for number, feed_dict in enumerate(feeds, 1):
            found = peek(executor, name, [layer.stats for layer in layers], feed_dict, True)
            for layer, stats in zip(layers, found, strict=True):
                stats[1, stats[1] < 0] = np.inf  # how a variance that has overflowed is stored
                seen[layer.running_mean].append(stats)
                seen[layer.running_var].append(stats)
            if number == batches:
                break
        if not seen:
            raise FeedError("feed_dicts holds no batch")
        new = {v: x for layer in layers for v, x in _new_values(layer, seen)}
        store = executor._store
        new = {v: x.reshape(store.arrays[v].shape) for v, x in new.items()}
        store.overwrite(new | {store.lent[v]: x for v, x in new.items() if v in store.lent})


def _new_values(
    layer: BatchNormOp, seen: Mapping[Op, list[Array]]
) -> Iterator[tuple[VariableOp, Array]]:
    for role in ("mean", "var"):
        variable, counter = layer.given[role], layer.given.get(f"{role}_batches")
        assert isinstance(variable, VariableOp)
        with np.errstate(all="ignore"):
            mean, squares, count = _pooled(seen[variable])
            var = squares / (count - layer.unbiased_running_var)
            value = (mean if role == "mean" else var).astype(variable.dtype)
        if (count < 2).any():
            raise layer.error(FeedError, "the data gives it fewer than 2 values per channel")
        if not np.isfinite(value).all():
            raise layer.error(NumericsError, "its statistics are not finite, so none were changed")
        yield variable, value
        if isinstance(counter, VariableOp):  # with momentum=None, training goes on from here
            yield counter, np.full(value.shape, len(seen[variable]))
