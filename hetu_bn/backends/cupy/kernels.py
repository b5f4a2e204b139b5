"""Optimizer updates and dropout on our own kernels, and the copies between devices."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gpu_links.kernels import dropout, optimizer
from hetu_bn.backends.base import require
from hetu_bn.backends.cupy.common import BACKEND, plain_inputs
from hetu_bn.devices import Call, open_device
from hetu_bn.ir import Kernel, Options, Step
from hetu_bn.ops.basic import ConstantOp
from hetu_bn.ops.dropout import DropoutMaskOp
from hetu_bn.ops.optimizer import UpdateOp
from hetu_bn.ops.planned import TransferOp


@BACKEND.rule(UpdateOp)
def update(op: UpdateOp, step: Step, options: Options) -> Kernel:
    dtypes = {step.inputs[index].dtype for index in (0, *op.gradient_inputs)}
    require(len(dtypes) == 1, "the gradients differ in type from the parameters")
    constants = dataclasses.asdict(op.rule)
    kind = constants.pop("kind")

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        counters = (inputs[len(outputs) - 1], outputs[-1]) if op.rule.counts_steps else None
        state = op.per_parameter(inputs), op.per_parameter(outputs)
        grads = inputs[len(outputs) : -1]
        return optimizer.update(kind, *state, grads, inputs[-1], counters, **constants)

    return Kernel(bind, kind, plain_inputs(step), atomic=True)


@BACKEND.rule(DropoutMaskOp)
def dropout_mask(op: DropoutMaskOp, step: Step, options: Options) -> Kernel:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return dropout.draw_mask(outputs[0], inputs[0], op.keep_prob)

    return Kernel(bind)


@BACKEND.rule(ConstantOp)
def constant(op: ConstantOp, step: Step, options: Options) -> Kernel:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        device = open_device(step.device)
        return device.copier(outputs[0], device.accept(op.value, op.dtype))

    return Kernel(bind)


@BACKEND.rule(TransferOp)
def transfer(op: TransferOp, step: Step, options: Options) -> Kernel:
    """From one GPU to another it goes by way of the host, which orders their two streams."""
    source, target = step.inputs[0].device, step.outputs[0].device

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        (array,), (out,), device = inputs, outputs, open_device(target)

        def run() -> None:
            on_host = array if source.kind == "cpu" else open_device(source).to_host(array)
            device.copier(out, device.accept(on_host, out.dtype))()

        return run

    return Kernel(bind, f"{source} to {target}")
