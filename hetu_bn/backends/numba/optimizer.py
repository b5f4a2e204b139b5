"""Optimizer updates."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from cpu_links.jit import optimizer
from hetu_bn.backends.base import require
from hetu_bn.backends.numba.common import BACKEND, plain_inputs
from hetu_bn.devices import Call
from hetu_bn.dtypes import FLOAT32, FLOAT64
from hetu_bn.ir import Kernel, Options, Step
from hetu_bn.ops.optimizer import UpdateOp


@BACKEND.rule(UpdateOp)
def update(op: UpdateOp, step: Step, options: Options) -> Kernel:
    dtype = step.inputs[0].dtype
    require(dtype in (FLOAT32, FLOAT64), f"{dtype} parameters")
    constants = dataclasses.asdict(op.rule)
    kind = constants.pop("kind")

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        old, new = op.per_parameter(inputs), op.per_parameter(outputs)
        grads = [inputs[index] for index in op.gradient_inputs]
        steps = (inputs[len(outputs) - 1], outputs[-1]) if op.rule.counts_steps else None
        return optimizer.update(
            kind, old, new, grads, inputs[-1], steps, options.threads, **constants
        )

    return Kernel(bind, kind, input_layouts=plain_inputs(step), atomic=True)
