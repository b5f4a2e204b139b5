"""Softmax and the cross-entropies."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import ClassVar

import numpy as np

from hetu_bn.core.dtypes import FLOAT32, Array, DType, floating
from hetu_bn.core.errors import LabelError, ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.autodiff import pull_back_through
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.kernels import losses
from hetu_bn.kernels.ir import Expr, arithmetic_type, real_type
from hetu_bn.ops.base.arguments import bad_argument, integer
from hetu_bn.ops.base.basic import zeroslike_op
from hetu_bn.ops.base.described import DescribedOp, Domain
from hetu_bn.ops.math.arithmetic import where_op
from hetu_bn.ops.math.reduction import reduce_sum_op
from hetu_bn.ops.math.unary import exp_op, sigmoid_op
from hetu_bn.ops.shape.reshaping import AppendAxisOp, move_axis


def _row_sums(node: Op) -> Op:
    return reduce_sum_op(node, -1, keepdims=True)


class _OverClasses(DescribedOp):
    leads = reduces = True
    formula: ClassVar[Callable[..., Expr]]

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(self.inputs[0].dtype),)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        logits = input_shapes[0]
        if not logits or logits[-1] < 1:
            raise ShapeError(f"the logits must end in an axis of classes, got shape {logits}")
        return logits

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        return Domain(inputs[0], (len(inputs[0]) - 1,), inputs, outputs)

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        return [type(self).formula(*(x.astype(real_type(x.dtype)) for x in inputs))]


class SoftmaxOp(_OverClasses):
    """The softmax over the last axis."""

    formula = losses.softmax

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [self * (output_grad - _row_sums(output_grad * self))]


class LogSoftmaxOp(_OverClasses):
    """The logarithm of the softmax over the last axis."""

    formula = losses.log_softmax

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [output_grad - exp_op(self) * _row_sums(output_grad)]


class SoftmaxCrossEntropyOp(_OverClasses):
    """One loss for each row. Inputs: the logits, and labels of the same shape."""

    formula = losses.cross_entropy

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        logits, labels = super().infer_shape(input_shapes), input_shapes[1]
        if labels != logits:
            raise ShapeError(
                f"the labels must have the logits' shape {logits}, got {labels}; "
                "class indices go to softmaxcrossentropy_sparse_op"
            )
        return logits[:-1] or (1,)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        logits, labels = self.inputs
        grad = AppendAxisOp(output_grad, logits)
        return [SoftmaxCrossEntropyGradientOp(logits, labels, grad), -grad * log_softmax_op(logits)]

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        return super().domain(inputs, [(*inputs[0][:-1], 1)])


class SoftmaxCrossEntropyGradientOp(_OverClasses):
    """The gradient of the logits. Inputs: the logits, the labels, and each loss's gradient."""

    formula = losses.cross_entropy_gradient

    def pullback(self, grads: Sequence[Op | None], wanted: Sequence[bool]) -> Sequence[Op | None]:
        def plain(inputs: list[Op]) -> list[Op]:
            logits, labels, grad = inputs
            weight = _row_sums(labels)
            # An ignored row may hold anything, such as no finite logit.
            undefined = (weight == 0) & ~(_row_sums(softmax_op(logits)) > 0)
            usable = where_op(undefined, zeroslike_op(logits), logits)
            return [(softmax_op(usable) * weight - labels) * grad]

        return pull_back_through(plain, self.inputs, grads, wanted)


class OneHotOp(Builtin):
    """Class indices as rows of zeros with a single 1."""

    element_type = FLOAT32
    num_classes: int
    ignored_index: int | None = None

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        return (*input_shapes[0], self.num_classes)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [None] * len(self.inputs)

    def bad_label(self, label: float, classes: int) -> LabelError:
        """The error that names this label."""
        return self.error(
            LabelError, f"labels must be integers from 0 to {classes - 1}, got {label:g}"
        )

    def check(self, labels: Array, classes: int) -> None:
        """Raises LabelError unless each label is a class, or the ignored index."""
        values = labels.astype(np.float64)
        valid = (values >= 0) & (values < classes) & (values == np.floor(values))
        if self.ignored_index is not None:
            valid |= values == self.ignored_index
        if not valid.all():
            raise self.bad_label(float(values[~valid][0]), classes)

    def encode(self, out: Array, labels: Array) -> None:
        """Fills `out` without checking. A bad label gives a row of zeros."""
        labels = labels.reshape(*out.shape[:-1], 1)
        hits = labels == np.arange(out.shape[-1], like=labels)
        if self.ignored_index is not None and self.ignored_index >= 0:
            hits &= labels != np.int64(self.ignored_index)
        out[...] = hits

    def evaluate(self, out: Array, labels: Array) -> None:
        self.check(labels, out.shape[-1])
        self.encode(out, labels)


