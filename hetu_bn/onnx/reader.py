"""What an import rule works with: the values so far, and one ONNX node's view of them."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

from hetu_bn.core.dtypes import Array, DType
from hetu_bn.graph.node import Op
from hetu_bn.graph.sizes import Size, formula
from hetu_bn.interop.model import variable
from hetu_bn.onnx.import_weights import Weight
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.shape.sized import SizesOp

# An array is known while loading. One of type object holds a Size among its numbers.
Value = Op | Array
# Constants up to this size are computed while loading, which bounds the memory that loading takes.
SMALL = 64


def type_of(value: Value) -> DType:
    """The element type that ONNX gives it."""
    if isinstance(value, Op) or value.dtype != object:
        return value.dtype
    return next(entry.dtype for entry in value.flat if isinstance(entry, Size))


def known(entries: Any, dtype: DType) -> Array:
    """Numbers and Sizes as a value of this type."""

    def typed(entry: Any) -> Any:
        if not isinstance(entry, Size):
            return np.array(entry).astype(dtype).item()
        rounded = formula("Cast", entry) if dtype == np.float32 else entry
        return dataclasses.replace(rounded, dtype=dtype)

    array = np.array(entries, object)
    is_free = any(isinstance(entry, Size) for entry in array.flat)
    flat = np.array([typed(x) for x in array.flat], object if is_free else dtype)
    return flat.reshape(array.shape)


@dataclass
class Scope:
    """The state of one import."""

    opset: int
    freeze_batch_norm: bool
    # The batch size that the model was written for, and the free axis that took its place.
    batch: tuple[int, Size] | None = None
    freed: list[Op] = field(default_factory=list)  # the inputs that had it
    values: dict[str, Value] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)  # the arrays that become variables
    split: set[str] = field(default_factory=set)  # those of them that become several
    readers: Counter[str] = field(default_factory=Counter)  # how often each value is read
    nodes: dict[str, Op] = field(default_factory=dict)

    def node(self, name: str) -> Op:
        """The value as a node, which is made when it is first asked for."""
        if name not in self.nodes:
            value = self.values[name]
            if isinstance(value, Op):
                self.nodes[name] = value
            elif name in self.weights:
                self.nodes[name] = self._variable(name, value)
            elif value.dtype == object:
                vector = SizesOp.of(list(value.flat), element_type=type_of(value))
                self.nodes[name] = vector.reshape(value.shape)
            else:
                self.nodes[name] = ConstantOp(value=value, name=name)
        return self.nodes[name]

    def _variable(self, name: str, value: Array) -> Op:
        """One that does not train is a variable all the same: older checkpoints have its value."""
        tensor, trainable, optional = self.weights[name]
        if name != tensor:
            details: dict[str, Any] = {"split_from": self.node(tensor)}
        else:
            details = {"is_migrated": not trainable or tensor in self.split}
        return variable(name, value, value.dtype, trainable, optional, **details)


class Call:
    """One ONNX node. `unread` holds the attributes that no rule has asked for."""

    def __init__(self, proto: Any, inputs: list[str], scope: Scope) -> None:
        self.scope = scope
        self.name: str = proto.name or proto.output[0]
        self.inputs = inputs
        self.outputs: list[str] = list(proto.output)
        self._attributes = {a.name: helper.get_attribute_value(a) for a in proto.attribute}
        self.unread = set(self._attributes)

    def get(self, name: str, default: Any = None) -> Any:
        """An attribute, which then counts as read."""
        self.unread.discard(name)
        value = self._attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def ignore(self, *names: str) -> None:
        """Lets attributes pass that make no difference to us."""
        self.unread.difference_update(names)

    def has(self, index: int) -> bool:
        """Whether this optional input is given."""
        return index < len(self.inputs) and bool(self.inputs[index])

    def is_known(self, index: int) -> bool:
        """Whether this input is known while loading."""
        return not isinstance(self.scope.values[self.inputs[index]], Op)

    def is_fixed(self, index: int) -> bool:
        """Whether this input is made of numbers that neither a feed nor training changes."""
        weight = self.scope.weights.get(name := self.inputs[index])
        is_numbers = self.is_known(index) and self.scope.values[name].dtype != object
        return is_numbers and not (weight and weight.trainable)

    def is_foldable(self) -> bool:
        """Whether all inputs are small constants or shapes, so that NumPy can compute the node."""
        small = all(not isinstance(value, Op) and value.size <= SMALL for value in self.values())
        return small and self.scope.weights.keys().isdisjoint(self.inputs)

    def values(self) -> list[Any]:
        """The inputs that are given, as nodes or arrays."""
        return [self.scope.values[name] for name in self.inputs if name]

    def optional(self, index: int) -> Op | None:
        """An optional input as a node."""
        return self.node(index) if self.has(index) else None

    def node(self, index: int = 0) -> Op:
        """An input as a node."""
        return self.scope.node(self.inputs[index])

    def nodes(self) -> list[Op]:
        """The inputs that are given, as nodes."""
        return [self.scope.node(name) for name in self.inputs if name]

    def array(self, index: int = 0) -> Array:
        """An input that must be known while loading."""
        value = self.scope.values[self.inputs[index]]
        require(
            not isinstance(value, Op), f"input {index} must be a constant, or follow from shapes"
        )
        return np.asarray(value)

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """A constant input that older opsets have as an attribute, as Python numbers."""
        if not self.has(index):
            return self.get(name, default)
        array = self.array(index)
        require(array.ndim <= 1 and array.size <= 128, f"{name} must be a number or a short list")
        return array.tolist()

    def sizes(self, name: str, index: int) -> list[Any]:
        """A setting that holds numbers and Sizes, as a list."""
        values = self.setting(name, index, [])
        return values if isinstance(values, list) else [values]

    def integers(self, name: str, index: int) -> list[int]:
        """A setting that holds constant integers, as a list."""
        values = self.sizes(name, index)
        require(all(isinstance(n, int) for n in values), f"{name} must be constant integers")
        return values

    def number(self, name: str, index: int, default: float) -> float:
        """A setting that is one constant number."""
        return float(np.asarray(self.setting(name, index, default)).item())
