"""Logging to TensorBoard, through its own library."""

import os
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import HetuError
from hetu_bn.core.tables import printable
from hetu_bn.debug.graph_def import graph_def
from hetu_bn.debug.graphs import Graph, in_creation_order, layer_nodes
from hetu_bn.debug.health import batch_norm_health
from hetu_bn.debug.statistics import peek
from hetu_bn.graph.names import Names
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import parameters
from hetu_bn.ops.base.arguments import bad_argument, integer
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormOp
from hetu_bn.ops.state.optimizer import UpdateOp
from hetu_bn.runtime.executor import Executor

_BUCKETS = 30
# One event file for each executor and directory, open for as long as the executor lives.
_writers: weakref.WeakKeyDictionary[Executor, dict[str, Any]] = weakref.WeakKeyDictionary()


def _tag(kind: str, node: Op, names: Names) -> str:
    return "/".join([kind, *map(printable, (*node.origin.scope, names[node]))])


def _probes(order: Sequence[Op], names: Names) -> dict[str, Op]:
    """The nodes to take histograms of, by tag."""
    probes = {_tag("activations", node, names): node for node in layer_nodes(order)}
    probes |= {_tag("weights", node, names): node for node in parameters(order)}
    for node in order:
        if isinstance(node, UpdateOp):
            pairs = zip(node.per_parameter(node.inputs), node.gradient_inputs, strict=True)
            for (weight, *_), i in pairs:
                grad = node.inputs[i] if node.scale is None else node.inputs[i] / node.scale
                probes[_tag("gradients", weight, names)] = grad
    return probes


def _distribution(tag: str, array: Array) -> Iterator[dict[str, Any]]:
    """A histogram of the finite values and, since it hides the others, a size that shows them."""
    values = array.astype(np.float64).ravel()
    finite = values[np.isfinite(values)]
    with np.errstate(all="ignore"):
        yield {"tag": tag.replace("/", "_rms/", 1), "simple_value": np.sqrt(np.mean(values**2))}
        if finite.size:
            low, high = finite.min(), finite.max()
            edges = np.unique(np.linspace(low, high, _BUCKETS + 1)[1:])
            counts = np.bincount(np.searchsorted(edges, finite), minlength=len(edges))
            histogram = {"min": low, "max": high, "num": finite.size, "sum": finite.sum()}
            histogram |= {"sum_squares": finite @ finite, "bucket_limit": edges, "bucket": counts}
            yield {"tag": tag, "histo": histogram}


def _measure(
    executor: Executor, name: str, feed_dict: Mapping[Op, Any] | None
) -> Iterator[dict[str, Any]]:
    order = in_creation_order(executor._fetches(name, None))
    probes = _probes(order, executor._names)
    inference = not any(node.implies_training for node in order)
    arrays = peek(executor, name, list(probes.values()), feed_dict, inference) if probes else []
    for tag, array in zip(probes, arrays, strict=True):
        if array.size:
            yield from _distribution(tag, array)
    if any(isinstance(node, BatchNormOp) for node in order):
        for layer in batch_norm_health(executor, name, feed_dict).layers:
            figures = {
                "mean_gap": layer.mean_gap,
                "variance_ratio": layer.variance_ratio,
                "constant_channels": len(layer.constant_channels),
                "dead_channels": len(layer.dead_channels),
            }
            for figure, value in figures.items():
                tag = _tag(f"batch_norm_{figure}", layer.node, executor._names)
                yield {"tag": tag, "simple_value": value}


def _scalars(scalars: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for tag, given in scalars.items():
        value = given.asnumpy() if hasattr(given, "asnumpy") else np.asarray(given)
        if value.size != 1 or value.dtype.kind in "OUSc":
            raise bad_argument(f"scalars[{tag!r}]", "one number", given)
        yield {"tag": str(tag), "simple_value": float(value.item())}


def log_to_tensorboard(
    executor: Executor,
    directory: str | os.PathLike[str],
    step: int,
    name: str = "default",
    feed_dict: Mapping[Op, Any] | None = None,
    *,
    scalars: Mapping[str, Any] | None = None,
    layers: bool = True,
) -> None:
    """Logs the state of training for TensorBoard. It changes nothing in the executor.

    The first call for a directory also logs the graph. In a data-parallel job, call it on every
    rank; rank 0 writes. It needs the `tensorboard` package.

    Args:
        executor: The executor that holds the variables.
        directory: Where the log goes. View it with `tensorboard --logdir DIRECTORY`.
        step: The position on the horizontal axis, such as the number of updates so far.
        name: The list of nodes to measure, as in `Executor.run`.
        feed_dict: A batch. Data loaders give the batch that the next run will get.
        scalars: Numbers of your own by name, such as `{"loss": loss}`.
        layers: Whether to log each layer's activations, weights, gradients and batch norm health.
            That takes two extra runs. If False, only `scalars` are logged, and nothing runs.
    """
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.event_file_writer import EventFileWriter
    except ImportError as error:
        raise HetuError("TensorBoard is not installed; `pip install tensorboard`") from error
    when = {"step": integer("step", step, 0), "wall_time": time.time()}
    values = list(_scalars(scalars or {}))
    writers, folder = _writers.setdefault(executor, {}), os.path.abspath(directory)
    if layers:
        with executor._store.lock:
            values += _measure(executor, name, feed_dict)
    if executor.rank:
        return
    if folder not in writers:
        graph = graph_def(Graph(executor))
        writers[folder] = EventFileWriter(folder)
        weakref.finalize(executor, writers[folder].close)
        writers[folder].add_event(Event(graph_def=graph, **when))
    writers[folder].add_event(Event(summary={"value": values}, **when))
    writers[folder].flush()
