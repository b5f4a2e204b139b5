"""Joins steps that run over the same space into one. It knows kinds of step, and no op by name.

Maps and reductions form groups, which move to the place of their last member. A group then
recomputes what it can from the values that it reads anyway, for itself and for the library calls
beside it, and a group of maps may become the epilogue of the library call before it.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hetu_bn.backends import registry
from hetu_bn.backends.base import Backend
from hetu_bn.backends.compose import Space, domain_of
from hetu_bn.graph.builtin import Builtin
from hetu_bn.ir import Step, Value
from hetu_bn.ops.described import DescribedOp, Domain
from hetu_bn.planner.plan import Plan
from hetu_bn.planner.rewrite import prune, writes_of

# Longer kernels take long to compile, run out of registers, and have few passes left to save.
_MOST_STEPS, _MOST_RECOMPUTED = 32, 8


@dataclass(eq=False)
class _Group:
    steps: list[Step]
    space: Space | None = None  # None: nothing can join it
    backend: Backend | None = None
    leader: Step | None = None
    # The steps outside that read its values, as far as the walk has come.
    readers: dict[Step, None] = field(default_factory=dict)
    # The large values that it reads or recomputes, each with what stands for it there.
    at_hand: dict[Value, Value] = field(default_factory=dict)


def fuse(plan: Plan) -> None:
    fusion = _Fusion(plan)
    groups = fusion.group()
    for group in groups:
        if group.backend and group.backend.generates:
            fusion.recompute(group)
    groups = fusion.restore(groups)
    live = set(prune([step for group in groups for step in group.steps], fusion.kept))
    for group in groups:
        group.steps = [step for step in group.steps if step in live]
    plan.steps = fusion.finish([group for group in groups if group.steps])
    for step in plan.steps:
        for value in step.outputs:
            value.producer = step


class _Fusion:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.kept = plan, set(plan.kept_values())
        self.group_of: dict[Step, _Group] = {}
        self.domains: dict[Step, Domain] = {}
        self.place = {step: index for index, step in enumerate(plan.steps)}
        self.readers: defaultdict[Value, list[Step]] = defaultdict(list)

    # Forming groups.

    def group(self) -> list[_Group]:
        for step in self.plan.steps:
            group = self.group_of[step] = _Group([step])
            sources = [self.group_of[x.producer] for x in step.inputs if x.producer]
            for source in sources:
                source.readers[step] = None
            if isinstance(step.op, DescribedOp) and not writes_of(step):
                self.domains[step] = domain_of(step)
                group.space, group.leader = (
                    Space.of(self.domains[step]),
                    step if step.op.leads else None,
                )
                group.backend = registry.first_choice(step, self.plan.options)
            if group.backend and group.backend.fused:
                for source in sorted(set(sources), key=self._place_of, reverse=True):
                    self._join(source, self.group_of[step])
        return sorted(set(self.group_of.values()), key=self._place_of)

    def _place_of(self, group: _Group) -> int:
        return self.place[group.steps[-1]]

    def _join(self, early: _Group, late: _Group) -> None:
        if early.backend is not late.backend or (early.leader and late.leader):
            return
        if early.leader and early.leader.op.origin.part != late.steps[-1].op.origin.part:
            return  # a gradient's maps are better off with the gradient's own leader
        if len(early.steps) + len(late.steps) > _MOST_STEPS:
            return
        if early.steps[0].device != late.steps[0].device:
            return
        if any(self.group_of[reader] is not late for reader in early.readers):
            return  # something in between needs its values
        space = _joint_space(early.space, late.space)
        if space is None or not all(self._lines_up(r, early, space) for r in early.readers):
            return
        self.group_of.update(dict.fromkeys(late.steps, early))
        early.steps += late.steps
        early.space, early.leader, early.readers = space, early.leader or late.leader, {}

    def _lines_up(self, reader: Step, early: _Group, space: Space) -> bool:
        """Whether the reader takes each of the group's values at the element where it is made."""
        domain = self.domains[reader]
        for value, form in zip(reader.inputs, domain.inputs, strict=True):
            if value.producer and self.group_of[value.producer] is early:
                theirs = self.domains[value.producer]
                made = theirs.outputs[value.producer.outputs.index(value)]
                if domain.box or len(form) > len(domain.shape) or len(made) > len(theirs.shape):
                    return False
                if space.axes(domain, form) != space.axes(theirs, made):
                    return False
        return True

    # Recomputing.

    def recompute(self, group: _Group) -> None:
        """A large value that follows from the group's other inputs need not be stored or read."""
        assert group.space is not None
        inputs = [x for x in _inputs(group.steps) if x.shape == group.space.shape]
        at_hand, copies = {x: x for x in inputs}, list[Step]()
        for value in sorted((x for x in inputs if x.producer), key=self._made_at):
            others, added = {x: at_hand[x] for x in at_hand if x is not value}, list[Step]()
            if any(self.domains[s].box for s in group.steps if value in s.inputs):
                continue
            if self._derive(value, group, others, added, _MOST_RECOMPUTED - len(copies)):
                at_hand, copies = others, copies + added
        for step in group.steps:
            step.inputs = [at_hand.get(value, value) for value in step.inputs]
        group.steps, group.at_hand = copies + group.steps, at_hand

    def restore(self, groups: Sequence[_Group]) -> list[_Group]:
        """An activation that only a filter's gradient still needs is not kept for it.

        The gradient of the batch norm before it writes it again, and the filter's comes after that.
        """
        self._find_readers(groups)
        moved = set[_Group]()
        for group in (group for group in groups if group.leader and group.at_hand):
            end = self._place_of(group)
            for value in self._followers(group):
                assert value.producer is not None
                part = value.producer.op.origin.part
                late = [step for step in self.readers[value] if step.op.origin.part != part]
                if not late or value in self.kept or not all(self._can_wait(s, end) for s in late):
                    continue
                at_hand, added = dict(group.at_hand), list[Step]()
                if not self._derive(value, group, at_hand, added, _MOST_RECOMPUTED):
                    continue
                group.steps[-1:-1], group.at_hand = added, at_hand
                for step in late:
                    step.inputs = [at_hand[value] if x is value else x for x in step.inputs]
                    self.readers[value].remove(step)
                    if self.place[step] <= end:
                        self.place[step] = end
                        moved.add(self.group_of[step])
        return sorted(groups, key=lambda group: (self._place_of(group), group in moved))

    def _followers(self, group: _Group) -> list[Value]:
        """What an earlier pass computed, element by element, from the group's large inputs."""
        assert group.leader is not None
        found = [x for x, stand_in in group.at_hand.items() if x is stand_in]
        count, part = len(found), group.leader.op.origin.part
        for value in found:  # which grows
            for step in self.readers[value]:
                is_earlier = step in self.domains and step.op.origin.part != part
                if is_earlier and self.place[step] < self.place[group.leader]:
                    out = step.outputs[0]
                    is_new = out.shape == value.shape and out not in found
                    found += [out] * (is_new and len(found) < count + _MOST_RECOMPUTED)
        return found[count:]

    def _can_wait(self, step: Step, end: int) -> bool:
        """Whether this is a library call whose results nothing needs up to that place."""
        if step in self.domains or step not in self.place or writes_of(step):
            return False
        readers = (reader for value in step.outputs for reader in self.readers[value])
        return all(r in self.place and self._place_of(self.group_of[r]) > end for r in readers)

    def _find_readers(self, groups: Sequence[_Group]) -> None:
        self.readers.clear()
        for group in groups:
            for step in group.steps:
                for value in step.inputs:
                    self.readers[value].append(step)

    def _made_at(self, value: Value) -> int:
        assert value.producer is not None
        return self.place[value.producer]

    def _derive(
        self, value: Value, group: _Group, at_hand: dict[Value, Value], added: list[Step], room: int
    ) -> bool:
        """Adds steps that compute the value again from those at hand, and from small ones."""
        step, space = value.producer, group.space
        assert space is not None
        if value in at_hand:
            return True
        if step is None or room <= len(added) or self.group_of[step].backend is not group.backend:
            return False
        assert isinstance(step.op, DescribedOp)
        domain, own = self.domains[step], Space.of(self.domains[step])
        if domain.box or step.device != group.steps[-1].device or value is not step.outputs[0]:
            return False
        replay = step.op.replay(step.inputs, step.outputs)
        if replay is None or own not in (space, Space(space.shape, None)):
            return False
        op, sources = replay
        large = [x for x in sources if x.size == value.size]
        if any(x.shape != value.shape for x in large) or any(
            x.producer and self.group_of[x.producer] is group for x in sources
        ):
            return False
        if not all(self._derive(x, group, at_hand, added, room - 1) for x in large):
            return False
        inputs, outputs = (
            [at_hand.get(x, x) for x in sources],
            [y.sibling(y.layout) for y in step.outputs],
        )
        added.append(Step(op, inputs, outputs, step.device, [], like=step.like))
        at_hand[value] = outputs[0]
        return True

    # Making steps of the groups.

    def finish(self, groups: Sequence[_Group]) -> list[Step]:
        self._find_readers(groups)
        steps: dict[Step, list[Step]] = {}  # what stands in each one's place
        owner: dict[Step, Step] = {}
        for group in groups:
            for step in self._steps_of(group):
                steps[step] = [step]
                owner.update(dict.fromkeys(step.unfused, step))
        for step in reversed(steps):
            if isinstance(step.op, Builtin) and step.op.takes_epilogue and not step.parts:
                self._add_epilogue(step, steps, owner)
        return [step for now in steps.values() for step in now]

    def _steps_of(self, group: _Group) -> Sequence[Step]:
        if len(group.steps) == 1:
            return group.steps
        reductions = (
            s for s in group.steps if s in self.domains and self.domains[s].reduced is not None
        )
        leader = group.leader if group.leader in group.steps else next(reductions, group.steps[-1])
        assert leader is not None and group.backend is not None
        fused = self._fused(leader, group.steps)
        takes = (
            group.backend.generates
            or registry.first_choice(fused, self.plan.options) is group.backend
        )
        return [fused] if takes else group.steps

    def _fused(self, leader: Step, parts: Sequence[Step]) -> Step:
        """The leader's inputs come first, and its outputs keep their places."""
        members, made = set(parts), [y for part in parts for y in part.outputs]
        wanted = [y for y in made if y in self.kept or not members.issuperset(self.readers[y])]
        first, *others = leader.outputs
        if first not in wanted:
            later = made[made.index(first) :]
            first = next((y for y in later if y in wanted and y not in others), first)
        outputs = list(dict.fromkeys([first, *others, *wanted]))
        external = _inputs(parts)
        inputs = list(dict.fromkeys([*(x for x in leader.inputs if x in external), *external]))
        nodes = [node for part in parts for node in part.nodes]
        needed = [value in wanted for value in outputs]
        return Step(leader.op, inputs, outputs, leader.device, nodes, parts=[*parts], needed=needed)

    def _add_epilogue(
        self, call: Step, steps: dict[Step, list[Step]], owner: dict[Step, Step]
    ) -> None:
        """The longest chain of maps after the call that leaves it on as fast a back end."""
        options, out = self.plan.options, call.outputs[0]
        chain, ours = [call], registry.first_choice(call, options)
        while len(chain) < _MOST_RECOMPUTED and out not in self.kept:
            follower, *others = {owner[reader] for reader in self.readers[out]} or [call]
            if others or steps[follower] != [follower] or not self._is_epilogue(follower, call):
                break
            backend = self.group_of[follower.unfused[-1]].backend
            if backend is None or not (backend.generates or backend is ours):
                break
            chain.append(follower)
            (out,) = follower.results
        while len(chain) > 1:
            fused = self._fused(call, [part for step in chain for part in step.unfused])
            if registry.first_choice(fused, options) is ours:
                steps.update({step: [] for step in chain} | {chain[-1]: [fused]})
                return
            chain.pop()

    def _is_epilogue(self, step: Step, call: Step) -> bool:
        (out,), (source, *weights) = call.outputs, call.inputs
        if not all(part in self.domains for part in step.unfused) or step.device != call.device:
            return False
        domains = [self.domains[part] for part in step.unfused]
        if any((each.shape, each.reduced, each.box) != (out.shape, None, None) for each in domains):
            return False
        # The library may want its weights in a format of its own.
        shares_weights = source in weights or any(x in weights for x in step.inputs)
        return [(y.shape, y.dtype) for y in step.results] == [
            (out.shape, out.dtype)
        ] and not shares_weights


def _inputs(steps: Iterable[Step]) -> list[Value]:
    """What these steps read from outside."""
    made: set[Value] = set()
    found: dict[Value, None] = {}
    for step in steps:
        found.update((value, None) for value in step.inputs if value not in made)
        made.update(step.outputs)
    return list(found)


def _joint_space(early: Space | None, late: Space | None) -> Space | None:
    assert early is not None and late is not None
    if early.shape == late.shape:
        agree = None in (early.reduced, late.reduced) or early.reduced == late.reduced
        return (late if early.reduced is None else early) if agree else None
    # A map over the results of a reduction becomes part of its per-channel work.
    channels = [early.shape[axis] for axis in early.kept]
    on_channels = [size for size in late.shape if size != 1] == channels
    return early if on_channels and early.reduced is not None and late.reduced is None else None
