"""Batch, group, layer and instance norm, and their derivatives. They differ only in their axes.

docs/batch-norm.md derives the formulas, with the same letters. Per-channel values are float64.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hetu_bn.kernels.ir import (
    Expr,
    Operand,
    constant,
    first,
    fma,
    is_finite,
    parameter,
    reduce,
    select,
    sqrt,
    total,
)

# Any float64 times this can be squared. A power of two rounds nothing.
SMALL_UNIT = 2.0**-544


class Statistics(NamedTuple):
    """A variance that overflows float64 is kept as minus that of the data times SMALL_UNIT."""

    mean: Expr
    var: Expr  # biased
    size: Expr

    @property
    def share(self) -> Expr:
        return 1 / select(self.size > 1, self.size, 1)


def _masked(values: Expr, mask: Expr | None) -> Expr:
    return values if mask is None else select(mask, values, 0)


def _scaled(sum_: Expr, factor: Expr) -> Expr:
    """An empty sum stays 0 even if eps = 0 makes the factor infinite."""
    return select(sum_.eq(0), 0, sum_ * factor)


def _product_sum(weight: Expr, centered: Expr, mask: Expr | None) -> Expr:
    """Padding that holds NaN and has no weight counts for nothing."""
    return total(weight * (centered if mask is None else select(weight, centered, 0)))


def measure(x: Expr, size: int, mask: Expr | None = None) -> Statistics:
    """float64 data is measured in a unit in which its squares fit, as any narrower type's do."""
    count = parameter(size) if mask is None else total(mask.astype("bool"))
    if x.dtype != "float64":
        return Statistics(*_moments(x, count, mask), count)
    is_huge = reduce("max", _masked(abs(x), mask)) > 2.0**480
    unit = select(is_huge, SMALL_UNIT, constant(1, "float64"))
    mean, var = _moments(x * unit, count, mask)
    restored = var / unit / unit
    return Statistics(mean / unit, select(is_finite(restored), restored, -var), count)


def _moments(x: Expr, count: Expr, mask: Expr | None) -> tuple[Expr, Expr]:
    """Sums are taken about a value near the mean, which so cancels before it is squared."""
    divisor = select(count > 1, count, 1)
    center = first(x.wide) if mask is None else constant(0, "float64")
    # Any of its own values is near enough, but for float64 data; and padding may hold anything.
    if mask is not None or x.dtype == "float64":
        center += total(_masked(x.wide - center, mask)) / divisor
    deviation = _masked(x.wide - center, mask)
    drift = total(deviation) / divisor
    var = total(deviation * deviation) / divisor - drift * drift
    return center + drift, select(var < 0, 0, var)


def _standardizing(x: Expr, stats: Statistics, eps: Expr) -> tuple[Expr, Expr, Expr]:
    """x - mean in some unit, the factor from that to xhat, and r."""
    if x.dtype != "float64":
        r = 1 / sqrt(stats.var + eps)
        return x.wide - stats.mean, r, r
    overflowed = (stats.var < 0) & (stats.size > 0)  # a running variance has no size
    unit = select(overflowed, SMALL_UNIT, constant(1, "float64"))
    to_xhat = 1 / sqrt(select(overflowed, -stats.var, stats.var + eps))
    return fma(x, unit, -(stats.mean * unit)), to_xhat, to_xhat * unit


def normalize(
    x: Expr, stats: Statistics, eps: Expr, scale: Operand = 1.0, bias: Operand = 0.0
) -> Expr:
    """y, in the data's own precision."""
    if x.dtype == "float64":
        centered, to_xhat, _ = _standardizing(x, stats, eps)
        return fma(centered, scale * to_xhat, bias)
    x, std = x.real, sqrt(stats.var + eps)
    # In units that keep x - mean and the gain within float32. A power of two rounds nothing.
    huge = (std > 2.0**100) | (abs(stats.mean) > 2.0**100)
    tiny = (std < 2.0**-100) & (abs(stats.mean) < 1)
    unit = select(huge, 2.0**-24, select(tiny, 2.0**50, constant(1, "float64")))
    mean, gain = stats.mean * unit, scale / (std * unit)
    # The part of the mean that float32 cannot hold goes into the offset.
    high = mean.astype("float32")
    offset = select(high.wide.eq(mean) | ~is_finite(gain), bias, bias - (mean - high.wide) * gain)
    centered = fma(x, unit.astype("float32"), -high)
    return fma(centered, gain.astype("float32"), offset.astype("float32"))


