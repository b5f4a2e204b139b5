"""Matrix products."""

import functools
import math

from cpu_links.onednn.matmul import matmul
from cpu_links.onednn.memory import Desc, dense
from hetu_bn.backends.numpy import evaluate
from hetu_bn.backends.onednn import bfloat16
from hetu_bn.backends.onednn.common import (
    described,
    kernel,
    require_fast,
    require_multipliable,
    rule,
)
from hetu_bn.backends.steps import Offer, Options, Order, Step, Value, plain
from hetu_bn.core.dtypes import FLOAT32
from hetu_bn.ops.math.matmul import BatchMatMulOp

_LONG_SUM = 2048


def _usable_order(value: Value) -> Order:
    """Plain, or with the last two axes swapped."""
    *batch, rows, columns = plain(value.shape)
    return (
        (*batch, rows, columns) if value.has_layout(plain(value.shape)) else (*batch, columns, rows)
    )


def _left_order(a: Value, transposed: bool, out: Value) -> Order:
    """oneDNN 3.2 shares out a long sum among threads if the left factor lies by columns.

    In a batch it then mixes up the partial sums, so there the factor is copied to lie by rows.
    """
    *batch, rows, columns = plain(a.shape)
    if math.prod(out.shape[:-2]) > 1 and a.shape[rows if transposed else columns] >= _LONG_SUM:
        return (*batch, columns, rows) if transposed else (*batch, rows, columns)
    return _usable_order(a)


def _operand(value: Value, layout: Order, transposed: bool, rank: int) -> Desc:
    *batch, rows, columns = (1,) * (rank - len(value.shape)) + value.shape
    by_column = (layout != plain(value.shape)) != transposed
    order = [*range(rank - 2), *((rank - 1, rank - 2) if by_column else (rank - 2, rank - 1))]
    return dense(
        [*batch, *((columns, rows) if transposed else (rows, columns))], order, value.dtype.name
    )


@rule(BatchMatMulOp, checks_types=True)
def product(op: BatchMatMulOp, step: Step, options: Options) -> Offer:
    require_multipliable(step)
    (a, b, *bias), out = step.inputs, step.outputs[0]
    rank = len(out.shape)
    layouts = {0: _left_order(a, op.trans_A, out), 1: _usable_order(b)}
    bias_desc = None
    if bias:
        bias_desc = dense((1,) * (rank - len(bias[0].shape)) + bias[0].shape, None, out.dtype.name)
        layouts[2] = plain(bias[0].shape)
    left, right = (
        _operand(a, layouts[0], op.trans_A, rank),
        _operand(b, layouts[1], op.trans_B, rank),
    )
    primitive = matmul(left, right, bias_desc, described(out))
    require_fast(primitive)
    result = kernel(primitive, input_layouts=layouts)
    if out.dtype == FLOAT32:
        return result
    return bfloat16.checked(result, functools.partial(evaluate, op))
