"""Every built-in op on small inputs, with an independent float64 answer."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import hetu_bn as ht
from hetu_bn.core.dtypes import Array
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.ops.math.unary import ErfOp, Expm1Op, Log1pOp

# A shape stands for standard normal values.
Input = Shape | Callable[[np.random.Generator], Array]


@dataclass(frozen=True)
class Case:
    """One row of the table. `build` gets a node for each input, and `expected` a float64 array."""

    name: str
    build: Callable[..., Op]
    expected: Callable[..., Array]
    inputs: Sequence[Input]
    # The CPU back ends, beside NumPy, that have a kernel for it in float32.
    fast: tuple[str, ...] = ("numba",)
    # The inputs that have a gradient; None for all.
    wrt: tuple[int, ...] | None = None

    def arrays(self, dtype: Any) -> list[Array]:
        """The row's inputs in this type, the same on every call."""
        rng = np.random.default_rng(0)
        made = (make(rng) if callable(make) else rng.standard_normal(make) for make in self.inputs)
        return [np.asarray(array).astype(dtype) for array in made]


def _uniform(low: float, high: float, *shape: int) -> Input:
    return lambda rng: rng.uniform(low, high, shape)


def _positive(*shape: int) -> Input:
    return _uniform(0.5, 2, *shape)


def _indices(low: int, high: int, *shape: int) -> Input:
    return lambda rng: rng.permutation(np.arange(math.prod(shape)) % (high - low) + low).reshape(
        shape
    )


def _windows(x: Array, size: Shape, padding: Shape, stride: Shape, fill: float = 0) -> Array:
    padded = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)], constant_values=fill)
    return sliding_window_view(padded, size, (2, 3))[:, :, :: stride[0], :: stride[1]]


def _conv(
    x: Array, w: Array, padding: Shape, stride: Shape, gap: int = 1, groups: int = 1
) -> Array:
    reach = tuple((size - 1) * gap + 1 for size in w.shape[2:])
    windows = _windows(x, reach, padding, stride)[..., ::gap, ::gap]
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,ocij->nohw", a, b) for a, b in pairs], 1)


def _conv_transpose(x: Array, w: Array, stride: int) -> Array:
    """A convolution with the flipped filter, of x with zeros between its pixels."""
    spread = np.zeros((*x.shape[:2], *((size - 1) * stride + 1 for size in x.shape[2:])))
    spread[..., ::stride, ::stride] = x
    padding = tuple(size - 1 for size in w.shape[2:])
    return _conv(spread, w.swapaxes(0, 1)[..., ::-1, ::-1], padding, (1, 1))


def _stretched(old: int, new: int) -> Array:
    """The matrix (new, old) of linear interpolation that keeps both ends in place."""
    places = np.linspace(0, old - 1, new)
    return np.stack([np.interp(places, range(old), unit) for unit in np.eye(old)], 1)


def _log_softmax(x: Array) -> Any:
    return x - np.log(np.exp(x).sum(-1, keepdims=True))


def _standardized(x: Array, axes: Shape, eps: float) -> Any:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def _masked_norm(x: Array, mask: Array) -> Any:
    kept = x[mask[:, 0] != 0]
    return (x - kept.mean(0)) / np.sqrt(kept.var(0) + 1e-5)


def _group_norm(x: Array, groups: int) -> Any:
    return _standardized(x.reshape(len(x), groups, -1), (2,), 1e-5).reshape(x.shape)


def _smoothed_cross_entropy(x: Array, labels: Array) -> Any:
    """With label smoothing of 0.25, and the index -1 ignored."""
    logs = _log_softmax(np.moveaxis(x, 1, -1))[labels >= 0]
    picked = logs[range(len(logs)), labels[labels >= 0].astype(int)]
    return -(0.75 * picked + 0.25 * logs.mean(1)).mean()


def _logic(a: Any, b: Any) -> Any:
    return (a != b) & ~(a < -1) | (b >= 1) & (a == 1)


