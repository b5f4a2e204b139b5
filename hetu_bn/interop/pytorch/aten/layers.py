"""ATen's convolutions, norms, attention, resizing and matrix products."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT32, FLOATS
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import VariableOp
from hetu_bn.interop.pytorch.aten.rules import Rule, WithResults, along_axis, batched, scaled
from hetu_bn.ops.base.arguments import require
from hetu_bn.ops.base.basic import stop_gradient_op
from hetu_bn.ops.math import functions as arithmetic
from hetu_bn.ops.math.arithmetic import where_op
from hetu_bn.ops.math.functions import linear, product
from hetu_bn.ops.nn import activations
from hetu_bn.ops.nn import functions as layers
from hetu_bn.ops.nn.convolution import conv_transpose_op
from hetu_bn.ops.nn.losses import log_softmax_op, one_hot_op, softmax_op
from hetu_bn.ops.nn.resize import Method, ResampleOp, interpolate_op
from hetu_bn.ops.nn.window import make_window
from hetu_bn.ops.norm import normalization
from hetu_bn.ops.norm.batch_norm.functions import batch_normalization_op
from hetu_bn.ops.norm.group_norm import group_normalization_op
from hetu_bn.ops.shape import functions as shapes
from hetu_bn.ops.shape.functions import rank_of
from hetu_bn.ops.shape.indexing import embedding_lookup_op

_ONLY_FLOATS = "integers would be rounded in another way; cast them to a float type"


def _conv(x: Op, weight: Op, bias: Any, stride: Any, padding: Any, gaps: Any, groups: int) -> Op:
    require(x.dtype in FLOATS, _ONLY_FLOATS)
    return layers.convolution(x, weight, bias, make_window(padding, stride, gaps), groups)


def _conv_transpose(
    x: Op, weight: Op, bias: Any, stride: Any, padding: Any, extra: Any, groups: int, gaps: Any
) -> Op:
    require(x.dtype in FLOATS, _ONLY_FLOATS)
    window = {"stride": stride, "padding": padding, "output_padding": extra, "dilation": gaps}
    return conv_transpose_op(x, weight, bias, groups=groups, **window)


def _convolution(x: Op, weight: Op, bias: Any, *settings: Any) -> Op:
    stride, padding, gaps, transposed, extra, groups = settings[:6]
    if transposed:
        return _conv_transpose(x, weight, bias, stride, padding, extra, groups, gaps)
    return _conv(x, weight, bias, stride, padding, gaps, groups)


def _batch_norm(x: Op, scale: Any, bias: Any, mean: Any, var: Any, *settings: Any) -> Op:
    training, momentum, eps, options = settings  # the importer adds the last
    if mean is None:
        return normalization.with_batch_statistics(x, scale, bias, eps)
    if isinstance(mean, VariableOp) and isinstance(var, VariableOp):
        stored = {"running_mean": mean, "running_var": var, "momentum": momentum, **options}
        return batch_normalization_op(x, scale, bias, eps=eps, training=training, **stored)
    require(training is False, "the running statistics must be buffers in the state_dict")
    return normalization.with_statistics(x, mean, var, scale, bias, eps)


def _trailing(shape: Sequence[int]) -> range:
    return range(-len(shape), 0)


def _rms_norm(x: Op, shape: Sequence[int], scale: Any, eps: float | None) -> Op:
    tiny = 2.0**-52 if x.dtype == np.float64 else 2.0**-23
    return normalization.rms_norm(x, _trailing(shape), scale, tiny if eps is None else eps)


def _weight_norm(v: Op, g: Op, dim: int) -> Op:
    """A `dim` of -1 stands for none, and any other negative one counts from the end."""
    axes = [axis for axis in range(rank_of(v)) if dim == -1 or axis != dim % rank_of(v)]
    return v * (g / arithmetic.norm(v, 2, axes, dim != -1))


def _dropout(x: Op, p: float, training: bool | None, shared_axes: Sequence[int] = ()) -> Op:
    if training is False or not p:
        return x
    return layers.dropout(x, p, shared_axes, always=bool(training))


def _attention(
    q: Op, k: Op, v: Op, mask: Any, p: float, causal: bool, scale: Any, grouped: bool
) -> Op:
    if grouped:
        heads = shapes.fixed_size(q, -3)
        k, v = (shapes.interleaved(x, heads // shapes.fixed_size(x, -3), -3) for x in (k, v))
    scale = shapes.fixed_size(q, -1) ** -0.5 if scale is None else scale
    return layers.attention(q, k, v, mask, p, causal, scale)


def _embedding(table: Op, index: Op, padding_index: int, by_frequency: bool, _: bool) -> Op:
    require(not by_frequency, "scale_grad_by_freq is not supported")
    rows = embedding_lookup_op(table, index)
    if padding_index < 0:
        return rows
    return where_op((index == padding_index)[..., None], stop_gradient_op(rows), rows)


def _upsample(mode: str) -> Rule:
    def rule(x: Op, size: Any, *settings: Any) -> Op:
        *align_corners, factors = settings
        require(mode == "nearest" or x.dtype in FLOATS, _ONLY_FLOATS)
        if size and shapes.is_free(size):
            size = shapes.filled([1, 1, *size], 0, x.dtype)  # a node whose shape tells it
        return interpolate_op(x, size, factors, mode, any(align_corners))

    return rule


def _resample(**method: Any) -> Rule:
    def rule(x: Op, size: Any, *settings: Any) -> Op:
        *align_corners, factors = settings
        require("mode" not in method or x.dtype in FLOATS, _ONLY_FLOATS)
        require(not any(align_corners), "align_corners does not go with antialias")
        axes, how = tuple(range(2, rank_of(x))), Method(exclude_outside=1, **method)
        return ResampleOp.of(size or factors, x, along=axes, by_factors=not size, method=how)

    return rule


def _safe_softmax(x: Op, axis: int) -> Op:
    """Zeros where all are -inf."""
    is_blind, zero = x.max(axis, True) == -math.inf, shapes.scalar(0, x.dtype)
    return where_op(is_blind, zero, softmax_op(where_op(is_blind, zero, x), axis=axis))


def _add_product(c: Op, a: Op, b: Op, beta: float, alpha: float) -> Any:
    if alpha != 1 and a.dtype == np.float16:  # the product may overflow before it is scaled
        a, b = (shapes.as_type(x, FLOAT32) for x in (a, b))
    y = scaled(product(a, b), alpha)
    return y + scaled(c, beta) if beta else y


RULES: dict[str, Rule | WithResults] = {
    **{f"conv{n}d": batched(_conv, n) for n in (1, 2, 3)},
    **{f"conv_transpose{n}d": batched(_conv_transpose, n) for n in (1, 2, 3)},
    "convolution _convolution": _convolution,
    "linear": lambda x, w, b: (
        linear(x, w, b, True) if rank_of(w) == 2 else product(x, w) + (0 if b is None else b)
    ),
    "matmul mm bmm mv dot vdot": product,
    "addmm baddbmm addmv": _add_product,
    "batch_norm": _batch_norm,
    "layer_norm": lambda x, shape, *rest: normalization.layer_norm(x, _trailing(shape), *rest),
    "rms_norm": _rms_norm,
    "group_norm": group_normalization_op,
    "native_group_norm": lambda x, w, b, n, c, area, groups, eps: [
        group_normalization_op(x, groups, w, b, eps)
    ],
    "instance_norm": lambda x, scale, bias, *rest: normalization.instance_norm(
        x, scale, bias, rest[-1]
    ),
    "_weight_norm": _weight_norm,
    "prelu": activations.prelu_op,
    "softmax _softmax": along_axis(lambda x, axis, *_: softmax_op(x, axis=axis)),
    "_safe_softmax": along_axis(_safe_softmax),
    "log_softmax _log_softmax": along_axis(lambda x, axis, *_: log_softmax_op(x, axis=axis)),
    "dropout": _dropout,
    "feature_dropout": lambda x, p, training: _dropout(x, p, training, range(2, rank_of(x))),
    "scaled_dot_product_attention": _attention,
    "_scaled_dot_product_flash_attention_for_cpu": lambda q, k, v, p, causal, mask, scale: [
        _attention(q, k, v, mask, p, causal, scale, grouped=True)
    ],
    "embedding": _embedding,
    "one_hot": one_hot_op,
    "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": _upsample("nearest"),
    "upsample_linear1d.vec": _upsample("linear"),
    "upsample_bilinear2d.vec": _upsample("bilinear"),
    "upsample_trilinear3d.vec": _upsample("trilinear"),
    "upsample_bicubic2d.vec": _upsample("bicubic"),
    **{
        f"_upsample_nearest_exact{n}d.vec": _resample(nearest_mode="round_prefer_ceil")
        for n in (1, 2, 3)
    },
    "_upsample_bilinear2d_aa.vec": _resample(mode="linear", antialias=1),
    "_upsample_bicubic2d_aa.vec": _resample(mode="cubic", antialias=1, cubic_coeff_a=-0.5),
}
