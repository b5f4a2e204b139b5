"""The collectives of batch norm with `sync=True`. All their values are float64 rows by channel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import Array
from hetu_bn.kernels.normalization import SMALL_UNIT
from hetu_bn.ops.base.planned import PlannedOp
from hetu_bn.ops.norm.batch_norm.reference import kept_moments
from hetu_bn.ops.state.collective import CollectiveOp, Peers


class AllGatherStatisticsOp(CollectiveOp, PlannedOp):
    """From a shard's mean, variance and count to those of the joined batch."""

    subject = "batch norm statistics"

    def exchange(self, peers: Peers, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        means, variances, counts = peers.gather(inputs[0]).swapaxes(0, 1)
        count = counts.sum(axis=0)
        weights = counts / np.maximum(count, 1)

        def in_unit(unit: float) -> tuple[Array, Array]:
            own_means, ratio = means * unit, unit / SMALL_UNIT
            own = np.where(variances < 0, -variances * ratio * ratio, variances * unit * unit)
            mean = (weights * own_means).sum(axis=0)
            mean += (weights * (own_means - mean)).sum(axis=0)  # exact for a constant channel
            # Squares about the joint mean, so that a large mean cancels before it is squared.
            return mean, (weights * (own + (own_means - mean) ** 2)).sum(axis=0)

        outputs[0][0], outputs[0][1], outputs[0][2] = *kept_moments(in_unit), count


class AllReduceSecondOrderOp(CollectiveOp, PlannedOp):
    """Joins the five sums of the second-order kernel. Roles: sums, stats, and maybe ddscale.

    Outputs: the joint sums; the scale's gradient; and, given `ddscale`, the stats, scale and
    sums with which the first-order kernel corrects the gradient of x. The second-order kernel
    multiplies the joint sums by its own rank's `ddscale`, where each rank's sums need that
    rank's.
    """

    subject = "batch norm second-order sums"
    eps: float

    def exchange(self, peers: Peers, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        given = self.by_role(inputs)
        own, (mean, var, count) = given["sums"], given["stats"]
        sums, grad_scale, unit_stats, unit_scale, correction = outputs
        ddscale = given["ddscale"].ravel() if "ddscale" in given else 0.0
        joint = np.concatenate([own, own[:2] * ddscale])
        peers.sum(joint)
        unit = np.where(overflowed := var < 0, SMALL_UNIT, 1)
        to_xhat = 1 / np.sqrt(np.where(overflowed, -var, var + self.eps))
        r = to_xhat * unit
        if sums is not None:
            sums[...] = joint[:5]
        if grad_scale is not None:
            grad_scale[...] = r * (
                own[4] - (joint[2:4] * own[:2]).sum(axis=0) / np.maximum(count, 1)
            )
        if correction is not None:
            missed = joint[5:] - joint[:2] * ddscale
            unit_stats[0], unit_stats[1], unit_stats[2] = mean, np.where(overflowed, -1, 1), count
            correction[0], correction[1] = r * missed[0], r * to_xhat * missed[1]
            unit_scale[...] = 1 / unit