_BOTH = ("numba", "onednn")
_M, _IMAGE = (5, 7), (2, 6, 7, 5)
_WIDE = _uniform(-8, 8, *_M)  # beyond the kinks of every activation
_DISTINCT = _indices(-30, 30, 3, 4, 5)  # a tie has no derivative
_erf = np.vectorize(math.erf)

# fmt: off
CASES = [
    Case("add", ht.add_op, np.add, [_M, _M], _BOTH),
    Case("add_bias", ht.add_op, np.add, [(7,), _M], _BOTH),
    Case("add_outer", ht.add_op, np.add, [(5, 1), (1, 7)]),
    Case("minus", ht.minus_op, np.subtract, [_M, _M], _BOTH),
    Case("mul", ht.mul_op, np.multiply, [_IMAGE, (1, 6, 1, 1)], _BOTH),
    Case("div", ht.div_op, np.divide, [_M, _positive(*_M)], _BOTH),
    Case("sum", lambda *xs: ht.sum_op(xs), lambda a, b, c: a + b + c, [_M] * 3, _BOTH),
    Case("add_const", lambda x: ht.addbyconst_op(x, 2.5), lambda x: x + 2.5, [_M], _BOTH),
    Case("mul_const", lambda x: ht.mul_byconst_op(x, -3.0), lambda x: x * -3, [_M], _BOTH),
    Case("const_minus", lambda x: ht.minus_byconst_op(x, 2), lambda x: 2 - x, [_M], _BOTH),
    Case("div_const", lambda x: x / 41, lambda x: x / 41, [_M], _BOTH),
    Case("const_div", lambda x: ht.div_const_op(2, x), lambda x: 2 / x, [_positive(*_M)]),
    Case("array_operand", lambda x: x * np.arange(7), lambda x: x * np.arange(7), [_M], _BOTH),
    Case("node_power", lambda a, b: a ** (b * 1.0), np.power, [_positive(*_M), _M]),
    Case("floor_divide", lambda a, b: a // b, np.floor_divide, [_WIDE, _positive(7)], wrt=()),
    Case("remainder", lambda a, b: a % b, np.remainder, [_WIDE, _positive(7)]),
    Case("opposite", ht.opposite_op, np.negative, [_M], _BOTH),
    Case("relu", ht.relu_op, lambda x: np.maximum(x, 0), [_M], _BOTH),
    Case("leaky_relu", lambda x: ht.leaky_relu_op(x, 0.1),
         lambda x: np.maximum(x, x / 10), [_M], _BOTH),
    Case("leaky_relu_negative", lambda x: ht.leaky_relu_op(x, -1), np.abs, [_M], _BOTH),
    Case("sigmoid", ht.sigmoid_op, lambda x: 1 / (1 + np.exp(-x)), [_M], _BOTH),
    Case("tanh", ht.tanh_op, np.tanh, [_M], _BOTH),
    Case("gelu", ht.gelu_op, lambda x: x * (1 + _erf(x / 2**0.5)) / 2, [_M], _BOTH),
    Case("relu6", ht.relu6_op, lambda x: x.clip(0, 6), [_WIDE]),
    Case("silu", ht.silu_op, lambda x: x / (1 + np.exp(-x)), [_WIDE]),
    Case("hardsigmoid", ht.hardsigmoid_op, lambda x: (x / 6 + 0.5).clip(0, 1), [_WIDE]),
    Case("hardswish", ht.hardswish_op, lambda x: x * (x / 6 + 0.5).clip(0, 1), [_WIDE]),
    Case("softplus", ht.softplus_op, lambda x: np.logaddexp(x, 0), [_WIDE]),
    Case("mish", ht.mish_op, lambda x: x * np.tanh(np.logaddexp(x, 0)), [_WIDE]),
    Case("elu", ht.elu_op, lambda x: np.where(x > 0, x, np.exp(x) - 1), [_M]),
    Case("prelu", ht.prelu_op, lambda x, w: np.where(x > 0, x, x * w[:, None, None]),
         [_IMAGE, (6,)]),
    Case("erf", ErfOp, _erf, [_M]),
    Case("expm1", Expm1Op, np.expm1, [_M]),
    Case("log1p", lambda x: Log1pOp(x * 0.5 * x), lambda x: np.log1p(x * 0.5 * x), [_M]),
    Case("sin", ht.sin_op, np.sin, [_WIDE]),
    Case("cos", ht.cos_op, np.cos, [_WIDE]),
    Case("asin", ht.asin_op, np.arcsin, [_uniform(-0.9, 0.9, *_M)]),
    Case("acos", ht.acos_op, np.arccos, [_uniform(-0.9, 0.9, *_M)]),
    Case("atan", ht.atan_op, np.arctan, [_WIDE]),
    Case("atan2", ht.atan2_op, np.arctan2, [_M, (7,)]),
    Case("asinh", ht.asinh_op, np.arcsinh, [_WIDE]),
    Case("acosh", ht.acosh_op, np.arccosh, [_uniform(1.1, 8, *_M)]),
    Case("atanh", ht.atanh_op, np.arctanh, [_uniform(-0.9, 0.9, *_M)]),
    Case("floor", ht.floor_op, np.floor, [_WIDE], wrt=()),
    Case("sign", ht.sign_op, np.sign, [_M], wrt=()),
    Case("maximum", ht.max_op, np.maximum, [_M, (7,)]),
    Case("minimum", ht.min_op, np.minimum, [_M, (7,)]),
    Case("exp", ht.exp_op, np.exp, [_M]),
    Case("log", lambda x: ht.log_op(x, 0.25), lambda x: np.log(np.maximum(x, 0.25)), [_M]),
    Case("sqrt", ht.sqrt_op, np.sqrt, [_positive(*_M)], _BOTH),
    Case("rsqrt", ht.rsqrt_op, lambda x: 1 / np.sqrt(x), [_positive(*_M)]),
    Case("abs", ht.abs_op, np.abs, [_M], _BOTH),
    Case("power", lambda x: ht.power_op(x, 3), lambda x: x * x * x, [_M]),
    Case("clamp", lambda x: ht.clamp_op(x, min=-0.5, max=1), lambda x: x.clip(-0.5, 1), [_M]),
    Case("where", ht.where_op, np.where, [_indices(0, 2, 5, 1), _M, (7,)], wrt=(1, 2)),
    Case("comparisons", lambda a, b: _logic(a, b).astype(a.dtype), _logic,
         [_indices(-3, 3, *_M), _indices(-2, 2, 7)], wrt=()),
    Case("cast", lambda x: ht.cast_op(x, np.int32), np.trunc, [_M], wrt=()),
    Case("stop_gradient", lambda x: ht.stop_gradient_op(x) + 1, lambda x: x + 1, [_M], _BOTH, ()),
    Case("ones_like", ht.oneslike_op, np.ones_like, [_M]),
    Case("zeros_like", ht.zeroslike_op, np.zeros_like, [_M]),
    Case("full", lambda x: x.sum(0) * ht.full_op((2, 1), 3).astype(x.dtype),
         lambda x: x.sum(0) * np.full((2, 1), 3), [_M]),
    Case("broadcast", ht.broadcastto_op, lambda a, b: a + 0 * b, [(7, 1), _IMAGE]),
    Case("broadcast_channels", ht.conv2d_broadcastto_op,
         lambda a, b: a[:, None, None] + 0 * b, [(6,), _IMAGE]),
    Case("reshape", lambda x: ht.array_reshape_op(x + 1, (-1, 10)),
         lambda x: x.reshape(-1, 10) + 1, [_IMAGE], _BOTH),
    Case("transpose", lambda x: ht.transpose_op(x + 1, (2, 0, 3, 1)),
         lambda x: x.transpose(2, 0, 3, 1) + 1, [_IMAGE], _BOTH),
    Case("slice", lambda x: ht.slice_op(x, (1, 2), (3, -1)), lambda x: x[1:4, 2:], [_M]),
    Case("concatenate", lambda *xs: ht.concatenate_op(xs, -1),
         lambda *xs: np.concatenate(xs, -1), [_M, (5, 2), (5, 3)]),
    Case("pad", lambda x: ht.pad_op(x, [(1, 2), (0, 3)], constant_values=4),
         lambda x: np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 3)], constant_values=4), [_IMAGE]),
    Case("pad_reflect", lambda x: ht.pad_op(x, [(1, 2), (0, 3)], "REFLECT"),
         lambda x: np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 3)], "reflect"), [_IMAGE]),
    Case("pad_edge", lambda x: ht.pad_op(x, [(2, 9)], "EDGE"),
         lambda x: np.pad(x, [(0, 0), (2, 9)], "edge"), [_M]),
    Case("split", lambda x: ht.split_op(x, [0, 1], [0, 2], [2, 3]), lambda x: x[:2, 4:], [_M]),
    Case("tile", lambda x: ht.tile_op(x, (2, 3)), lambda x: np.tile(x, (2, 3)), [_M]),
    Case("roll", lambda x: ht.roll_op(x, (-8, 2), (0, 1)), lambda x: np.roll(x, (-8, 2), (0, 1)),
         [_M]),
    Case("index", lambda x: x[:, -2, None, ::-2], lambda x: x[:, -2, None, ::-2], [_IMAGE]),
    Case("index_by_node", lambda x, i: x[:, i], lambda x, i: x[:, i.astype(int)],
         [_M, _indices(-7, 7, 4, 5)], wrt=(0,)),
    Case("embedding", ht.embedding_lookup_op, lambda x, i: x[i.astype(int)],
         [_M, _indices(0, 4, 2, 3)], wrt=(0,)),
    Case("gather", lambda x, i: ht.gather_op(x, 1, i),
         lambda x, i: np.take_along_axis(x, i.astype(int), 1), [_M, _indices(0, 7, 5, 9)],
         wrt=(0,)),
    Case("resize_nearest", lambda x: ht.interpolate_op(x, None, (2, 3), "nearest"),
         lambda x: x.repeat(2, 2).repeat(3, 3), [_IMAGE]),
    Case("resize_bilinear", lambda x: ht.interpolate_op(x, (9, 3), None, "bilinear", True),
         lambda x: _stretched(7, 9) @ x @ _stretched(5, 3).T, [_IMAGE]),
    Case("resize_bicubic", lambda x: ht.interpolate_op(x, scale_factor=(0.5, 1)),
         lambda x: np.einsum("t,nchtw->nchw", np.array([-3, 19, 19, -3]) / 32,
                             x[:, :, [[0, 0, 1, 2], [1, 2, 3, 4], [3, 4, 5, 6]]]), [_IMAGE]),
    Case("sum_all", lambda x: ht.reduce_sum_op(x, None), lambda x: x.sum()[None], [_M]),
    Case("sum_channels", lambda x: ht.reduce_sum_op(x, [0, 2, 3]),
         lambda x: x.sum((0, 2, 3)), [_IMAGE]),
    Case("sum_keepdims", lambda x: ht.reduce_sum_op(x, [3, 1], [False, True]),
         lambda x: x.sum((1, 3))[:, None], [_IMAGE]),
    Case("mean_image", lambda x: ht.reduce_mean_op(x, [2, 3]),
         lambda x: x.mean((2, 3)), [_IMAGE], _BOTH),
    Case("max", lambda x: x.max((0, 2)), lambda x: x.max((0, 2)), [_DISTINCT]),
    Case("min_all", lambda x: x.min(), np.min, [_DISTINCT]),
    Case("product", lambda x: ht.reduce_mul_op(x, 0), lambda x: x.prod(0), [_M]),
    Case("argmax", lambda x: ht.argmax_op(x, 1), lambda x: x.argmax(1), [_M], wrt=()),
    Case("one_hot", lambda x: ht.one_hot_op(x, 4),
         lambda x: np.eye(4)[x.astype(int)], [_indices(0, 4, 6)], wrt=()),
    Case("matmul", ht.matmul_op, np.matmul, [_M, (7, 3)], _BOTH),
    Case("matmul_transposed", lambda a, b: ht.matmul_op(a, b, True, True),
         lambda a, b: a.T @ b.T, [_M, (3, 5)], _BOTH),
    Case("linear", ht.linear_op, lambda a, b, c: a @ b + c, [_M, (7, 3), (3,)], _BOTH),
    Case("batch_matmul", lambda a, b: ht.batch_matmul_op(a, b, trans_B=True),
         lambda a, b: a @ b.swapaxes(1, 2), [(2, 5, 7), (2, 3, 7)], _BOTH),
    Case("conv", lambda x, w: ht.conv2d_op(x, w, 1),
         lambda x, w: _conv(x, w, (1, 1), (1, 1)), [_IMAGE, (4, 6, 3, 3)], _BOTH),
    Case("conv_bias_strided", lambda x, w, b: ht.conv2d_add_bias_op(x, w, b, (0, 2), (2, 3)),
         lambda x, w, b: _conv(x, w, (0, 2), (2, 3)) + b[:, None, None],
         [_IMAGE, (4, 6, 2, 3), (4,)], _BOTH),
    Case("conv_grouped_dilated", lambda x, w: ht.conv2d_op(x, w, 2, dilation=2, groups=2),
         lambda x, w: _conv(x, w, (2, 2), (1, 1), 2, 2), [_IMAGE, (4, 3, 3, 3)], _BOTH),
    Case("conv_depthwise", lambda x, w: ht.conv2d_op(x, w, 1, 2, groups=6),
         lambda x, w: _conv(x, w, (1, 1), (2, 2), 1, 6), [_IMAGE, (6, 1, 3, 3)], _BOTH),
    Case("conv_1d_causal", lambda x, w: ht.conv_op(x, w, padding=[(2, 0)]),
         lambda x, w: _conv(x[:, :, None], w[:, :, None], (0, 2), (1, 1))[:, :, 0, :-2],
         [(2, 3, 7), (4, 3, 3)], _BOTH),
    Case("conv_3d", ht.conv_op,
         lambda x, w: np.einsum("ncxyzijk,ocijk->noxyz",
                                sliding_window_view(x, w.shape[2:], (2, 3, 4)), w),
         [(2, 3, 4, 3, 4), (4, 3, 2, 1, 3)], _BOTH),
    Case("conv_transpose", lambda x, w, b: ht.conv_transpose_op(x, w, b, stride=2, padding=1),
         lambda x, w, b: _conv_transpose(x, w, 2)[..., 1:-1, 1:-1] + b[:, None, None],
         [(2, 3, 4, 3), (3, 4, 3, 4), (4,)], _BOTH),
    Case("ceil_1d_max_pool", lambda x: ht.max_pool_op(x, 2, ceil_mode=True),
         lambda x: np.maximum.reduceat(x, [0, 2, 4, 6], 2), [(2, 3, 7)], _BOTH),
    Case("same_3d_avg_pool",
         lambda x: ht.avg_pool_op(x, (1, 1, 2), padding="same", count_include_pad=False),
         lambda x: np.add.reduceat(x, [0, 2, 4], 4) / [2, 2, 1], [(2, 3, 2, 3, 5)], _BOTH),
    Case("adaptive_avg_pool", lambda x: ht.adaptive_avg_pool_op(x, (3, 2)),
         lambda x: _windows(x, (3, 3), (0, 0), (2, 2)).mean((4, 5)), [_IMAGE], _BOTH),
    Case("adaptive_unequal_windows", lambda x: ht.adaptive_avg_pool_op(x, 3),
         lambda x: np.stack([x[..., a:b].mean(2) for a, b in [(0, 2), (1, 4), (3, 5)]], 2),
         [(2, 3, 5)], _BOTH),
    Case("max_pool", lambda x: ht.max_pool2d_op(x, 3, 2, 1, 2),
         lambda x: _windows(x, (3, 2), (1, 1), (2, 2), -np.inf).max((4, 5)), [_IMAGE], _BOTH),
    Case("avg_pool", lambda x: ht.avg_pool2d_op(x, 3, 2, 1, 2),
         lambda x: _windows(x, (3, 2), (1, 1), (2, 2)).mean((4, 5)), [_IMAGE], _BOTH),
    Case("softmax", ht.softmax_op, lambda x: np.exp(_log_softmax(x)), [_M]),
    Case("log_softmax", ht.log_softmax_op, _log_softmax, [_M]),
    Case("softmax_channels", lambda x: ht.softmax_op(x, axis=1),
         lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True), [_IMAGE]),
    Case("cross_entropy", ht.softmaxcrossentropy_op,
         lambda x, y: -(y * _log_softmax(x)).sum(1), [_M, _positive(*_M)]),
    Case("cross_entropy_sparse", ht.softmaxcrossentropy_sparse_op,
         lambda x, y: -_log_softmax(x)[range(5), y.astype(int)] * (y >= 0),
         [_M, _indices(-1, 7, 5)], wrt=(0,)),
    Case("cross_entropy_of_pixels",
         lambda x, y: ht.cross_entropy_op(x, y, label_smoothing=0.25, ignore_index=-1),
         _smoothed_cross_entropy, [_IMAGE, _indices(-1, 6, 2, 7, 5)], wrt=(0,)),
    Case("binary_cross_entropy", ht.binarycrossentropywithlogits_op,
         lambda x, y: np.log1p(np.exp(x)) - x * y, [_M, _positive(*_M)]),
    Case("dropout_keeping_all", lambda x: ht.dropout_op(x, 1), lambda x: x, [_M], _BOTH),
    Case("normal_without_spread", lambda x: x * ht.normal_sample_op(x, 2, 0), lambda x: x * 2,
         [_M], _BOTH),
    Case("uniform_without_spread", lambda x: x * ht.uniform_sample_op(x, 2, 2), lambda x: x * 2,
         [_M], _BOTH),
    Case("randint_of_one", lambda x: x * ht.randint_sample_op(x, -3, -2), lambda x: x * -3, [_M]),
    Case("layer_norm", ht.layer_normalization_op,
         lambda x, a, b: _standardized(x, (1,), 0.01) * a + b, [_M, (7,), (7,)], _BOTH),
    Case("instance_norm", ht.instance_normalization2d_op,
         lambda x: _standardized(x, (2, 3), 0.01), [_IMAGE]),
    Case("group_norm", lambda x, a, b: ht.group_normalization_op(x, 2, a, b),
         lambda x, a, b: _group_norm(x, 2) * a[:, None, None] + b[:, None, None],
         [_IMAGE, (6,), (6,)]),
    Case("batch_norm", ht.batch_normalization_op,
         lambda x, a, b: _standardized(x, (0, 2, 3), 1e-5) * a + b,
         [_IMAGE, (1, 6, 1, 1), (6, 1, 1)], _BOTH),
    Case("batch_norm_channels_last",
         lambda x, a, b: ht.batch_normalization_op(x, a, b, data_format="NHWC"),
         lambda x, a, b: _standardized(x, (0, 1, 2), 1e-5) * a + b, [_IMAGE, (5,), (5,)], _BOTH),
    Case("batch_norm_frozen", lambda x, a: ht.batch_normalization_op(x, a, None, training=False),
         lambda x, a: x * a / np.sqrt(1 + 1e-5), [_M, (7,)], _BOTH),
    Case("batch_norm_masked", lambda x, mask: ht.batch_normalization_op(x, None, None, mask=mask),
         _masked_norm, [(8, 3), _indices(0, 2, 8, 1)], wrt=(0,)),
    Case("batch_norm_saved_variance", lambda x: ht.batch_normalization_op(x, None, None).save_var,
         lambda x: x.var(0), [_M]),
    Case("batch_norm_with_stats", ht.batch_norm_with_stats_op,
         lambda x, m, v, b, a: (x - m) / np.sqrt(v + 1e-5) * a + b,
         [_IMAGE, (5,), _positive(7, 1), (6, 1, 1), (2, 1, 1, 5)]),
]
# fmt: on
