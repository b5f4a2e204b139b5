"""A graph as a table."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from hetu_bn.core.errors import GraphError, ShapeError
from hetu_bn.core.shapes import Shape, is_known
from hetu_bn.core.tables import Table
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes, topo_sort
from hetu_bn.graph.variables import Leaf, as_shape, known_shape, parameters
from hetu_bn.runtime.feeds import require_slots

FeedShapes = Mapping[Op, Sequence[int | None]]
_MOST_INPUTS = 3


def in_creation_order(nodes: Op | Sequence[Op]) -> list[Op]:
    """The nodes and all that they depend on."""
    return sorted(topo_sort(as_nodes(nodes, "nodes")), key=lambda node: node.id)


def _output_shapes(node: Op, shapes: Mapping[Op, tuple[Shape, ...]]) -> tuple[Shape, ...] | None:
    if (isinstance(node, Leaf) and not node.inputs) or not all(n in shapes for n in node.inputs):
        return node.static_shapes
    inputs = [(shapes[source] or ((),))[0] for source in node.inputs]
    if node.output_index:
        inputs[0] = shapes[node.inputs[0]][node.output_index]
    # Only the built-in shape rules are written to cope with free axes.
    if isinstance(node, Builtin) or all(map(is_known, inputs)):
        return tuple(map(tuple, node.checked_shapes(inputs)))
    return None


def infer_shapes(
    order: Sequence[Op], feed_shapes: FeedShapes | None
) -> tuple[dict[Op, str], dict[Op, str]]:
    """Each node's shape as text ("?" if unknown), and the message of each that has a fault."""
    shapes: dict[Op, tuple[Shape, ...]] = {}
    faults: dict[Op, str] = {}
    given = require_slots({} if feed_shapes is None else feed_shapes)
    fed = {node: as_shape(shape, free_axes=True) for node, shape in given.items()}
    for node in order:
        try:
            found = (fed[node],) if node in fed else _output_shapes(node, shapes)
            if node in fed and node.static_shapes and node.static_shapes[0] != fed[node]:
                raise node.error(ShapeError, f"expected shape {node.static_shape}, got {fed[node]}")
        # A user's shape rule may fail in any of these ways.
        except (ValueError, AssertionError, TypeError, IndexError) as error:
            is_ours = isinstance(error, GraphError)
            faults[node] = str(error).split("\n")[0] if is_ours else f"{node.name}: {error!r}"
        else:
            if found is not None:
                shapes[node] = found
    texts = {n: "" if not n.dtypes else str(shapes[n][0]) if n in shapes else "?" for n in order}
    return texts | dict.fromkeys(faults, "ERROR"), faults


def _attributes(attributes: Mapping[str, object]) -> Iterator[str]:
    """The plain settings, less those that are switched off."""
    for key, value in attributes.items():
        if dataclasses.is_dataclass(value):
            yield from _attributes(vars(value))
        elif key in ("roles", "writes", "state_inputs", "shape_inputs") or value is False:
            continue
        elif isinstance(value, int | float | str | tuple):
            yield f"{key}={value}"


def summary(nodes: Op | Sequence[Op], feed_shapes: FeedShapes | None = None) -> Table:
    """A table of these nodes and all that they depend on, in the order they were defined.

    If shapes do not fit, it has those up to the fault, "ERROR" there, and the error below.

    Args:
        nodes: One node or several.
        feed_shapes: A shape for each placeholder; it fills in the shapes that would show as "?".

    >>> import hetu_bn as ht
    >>> x = ht.placeholder_op("x")
    >>> y = ht.matmul_op(x, ht.init.ones((4, 5)))
    >>> "(3, 5)" in ht.debug.summary(y, {x: (3, 4)})
    True
    >>> "ERROR" in ht.debug.summary(y, {x: (3, 7)})
    True
    """
    order = in_creation_order(nodes)
    shapes, faults = infer_shapes(order, feed_shapes)
    counts: dict[Op, int] = {v: math.prod(known_shape(v) or ()) for v in parameters(order)}
    rows = []
    for node in order:
        inputs = [source.name for source in node.value_inputs]
        if len(inputs) > _MOST_INPUTS:
            inputs[_MOST_INPUTS:] = [f"{len(inputs) - _MOST_INPUTS} more"]
        has_settings = isinstance(node, Builtin) and not isinstance(node, Leaf)
        rows.append(
            [
                node.name,
                node.op_type,
                shapes[node],
                node.dtype if node.dtypes else "",
                f"{counts[node]:,}" if node in counts else "",
                "/".join(node.origin.scope),
                ", ".join(inputs),
                " ".join(_attributes(vars(node)["attributes"])) if has_settings else "",
            ]
        )
    header = ["name", "op", "shape", "dtype", "parameters", "scope", "inputs", "attributes"]
    note = f"{len(order)} nodes, {sum(counts.values()):,} trainable parameters"
    errors = [
        line for n, text in faults.items() for line in f"ERROR {text}\n  {n.origin}".split("\n")
    ]
    optional = ["attributes", "dtype", "scope", "inputs", "parameters"]
    return Table.of(header, rows, ["parameters"], [*errors, note], optional)
