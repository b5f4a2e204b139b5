"""Matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from hetu_bn.core.dtypes import Array
from hetu_bn.core.errors import ShapeError
from hetu_bn.core.placement import Ctx
from hetu_bn.core.shapes import Shape, broadcast, require_broadcasts_to, require_rank
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.ops.math.reduction import SumToOp


class BatchMatMulOp(Builtin):
    """a @ b over the last two axes, plus a third input if there is one. Other axes broadcast."""

    takes_epilogue = True
    trans_A: bool
    trans_B: bool

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        a, b, *bias = input_shapes
        if min(len(a), len(b)) < 2:
            raise ShapeError(f"both operands must have rank 2 or more, got {a} and {b}")
        rows, inner = (a[-1], a[-2]) if self.trans_A else a[-2:]
        other_inner, columns = (b[-1], b[-2]) if self.trans_B else b[-2:]
        if inner != other_inner:
            raise ShapeError(
                f"expected equal inner sizes, got {inner} from {a} and {other_inner} from {b}"
            )
        shape = (*broadcast(a[:-2], b[:-2]), rows, columns)
        if bias:
            require_broadcasts_to(bias[0], shape, "bias")
        return shape

    def flops(self, input_shapes: Sequence[Shape], shape: Shape) -> int:
        return 2 * math.prod(shape) * input_shapes[0][-2 if self.trans_A else -1]

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        a, b = self.inputs[:2]
        product = matmul_op if isinstance(self, MatMulOp) else batch_matmul_op
        if self.trans_A:
            grad_a = product(b, output_grad, self.trans_B, True)
        else:
            grad_a = product(output_grad, b, False, not self.trans_B)
        if self.trans_B:
            grad_b = product(output_grad, a, True, self.trans_A)
        else:
            grad_b = product(a, output_grad, not self.trans_A, False)
        pairs = zip((grad_a, grad_b, output_grad), self.inputs, strict=False)
        return [SumToOp(grad, node) for grad, node in pairs]

    def evaluate(self, out: Array, a: Array, b: Array, bias: Array | None = None) -> None:
        a = a.swapaxes(-1, -2) if self.trans_A else a
        b = b.swapaxes(-1, -2) if self.trans_B else b
        np.matmul(a, b, out=out)
        if bias is not None:
            out += bias


class MatMulOp(BatchMatMulOp):
    """`BatchMatMulOp` for two matrices."""

    def infer_shape(self, input_shapes: Sequence[Shape]) -> Shape:
        require_rank(input_shapes[0], 2, "node_A")
        require_rank(input_shapes[1], 2, "node_B")
        return super().infer_shape(input_shapes)


def matmul_op(
    node_A: Op, node_B: Op, trans_A: bool = False, trans_B: bool = False, ctx: Ctx = None
) -> Op:
    """The product of two matrices. `trans_A` and `trans_B` transpose them first, without a copy."""
    return MatMulOp(node_A, node_B, trans_A=bool(trans_A), trans_B=bool(trans_B), ctx=ctx)


def batch_matmul_op(
    node_A: Op, node_B: Op, trans_A: bool = False, trans_B: bool = False, ctx: Ctx = None
) -> Op:
    """`matmul_op` over the last two axes, as `A @ B` gives it. The other axes broadcast."""
    return BatchMatMulOp(node_A, node_B, trans_A=bool(trans_A), trans_B=bool(trans_B), ctx=ctx)


def linear_op(
    node_A: Op, node_B: Op, bias: Op, trans_A: bool = False, trans_B: bool = False, ctx: Ctx = None
) -> Op:
    """`matmul_op`, plus a bias that broadcasts to the product."""
    return MatMulOp(node_A, node_B, bias, trans_A=bool(trans_A), trans_B=bool(trans_B), ctx=ctx)
