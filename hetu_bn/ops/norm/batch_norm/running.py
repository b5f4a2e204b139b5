"""The running statistics: their variables, and their update."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT64, Array, DType
from hetu_bn.core.errors import BatchNormWarning
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import ConstantSampler, PerChannelVariableOp, VariableOp, known_shape
from hetu_bn.kernels.normalization import Statistics
from hetu_bn.kernels.running import NOT_FINITE, SINGLE_VALUE, blend
from hetu_bn.ops.base.described import DescribedOp, Domain


def statistic(x: Op, axis: int, channels: int | None, start: float, **keywords: Any) -> VariableOp:
    """A running statistic that starts at `start`. Without `channels`, x tells its length."""
    return PerChannelVariableOp(
        x,
        axis=axis,
        declared_shape=None if channels is None else (channels,),
        sample=ConstantSampler(start),
        kind="statistic",
        **keywords,
    )


def batch_counter(running: VariableOp, x: Op, axis: int, start: int = 0) -> VariableOp:
    """How many batches each channel of `running` has averaged; one counter for all its users."""
    counter: VariableOp | None = vars(running).get("counter")
    if counter is None:
        counter = vars(running)["counter"] = PerChannelVariableOp(
            x,
            ctx=running.ctx,
            name="batches",
            owner=running,
            axis=axis,
            declared_shape=known_shape(running),
            element_type=FLOAT64,
            sample=ConstantSampler(float(start)),
            kind="statistic",
        )
    return counter


class RunningStatisticsOp(DescribedOp):
    """Blends a batch into the running statistics.

    Inputs: running mean, running variance, their two batch counters if `momentum` is None, and
    the batch's statistics. Outputs: the variables' new values, then why each channel skipped.
    """

    keeps_layer_state = True
    momentum: float | None
    unbiased: bool
    layer: Op

    def output_dtypes(self) -> tuple[DType, ...]:
        return (*(node.dtype for node in self.inputs[:-1]), np.dtype(np.uint8))

    def output_shapes(self, input_shapes: Sequence[Shape]) -> tuple[Shape, ...]:
        return (*input_shapes[:-1], input_shapes[-1][1:])

    def domain(self, inputs: Sequence[Shape], outputs: Sequence[Shape]) -> Domain:
        vector = inputs[-1][1:]
        return Domain(
            vector, None, [*[vector] * len(self.writes), inputs[-1]], [vector] * len(outputs)
        )

    def describe(self, inputs: Sequence[Any], dtype: str, size: int) -> Sequence[Any]:
        return blend(inputs[:-1], Statistics(*inputs[-1]), self.momentum, self.unbiased)

    @property
    def reports(self) -> Sequence[int]:
        return [len(self.writes)]

    def warnings(self, skipped: Array) -> Iterator[tuple[Warning, bool]]:
        if (skipped == SINGLE_VALUE).any():
            problem = "a batch has only one value per channel, so the running variance skips it"
            yield self.layer.error(BatchNormWarning, problem), True
        if channels := np.flatnonzero(skipped == NOT_FINITE).tolist():
            listed = ", ".join(map(str, channels[:8])) + (", ..." if len(channels) > 8 else "")
            problem = f"inf or NaN in channels {listed}; their running statistics skip this batch"
            yield self.layer.error(BatchNormWarning, problem), False
