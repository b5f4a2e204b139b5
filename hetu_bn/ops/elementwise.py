"""Elementwise ops, under NumPy's broadcasting. Each is one `row`."""

import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from hetu_bn.core.dtypes import DType, floating, promote
from hetu_bn.core.shapes import Shape, broadcast
from hetu_bn.graph.node import Op
from hetu_bn.kernels.ir import Expr, arithmetic_type, real_type
from hetu_bn.ops.base.described import DescribedOp
from hetu_bn.ops.math.reduction import SumToOp


def a_float(dtypes: Sequence[DType]) -> DType:
    """The widest float among the types, or float32 if none is a float."""
    return floating(promote(dtypes))


def a_number(dtypes: Sequence[DType]) -> DType:
    """The widest of the types. As in NumPy, booleans alone give int8."""
    return np.dtype(np.int8) if (dtype := promote(dtypes)).kind == "b" else dtype


class ElementwiseOp(DescribedOp):
    """The base of the classes that `row` makes. Its arguments become their attributes."""

    expression: ClassVar[Callable[..., Expr]]
    derivative: ClassVar[Callable[..., Any] | None]
    inverse: ClassVar[Callable[..., tuple[Op, float] | None] | None] = None
    result_type: ClassVar[Callable[[Sequence[DType]], DType]]
    converts: ClassVar[bool]
    onnx: ClassVar[str | None]

    def output_dtypes(self) -> tuple[DType, ...]:
        return (type(self).result_type([node.dtype for node in self.inputs]),)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return broadcast(*input_shapes)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        if (derivative := type(self).derivative) is None:
            return [None] * len(self.inputs)
        grads = derivative(output_grad, self, *self.inputs, **self.attributes)
        if len(self.inputs) == 1:
            return [grads]
        pairs = zip(grads, self.inputs, strict=True)
        return [None if grad is None else SumToOp(grad, node) for grad, node in pairs]

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        if self.converts:
            # float32 would round large integers before they are used: 2**24 + 1 - 2.0**24 is 1.
            reals = [real_type(x.dtype) for x in inputs if "int" in x.dtype]
            rounds = "float" in dtype and "float64" in reals
            inputs = [x.astype("float64" if rounds else arithmetic_type(dtype)) for x in inputs]
        return [type(self).expression(*inputs, **self.attributes)]


def row(
    op_type: str,
    expression: Callable[..., Expr],
    derivative: Callable[..., Any] | None = None,
    onnx: str | None = None,
    *,
    result_type: Callable[[Sequence[DType]], DType] = a_float,
    converts: bool = True,
    inverse: Callable[..., tuple[Op, float] | None] | None = None,
) -> type[ElementwiseOp]:
    """The class of a new op. Each function here also gets the node's attributes, by keyword.

    Args:
        expression: From the inputs to the result, in the kernel language.
        derivative: From the nodes `(grad, result, *inputs)` to the input's gradient, or to a list
            of them. None for a step function.
        onnx: The ONNX op that means the same, if there is one.
        result_type: From the inputs' types to the result's.
        converts: Whether `expression` gets its inputs in one type: the result's arithmetic type,
            or float64 where 32- or 64-bit integers give a float.
        inverse: From the result to a node for the input, with the op's least slope; or None.
    """
    fields = {"expression": expression, "derivative": derivative, "inverse": inverse}
    options = {"onnx": onnx, "result_type": result_type, "converts": converts}
    module = sys._getframe(1).f_globals["__name__"]  # where pickle will look for the class
    return type(op_type, (ElementwiseOp,), {**fields, **options, "__module__": module})
