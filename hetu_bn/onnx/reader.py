"""What an import rule works with: the values so far, and one ONNX node's view of them."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

from hetu_bn.dtypes import Array, DType
from hetu_bn.errors import OnnxError
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import FREE, Shape
from hetu_bn.graph.variables import ConstantSampler, Initializer, Variable
from hetu_bn.ops.basic import ConstantOp, cast_op

# An array is known while loading. One of type object is a shape that holds a Size.
Value = Op | Array


@dataclass(frozen=True)
class Size:
    """A whole number times the lengths of some free axes."""

    axes: tuple[tuple[Op, int], ...]
    factor: int = 1

    def __mul__(self, other: int | Size) -> Size:
        other = other if isinstance(other, Size) else Size((), operator.index(other))
        product = Size(self.axes + other.axes, self.factor * other.factor)
        require(len(product.axes) <= 64 and 0 <= product.factor < 2**63, "the size is out of range")
        return product

    __rmul__ = __mul__


def require(condition: object, problem: str) -> None:
    if not condition:
        raise OnnxError(problem)


def as_type(node: Op, dtype: DType) -> Op:
    return node if node.dtype == dtype else cast_op(node, dtype)


def variable(name: str, values: Array, dtype: DType, trainable: bool) -> Op:
    """Makes no copy, however many variables start from one array."""
    start = Initializer(values.shape, ConstantSampler(values))
    return Variable(name, initializer=start, trainable=trainable, dtype=dtype)


def shape_of(node: Op) -> Shape:
    if node.static_shapes is None:
        raise OnnxError("the model must declare the ranks of its inputs")
    return node.static_shapes[0]


def sizes_of(node: Op) -> list[Any]:
    """The shape, with a Size for each free axis."""
    return [Size(((node, axis),)) if n is FREE else n for axis, n in enumerate(shape_of(node))]


@dataclass
class Scope:
    opset: int
    freeze_batch_norm: bool
    # The batch size that the model was written for, and the free axis that took its place.
    batch: tuple[int, Size] | None = None
    values: dict[str, Value] = field(default_factory=dict)
    weights: set[str] = field(default_factory=set)  # the arrays that become trainable variables
    nodes: dict[str, Op] = field(default_factory=dict)

    def node(self, name: str) -> Op:
        if name not in self.nodes:
            value = self.values[name]
            if isinstance(value, Op):
                self.nodes[name] = value
            elif name in self.weights:
                self.nodes[name] = variable(name, value, value.dtype, trainable=True)
            else:
                require(value.dtype != object, "the size of a free axis can only serve as a shape")
                self.nodes[name] = ConstantOp(value=value, name=name)
        return self.nodes[name]


class Call:
    """One ONNX node. `unread` holds the attributes that no rule has asked for."""

    def __init__(self, proto: Any, scope: Scope) -> None:
        self.scope = scope
        self.name: str = proto.name or proto.output[0]
        self.inputs: list[str] = list(proto.input)
        self.outputs: list[str] = list(proto.output)
        self._attributes = {a.name: helper.get_attribute_value(a) for a in proto.attribute}
        self.unread = set(self._attributes)

    def get(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        self.unread.difference_update(names)

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and bool(self.inputs[index])

    def is_known(self, index: int) -> bool:
        return not isinstance(self.scope.values[self.inputs[index]], Op)

    def node(self, index: int = 0) -> Op:
        return self.scope.node(self.inputs[index])

    def nodes(self) -> list[Op]:
        return [self.scope.node(name) for name in self.inputs if name]

    def array(self, index: int = 0) -> Array:
        value = self.scope.values[self.inputs[index]]
        if isinstance(value, Op):
            raise OnnxError(f"input {index} must be a constant")
        return value

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """A constant input that older opsets have as an attribute, as Python numbers."""
        if not self.has(index):
            return self.get(name, default)
        array = self.array(index)
        require(array.ndim <= 1 and array.size <= 128, f"{name} must be a number or a short list")
        return array.tolist()

    def integers(self, name: str, index: int) -> list[int] | None:
        values = self.setting(name, index)
        if values is None:
            return None
        values = np.atleast_1d(values).tolist()
        require(all(isinstance(n, int) for n in values), f"{name} must be constant integers")
        return list(values)

    def number(self, name: str, index: int, default: float) -> float:
        return float(np.asarray(self.setting(name, index, default)).item())
