"""Lets a group compute large values again from what it reads anyway, so they need not be kept."""

from collections.abc import Sequence

from hetu_bn.backends.shared.compose import Space
from hetu_bn.backends.steps import Step, Value
from hetu_bn.ops.base.described import DescribedOp
from hetu_bn.planner.groups import Group, Grouping, inputs_of

_MOST_RECOMPUTED = 8  # steps


def recompute(grouping: Grouping, group: Group) -> None:
    """A large value that follows from the group's other inputs need not be stored or read."""
    assert group.space is not None
    inputs = [x for x in inputs_of(group.steps) if x.shape == group.space.shape]
    at_hand, copies = {x: x for x in inputs}, list[Step]()
    made_at = {x: grouping.place[x.producer] for x in inputs if x.producer}
    for value in sorted(made_at, key=made_at.__getitem__):
        others, added = {x: at_hand[x] for x in at_hand if x is not value}, list[Step]()
        if any(grouping.domains[s].box for s in group.steps if value in s.inputs):
            continue
        if _derive(grouping, value, group, others, added, _MOST_RECOMPUTED - len(copies)):
            at_hand, copies = others, copies + added
    for step in group.steps:
        step.inputs = [at_hand.get(value, value) for value in step.inputs]
    group.steps, group.at_hand = copies + group.steps, at_hand


def restore(grouping: Grouping, groups: Sequence[Group]) -> list[Group]:
    """Frees activations that only a library call of the backward pass still needs.

    A filter's gradient, say, needs the layer's input. The gradient of the norm before that layer
    can compute the input again from what it reads anyway, so the filter's is moved after it.
    """
    grouping.find_readers(groups)
    moved = set[Group]()
    for group in (group for group in groups if group.leader and group.at_hand):
        end = grouping.place_of(group)
        for value in _followers(grouping, group):
            assert value.producer is not None
            part = value.producer.part
            late = [step for step in grouping.readers[value] if step.part != part]
            can_wait = all(_can_wait(grouping, step, end) for step in late)
            if not late or value in grouping.kept or not can_wait:
                continue
            at_hand, added = dict(group.at_hand), list[Step]()
            if not _derive(grouping, value, group, at_hand, added, _MOST_RECOMPUTED):
                continue
            group.steps[-1:-1], group.at_hand = added, at_hand
            for step in late:
                step.inputs = [at_hand[value] if x is value else x for x in step.inputs]
                grouping.readers[value].remove(step)
                if grouping.place[step] <= end:
                    grouping.place[step] = end
                    moved.add(grouping.group_of[step])
    return sorted(groups, key=lambda group: (grouping.place_of(group), group in moved))


def _followers(grouping: Grouping, group: Group) -> list[Value]:
    """What an earlier pass computed, element by element, from the group's large inputs."""
    assert group.leader is not None
    found = [x for x, stand_in in group.at_hand.items() if x is stand_in]
    count, part = len(found), group.leader.part
    for value in found:  # a breadth-first search: the list grows meanwhile
        for step in grouping.readers[value]:
            is_earlier = step in grouping.domains and step.part != part
            if is_earlier and grouping.place[step] < grouping.place[group.leader]:
                out = step.outputs[0]
                is_new = out.shape == value.shape and out not in found
                if is_new and len(found) < count + _MOST_RECOMPUTED:
                    found.append(out)
    return found[count:]


def _can_wait(grouping: Grouping, step: Step, end: int) -> bool:
    """Whether this is a library call whose results nothing needs up to that place."""
    if step in grouping.domains or step not in grouping.place or step.writes:
        return False
    readers = (reader for value in step.outputs for reader in grouping.readers[value])
    return all(
        r in grouping.place and grouping.place_of(grouping.group_of[r]) > end for r in readers
    )


def _derive(
    grouping: Grouping,
    value: Value,
    group: Group,
    at_hand: dict[Value, Value],
    added: list[Step],
    room: int,
) -> bool:
    """Adds steps that compute the value again from those at hand, and from small ones."""
    step, space = value.producer, group.space
    assert space is not None
    if value in at_hand:
        return True
    if step is None or room <= len(added) or grouping.group_of[step].backend is not group.backend:
        return False
    assert isinstance(step.op, DescribedOp)
    domain, own = grouping.domains[step], Space.of(grouping.domains[step])
    if domain.box or step.device != group.steps[-1].device or value is not step.outputs[0]:
        return False
    replay = step.op.replay(step.inputs, step.outputs)
    if replay is None or own not in (space, Space(space.shape, None)):
        return False
    op, sources = replay
    large = [x for x in sources if x.size == value.size]
    if any(x.shape != value.shape for x in large) or any(
        x.producer and grouping.group_of[x.producer] is group for x in sources
    ):
        return False
    if not all(_derive(grouping, x, group, at_hand, added, room - 1) for x in large):
        return False
    inputs = [at_hand.get(x, x) for x in sources]
    outputs = [y.sibling(y.layout) for y in step.outputs]
    added.append(Step(op, inputs, outputs, step.device, [], like=step.like))
    at_hand[value] = outputs[0]
    return True
