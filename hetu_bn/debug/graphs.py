"""What the views of a graph start from: its nodes, with their names and shapes."""

from collections.abc import Iterator, Mapping, Sequence

from hetu_bn.core.errors import GraphError, ShapeError
from hetu_bn.core.shapes import Shape, is_known
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.names import Names
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes, topo_sort
from hetu_bn.graph.variables import Draw, Leaf, VariableOp, as_shape, parameters
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormOp
from hetu_bn.runtime.dataloader import DataloaderOp
from hetu_bn.runtime.executor import Executor
from hetu_bn.runtime.feeds import require_slots

FeedShapes = Mapping[Op, Sequence[int | None]]
Drawable = Op | Sequence[Op] | Executor
Shapes = dict[Op, tuple[Shape, ...]]  # of each output


def in_creation_order(nodes: Op | Sequence[Op]) -> list[Op]:
    """The nodes and all that they depend on."""
    return sorted(topo_sort(as_nodes(nodes, "nodes")), key=lambda node: node.id)


def is_feed(node: Op) -> bool:
    """Whether it is a placeholder, a loader, or another leaf that each run fills."""
    return isinstance(node, Leaf) and not isinstance(node, VariableOp)


def activations(order: Sequence[Op]) -> list[Op]:
    """The forward nodes that compute something from a feed, as opposed to from weights alone."""
    fed: dict[Op, None] = {}
    for node in order:
        reads_feed = is_feed(node) or any(source in fed for source in node.value_inputs)
        if node.origin.part == "forward" and reads_feed:
            fed[node] = None
    return [node for node in fed if not isinstance(node, Leaf) and not node.output_index]


def layer_nodes(order: Sequence[Op]) -> list[Op]:
    """Batch norms, and the nodes where data meets a trainable weight."""
    fed = dict.fromkeys(activations(order))
    weights: set[Op] = set(parameters(order))
    # A weight may be cast or transposed on its way. Summed up, it is a penalty in the loss.
    for node in order:
        is_number = node.static_shape is not None and set(node.static_shape) <= {1}
        from_weights = node not in fed and not weights.isdisjoint(node.value_inputs)
        if from_weights and not node.output_index and not is_number:
            weights.add(node)
    return [n for n in fed if isinstance(n, BatchNormOp) or not weights.isdisjoint(n.value_inputs)]


class Graph:
    """Some nodes, or those of an executor's lists, and all that they depend on.

    Attributes:
        order: The nodes as they were created.
        shapes: Those that the feeds' shapes tell.
        faults: The message of each node whose inputs do not fit.
    """

    def __init__(
        self, drawn: Drawable, feed_shapes: FeedShapes | None = None, name: str | None = None
    ) -> None:
        given = require_slots({} if feed_shapes is None else feed_shapes)
        fed = {node: as_shape(shape, free_axes=True) for node, shape in given.items()}
        if isinstance(drawn, Executor):
            self.names = drawn._names
            lists = list(_lists(drawn, name, fed))
        elif name is None:
            self.names = Names(nodes := as_nodes(drawn, "nodes"))
            order = in_creation_order(nodes)
            lists = [(order, _first_batches(order, fed) | fed)]
        else:
            raise bad_argument("name", "None, unless an executor is given", name)
        self.order = in_creation_order([node for order, _ in lists for node in order])
        self.shapes: Shapes = {}
        self.faults: dict[Op, str] = {}
        # Each list has its own batch size. A node that several share shows the first one's.
        with self.names.in_use():
            for order, shapes in reversed(lists):
                self.shapes |= self._infer(order, shapes)

    def shape_text(self, node: Op) -> str:
        """The shape, "?" if it is unknown, "ERROR" at a fault, and "" for a node with no value."""
        if node in self.faults:
            return "ERROR"
        return "" if not node.dtypes else str(self.shapes[node][0]) if node in self.shapes else "?"

    def _infer(self, order: Sequence[Op], fed: Mapping[Op, Shape]) -> Shapes:
        shapes: Shapes = {}
        for node in order:
            try:
                found = (fed[node],) if node in fed else _output_shapes(node, shapes)
                if node in fed and node.static_shapes and node.static_shapes[0] != fed[node]:
                    problem = f"expected shape {node.static_shape}, got {fed[node]}"
                    raise node.error(ShapeError, problem)
            except GraphError as error:
                self.faults[node] = str(error).split("\n")[0]
            # A user's shape rule may fail in any of these ways.
            except (ValueError, AssertionError, TypeError, IndexError) as error:
                self.faults[node] = f"{self.names[node]}: {error!r}"
            else:
                if found is not None:
                    shapes[node] = found
        return shapes


def _output_shapes(node: Op, shapes: Shapes) -> tuple[Shape, ...] | None:
    if (isinstance(node, Leaf) and not node.inputs) or not all(n in shapes for n in node.inputs):
        return node.static_shapes
    inputs = [(shapes[source] or ((),))[0] for source in node.inputs]
    if node.output_index:
        inputs[0] = shapes[node.inputs[0]][node.output_index]
    # Only the built-in shape rules are written to cope with free axes.
    if isinstance(node, Builtin) or all(map(is_known, inputs)):
        return tuple(map(tuple, node.checked_shapes(inputs)))
    return None


def _lists(
    executor: Executor, only: str | None, fed: dict[Op, Shape]
) -> Iterator[tuple[list[Op], dict[Op, Shape]]]:
    """Each list's nodes, and its feeds' shapes: as given, or of its latest run or next batch."""
    for name in executor.subexecutor if only is None else [only]:
        order = in_creation_order(executor._fetches(name, None))
        latest = executor._latest[name].feeds if name in executor._latest and not fed else {}
        known = {node: value.shape for node, value in latest.items()} | fed
        run = executor._draw(name)
        executor._batches.wait((), run)  # only one thread may read the data at a time
        yield order, _batch_shapes([node for node in order if node not in known], run) | known


def _first_batches(order: Sequence[Op], fed: Mapping[Op, Shape]) -> dict[Op, Shape]:
    """The loaders' shapes under their first name."""
    nodes = [node for node in order if isinstance(node, DataloaderOp) and node not in fed]
    loaders = [loader for node in nodes for loader in node.dataloaders.values()]
    if not loaders or any(loader.prefetch for loader in loaders):  # a thread may be reading now
        return {}
    return _batch_shapes(nodes, Draw(loaders[0].name, 0, 0))


def _batch_shapes(nodes: Sequence[Op], run: Draw) -> dict[Op, Shape]:
    served = (n for n in nodes if isinstance(n, DataloaderOp) and run.name in n.dataloaders)
    return {node: node.draw(run).shape for node in served}
