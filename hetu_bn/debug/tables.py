"""A graph as a table."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

from hetu_bn.errors import ShapeError
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape, is_known
from hetu_bn.graph.traversal import as_nodes, topo_sort
from hetu_bn.graph.variables import Leaf, as_shape, known_shape, parameters
from hetu_bn.planner.table import Table
from hetu_bn.runtime.feeds import require_slots

FeedShapes = Mapping[Op, Sequence[int | None]]
_MOST_INPUTS = 3


def in_creation_order(nodes: Op | Sequence[Op]) -> list[Op]:
    """The nodes and all that they depend on."""
    return sorted(topo_sort(as_nodes(nodes, "nodes")), key=lambda node: node.id)


def infer_shapes(order: Sequence[Op], feed_shapes: FeedShapes | None) -> dict[Op, str]:
    """Each node's shape as text: "?" where it takes a feed to tell."""
    shapes: dict[Op, tuple[Shape, ...]] = {}
    for node, given in require_slots({} if feed_shapes is None else feed_shapes).items():
        shape = as_shape(given, free_axes=True)
        if node.static_shapes and node.static_shapes[0] != shape:
            raise node.error(ShapeError, f"expected shape {node.static_shape}, got {shape}")
        shapes[node] = (shape,)
    for node in order:
        if node in shapes:
            continue
        if (node.inputs or not isinstance(node, Leaf)) and all(n in shapes for n in node.inputs):
            inputs = [(shapes[source] or ((),))[0] for source in node.inputs]
            if node.output_index:
                inputs[0] = shapes[node.inputs[0]][node.output_index]
            # Only the built-in shape rules are written to cope with free axes.
            if isinstance(node, Builtin) or all(map(is_known, inputs)):
                shapes[node] = tuple(map(tuple, node.checked_shapes(inputs)))
        elif node.static_shapes is not None:
            shapes[node] = node.static_shapes
    return {n: "" if not n.dtypes else str(shapes[n][0]) if n in shapes else "?" for n in order}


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
    """A row for each node that these depend on. `feed_shapes` fills in shapes that are open."""
    order = in_creation_order(nodes)
    shapes = infer_shapes(order, feed_shapes)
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
    optional = ["attributes", "dtype", "scope", "inputs", "parameters"]
    return Table.of(header, rows, ["parameters"], [note], optional)
