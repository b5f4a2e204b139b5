"""Copies: between layouts, into the formats of our own kernels, and of constants."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from cpu_links.jit import target, transpose
from cpu_links.jit.convolution.direct.packing import PackedFilter
from cpu_links.jit.convolution.winograd.filters import TransformedFilter
from hetu_bn.backends.base import Declined, require
from hetu_bn.backends.numba.common import BACKEND, GENERATOR
from hetu_bn.backends.steps import NO_KERNEL, Offer, Opaque, Options, Step, Value
from hetu_bn.core.devices import Call
from hetu_bn.ops.base.basic import ConstantOp
from hetu_bn.ops.base.planned import ReorderOp


@BACKEND.rule(ReorderOp)
def reorder(op: ReorderOp, step: Step, options: Options) -> Offer:
    (x,), (out,), threads = step.inputs, step.outputs, options.threads
    require(not isinstance(x.layout, Opaque), NO_KERNEL)
    if isinstance(out.layout, Opaque):
        packed = out.layout.details
        if not isinstance(packed, TransformedFilter | PackedFilter):
            raise Declined(NO_KERNEL)
        return Offer(lambda i, o, _: packed.bind(i[0], o[0], threads), out.layout.name)
    shape = _as_matrices(x, out)
    if shape and x.size and x.dtype.itemsize == 4 and max(shape[1:]) >= target.current.lanes:
        return Offer(lambda i, o, _: transpose.bind(shape, i[0], o[0], threads), "transpose")
    return GENERATOR.copy(op, step, options)


def _as_matrices(x: Value, out: Value) -> tuple[int, int, int] | None:
    """(matrices, rows, columns), if the copy swaps the last two runs of axes in memory."""
    old, new = ([axis for axis in each.order if x.shape[axis] > 1] for each in (x, out))
    for start, middle in itertools.combinations(range(len(old)), 2):
        runs = old[:start], old[start:middle], old[middle:]
        if new == runs[0] + runs[2] + runs[1]:
            count, rows, columns = (math.prod(x.shape[axis] for axis in run) for run in runs)
            return count, rows, columns
    return None


@BACKEND.rule(ConstantOp)
def constant(op: ConstantOp, step: Step, options: Options) -> Offer:
    (out,) = step.outputs
    value = np.require(op.value, out.dtype, "C")
    copy = GENERATOR.copy(op, Step(op, [out], [out], step.device, []), options)

    def bind(inputs: Sequence[Any], outputs: Sequence[Any], scratch: Any) -> Call:
        return copy.bind([value], outputs, scratch)

    return Offer(bind, copy.implementation)
