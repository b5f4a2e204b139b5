"""ATen's losses that have a gradient of their own. The others are decomposed."""

from typing import Any

import numpy as np

from hetu_bn.graph.node import Op
from hetu_bn.interop.pytorch.aten.rules import Rule, in_float32
from hetu_bn.kernels import ir
from hetu_bn.kernels.ir import Expr, maximum
from hetu_bn.ops.elementwise import row
from hetu_bn.ops.math.unary import Log1pOp, LogOp, clamp_op
from hetu_bn.ops.nn.cross_entropy import cross_entropy_op

# PyTorch's floors under each logarithm, and under the derivative's divisor.
_LEAST_LOG, _LEAST_DIVISOR = -100, float(np.float32(1e-12))


def _entropy(p: Expr, target: Expr) -> Expr:
    log_no, log_yes = (maximum(each, _LEAST_LOG) for each in (ir.log1p(-p), ir.log(p)))
    return (target - 1) * log_no - target * log_yes


def _entropy_derivative(g: Op, y: Op, p: Op, target: Op) -> list[Op]:
    divisor = clamp_op((1 - p) * p, min=_LEAST_DIVISOR)
    return [g * (p - target) / divisor, g * (Log1pOp(-p) - LogOp(p))]


ProbabilityEntropyOp = row("ProbabilityEntropyOp", _entropy, _entropy_derivative)


def _binary_cross_entropy(p: Op, target: Op, weight: Op | None, reduction: int) -> Op:
    losses: Op = ProbabilityEntropyOp(p, target)
    losses = losses if weight is None else losses * weight
    return losses.mean() if reduction == 1 else losses.sum() if reduction else losses


def _cross_entropy(
    x: Op, target: Op, weight: Any, reduction: int, ignored: int, smoothing: float
) -> Op:
    settings = {"weight": weight, "ignore_index": ignored, "label_smoothing": smoothing}
    return cross_entropy_op(x, target, reduction=("none", "mean", "sum")[reduction], **settings)


RULES: dict[str, Rule] = {
    "binary_cross_entropy": in_float32(_binary_cross_entropy),
    "cross_entropy_loss": _cross_entropy,
}
