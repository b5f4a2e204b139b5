"""The classifier's loss, where NumPy's many small calls cost more than its arithmetic."""

from collections.abc import Callable, Sequence
from typing import Any

from cpu_links.jit import losses
from hetu_bn.backends.base import require
from hetu_bn.backends.numba.common import BACKEND, plain_inputs
from hetu_bn.devices import Call
from hetu_bn.dtypes import FLOAT32, FLOAT64
from hetu_bn.graph.node import Op
from hetu_bn.ir import Kernel, Options, Step
from hetu_bn.ops.losses import OneHotOp, SoftmaxCrossEntropyGradientOp, SoftmaxCrossEntropyOp


def _require_wide_floats(step: Step) -> None:
    for value in (*step.inputs, *step.outputs):
        require(value.dtype in (FLOAT32, FLOAT64), f"{value.dtype} is not supported")


@BACKEND.rule(OneHotOp)
def one_hot(op: OneHotOp, step: Step, options: Options) -> Kernel:
    _require_wide_floats(step)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        (labels,), (out,) = inputs, outputs
        encode = losses.one_hot(labels, out, op.ignored_index, options.threads)

        def run() -> None:
            if not encode():
                op.check(labels, out.shape[-1])  # raises, naming the label

        return run

    return Kernel(bind, input_layouts=plain_inputs(step))


@BACKEND.rule(SoftmaxCrossEntropyOp, SoftmaxCrossEntropyGradientOp)
def cross_entropy(op: Op, step: Step, options: Options) -> Kernel:
    _require_wide_floats(step)
    logits, forward = step.inputs[0], isinstance(op, SoftmaxCrossEntropyOp)
    require(logits.size <= 4096 or logits.shape[-1] <= 12, "NumPy is faster on this many classes")
    make: Callable[..., Call] = losses.cross_entropy if forward else losses.cross_entropy_gradient

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return make(*inputs, *outputs, options.threads)

    return Kernel(bind, input_layouts=plain_inputs(step))
