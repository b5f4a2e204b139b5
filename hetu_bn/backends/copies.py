"""The steps that a device from another package runs without a rule: copies and constants."""

from collections.abc import Sequence
from typing import Any

from hetu_bn.backends.base import Backend
from hetu_bn.backends.steps import Offer, Options, Step
from hetu_bn.core.devices import Call, open_device
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.base.planned import ReorderOp, TransferOp

BACKEND = Backend("device", "any")


@BACKEND.rule(ReorderOp)
def reorder(op: ReorderOp, step: Step, options: Options) -> Offer:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return open_device(step.device).copier(outputs[0], inputs[0])

    return Offer(bind, "copy")


@BACKEND.rule(ConstantOp)
def constant(op: ConstantOp, step: Step, options: Options) -> Offer:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        device = open_device(step.device)
        return device.copier(outputs[0], device.accept(op.value, op.dtype))

    return Offer(bind, "copy")


@BACKEND.rule(TransferOp)
def transfer(op: TransferOp, step: Step, options: Options) -> Offer:
    """From one device to another it goes by way of the host, which orders their two queues."""
    source, target = step.inputs[0].device, step.outputs[0].device

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        (array,), (out,) = inputs, outputs

        def run() -> None:
            on_host = array if source.kind == "cpu" else open_device(source).to_host(array)
            open_device(target).from_host(out, on_host)

        return run

    return Offer(bind, f"{source} to {target}")
