"""The layers that Hetu's scripts need beyond the core."""

from collections.abc import Iterable

import numpy as np

from hetu_bn.core.placement import Ctx, context, get_current_context
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes
from hetu_bn.interop.hetu.ops import binarycrossentropy_op
from hetu_bn.layers.base import BaseLayer, Layer
from hetu_bn.layers.simple import DropOut, Sequence
from hetu_bn.ops.base.arguments import bad_argument, choice, flag, integer, integers, number
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.base.constants import as_node
from hetu_bn.ops.math.arithmetic import sum_op, where_op
from hetu_bn.ops.math.matmul import batch_matmul_op
from hetu_bn.ops.math.reduction import broadcastto_op, reduce_mean_op, reduce_sum_op
from hetu_bn.ops.math.unary import abs_op
from hetu_bn.ops.nn import losses
from hetu_bn.ops.nn.activations import mish_op
from hetu_bn.ops.nn.cross_entropy import REDUCTIONS
from hetu_bn.ops.shape.reshaping import MatchTargetOp
from hetu_bn.ops.shape.slicing import concatenate_op, slice_op


class MultiHeadAttention(BaseLayer):
    """Scaled dot-product attention in several heads. It has no projections, and so no variables.

    Call it with a query, a key and a value, each (batch * sequence_length, hidden_size), which is
    also the result's shape. A fourth argument, such as (batch, 1, 1, sequence_length), is added to
    the scores (batch, num_heads, sequence_length, sequence_length).

    Args:
        dropout_rate: The share of the attention weights that training drops.
        causal_mask: True gives later positions a weight of exactly 0.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        sequence_length: int,
        dropout_rate: float = 0.0,
        causal_mask: bool = False,
        ctx: Ctx = None,
    ) -> None:
        self.hidden_size = integer("hidden_size", hidden_size, 1)
        self.num_heads = integer("num_heads", num_heads, 1)
        if self.hidden_size % self.num_heads:
            raise bad_argument("num_heads", f"a divisor of hidden_size={hidden_size}", num_heads)
        self.sequence_length = integer("sequence_length", sequence_length, 1)
        self.dropout = DropOut(number("dropout_rate", dropout_rate, 0, 1))
        self.causal_mask, self.ctx = flag("causal_mask", causal_mask), ctx

    def __call__(self, query: Op, key: Op, value: Op, ori_attention_mask: Op | None = None) -> Op:
        length, width = self.sequence_length, self.hidden_size // self.num_heads
        with context(self.ctx or get_current_context()):
            q, k, v = (
                node.reshape(-1, length, self.num_heads, width).transpose(0, 2, 1, 3)
                for node in as_nodes([query, key, value], "query, key and value")
            )
            scores = batch_matmul_op(q * width**-0.5, k, trans_B=True)
            if ori_attention_mask is not None:
                scores += broadcastto_op(ori_attention_mask, scores)
            weights = (
                _causal_softmax(scores, length) if self.causal_mask else losses.softmax_op(scores)
            )
            mixed = self.dropout(weights) @ v
            return mixed.transpose(0, 2, 1, 3).reshape(-1, self.hidden_size)


def _causal_softmax(scores: Op, length: int) -> Op:
    seen = ConstantOp(value=np.tri(length, dtype=bool))
    # Finite, so that `check_numerics` passes. Another mask may have made the earlier scores lower
    # still, so the weights of later positions are also multiplied by 0.
    lowest = -65504.0 if scores.dtype == np.float16 else -3e38
    return losses.softmax_op(where_op(seen, scores, as_node(lowest, scores))) * seen


class Mish(BaseLayer):
    """`mish_op` as a layer."""

    def __call__(self, x: Op) -> Op:
        return mish_op(x)


class Slice(BaseLayer):
    """`slice_op` as a layer."""

    def __init__(self, begin: Iterable[int], size: Iterable[int]) -> None:
        self.begin, self.size = integers("begin", begin, 0), integers("size", size, -1)

    def __call__(self, x: Op) -> Op:
        return slice_op(x, self.begin, self.size)


class Concatenate(BaseLayer):
    """Joins the nodes that it is called with, one by one or as a list, along `axis`."""

    def __init__(self, axis: int) -> None:
        self.axis = integer("axis", axis)

    def __call__(self, *nodes: Op | list[Op]) -> Op:
        flat = [node for each in nodes for node in as_nodes(each, "the inputs")]
        return concatenate_op(flat, self.axis)


class _Branches(BaseLayer):
    def __init__(self, layers: Iterable[Layer]) -> None:
        self.layers = Sequence(*layers).layers if isinstance(layers, Iterable) else ()
        if not self.layers:
            raise bad_argument("layers", "a list of one layer or more", layers)


class ConcatenateLayers(_Branches):
    """Applies each layer to the input, and joins the results along `axis`."""

    def __init__(self, layers: Iterable[Layer], axis: int = 0) -> None:
        super().__init__(layers)
        self.axis = integer("axis", axis)

    def __call__(self, x: Op) -> Op:
        return concatenate_op([layer(x) for layer in self.layers], self.axis)


class SumLayers(_Branches):
    """Applies each layer to the input, or to its own entry of a list, and adds up the results."""

    def __call__(self, x: Op | list[Op]) -> Op:
        inputs = x if isinstance(x, list | tuple) else [x] * len(self.layers)
        if len(inputs) != len(self.layers):
            raise bad_argument("x", f"a node, or one for each of {len(self.layers)} layers", x)
        return sum_op([layer(each) for layer, each in zip(self.layers, inputs, strict=True)])


class BatchSplitOnlyLayer(Sequence):
    """Calls `sequence`. In Hetu it also guides model parallelism, which hetu_bn does not have."""

    def __init__(self, sequence: Layer, ctx: Ctx = None) -> None:
        super().__init__(sequence)
        self.sequence, self.ctx = sequence, ctx

    def __call__(self, x: Op) -> Op:
        with context(self.ctx or get_current_context()):
            return self.sequence(x)


class ReserveSplitLayer(BatchSplitOnlyLayer):
    """The same as `BatchSplitOnlyLayer`."""


class _Loss(BaseLayer):
    def __init__(self, reduction: str | None = "mean") -> None:
        self.reduction = None if reduction is None else choice("reduction", reduction, REDUCTIONS)

    def _losses(self, inputs: Op, targets: Op) -> Op:
        raise NotImplementedError

    def __call__(self, inputs: Op, targets: Op) -> Op:
        each = self._losses(inputs, targets)
        if self.reduction in ("none", None):
            return each
        return (reduce_mean_op if self.reduction == "mean" else reduce_sum_op)(each, 0)


class MSELoss(_Loss):
    """The squared difference of the inputs and the targets that it is called with.

    As for each loss layer, `reduction` is "mean" or "sum" over axis 0 alone, or "none".
    """

    def _losses(self, inputs: Op, targets: Op) -> Op:
        return (inputs - MatchTargetOp(targets, inputs)) ** 2


class MAELoss(_Loss):
    """Like `MSELoss`, for the absolute difference."""

    def _losses(self, inputs: Op, targets: Op) -> Op:
        return abs_op(inputs - MatchTargetOp(targets, inputs))


class BCELoss(_Loss):
    """Like `MSELoss`, for `binarycrossentropy_op`."""

    def _losses(self, inputs: Op, targets: Op) -> Op:
        return binarycrossentropy_op(inputs, targets)


class BCEWithLogitsLoss(_Loss):
    """Like `MSELoss`, for `binarycrossentropywithlogits_op`."""

    def _losses(self, inputs: Op, targets: Op) -> Op:
        return losses.binarycrossentropywithlogits_op(inputs, MatchTargetOp(targets, inputs))


class SoftmaxCrossEntropyLoss(_Loss):
    """Like `MSELoss`, for logits. The targets are class indices if `sparse`, else probabilities."""

    def __init__(self, reduction: str | None = "mean", sparse: bool = True) -> None:
        super().__init__(reduction)
        self.sparse = flag("sparse", sparse)

    def _losses(self, inputs: Op, targets: Op) -> Op:
        if self.sparse:
            return losses.softmaxcrossentropy_sparse_op(inputs, targets)
        return losses.softmaxcrossentropy_op(inputs, targets)
