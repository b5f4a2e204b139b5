"""Optimizers, and moving averages of weights.

An optimizer's `minimize` gives one node. Each run that fetches it makes one update:

>>> w = ht.Variable("w", [3.0])
>>> executor = ht.Executor([w, ht.optim.SGDOptimizer(0.25).minimize(w * w)])
>>> [float(executor.run()[0]) for _ in range(3)]
[3.0, 1.5, 0.75]
"""

from hetu_bn.kernels.optimizers import UpdateRule
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.optim.averaging import MovingAverage
from hetu_bn.optim.minimizing import Optimizer, Scheduler, minimize_groups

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


class SGDOptimizer(Optimizer):
    """Stochastic gradient descent, as in PyTorch: `p -= learning_rate * g`.

    Args:
        momentum: With `b = momentum * b + g`, the step follows `b` in place of `g`.
        nesterov: The step follows `g + momentum * b`.
    """

    l2reg: float
    momentum: float
    nesterov: bool

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        l2reg: float = 0,
        *,
        momentum: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate, l2reg=l2reg, momentum=momentum, nesterov=nesterov
        )
        if nesterov and not momentum:
            raise bad_argument("momentum", "above 0 with nesterov=True", momentum)

    @property
    def _rule(self) -> UpdateRule:
        if self.momentum or (self._built and self._built.kind != "sgd"):
            return UpdateRule("sgd_nesterov" if self.nesterov else "sgd_momentum")
        return UpdateRule("sgd", spares_unused_rows=not self.l2reg)


class MomentumOptimizer(Optimizer):
    """Hetu's momentum: `v = momentum * v - learning_rate * g`, then `p += v`.

    With `nesterov`, `v = momentum * (v - learning_rate * g)`, then `p += v - learning_rate * g`.
    Past gradients keep the rate of their own time, so under a schedule this differs from
    `SGDOptimizer(momentum=...)`, which follows PyTorch.
    """

    momentum: float
    nesterov: bool
    l2reg: float

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        l2reg: float = 0,
    ) -> None:
        super().__init__(
            learning_rate=learning_rate, momentum=momentum, nesterov=nesterov, l2reg=l2reg
        )

    @property
    def _rule(self) -> UpdateRule:
        return UpdateRule("nesterov" if self.nesterov else "momentum")


class AdaGradOptimizer(Optimizer):
    """AdaGrad: `s += g * g`, then `p -= learning_rate * g / (sqrt(s) + eps)`.

    `s` starts at `initial_accumulator_value`.
    """

    initial_accumulator_value: float
    eps: float
    l2reg: float

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-7,
        l2reg: float = 0,
    ) -> None:
        start = initial_accumulator_value
        super().__init__(
            learning_rate=learning_rate, initial_accumulator_value=start, eps=eps, l2reg=l2reg
        )

    @property
    def _rule(self) -> UpdateRule:
        return UpdateRule("adagrad", spares_unused_rows=not self.l2reg and self.eps > 0)

    @property
    def _slot_start(self) -> float:
        return self.initial_accumulator_value


class RMSPropOptimizer(Optimizer):
    """RMSProp, as in PyTorch.

    `s = alpha * s + (1 - alpha) * g * g`, then `p -= learning_rate * g / (sqrt(s) + eps)`.
    """

    alpha: float
    eps: float
    l2reg: float
    _kind = "rmsprop"

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        alpha: float = 0.99,
        eps: float = 1e-8,
        l2reg: float = 0,
    ) -> None:
        super().__init__(learning_rate=learning_rate, alpha=alpha, eps=eps, l2reg=l2reg)


class AdamOptimizer(Optimizer):
    """Adam, as in PyTorch: `p -= learning_rate * m / (sqrt(v) + epsilon)`.

    Args:
        beta1: The decay of `m`, the bias-corrected moving average of `g`.
        beta2: The decay of `v`, the same for `g * g`.
        amsgrad: Use the highest `v` so far.
    """

    beta1: float
    beta2: float
    epsilon: float
    l2reg: float
    amsgrad: bool

    def __init__(
        self,
        learning_rate: float | Scheduler = 1e-3,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        l2reg: float = 0,
        amsgrad: bool = False,
    ) -> None:
        moments = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        super().__init__(learning_rate=learning_rate, **moments, l2reg=l2reg, amsgrad=amsgrad)

    @property
    def _rule(self) -> UpdateRule:
        return UpdateRule("amsgrad" if self.amsgrad else "adam")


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


class _Decoupled(Optimizer):
    """Adam's settings, with a weight decay that is no part of the gradient."""

    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float

    def __init__(
        self,
        learning_rate: float | Scheduler = 0.01,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: float = 0,
    ) -> None:
        moments = {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
        super().__init__(learning_rate=learning_rate, **moments, weight_decay=weight_decay)


class AdamWOptimizer(_Decoupled):
    """Adam with decoupled weight decay: its step, and `p -= learning_rate * weight_decay * p`."""

    _kind = "adam"


class LambOptimizer(_Decoupled):
    """LAMB (You et al., 2020), for large batches: AdamW's step, rescaled for each variable.

    With `r = m / (sqrt(v) + epsilon) + weight_decay * p`, it sets
    `p -= learning_rate * norm(p) / norm(r) * r`. The ratio is 1 where either norm is 0.
    """

    _kind = "lamb"
