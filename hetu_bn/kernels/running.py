"""Blends a batch's statistics into the running ones."""

from collections.abc import Sequence

from hetu_bn.kernels.ir import Expr, constant, is_finite, parameter, select
from hetu_bn.kernels.normalization import Statistics

# Why a channel's statistics skipped a batch. 0: they did not.
SINGLE_VALUE, NOT_FINITE = 1, 2


def blend(
    old: Sequence[Expr], batch: Statistics, momentum: float | None, unbiased: bool
) -> list[Expr]:
    """The new values of `old`, then why the channel skipped the batch.

    `old` is the mean and the variance. Without `momentum` their two batch counters follow, and
    the result is the plain average of the batches.
    """
    mean, var, n = batch
    if unbiased:
        var *= n / select(n > 2, n - 1, 1)
    # Judged in the variables' own types, which a finite float64 can overflow.
    finite = is_finite(mean.astype(old[0].dtype)) & is_finite(var.astype(old[1].dtype))
    finite &= var >= 0  # or it has overflowed float64 itself
    new, counters = [], []
    for i, (value, counts) in enumerate([(mean, finite & (n > 0)), (var, finite & (n > 1))]):
        if momentum is None:
            counters.append(old[2 + i].wide + counts.wide)
            weight = 1 / select(counters[i] > 1, counters[i], 1)
        else:
            weight = parameter(momentum)
        new.append(select(counts, old[i].wide * (1 - weight) + value * weight, old[i].wide))
    single = select(n.eq(1), SINGLE_VALUE, constant(0, "uint8"))
    return [*new, *counters, select(finite, single, NOT_FINITE)]
