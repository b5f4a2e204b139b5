"""Writes an inference graph, with an executor's present variables, as an ONNX model."""

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from onnx import checker, helper, numpy_helper

from hetu_bn import __version__
from hetu_bn.core.dtypes import FLOAT32, HALVES, Array, is_bfloat16
from hetu_bn.core.errors import OnnxError, ShapeError
from hetu_bn.core.files import PathLike, replacing
from hetu_bn.core.shapes import FREE, Shape, is_known
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.names import name_of
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes, topo_sort
from hetu_bn.graph.variables import Draw, Leaf, VariableOp
from hetu_bn.interop.nodes import FunctionOp
from hetu_bn.onnx.export_rules import OPSET, is_expanded, rule_for, unsupported
from hetu_bn.onnx.writer import UnsupportedType, Writer, element_type
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.ops.base.basic import ModeSwitchOp
from hetu_bn.ops.base.structure import IdentityOp
from hetu_bn.ops.nn.dropout import DropoutOp
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormOp
from hetu_bn.ops.shape.sized import InputOp
from hetu_bn.ops.state.sampling import SampleOp
from hetu_bn.runtime.dataloader import DataloaderOp
from hetu_bn.runtime.executor import Executor
from hetu_bn.runtime.store import VariableStore

_IR_VERSION = 9  # the one that came with OPSET; runtimes refuse any newer than their own


def export(
    executor: Executor,
    inputs: Op | Sequence[Op],
    outputs: Op | Sequence[Op],
    path: PathLike,
) -> None:
    """Writes what `outputs` compute from `inputs` in inference as an ONNX model, at opset 20.

    Args:
        executor: It holds the variables, which are stored under their names in `state_dict`.
        inputs: Feed slots, data loaders or inner nodes. Their first axis, the batch, is free
            unless an import has fixed it.
        outputs: One node or several. Like the inputs, they keep their `name`.
        path: The file, which appears whole or not at all.

    Raises:
        OnnxError: It names each op that ONNX cannot express, or an input whose rank is unknown.
    """
    if not isinstance(executor, Executor):
        raise bad_argument("executor", "an Executor", executor, wrong_type=True)
    if not isinstance(path, str | os.PathLike):
        raise bad_argument("path", "a path", path, wrong_type=True)
    sources, results = as_nodes(inputs, "inputs"), as_nodes(outputs, "outputs")
    if not results:
        raise bad_argument("outputs", "a list of one node or more", outputs)
    if len(set(sources)) != len(sources):
        raise bad_argument("inputs", "a list of distinct nodes", inputs)
    with executor._names.in_use():
        graph = _inference_graph(sources, results)
        _require_exportable(graph, executor._store)
        with executor._store.lock:
            shapes = _shapes(executor, sources, graph)
            weights = _weights(executor._store, graph, shapes)
        model = _model(sources, results, graph, shapes, weights)
    with replacing(Path(path)) as file:
        file.write(model.SerializeToString())


def _inference_graph(inputs: Sequence[Op], outputs: Sequence[Op]) -> dict[Op, Op]:
    """The nodes that inference needs beyond `inputs`, in order, each with what stands for it."""
    given, needed = set(inputs), set(outputs)
    graph = {}
    for node in reversed(topo_sort(outputs, given.__contains__)):
        if node in given or node not in needed:
            continue
        graph[node] = node
        if isinstance(node, BatchNormOp) and not node.trains_in_runs(False):
            graph[node] = node.resolve((), (), training=False)
            needed.update([node.running_mean, node.running_var])
        elif isinstance(node, DropoutOp | IdentityOp | ModeSwitchOp):
            graph[node] = IdentityOp(node.resolve((), (), training=False))
        elif node.inputs and isinstance(function := node.inputs[0], FunctionOp):
            graph[node] = IdentityOp(function.inputs[node.output_index])
        if isinstance(node, SampleOp):  # the runtime has no use for the key
            needed.update(node.inputs[1:])
        elif not isinstance(node, Leaf):
            needed.update(graph[node].inputs)
    return dict(reversed(graph.items()))


def _require_exportable(graph: Mapping[Op, Op], store: VariableStore) -> None:
    lacking: dict[str, Op] = {}
    for node, op in graph.items():
        if not isinstance(op, Leaf) and (label := unsupported(op)):
            lacking.setdefault(label, node)
    if lacking:
        lines = (f"\n  {label}, {node.origin}" for label, node in lacking.items())
        raise OnnxError("these ops cannot be exported to ONNX:" + "".join(lines))
    for node in graph:
        if isinstance(node, Leaf) and not isinstance(node, VariableOp):
            raise node.error(OnnxError, "the outputs depend on it, so it must be among the inputs")
        if isinstance(node, VariableOp) and node not in store.names:
            raise node.error(OnnxError, "it is no variable of this executor")


def _seen_shape(executor: Executor, node: Op) -> Shape | None:
    """As declared, or else as fed in a latest run, or as its loader serves it."""
    if node.static_shapes:
        return node.static_shapes[0]
    for plan in executor._latest.values():
        if node in plan.feeds:
            return plan.feeds[node].shape
    if isinstance(node, DataloaderOp):
        return node.draw(Draw(next(iter(node.dataloaders)), 0, 0)).shape
    return None


