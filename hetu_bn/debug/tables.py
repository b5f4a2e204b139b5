"""A graph as a table."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from hetu_bn.core.tables import Table
from hetu_bn.debug.graphs import Drawable, FeedShapes, Graph
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import Leaf, VariableOp, known_shape, parameters

_MOST_INPUTS = 3


def _with_their_readers(order: Sequence[Op]) -> list[Op]:
    """Each variable moves to just before the first node that reads it."""
    read = {source for node in order for source in node.inputs if isinstance(source, VariableOp)}
    groups = ([*filter(read.__contains__, node.inputs), node] for node in order if node not in read)
    return list(dict.fromkeys([*(node for group in groups for node in group), *order]))


def _attributes(attributes: Mapping[str, object]) -> Iterator[str]:
    """The plain settings, less those that are switched off."""
    for key, value in attributes.items():
        if dataclasses.is_dataclass(value):
            yield from _attributes(vars(value))
        elif key in ("roles", "writes", "state_inputs", "shape_inputs") or value is False:
            continue
        elif isinstance(value, int | float | str | tuple):
            yield f"{key}={value}"


def summary(
    nodes: Drawable, feed_shapes: FeedShapes | None = None, *, name: str | None = None
) -> Table:
    """A table of a graph, in the order it was defined, with each layer's variables before it.

    If shapes do not fit, it has those up to the fault, "ERROR" there, and the error below.

    Args:
        nodes: An executor, or one node or several with all that they depend on. An executor knows
            the shapes of its latest runs, and the names in its own `state_dict`.
        feed_shapes: A shape for each placeholder; it fills in the shapes that would show as "?".
            A data loader's shape is that of a batch, which this reads.
        name: One of the executor's lists of nodes. By default, all of them.

    >>> import hetu_bn as ht
    >>> x = ht.placeholder_op("x")
    >>> y = ht.matmul_op(x, ht.init.ones((4, 5)))
    >>> "(3, 5)" in ht.debug.summary(y, {x: (3, 4)})
    True
    >>> "ERROR" in ht.debug.summary(y, {x: (3, 7)})
    True
    """
    graph = Graph(nodes, feed_shapes, name)
    order, names = _with_their_readers(graph.order), graph.names
    counts: dict[Op, int] = {v: math.prod(known_shape(v) or ()) for v in parameters(order)}
    rows = []
    for node in order:
        inputs = [names[source] for source in node.value_inputs]
        if len(inputs) > _MOST_INPUTS:
            inputs[_MOST_INPUTS:] = [f"{len(inputs) - _MOST_INPUTS} more"]
        has_settings = isinstance(node, Builtin) and not isinstance(node, Leaf)
        rows.append(
            [
                names[node],
                node.op_type,
                graph.shape_text(node),
                node.dtype if node.dtypes else "",
                f"{counts[node]:,}" if node in counts else "",
                "/".join(node.origin.scope),
                ", ".join(inputs),
                " ".join(_attributes(vars(node)["attributes"])) if has_settings else "",
            ]
        )
    header = ["name", "op", "shape", "dtype", "parameters", "scope", "inputs", "attributes"]
    note = f"{len(order)} nodes, {sum(counts.values()):,} trainable parameters"
    with names.in_use():
        faults = [f"ERROR {text}\n  {node.origin}" for node, text in graph.faults.items()]
    errors = [line for fault in faults for line in fault.split("\n")]
    optional = ["attributes", "dtype", "scope", "inputs", "parameters"]
    return Table.of(header, rows, ["parameters"], [*errors, note], optional)
