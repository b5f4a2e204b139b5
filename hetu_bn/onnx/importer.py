"""Turns an ONNX model into a graph that can be run and trained."""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

from onnx import checker, defs

from hetu_bn.core.errors import OnnxError, ShapeError
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.graph.sizes import Size
from hetu_bn.graph.traversal import topo_sort
from hetu_bn.graph.variables import as_shape
from hetu_bn.interop.model import Model, Problems
from hetu_bn.onnx import import_layers, import_math, import_shapes, import_sizes
from hetu_bn.onnx.files import as_array, numpy_type, read_model
from hetu_bn.onnx.import_weights import find_weights
from hetu_bn.onnx.reader import Call, Scope, Value
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.base.structure import IdentityOp
from hetu_bn.ops.shape.sized import InputOp

RULES: dict[str, Callable[[Call], Any]] = {
    **import_layers.RULES,
    **import_math.RULES,
    **import_shapes.RULES,
}
_DEFAULT_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET = 7  # the first with NumPy's broadcasting


def load(path_or_model: Any, *, freeze_batch_norm: bool = False) -> Model:
    """Turns an ONNX model into a graph whose variables start at the model's weights.

    docs/onnx.md lists the ops, and says what becomes what.

    Args:
        path_or_model: A file's path, or an `onnx.ModelProto`, of opset 7 or later.
        freeze_batch_norm: Always use the stored statistics, and never update them.

    Raises:
        OnnxError: It names each op that cannot be converted, or says why the file is no model.

    Example:
        model = ht.onnx.load("model.onnx")
        (logits,) = ht.Executor(model.outputs).run(feed_dict={model.inputs[0]: images})
    """
    model = read_model(path_or_model)
    if not model.graph.output:
        raise OnnxError("this is not an ONNX model: it has no graph with outputs")
    opset = next((o.version for o in model.opset_import if o.domain in _DEFAULT_DOMAINS), None)
    newest = defs.onnx_opset_version()
    if opset is None or not _OLDEST_OPSET <= opset <= newest:
        raise OnnxError(f"the model's opset must be {_OLDEST_OPSET} to {newest}, got {opset}")
    settings = opset, bool(freeze_batch_norm)
    # An exporter fixes the batch at its example's size unless told not to, and training needs more.
    with contextlib.suppress(OnnxError, ShapeError):
        loaded = _Import(model, scope := Scope(*settings)).build(free_batch=True)
        if scope.batch:
            for size in scope.batch[0] + 1, 2 * scope.batch[0] + 1:
                _check_shapes(loaded, scope.freed, size)
        return loaded
    return _Import(model, Scope(*settings)).build(free_batch=False)


def _check_shapes(model: Model, freed: Collection[Op], batch: int) -> None:
    """Raises ShapeError unless the model takes this batch. A free axis alone fits any constant."""
    shapes: dict[Op, Sequence[Shape] | None] = {}
    for node in topo_sort(model.outputs):
        shapes[node] = found = node.static_shapes
        given = [(shapes[source] or [()])[0] for source in node.inputs]
        if found and node in freed:
            shapes[node] = [(batch, *found[0][1:])]
        elif found and given:
            if node.output_index:
                given[0] = (shapes[node.inputs[0]] or ())[node.output_index]
            shapes[node] = node.checked_shapes(given)


def _check_node(proto: Any, opset: int) -> None:
    if proto.op_type == "GroupNormalization" and 18 <= opset < 21:
        opset = 21  # the checker refuses the earlier one as deprecated; it has the same form
    context = checker.C.CheckerContext()
    context.ir_version = checker.DEFAULT_CONTEXT.ir_version
    context.opset_imports = dict.fromkeys(_DEFAULT_DOMAINS, opset)
    checker.check_node(proto, context)


