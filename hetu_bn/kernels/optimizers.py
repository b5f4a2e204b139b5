"""The optimizers' update rules."""

from collections.abc import Sequence
from dataclasses import dataclass

from hetu_bn.kernels.ir import Expr, fma, maximum, parameter, power, select, sqrt

SLOTS = {
    "sgd": (),
    "momentum": ("velocity",),
    "nesterov": ("velocity",),
    "adagrad": ("accumulator",),
    "adam": ("m", "v"),
    "amsgrad": ("m", "v", "max_v"),
}


@dataclass(frozen=True)
class UpdateRule:
    kind: str  # a key of SLOTS
    l2reg: float = 0.0
    beta1: float = 0.0  # also the momentum
    beta2: float = 0.0
    eps: float = 0.0
    weight_decay: float = 0.0

    @property
    def counts_steps(self) -> bool:
        return self.kind in ("adam", "amsgrad")

    def update(
        self, state: Sequence[Expr], grad: Expr, rate: Expr, steps: Expr | None
    ) -> list[Expr]:
        """The new `state`: a parameter, its slots and, in half precision, its float32 copy.

        `steps` is the number of updates before this one.
        """
        count = len(SLOTS[self.kind])
        stored, slots, copies = state[0], state[1 : 1 + count], state[1 + count :]
        p = stored.real
        for copy in copies:
            # If it no longer rounds to the parameter, that has been set from outside.
            p = select(copy.astype(stored.dtype).real.eq(p), copy, p)
        new = self._apply(p, grad.astype(p.dtype), slots, rate.astype(p.dtype), steps)
        return [new[0].astype(stored.dtype), *new[1:], *(new[0] for _ in copies)]

    def _apply(
        self, p: Expr, g: Expr, slots: Sequence[Expr], lr: Expr, steps: Expr | None
    ) -> list[Expr]:
        beta1, beta2, eps = map(p.number, (self.beta1, self.beta2, self.eps))
        if self.l2reg:
            g = fma(p, p.number(self.l2reg), g)
        if self.kind == "sgd":
            return [p - lr * g]
        if self.kind == "momentum":
            v = beta1 * slots[0] - lr * g
            return [p + v, v]
        if self.kind == "nesterov":
            v = beta1 * (slots[0] - lr * g)
            return [p + (v - lr * g), v]
        if self.kind == "adagrad":
            squares = fma(g, g, slots[0])
            return [p - lr * g / (sqrt(squares) + eps), squares]
        assert steps is not None
        unbias1, unbias2 = (
            (1 / (1 - power(parameter(beta), steps + 1))).astype(p.dtype)
            for beta in (self.beta1, self.beta2)
        )
        m = beta1 * slots[0] + p.number(1 - self.beta1) * g
        v = beta2 * slots[1] + p.number(1 - self.beta2) * g * g
        moments = [m, v, *(maximum(highest, v) for highest in slots[2:])]
        change = m * unbias1 / (sqrt(moments[-1] * unbias2) + eps)
        if self.weight_decay:
            change = fma(p, p.number(self.weight_decay), change)
        return [p - lr * change, *moments]
