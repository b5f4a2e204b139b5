"""Batch norm and its first two derivatives in NumPy, all in float64. See docs/batch-norm.md.

Inputs come by role. Each function returns its op's outputs, in order.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import Array
from hetu_bn.kernels.normalization import SMALL_UNIT
from hetu_bn.ops.norm.batch_norm.settings import FULL_SIZE_ROLES, Settings


class _Operands:
    """The inputs as float64, with per-channel ones shaped to broadcast."""

    def __init__(self, settings: Settings, given: Mapping[str, Array]) -> None:
        x = given["x"]
        axis = settings.axis % x.ndim
        self.settings, self.given = settings, given
        self.others = tuple(i for i in range(x.ndim) if i != axis)
        self.form = tuple(size if i == axis else 1 for i, size in enumerate(x.shape))

    def get(self, role: str, default: Any = None) -> Any:
        if role not in self.given:
            return default
        value = self.given[role].astype(np.float64)
        return value if role in FULL_SIZE_ROLES else value.reshape(self.form)

    def rows(self, role: str) -> list[Array]:
        return [row.reshape(self.form) for row in self.given[role]]

    def total(self, values: Array) -> Array:
        result: Array = values.sum(axis=self.others, keepdims=True)
        return result

    def masked(self, values: Any) -> Any:
        return np.where(self.given["mask"] != 0, values, 0) if "mask" in self.given else values

    def weighted(self, weight: Array, xhat: Array) -> Array:
        """weight * xhat, where padding that holds NaN and has no gradient counts for nothing."""
        return np.where(weight != 0, weight * xhat, 0) if "mask" in self.given else weight * xhat

    def moments(self, x: Array) -> list[Array]:
        count = self.total(self.masked(np.ones_like(x)))
        share = 1 / np.maximum(count, 1)

        def in_unit(unit: float) -> tuple[Array, Array]:
            scaled = x * unit
            mean = self.total(self.masked(scaled)) * share
            mean += self.total(self.masked(scaled - mean)) * share  # exact for a constant channel
            return mean, self.total(self.masked(scaled - mean) ** 2) * share

        return [*kept_moments(in_unit), count]

    def normalized(self, stats: list[Array]) -> tuple[Array, Array, Array]:
        """xhat, 1/sqrt(var + eps), and 1/n."""
        mean, var, count = stats
        overflowed = (var < 0) & (count > 0)
        unit = np.where(overflowed, SMALL_UNIT, 1)
        r = 1 / np.sqrt(np.where(overflowed, -var, var + self.settings.eps))
        return (self.get("x") * unit - mean * unit) * r, r * unit, 1 / np.maximum(count, 1)


def kept_moments(in_unit: Callable[[float], tuple[Array, Array]]) -> tuple[Array, Array]:
    """Mean and variance as `Statistics` keeps them, from those of the data times a unit."""
    mean, var = in_unit(1)
    if (fits := np.isfinite(var)).all():
        return mean, var
    small_mean, small_var = in_unit(SMALL_UNIT)
    restored = small_var / SMALL_UNIT / SMALL_UNIT
    kept = np.where(np.isfinite(restored), restored, -small_var)
    return np.where(fits, mean, small_mean / SMALL_UNIT), np.where(fits, var, kept)


def _stack(rows: list[Array]) -> Array:
    return np.stack([row.ravel() for row in rows])


def forward(settings: Settings, given: Mapping[str, Array]) -> list[Array]:
    """The outputs of `BatchNormOp`, from its inputs by role."""
    data = _Operands(settings, given)
    x = data.get("x")
    if "stats" in given:
        stats = data.rows("stats")
    elif settings.training:
        stats = data.moments(x)
    else:
        stats = [data.get("mean"), data.get("var"), np.zeros_like(data.get("mean"))]
    xhat, _, _ = data.normalized(stats)
    return [xhat * data.get("scale", 1) + data.get("bias", 0), _stack(stats)]


def backward(settings: Settings, given: Mapping[str, Array], inverted: bool = False) -> list[Array]:
    """The outputs of `BatchNormGradientOp`, from its inputs by role."""
    data = _Operands(settings, given)
    x, scale, bias = data.get("x"), data.get("scale", 1), data.get("bias", 0)
    (xhat, r, share), dy = data.normalized(data.rows("stats")), data.get("dy")
    if inverted:  # x holds the forward output
        xhat = (x - bias) / scale
    sums = [data.total(dy), data.total(data.weighted(dy, xhat))]
    dx = dy
    if settings.training:
        s1, s2 = data.rows("sums") if "sums" in given else sums
        dx = dy - data.masked((s1 + xhat * s2) * share)
    return [dx * (scale * r), sums[1].ravel(), sums[0].ravel(), dy, _stack(sums)]


def double_backward(settings: Settings, given: Mapping[str, Array]) -> list[Array]:
    """The outputs of `BatchNormDoubleGradientOp`, from its inputs by role."""
    data = _Operands(settings, given)
    xhat, r, share = data.normalized(data.rows("stats"))
    dy, gain = data.get("dy"), data.get("scale", 1) * r
    u, v, w = data.get("ddx", np.zeros_like(dy)), data.get("ddscale", 0), data.get("ddbias", 0)
    terms = dy, data.weighted(dy, xhat), data.masked(u), data.masked(u * xhat), u * dy
    sums = [data.total(term) for term in terms]
    if "ddx" not in given:  # these sums have no terms, so a NaN in x or dy must not reach them
        sums[2:] = [np.zeros_like(sums[0])] * 3
    s1, s2, u1, u2, p = data.rows("sums") if "sums" in given else sums
    if not settings.training:
        return [r * v * dy, (r * p).ravel(), gain * u + v * xhat + w, _stack(sums)]
    q = p - (u1 * s1 + u2 * s2) * share
    alpha, beta = v - gain * u2 * share, -gain * s2 * share
    h1, h2 = alpha * s1 + beta * u1, alpha * s2 + beta * u2
    grad_x = r * (alpha * dy + data.masked(beta * u - (h1 + xhat * (h2 + gain * q)) * share))
    grad_dy = gain * (u - (u1 + xhat * u2) * share) + v * xhat + w
    # The scale's gradient is this shard's own part of q, as the first-order sums are.
    own_q = sums[4] - (sums[2] * s1 + sums[3] * s2) * share
    return [grad_x, (r * own_q).ravel(), grad_dy, _stack(sums)]