class _Import:
    """Goes on past a problem, leaving out what depends on it, so that one error names them all."""

    def __init__(self, model: Any, scope: Scope) -> None:
        self.model, self.graph = model, model.graph
        self.scope = scope
        self.problems = Problems(checker.ValidationError)
        self.declared: set[str] = set()
        scope.readers.update(name for node in self.graph.node for name in node.input if name)
        scope.readers.update(output.name for output in self.graph.output)

    def build(self, free_batch: bool) -> Model:
        scope = self.scope
        for tensor in self.graph.initializer:
            with self._noting("initializer", tensor.name):
                self._declare(tensor.name)
                scope.values[tensor.name] = as_array(tensor)
        for proto in self.graph.node:
            if proto.op_type == "Constant":
                self._convert(proto, [])
        arrays = {name: value for name, value in scope.values.items() if not isinstance(value, Op)}
        scope.weights, node_inputs = find_weights(self.model, arrays)
        scope.split = {each.tensor for name, each in scope.weights.items() if name != each.tensor}
        inputs: list[Op] = []
        # Older models list their initializers among the inputs.
        for info in [info for info in self.graph.input if info.name not in self.declared]:
            with self._noting("input", info.name):
                self._declare(info.name)
                inputs.append(self._input(info, free_batch, first=not inputs))
        for proto, names in zip(self.graph.node, node_inputs, strict=True):
            if proto.op_type != "Constant":
                self._convert(proto, names)
        outputs: list[Op] = []
        for info in self.graph.output:
            with self._noting("output", info.name):
                if self._available(info.name):
                    outputs.append(IdentityOp(scope.node(info.name), name=info.name))
        if self.problems:
            raise OnnxError(f"the model cannot be loaded:{self.problems}")
        computed = {name: value for name, value in scope.values.items() if isinstance(value, Op)}
        return Model(inputs, outputs, scope.nodes | computed)

    def _noting(self, kind: str, place: str) -> contextlib.AbstractContextManager[None]:
        return self.problems.noting(kind, f"at {place!r}")

    def _declare(self, *names: str) -> None:
        repeated = self.declared.intersection(names)
        self.declared.update(filter(None, names))
        require(not repeated, f"{sorted(repeated)} must be defined only once")

    def _available(self, name: str) -> bool:
        require(name in self.declared, f"nothing before it defines {name!r}")
        require(name in self.scope.values or self.problems, f"{name!r} depends on itself")
        return name in self.scope.values

    def _input(self, info: Any, free_batch: bool, first: bool) -> Op:
        require(info.type.HasField("tensor_type"), "only tensors are supported")
        tensor, scope = info.type.tensor_type, self.scope
        sizes = [
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
            for dim in tensor.shape.dim
        ]
        batch = sizes[0] if free_batch and len(sizes) > 1 else None
        is_freed = batch and (first or (scope.batch and scope.batch[0] == batch))
        if is_freed:
            sizes[0] = None
        shape = as_shape(sizes, free_axes=True) if tensor.HasField("shape") else None
        dtype = numpy_type(tensor.elem_type)
        node = InputOp(name=info.name, element_type=dtype, declared_shape=shape)
        if is_freed:
            scope.freed.append(node)
        if batch and first:
            scope.batch = batch, Size(node=node, axis=0)
        scope.values[info.name] = node
        return node

    def _convert(self, proto: Any, inputs: list[str]) -> None:
        """`inputs` are the node's own, or name its own copies of them."""
        kind = proto.op_type
        if proto.domain not in _DEFAULT_DOMAINS:
            kind = f"{proto.domain}.{kind}"
        with self._noting(kind, proto.name or next(iter(proto.output), "")):
            self._apply(kind, proto, inputs)

    def _apply(self, kind: str, proto: Any, inputs: list[str]) -> None:
        self._declare(*proto.output)
        require(kind in RULES, "unsupported op")
        _check_node(proto, self.scope.opset)
        if not all(self._available(name) for name in proto.input if name):
            return
        for name, stored in zip(inputs, proto.input, strict=True):
            if name != stored:
                self.scope.values[name] = self.scope.values[stored]
        call = Call(proto, inputs, self.scope)
        result = import_sizes.folded(kind, call)
        if result is None:
            result = RULES[kind](call)
        require(not call.unread, f"attributes {sorted(call.unread)} are not supported")
        values: list[Value] = [*result] if isinstance(result, list) else [result]
        for index, name in enumerate(call.outputs[len(values) :], len(values)):
            require(name not in self.scope.readers, f"output {index} is not supported")
        self.scope.values.update(zip(call.outputs, values, strict=False))
