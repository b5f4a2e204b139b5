"""Builds an optimizer's part of the graph: accumulation, then clipping, then the update."""

from collections.abc import Mapping, Sequence
from typing import Any

from hetu_bn.dtypes import FLOAT32, FLOAT64, HALVES, DType, widened
from hetu_bn.graph.node import Op
from hetu_bn.graph.origin import current_origin, with_origin
from hetu_bn.graph.variables import ConstantSampler, VariableOp, slot
from hetu_bn.kernels.optimizers import SLOTS
from hetu_bn.ops.arithmetic import sum_op
from hetu_bn.ops.assign import WriteOp
from hetu_bn.ops.basic import zeroslike_op
from hetu_bn.ops.optimizer import (
    AccumulateOp,
    ClipFactorOp,
    ClippedUpdateOp,
    LearningRateOp,
    OptimizerOp,
    SquaredNormsOp,
    UpdateOp,
)
from hetu_bn.ops.reduction import reduce_sum_op
from hetu_bn.placement import HOST, Context, context

Gradients = dict[VariableOp, Op]


def optimizer_node(
    grads: Gradients,
    optimizers: Mapping[VariableOp, Any],
    clip_norm: float | None,
    accumulate: int,
    first_inputs: Sequence[Op],
    attributes: Mapping[str, Any],
) -> Op:
    """The node that updates each variable by its optimizer. It gets the last two arguments."""
    by_kind: dict[tuple[Any, Context | None, DType], Gradients] = {}
    for variable, grad in grads.items():
        by_kind.setdefault((optimizers[variable], variable.ctx, variable.dtype), {})[variable] = (
            grad
        )
    groups, attributes, others = list(by_kind.values()), dict(attributes), list[Op]()
    attributes.update(optimizers=tuple(dict.fromkeys(optimizers.values())))
    with with_origin(current_origin()._replace(part="update")):
        if accumulate > 1:
            counter, adding, clearing = _accumulate(groups)
            attributes.update(accumulate=accumulate, counter=counter, accumulating=tuple(adding))
            others = [*adding, *clearing]
        if clip_norm is None:
            updates = [_update(optimizers, group) for group in groups]
        else:
            norms = [SquaredNormsOp(*group.values(), ctx=_device(group)) for group in groups]
            with context(_device(groups[0])):
                squares = sum_op([reduce_sum_op(each, None) for each in norms])
                factor = ClipFactorOp(squares, limit=clip_norm, name="clip_norm")
            pairs = zip(groups, norms, strict=True)
            updates = [_update(optimizers, group, factor, norms=each) for group, each in pairs]
        return OptimizerOp(*first_inputs, *updates, *others, **attributes)


def _device(group: Gradients) -> Context | None:
    return next(iter(group)).ctx


def _accumulate(groups: Sequence[Gradients]) -> tuple[VariableOp, list[Op], list[Op]]:
    """Replaces each gradient by its mean with the earlier ones.

    Returns the counter of those, the writes of a run that only accumulates, and the writes that go
    with an update. The new variables are optional, so `accumulate` may change between checkpoints.
    """
    with context(HOST):  # where the executor reads it before each run, to choose the plan
        counter = VariableOp(
            name="accumulated_gradients",
            kind="slot",
            optional=True,
            declared_shape=(1,),
            element_type=FLOAT64,
            sample=ConstantSampler(0),
        )
        count = counter + 1
        adding: list[Op] = [WriteOp(counter, count)]
        clearing: list[Op] = [WriteOp(counter, zeroslike_op(counter))]
    for group in groups:
        with context(_device(group)):
            dtype = widened(next(iter(group)).dtype)
            sums = [slot(v, "gradient_sum", dtype, optional=True, terms=counter) for v in group]
            writes = tuple(range(len(sums)))
            adding.append(AccumulateOp(*sums, *group.values(), writes=writes))
            clearing.append(AccumulateOp(*sums, writes=writes))
            divisor = count.astype(dtype).reshape(())
            for (variable, grad), total in zip(group.items(), sums, strict=True):
                group[variable] = (total + grad.astype(dtype)) / divisor
    return counter, adding, clearing


def _update(
    optimizers: Mapping[VariableOp, Any], group: Gradients, *factor: Op, **attributes: Any
) -> Op:
    optimizer = optimizers[next(iter(group))]
    rule, state = optimizer._rule, list[Op]()
    with context(_device(group)):
        for variable in group:
            dtype = widened(variable.dtype)
            state.append(variable)
            state += [slot(variable, n, dtype, optimizer._slot_start) for n in SLOTS[rule.kind]]
            if variable.dtype in HALVES:  # in which small updates would round away
                state.append(slot(variable, "float32", FLOAT32, optional=True))
        if rule.counts_steps:
            owner = min(group, key=lambda variable: variable.optional)  # one that checkpoints have
            state.append(slot(owner, "steps", FLOAT64, shape=(1,)))
        rate = LearningRateOp(
            name="learning_rate", optimizer=optimizer, element_type=FLOAT64, declared_shape=(1,)
        )
        attributes.update(rule=rule, count=len(group), writes=tuple(range(len(state))))
        kind = ClippedUpdateOp if factor else UpdateOp
        return kind(*state, *group.values(), *factor, rate, **attributes)
