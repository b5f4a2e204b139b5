"""The guard of in-place batch norm, whose backward pass recovers x from y."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.core.dtypes import FLOAT32, HALVES, is_bfloat16
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.planned import NotInvertible
from hetu_bn.ops.base.structure import NoValueOp


class CheckInvertibleOp(NoValueOp):
    """Roles: scale, bias. Recovery multiplies y's rounding error by about |bias / scale|."""

    always_runs = True
    layer: Op
    slope: float

    def limits(self) -> tuple[float, float]:
        """The smallest usable |scale|, and the largest usable |bias / scale|."""
        dtype = self.layer.dtype
        smallest = float(np.finfo(FLOAT32 if is_bfloat16(dtype) else dtype).tiny)
        return smallest / min(self.slope, 1), 2 if dtype in HALVES else 32

    def evaluate_all(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        sizes = {role: np.abs(value).ravel() for role, value in self.by_role(inputs).items()}
        smallest, ratio = self.limits()
        scale = sizes.get("scale", 1.0)
        lost = (scale < smallest) | (scale * ratio < sizes.get("bias", 0.0))
        if np.any(lost):
            raise NotInvertible(self.layer, int(np.argmax(lost)))
