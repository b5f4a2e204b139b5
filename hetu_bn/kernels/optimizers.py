"""The optimizers' update rules, gradient clipping, and the moving average of a weight."""

import math
from collections.abc import Mapping, Sequence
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
# The numbers that an update is given in each run, in this order. `beta1` is also the momentum, and
# `beta2` also RMSProp's alpha.
SETTINGS = ("rate", "l2reg", "beta1", "beta2", "eps", "weight_decay")
_UPDATES_TO_GROW = 2000  # in a row without an overflow, before a loss's scale doubles


@dataclass(frozen=True)
class UpdateRule:
    """What a plan depends on of an optimizer. Its numbers, the `SETTINGS`, are no part of that."""

    kind: str  # a key of SLOTS
    # Whether a gradient of 0 leaves a parameter and its slots as they are.
    spares_unused_rows: bool = False

    @property
    def counts_steps(self) -> bool:
        """Whether the rule needs the number of updates so far."""
        return self.kind in ("adam", "amsgrad", "lamb")

    @property
    def settings(self) -> Sequence[str]:
        """Those of the `SETTINGS` that it reads."""
        if self.counts_steps:
            return SETTINGS
        own = {"sgd": (), "adagrad": ("eps",), "rmsprop": ("beta2", "eps")}
        return "rate", "l2reg", *own.get(self.kind, ("beta1",))

    def update(self, state: Sequence[Expr], grad: Expr, given: Mapping[str, Expr]) -> list[Expr]:
        """The new `state`: a parameter, its slots and, in half precision, its float32 copy.

        `given` holds float64 numbers: the `settings`, "steps" for the number of updates before this
        one if the rule counts them, and perhaps a "factor" from `clip_factor`.
        """
        factor = given.get("factor")

        def unless_skipped(new: Expr, old: Expr) -> Expr:
            return new if factor is None else select(is_finite(factor), new, old)

        count = len(SLOTS[self.kind])
        stored, slots, copies = state[0], state[1 : 1 + count], state[1 + count :]
        p = stored.real
        for copy in copies:
            # If it no longer rounds to the parameter, that has been set from outside.
            p = select(copy.astype(stored.dtype).real.eq(p), copy, p)
        g = grad.astype(p.dtype)
        if factor is not None:
            g *= factor.astype(p.dtype)
        g = _plus_decay(g, p, given["l2reg"])
        # LAMB reads the slots again after it has stored them, so these must be the stored values.
        slots = [*map(unless_skipped, self._new_slots(g, slots, given), slots)]
        new = unless_skipped(self._new_parameter(p, g, slots, given), p)
        return [new.astype(stored.dtype), *slots, *(new for _ in copies)]

    def _new_slots(self, g: Expr, slots: Sequence[Expr], given: Mapping[str, Expr]) -> list[Expr]:
        def decayed(slot: Expr, name: str) -> Expr:
            return given[name].astype(g.dtype) * slot

        def share(name: str) -> Expr:
            return (1 - given[name]).astype(g.dtype)

        lr = given["rate"].astype(g.dtype)
        if self.kind == "sgd":
            return []
        if self.kind in ("sgd_momentum", "sgd_nesterov"):
            return [decayed(slots[0], "beta1") + g]
        if self.kind == "momentum":
            return [decayed(slots[0], "beta1") - lr * g]
        if self.kind == "nesterov":
            return [decayed(slots[0] - lr * g, "beta1")]
        if self.kind == "adagrad":
            return [fma(g, g, slots[0])]
        if self.kind == "rmsprop":
            return [decayed(slots[0], "beta2") + share("beta2") * g * g]
        m = decayed(slots[0], "beta1") + share("beta1") * g
        v = decayed(slots[1], "beta2") + share("beta2") * g * g
        return [m, v, *(maximum(highest, v) for highest in slots[2:])]

    def _new_parameter(
        self, p: Expr, g: Expr, slots: Sequence[Expr], given: Mapping[str, Expr]
    ) -> Expr:
        """`slots` are the new ones."""
        lr = given["rate"].astype(p.dtype)
        if self.kind == "sgd":
            return p - lr * g
        if self.kind == "sgd_momentum":
            return p - lr * slots[0]
        if self.kind == "sgd_nesterov":
            return p - lr * (g + given["beta1"].astype(p.dtype) * slots[0])
        if self.kind == "momentum":
            return p + slots[0]
        if self.kind == "nesterov":
            return p + (slots[0] - lr * g)
        eps = given["eps"].astype(p.dtype)
        if self.kind in ("adagrad", "rmsprop"):
            return p - lr * g / (sqrt(slots[0]) + eps)
        unbias1, unbias2 = (
            (1 / (1 - power(given[beta], given["steps"] + 1))).astype(p.dtype)
            for beta in ("beta1", "beta2")
        )
        change = slots[0] * unbias1 / (sqrt(slots[-1] * unbias2) + eps)
        change = _plus_decay(change, p, given["weight_decay"])
        if self.kind == "lamb":
            size, length = sqrt(sum_of_squares(p)), sqrt(sum_of_squares(change))
            lr *= select(size.eq(0) | length.eq(0), 1, size / length).astype(p.dtype)
        return p - lr * change


def _plus_decay(x: Expr, p: Expr, decay: Expr) -> Expr:
    """`x + decay * p`. A decay of 0 adds nothing, even for an infinite parameter."""
    decay = decay.astype(p.dtype)
    return select(decay.eq(0), x, fma(p, decay, x))


def clip_factor(squares: Expr, limit: float, scale: Expr | float = 1) -> Expr:
    """What brings gradients with this sum of squares down to a norm of `limit`, as in PyTorch.

    It also undoes the loss's `scale`, and is NaN if the sum is not finite.
    """
    factor = minimum(parameter(limit) / (sqrt(squares) / scale + 1e-6), 1) / scale
    return select(is_finite(squares), factor, math.nan)


def next_loss_scale(scale: Expr, streak: Expr, overflowed: Expr) -> tuple[Expr, Expr]:
    """The loss's scale after an update, and the updates since it last changed.

    It stays from 1, where no gradient is smaller than without it, to what float32 has room for.
    """
    grows = streak + 1 >= _UPDATES_TO_GROW
    grown = select(grows, minimum(scale * 2, 2.0**64), scale)
    lowered = maximum(scale / 2, 1)
    return select(overflowed, lowered, grown), select(overflowed | grows, 0, streak + 1)


def moving_average(average: Expr, value: Expr, updates: Expr, decay: float | None) -> Expr:
    """The average after one more update. Without `decay`, all updates count equally."""
    value = value.astype(average.dtype)
    share = 1 / (updates + 1) if decay is None else select(updates.eq(0), 1, parameter(1 - decay))
    # In float32, `decay` and `1 - decay` would not add up to 1, and the average would drift.
    moved = average + share.astype(average.dtype) * (value - average)
    return select(share.eq(1) | value.eq(average), value, moved)
