"""Ops that pass a value on, or make one from nothing."""

from collections.abc import Sequence
from typing import Any

from hetu_bn.core.dtypes import FLOAT32, Array, DType, as_dtype
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.kernels.ir import Expr, number
from hetu_bn.ops.base.described import DescribedOp
from hetu_bn.ops.base.structure import (
    IdentityOp,
    SameShapeOp,
)


class StopGradientOp(IdentityOp):
    """Its input, with no gradient."""

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None]


class CastOp(SameShapeOp, DescribedOp):
    """The input converted to the type `to`."""

    preparable = True
    to: DType

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.to,)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [output_grad]  # autodiff casts each gradient to its node's type

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self.inputs[0] if self.inputs[0].dtype == self.to else self

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return inputs


class FillOp(SameShapeOp, DescribedOp):
    """One number, in the shape and type of the input."""

    shape_inputs = (0,)
    value: float

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.inputs[0].dtype,)

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return [number(self.value, dtype)]


class FullOp(DescribedOp):
    """One number, in the shape `size`."""

    size: Shape
    value: float
    element_type: DType = FLOAT32

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return self.size

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return [number(self.value, dtype)]


class ConstantOp(Builtin):
    """An array that appeared in an expression. Unlike a variable it is no part of the state."""

    preparable = True
    value: Array

    def output_dtypes(self) -> tuple[DType, ...]:
        return (self.value.dtype,)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return self.value.shape

    def evaluate(self, out: Array) -> None:
        out[...] = self.value


class ModeSwitchOp(SameShapeOp):
    """The first input in training and the second in inference; `training` overrides the run."""

    training: bool | None

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        zeros = zeroslike_op(output_grad)
        return [
            ModeSwitchOp(output_grad, zeros, training=self.training),
            ModeSwitchOp(zeros, output_grad, training=self.training),
        ]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        return self.inputs[0 if (training if self.training is None else self.training) else 1]


def stop_gradient_op(node: Op, ctx: Ctx = None) -> Op:
    """The same value, through which no gradient flows: PyTorch's `detach`."""
    return StopGradientOp(node, ctx=ctx)


def cast_op(node: Op, dtype: Any, ctx: Ctx = None) -> Op:
    """The values converted to a NumPy type, or to "bfloat16". Floats become integers towards 0."""
    return CastOp(node, to=as_dtype(dtype), ctx=ctx)


def oneslike_op(node: Op, ctx: Ctx = None) -> Op:
    """Ones in the shape and type of the node, whose values are not used."""
    return FillOp(node, value=1.0, ctx=ctx)


def zeroslike_op(node: Op, ctx: Ctx = None) -> Op:
    """Zeros in the shape and type of the node, whose values are not used."""
    return FillOp(node, value=0.0, ctx=ctx)
