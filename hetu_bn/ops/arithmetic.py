"""Arithmetic between nodes, under NumPy broadcasting, and with constants."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from hetu_bn.dtypes import FLOATS, Array, DType, floating, promote
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape, broadcast
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.ops.arguments import bad_argument, number
from hetu_bn.ops.basic import SameShapeOp, zeroslike_op
from hetu_bn.ops.reduction import SumToOp
from hetu_bn.placement import Ctx


class BroadcastingOp(Builtin):
    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return broadcast(*input_shapes)

    def partials(self, grad: Op) -> Sequence[Op | None]:
        """Each input's gradient, still in the output's shape."""
        raise NotImplementedError

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        pairs = zip(self.partials(output_grad), self.inputs, strict=True)
        return [None if grad is None else SumToOp(grad, node) for grad, node in pairs]


class BinaryOp(BroadcastingOp):
    function: ClassVar[np.ufunc]

    def evaluate(self, out: Array, a: Array, b: Array) -> None:
        self.function(a, b, out=out, dtype=out.dtype)


class AddOp(BinaryOp):
    function = np.add

    def partials(self, grad: Op) -> Sequence[Op | None]:
        return [grad, grad]


class MinusOp(BinaryOp):
    function = np.subtract

    def partials(self, grad: Op) -> Sequence[Op | None]:
        return [grad, -grad]


class MulOp(BinaryOp):
    function = np.multiply

    def partials(self, grad: Op) -> Sequence[Op | None]:
        return [grad * self.inputs[1], grad * self.inputs[0]]


class DivOp(BinaryOp):
    function = np.divide

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(promote(node.dtype for node in self.inputs)),)

    def partials(self, grad: Op) -> Sequence[Op | None]:
        scaled = grad / self.inputs[1]
        return [scaled, -(scaled * self)]


class WhereOp(BroadcastingOp):
    def output_dtypes(self) -> tuple[DType, ...]:
        return (promote(node.dtype for node in self.inputs[1:]),)

    def partials(self, grad: Op) -> Sequence[Op | None]:
        cond, zeros = self.inputs[0], zeroslike_op(grad)
        return [None, where_op(cond, grad, zeros), where_op(cond, zeros, grad)]

    def evaluate(self, out: Array, cond: Array, a: Array, b: Array) -> None:
        out[...] = np.where(cond != 0, a, b)


class ScaleShiftOp(SameShapeOp):
    """x * scale + shift, for two constants."""

    scale: float = 1.0
    shift: float = 0.0

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(self.inputs[0].dtype),)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [output_grad * self.scale]

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        unchanged = (self.scale, self.shift) == (1, 0) and self.inputs[0].dtype in FLOATS
        return self.inputs[0] if unchanged else self

    def evaluate(self, out: Array, x: Array) -> None:
        np.multiply(x, self.scale, out=out)
        if self.shift:
            out += self.shift


class DivConstOp(SameShapeOp):
    numerator: float

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(self.inputs[0].dtype),)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [-(output_grad * self / self.inputs[0])]

    def evaluate(self, out: Array, x: Array) -> None:
        np.divide(self.numerator, x, out=out)


def add_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    return AddOp(node_A, node_B, ctx=ctx)


def minus_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    return MinusOp(node_A, node_B, ctx=ctx)


def mul_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    return MulOp(node_A, node_B, ctx=ctx)


def div_op(node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    return DivOp(node_A, node_B, ctx=ctx)


def sum_op(node_list: Sequence[Op], ctx: Ctx = None) -> Op:
    nodes = as_nodes(node_list, "node_list")
    if not nodes:
        raise bad_argument("node_list", "a list of one node or more", node_list)
    total = nodes[0]
    for node in nodes[1:]:
        total = add_op(total, node, ctx)
    return total


def where_op(cond: Op, node_A: Op, node_B: Op, ctx: Ctx = None) -> Op:
    return WhereOp(cond, node_A, node_B, ctx=ctx)


def addbyconst_op(node: Op, const_val: float, ctx: Ctx = None) -> Op:
    return ScaleShiftOp(node, shift=number("const_val", const_val), ctx=ctx)


def mul_byconst_op(node_A: Op, const_val: float, ctx: Ctx = None) -> Op:
    return ScaleShiftOp(node_A, scale=number("const_val", const_val), ctx=ctx)


def minus_byconst_op(node: Op, const_val: float, ctx: Ctx = None) -> Op:
    """const_val - node."""
    return ScaleShiftOp(node, scale=-1.0, shift=number("const_val", const_val), ctx=ctx)


def div_const_op(const_val: float, node_A: Op, ctx: Ctx = None) -> Op:
    """const_val / node_A."""
    return DivConstOp(node_A, numerator=number("const_val", const_val), ctx=ctx)


def opposite_op(node: Op, ctx: Ctx = None) -> Op:
    return ScaleShiftOp(node, scale=-1.0, ctx=ctx)
