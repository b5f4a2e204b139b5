"""Ops that every rank of a data-parallel job runs together."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from hetu_bn.core.dtypes import HALVES, Array, DType, floating
from hetu_bn.core.placement import Ctx
from hetu_bn.graph.builtin import Builtin
from hetu_bn.graph.node import Op
from hetu_bn.ops.base.arguments import bad_argument
from hetu_bn.ops.base.planned import PlannedOp
from hetu_bn.ops.base.structure import SameShapeOp


class Peers(Protocol):
    """The ranks, as one library reaches them. Arrays are contiguous, and of that library's kind."""

    size: int

    def sum(self, array: Any) -> None:
        """Replaces the array by its sum over the ranks."""

    def start_sum(self, array: Any) -> None:
        """The same, but the array may be touched again only after `finish`."""

    def finish(self) -> None:
        """Waits for every sum that was started."""

    def gather(self, array: Any) -> Any:
        """Every rank's array, along a new first axis."""


class CollectiveOp(Builtin):
    """An op that exchanges data between ranks, so that all of them must run it."""

    # Names what is exchanged. The ranks compare these texts to find out whether they agree.
    subject: str = "a node"

    def exchange(self, peers: Peers, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Outputs are plain. Written with calls that NumPy and CuPy arrays both answer."""
        raise NotImplementedError


class AllReduceOp(CollectiveOp, SameShapeOp):
    """The sum of the input over all ranks or, if `averages`, its mean."""

    averages: bool

    def output_dtypes(self) -> tuple[DType, ...]:
        dtype = self.inputs[0].dtype
        return (floating(dtype) if self.averages else dtype,)

    def gradient(self, output_grad: Op) -> Sequence[Op | None]:
        return [AllReduceOp(output_grad, averages=self.averages)]

    def evaluate(self, out: Array, x: Array) -> None:
        out[...] = x  # one rank

    def exchange(self, peers: Peers, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        (out,), (x,) = outputs, inputs
        total = out
        if out.dtype.itemsize == 2:  # MPI sums no half floats, and NCCL no 16-bit integers
            total = out.astype(np.float32 if out.dtype in HALVES else np.int32)
        total[...] = x
        peers.sum(total)
        if self.averages:
            total /= peers.size
        if total is not out:
            out[...] = total


def all_reduce_op(node: Op, mean: bool = False, ctx: Ctx = None) -> Op:
    """The node's sum, or with `mean` its mean, over all ranks. Outside a job, the node's value.

    The node must have the same shape on all ranks, and all of them must run this op.
    """
    if isinstance(node, Op) and node.dtypes and node.dtype.kind == "b":
        raise bad_argument("node", "of a float or integer type", node.dtype, wrong_type=True)
    return AllReduceOp(node, averages=bool(mean), ctx=ctx)


def _parts(bucket: Any, tensors: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Each tensor's stretch of the flat bucket, in its shape, and the tensor."""
    start = 0
    for tensor in tensors:
        yield bucket[start : start + tensor.size].reshape(tensor.shape), tensor
        start += tensor.size


class AllReduceStartOp(CollectiveOp, PlannedOp):
    """Packs gradients into one bucket, and starts to sum it."""

    def exchange(self, peers: Peers, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        for part, gradient in _parts(outputs[0], inputs):
            part[...] = gradient
        peers.start_sum(outputs[0])


class AllReduceWaitOp(CollectiveOp, PlannedOp):
    """Unpacks a bucket into averaged gradients. Reading it here keeps it alive while in flight."""

    def exchange(self, peers: Peers, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        (bucket,) = inputs
        peers.finish()
        bucket /= peers.size
        for part, gradient in _parts(bucket, outputs):
            gradient[...] = part


class AgreeOp(PlannedOp):
    """Comes before a run's first collective, and fails unless all ranks plan the same ones."""

    always_runs = True
    agenda: tuple[str, ...]