def gradient(
    x: Expr,
    dy: Expr,
    stats: Statistics,
    eps: Expr,
    *,
    training: bool = True,
    scale: Operand = 1.0,
    mask: Expr | None = None,
    sums: Sequence[Expr] | None = None,
    inverted_bias: Operand | None = None,
) -> tuple[Expr, list[Expr]]:
    """dx, and the sums S1 and S2. Given `sums`, dx uses those in place of its own.

    With `inverted_bias`, x is the forward pass's output, which had that bias.
    """
    (centered, to_xhat, r), grad = _standardizing(x, stats, eps), dy.wide
    if inverted_bias is not None:
        centered, to_xhat = x.wide - inverted_bias, constant(1, "float64") / scale
    own = [total(grad), _scaled(_product_sum(grad, centered, mask), to_xhat)]
    gain, (s1, s2) = scale * r, sums or own
    if not training:
        return grad * gain, own
    # In float64, since dx is a difference that can be far smaller than its terms.
    divisor = select(stats.size > 1, stats.size, 1)
    dx = fma(centered, -(to_xhat * s2 / divisor), grad - s1 / divisor)
    return (dx if mask is None else select(mask, dx, grad)) * gain, own


def double_gradient(
    x: Expr,
    dy: Expr,
    stats: Statistics,
    eps: Expr,
    *,
    training: bool,
    scale: Operand = 1.0,
    mask: Expr | None = None,
    sums: Sequence[Expr] | None = None,
    ddx: Expr | None = None,
    ddscale: Operand = 0.0,
    ddbias: Operand = 0.0,
) -> tuple[Expr, Expr, Expr, list[Expr]]:
    """The gradients of x, scale and dy, and the sums S1, S2, U1, U2 and P."""
    (centered, to_xhat, r), zero = _standardizing(x, stats, eps), constant(0, "float64")
    grad, gain, v, w = dy.wide, scale * r, ddscale, ddbias
    u = None if ddx is None else ddx.wide
    own = [total(grad), _scaled(_product_sum(grad, centered, mask), to_xhat), zero, zero, zero]
    if u is not None:
        kept = _masked(u, mask)
        along_x = _scaled(total(kept * _masked(centered, mask)), to_xhat)
        own[2:] = total(kept), along_x, total(u * grad)

    def plus_u(factor: Expr, rest: Expr) -> Expr:
        return rest if u is None else fma(u, factor, rest)

    if not training:
        grad_dy = plus_u(gain, fma(centered, r * v, w))
        return grad * (r * v), _scaled(own[4], r), grad_dy, own
    (s1, s2, u1, u2, p), share = sums or own, stats.share
    q = p - (u1 * s1 + u2 * s2) * share
    alpha, beta = v - gain * u2 * share, -gain * s2 * share
    h1, h2 = alpha * s1 + beta * u1, alpha * s2 + beta * u2
    if to_xhat is not r:  # r may be so small that its square vanishes, so it comes last
        pull = plus_u(beta, fma(centered, -to_xhat * (h2 + gain * q) * share, -h1 * share)) * r
    else:
        pull = plus_u(r * beta, fma(centered, -r * r * (h2 + gain * q) * share, -r * h1 * share))
    factor = r * alpha
    slope = factor if to_xhat is r else to_xhat * alpha
    grad_dy = plus_u(gain, fma(centered, slope, w - gain * u1 * share))
    # The scale's gradient is this shard's own part of q, as the first-order sums are.
    own_q = own[4] - (own[2] * s1 + own[3] * s2) * share
    return fma(grad, factor, _masked(pull, mask)), _scaled(own_q, r), grad_dy, own
