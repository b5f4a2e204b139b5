"""The ops' NumPy references on CuPy arrays, to which NumPy hands each of their calls."""

import functools
import importlib
from collections.abc import Sequence
from typing import Any

from gpu_links import cuda
from hetu_bn.backends import numpy as on_numpy
from hetu_bn.backends.cupy.common import REFERENCE, plain_inputs
from hetu_bn.devices import Call, open_device
from hetu_bn.dtypes import FLOAT32, HALVES, Array
from hetu_bn.graph.builtin import Builtin
from hetu_bn.ir import Kernel, Options, Step
from hetu_bn.ops.arithmetic import BinaryOp, ScaleShiftOp
from hetu_bn.ops.losses import OneHotOp
from hetu_bn.ops.matmul import BatchMatMulOp
from hetu_bn.ops.planned import ReorderOp
from hetu_bn.ops.unary import GeluGradientOp, GeluOp, ReluGradientOp, UnaryOp

# CuPy's COMPUTE_TYPE_DEFAULT and COMPUTE_TYPE_TF32.
FULL_PRECISION, TF32 = 1, 7


@REFERENCE.rule(Builtin)
def reference(op: Builtin, step: Step, options: Options) -> Kernel:
    return on_numpy.reference(op, step, options)


@REFERENCE.rule(BinaryOp, UnaryOp, ScaleShiftOp, ReluGradientOp)
def elementwise(op: Builtin, step: Step, options: Options) -> Kernel:
    kernel = on_numpy.reference(op, step, options)
    bind_reference = kernel.bind

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        # CuPy walks the axes in order, so they are put in the order of memory. And it copies an
        # input that overlaps the output, unless they are one object.
        order, (out,) = step.outputs[0].order, outputs

        def turned(array: Any) -> Any:
            return array[(None,) * (out.ndim - array.ndim) + (...,)].transpose(order)

        def form(array: Any) -> tuple[Any, ...]:
            return cuda.address(array), array.shape, array.strides, array.dtype

        result = turned(out)
        operands = [result if form(x) == form(out) else turned(x) for x in inputs]
        return bind_reference(operands, [result], scratch)

    kernel.bind = bind
    return kernel


@REFERENCE.rule(GeluOp, GeluGradientOp)
def gelu(op: Builtin, step: Step, options: Options) -> Kernel:
    erfc = importlib.import_module("cupyx.scipy.special").erfc
    return elementwise(op.variant(erfc=erfc), step, options)


@REFERENCE.rule(ReorderOp)
def reorder(op: ReorderOp, step: Step, options: Options) -> Kernel:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        order = step.outputs[0].order  # so that neighbouring threads write neighbouring elements
        target, source = outputs[0].transpose(order), inputs[0].transpose(order)
        return open_device(step.device).copier(target, source)

    return Kernel(bind)


@REFERENCE.rule(BatchMatMulOp)
def matmul(op: BatchMatMulOp, step: Step, options: Options) -> Kernel:
    """CuPy's choice of TF32 is global, and CUPY_TF32 can make it, so it is set for each call."""
    kernel = on_numpy.reference(op, step, options)
    bind_reference, core = kernel.bind, cuda.cupy()._core
    wanted = TF32 if options.allow_tf32 else FULL_PRECISION

    def run(multiply: Call) -> None:
        previous = core.get_compute_type(FLOAT32)
        core.set_compute_type(FLOAT32, wanted)
        try:
            multiply()
        finally:
            core.set_compute_type(FLOAT32, previous)

    kernel.bind = lambda *arrays: functools.partial(run, bind_reference(*arrays))
    return kernel


@REFERENCE.rule(OneHotOp)
def one_hot(op: OneHotOp, step: Step, options: Options) -> Kernel:
    """A bad label gives a row of zeros. The host finds it later, in a copy of the labels."""
    classes = step.outputs[0].shape[-1]

    def judge(arrays: Sequence[Array]) -> None:
        op.check(arrays[0], classes)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        (labels,), (out,) = inputs, outputs

        def run() -> None:
            op.encode(out, labels.astype(FLOAT32) if labels.dtype in HALVES else labels)
            open_device(step.device).report(inputs, judge)

        return run

    return Kernel(bind, input_layouts=plain_inputs(step))
