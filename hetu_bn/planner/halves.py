"""Cuts a plan in two, for a caller who runs the backward pass later, with other work in between.

The passes are planned together, so that the backward one recomputes what it can. What it still
needs of the forward one is saved in memory that the caller feeds to both.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hetu_bn.backends.registry import choose
from hetu_bn.backends.steps import Step, Value
from hetu_bn.core.devices import BYTE
from hetu_bn.graph.node import Op
from hetu_bn.graph.variables import PlaceholderOp
from hetu_bn.ops.base.planned import ReorderOp
from hetu_bn.planner.memory import is_small, place
from hetu_bn.planner.plan import Plan


class Halves(NamedTuple):
    """Two plans that own no state: they are fed their variables, and write none."""

    first: Plan
    second: Plan
    saved: dict[Op, int]  # feeds of so many bytes, which the first fills and the second uses up


def cut(plan: Plan, count: int) -> Halves:
    """The first half gives the first `count` results, and the second half the others."""
    results = [value for value in plan.results if value]
    first = _steps_for(plan.steps, results[:count])
    done = set(first)
    second = _steps_for([step for step in plan.steps if step not in done], results[count:])
    read = {value.root for value in (*_inputs(second), *results[count:])}
    holders = {
        value: _holder(value) for step in first for value in step.results if value.root in read
    }
    for step in second:  # where the whole plan wrote over an input, so does this half
        held = {_span(x.root): holders[x.root] for x in step.inputs if x.root in holders}
        holders.update((y, held[_span(y)]) for y in step.results if _span(y) in held)
    return Halves(
        _half(plan, first, results[:count], holders),
        _half(plan, second, results[count:], holders),
        {holder.node: holder.nbytes for holder in holders.values()},
    )


def _span(value: Value) -> object:
    """Equal for two values that have the same place in the arena."""
    return (value.offset, value.nbytes) if value.storage == "arena" else value


def _inputs(steps: Sequence[Step]) -> list[Value]:
    return [value for step in steps for value in step.inputs]


def _steps_for(steps: Sequence[Step], values: Sequence[Value]) -> list[Step]:
    """Those of the steps that the values come from."""
    needed, found = {value.root for value in values}, []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            found.append(step)
            needed.update(value.root for value in step.inputs)
    return found[::-1]


def _holder(value: Value) -> Value:
    """A feed of bytes with room for the value."""
    slot = PlaceholderOp(name=value.node.name, element_type=BYTE)
    return Value((value.nbytes,), BYTE, value.device, slot, (0,), storage="feed")


def _half(
    whole: Plan, steps: Sequence[Step], results: Sequence[Value], holders: Mapping[Value, Value]
) -> Plan:
    """A plan with copies of these steps and their values, since it has an arena of its own."""
    plan, twins = Plan(whole.options, whole.training), dict[Value, Value]()

    def twin(value: Value) -> Value:
        if value not in twins:
            own = twins[value] = dataclasses.replace(value)
            if value.root in holders:
                own.base, own.storage = holders[value.root], "arena"
            elif value.base:
                own.base = twin(value.base)
            elif value.storage == "variable" or whole.feeds.get(value.node) is value:
                own.storage, plan.feeds[value.node] = "feed", own
        return twins[value]

    def copied(step: Step) -> Step:
        inputs, outputs = ([*map(twin, values)] for values in (step.inputs, step.outputs))
        return dataclasses.replace(step, inputs=inputs, outputs=outputs)

    plan.prepare = [*map(copied, _steps_for(whole.prepare, [*_inputs(steps), *results]))]
    plan.steps = [*map(copied, steps)]
    # The caller may write to a result, so it shares no memory with what is saved.
    plan.results = [_copy(plan, twin(x)) if x.root in holders else twin(x) for x in results]
    place(plan)
    # Only now, or the small ones would be moved into the arena.
    plan.feeds.update((holder.node, holder) for holder in holders.values())
    return plan


def _copy(plan: Plan, value: Value) -> Value:
    """Appends a step that copies the value into a result."""
    result = value.sibling(value.layout)
    result.storage = "arena" if is_small(result) else "result"
    step = Step(ReorderOp(name=value.node.name), [value], [result], value.device, [])
    step.kernel, step.backend, step.refusals = choose(step, plan.options)
    plan.steps.append(step)
    return result