def _shapes(executor: Executor, inputs: Sequence[Op], graph: Mapping[Op, Op]) -> dict[Op, Shape]:
    known = {v: array.shape for v, array in executor._store.arrays.items() if v in graph}
    given: dict[Op, Shape] = dict(known.items())
    for node in inputs:
        if (shape := _seen_shape(executor, node)) is not None:
            is_exact = isinstance(node, InputOp) or not shape
            given[node] = shape if is_exact else (FREE, *shape[1:])
    unknown = [node for node in inputs if node not in given]
    if not unknown:
        return _propagate(given, graph)
    # ONNX needs only the rank, and a convolution or a matrix product leaves one choice.
    fitting = []
    for ranks in itertools.product(range(1, 6), repeat=len(unknown)) if len(unknown) < 4 else ():
        guess = {node: (FREE,) * rank for node, rank in zip(unknown, ranks, strict=True)}
        with contextlib.suppress(ShapeError):
            fitting.append(_propagate(given | guess, graph))
    if len(fitting) != 1:
        raise _unknown_shape(unknown[0])
    return fitting[0]


def _unknown_shape(node: Op) -> OnnxError:
    problem = "its shape is not known: declare the inputs with shape=, or run the executor once"
    return node.error(OnnxError, problem)


def _propagate(given: Mapping[Op, Shape], graph: Mapping[Op, Op]) -> dict[Op, Shape]:
    shapes = dict(given)
    for node, op in graph.items():
        if node not in shapes:
            shapes[node] = op.checked_shapes([shapes.get(source, ()) for source in op.inputs])[0]
    return shapes


def _weights(
    store: VariableStore, graph: Mapping[Op, Op], shapes: Mapping[Op, Shape]
) -> dict[Op, tuple[str, Array]]:
    variables = [node for node in graph if isinstance(node, VariableOp)]
    for variable in variables:
        if not is_known(shapes[variable]):
            raise _unknown_shape(variable)
        store.array(variable, shapes[variable])
    values = store.read(variables)
    if (total := sum(value.nbytes for value in values.values())) >= checker.MAXIMUM_PROTOBUF:
        raise OnnxError(f"the variables take {total:,} bytes, but an ONNX file holds under 2 GiB")
    return {v: (store.names[v], values[store.names[v]]) for v in variables}


def _write(w: Writer, node: Op, op: Op) -> None:
    """Emits `op`, which stands for `node`."""
    assert isinstance(op, Builtin)
    if is_expanded(op):
        _write_parts(w, node, op)
        return
    # We compute halves in float32. float16 would round an op's own numbers, or overflow on them,
    # and runtimes have few kernels for bfloat16.
    has_numbers = any(isinstance(value, float) for value in op.attributes.values())
    if is_bfloat16(op.dtype) or (op.dtype in HALVES and has_numbers):
        op = op.variant()
        vars(op)["dtypes"] = (FLOAT32, *op.dtypes[1:])
    w.stem, w.shapes[op] = name_of(node), w.shapes[node]
    try:
        name = w.cast(rule_for(op)(w, op), op.dtype, node.dtype)
    except UnsupportedType as error:
        raise node.error(OnnxError, str(error)) from None
    w.names[node], w.types[name] = name, element_type(node.dtype)


def _write_parts(w: Writer, node: Op, op: Builtin) -> None:
    with op.deriving():
        result = op.resolve([w.shapes[source] for source in op.inputs], w.shapes[node], False)
    for part in topo_sort([result], w.names.__contains__):
        if part not in w.names:
            w.shapes[part] = part.checked_shapes([w.shapes[source] for source in part.inputs])[0]
            _write(w, part, part)
    w.names[node] = w.names[result]


def _model(
    inputs: Sequence[Op],
    outputs: Sequence[Op],
    graph: Mapping[Op, Op],
    shapes: Mapping[Op, Shape],
    weights: Mapping[Op, tuple[str, Array]],
) -> Any:
    w = Writer(shapes, OPSET)
    w.names.update({node: w.unique(node.name) for node in inputs})
    w.names.update({node: w.unique(name) for node, (name, _) in weights.items()})
    # A name that several outputs share goes to none: asking for one would silently give another.
    counts = Counter(node.name for node in set(outputs))
    output_names = [
        w.unique(node.name if counts[node.name] == 1 else f"{node.name}_{position}")
        for position, node in enumerate(outputs)
    ]
    w.types.update({name: element_type(node.dtype) for node, name in w.names.items()})
    for node, op in graph.items():
        if node not in weights:
            _write(w, node, op)
    for node, name in zip(outputs, output_names, strict=True):
        w.nodes.append(helper.make_node("Identity", [w.names[node]], [name]))

    def describe(node: Op, name: str) -> Any:
        # Runtimes take axes of one name to be equally long, which only the user could promise.
        sizes = [
            size if size is not FREE else f"{name}_{axis or 'batch'}"
            for axis, size in enumerate(shapes[node])
        ]
        return helper.make_tensor_value_info(name, element_type(node.dtype), sizes)

    body = helper.make_graph(
        w.nodes,
        "hetu_bn",
        [describe(node, w.names[node]) for node in inputs],
        list(map(describe, outputs, output_names)),
        [numpy_helper.from_array(value, w.names[node]) for node, (_, value) in weights.items()],
    )
    return helper.make_model(
        body,
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="hetu_bn",
        producer_version=__version__,
    )
