"""The GPU's steps that are not generated: sorting, checks and copies."""

import functools
from collections.abc import Sequence
from typing import Any

from gpu_links.kernels import sort
from hetu_bn.backends import copies
from hetu_bn.backends.cupy.common import BACKEND, GENERATOR, plain_inputs
from hetu_bn.backends.shared.argmax import argmax
from hetu_bn.backends.steps import Offer, Options, Step
from hetu_bn.core.devices import Call, open_device
from hetu_bn.kernels.native import chain
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.base.planned import ReorderOp, TransferOp
from hetu_bn.ops.math.reduction import ArgmaxOp
from hetu_bn.ops.math.sorting import ArgsortOp
from hetu_bn.ops.norm.batch_norm.inplace import CheckInvertibleOp

BACKEND.rule(ReorderOp)(GENERATOR.copy)
BACKEND.rule(ArgmaxOp)(functools.partial(argmax, GENERATOR))
BACKEND.rule(ConstantOp)(copies.constant)
BACKEND.rule(TransferOp)(copies.transfer)


@BACKEND.rule(ArgsortOp)
def argsort(op: ArgsortOp, step: Step, options: Options) -> Offer:
    """A merge sort, with one launch for each doubling of the sorted runs."""
    (out,) = step.outputs

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        axis = op.axis % len(out.shape)
        return chain(sort.bind(inputs[0], outputs[0], scratch, axis, op.descending))

    return Offer(bind, "merge sort", plain_inputs(step), scratch_bytes=out.nbytes)


@BACKEND.rule(CheckInvertibleOp)
def check_invertible(op: CheckInvertibleOp, step: Step, options: Options) -> Offer:
    """The host judges a copy of the parameters, once the rest of the run is under way."""
    judge = functools.partial(op.evaluate_all, [])

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        device = open_device(step.device)
        check = functools.partial(device.check, inputs, judge) if inputs else chain([])
        # Among ranks a run may start again only before its first collective.
        return check if options.ranks == 1 else chain([check, device.finish_checks])

    return Offer(bind, "checked on the host", plain_inputs(step))
