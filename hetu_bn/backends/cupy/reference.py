"""The ops' NumPy references on CuPy arrays, to which NumPy hands each of their calls."""

import functools
from collections.abc import Sequence
from typing import Any

from gpu_links import cuda
from hetu_bn.backends import numpy as on_numpy
from hetu_bn.backends.cupy.common import REFERENCE, plain_inputs
from hetu_bn.devices import Call, open_device
from hetu_bn.dtypes import FLOAT32, HALVES, Array
from hetu_bn.graph.builtin import Builtin
from hetu_bn.ir import Kernel, Options, Step
from hetu_bn.ops.losses import OneHotOp
from hetu_bn.ops.matmul import BatchMatMulOp

# CuPy's COMPUTE_TYPE_DEFAULT and COMPUTE_TYPE_TF32.
FULL_PRECISION, TF32 = 1, 7


@REFERENCE.rule(Builtin)
def reference(op: Builtin, step: Step, options: Options) -> Kernel:
    return on_numpy.reference(op, step, options)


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
