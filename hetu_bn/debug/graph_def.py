"""A graph in the format of TensorBoard, which nests the nodes by the slashes in their names."""

import os
import re

from hetu_bn.core.shapes import FREE
from hetu_bn.core.tables import printable
from hetu_bn.debug.blocks import Scopes
from hetu_bn.debug.graphs import Graph
from hetu_bn.graph.names import Numbering
from hetu_bn.graph.node import Op


def _paths(graph: Graph) -> dict[Op, str]:
    """A distinct "part/scope/layer/name" for each node."""
    names, scopes = graph.names, Scopes(graph.order, graph.names)
    hosts = {scopes.host(node) for node in graph.order if scopes.host(node) is not node}
    numbering, paths = Numbering(), {}
    for node in graph.order:
        host, name = scopes.host(node), names[node]
        layer = names.layer(host) or (names[host] if host in hosts else None)
        if node.origin.part != "forward":
            steps = [node.origin.part, *scopes[node], name]
        elif layer is None or name.startswith(f"{layer}/"):
            steps = [*scopes[node], name]
        else:
            steps = [*scopes[node], layer, name]
        parts = filter(None, printable("/".join(steps)).split("/"))
        path = numbering.unique("/".join(parts).lstrip("^") or "_")
        # TensorBoard would read "AddOp:1" as the second output of "AddOp".
        paths[node] = re.sub(r"(:\d+)$", r"\1 ", path)
    return paths


def graph_def(graph: Graph) -> bytes:
    """The serialized GraphDef."""
    from tensorboard.compat.proto.graph_pb2 import GraphDef

    result, paths = GraphDef(), _paths(graph)
    for node, path in paths.items():
        inputs = [paths[source] for source in node.value_inputs]
        entry = result.node.add(name=path, op=node.op_type, input=inputs)
        entry.attr["defined at"].s = os.fsencode(f"{node.origin.file}:{node.origin.line}")
        for shape in graph.shapes.get(node, ())[:1]:
            sizes = [{"size": -1 if size is FREE else size} for size in shape]
            entry.attr["_output_shapes"].list.shape.add(dim=sizes)
    return bytes(result.SerializeToString())
