"""More rows for the case table: settings other than the usual, and steps that planning makes."""

from typing import Any

import numpy as np

import hetu_bn as ht
from hetu_bn.dtypes import Array
from hetu_bn.graph.node import Op
from hetu_bn.testing.cases import Case, _conv, _indices, _log_softmax, _positive, _windows

_M, _IMAGE, _C = (5, 7), (2, 6, 7, 5), (6, 1, 1)
# Exact in every type, and far from the 0 and 1 that running statistics start at.
_MEAN, _VAR = np.arange(6).reshape(_C) / 4 - 1, np.arange(6).reshape(_C) / 2 + 0.25
_FILTER = (np.arange(6 * 6 * 9).reshape(6, 6, 3, 3) * 7 % 11 - 5) / 8


def _normed(x: Array, axes: tuple[int, ...] = (0, 2, 3), eps: float = 1e-5) -> Any:
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)


def _frozen(x: Op, scale: Op | None = None, bias: Op | None = None) -> Op:
    mean, var = ht.Variable("mean", _MEAN.ravel()), ht.Variable("var", _VAR.ravel())
    return ht.batch_normalization_op(
        x, scale, bias, eps=0.5, training=False, running_mean=mean, running_var=var
    )


def _folded(x: Op) -> Op:
    conv = ht.conv2d_op(x, ht.Variable("filter", _FILTER, dtype=x.dtype), 1)
    return ht.relu_op(_frozen(conv, ht.Variable("scale", _VAR), ht.Variable("bias", _MEAN)))


def _in_place(x: Op) -> Op:
    scale, bias = ht.Variable("scale", _VAR + 1), ht.Variable("bias", _MEAN)
    return ht.leaky_relu_op(ht.batch_normalization_op(x * 2, scale, bias, inplace=True), 0.25)


def _leaky(x: Array, slope: float = 0) -> Any:
    return np.where(x > 0, x, slope * x)


_bn = ht.batch_normalization_op

# fmt: off
SETTINGS = [
    Case("batch_norm_eps", lambda x, a, b: _bn(x, a, b, eps=0.5),
         lambda x, a, b: _normed(x, eps=0.5) * a + b, [_IMAGE, _C, _C]),
    Case("batch_norm_bias_only", lambda x, b: _bn(x, None, b, eps=0.01),
         lambda x, b: _normed(x, (0,), 0.01) + b, [(9, 7), (7,)]),
    Case("batch_norm_sequences", lambda x: _bn(x, None, None, data_format="NLC"),
         lambda x: _normed(x, (0, 1)), [(3, 5, 7)]),
    Case("batch_norm_volumes", lambda x: _bn(x, None, None),
         lambda x: _normed(x, (0, 2, 3, 4)), [(2, 6, 3, 4, 5)]),
    Case("batch_norm_running", _frozen,
         lambda x, a, b: (x - _MEAN) / np.sqrt(_VAR + 0.5) * a + b, [_IMAGE, _C, _C]),
    Case("batch_norm_add_relu", lambda x, a, b, r: ht.relu_op(_bn(x, a, b) + r),
         lambda x, a, b, r: _leaky(_normed(x) * a + b + r), [_IMAGE, _C, _C, _IMAGE]),
    Case("batch_norm_in_place", _in_place,
         lambda x: _leaky(_normed(2 * x) * (_VAR + 1) + _MEAN, 0.25), [_IMAGE]),
    Case("batch_norm_folded", _folded,
         lambda x: _leaky((_conv(x, _FILTER, (1, 1), (1, 1)) - _MEAN) / np.sqrt(_VAR + 0.5) * _VAR
                          + _MEAN), [_IMAGE]),
    Case("batch_norm_ghost", lambda x, a, b: _bn(x, a, b, training=True, virtual_batch_size=2),
         lambda x, a, b: _normed(x.reshape(3, 2, 4, 5), (1, 3)).reshape(x.shape) * a + b,
         [(6, 4, 5), (4, 1), (4, 1)]),
    Case("layer_norm_eps", lambda x, a, b: ht.layer_normalization_op(x, a, b, 0.5),
         lambda x, a, b: _normed(x, (2,), 0.5) * a + b, [(3, 5, 7), (7,), (7,)]),
    Case("instance_norm_eps", lambda x: ht.instance_normalization2d_op(x, 0.5),
         lambda x: _normed(x, (2, 3), 0.5), [_IMAGE]),
    Case("conv_pointwise_strided", lambda x, w: ht.conv2d_op(x, w, 0, 2),
         lambda x, w: _conv(x, w, (0, 0), (2, 2)), [_IMAGE, (4, 6, 1, 1)]),
    Case("conv_add_relu", lambda x, w, r: ht.relu_op(ht.conv2d_op(x, w, 2) + r),
         lambda x, w, r: _leaky(_conv(x, w, (2, 2), (1, 1)) + r),
         [(2, 3, 7, 9), (4, 3, 5, 5), (2, 4, 7, 9)]),
    Case("max_pool_overlapping", lambda x: ht.max_pool2d_op(x, 2, 3, 0, 1),
         lambda x: _windows(x, (2, 3), (0, 0), (1, 1)).max((4, 5)), [_IMAGE]),
    Case("avg_pool_with_gaps", lambda x: ht.avg_pool2d_op(x, 2, 2, 0, 3),
         lambda x: _windows(x, (2, 2), (0, 0), (3, 3)).mean((4, 5)), [_IMAGE]),
    Case("matmul_first_transposed", lambda a, b: ht.matmul_op(a, b, True),
         lambda a, b: a.T @ b, [_M, (5, 3)]),
    Case("matmul_square", lambda a, b: ht.matmul_op(a, b, False, True),
         lambda a, b: a @ b.T, [(7, 7), (7, 7)]),
    Case("leaky_relu_steep", lambda x: ht.leaky_relu_op(x, 3), lambda x: _leaky(x, 3), [_M]),
    Case("power_fractional", lambda x: ht.power_op(x, -1.5), lambda x: x**-1.5, [_positive(*_M)]),
    Case("clamp_above", lambda x: ht.clamp_op(x, max=0.25), lambda x: np.minimum(x, 0.25), [_M]),
    Case("softmax_of_images", ht.softmax_op, lambda x: np.exp(_log_softmax(x)), [_IMAGE]),
    Case("cross_entropy_ignoring", lambda x, y: ht.softmaxcrossentropy_sparse_op(x, y, 2),
         lambda x, y: -_log_softmax(x)[range(5), y.astype(int)] * (y != 2),
         [_M, _indices(0, 7, 5)], wrt=(0,)),
]
# fmt: on
