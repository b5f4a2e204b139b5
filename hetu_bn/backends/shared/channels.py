"""Seeing a tensor of any rank and layout as (outer, channels, inner)."""

import math
from collections.abc import Sequence

from hetu_bn.backends.base import require
from hetu_bn.backends.steps import Layout, Order, Step, Value
from hetu_bn.ops.norm.batch_norm.nodes import BatchNormPass
from hetu_bn.ops.norm.batch_norm.settings import FULL_SIZE_ROLES


def around_axes(x: Value, axes: Sequence[int]) -> tuple[int, int, int]:
    """The number of elements in memory outside these axes, in them, and inside them."""
    order = [axis for axis in x.order if x.shape[axis] != 1]
    wanted = [axis for axis in axes if axis in order]
    start = order.index(wanted[0]) if wanted else 0
    end = start + len(wanted)
    require(order[start:end] == wanted, "the axes that stay are not neighbours in memory")
    outer, channels, inner = (
        math.prod(x.shape[axis] for axis in part) for part in (order[:start], wanted, order[end:])
    )
    return outer, channels, inner


def full_size_inputs(op: BatchNormPass) -> dict[str, int]:
    return {role: index for index, role in enumerate(op.roles) if role in FULL_SIZE_ROLES}


def alike_layouts(
    op: BatchNormPass, step: Step, order: Order
) -> tuple[dict[int, Layout], dict[int, Layout]]:
    """Layouts for the inputs and outputs: `order` for all of full size, and plain for the rest."""
    full_size = full_size_inputs(op).values()
    inputs: dict[int, Layout] = {
        index: order if index in full_size else tuple(range(len(value.shape)))
        for index, value in enumerate(step.inputs)
    }
    outputs = (i for i, role in enumerate(op.output_roles) if role in FULL_SIZE_ROLES)
    return inputs, dict.fromkeys(outputs, order)
