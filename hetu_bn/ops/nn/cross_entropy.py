"""PyTorch's cross-entropy, written in the loss kernels."""

from collections.abc import Sequence
from typing import Any

from hetu_bn.core.dtypes import DType, floating, widened
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.ops.base.arguments import choice, integer, number
from hetu_bn.ops.base.basic import oneslike_op, stop_gradient_op
from hetu_bn.ops.base.composite import CompositeOp
from hetu_bn.ops.base.constants import as_node
from hetu_bn.ops.math.arithmetic import where_op
from hetu_bn.ops.nn.losses import SoftmaxCrossEntropyOp, SparseLabelsOp
from hetu_bn.ops.shape.reshaping import move_axis

REDUCTIONS = "mean", "sum", "none"


class CrossEntropyOp(CompositeOp):
    """Inputs: logits, target and, optionally, the weights of the classes."""

    label_smoothing: float
    ignore_index: int
    reduction: str

    def output_dtypes(self) -> tuple[DType, ...]:
        return (floating(self.inputs[0].dtype),)

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        logits, target, *weight = input_shapes
        axis = min(len(logits) - 1, 1)
        if not logits or logits[axis] < 1:
            raise ShapeError(f"the logits must have shape (N, classes, ...), got {logits}")
        samples = logits[:axis] + logits[axis + 1 :]
        if target not in (samples, logits):
            raise ShapeError(
                f"the target must have shape {samples} for class indices, "
                f"or {logits} for probabilities, got {target}"
            )
        if weight and weight[0] != (logits[axis],):
            raise ShapeError(f"weight must have shape {(logits[axis],)}, got {weight[0]}")
        return samples if self.reduction == "none" else ()

    def resolve(self, input_shapes: Sequence[Shape], shape: Shape, training: bool) -> Op:
        # In half precision, the sum and the count of many losses would overflow.
        return self._loss(input_shapes, widened(self.dtype)).astype(self.dtype)

    def _loss(self, input_shapes: Sequence[Shape], dtype: DType) -> Op:
        (logits, target, *weight), rank = self.inputs, len(input_shapes[0])
        axis, has_indices = 1 if rank > 2 else -1, len(input_shapes[1]) < rank
        logits = move_axis(logits.astype(dtype), axis, -1)
        if has_indices:
            labels: Op = SparseLabelsOp(
                target, logits, ignored_index=self.ignore_index, name=self.name
            )
        else:
            labels = move_axis(target.astype(dtype), axis, -1)

        def weighted(values: Op) -> Op:
            return values * weight[0].astype(dtype) if weight else values

        smoothed, share = labels, self.label_smoothing
        if share:
            counts = labels.sum(-1, keepdims=True) if has_indices else 1  # 0 if it is ignored
            ones = oneslike_op(labels)
            smoothed = labels * (1 - share) + counts * share / ones.sum(-1, keepdims=True)
        losses = SoftmaxCrossEntropyOp(logits, weighted(smoothed), name=self.name)
        if self.reduction == "none":
            return losses if rank > 1 else losses.reshape(())
        if self.reduction == "sum":
            return losses.sum()
        if not has_indices:
            return losses.mean()
        # With every sample ignored the mean is NaN, but it must not spoil the gradient.
        count = weighted(labels).sum()
        mean = losses.sum() / where_op(count, count, oneslike_op(count))
        return mean + stop_gradient_op(count / count - 1)


def cross_entropy_op(
    logits: Op,
    target: Op,
    *,
    weight: Any = None,
    label_smoothing: float = 0.0,
    ignore_index: int = -100,
    reduction: str = "mean",
    ctx: Ctx = None,
) -> Op:
    """The cross-entropy of `softmax(logits)` and a target, as PyTorch's `cross_entropy` gives it.

    Args:
        logits: (N, classes, ...), or (classes,) for one sample.
        target: Class indices (N, ...), or probabilities in the shape of the logits. Indices may be
            floats. One that is no class raises `LabelError` when it is run.
        weight: A factor for each class, as a node or an array.
        label_smoothing: The share of each target that is spread evenly over all classes.
        ignore_index: Samples with this index have no loss, and do not count in the mean.
        reduction: "mean" or "sum" for shape (), or "none" for (N, ...). For indices, the mean
            divides by the total weight of the samples' classes, and is NaN if that is 0.

    >>> logits, labels = ht.Variable("logits", np.zeros((3, 2))), ht.placeholder_op("labels")
    >>> loss = ht.cross_entropy_op(logits, labels)
    >>> f"{ht.Executor([loss]).run(feed_dict={labels: [0, 1, -100]})[0]:.3f}"
    '0.693'
    """
    (logits,) = as_nodes([logits], "logits")
    return CrossEntropyOp(
        logits,
        target,
        *([] if weight is None else [as_node(weight, logits.astype(widened(logits.dtype)))]),
        label_smoothing=number("label_smoothing", label_smoothing, 0, 1),
        ignore_index=integer("ignore_index", ignore_index),
        reduction=choice("reduction", reduction, REDUCTIONS),
        ctx=ctx,
    )
