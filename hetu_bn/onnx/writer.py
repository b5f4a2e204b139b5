"""An ONNX graph in the making: its nodes, and the name and shape of each of our nodes in it."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from hetu_bn.dtypes import DType
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape


def element_type(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


class Writer:
    def __init__(self, shapes: Mapping[Op, Shape]) -> None:
        self.shapes = shapes
        self.names: dict[Op, str] = {}
        self.nodes: list[Any] = []
        self.stem = ""  # what the values made from now on are named after
        self._taken: set[str] = {""}
        self._repeats: Counter[str] = Counter()

    def unique(self, stem: str) -> str:
        name = stem = stem.encode(errors="replace").decode()
        while name in self._taken:
            self._repeats[stem] += 1
            name = f"{stem}:{self._repeats[stem]}"
        self._taken.add(name)
        return name

    def emit(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = self.unique(f"{self.stem}/{op_type}")
        self.nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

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