class SparseLabelsOp(OneHotOp):
    """Class indices, one-hot in the shape and type of the logits. An ignored index gives zeros."""

    shape_inputs = (1,)

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(self.inputs[1].dtype),)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        labels, logits = input_shapes
        rows = logits[:-1]
        if labels not in (rows, (*rows, 1)) and (rows or math.prod(labels) != 1):
            raise ShapeError(f"the labels must have shape {rows} for logits {logits}, got {labels}")
        return logits


class BinaryCrossEntropyWithLogitsOp(DescribedOp):
    """One loss for each element. Inputs: the logits and the targets."""

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(self.inputs[0].dtype),)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        logits, targets = input_shapes
        if logits != targets:
            raise ShapeError(f"targets must have the logits' shape {logits}, got {targets}")
        return logits

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        logits, targets = self.inputs
        return [output_grad * (sigmoid_op(logits) - targets), -output_grad * logits]

    def describe(self, inputs: Sequence[Expr], dtype: str, size: int) -> Sequence[Expr]:
        logits, targets = (x.astype(arithmetic_type(dtype)) for x in inputs)
        return [losses.binary_cross_entropy(logits, targets)]


def _along(kind: type[_OverClasses], node: Op, axis: int, ctx: Ctx) -> Op:
    """The kernels work on the last axis. Moving another one there is a view, and costs nothing."""
    if isinstance(ctx, numbers.Integral):
        raise bad_argument("ctx", f"a device (for the axis, write axis={ctx})", ctx, True)
    axis = integer("axis", axis)
    return move_axis(kind(move_axis(node, axis, -1, ctx), ctx=ctx), -1, axis, ctx)


def softmax_op(node: Op, ctx: Ctx = None, *, axis: int = -1) -> Op:
    """exp(x), scaled to sum to 1 along `axis`. Large inputs do not overflow.

    >>> ht.Executor([ht.softmax_op(ht.Variable("x", [[0, 1000]]), axis=1)]).run()[0].asnumpy()
    array([[0., 1.]], dtype=float32)
    """
    return _along(SoftmaxOp, node, axis, ctx)


def log_softmax_op(node: Op, ctx: Ctx = None, *, axis: int = -1) -> Op:
    """The logarithm of `softmax_op`, which stays accurate where that rounds to 0 or 1."""
    return _along(LogSoftmaxOp, node, axis, ctx)


def one_hot_op(node: Op, num_classes: int, ctx: Ctx = None) -> Op:
    """Class indices as float32 rows of `num_classes` zeros with a single 1, on a new last axis.

    The indices may be floats. One that is no class raises `LabelError` when it is run.
    """
    return OneHotOp(node, num_classes=integer("num_classes", num_classes, 1), ctx=ctx)


def softmaxcrossentropy_op(node_A: Op, node_B: Op, use_cudnn: bool = True, ctx: Ctx = None) -> Op:
    """The cross-entropy of logits A and probabilities B, both (..., classes): one loss per sample.

    `use_cudnn` is there for Hetu's scripts, and changes nothing.
    """
    return SoftmaxCrossEntropyOp(node_A, node_B, ctx=ctx)


def softmaxcrossentropy_sparse_op(
    node_A: Op, node_B: Op, ignored_index: int = -1, ctx: Ctx = None
) -> Op:
    """The cross-entropy of logits A (..., classes) and class indices B (...): one loss per sample.

    The indices may be floats. A sample whose index is `ignored_index` has the loss 0, and any
    other index that is no class raises `LabelError` when it is run.
    """
    ignored = integer("ignored_index", ignored_index)
    labels = SparseLabelsOp(node_B, node_A, ignored_index=ignored, ctx=ctx)
    return SoftmaxCrossEntropyOp(node_A, labels, ctx=ctx)


def binarycrossentropywithlogits_op(inputs: Op, targets: Op, ctx: Ctx = None) -> Op:
    """The cross-entropy of `sigmoid(inputs)` and `targets` of the same shape, for each element."""
    return BinaryCrossEntropyWithLogitsOp(inputs, targets, ctx=ctx)
