"""Ranges for normalisations and losses, and for the neighbours that fuse with a layer."""

from collections.abc import Callable
from typing import Any

import numpy as np

import hetu_bn as ht
from hetu_bn.core.dtypes import widened
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.testing.draws import Drawing, Fill, Signature, either
from hetu_bn.testing.ranges import elementwise, tensors, windows
from hetu_bn.testing.ranges.common import (
    EPS,
    FLAG,
    Cases,
    axes,
    axis,
    between,
    broadcasting,
    floats,
    indices,
    optional,
    shape,
    whole,
)

_RANKS = (4, 2, 3, 5)


def _batch(d: Drawing) -> Op:
    return d.tensor(shape(d, _RANKS))


def _data_format(d: Drawing) -> str:
    named = {2: ["NC"], 3: ["NCL", "NLC"], 4: [], 5: ["NCDHW", "NDHWC"]}[len(shape(d))]
    return d.pick("data_format", ["NCHW", "NHWC"], named)


def _channels(d: Drawing) -> Shape:
    """One value for each channel of the batch norm's input."""
    x = d.arguments["node_in"].shape
    return (x[-1 if d.arguments["data_format"].endswith("C") else 1],)


def _affine(name: str, make: Callable[..., Op]) -> Callable[[Drawing], Op | None]:
    def parameter(d: Drawing) -> Op | None:
        form = d.pick(name, ["vector", None, "with axes of size 1"])
        if form is None:
            return None
        is_last = d.arguments["data_format"].endswith("C")
        ones = (1,) * (d.arguments["node_in"].ndim - 2) * (form != "vector" and not is_last)
        return make(d, (*_channels(d), *ones), widened(d.dtype))

    return parameter


def _running(fill: Fill) -> Callable[[Drawing], Op]:
    return lambda d: d.variable(_channels(d), widened(d.dtype), fill, trainable=False)


def _mask(d: Drawing) -> Op:
    form = broadcasting(d, d.arguments["node_in"].shape, "mask broadcast")
    return d.tensor(form, d.pick("mask type", ["float32", "bool"]), whole(0, 2))


def batch_norm(**others: Any) -> Signature:
    """Batch norm in training, with the ranges of `others` in place of the usual ones."""
    ranges = {
        "node_in": _batch,
        "data_format": _data_format,
        "bn_scale": _affine("scale", Drawing.tensor),
        "bn_bias": _affine("bias", Drawing.tensor),
        "momentum": [0.1],
        "eps": EPS,
        "training": [True],
        "running_mean": _running(between(-2, 2)),
        "running_var": _running(between(0.01, 3)),
        "unbiased_running_var": [True],
        "inplace": [False],
        "mask": [None],
        "sync": [False],  # ops between ranks are not in the table
        "virtual_batch_size": [None],
    }
    return Signature(ht.batch_normalization_op, **{**ranges, **others})


def _saved(node: Any, statistic: str) -> Any:
    return getattr(node, statistic)


def _ghosts(d: Drawing) -> Op:
    batch, *others = shape(d, _RANKS)
    return d.tensor((batch * d.pick("virtual_batch_size", [2, 1, 3, 16]), *others))


def _then(node: Op, residual: Op | None, activation: str | None) -> Op:
    node = node if residual is None else node + residual
    if activation == "leaky_relu":
        return ht.leaky_relu_op(node, 0.25)
    return getattr(ht, f"{activation}_op")(node) if activation else node


def followed(layer: Callable[[Drawing], Op], *activations: str | None) -> Signature:
    """A layer with what follows it in a network: a residual connection and an activation."""

    def residual(d: Drawing) -> Op:
        return d.tensor(broadcasting(d, d.arguments["node"].shape, "residual broadcast"))

    usual = ["relu", None, "leaky_relu", "relu6", "silu", "tanh", "gelu"]
    return Signature(
        _then,
        node=layer,
        residual=optional(residual, "residual"),
        activation=[*activations] or usual,
    )


def _invertible(d: Drawing) -> Op:
    return d.variable(_channels(d), widened(d.dtype), between(0.5, 2))


def _logits(d: Drawing) -> Op:
    return d.tensor((*shape(d, (1, 0, 2, 3)), d.size("classes", 7, least=1)))


def _labels(d: Drawing, form: Shape, classes: int, ignored: int) -> Op:
    def fill(rng: np.random.Generator, form: Shape) -> Any:
        return np.where(rng.random(form) < 0.25, ignored, whole(0, classes)(rng, form))

    return indices(d, form, fill)


def _shares(d: Drawing, form: Shape) -> Op:
    """Targets, which need not add up to 1, and of which some are 0."""
    return d.tensor(form, fill=lambda rng, form: rng.uniform(-0.5, 1, form).clip(0))


def _sparse_labels(d: Drawing) -> Op:
    *samples, classes = d.arguments["node_A"].shape
    form = (*samples, *([1] if d.pick("labels as a column", FLAG) else []))
    return _labels(d, form, classes, d.arguments["ignored_index"])


def _target(d: Drawing) -> Op:
    batch, classes, *others = full = d.arguments["logits"].shape
    if d.pick("probabilities", FLAG):
        return _shares(d, full)
    return _labels(d, (batch, *others), classes, d.arguments["ignore_index"])


