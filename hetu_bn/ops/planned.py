"""Ops that only the planner makes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.dtypes import Array, DType
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.shapes import Shape
from hetu_bn.kernels.ir import Expr
from hetu_bn.ops.described import DescribedOp


class PlannedOp(Builtin):
    """It has no input nodes: the step that holds it says what it reads and writes."""

    def output_dtypes(self) -> tuple[DType, ...]:
        return ()

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return ()


class ReorderOp(PlannedOp):
    """A copy, usually into another layout."""

    def evaluate(self, out: Array, x: Array) -> None:
        out[...] = x


class TransferOp(PlannedOp):
    """A copy of a plain array to another device."""


class RoundOp(PlannedOp, DescribedOp):
    """Rounds to the nearest value of the type `to`, but stores it in the input's own type."""

    to: DType

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return [inputs[0].astype(self.to.name)]


class FoldBatchNormOp(PlannedOp):
    """The filter and bias of a convolution that has a frozen batch norm folded in."""

    eps: float
    filter_outputs: tuple[int, int]  # as `ConvolutionLayer.filter_outputs` gives them

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        given = self.by_role(inputs)
        weight = given.pop("weight")
        vectors = {role: value.astype(np.float64).ravel() for role, value in given.items()}
        gain = vectors.get("scale", 1) / np.sqrt(vectors["var"] + self.eps)
        axis, groups = self.filter_outputs
        grouped = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:])
        spread = [size if i in (0, axis + 1) else 1 for i, size in enumerate(grouped.shape)]
        outputs[0][...] = (grouped * gain.reshape(spread)).reshape(weight.shape)
        shifted = vectors.get("conv_bias", 0) - vectors["mean"]
        outputs[1][...] = shifted * gain + vectors.get("bias", 0)
