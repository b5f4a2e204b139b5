"""Ranges for what writes variables: optimizers, assignment and moving averages."""

import contextlib
from collections.abc import Callable
from typing import Any

import hetu_bn as ht
from hetu_bn import optim
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.writes import WriteInModeOp
from hetu_bn.testing.draws import Drawing, Signature, either
from hetu_bn.testing.ranges import tensors
from hetu_bn.testing.ranges.common import FLAG, Cases, indices, shape, whole


class _Rate:
    """A learning rate that changes from run to run."""

    def __init__(self, draw: Drawing) -> None:
        self._draw, self._first = draw, draw.pick("learning_rate", [0.5, 1e-3], [0])

    def get(self) -> float:
        return self._first / (1 + self._draw.run)

    def __repr__(self) -> str:
        return f"{self._first} / (1 + run)"


def _weights(d: Drawing) -> list[Op]:
    shapes = [shape(d, (2, 1, 4, 0)), (1,), (35,), *[(3,)] * 34]
    return [d.variable(each) for each in shapes[: d.pick("weights", [2, 1, 3], [37])]]


def _pairs(d: Drawing) -> list[tuple[Op, Op]]:
    return [(d.tensor(weight.shape), weight) for weight in _weights(d)]  # type: ignore[arg-type]


def _update(optimizer: Callable[[Drawing], Any], **others: Any) -> Signature:
    ranges = {"clip_norm": [None], "accumulate": [1], **others}
    return Signature(optim.Optimizer.apply_gradients, self=optimizer, pairs=_pairs, **ranges)


def _looked_up(d: Drawing) -> Op:
    rows = ht.embedding_lookup_op(d.variable(tensors.table(d)), tensors.rows(d))
    return (rows * d.tensor(rows.shape)).sum()  # type: ignore[arg-type]


def _network(d: Drawing) -> Op:
    """A loss whose training step has many kernels in a row, with nothing that waits between."""
    batch, width = d.size("batch", 4, among=(2, 16)), d.size("width", 4, among=(16, 33))
    x = ht.conv2d_op(d.tensor((batch, 3, 8, 8)), d.variable((width, 3, 3, 3)), 1)
    x = ht.relu_op(ht.batch_normalization_op(x, d.variable((width,)), d.variable((width,))))
    features, weight = ht.max_pool_op(x, 2).mean((2, 3)), d.variable((width, 5))
    # A product in float16 gives the loss a scale.
    with ht.autocast("float16") if d.pick("autocast", FLAG) else contextlib.nullcontext():
        logits = features @ weight
    return ht.softmaxcrossentropy_sparse_op(logits, indices(d, (batch,), whole(0, 5))).mean()


def _swap(d: Drawing) -> list[Op]:
    """No write may come before the other's read."""
    a, b = (d.variable(shape(d), d.element_type()) for _ in range(2))
    return [ht.assign_op(a, b), ht.assign_op(b, a)]


def _written_in_a_forward_pass(d: Drawing) -> Op:
    state = d.variable((5, 7), trainable=False)
    return WriteInModeOp(state, d.tensor((5, 7), fill=whole(-9, 9)), training=True)


def _averaged(average: Any, variables: list[Op]) -> list[Op]:
    return [average.update, *(ht.assign_op(weight, 1 - weight * 2) for weight in variables)]


def _moving_average(decay: list[float | None]) -> Signature:
    average = Signature(optim.MovingAverage, variables=_weights, decay=decay)
    return Signature(_averaged, average=average, variables=lambda d: d.arguments["variables"])


# Each default is large enough to show in a single step, and the usual value follows it.
_L2, _MOMENTUM, _EPS = [0.25, 0], [0.7, 0.9], [0.125, 1e-8]
_ADAM = {"learning_rate": _Rate, "beta1": [0.7, 0.9, 0], "beta2": [0.5, 0.999], "epsilon": _EPS}


def _sgd(momentum: list[float], nesterov: bool) -> Signature:
    ranges = {"l2reg": _L2, "momentum": momentum, "nesterov": [nesterov]}
    return Signature(optim.SGDOptimizer, learning_rate=_Rate, **ranges)


def _momentum(nesterov: bool) -> Signature:
    ranges = {"momentum": [*_MOMENTUM, 0], "nesterov": [nesterov], "l2reg": _L2}
    return Signature(optim.MomentumOptimizer, learning_rate=_Rate, **ranges)


def _adagrad(l2reg: list[float]) -> Signature:
    ranges = {"initial_accumulator_value": [0.5, 0], "eps": _EPS, "l2reg": l2reg}
    return Signature(optim.AdaGradOptimizer, learning_rate=_Rate, **ranges)


_OPTIMIZERS = {
    "sgd": _sgd([0], False),
    "sgd_momentum": _sgd(_MOMENTUM, False),
    "sgd_nesterov": _sgd(_MOMENTUM, True),
    "momentum": _momentum(False),
    "nesterov": _momentum(True),
    "adagrad": _adagrad(_L2),
    "rmsprop": Signature(
        optim.RMSPropOptimizer, learning_rate=_Rate, alpha=[0.7, 0.99], eps=_EPS, l2reg=_L2
    ),
    "adam": Signature(optim.AdamOptimizer, l2reg=_L2, amsgrad=FLAG, **_ADAM),
    "amsgrad": Signature(optim.AMSGradOptimizer, l2reg=_L2, **_ADAM),
    "adamw": Signature(optim.AdamWOptimizer, weight_decay=_L2, **_ADAM),
    "lamb": Signature(optim.LambOptimizer, weight_decay=_L2, **_ADAM),
}
_ANY = either(**_OPTIMIZERS)
_CLIP_NORM = [1, 1e4, 6]  # below, above and near the gradients' norm


def _minimize(optimizer: Callable[[Drawing], Any], loss: Callable[[Drawing], Op]) -> Signature:
    ranges = {"var_list": [None], "clip_norm": [None, 1], "accumulate": [1]}
    return Signature(optim.Optimizer.minimize, self=optimizer, loss=loss, **ranges)


CASES: Cases = {
    **{f"update_{name}": _update(optimizer) for name, optimizer in _OPTIMIZERS.items()},
    "update_clipped": _update(_ANY, clip_norm=_CLIP_NORM),
    "update_accumulated": _update(_ANY, accumulate=[2, 3], clip_norm=[None, 1]),
    "update_rows": _minimize(_adagrad([0]), _looked_up),
    "update_network": _minimize(_OPTIMIZERS["momentum"], _network),
    "assignment": either(
        swap=_swap,
        forward=_written_in_a_forward_pass,
        fed=Signature(
            ht.assign_op,
            variable=lambda d: d.variable(shape(d), d.element_type()),
            value=lambda d: d.tensor(shape(d)[d.pick("broadcast", [0, 1]) :]),
        ),
    ),
    "moving_average": _moving_average([0.7, 0.999, 0]),
    "moving_average_plain": _moving_average([None]),
}
