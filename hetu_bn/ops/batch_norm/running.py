"""The running statistics: their variables, and their update."""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hetu_bn.dtypes import FLOAT64, Array, DType
from hetu_bn.errors import BatchNormWarning
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.graph.shapes import Shape
from hetu_bn.graph.variables import ConstantSampler, PerChannelVariableOp, VariableOp, known_shape

# Why a channel's statistics skipped a batch. 0: they did not.
SINGLE_VALUE, NOT_FINITE = 1, 2


def statistic(x: Op, axis: int, channels: int | None, start: float, **keywords: Any) -> VariableOp:
    return PerChannelVariableOp(
        x,
        axis=axis,
        declared_shape=None if channels is None else (channels,),
        sample=ConstantSampler(start),
        kind="statistic",
        **keywords,
    )


_counters: weakref.WeakValueDictionary[int, VariableOp] = weakref.WeakValueDictionary()


def batch_counter(running: VariableOp, x: Op, axis: int) -> VariableOp:
    """How many batches each channel of `running` has averaged; one counter for all its users."""
    counter = _counters.get(running.id)
    if counter is None:
        counter = _counters[running.id] = PerChannelVariableOp(
            x,
            ctx=running.ctx,
            name="batches",
            owner=running,
            axis=axis,
            declared_shape=known_shape(running),
            element_type=FLOAT64,
            sample=ConstantSampler(0.0),
            kind="statistic",
        )
    return counter


class RunningStatisticsOp(Builtin):
    """Blends a batch into the running statistics.

    Inputs: running mean, running variance, their two batch counters if `momentum` is None, and
    the batch's statistics. Outputs: the variables' new values, then why each channel skipped.
    """

    momentum: float | None
    unbiased: bool
    layer: Op

    def output_dtypes(self) -> tuple[DType, ...]:
        return (*(node.dtype for node in self.inputs[:-1]), np.dtype(np.uint8))

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return (*input_shapes[:-1], input_shapes[-1][1:])

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        mean, var, n = inputs[-1]
        if self.unbiased:
            var = var * (n / np.maximum(n - 1, 1))
        # Judged in the variables' own type, which a finite float64 can overflow.
        finite = np.isfinite(mean.astype(outputs[0].dtype)) & np.isfinite(
            var.astype(outputs[1].dtype)
        )
        for i, (batch, counts) in enumerate([(mean, finite & (n > 0)), (var, finite & (n > 1))]):
            weight = self.momentum
            if weight is None:
                seen = inputs[2 + i].ravel() + counts
                outputs[2 + i][...] = seen.reshape(outputs[2 + i].shape)
                weight = 1 / np.maximum(seen, 1)
            old = inputs[i].ravel().astype(np.float64)
            new = np.where(counts, old * (1 - weight) + batch * weight, old)
            outputs[i][...] = new.reshape(outputs[i].shape)
        outputs[-1][...] = np.where(finite, np.where(n == 1, SINGLE_VALUE, 0), NOT_FINITE)

    def warnings(self, skipped: Array) -> Iterator[tuple[Warning, bool]]:
        """What to tell the user, and whether once is enough."""
        if (skipped == SINGLE_VALUE).any():
            problem = "a batch has only one value per channel, so the running variance skips it"
            yield self.layer.error(BatchNormWarning, problem), True
        if channels := np.flatnonzero(skipped == NOT_FINITE).tolist():
            listed = ", ".join(map(str, channels[:8])) + (", ..." if len(channels) > 8 else "")
            problem = f"inf or NaN in channels {listed}; their running statistics skip this batch"
            yield self.layer.error(BatchNormWarning, problem), False