def _grouped(d: Drawing) -> Op:
    batch, per_group, *others = shape(d, _RANKS)
    return d.tensor((batch, per_group * d.arguments["num_groups"], *others))


def _along(argument: str, index: int) -> Callable[[Drawing], Op]:
    return lambda d: d.tensor((d.arguments[argument].shape[index],))


def _statistic(name: str, fill: Fill | None = None) -> Callable[[Drawing], Op]:
    return lambda d: d.tensor(broadcasting(d, shape(d), f"broadcast {name}"), fill=fill)


def _in_half_precision(d: Drawing) -> Op:
    with ht.autocast(d.pick("autocast", ["bfloat16", "float16"])):
        node: Op = either(conv=_BLOCK, matmul=tensors.MATMUL)(d)
    return node


_BLOCK = followed(batch_norm(node_in=windows.layer(Drawing.tensor), data_format=["NCHW"]))
_ELEMENTWISE = either(**{name: elementwise.CASES[name] for name in ("mul", "add", "minus", "div")})

CASES: Cases = {
    "softmax": Signature(ht.softmax_op, node=floats, axis=axis),
    "log_softmax": Signature(ht.log_softmax_op, node=floats, axis=axis),
    "cross_entropy": Signature(
        ht.softmaxcrossentropy_op,
        node_A=_logits,
        node_B=lambda d: _shares(d, d.arguments["node_A"].shape),
        use_cudnn=[True],
    ),
    "cross_entropy_sparse": Signature(
        ht.softmaxcrossentropy_sparse_op,
        node_A=_logits,
        ignored_index=[-1, 0, 2, -100],
        node_B=_sparse_labels,
    ),
    "cross_entropy_weighted": Signature(
        ht.cross_entropy_op,
        logits=lambda d: d.tensor(shape(d, (2, 3, 4), least=1)),
        ignore_index=[-100, 0],
        target=_target,
        weight=optional(lambda d: d.tensor(shape(d)[1:2], fill=between(0, 2)), "weighted"),
        label_smoothing=[0, 0.25],
        reduction=["mean", "sum", "none"],
    ),
    "binary_cross_entropy": Signature(
        ht.binarycrossentropywithlogits_op, inputs=floats, targets=lambda d: _shares(d, shape(d))
    ),
    "layer_norm": Signature(
        ht.layer_normalization_op,
        node_in=floats,
        ln_scale=_along("node_in", -1),
        ln_bias=_along("node_in", -1),
        eps=EPS,
    ),
    "instance_norm": Signature(
        ht.instance_normalization2d_op, node_in=lambda d: d.tensor(shape(d, (4,))), eps=EPS
    ),
    "group_norm": Signature(
        ht.group_normalization_op,
        num_groups=[2, 1, 3, 32],
        x=_grouped,
        scale=optional(_along("x", 1), "scale"),
        bias=optional(_along("x", 1), "bias"),
        eps=EPS,
    ),
    "batch_norm": batch_norm(),
    "batch_norm_frozen": batch_norm(training=[False]),
    "batch_norm_masked": batch_norm(mask=_mask, training=[True, False]),
    "batch_norm_ghost": batch_norm(node_in=_ghosts, virtual_batch_size=[2, 1, 3, 16]),
    "batch_norm_saved": Signature(_saved, node=batch_norm(), statistic=["save_var", "save_mean"]),
    "batch_norm_with_stats": Signature(
        ht.batch_norm_with_stats_op,
        x=floats,
        mean=_statistic("mean"),
        variance=_statistic("variance", between(0, 2)),
        offset=optional(_statistic("offset"), "offset"),
        scale=optional(_statistic("scale"), "scale"),
        eps=EPS,
    ),
    "batch_norm_in_place": followed(
        batch_norm(
            node_in=Signature(ht.mul_byconst_op, node_A=_batch, const_val=[2]),
            bn_scale=_invertible,
            bn_bias=_affine("bias", Drawing.variable),
            inplace=[True],
        ),
        "leaky_relu",
        None,
    ),
    "batch_norm_folded": followed(
        batch_norm(
            node_in=windows.layer(Drawing.variable),
            data_format=["NCHW"],
            bn_scale=_affine("scale", Drawing.variable),
            bn_bias=_affine("bias", Drawing.variable),
            training=[False],
        )
    ),
    "fused_batch_norm": followed(batch_norm(training=[True, False])),
    "fused_conv": followed(windows.layer(Drawing.tensor)),
    "fused_elementwise": followed(_ELEMENTWISE),
    "fused_reduction": Signature(
        ht.reduce_mean_op, node=followed(_ELEMENTWISE), axes=axes, keepdims=FLAG
    ),
    "autocast": _in_half_precision,
    **{
        f"running_statistics{name}": batch_norm(momentum=momentum, unbiased_running_var=unbiased)
        for name, momentum, unbiased in [
            ("", [0.3, 0.1, 0, 1], [True]),
            ("_biased", [0.75, 0.1, None], [False]),
            ("_average", [None], [True]),
        ]
    },
}
