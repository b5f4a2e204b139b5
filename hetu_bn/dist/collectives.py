"""Kernels for the collectives: MPI on the host, NCCL on a GPU."""

import functools
from collections.abc import Sequence
from typing import Any

from hetu_bn.backends import numpy
from hetu_bn.backends.base import Backend
from hetu_bn.backends.steps import Offer, Options, Step, plain
from hetu_bn.core.devices import Call
from hetu_bn.dist import mpi, nccl
from hetu_bn.ops.state.collective import AgreeOp, CollectiveOp, Peers

NCCL = Backend("nccl", "gpu")  # registered once the ranks have connected


def _kernel(op: CollectiveOp, step: Step, peers: Peers, library: str) -> Offer:
    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return functools.partial(op.exchange, peers, outputs, inputs)

    layouts = {index: plain(value.shape) for index, value in enumerate(step.inputs)}
    return Offer(bind, library, input_layouts=layouts)


@numpy.BACKEND.rule(CollectiveOp)
def over_mpi(op: CollectiveOp, step: Step, options: Options) -> Offer:
    """Exchanges host arrays. With one rank there is nothing to exchange."""
    if options.ranks == 1:
        return numpy.reference(op, step, options)
    return _kernel(op, step, mpi.world(), "MPI")


@NCCL.rule(CollectiveOp)
def over_nccl(op: CollectiveOp, step: Step, options: Options) -> Offer:
    """Exchanges GPU arrays."""
    return _kernel(op, step, nccl.connection(step.device), "NCCL")


@numpy.BACKEND.rule(AgreeOp)
def handshake(op: AgreeOp, step: Step, options: Options) -> Offer:
    """Checks that all ranks are about to run the same collectives."""
    return Offer(lambda *arrays: functools.partial(mpi.world().begin_run, op.agenda), "MPI")
