"""The optimizers' update rules, gradient clipping, and the moving average of a weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hetu_bn.kernels.ir import (
    Expr,
    fma,
    is_finite,
    maximum,
    minimum,
    parameter,
    power,
    select,
    sqrt,
    sum_of_squares,
)

# For each kind of rule, the names of the variables that it keeps beside a parameter.
SLOTS = {
    "sgd": (),
    "sgd_momentum": ("momentum",),
    "sgd_nesterov": ("momentum",),
    "momentum": ("velocity",),
    "nesterov": ("velocity",),
    "adagrad": ("accumulator",),
    "rmsprop": ("mean_square",),
    "adam": ("m", "v"),
    "amsgrad": ("m", "v", "max_v"),
    "lamb": ("m", "v"),
}


@dataclass(frozen=True)
class UpdateRule:
    """A kind of optimizer, and its settings other than the learning rate."""

    kind: str  # a key of SLOTS
    l2reg: float = 0.0
    beta1: float = 0.0  # also the momentum
    beta2: float = 0.0  # also RMSProp's alpha
    eps: float = 0.0
    weight_decay: float = 0.0

    @property
    def counts_steps(self) -> bool:
        """Whether the rule needs the number of updates so far."""
        return self.kind in ("adam", "amsgrad", "lamb")

    @property
    def spares_unused_rows(self) -> bool:
        """Whether a gradient of 0 leaves a parameter and its slots as they are."""
        return not self.l2reg and (self.kind == "sgd" or (self.kind == "adagrad" and self.eps > 0))

    def update(
        self,
        state: Sequence[Expr],
        grad: Expr,
        rate: Expr,
        steps: Expr | None = None,
        factor: Expr | None = None,
    ) -> list[Expr]:
        """The new `state`: a parameter, its slots and, in half precision, its float32 copy.

        `steps` is the number of updates before this one, and `factor` comes from `clip_factor`.
        """

        def unless_skipped(new: Expr, old: Expr) -> Expr:
            return new if factor is None else select(is_finite(factor), new, old)

        count = len(SLOTS[self.kind])
        stored, slots, copies = state[0], state[1 : 1 + count], state[1 + count :]
        p = stored.real
        for copy in copies:
            # If it no longer rounds to the parameter, that has been set from outside.
            p = select(copy.astype(stored.dtype).real.eq(p), copy, p)
        g, lr = grad.astype(p.dtype), rate.astype(p.dtype)
        if factor is not None:
            g *= factor.astype(p.dtype)
        if self.l2reg:
            g = fma(p, p.number(self.l2reg), g)
        # LAMB reads the slots again after it has stored them, so these must be the stored values.
        slots = [*map(unless_skipped, self._new_slots(g, slots, lr), slots)]
        new = unless_skipped(self._new_parameter(p, g, slots, lr, steps), p)
        return [new.astype(stored.dtype), *slots, *(new for _ in copies)]

    def _new_slots(self, g: Expr, slots: Sequence[Expr], lr: Expr) -> list[Expr]:
        beta1, beta2 = map(g.number, (self.beta1, self.beta2))
        if self.kind == "sgd":
            return []
        if self.kind in ("sgd_momentum", "sgd_nesterov"):
            return [beta1 * slots[0] + g]
        if self.kind == "momentum":
            return [beta1 * slots[0] - lr * g]
        if self.kind == "nesterov":
            return [beta1 * (slots[0] - lr * g)]
        if self.kind == "adagrad":
            return [fma(g, g, slots[0])]
        if self.kind == "rmsprop":
            return [beta2 * slots[0] + g.number(1 - self.beta2) * g * g]
        m = beta1 * slots[0] + g.number(1 - self.beta1) * g
        v = beta2 * slots[1] + g.number(1 - self.beta2) * g * g
        return [m, v, *(maximum(highest, v) for highest in slots[2:])]

    def _new_parameter(
        self, p: Expr, g: Expr, slots: Sequence[Expr], lr: Expr, steps: Expr | None
    ) -> Expr:
        """`slots` are the new ones."""
        eps = p.number(self.eps)
        if self.kind == "sgd":
            return p - lr * g
        if self.kind == "sgd_momentum":
            return p - lr * slots[0]
        if self.kind == "sgd_nesterov":
            return p - lr * (g + p.number(self.beta1) * slots[0])
        if self.kind == "momentum":
            return p + slots[0]
        if self.kind == "nesterov":
            return p + (slots[0] - lr * g)
        if self.kind in ("adagrad", "rmsprop"):
            return p - lr * g / (sqrt(slots[0]) + eps)
        assert steps is not None
        unbias1, unbias2 = (
            (1 / (1 - power(parameter(beta), steps + 1))).astype(p.dtype)
            for beta in (self.beta1, self.beta2)
        )
        change = slots[0] * unbias1 / (sqrt(slots[-1] * unbias2) + eps)
        if self.weight_decay:
            change = fma(p, p.number(self.weight_decay), change)
        if self.kind == "lamb":
            size, length = sqrt(sum_of_squares(p)), sqrt(sum_of_squares(change))
            lr *= select(size.eq(0) | length.eq(0), 1, size / length).astype(p.dtype)
        return p - lr * change


def clip_factor(squares: Expr, limit: float) -> Expr:
    """What brings gradients with this sum of squares down to a norm of `limit`, as in PyTorch.

    It is NaN if the sum is not finite.
    """
    factor = minimum(parameter(limit) / (sqrt(squares) + 1e-6), 1)
    return select(is_finite(squares), factor, math.nan)


def moving_average(average: Expr, value: Expr, updates: Expr, decay: float | None) -> Expr:
    """The average after one more update. Without `decay`, all updates count equally."""
    value = value.astype(average.dtype)
    share = 1 / (updates + 1) if decay is None else select(updates.eq(0), 1, parameter(1 - decay))
    # In float32, `decay` and `1 - decay` would not add up to 1, and the average would drift.
    moved = average + share.astype(average.dtype) * (value - average)
    return select(share.eq(1) | value.eq(average), value, moved)
