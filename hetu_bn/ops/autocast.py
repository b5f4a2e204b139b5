"""Mixed precision: which ops compute in a narrow type, and which stay in float32."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hetu_bn.core.dtypes import FLOAT32, HALVES, DType, as_dtype, promote
from hetu_bn.core.placement import Ctx
from hetu_bn.graph.builtin import Builtin, input_filter
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.ops.base.basic import CastOp
from hetu_bn.ops.math.matmul import BatchMatMulOp
from hetu_bn.ops.math.reduction import ReduceSumOp
from hetu_bn.ops.nn import losses
from hetu_bn.ops.nn.convolution import ConvolutionLayer
from hetu_bn.ops.nn.cross_entropy import CrossEntropyOp

_NARROW = ConvolutionLayer, BatchMatMulOp
_FLOAT32 = (
    ReduceSumOp,
    CrossEntropyOp,
    losses.SoftmaxOp,
    losses.LogSoftmaxOp,
    losses.SoftmaxCrossEntropyOp,
    losses.BinaryCrossEntropyWithLogitsOp,
)


@contextmanager
def autocast(dtype: Any = "bfloat16") -> Iterator[None]:
    """Convolutions and matmuls that are defined inside compute in `dtype`, and give that type.

    Sums, means, softmax and losses that are defined inside give float32. Other ops keep the type
    of their inputs, and float64 is left alone. Variables, batch norm's statistics and updates
    stay float32. Gradients follow the forward pass, wherever they are defined.

    Under "float16", optimizers scale the loss so that small gradients do not underflow. An update
    whose gradients overflow is skipped, and halves the scale.

    Args:
        dtype: "bfloat16" or "float16". "float32" exempts a part of an enclosing block.

    >>> x, w = ht.placeholder_op("x"), ht.init.ones((3, 2))
    >>> with ht.autocast("bfloat16"):
    ...     y = ht.matmul_op(x, w)
    ...     loss = ht.reduce_mean_op(y * y, None)
    >>> print(w.dtype, y.dtype, loss.dtype)
    float32 bfloat16 float32
    """
    narrow = as_dtype(dtype)
    if not _is_castable(narrow):
        raise bad_argument("dtype", '"bfloat16", "float16" or "float32"', dtype)
    token = input_filter.set(functools.partial(_cast_inputs, narrow))
    try:
        yield
    finally:
        input_filter.reset(token)


def computes_in_float16(node: Op) -> bool:
    """Whether `autocast("float16")` chose this node's type."""
    return str(vars(node).get("_autocast")) == "float16"


def _is_castable(dtype: DType) -> bool:
    return dtype == FLOAT32 or dtype in HALVES


def _cast_inputs(narrow: DType, op: Builtin, inputs: Sequence[Op], ctx: Ctx) -> Sequence[Op]:
    if not all(isinstance(node, Op) and node.dtypes for node in inputs):
        return inputs  # for the op to complain about
    if isinstance(op, _NARROW) and _is_castable(promote(node.dtype for node in inputs)):
        vars(op)["_autocast"] = narrow
        return [x if x.dtype == narrow else CastOp(x, to=narrow, ctx=ctx) for x in inputs]
    if isinstance(op, _FLOAT32):
        return [CastOp(x, to=FLOAT32, ctx=ctx) if x.dtype in HALVES else x for x in inputs]
    return inputs
