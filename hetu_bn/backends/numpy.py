"""The back end that takes everything: each op's NumPy reference, and users' own ops."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.base import Backend, require
from hetu_bn.devices import Call
from hetu_bn.dtypes import HALVES
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.ir import Kernel, Layout, Opaque, Options, Step, plain
from hetu_bn.ndarray import NDArray
from hetu_bn.ops.arithmetic import BinaryOp, ScaleShiftOp
from hetu_bn.ops.batch_norm.nodes import BatchNormPass
from hetu_bn.ops.matmul import BatchMatMulOp
from hetu_bn.ops.unary import ReluGradientOp, UnaryOp

BACKEND = Backend("numpy")

# Their references read an element before they write it.
_ELEMENTWISE = (BinaryOp, UnaryOp, ScaleShiftOp, ReluGradientOp, BatchNormPass)


def inherited_layouts(op: Builtin, step: Step) -> dict[int, Layout]:
    """The output lies like its largest input, so that a fast layout passes through."""
    if not step.outputs or op.writes or isinstance(op, BatchMatMulOp):
        return {}
    rank = len(step.outputs[0].shape)
    models = [value for value in (*step.inputs, step.like) if value and len(value.shape) == rank]
    return {0: max(models, key=lambda value: value.size).order} if models else {}


def evaluate_widened(op: Builtin, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Half precision is a storage format: arithmetic happens in float32."""
    wide = [
        np.empty_like(out, np.float32) if out is not None and out.dtype in HALVES else out
        for out in outputs
    ]
    op.evaluate_all(wide, [x.astype(np.float32) if x.dtype in HALVES else x for x in inputs])
    for out, result in zip(outputs, wide, strict=True):
        if result is not out:
            out[...] = result


@BACKEND.rule(Builtin)
def reference(op: Builtin, step: Step, options: Options) -> Kernel:
    values = [*step.inputs, *step.outputs]
    require(not any(isinstance(value.layout, Opaque) for value in values), "a library's own format")
    has_halves = any(value.dtype in HALVES for value in values)
    evaluate = functools.partial(evaluate_widened, op) if has_halves else op.evaluate_all

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return functools.partial(evaluate, outputs, inputs)

    overwrites = {0: range(len(step.inputs))} if isinstance(op, _ELEMENTWISE) else {}
    return Kernel(bind, output_layouts=inherited_layouts(op, step), overwrites=overwrites)


@BACKEND.rule(Op)
def user_op(op: Op, step: Step, options: Options) -> Kernel:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        readable = [x.view() for x in inputs]
        for x in readable:
            x.flags.writeable = False
        given = [NDArray(x, step.device) for x in readable]
        return functools.partial(op.compute, given, NDArray(outputs[0], step.device), None)

    layouts = {index: plain(value.shape) for index, value in enumerate(step.inputs)}
    return Kernel(bind, "compute()", input_layouts=layouts)
