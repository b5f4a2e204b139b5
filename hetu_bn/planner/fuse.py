"""Joins steps that run over the same space into one. It knows kinds of step, and no op by name.

Maps and reductions form `groups`, which `recompute` what they can. Each group then becomes one
step, and a group of maps may become the epilogue of the library call before it.
"""

from collections.abc import Sequence

from hetu_bn.backends import registry
from hetu_bn.backends.steps import Step
from hetu_bn.graph.builtin import Builtin
from hetu_bn.planner.groups import Group, Grouping, inputs_of
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.recompute import recompute, restore
from hetu_bn.planner.rewrite import prune

_LONGEST_CHAIN = 8  # a library call and its epilogue's steps


def fuse(plan: Plan) -> None:
    grouping = Grouping(plan)
    groups = grouping.group()
    for group in groups:
        if group.backend and group.backend.generates:
            recompute(grouping, group)
    groups = restore(grouping, groups)
    live = set(prune([step for group in groups for step in group.steps], grouping.kept))
    for group in groups:
        group.steps = [step for step in group.steps if step in live]
    plan.steps = _finish(grouping, [group for group in groups if group.steps])
    for step in plan.steps:
        for value in step.outputs:
            value.producer = step


def _finish(grouping: Grouping, groups: Sequence[Group]) -> list[Step]:
    grouping.find_readers(groups)
    steps: dict[Step, list[Step]] = {}  # what stands in each one's place
    owner: dict[Step, Step] = {}
    for group in groups:
        for step in _steps_of(grouping, group):
            steps[step] = [step]
            owner.update(dict.fromkeys(step.unfused, step))
    for step in reversed(steps):
        if isinstance(step.op, Builtin) and step.op.takes_epilogue and not step.parts:
            _add_epilogue(grouping, step, steps, owner)
    return [step for now in steps.values() for step in now]


def _steps_of(grouping: Grouping, group: Group) -> Sequence[Step]:
    if len(group.steps) == 1:
        return group.steps
    reductions = (
        s for s in group.steps if s in grouping.domains and grouping.domains[s].reduced is not None
    )
    leader = group.leader if group.leader in group.steps else next(reductions, group.steps[-1])
    assert leader is not None and group.backend is not None
    fused = _fused(grouping, leader, group.steps)
    takes = (
        group.backend.generates
        or registry.first_choice(fused, grouping.plan.options) is group.backend
    )
    return [fused] if takes else group.steps


def _fused(grouping: Grouping, leader: Step, parts: Sequence[Step]) -> Step:
    """The leader's inputs come first, and its outputs keep their places."""
    members, made = set(parts), [y for part in parts for y in part.outputs]
    wanted = [y for y in made if y in grouping.kept or not members.issuperset(grouping.readers[y])]
    first, *others = leader.outputs
    if first not in wanted:
        later = made[made.index(first) :]
        first = next((y for y in later if y in wanted and y not in others), first)
    outputs = list(dict.fromkeys([first, *others, *wanted]))
    external = inputs_of(parts)
    inputs = list(dict.fromkeys([*(x for x in leader.inputs if x in external), *external]))
    nodes = [node for part in parts for node in part.nodes]
    needed = [value in wanted for value in outputs]
    return Step(leader.op, inputs, outputs, leader.device, nodes, parts=[*parts], needed=needed)


def _add_epilogue(
    grouping: Grouping, call: Step, steps: dict[Step, list[Step]], owner: dict[Step, Step]
) -> None:
    """Fuses as many of the maps after the call as it can take without changing its back end."""
    options, out = grouping.plan.options, call.outputs[0]
    chain, ours = [call], registry.first_choice(call, options)
    numpy = registry.load("numpy")
    while len(chain) < _LONGEST_CHAIN and out not in grouping.kept:
        follower, *others = {owner[reader] for reader in grouping.readers[out]} or [call]
        if others or steps[follower] != [follower] or not _is_epilogue(grouping, follower, call):
            break
        backend = grouping.group_of[follower.unfused[-1]].backend
        # A slower back end's call must not take maps away from the one that generates kernels.
        if backend is None or not (backend is ours or (backend.generates and ours is not numpy)):
            break
        chain.append(follower)
        (out,) = follower.results
    while len(chain) > 1:
        fused = _fused(grouping, call, [part for step in chain for part in step.unfused])
        if registry.first_choice(fused, options) is ours:
            steps.update({step: [] for step in chain} | {chain[-1]: [fused]})
            return
        chain.pop()


def _is_epilogue(grouping: Grouping, step: Step, call: Step) -> bool:
    (out,), (source, *weights) = call.outputs, call.inputs
    if not all(part in grouping.domains for part in step.unfused) or step.device != call.device:
        return False
    domains = [grouping.domains[part] for part in step.unfused]
    if any((each.shape, each.reduced, each.box) != (out.shape, None, None) for each in domains):
        return False
    # The library may want its weights in a format of its own.
    shares_weights = source in weights or any(x in weights for x in step.inputs)
    is_alike = [(y.shape, y.dtype) for y in step.results] == [(out.shape, out.dtype)]
    return is_alike and not shares_weights
