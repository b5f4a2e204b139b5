"""Ranges for the functions that only spell other ops in another way. One case holds them all."""

from collections.abc import Callable
from typing import Any

import hetu_bn as ht
from hetu_bn.graph.node import Op
from hetu_bn.testing.draws import Drawing, Signature, either
from hetu_bn.testing.ranges import tensors
from hetu_bn.testing.ranges.common import (
    FLAG,
    NUMBER,
    Cases,
    axes,
    axis,
    between,
    floats,
    indices,
    optional,
    shape,
    whole,
    with_axes,
)
from hetu_bn.testing.ranges.elementwise import condition


def _of_shape(*sizes: int) -> Callable[[Drawing], Op]:
    return lambda d: d.tensor(sizes)


def _probabilities(d: Drawing) -> Op:
    return d.tensor((5, 7), fill=between(0, 1))


def _classes(d: Drawing) -> Op:
    return indices(d, (5,), whole(0, 7))


def _product(batched: bool) -> dict[str, Any]:
    batch = (2,) if batched else ()
    factors = {"node_B": _of_shape(*batch, 5, 7), "node_C": _of_shape(*batch, 7, 3)}
    return {"node_A": _of_shape(3), **factors, "alpha": NUMBER, "beta": NUMBER}


_IMAGE = _of_shape(2, 4, 7, 6)
_WINDOW = {"node_A": _IMAGE, "padding": [1, 0], "stride": [1, 2]}
_CONV = {**_WINDOW, "node_B": _of_shape(6, 2, 3, 2), "dilation": [1, 2], "groups": [2]}
_POOL = {**_WINDOW, "kernel_H": [3, 2], "kernel_W": [2, 3]}
_REDUCE = {"node": floats, "axes": axes, "keepdims": FLAG}
_REPEAT = {"node": with_axes, "reps": [2, (2, 1), (3, 1, 2)]}

_SPELLINGS = [
    Signature(ht.addmm_op, **_product(False)),
    Signature(ht.arange_op, start=[0, -2.5], end=[9, 1061], step=[1, 0.25]),
    Signature(ht.avg_pool2d_op, **_POOL),
    Signature(ht.baddbmm_op, **_product(True)),
    Signature(ht.binarycrossentropy_op, node_A=_probabilities, node_B=_probabilities),
    Signature(
        ht.bool_op, node=floats, input=optional(floats, "input"), val=[None, 1], cond=range(5)
    ),
    Signature(ht.broadcast_shape_op, node_A=_of_shape(3, 3), shape=[(3, 3, 3)], add_axes=[(), [1]]),
    Signature(ht.concat_op, node_A=with_axes, node_B=with_axes, axis=axis),
    Signature(ht.const_pow_op, node=floats, val=[2, 0.5]),
    Signature(ht.conv2d_add_bias_op, bias=_of_shape(6), **_CONV),
    Signature(ht.conv2d_broadcastto_op, node_A=_of_shape(4), node_B=_IMAGE),
    Signature(ht.conv2d_op, **_CONV),
    Signature(ht.conv2d_reducesum_op, node=_IMAGE),
    Signature(ht.crossentropy_op, node_y=_probabilities, node_y_=_probabilities),
    Signature(
        ht.crossentropy_sparse_op, node_y=_probabilities, node_y_=_classes, ignored_index=[-1, 2]
    ),
    Signature(ht.div_handle_zero_op, node_A=floats, node_B=floats),
    Signature(ht.full_like_op, node=floats, fill_value=NUMBER),
    Signature(ht.mask_op, input=floats, mask=condition),
    Signature(ht.masked_fill_op, input=floats, mask=condition, val=NUMBER),
    Signature(ht.max_op, node_A=floats, node_B=[None], dim=axis, keepdim=FLAG),
    Signature(ht.max_pool2d_op, **_POOL),
    Signature(ht.min_op, node_A=floats, node_B=[None], dim=axis, keepdim=FLAG),
    Signature(ht.nll_loss_op, input=_of_shape(5, 7), target=_classes, cols=[7]),
    Signature(ht.norm_op, node=floats, axis=axes, p=[2, 1, 3], keepdims=FLAG),
    Signature(ht.pow_op, node=floats, eps=[2, 0.5]),
    Signature(ht.rand_op, size=shape),
    Signature(ht.reduce_norm1_op, **_REDUCE),
    Signature(ht.reduce_norm2_op, **_REDUCE),
    Signature(ht.reducesumaxiszero_op, node=floats),
    Signature(ht.repeat_op, **_REPEAT),
    Signature(ht.reshape_to_op, node=_of_shape(4, 6), target=_of_shape(3, 8)),
    Signature(ht.roll_op, node=with_axes, shift=[2, -8, 0], axis=axes),
    Signature(ht.split_op, node=with_axes, axes=[[0], [-1]], indices=[[1], [0]], splits=[[2], [3]]),
    Signature(ht.stop_gradient_op, node=tensors.MATMUL),
    Signature(ht.tile_op, **_REPEAT),
    Signature(ht.where_const_op, node_A=floats, cond=condition, const_attr=NUMBER),
]

CASES: Cases = {"spellings": either(**{call.function.__name__: call for call in _SPELLINGS})}
