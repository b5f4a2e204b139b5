"""An ONNX graph in the making: its nodes, and the name and shape of each of our nodes in it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, defs, helper, numpy_helper

from hetu_bn.core.dtypes import DType
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.names import Numbering
from hetu_bn.graph.node import Op

# For an op that does not take a type: the next one that holds all its values.
_WIDER: dict[int, int] = {
    TensorProto.BOOL: TensorProto.INT32,
    TensorProto.INT8: TensorProto.INT32,
    TensorProto.UINT8: TensorProto.INT32,
    TensorProto.INT16: TensorProto.INT32,
    TensorProto.UINT16: TensorProto.INT32,
    TensorProto.UINT32: TensorProto.INT64,
    TensorProto.FLOAT16: TensorProto.FLOAT,
    TensorProto.BFLOAT16: TensorProto.FLOAT,
    TensorProto.INT32: TensorProto.DOUBLE,
}


class UnsupportedType(Exception):
    """An ONNX op takes neither this element type nor one that holds all its values."""


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def _type_name(element: int) -> str:
    return f"tensor({TensorProto.DataType.Name(element).lower()})"


class Writer:
    """Collects ONNX nodes. Values are known by name, and each method returns its result's."""

    def __init__(self, shapes: Mapping[Op, Shape], opset: int) -> None:
        self.opset = opset
        self.shapes = dict(shapes)
        self.types: dict[str, int] = {}  # the ONNX element type of each value, where known
        self.names: dict[Op, str] = {}
        self.nodes: list[Any] = []
        self.stem = ""  # what the values made from now on are named after
        self._numbering = Numbering([""])

    def unique(self, stem: str) -> str:
        return self._numbering.unique(stem.encode(errors="replace").decode())

    def emit(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node, with casts around it if ONNX does not define it for the inputs' types."""
        schema = defs.get_schema(op_type, self.opset)
        # The last parameter may stand for several inputs.
        parameters = [schema.inputs[min(i, len(schema.inputs) - 1)] for i in range(len(inputs))]
        pairs = list(zip(inputs, parameters, strict=True))
        accepted = [self._accepted(op_type, name, parameter.types) for name, parameter in pairs]
        name = self.unique(f"{self.stem}/{op_type}")
        self.nodes.append(helper.make_node(op_type, accepted, [name], name, **attributes))

        result = schema.outputs[0]
        for (given, parameter), used in zip(pairs, accepted, strict=True):
            if parameter.type_str == result.type_str and given in self.types:
                self.types[name] = self.types[used]
                return name if used == given else self.emit("Cast", name, to=self.types[given])
        if "to" in attributes:
            self.types[name] = attributes["to"]
        elif "value" in attributes:
            self.types[name] = attributes["value"].data_type
        elif len(result.types) == 1:
            (only,) = result.types
            self.types[name] = TensorProto.DataType.Value(only[len("tensor(") : -1].upper())
        return name

    def _accepted(self, op_type: str, name: str, allowed: Collection[str]) -> str:
        """The value in one of the allowed types."""
        if name not in self.types:
            return name
        element = own = self.types[name]
        while _type_name(element) not in allowed:
            if element not in _WIDER:
                dtype = helper.tensor_dtype_to_np_dtype(own)
                raise UnsupportedType(f"ONNX's {op_type} does not take {dtype}; use cast_op first")
            element = _WIDER[element]
        return name if element == own else self.emit("Cast", name, to=element)

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        with np.errstate(over="ignore"):
            return self.emit("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def cast(self, name: str, have: DType, want: DType) -> str:
        return name if have == want else self.emit("Cast", name, to=element_type(want))

    def value(self, node: Op, dtype: DType) -> str:
        return self.cast(self.names[node], node.dtype, dtype)

    def operands(self, node: Op) -> list[str]:
        """The inputs in the node's own type, since ONNX never promotes."""
        return [self.value(source, node.dtype) for source in node.value_inputs]

    def reshape(self, name: str, shape: Shape) -> str:
        return self.emit("Reshape", name, self.constant(shape), allowzero=int(0 in shape))

    def shape_of(self, node: Op, **span: int) -> str:
        return self.emit("Shape", self.names[node], **span)

    def rank(self, node: Op) -> int:
        return len(self.shapes[node])
