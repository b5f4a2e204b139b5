"""Matrix products in float32."""

from cpu_links.jit.epilogue import RESULT, Epilogue
from cpu_links.jit.matmul import Multiply, Product
from hetu_bn.backends.base import require
from hetu_bn.backends.numba.common import BACKEND, GENERATOR, offer
from hetu_bn.backends.shared.compose import epilogue
from hetu_bn.backends.shared.memo import once
from hetu_bn.backends.steps import (
    NO_KERNEL,
    Layout,
    Offer,
    Opaque,
    Options,
    Order,
    Step,
    Value,
    plain,
    strides,
)
from hetu_bn.core.dtypes import FLOAT32
from hetu_bn.core.shapes import Shape
from hetu_bn.graph.node import Op
from hetu_bn.ops.math.matmul import BatchMatMulOp


@BACKEND.rule(BatchMatMulOp)
def multiply(op: Op, step: Step, options: Options) -> Offer:
    call = step.unfused[0]
    require(options.optimize, NO_KERNEL)
    require(all(x.dtype == FLOAT32 and x.size for x in (*call.inputs, *call.outputs)), NO_KERNEL)
    # A weight that stays from run to run is packed once, unless the step also reads it as it is.
    weight, read = call.inputs[1], [x for part in step.unfused for x in part.inputs]
    is_weight = weight.root.storage in ("variable", "prepared") and len(weight.shape) == 2
    make = _packed if options.prepares and is_weight and read.count(weight) == 1 else _multiply
    return once(make, step, options) or GENERATOR.after(multiply, step, options)


def _order(factor: Value) -> Order:
    """Its own, if its rows or its columns are dense."""
    long = [axis for axis in factor.order if factor.shape[axis] > 1]
    return factor.order if not long or long[-1] >= len(factor.shape) - 2 else plain(factor.shape)


def _steps(factor: Value, is_transposed: bool, rank: int) -> Shape:
    """For each axis of the product, where the last two are the factor's own."""
    pairs = list(zip(factor.shape, strides(factor.shape, _order(factor), 4), strict=True))
    batch = [step if size > 1 else 0 for size, step in pairs[:-2]]
    own = [step if size > 1 else 4 for size, step in pairs[-2:]]
    return *[0] * (rank - len(pairs)), *batch, *(own[::-1] if is_transposed else own)


def _product(call: Step) -> Product:
    assert isinstance(call.op, BatchMatMulOp)
    (a, b), (*sizes, rows, columns) = call.inputs[:2], call.outputs[0].shape
    *left, per_row, left_step = _steps(a, call.op.trans_A, len(sizes) + 2)
    *right, right_step, per_column = _steps(b, call.op.trans_B, len(sizes) + 2)
    batch = [axis for axis in zip(sizes, left, right, strict=True) if axis[0] > 1]
    # Matrices that follow each other and share their right factor are one tall matrix.
    while batch and not batch[-1][2] and (rows == 1 or batch[-1][1] == rows * per_row):
        size, step, _ = batch.pop()
        rows, per_row = rows * size, step // rows
    depth = a.shape[-2 if call.op.trans_A else -1]
    return Product(rows, depth, columns, per_row, left_step, right_step, per_column, (*batch,))


def _packed(step: Step, options: Options) -> Offer | None:
    return _multiply(step, options, is_packed=True)


def _multiply(step: Step, options: Options, is_packed: bool = False) -> Offer | None:
    """None if the epilogue has to be a pass of its own."""
    call, order = step.unfused[0], plain(step.outputs[0].shape)
    assert isinstance(call.op, BatchMatMulOp)
    factors: dict[int, Layout] = {i: _order(call.inputs[i]) for i in range(2)}
    made, product = epilogue(step, order, factors, RESULT), _product(call)
    if (finish := Epilogue.of(made.program, made.task, len(order) - 1)) is None:
        return None
    if is_packed:
        packed = product.packed(call.op.trans_B)
        factors[1] = Opaque("panels", packed.nbytes, packed)
    kernel = Multiply(product, is_packed, options.threads, finish)
    return offer(kernel, {**made.input_layouts, **factors}, order, made.overwrites[0])
