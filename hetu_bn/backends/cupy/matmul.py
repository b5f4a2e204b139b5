"""Matrix products on cuBLAS, which reads most layouts and every float type as they are."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from gpu_links import cublas
from hetu_bn.backends.base import require
from hetu_bn.backends.cupy.common import BACKEND, require_bfloat16_support
from hetu_bn.backends.cupy.scratch import copy, on_copies
from hetu_bn.backends.steps import Offer, Options, Order, Step, Value, plain, strides
from hetu_bn.core.devices import Call
from hetu_bn.core.dtypes import FLOATS
from hetu_bn.core.shapes import Shape
from hetu_bn.kernels.native import chain
from hetu_bn.ops.math.matmul import BatchMatMulOp


def _product(op: BatchMatMulOp, step: Step, options: Options) -> Offer:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        (a, b, *bias), (out,) = inputs, outputs
        a = a.swapaxes(-1, -2) if op.trans_A else a
        b = b.swapaxes(-1, -2) if op.trans_B else b
        # The bias goes first, so that the sum is rounded only once.
        before = copy(out, bias[0], plain(out.shape)) if bias else []
        return chain([*before, cublas.product(a, b, out, bool(bias), options.allow_tf32)])

    return Offer(bind, "cuBLAS")


def _readable(x: Value, out: Value) -> Value:
    """The operand itself, or the copy of it that cuBLAS needs."""
    batch = out.shape[:-2]

    def fits(shape: Shape, order: Order) -> bool:
        return cublas.matrices(shape, strides(shape, order, 1), batch) is not None

    if x.dtype == out.dtype and fits(x.shape, x.order):
        return x
    shape = x.shape if fits(x.shape, plain(x.shape)) else (*batch, *x.shape[-2:])
    return dataclasses.replace(x, shape=shape, dtype=out.dtype, layout=plain(shape))


@BACKEND.rule(BatchMatMulOp)
def matmul(op: BatchMatMulOp, step: Step, options: Options) -> Offer:
    """An operand of another type, or one that cuBLAS cannot walk, is copied first."""
    (a, b, *bias), (out,) = step.inputs, step.outputs
    require(out.dtype in FLOATS, "cuBLAS takes only floats")
    require_bfloat16_support(step)
    require(a.size and b.size, "an operand is empty")
    wanted = [_readable(a, out), _readable(b, out)]
    # These bound every size and leading dimension, which cuBLAS takes as 32-bit integers.
    sizes = [math.prod(out.shape[:-2]), *out.shape[-2:]]
    for x in wanted:
        steps = strides(x.shape, x.order, 1)
        sizes += [*x.shape[-2:], *steps[-2:]]
    require(max(sizes) < 2**31, "a matrix is too large for cuBLAS")
    return on_copies(_product, [*wanted, *bias], step, options)
