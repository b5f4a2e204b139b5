"""The steps that a device from another package runs without a rule: copies and constants."""

from collections.abc import Sequence
from typing import Any

from hetu_bn.backends.base import Backend
from hetu_bn.devices import Call, open_device
from hetu_bn.ir import Kernel, Options, Step
from hetu_bn.ops.basic import ConstantOp
from hetu_bn.ops.planned import ReorderOp, TransferOp

BACKEND = Backend("device", "any")


@BACKEND.rule(ReorderOp)
def reorder(op: ReorderOp, step: Step, options: Options) -> Kernel:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return open_device(step.device).copier(outputs[0], inputs[0])

    return Kernel(bind, "copy")


@BACKEND.rule(ConstantOp)
def constant(op: ConstantOp, step: Step, options: Options) -> Kernel:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        device = open_device(step.device)
        return device.copier(outputs[0], device.accept(op.value, op.dtype))

    return Kernel(bind, "copy")


@BACKEND.rule(TransferOp)
def transfer(op: TransferOp, step: Step, options: Options) -> Kernel:
    """From one device to another it goes by way of the host, which orders their two queues."""
    source, target = step.inputs[0].device, step.outputs[0].device

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        (array,), (out,) = inputs, outputs

        def run() -> None:
            on_host = array if source.kind == "cpu" else open_device(source).to_host(array)
            open_device(target).from_host(out, on_host)

        return run

    return Kernel(bind, f"{source} to {target}")
