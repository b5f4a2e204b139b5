"""The back end that takes everything: each op's NumPy reference, and users' own ops."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from hetu_bn.backends.base import Backend, require
from hetu_bn.backends.shared.compose import memory_order
from hetu_bn.backends.steps import Layout, Offer, Opaque, Options, Step, plain
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import HALVES
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.kernels.native import chain
from hetu_bn.ndarray import NDArray
from hetu_bn.ops.base.described import DescribedOp
from hetu_bn.ops.base.foreach import ForEachOp
from hetu_bn.ops.elementwise import ElementwiseOp
from hetu_bn.ops.math.matmul import BatchMatMulOp
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormPass
from hetu_bn.ops.shape.take import PutRowsOp

BACKEND = Backend("numpy")


def inherited_layouts(op: Builtin, step: Step) -> dict[int, Layout]:
    """The output lies like its largest input, so that a fast layout passes through."""
    if not step.outputs or op.writes or isinstance(op, BatchMatMulOp):
        return {}
    return {0: memory_order(step, step.outputs[0].shape)}


def evaluate(op: Builtin, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    """Half precision is a storage format: arithmetic happens in float32."""
    if isinstance(op, DescribedOp | ForEachOp):  # the kernel language sees to that itself
        op.evaluate_all(outputs, inputs)
        return
    wide = [
        np.empty_like(out, np.float32) if out is not None and out.dtype in HALVES else out
        for out in outputs
    ]
    op.evaluate_all(wide, [x.astype(np.float32) if x.dtype in HALVES else x for x in inputs])
    for out, result in zip(outputs, wide, strict=True):
        if result is not out:
            out[...] = result


def _evaluate_parts(step: Step, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
    arrays = dict(zip(step.inputs, inputs, strict=True))
    for part in step.parts:
        assert isinstance(part.op, Builtin)
        arrays.update((y, np.empty(y.shape, y.dtype)) for y in part.results)
        evaluate(part.op, [arrays.get(y) for y in part.outputs], [arrays[x] for x in part.inputs])
    for value, out in zip(step.outputs, outputs, strict=True):
        if out is not None:
            out[...] = arrays[value]


@BACKEND.rule(Builtin)
def reference(op: Builtin, step: Step, options: Options) -> Offer:
    values = [*step.inputs, *step.outputs]
    require(not any(isinstance(value.layout, Opaque) for value in values), "a library's own format")
    run = (
        functools.partial(_evaluate_parts, step) if step.parts else functools.partial(evaluate, op)
    )

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return functools.partial(run, outputs, inputs)

    # These have read all of their inputs before they write.
    reads_first = step.parts or isinstance(op, ElementwiseOp | BatchNormPass)
    overwrites = {0: range(len(step.inputs))} if reads_first else {}
    return Offer(bind, output_layouts=inherited_layouts(op, step), overwrites=overwrites)


BACKEND.generates, BACKEND.fused = True, reference


@BACKEND.rule(PutRowsOp)
def put_rows(op: PutRowsOp, step: Step, options: Options) -> Offer:
    """Made of C callables alone, so that it may write into the table where that is."""

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        (table, rows, positions), (out,) = inputs, outputs
        put = functools.partial(operator.setitem, out, positions, rows)
        in_place = step.inputs[0].root is step.outputs[0].root
        return (
            put if in_place else chain([functools.partial(operator.setitem, out, ..., table), put])
        )

    return Offer(bind, atomic=True)


@BACKEND.rule(Op)
def user_op(op: Op, step: Step, options: Options) -> Offer:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        readable = [x.view() for x in inputs]
        for x in readable:
            x.flags.writeable = False
        given = [NDArray(x, step.device) for x in readable]
        return functools.partial(op.compute, given, NDArray(outputs[0], step.device), None)

    layouts = {index: plain(value.shape) for index, value in enumerate(step.inputs)}
    return Offer(bind, "compute()", input_layouts=layouts)
