"""Optimizers, and moving averages of weights. docs/training.md has the update rules.

An optimizer's `minimize` gives one node. Each run that fetches it makes one update:

>>> w = ht.Variable("w", [3.0])
>>> executor = ht.Executor([w, ht.optim.SGDOptimizer(0.25).minimize(w * w)])
>>> [float(executor.run()[0]) for _ in range(3)]
[3.0, 1.5, 0.75]
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from hetu_bn.averaging import MovingAverage
from hetu_bn.dtypes import FLOATS
from hetu_bn.errors import GraphError
from hetu_bn.graph.backward import shared_backward
from hetu_bn.graph.node import Op
from hetu_bn.graph.traversal import as_nodes, topo_sort
from hetu_bn.graph.variables import VariableOp, known_shape, parameters
from hetu_bn.kernels.optimizers import UpdateRule
from hetu_bn.ops.arguments import bad_argument, integer, number
from hetu_bn.ops.updates import optimizer_node

__all__ = [
    "AMSGradOptimizer",
    "AdaGradOptimizer",
    "AdamOptimizer",
    "AdamWOptimizer",
    "LambOptimizer",
    "MomentumOptimizer",
    "MovingAverage",
    "Optimizer",
    "RMSPropOptimizer",
    "SGDOptimizer",
    "minimize_groups",
]


class Scheduler(Protocol):
    """A learning rate that changes, such as those of `ht.lr`."""

    def get(self) -> float:
        """The current rate."""


def _amount(name: str, value: Any) -> float:
    return number(name, value, 0, sys.float_info.max)


def _decay(name: str, value: float) -> float:
    if number(name, value, 0, 1) == 1:
        raise bad_argument(name, "below 1", value)
    return float(value)


def _as_variable(node: Op, argument: str) -> VariableOp:
    if not isinstance(node, VariableOp) or node.dtype not in FLOATS or known_shape(node) is None:
        raise node.error(GraphError, f"{argument} must hold float variables that have values")
    return node


class Optimizer:
    """The base of the optimizers, whose methods build the node that updates the weights.

    In the subclasses, `l2reg` adds `l2reg * p` to the gradient `g` of each parameter `p`, like
    PyTorch's `weight_decay`. That comes after clipping.

    Attributes:
        learning_rate: A number or a scheduler. Each update reads it, so it may be set between runs.
    """

    def __init__(
        self, learning_rate: float | Scheduler, rule: UpdateRule, slot_start: float = 0
    ) -> None:
        self.learning_rate = learning_rate
        self._rule = rule
        self._slot_start = slot_start
        self._first_rate = self.get_learning_rate()

    def get_learning_rate(self) -> float:
        """The rate that the next update will use."""
        rate: Any = self.learning_rate
        return _amount("learning_rate", rate.get() if hasattr(rate, "get") else rate)

    def minimize(
        self,
        loss: Op,
        var_list: Sequence[Op] | None = None,
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> Op:
        """Returns a node that moves variables down the gradient of `loss` when it is fetched.

        Several calls on one loss share one backward pass. See also `minimize_groups`.

        Args:
            loss: A node. If it has several elements, their sum is minimized.
            var_list: The variables to update; by default the trainable ones that `loss` depends on.
            clip_norm: As in `apply_gradients`.
            accumulate: As in `apply_gradients`.
        """
        (loss,) = as_nodes([loss], "loss")
        if var_list is None:
            chosen: list[Op] = [v for v in parameters(topo_sort([loss])) if v.dtype in FLOATS]
        else:
            chosen = list(dict.fromkeys(as_nodes(var_list, "var_list")))
        if not chosen:
            raise loss.error(GraphError, "there is no trainable variable to minimize it over")
        variables = [_as_variable(node, "var_list") for node in chosen]
        return _minimize(loss, dict.fromkeys(variables, self), clip_norm, accumulate)

    def apply_gradients(
        self,
        pairs: Iterable[tuple[Op, Op]],
        *,
        clip_norm: float | None = None,
        accumulate: int = 1,
    ) -> Op:
        """Returns a node that updates variables from the given gradients when it is fetched.

        Args:
            pairs: `(gradient, variable)` for each variable. A gradient is any node of that shape.
            clip_norm: Scales all these gradients by one factor, so that their joint L2 norm is at
                most this. If one holds inf or NaN, the update is skipped with a `RuntimeWarning`.
            accumulate: With n, each n-th run applies the mean of the last n gradients, clipped
                after averaging. The runs in between leave the variables as they are.

        Example:
            >>> w = ht.Variable("w", [0.0, 0.0])
            >>> g = ht.placeholder_op("g")
            >>> update = ht.optim.SGDOptimizer(1).apply_gradients([(g, w)], clip_norm=1)
            >>> executor = ht.Executor([update])
            >>> _ = executor.run(feed_dict={g: [30, -40]})
            >>> print(executor.state_dict()["w"].round(3))
            [-0.6  0.8]
        """
        grads: dict[VariableOp, Op] = {}
        for pair in pairs if isinstance(pairs, Iterable) else [pairs]:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise bad_argument("pairs", "a list of (gradient, variable)", pair, wrong_type=True)
            grad, node = as_nodes(pair, "pairs")
            if (variable := _as_variable(node, "the second places of pairs")) in grads:
                raise variable.error(GraphError, "pairs must hold each variable only once")
            grads[variable] = grad
        if not grads:
            raise bad_argument("pairs", "one (gradient, variable) or more", pairs)
        return _node(grads, dict.fromkeys(grads, self), clip_norm, accumulate)


def minimize_groups(
    loss: Op,
    groups: Iterable[tuple[Optimizer, Sequence[Op]]],
    *,
    clip_norm: float | None = None,
    accumulate: int = 1,
) -> Op:
    """Like `Optimizer.minimize`, with an optimizer for each group of variables.

    `clip_norm` bounds the norm of all groups' gradients together. With a `minimize` for each
    group, each would be clipped by itself.

    Args:
        loss: A node. If it has several elements, their sum is minimized.
        groups: `(optimizer, variables)` for each group. A group may be empty.
        clip_norm: As in `Optimizer.apply_gradients`.
        accumulate: As in `Optimizer.apply_gradients`.

    Example:
        >>> body, head = ht.Variable("body", [0.0]), ht.Variable("head", [0.0])
        >>> groups = [(SGDOptimizer(1), [body]), (SGDOptimizer(10), [head])]
        >>> executor = ht.Executor([minimize_groups(30 * body + 40 * head, groups, clip_norm=1)])
        >>> _ = executor.run()
        >>> print(*(value.round(3) for value in executor.state_dict().values()))
        [-0.6] [-8.]
    """
    (loss,) = as_nodes([loss], "loss")
    optimizers: dict[VariableOp, Optimizer] = {}
    for group in groups if isinstance(groups, Iterable) else [groups]:
        match group:
            case (Optimizer() as optimizer, nodes):
                variables = [_as_variable(node, "groups") for node in as_nodes(nodes, "groups")]
            case _:
                raise bad_argument("groups", "a list of (optimizer, variables)", group, True)
        for variable in variables:
            if optimizers.setdefault(variable, optimizer) is not optimizer:
                raise variable.error(GraphError, "groups must give each variable one optimizer")
    if not optimizers:
        raise loss.error(GraphError, "groups holds no variable to minimize it over")
    return _minimize(loss, optimizers, clip_norm, accumulate)


def _minimize(
    loss: Op, optimizers: dict[VariableOp, Optimizer], clip_norm: Any, accumulate: Any
) -> Op:
    backward = shared_backward(loss, list(optimizers))
    grads = {variable: backward.gradients[variable] for variable in optimizers}
    # The loss comes first so that variables are met, and so named, as in inference.
    return _node(grads, optimizers, clip_norm, accumulate, loss, backward=backward)


def _node(
    grads: dict[VariableOp, Op],
    optimizers: dict[VariableOp, Optimizer],
    clip_norm: Any,
    accumulate: Any,
    *loss: Op,
    **kept: Any,
) -> Op:
    if clip_norm is not None and not number("clip_norm", clip_norm) > 0:
        raise bad_argument("clip_norm", "above 0, or None", clip_norm)
    limit = None if clip_norm is None else float(clip_norm)
    accumulate = integer("accumulate", accumulate, 1)
    return optimizer_node(grads, optimizers, limit, accumulate, loss, kept)


class SGDOptimizer(Optimizer):
    """Stochastic gradient descent, as in PyTorch: `p -= learning_rate * g`.

    Args:
        momentum: With `b = momentum * b + g`, the step follows `b` in place of `g`.
        nesterov: The step follows `g + momentum * b`.
    """

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        l2reg: float = 0,
        *,
        momentum: float = 0,
        nesterov: bool = False,
    ) -> None:
        momentum = number("momentum", momentum, 0, 1)
        if nesterov and not momentum:
            raise bad_argument("momentum", "above 0 with nesterov=True", momentum)
        kind = "sgd_nesterov" if nesterov else "sgd_momentum" if momentum else "sgd"
        super().__init__(learning_rate, UpdateRule(kind, _amount("l2reg", l2reg), momentum))


class MomentumOptimizer(Optimizer):
    """Hetu's momentum: `v = momentum * v - learning_rate * g`, then `p += v`.

    With `nesterov`, `v = momentum * (v - learning_rate * g)`, then `p += v - learning_rate * g`.
    Past gradients keep the rate of their own time, so under a schedule this differs from
    `SGDOptimizer(momentum=...)`, which follows PyTorch.
    """

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        l2reg: float = 0,
    ) -> None:
        kind = "nesterov" if nesterov else "momentum"
        rule = UpdateRule(kind, _amount("l2reg", l2reg), beta1=number("momentum", momentum, 0, 1))
        super().__init__(learning_rate, rule)


class AdaGradOptimizer(Optimizer):
    """AdaGrad: `s += g * g`, then `p -= learning_rate * g / (sqrt(s) + eps)`.

    `s` starts at `initial_accumulator_value`.
    """

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-7,
        l2reg: float = 0,
    ) -> None:
        start = _amount("initial_accumulator_value", initial_accumulator_value)
        rule = UpdateRule("adagrad", _amount("l2reg", l2reg), eps=_amount("eps", eps))
        super().__init__(learning_rate, rule, start)


class RMSPropOptimizer(Optimizer):
    """RMSProp, as in PyTorch.

    `s = alpha * s + (1 - alpha) * g * g`, then `p -= learning_rate * g / (sqrt(s) + eps)`.
    """

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        l2reg: float = 0,
    ) -> None:
        alpha, eps = _decay("alpha", alpha), _amount("eps", eps)
        super().__init__(
            learning_rate, UpdateRule("rmsprop", _amount("l2reg", l2reg), 0, alpha, eps)
        )


class AdamOptimizer(Optimizer):
    """Adam, as in PyTorch: `p -= learning_rate * m / (sqrt(v) + epsilon)`.

    Args:
        beta1: The decay of `m`, the bias-corrected moving average of `g`.
        beta2: The decay of `v`, the same for `g * g`.
        amsgrad: Use the highest `v` so far.
    """

    def __init__(
        self,
        learning_rate: float | Scheduler = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        l2reg: float = 0,
        amsgrad: bool = False,
    ) -> None:
        kind = "amsgrad" if amsgrad else "adam"
        betas = _decay("beta1", beta1), _decay("beta2", beta2)
        rule = UpdateRule(kind, _amount("l2reg", l2reg), *betas, _amount("epsilon", epsilon))
        super().__init__(learning_rate, rule)


class AMSGradOptimizer(AdamOptimizer):
    """`AdamOptimizer` with `amsgrad=True`, under Hetu's name and with its defaults."""

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        l2reg: float = 0,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, l2reg, amsgrad=True)


class AdamWOptimizer(Optimizer):
    """Adam with decoupled weight decay: its step, and `p -= learning_rate * weight_decay * p`."""

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(learning_rate, _decoupled("adam", beta1, beta2, epsilon, weight_decay))


class LambOptimizer(Optimizer):
    """LAMB (You et al., 2020), for large batches: AdamW's step, rescaled for each variable.

    With `r = m / (sqrt(v) + epsilon) + weight_decay * p`, it sets
    `p -= learning_rate * norm(p) / norm(r) * r`. The ratio is 1 where either norm is 0.
    """

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(learning_rate, _decoupled("lamb", beta1, beta2, epsilon, weight_decay))


def _decoupled(kind: str, beta1: float, beta2: float, epsilon: float, decay: float) -> UpdateRule:
    betas = _decay("beta1", beta1), _decay("beta2", beta2)
    return UpdateRule(kind, 0, *betas, _amount("epsilon", epsilon), _amount("weight_decay", decay))
