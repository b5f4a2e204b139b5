"""Each of our ops in ONNX's. A rule emits nodes and returns the name of its result."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx import numpy_helper

from hetu_bn.core.dtypes import FLOAT32, FLOAT64, INT64, widened
from hetu_bn.graph.node import Op
from hetu_bn.onnx import export_indexing, export_sized, export_windows
from hetu_bn.onnx.export_elementwise import elementwise
from hetu_bn.onnx.writer import Writer
from hetu_bn.ops.base import basic, structure, views
from hetu_bn.ops.base.composite import CompositeGradientOp, CompositeOp
from hetu_bn.ops.elementwise import ElementwiseOp
from hetu_bn.ops.math import arithmetic, matmul, reduction, unary
from hetu_bn.ops.math.cumulative import CumSumOp
from hetu_bn.ops.math.product import ReduceMulOp
from hetu_bn.ops.nn import activations, losses
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormOp
from hetu_bn.ops.norm.group_norm import GroupNormOp
from hetu_bn.ops.norm.normalization import NormalizeOp
from hetu_bn.ops.shape import reshaping, slicing
from hetu_bn.ops.shape.flatten import FlattenOp
from hetu_bn.ops.state import sampling

OPSET = 20

Rule = Callable[[Writer, Any], str]


def _same_as(op_type: str) -> Rule:
    return lambda w, node: w.emit(op_type, *w.operands(node))


def _operand(w: Writer, node: Op) -> str:
    return w.operands(node)[0]


def _scale_shift(w: Writer, node: Any) -> str:
    x = _operand(w, node)
    if node.scale != 1:
        x = w.emit("Mul", x, w.constant(node.scale, node.dtype))
    return w.emit("Add", x, w.constant(node.shift, node.dtype)) if node.shift else x


def _power(w: Writer, node: Any) -> str:
    return w.emit("Pow", _operand(w, node), w.constant(node.p, node.dtype))


def _clip(w: Writer, node: Op, *limits: float) -> str:
    return w.emit("Clip", _operand(w, node), *(w.constant(limit, node.dtype) for limit in limits))


def _silu(w: Writer, node: Op) -> str:
    x = _operand(w, node)
    return w.emit("Mul", x, w.emit("Sigmoid", x))


def _fill(w: Writer, node: basic.FillOp | basic.FullOp) -> str:
    value = numpy_helper.from_array(np.full(1, node.value, node.dtype))
    shape = w.shape_of(node.inputs[0]) if node.inputs else w.constant(w.shapes[node])
    return w.emit("ConstantOfShape", shape, value=value)


def _sample(w: Writer, node: sampling.SampleOp) -> str:
    """The runtime draws numbers of its own."""
    shape = w.shape_of(node.inputs[1]) if node.inputs[1:] else w.constant(node.size)
    like = w.emit("ConstantOfShape", shape, value=numpy_helper.from_array(np.zeros(1)))
    a, b = node.settings
    is_normal = node.distribution == "normal"
    unit = w.emit("RandomNormalLike" if is_normal else "RandomUniformLike", like)
    values = w.emit("Mul", unit, w.constant(b if is_normal else b - a, FLOAT64))
    if node.distribution == "randint":
        return w.emit("Add", w.cast(values, FLOAT64, INT64), w.constant(a))
    return w.cast(w.emit("Add", values, w.constant(a, FLOAT64)), FLOAT64, node.dtype)


def _reshape_like(w: Writer, node: Op) -> str:
    return w.emit("Reshape", _operand(w, node), w.shape_of(node.inputs[1]), allowzero=1)


def _flatten(w: Writer, node: FlattenOp) -> str:
    (x,) = node.inputs
    start, stop = node.span(w.rank(x))
    if (start, stop) == (1, w.rank(x)):
        return w.emit("Flatten", _operand(w, node), axis=1)
    joined = w.emit("ReduceProd", w.shape_of(x, start=start, end=stop))
    shape = w.emit("Concat", w.shape_of(x, end=start), joined, w.shape_of(x, start=stop), axis=0)
    return w.emit("Reshape", _operand(w, node), shape, allowzero=1)


def _broadcast(w: Writer, node: Op) -> str:
    return w.emit("Expand", _operand(w, node), w.shape_of(node.inputs[1]))


def _matmul(w: Writer, node: matmul.BatchMatMulOp) -> str:
    a, b, *bias = w.operands(node)
    ranks = [w.rank(source) for source in node.inputs[:2]]
    if ranks == [2, 2] and node.dtype.kind not in "iu":
        return w.emit("Gemm", a, b, *bias, transA=int(node.trans_A), transB=int(node.trans_B))
    a, b = (
        w.emit("Transpose", name, perm=[*range(rank - 2), rank - 1, rank - 2]) if flip else name
        for name, rank, flip in zip((a, b), ranks, (node.trans_A, node.trans_B), strict=True)
    )
    product = w.emit("MatMul", a, b)
    return w.emit("Add", product, *bias) if bias else product


def _batch_norm(w: Writer, node: BatchNormOp) -> str:
    assert node.layer is not None
    given, rank, wide = node.layer.given, w.rank(node.inputs[0]), widened(node.dtype)
    channels = math.prod(w.shapes[given["mean"]])

    def vector(role: str) -> str:
        if role not in given:
            return w.constant(np.full(channels, role == "scale"), wide)
        name = w.value(given[role], wide)
        return name if w.rank(given[role]) == 1 else w.reshape(name, (-1,))

    x = w.value(given["x"], wide)
    channels_last = node.settings.axis % rank != 1
    if channels_last:
        x = w.emit("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)])
    attributes: dict[str, float] = {"epsilon": node.eps}
    if node.momentum is not None:
        attributes["momentum"] = 1 - node.momentum  # ONNX weighs the old value
    if node.settings.training:
        attributes["training_mode"] = 1
    vectors = map(vector, ("scale", "bias", "mean", "var"))
    y = w.emit("BatchNormalization", x, *vectors, **attributes)
    if node.settings.training:
        w.nodes[-1].output.extend(w.unique(f"{y}/{role}") for role in ("mean", "var"))
    if channels_last:
        y = w.emit("Transpose", y, perm=[0, *range(2, rank), 1])
    return w.cast(y, wide, node.dtype)


def _reduce(w: Writer, node: reduction.Reduction) -> str:
    x, rank = _operand(w, node), w.rank(node.inputs[0])
    stays = node.kept_axes(rank)
    dropped, keeps = [axis for axis in stays if not stays[axis]], any(stays.values())
    if stays:
        op_type = node.op_type.removesuffix("Op").replace("Mul", "Prod")
        x = w.emit(op_type, x, w.constant(list(stays)), keepdims=int(keeps))
    if dropped and keeps:
        x = w.emit("Squeeze", x, w.constant(dropped))
    return w.reshape(x, (1,)) if rank - len(dropped) < w.rank(node) else x


def _argmax(w: Writer, node: reduction.ArgmaxOp) -> str:
    (x,) = node.inputs
    index = w.emit("ArgMax", w.names[x], axis=node.dim, keepdims=int(w.rank(x) == w.rank(node)))
    return w.cast(index, INT64, node.dtype)


def _along_axis(w: Writer, node: reshaping.AlongAxisOp) -> str:
    rank = w.rank(node)
    shape = tuple(-1 if axis == node.axis % rank else 1 for axis in range(rank))
    return w.reshape(_operand(w, node), shape)


def _slopes(w: Writer, node: activations.SlopesOp) -> str:
    rank = w.rank(node)
    return w.reshape(_operand(w, node), (-1, *[1] * rank)[:rank])


def _transpose(w: Writer, node: views.TransposeOp) -> str:
    x, perm = _operand(w, node), node.permutation(w.rank(node))
    return w.emit("Transpose", x, perm=perm) if perm else x


def _slice(w: Writer, node: slicing.SliceOp) -> str:
    spans = zip(node.begin, node.size, strict=True)
    ends = [np.iinfo(np.int64).max if size == -1 else start + size for start, size in spans]
    return w.emit("Slice", _operand(w, node), w.constant(node.begin), w.constant(ends))


def _one_hot(w: Writer, node: losses.OneHotOp) -> str:
    indices = w.value(node.inputs[0], INT64)
    return w.emit("OneHot", indices, w.constant(node.num_classes), w.constant([0, 1], FLOAT32))


def _sparse_labels(w: Writer, node: losses.SparseLabelsOp) -> str:
    labels = w.emit("Unsqueeze", w.value(node.inputs[0], INT64), w.constant([-1]))
    count = w.emit("Squeeze", w.shape_of(node.inputs[1], start=-1), w.constant([0]))
    hits = w.emit("Equal", labels, w.emit("Range", w.constant(0), count, w.constant(1)))
    counted = w.emit("Not", w.emit("Equal", labels, w.constant(node.ignored_index)))
    ones = w.cast(w.emit("And", hits, counted), np.dtype(bool), node.dtype)
    return w.emit("Reshape", ones, w.shape_of(node.inputs[1]), allowzero=1)


def _cross_entropy(w: Writer, node: losses.SoftmaxCrossEntropyOp) -> str:
    """A class whose label is 0 adds nothing, whatever its logit."""
    (logits, labels), zero = w.operands(node), w.constant(0, node.dtype)
    terms = w.emit("Mul", labels, w.emit("Neg", w.emit("LogSoftmax", logits)))
    terms = w.emit("Where", w.emit("Equal", labels, zero), zero, terms)
    return w.emit("ReduceSum", terms, w.constant([-1]), keepdims=int(w.rank(node.inputs[0]) == 1))


def _standardized(w: Writer, x: str, over: Sequence[int], eps: float) -> str:
    """Of float64 values, since the squares of any float32 fit in those."""
    axes = w.constant(over)
    centered = w.emit("Sub", x, w.emit("ReduceMean", x, axes))
    variance = w.emit("ReduceMean", w.emit("Mul", centered, centered), axes)
    deviation = w.emit("Sqrt", w.emit("Add", variance, w.constant(eps, FLOAT64)))
    return w.emit("Div", centered, deviation)


def _normalize(w: Writer, node: NormalizeOp) -> str:
    y = _standardized(w, w.value(node.inputs[0], FLOAT64), node.axes, node.eps)
    return w.cast(y, FLOAT64, node.dtype)


def _group_norm(w: Writer, node: GroupNormOp) -> str:
    x, given = node.inputs[0], node.by_role(node.inputs)
    grouped = w.emit("Reshape", w.value(x, FLOAT64), w.constant([0, node.groups, -1]))
    y = w.emit("Reshape", _standardized(w, grouped, [2], node.eps), w.shape_of(x))
    y = w.cast(y, FLOAT64, node.dtype)
    for role, op_type in ("scale", "Mul"), ("bias", "Add"):
        if role in given:
            vector = w.value(given[role], node.dtype)
            y = w.emit(op_type, y, w.reshape(vector, (-1, *[1] * (w.rank(x) - 2))))
    return y


# By exact class: a subclass may mean something else.
RULES: dict[type[Op], Rule] = {
    arithmetic.ScaleShiftOp: _scale_shift,
    structure.IdentityOp: _operand,
    basic.StopGradientOp: _operand,
    basic.CastOp: _operand,
    basic.FillOp: _fill,
    basic.FullOp: _fill,
    basic.ConstantOp: lambda w, node: w.constant(node.value, node.dtype),
    unary.LeakyReluOp: lambda w, node: w.emit("LeakyRelu", _operand(w, node), alpha=node.slope),
    activations.Relu6Op: lambda w, node: _clip(w, node, 0, 6),
    activations.HardsigmoidOp: lambda w, node: w.emit(
        "HardSigmoid", _operand(w, node), alpha=1 / 6
    ),
    activations.SiluOp: _silu,
    unary.PowerOp: _power,
    unary.ClampOp: lambda w, node: _clip(w, node, node.low, node.high),
    losses.SoftmaxOp: _same_as("Softmax"),
    losses.LogSoftmaxOp: _same_as("LogSoftmax"),
    losses.OneHotOp: _one_hot,
    losses.SparseLabelsOp: _sparse_labels,
    sampling.SampleOp: _sample,
    matmul.MatMulOp: _matmul,
    matmul.BatchMatMulOp: _matmul,
    **export_windows.RULES,
    **export_indexing.RULES,
    BatchNormOp: _batch_norm,
    NormalizeOp: _normalize,
    GroupNormOp: _group_norm,
    reduction.ReduceSumOp: _reduce,
    reduction.ReduceMeanOp: _reduce,
    reduction.ReduceMaxOp: _reduce,
    reduction.ReduceMinOp: _reduce,
    ReduceMulOp: _reduce,
    CumSumOp: lambda w, node: w.emit(
        "CumSum", _operand(w, node), w.constant(node.axis), reverse=int(node.reverse)
    ),
    reduction.BroadcastToOp: _broadcast,
    reduction.ArgmaxOp: _argmax,
    views.ReshapeOp: lambda w, node: w.reshape(_operand(w, node), node.to),
    views.ReshapeLikeOp: _reshape_like,
    FlattenOp: _flatten,
    reshaping.MatchTargetOp: _reshape_like,
    **export_sized.RULES,
    reshaping.AlongAxisOp: _along_axis,
    activations.SlopesOp: _slopes,
    views.TransposeOp: _transpose,
    reshaping.MoveAxisOp: _transpose,
    slicing.SliceOp: _slice,
    slicing.ConcatenateOp: lambda w, node: w.emit("Concat", *w.operands(node), axis=node.axis),
}
# Only as `cross_entropy_op` uses it.
_PARTS: dict[type[Op], Rule] = {
    losses.SoftmaxCrossEntropyOp: _cross_entropy,
}


def rule_for(node: Op) -> Rule:
    return RULES.get(type(node)) or _PARTS.get(type(node), elementwise)


def is_expanded(node: Op) -> bool:
    """Whether the node is written as the simpler ops that it stands for, as it has no rule."""
    return isinstance(node, CompositeOp) and not (
        node.is_linear or isinstance(node, CompositeGradientOp) or type(node) in RULES
    )


def unsupported(node: Op) -> str | None:
    """What to call the node in an error, if ONNX cannot express it."""
    if isinstance(node, BatchNormOp) and node.trains_in_runs(False):
        return "BatchNormOp with virtual_batch_size and training=True"
    if isinstance(node, BatchNormOp) and "mask" in node.roles:
        return "BatchNormOp with a mask and training=True"
    if is_expanded(node):
        return None
    if isinstance(node, structure.SelectOp) and isinstance(node.inputs[0], BatchNormOp):
        return "a batch norm's save_mean or save_var"
    return None if type(node) in RULES or isinstance(node, ElementwiseOp) else node.op_type
