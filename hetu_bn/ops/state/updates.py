"""Builds an optimizer's part of the graph: accumulation, then clipping, then the update."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from hetu_bn.core.dtypes import FLOAT32, FLOAT64, HALVES, DType, widened
from hetu_bn.core.placement import HOST, Context, context
from hetu_bn.graph.autodiff import derivation
from hetu_bn.graph.backward import LossScale
from hetu_bn.graph.node import Op
from hetu_bn.graph.origin import current_origin, with_origin
from hetu_bn.graph.variables import VariableOp, slot, training_number
from hetu_bn.kernels.optimizers import SETTINGS, SLOTS
from hetu_bn.ops.base.basic import ModeSwitchOp, StopGradientOp, zeroslike_op
from hetu_bn.ops.base.writes import WriteOp
from hetu_bn.ops.math.arithmetic import sum_op
from hetu_bn.ops.math.reduction import reduce_sum_op
from hetu_bn.ops.state.loss_scale import RescaleOp
from hetu_bn.ops.state.optimizer import (
    AccumulateOp,
    ClipFactorOp,
    ClippedUpdateOp,
    OptimizerOp,
    SettingsOp,
    SquaredNormsOp,
    UpdateOp,
)

Gradients = dict[VariableOp, Op]


def optimizer_node(
    grads: Gradients,
    optimizers: Mapping[VariableOp, Any],
    clip_norm: float | None,
    accumulate: int,
    scaling: LossScale | None,
    first_inputs: Sequence[Op],
    attributes: Mapping[str, Any],
) -> Op:
    """The node that updates each variable by its optimizer. It gets the last two arguments.

    With `scaling`, the gradients are those of the scaled loss.
    """
    by_kind: dict[tuple[Any, Context | None, DType], Gradients] = {}
    owned: dict[Any, list[VariableOp]] = {}
    for variable, grad in grads.items():
        optimizer = optimizers[variable]
        by_kind.setdefault((optimizer, variable.ctx, variable.dtype), {})[variable] = grad
        owned.setdefault(optimizer, []).append(variable)
    groups, attributes, others = list(by_kind.values()), dict(attributes), list[Op]()
    attributes.update(optimizers=tuple(owned), groups=tuple(map(tuple, owned.values())))
    unreached = _unreached(grads, training=False), _unreached(grads, training=True)
    idle = unreached[0] & unreached[1]
    with with_origin(current_origin()._replace(part="update")):
        if accumulate > 1:
            counter, adding, clearing = _accumulate(groups, scaling)
            attributes.update(accumulate=accumulate, counter=counter, accumulating=tuple(adding))
            others = [*adding, *clearing]
        moving = [{v: grad for v, grad in group.items() if v not in idle} for group in groups]
        clipping: list[dict[str, Any]] = [{} for _ in groups]
        if any(moving) and (clip_norm is not None or scaling):
            factor, norms = _clip(moving, math.inf if clip_norm is None else clip_norm, scaling)
            clipping = [{"factor": factor, "norms": each} for each in norms]
            if scaling:
                others.append(RescaleOp(*scaling, *scaling, factor, ctx=scaling.scale.ctx))
        updates: list[Op] = []
        scale = scaling.scale if scaling else None
        for group, part, clip in zip(groups, moving, clipping, strict=True):
            optimizer = optimizers[next(iter(group))]
            by_mode = tuple(tuple(v for v in part if v in each) for each in unreached)
            updates += _update(optimizer, group, part, scale=scale, unreached=by_mode, **clip)
        return OptimizerOp(*first_inputs, *updates, *others, **attributes)


def _unreached(grads: Gradients, training: bool) -> set[VariableOp]:
    """The variables whose gradient, in runs of this mode, is only zeros that stand for none."""
    found = {v: how for v, grad in grads.items() if (how := derivation(grad)) is not None}
    reached: set[Op] = set()
    pending = list({output: None for how in found.values() for output in how.outputs})
    while pending:
        if (node := pending.pop()) in reached or isinstance(node, StopGradientOp):
            continue
        reached.add(node)
        is_switch = isinstance(node, ModeSwitchOp) and node.training is None
        pending += [node.inputs[not training]] if is_switch else node.value_inputs
    return {v for v, how in found.items() if not (how.reached and how.variable in reached)}


def _clip(
    groups: Sequence[Gradients], limit: float, scaling: LossScale | None
) -> tuple[Op, list[Op | None]]:
    """The factor for all these gradients, and the squared norms of each group that has any."""
    norms: list[Op | None]
    norms = [SquaredNormsOp(*g.values(), ctx=_device(g)) if g else None for g in groups]
    with context(_device(next(filter(None, groups)))):
        squares = sum_op([reduce_sum_op(each, None) for each in norms if each is not None])
        scale = [scaling.scale] if scaling else []
        return ClipFactorOp(squares, *scale, limit=limit, name="clip_norm"), norms


def _device(group: Gradients) -> Context | None:
    return next(iter(group)).ctx


def _accumulate(
    groups: Sequence[Gradients], scaling: LossScale | None
) -> tuple[VariableOp, list[Op], list[Op]]:
    """Replaces each gradient by its mean with the earlier ones.

    Returns the counter of those, the writes of a run that only accumulates, and the writes that go
    with an update. The new variables are optional, so `accumulate` may change between checkpoints.
    """
    with context(HOST):  # where the executor reads it before each run, to choose the plan
        counter = training_number("accumulated_gradients", 0)
        count = counter + 1
        adding: list[Op] = [WriteOp(counter, count)]
        clearing: list[Op] = [WriteOp(counter, zeroslike_op(counter))]
    for group in groups:
        with context(_device(group)):
            dtype = widened(next(iter(group)).dtype)
            sums = [slot(v, "gradient_sum", dtype, optional=True, terms=counter) for v in group]
            writes = tuple(range(len(sums)))
            terms = list(group.values())
            if scaling:  # the sums are unscaled, so that they hold under any later scale
                scale = scaling.like(sums[0])
                terms = [grad.astype(dtype) / scale for grad in terms]
            adding.append(AccumulateOp(*sums, *terms, writes=writes))
            clearing.append(AccumulateOp(*sums, writes=writes))
            divisor = count.astype(dtype).reshape(())
            for (variable, grad), total in zip(group.items(), sums, strict=True):
                earlier = total * scale if scaling else total
                group[variable] = (earlier + grad.astype(dtype)) / divisor
    return counter, adding, clearing


def _update(
    optimizer: Any,
    group: Gradients,
    moving: Gradients,
    factor: Op | None = None,
    **attributes: Any,
) -> list[Op]:
    """The nodes for the group's update, which changes only the variables that are `moving`.

    The others have slots too, so that stored state does not depend on where a gradient is stopped.
    """
    rule, states, steps = optimizer._rule_for_a_graph(), dict[VariableOp, list[Op]](), list[Op]()
    role = str(optimizer._first)
    with context(_device(group)):
        for variable in group:
            dtype, start = widened(variable.dtype), optimizer._slot_start
            state = states[variable] = [variable]
            state += [slot(variable, name, dtype, start, role=role) for name in SLOTS[rule.kind]]
            if variable.dtype in HALVES:  # in which small updates would round away
                state.append(slot(variable, "float32", FLOAT32, optional=True))
        if rule.counts_steps:
            owner = min(group, key=lambda variable: variable.optional)  # one that checkpoints have
            steps.append(slot(owner, "steps", FLOAT64, shape=(1,)))
        held = [*itertools.chain(*states.values()), *steps] if len(moving) < len(group) else []
        if not moving:
            return held
        settings = SettingsOp(
            name="optimizer_settings",
            optimizer=optimizer,
            element_type=FLOAT64,
            declared_shape=(len(SETTINGS),),
        )
        written = [*(node for variable in moving for node in states[variable]), *steps]
        attributes.update(rule=rule, count=len(moving), writes=tuple(range(len(written))))
        if factor is None:
            return [*held, UpdateOp(*written, *moving.values(), settings, **attributes)]
        return [*held, ClippedUpdateOp(*written, *moving.values(), factor, settings, **attributes)]
