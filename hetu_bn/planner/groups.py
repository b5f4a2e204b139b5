"""Finds the maps and reductions that run over the same space, and so can be one kernel."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hetu_bn.backends import registry
from hetu_bn.backends.base import Backend
from hetu_bn.backends.shared.compose import Space, domain_of
from hetu_bn.backends.steps import Step, Value
from hetu_bn.ops.base.described import DescribedOp, Domain
from hetu_bn.planner.plan import Plan

# Longer kernels take long to compile, run out of registers, and have few passes left to save.
_MOST_STEPS = 32


@dataclass(eq=False)
class Group:
    steps: list[Step]
    space: Space | None = None  # None: nothing can join it
    backend: Backend | None = None
    leader: Step | None = None  # the one step whose op `leads`
    # The steps outside that read its values, as far as the walk has come.
    readers: dict[Step, None] = field(default_factory=dict)
    # For each large value that it reads or recomputes: the value itself, or its recomputed copy.
    at_hand: dict[Value, Value] = field(default_factory=dict)


class Grouping:
    """A plan's steps in groups, each of which moves to the place of its last member."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.kept = plan, set(plan.kept_values())
        self.group_of: dict[Step, Group] = {}
        self.domains: dict[Step, Domain] = {}
        self.place = {step: index for index, step in enumerate(plan.steps)}
        self.readers: defaultdict[Value, list[Step]] = defaultdict(list)

    def group(self) -> list[Group]:
        for step in self.plan.steps:
            group = self.group_of[step] = Group([step])
            sources = [self.group_of[x.producer] for x in step.inputs if x.producer]
            for source in sources:
                source.readers[step] = None
            if isinstance(step.op, DescribedOp) and not step.writes:
                self.domains[step] = domain_of(step)
                group.space, group.leader = (
                    Space.of(self.domains[step]),
                    step if step.op.leads else None,
                )
                group.backend = registry.first_choice(step, self.plan.options)
            if group.backend and group.backend.fused:
                for source in sorted(set(sources), key=self.place_of, reverse=True):
                    self._join(source, self.group_of[step])
        return sorted(set(self.group_of.values()), key=self.place_of)

    def place_of(self, group: Group) -> int:
        return self.place[group.steps[-1]]

    def find_readers(self, groups: Sequence[Group]) -> None:
        self.readers.clear()
        for group in groups:
            for step in group.steps:
                for value in step.inputs:
                    self.readers[value].append(step)

    def _join(self, early: Group, late: Group) -> None:
        if early.backend is not late.backend or (early.leader and late.leader):
            return
        if early.leader and early.leader.part != late.steps[-1].part:
            return  # maps of the backward pass fuse with its own reductions, not the forward one's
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

    def _lines_up(self, reader: Step, early: Group, space: Space) -> bool:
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


def inputs_of(steps: Iterable[Step]) -> list[Value]:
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
